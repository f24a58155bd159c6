"""pytest's summary shows only the start of a failure's first line, so that has to give the cause."""

import pytest
import torch

import gemmrepro

A, B = torch.randn(2, 48, 256, generator=torch.Generator().manual_seed(0)).half()
B = B.T


def product(a, b):
    return (a.float() @ b.float()).half()


def whole_tiles_only(a, b):
    k = a.shape[1] // 32 * 32
    return product(a[:, :k], b[:k])


def norm(x, epsilon=1e-6):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + epsilon)).half()


def first_line(assertion, *arguments, **keywords):
    with pytest.raises(AssertionError) as failure:
        assertion(*arguments, **keywords)
    return str(failure.value).splitlines()[0]


def test_a_defect_starts_with_its_cause():
    line = first_line(gemmrepro.assert_correct, A, B, product(A[:, :248], B[:248]))
    assert line == "defect. The terms for k = 248 to 255 are missing."


def test_the_cause_comes_before_the_group_that_it_is_in():
    out = product(A, B)
    out[30:] *= 2
    line = first_line(gemmrepro.assert_correct, A, torch.stack([B, B]), out, group_ends=torch.tensor([30, 48]))
    assert line.startswith("defect. Elements are twice the right value")


def test_lower_precision_starts_with_the_step():
    out = gemmrepro.replay(A, B, "hopper split=4/64 partials=fp16 out=fp16")
    line = first_line(gemmrepro.assert_correct, A, B, out, allow=[])
    assert line == "reduced-precision. The kernel rounds partial sums to fp16."


def test_an_undecided_output_starts_with_the_doubt():
    line = first_line(gemmrepro.assert_correct, A, B, product(A, B), residual=product(A, B))
    assert line.startswith("inconclusive. `residual` went unused")


def test_a_mismatch_starts_with_its_cause_and_quotes_no_code():
    line = first_line(gemmrepro.assert_matches, (A, norm(A, 0.01)), lambda x: (x.clone(), norm(x)), (A,))
    assert line.startswith("defect. ") and "1e-06" in line and "0.01" in line and "rsqrt(" not in line


def test_a_hunt_starts_with_the_rule_and_the_cause():
    line = first_line(gemmrepro.hunt(whole_tiles_only, m=16, n=16, k=range(1, 200), calls=100).assert_none)
    assert line.startswith("wrong where K is no multiple of 32") and "are missing" in line


def test_a_hunt_that_shows_too_little_starts_with_why():
    assert first_line(gemmrepro.hunt(product, m=4, n=4, k=4, calls=5).assert_none).startswith("only 5 outputs")
