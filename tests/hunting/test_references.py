"""The search against a reference, on CPU kernels with planted mistakes and on healthy ones."""

import re
from random import Random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gemmrepro
from gemmrepro.errors import InputError
from gemmrepro.hunting.reference.operation import HuntedReference
from gemmrepro.hunting.running import CallResult
from gemmrepro.hunting.trials import SearchSettings, Trials

ROWS = {"shapes": {"x": "rows d"}, "sizes": {"rows": range(1, 41), "d": range(1, 141)}}
NORM = ROWS | {"shapes": {"x": "rows d", "weight": "d"}}
ATTENTION = {
    "shapes": {"q": "b h l d", "k": "b h s d", "v": "b h s d"},
    "sizes": {"b": [1, 2], "h": [1, 3], "l": range(1, 200), "s": range(1, 200), "d": [16, 32]},
}


def hunt(kernel, reference, keywords, calls=250, **others):
    return gemmrepro.hunt(kernel, reference=reference, calls=calls, device="cpu", progress=False, **keywords | others)


def conditions(fault):
    return re.match(r".*? where (.*?) \(\d", fault.rule)[1]


def softmax(x):
    return x.float().softmax(-1).to(x.dtype)


def rms_norm(x, weight):
    return (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)


def attention(q, k, v, causal=False):
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


class Doubled(torch.autograd.Function):
    """Its backward pass is the function that it is given."""

    @staticmethod
    def forward(context, x, backward):
        context.backward = backward
        return 2 * x

    @staticmethod
    def backward(context, gradient):
        return context.backward(gradient), None


# ---- Healthy kernels


def test_a_healthy_kernel_passes():
    found = hunt(lambda x: F.softmax(x, -1), softmax, ROWS, calls=40)
    found.assert_none()
    assert found.tried == 40 and found.largest.keys() == {"rows", "d"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_pytorch_s_attention_and_norm_pass_forward_and_backward(dtype):
    def kernel(q, k, v, causal):
        """In 16 bits, its backward pass on a CPU rounds the sum of dV after each block of queries."""
        return F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal).to(q.dtype)

    keywords = ATTENTION | {"options": {"causal": [False, True]}}
    hunt(kernel, attention, keywords, 80, dtype=dtype, gradients=True).assert_none()
    norm = hunt(lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), rms_norm, NORM, 120, dtype=dtype, gradients=True)
    norm.assert_none()


@pytest.mark.slow
def test_every_axis_is_searched_past_65536_unless_the_reference_s_work_forbids_it():
    shapes = dict.fromkeys("qkv", "b l d")
    found = hunt(attention, attention, {"shapes": shapes, "sizes": {"d": 4}}, calls=80)
    found.assert_none()
    assert found.largest["b"] > 2**16 > found.largest["l"]
    assert found.left_out == ["l past 65,536, since the other sizes make such a call too large."]


def test_the_output_is_judged_in_the_kernel_s_format():
    found = hunt(lambda x: (softmax(x), x.float().sum(-1)), lambda x: (softmax(x.float()), x.float().sum(-1)), ROWS, 40)
    found.assert_none()


@pytest.mark.parametrize(
    ("reference", "kernel"),
    [
        (lambda x: x.exp() / x.exp().sum(-1, keepdim=True), lambda x: softmax(x) * (x.exp().sum() < torch.inf)),
        (lambda x: x.abs().log(), lambda x: x.abs().log().nan_to_num(neginf=0.0)),
        (lambda x: 1 / (x * x + 1).sum(-1), lambda x: 1 / (x * x + 1).sum(-1)),
    ],
    ids=["NaN", "infinity", "an overflow that the result hides"],
)
@pytest.mark.slow
def test_data_on_which_the_reference_has_no_value_accuses_nobody(reference, kernel):
    assert not hunt(kernel, reference, ROWS, 150, sizes={"rows": 1, "d": range(20, 99)}).faults


@pytest.mark.slow
def test_a_kernel_may_take_the_other_side_of_a_kink_at_zero():
    hunt(lambda x: x * (x >= 0), torch.relu, ROWS, 150, dtype="fp32", gradients=True).assert_none()


# ---- Faults


def pads_with_zeros(x):
    return softmax(F.pad(x, (0, -x.shape[-1] % 32)))[:, : x.shape[-1]]


def subtracts_no_maximum(x):
    return (x.float().exp() / x.float().exp().sum(-1, keepdim=True)).to(x.dtype)


def maximum_starts_at_zero(x):
    powers = (x.float() - x.float().amax(-1, keepdim=True).clamp(min=0)).exp()
    return (powers / powers.sum(-1, keepdim=True)).to(x.dtype)


def ignores_strides(x):
    return softmax(x.as_strided(x.shape, (x.shape[1], 1)) if all(x.stride()) else x)


def reads_past_the_row(x):
    beyond = x.as_strided((1,), (1,), x.storage_offset() - 1)
    return softmax(x + 0 * beyond)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (pads_with_zeros, "d is no multiple of 32"),
        (subtracts_no_maximum, "x has values past 100"),
        (maximum_starts_at_zero, "x has -200 added to it"),
        (ignores_strides, "x is not contiguous"),
        (reads_past_the_row, "NaN lies around the inputs"),
    ],
)
def test_a_mistake_is_one_fault_whose_rule_has_the_user_s_names(kernel, expected):
    (fault,) = hunt(kernel, softmax, ROWS, 500).faults
    assert expected in conditions(fault)
    assert fault.shape.keys() == {"rows", "d"} and fault.shape["rows"] <= 2


def test_a_fault_s_repeat_line_makes_it_again():
    (fault,) = hunt(pads_with_zeros, softmax, ROWS, 30, dtype=torch.bfloat16).faults
    assert fault.shape == {"rows": 1, "d": 1}
    again = eval(fault.repeat, {"gemmrepro": gemmrepro, "kernel": pads_with_zeros, "reference": softmax})
    assert [each.shape for each in again.faults] == [fault.shape]


@pytest.mark.slow
def test_tiny_values_show_an_epsilon():
    def kernel(x, weight):
        return F.rms_norm(x.float(), weight.shape, weight.float(), 1e-5).to(x.dtype)

    (fault,) = hunt(kernel, rms_norm, NORM, 400, dtype="bf16", sizes={"rows": range(1, 9), "d": range(32, 99)}).faults
    assert conditions(fault).startswith("x has tiny values")


@pytest.mark.slow
def test_a_fault_that_needs_a_size_an_option_and_two_kinds_of_data_at_once_is_found():
    def kernel(q, k, v, causal):
        is_low = (q.float() @ k.float().mT).amax(-1, keepdim=True) < -400
        return attention(q, k, v, causal).masked_fill(is_low & (causal and k.shape[2] % 128 == 64), torch.nan)

    found = hunt(kernel, attention, ATTENTION, 1200, options={"causal": [False, True]}, dtype="bf16")
    assert found.faults[0].shape["s"] == 64 and found.faults[0].call["causal"]


@pytest.mark.slow
def test_a_few_thorough_draws_cover_pairs_of_tilings():
    shapes = {"q": "b h l d", "k": "b h s d", "v": "b h s d"}
    hunted = HuntedReference(F.scaled_dot_product_attention, {"shapes": shapes, "sizes": {"d": range(8, 257, 8)}})
    random = Random(0)
    points = [hunted.draw_thoroughly(random) for _ in range(40)]
    for axis in "ls":
        assert {1, 31, 0} <= {point[axis] % 32 for point in points if point[axis] > 64}
        assert any(point[axis] % 128 == 64 for point in points)
    assert any(min(point[axis] for axis in "lsd") > 64 for point in points)


def test_the_upstream_gradient_s_layout_is_searched():
    def backward(gradient):
        return 2 * (gradient if any(gradient.stride()) else gradient.as_strided(gradient.shape, (0, 1)))

    (fault,) = hunt(lambda x: Doubled.apply(x, backward), lambda x: 2 * x, ROWS, 500, gradients=True).faults
    assert "every stride of the upstream gradient is 0" in conditions(fault)


def test_what_the_backward_pass_allocates_starts_as_nan():
    def backward(gradient):
        return torch.empty(gradient.shape, dtype=gradient.dtype).mul_(0).add_(2 * gradient)

    (fault,) = hunt(lambda x: Doubled.apply(x, backward), lambda x: 2 * x, ROWS, 25, gradients=True).faults
    assert fault.judgement.name == "x.grad" and fault.judgement.errors.non_finite


@pytest.mark.slow
def test_strides_that_are_kept_from_the_first_call_of_a_shape():
    def keeping():
        plans = {}
        return lambda x: softmax(x.as_strided(x.shape, plans.setdefault(x.shape, x.stride())))

    memory = {"layout_x": ["row", "column"], "padding": False, "offsets": False}
    (fault,) = hunt(keeping(), softmax, ROWS, 500, **memory).faults
    assert "an earlier call had the same shape and other strides" in conditions(fault)
    assert hunt(keeping(), softmax, ROWS, only=fault.call, **memory).faults


def test_a_write_into_an_argument_is_a_fault_unless_the_reference_or_the_user_says_so():
    (fault,) = hunt(torch.relu_, torch.relu, ROWS, 30, layouts=False).faults
    assert fault.kind == "overrun" and "It wrote into x." in fault.cause
    hunt(torch.relu_, torch.relu, ROWS, 32, writable="x").assert_none()
    hunt(torch.relu_, lambda x: x.clamp_(min=0), ROWS, 32).assert_none()


@pytest.mark.slow
def test_a_narrow_step_is_a_loss_of_precision_unless_it_is_allowed():
    def reference(x, weight):
        return (F.silu(x.float()) * weight).to(x.dtype)

    sizes = {"rows": range(16, 41), "d": range(32, 99)}
    (fault,) = hunt(lambda x, weight: F.silu(x) * weight, reference, NORM, 100, sizes=sizes).faults
    assert fault.kind == "precision" and fault.rule.startswith("loses precision")
    hunt(lambda x, weight: F.silu(x) * weight, reference, NORM, 100, sizes=sizes, allow=["intermediates"]).assert_none()


def test_outputs_that_the_reference_lacks_are_named():
    (fault,) = hunt(lambda x: (x, x), lambda x: x + 0, ROWS, 20).faults
    assert fault.kind == "misshapen" and "Its outputs are out[0], out[1], and should be out." in fault.cause


# ---- The arguments


def test_inputs_options_and_products_of_axes_reach_the_functions_that_take_them():
    seen = []

    def inputs(sizes, dtype, generator, fill):
        assert dtype == torch.float16
        return {"mask": torch.rand(sizes["rows"], 1, generator=generator) < fill, "parts": sizes["g"]}

    def reference(x, mask, y, *, parts, scale):
        return (x * mask).unflatten(1, (parts, -1))[:, 0] * scale + y

    def kernel(x, mask, y, *, parts, scale, block):
        seen.append((scale, block, bool(mask.any())))
        return reference(x, mask, y, parts=parts, scale=scale)

    keywords = {"shapes": {"x": "rows g * d", "y": "d"}, "sizes": ROWS["sizes"] | {"g": [2, 3]}, "inputs": inputs}
    hunt(kernel, reference, keywords, 60, options={"scale": [1, 2], "block": [8, 16], "fill": [0, 1]}).assert_none()
    assert [set(values) for values in zip(*seen, strict=True)] == [{1, 2}, {8, 16}, {False, True}]


def test_sizes_that_the_reference_does_not_take_are_never_tried():
    def pairs(x):
        return x.unflatten(1, (-1, 2))[..., 0] + 0

    hunt(pairs, pairs, ROWS, 40).assert_none()
    hunt(lambda x: x[:, 20:] + 0 // max(x.shape[1] - 20, 0), lambda x: x[:, 20:] + 0, ROWS, 40).assert_none()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"shapes": ["rows d"]}, "shapes must name the axes"),
        ({"shapes": {"x": "rows d/2"}}, "the shape of x has 'd/2'"),
        ({"shapes": {"x": "rows d", "y": "d"}}, "no call was found that the reference takes.*TypeError"),
        ({"shapes": {"x": "rows seed"}, "sizes": {}}, "an axis cannot be named seed"),
        ({"sizes": {"k": 4}}, "sizes has 'k', which is no axis; the axes are rows, d"),
        ({"sizes": {"d": 0}}, "d must be a size"),
        ({"sizes": {"rows": 2**20, "d": 2**20}}, "too large"),
        ({"inputs": lambda sizes, dtype, generator: [1]}, "inputs must return a dictionary"),
        ({"inputs": lambda sizes: {}}, r"inputs\(sizes, dtype, generator\) worked at none"),
        ({"layout_x": "diagonal"}, "layout_x must be one of"),
        ({"writable": "y"}, "writable must be one of 'x'"),
        ({"dtype": "int8"}, "does not cover int8"),
        ({"shapes": None}, "give `shapes`"),
    ],
)
def test_bad_arguments_are_named(keywords, message):
    with pytest.raises(InputError, match=message):
        hunt(softmax, softmax, ROWS, **keywords)


@pytest.mark.slow
def test_a_misspelt_keyword_gets_a_guess():
    with pytest.raises(TypeError, match=r"'gradient' \(did you mean gradients\?\)"):
        hunt(softmax, softmax, ROWS, gradient=True)


def test_a_fault_is_saved_as_a_case_that_fails(tmp_path):
    from commandline import gemmrepro as command

    (fault,) = hunt(ignores_strides, softmax, ROWS, 150, save_case=tmp_path / "failures").faults
    assert command("run", fault.case).status == 1


def test_the_work_of_a_reference_counts_its_terms():
    def work(reference):
        hunted = HuntedReference(reference, {"shapes": {"x": "m k", "y": "k n"}})
        return hunted.work(hunted.space.smallest_point.having(m=4096, k=4096, n=4096))

    assert work(torch.mm) > 20 * work(lambda x, y: x.sum(1, keepdim=True) + y.sum(0))


def test_an_output_of_truth_values_is_judged():
    hunt(lambda x: x > 0, lambda x: x > 0, ROWS, 32).assert_none()
    assert hunt(lambda x: x > 0.5, lambda x: x > 0, ROWS, 20).faults


def test_a_failure_that_repeats_bit_for_bit_is_judged_once():
    hunted = HuntedReference(softmax, ROWS)
    point = hunted.space.smallest_point.having(rows=4, d=32)
    trials = Trials(lambda _: CallResult("ran", np.ones((4, 32), np.float16)), hunted, SearchSettings())
    with mock.patch.object(hunted, "assess", wraps=hunted.assess) as assess:
        assert all(trials.attempt(each).wrong for each in (point, point, point.with_next_data()))
    assert assess.call_count == 2
