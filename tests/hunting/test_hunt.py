"""The search, on CPU kernels with planted mistakes and on healthy ones. Every search is bounded by its calls."""

import itertools
import re
from pathlib import Path

import pytest
import torch

import gemmrepro
from gemmrepro.errors import InputError


def hunt(kernel, calls=350, **keywords):
    return gemmrepro.hunt(kernel, calls=calls, device="cpu", **dict.fromkeys("mnk", range(1, 301)) | keywords)


def healthy(a, b, bias=0):
    return (a.float() @ b.float() + bias).to(a.dtype)


def loses_the_last_partial_tile(a, b):
    k = a.shape[1] // 32 * 32
    return healthy(a[:, :k], b[:k])


def overwrites_the_accumulator(a, b):
    start = (a.shape[1] - 1) // 64 * 64
    return healthy(a[:, start:], b[start:])


def masks_rows_with_n(a, b):
    out = healthy(a, b)
    out[b.shape[1] :] = 0
    return out


def ignores_padding(a, b):
    strides = (b.shape[1], 1) if b.stride(1) == 1 else (1, b.shape[0])
    return healthy(a, b.as_strided(b.shape, strides))


def misses_tiles_of_a_short_group(a, b):
    out = healthy(a, b)
    if -(-len(a) // 32) % 4:
        out[-1:, 32:] = 77
    return out


def loses_the_end_of_a_long_k(a, b):
    return healthy(a[:, :5000], b[:5000])


def truncates(a, b):
    return ((a.float() @ b.float()).view(torch.int32) & -65536).view(torch.float32).bfloat16()


@pytest.mark.parametrize(
    ("kernel", "conditions", "shape"),
    [
        (loses_the_last_partial_tile, "K is no multiple of 32", (1, 1, 1)),
        (overwrites_the_accumulator, "K > 64", (1, 1, 65)),
        (masks_rows_with_n, "M > N", (2, 1, 1)),
        (misses_tiles_of_a_short_group, "ceil(M / 32) is no multiple of 4 and N > 32", (1, 33, 1)),
    ],
)
def test_one_mistake_is_one_fault_with_its_rule_and_smallest_shape(kernel, conditions, shape):
    (fault,) = hunt(kernel).faults
    assert fault.rule.startswith(f"wrong where {conditions} (")
    assert fault.shape == shape
    assert fault.judgement.verdict == "defect"


def test_a_limit_far_along_k_is_found_to_the_term():
    (fault,) = hunt(loses_the_end_of_a_long_k, m=range(1, 9), n=range(1, 9), k=None).faults
    assert fault.rule.startswith("wrong where K > 5000 (")
    assert fault.shape == (1, 1, 5001)


def test_a_rule_names_the_layout_and_narrowing_the_search_avoids_it():
    (fault,) = hunt(ignores_padding).faults
    assert "b has a padded stride" in fault.rule
    hunt(ignores_padding, calls=60, padding=False).assert_none()


def test_two_mistakes_are_two_faults():
    def kernel(a, b):
        out = loses_the_last_partial_tile(a, b)
        return out * 2 if len(a) > 100 else out

    first, second = sorted(fault.rule for fault in hunt(kernel, calls=600).faults)
    assert first.startswith("wrong where K is no multiple of 32 (")
    assert second.startswith("wrong where M > 100 (")


def test_a_bias_along_the_wrong_axis_is_found():
    def kernel(a, b, bias):
        return healthy(a, b, bias[torch.arange(len(a)) % len(bias), None])

    (fault,) = hunt(kernel, calls=250, bias=True).faults
    assert "N > 1" in fault.rule


@pytest.mark.slow
def test_lost_precision_is_a_fault_only_if_it_is_not_allowed():
    (fault,) = hunt(truncates, calls=50, dtype="bf16", allow=[]).faults
    assert fault.rule.startswith("wrong on ordinary data")
    assert fault.judgement.permitted is False
    hunt(truncates, calls=40, dtype="bf16", allow=["truncation"]).assert_none()


def test_a_format_that_the_call_does_not_have_is_a_fault_with_nothing_promised():
    (fault,) = hunt(lambda a, b: healthy(a, b).bfloat16().half(), calls=50).faults
    assert fault.judgement.verdict == "defect"


def epilogue(a, b, c, bias, alpha, beta):
    return c.copy_(torch.relu(alpha * (a.float() @ b.float()) + beta * c.float() + bias))


def scaled(a, b, scale_a, scale_b):
    return (a.float() @ b.float() * scale_a * scale_b).bfloat16()


def quantised_weights(a, b, scale_b, zero_b):
    blocks = torch.arange(len(b)) // 32
    return healthy(a, (b.float() - zero_b[blocks]) * scale_b[blocks])


def grouped(a, b, group_ends):
    return torch.cat([healthy(*pair) for pair in zip(a.tensor_split(group_ends[:-1].tolist()), b, strict=True)])


def with_gelu(a, b):
    return torch.nn.functional.gelu(a.float() @ b.float()).half()


WEIGHTS = {"dtype_b": "uint8", "scale_b": True, "zero_b": True, "block_b": (32, 1)}


@pytest.mark.parametrize(
    ("kernel", "keywords"),
    [
        (healthy, {"dtype": torch.bfloat16, "bias": True, "allow": []}),
        (torch.matmul, {"dtype": "fp32", "batches": True, "allow": []}),
        (epilogue, {"c": True, "bias": True, "alpha": True, "beta": True, "activation": "relu"}),
        (scaled, {"dtype": "e4m3", "scale_a": "tensor", "scale_b": True}),
        (quantised_weights, WEIGHTS),
        (grouped, {"group_ends": True}),
        (with_gelu, {"activation": "gelu"}),
        (lambda a, b: (a.double() @ b.double()).int(), {"dtype": "int8"}),
    ],
)
def test_nothing_is_found_in_a_healthy_kernel(kernel, keywords):
    found = hunt(kernel, calls=50, **keywords)
    found.assert_none()
    assert (found.tried, found.refused) == (50, 0)


@pytest.mark.parametrize(
    ("kernel", "keywords", "condition"),
    [
        (lambda a, b: healthy(a, b[:1] if b.dim() == 3 else b), {"batches": True}, "the number of batches > 1"),
        (lambda a, b, group_ends: healthy(a, b[0]), {"group_ends": True}, "the number of groups > 1"),
        (
            lambda a, b, scale_a, scale_b: scaled(a, b, scale_a[:1], scale_b),
            {"dtype": "e4m3", "scale_a": True, "scale_b": True},
            "M > ",
        ),
    ],
)
def test_mistakes_in_batches_groups_and_scales_are_found(kernel, keywords, condition):
    assert condition in hunt(kernel, calls=200, **keywords).faults[0].rule


def test_a_failure_that_comes_and_goes_is_one_fault():
    numbers = itertools.count(1)
    (fault,) = hunt(lambda a, b: healthy(a, b) + (next(numbers) % 23 == 0), calls=80).faults
    assert "not every time" in fault.rule


def test_an_output_of_another_shape_is_a_fault():
    (fault,) = hunt(lambda a, b: healthy(a, b).squeeze(0)).faults
    assert fault.rule.startswith("wrong where M = 1 (")
    assert fault.judgement is None


def test_a_seed_fixes_the_search_and_the_printed_line_repeats_a_failure():
    found = hunt(masks_rows_with_n, calls=60, seed=3)
    assert found.faults == hunt(masks_rows_with_n, calls=60, seed=3).faults
    with pytest.raises(AssertionError, match=r"repeat +gemmrepro\.hunt"):
        found.assert_none()
    again = eval(found.faults[0].repeat, {"gemmrepro": gemmrepro, "kernel": masks_rows_with_n})
    assert (again.tried, again.faults[0].judgement) == (1, found.faults[0].judgement)
    hunt(healthy, only=found.faults[0].call).assert_none()


def test_refusals_are_counted_and_too_many_are_not_a_pass():
    def kernel(a, b):
        if len(a) % 48:
            raise ValueError("m must be a multiple of 48")
        return healthy(a, b)

    found = hunt(lambda a, b: kernel(a[:1], b), calls=40)
    assert (found.faults, found.refused) == ([], 40)
    with pytest.raises(AssertionError, match=r"refused 40 of 40 calls.*multiple of 48"):
        found.assert_none()
    hunt(kernel, calls=40, m=range(48, 200, 48)).assert_none()


def test_a_rule_that_rests_on_few_calls_says_so():
    assert "too few calls to trust" in hunt(loses_the_last_partial_tile, calls=20).faults[0].rule
    assert "too few" not in hunt(loses_the_last_partial_tile, calls=350).faults[0].rule


def test_too_few_calls_are_not_a_pass():
    with pytest.raises(AssertionError, match="only 5 outputs were checked"):
        hunt(healthy, calls=5).assert_none()


def test_a_failure_that_the_budget_left_unconfirmed_is_not_a_pass():
    found = hunt(truncates, calls=2, dtype="bf16", allow=[])
    assert found.faults == []
    assert "before it could confirm" in found.gaps[-1]


def test_one_wrong_output_on_ordinary_data_is_not_forgotten():
    numbers = itertools.count(1)
    (fault,) = hunt(lambda a, b: healthy(a, b) * (next(numbers) != 2), calls=40).faults
    assert "not every time" in fault.rule


def test_a_spoiled_device_ends_the_search_and_is_reported_with_its_call(monkeypatch):
    shapes = []

    def fail(device):
        raise RuntimeError("an illegal memory access was encountered")

    def kernel(a, b):
        shapes.append((len(a), b.shape[1], len(b)))
        if len(shapes) == 7:
            monkeypatch.setattr(torch.cpu, "synchronize", fail)
        return healthy(a, b)

    found = hunt(kernel)
    (fault,) = found.faults
    assert (found.tried, fault.shape) == (7, shapes[-1])
    assert "illegal memory access" in fault.cause


def test_a_fault_that_was_being_shrunk_survives_a_crash(monkeypatch):
    numbers = itertools.count(1)

    def fail(*arguments):
        raise RuntimeError("an illegal memory access was encountered")

    def kernel(a, b):
        if next(numbers) == 8:
            monkeypatch.setattr(torch.cpu, "synchronize", fail)
            monkeypatch.setattr(torch.Tensor, "cpu", fail)
        return healthy(a, b) + 1

    (fault,) = hunt(kernel).faults
    assert fault.judgement.errors.misrounded > 0
    assert "ended the search" in fault.rule


def test_the_callers_settings_of_torch_do_not_reach_the_oracle():
    def kernel(a, b):
        with torch.autocast("cpu", enabled=False):
            return healthy(a, b)

    with torch.autocast("cpu", torch.bfloat16):
        hunt(kernel, calls=40).assert_none()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dtype": "complex64"}, "does not cover complex64"),
        ({"seconds": 0}, "seconds must be"),
        ({"k": 0}, "k must be a size"),
        ({"m": 2**20, "n": 2**20}, "more than"),
        ({"bias": torch.ones(3)}, "bias must be True or False"),
        ({"beta": True}, "give c=True"),
        ({"block_a": (1, 128)}, "needs scale_a=True"),
        ({"only": {"m": 1}}, "`only` must be"),
    ],
)
def test_bad_arguments_are_named(keywords, message):
    with pytest.raises(InputError, match=message):
        hunt(healthy, **keywords)


def test_the_manuals_example_fails_as_it_shows():
    page = (Path(__file__).parents[2] / "docs/hunting.md").read_text()
    example = {}
    exec(re.search(r"(?s)```python\n(.*?)```", page)[1], example)
    with pytest.raises(AssertionError, match="^" + re.search(r"AssertionError: (.*)", page)[1]):
        example["test_kernel"]()
