import itertools

import pytest
import torch

import gemmrepro

GENERATOR = torch.Generator().manual_seed(0)
A, B = torch.randn(24, 128, generator=GENERATOR).bfloat16(), torch.randn(128, 96, generator=GENERATOR).bfloat16()


def exact(a, b, bias=0):
    return (a.double() @ b.double() + bias).bfloat16()


def splitting(a, b):
    return exact(a[:, :64], b[:64]) + exact(a[:, 64:], b[64:])


def library(a, b):
    """It splits K for M = 9 to 16, unless a setting that PyTorch has on a CPU forbids that."""
    return splitting(a, b) if 9 <= len(a) <= 16 and torch.backends.mkldnn.enabled else exact(a, b)


def test_the_ranges_and_the_setting_that_joins_them():
    found = gemmrepro.batch_invariance(library, A, B)
    assert [group.ranges for group in found.groups] == [[(1, 8), (17, 24)], [(9, 16)]]
    assert [group.judgement.verdict for group in found.groups] == ["rounding", "reduced-precision"]
    assert (found.invariant, found.setting) == (False, "torch.backends.mkldnn.enabled = False")
    assert torch.backends.mkldnn.enabled and "M = 1 to 8, 17 to 24: rounding" in str(found)


def test_a_setting_that_does_not_help_is_not_suggested():
    found = gemmrepro.batch_invariance(lambda a, b: (splitting if len(a) > 8 else exact)(a, b), A, B, sizes=[16, 2, 4])
    assert ([group.sizes for group in found.groups], found.setting) == ([[2, 4], [16]], None)
    assert list(found.tried.values()) == [2]


def test_two_kernels_are_held_against_each_other():
    steady = gemmrepro.batch_invariance(exact, A, B)
    assert steady.invariant and gemmrepro.batch_invariance(library, A, B).differs_from(steady) == [(9, 16)]


def test_a_change_in_a_later_row_counts():
    def with_other_tail(a, b):
        return torch.cat([exact(a[:4], b), splitting(a[4:], b)]) if len(a) > 20 else exact(a, b)

    assert [group.sizes for group in gemmrepro.batch_invariance(with_other_tail, A, B, sizes=[8, 24]).groups] == [
        [8],
        [24],
    ]


def test_operands_with_rows_are_cut_too_and_may_be_written_into():
    c = exact(A, B)
    found = gemmrepro.batch_invariance(lambda a, b, c: c.copy_(exact(a, b, c.double())), A, B, c=c)
    assert found.invariant and found.groups[0].judgement.verdict == "rounding"


def test_a_kernel_that_does_not_repeat_is_not_blamed_on_m():
    calls = itertools.count()
    found = gemmrepro.batch_invariance(lambda a, b: exact(a, b, next(calls)), A, B, sizes=[1, 2])
    assert not found.repeatable and not found.invariant and "repeated" in str(found)


@pytest.mark.parametrize(
    ("kernel", "a", "sizes"), [(exact, A, [25]), (exact, A, []), (exact, A[None], None), (lambda a, b: b, A, None)]
)
def test_bad_arguments_are_refused(kernel, a, sizes):
    with pytest.raises(ValueError, match="must"):
        gemmrepro.batch_invariance(kernel, a, B, sizes=sizes)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cublas_has_groups_and_its_flags_are_left_as_they_were():
    a, b = (torch.randn(shape, device="cuda").bfloat16() for shape in [(4096, 8192), (8192, 256)])
    library_before = torch.backends.cuda.preferred_blas_library()
    found = gemmrepro.batch_invariance(torch.matmul, a, b, sizes=[16, 4096])
    assert len(found.groups) == 2 and all(group.kernels for group in found.groups)
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
    assert torch.backends.cuda.preferred_blas_library() == library_before
