"""What the search varies beside the sizes, and the faults that only guard bands or earlier calls show."""

import ctypes
import importlib
import random

import pytest
import torch
from commandline import gemmrepro as command

import gemmrepro
from gemmrepro.errors import InputError

SMALL = {"m": range(1, 81), "n": range(1, 81), "k": range(1, 161)}


def hunt(kernel, calls=200, **keywords):
    return gemmrepro.hunt(kernel, calls=calls, device="cpu", **SMALL | keywords)


def product(a, b):
    return a.float() @ b.float()


def healthy(a, b):
    return product(a, b).to(a.dtype)


def grouped(a, b, group_ends):
    parts = [slice(start, end) for start, end in zip([0, *group_ends[:-1]], group_ends, strict=True)]
    if b.dim() == 3:
        return torch.cat([healthy(a[part], matrix) for part, matrix in zip(parts, b, strict=True)])
    if a.dim() == 3:
        return torch.cat([healthy(matrix, b[:, part]) for part, matrix in zip(parts, a, strict=True)], dim=1)
    return torch.stack([healthy(a[:, part], b[part]) for part in parts])


def epilogue(a, b, activation, out_dtype, bias=0):
    sums = product(a, b) + bias
    if activation == "silu-mul":
        gate, rest = sums.chunk(2, dim=-1)
        return (torch.nn.functional.silu(gate) * rest).to(out_dtype)
    return (sums.relu() if activation else sums).to(out_dtype)


def into(a, b, c, out):
    out.copy_(product(a, b) + c)


def four_bits(a, b, scale_b):
    return (product(a, b) * scale_b).half()


EPILOGUES = {
    "dtype": ["fp16", "bf16"],
    "out_dtype": [None, "fp32"],
    "bias": [False, True],
    "activation": [None, "relu", "silu-mul"],
}
LAYOUTS = {"layout_a": ["row", "strided", "broadcast"], "layout_c": ["row", "broadcast"], "padding_out": [0, 3]}


@pytest.mark.parametrize(
    ("kernel", "keywords"),
    [
        (grouped, {"group_ends": ["m", "n", "k"]}),
        (epilogue, EPILOGUES),
        (lambda a, b, bias: healthy(a, b) + bias, {"dtype": "bf16", "bias": True, "allow": ["bias"], "k": range(1, 3)}),
        (into, {"c": True, "out": True, **LAYOUTS}),
        (four_bits, {"dtype_b": "int4", "scale_b": True, "sparsity": "2:4"}),
        (torch.compile(healthy, backend="eager", dynamic=True), {"layouts": False, "padding": False}),
    ],
)
def test_nothing_is_found_in_a_healthy_kernel(kernel, keywords):
    found = hunt(kernel, calls=80, **keywords)
    found.assert_none()
    assert found.refused == 0


def test_a_rule_names_a_format_and_an_operand():
    def kernel(a, b, activation, out_dtype, bias=0):
        return epilogue(a, b, activation, out_dtype, 0 if a.dtype == torch.bfloat16 else bias)

    (fault,) = hunt(kernel, **EPILOGUES).faults
    assert fault.rule.startswith("wrong where dtype = bf16 and bias is given (")
    assert eval(fault.repeat, {"gemmrepro": gemmrepro, "kernel": kernel}).faults[0].call == fault.call


def test_a_rule_names_an_option():
    def kernel(a, b, split):
        k = len(b) // split * split
        return healthy(a[:, :k], b[:k])

    (fault,) = hunt(kernel, options={"split": [1, 4]}).faults
    assert fault.rule.startswith("wrong where K is no multiple of 4 and split = 4 (")
    assert fault.call["split"] == 4


def test_a_rule_names_a_special_value_of_beta():
    def kernel(a, b, c, beta):
        return (product(a, b) + (beta or 1) * c).half()

    (fault,) = hunt(kernel, c=True, beta=True).faults
    assert fault.rule.startswith("wrong where beta = 0 (")


def test_a_rule_names_the_axis_that_groups_cut():
    def kernel(a, b, group_ends):
        out = grouped(a, b, group_ends)
        return out.flip(0) if out.dim() == 3 else out

    (fault,) = hunt(kernel, group_ends=["m", "n", "k"]).faults
    assert "the axis that groups cut = k" in fault.rule and "the number of groups > 1" in fault.rule


def test_a_stride_past_an_int32_is_found_only_if_asked_for():
    def kernel(a, b):
        out = healthy(a, b)
        return out + 1 if a.stride(0) * a.element_size() >= 2**31 else out

    keywords = {"dtype": "fp32", "layouts": False, "k": range(1, 9)}
    (fault,) = hunt(kernel, calls=400, huge_strides=True, memory=2**31 + 2**20, **keywords).faults
    assert fault.rule.startswith("wrong where the stride of a is 2^31 bytes or more (")
    assert fault.shape == (2, 1, 1)


def overruns(a, b):
    out = a.new_empty(len(a), b.shape[1]).copy_(product(a, b))
    if len(a) % 16:
        ctypes.memset(out.data_ptr() + out.nbytes, 0, 2)
    return out


def spoils_a(a, b):
    out = healthy(a, b)
    if len(a) > 40:
        a[0, 0] = 0
    return out


def adds_to_stale_memory(a, b):
    out = a.new_empty(len(a), b.shape[1])
    return out.mul_(0).add_(product(a, b)) if len(b) > 64 else out.copy_(product(a, b))


def masks_only_a(a, b):
    k = -(-len(b) // 8) * 8
    return healthy(torch.nn.functional.pad(a, (0, k - len(b))), b.as_strided((k, b.shape[1]), b.stride()))


def passes_through_bf16(a, b):
    return product(a, b).bfloat16().half() if len(a) > 32 else healthy(a, b)


@pytest.mark.parametrize(
    ("kernel", "rule", "cause"),
    [
        (overruns, "writes outside its output where M is no multiple of 16 (", "past the end"),
        (spoils_a, "writes outside its output where M > 40 (", "wrote into a"),
        (adds_to_stale_memory, "wrong where K > 64 (", "NaN"),
        (masks_only_a, "wrong where K is no multiple of 8 and NaN lies around the inputs (", "NaN"),
        (passes_through_bf16, "wrong where M > 32 and the sums have more bits than bf16 (", "bf16"),
    ],
)
def test_mistakes_that_leave_small_products_right_are_found(kernel, rule, cause):
    (fault,) = hunt(kernel, calls=300).faults
    assert fault.rule.startswith(rule)
    assert cause in fault.cause


def test_kept_state_is_named_and_its_repeat_fails_in_a_fresh_kernel():
    def caching():
        weights = {}
        return lambda a, b: healthy(a, weights.setdefault(b.shape, b.clone()))

    (fault,) = hunt(caching(), calls=300).faults
    assert fault.rule.startswith("wrong where an earlier call had the same N and K (")
    assert hunt(caching(), only=fault.call).faults


def test_a_race_is_one_fault_with_the_region_where_it_happens():
    chance = random.Random(0)
    (fault,) = hunt(lambda a, b: healthy(a, b) + (len(b) > 64 and chance.random() < 0.3), calls=600).faults
    assert fault.kind == "intermittent"
    assert fault.rule.startswith("wrong in some calls where K > 64 (")


def test_a_fault_is_written_as_a_case_that_shows_it(tmp_path, monkeypatch):
    (tmp_path / "tail_kernel.py").write_text(
        "def loses_a_tail(a, b):\n"
        "    k = len(b) // 32 * 32 or len(b)\n"
        "    return (a[:, :k].float() @ b[:k].float()).half()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    (fault,) = hunt(importlib.import_module("tail_kernel").loses_a_tail, calls=100, save_case=tmp_path).faults
    assert fault.shape == (1, 1, 33)
    assert fault.case == str(fault.save_case(tmp_path))
    ran = command("run", fault.case)
    assert ran.status == 1 and "`loses_a_tail` has a defect" in ran.text


def has_relu_built_in(a, b):
    return healthy(a[:, :40], b[:40]).relu()


def test_a_case_that_cannot_call_the_kernel_still_shows_its_output(tmp_path):
    (fault,) = hunt(has_relu_built_in, calls=60, activation="relu", save_case=tmp_path).faults
    assert command("run", fault.case).status == 1


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dtype": []}, "empty list"),
        ({"layout_b": "diagonal"}, "layout_b must be one of"),
        ({"padding_c": [0, 1]}, "needs c=True"),
        ({"group_ends": "x"}, "group_ends must be one of"),
        ({"options": {"m": [1]}}, "cannot be named 'm'"),
        ({"options": {"tile": [[1, 2]]}}, "option tile must have"),
        ({"only": {"m": 1, "n": 1, "k": 1, "padding_a": 5}}, "padding_a = 5, which lies outside"),
    ],
)
def test_bad_arguments_are_named(keywords, message):
    with pytest.raises(InputError, match=message):
        hunt(healthy, **keywords)
