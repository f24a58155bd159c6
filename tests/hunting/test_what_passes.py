"""Exceptions, far sizes, kept state and undecided outputs: what a hunt may not pass, and what it may not accuse."""

import random

import numpy as np
import pytest
import torch

import gemmrepro
from gemmrepro.errors import InputError
from gemmrepro.hunting.oracle import Assessment
from gemmrepro.hunting.product.operation import HuntedProduct

SMALL = dict.fromkeys("mnk", range(1, 129))


def hunt(kernel, calls=300, **keywords):
    return gemmrepro.hunt(kernel, calls=calls, device="cpu", **keywords)


def healthy(a, b):
    return (a.float() @ b.float()).to(a.dtype)


def reshapes_a_long_k(a, b):
    return healthy(a.reshape(len(a), -1, 4).flatten(1) if len(b) > 16 else a, b)


def test_an_exception_is_a_fault_with_a_rule():
    (fault,) = hunt(reshapes_a_long_k, **SMALL).faults
    assert (fault.kind, fault.shape) == ("raises", (1, 1, 17))
    assert fault.rule.startswith("raises RuntimeError where K > 16 and K is no multiple of 4 (")
    assert "is invalid for input of size" in fault.cause


def test_the_refusals_can_be_named_and_the_repeat_line_keeps_them():
    found = hunt(reshapes_a_long_k, calls=120, refusals=[RuntimeError], **SMALL)
    found.assert_none()
    assert found.refused > 10

    def declines(a, b):
        if len(a) > 8:
            raise UnicodeError("a subclass of ValueError")
        return healthy(a, b)

    assert hunt(declines, calls=40, **SMALL).faults == []
    (fault,) = hunt(declines, refusals=[], **SMALL).faults
    assert eval(fault.repeat, {"gemmrepro": gemmrepro, "kernel": declines}).faults[0].kind == "raises"
    with pytest.raises(InputError, match="refusals must list classes"):
        hunt(healthy, refusals=["ValueError"])


def test_an_exception_hides_no_other_fault():
    def kernel(a, b):
        if len(a) > 64:
            raise KeyError("no configuration")
        return healthy(a, b) * (2 if b.shape[1] == 1 else 1)

    assert {(fault.kind, fault.shape) for fault in hunt(kernel, calls=600, **SMALL).faults} == {
        ("raises", (65, 1, 1)),
        ("values", (1, 1, 1)),
    }


def test_an_exception_that_comes_and_goes_is_a_fault():
    chance = random.Random(0)
    (fault,) = hunt(lambda a, b: healthy(a, b) if chance.random() > 0.1 else 1 / 0, calls=150, **SMALL).faults
    assert fault.kind == "raises" and "not every time" in fault.rule


def test_a_kernel_that_always_raises_ends_the_search_early():
    found = hunt(lambda a: a, calls=100_000)
    assert [fault.kind for fault in found.faults] == ["raises"] and found.tried < 50


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoiled", "keywords", "condition"),
    [
        (lambda out, k: out.shape[-2] > 2**15, {}, "M > 32768"),
        (lambda out, k: out.shape[-1] > 2**16, {"multiple_of": 16}, "N > 65536"),
        (lambda out, k: k > 2**16, {}, "K > 65536"),
        (lambda out, k: out.dim() == 3 and len(out) >= 2**16, {"batches": True}, "the number of batches > 65535"),
    ],
)
def test_the_default_search_finds_a_fault_past_16_bits_on_each_axis(spoiled, keywords, condition):
    def kernel(a, b):
        out = healthy(a, b)
        return out.fill_(0) if spoiled(out, a.shape[-1]) else out

    assert hunt(kernel, calls=40, **keywords).faults
    (fault,) = hunt(kernel, calls=300, **keywords).faults
    assert fault.rule.startswith(f"wrong where {condition} (")


def test_a_pass_has_reached_past_16_bits_on_every_axis():
    found = hunt(healthy, calls=35, batches=True)
    found.assert_none()
    assert list(found.largest) == ["m", "n", "k", "batches"] and min(found.largest.values()) > 2**16
    assert hunt(healthy, calls=4, batches=[70_000]).largest["batches"] == 70_000


def test_what_was_always_refused_or_too_large_is_named():
    def kernel(a, b):
        if len(a) > 5000 or a.dtype == torch.bfloat16:
            raise NotImplementedError
        return healthy(a, b)

    found = hunt(kernel, calls=200, dtype=["fp16", "bf16"])
    found.assert_none()
    assert [part.partition(", ")[0] for part in found.left_out] == ["M past 65,536", "dtype = 'bf16'"]
    assert "Not covered: M past" in str(found)
    assert "too large" in hunt(healthy, calls=8, n=1024, k=1024).left_out[0]


def test_an_axis_on_which_no_long_call_was_decided_is_no_pass(monkeypatch):
    def assess(self, call, out, *, explain=False):
        return Assessment("undecided" if call.exact and call["k"] > 2**16 else "pass")

    monkeypatch.setattr(HuntedProduct, "assess", assess)
    assert hunt(healthy, calls=200).gaps[0].startswith("no call with K past 65,536 was checked")


def test_a_rule_names_an_empty_group():
    def kernel(a, b, group_ends):
        out = a.new_empty(len(group_ends), len(a), b.shape[1])
        for group, (start, end) in enumerate(zip([0, *group_ends[:-1]], group_ends, strict=True)):
            if end > start:
                out[group] = healthy(a[:, start:end], b[start:end])
        return out

    (fault,) = hunt(kernel, group_ends="k", **SMALL).faults
    assert fault.rule.startswith("wrong where a group is empty (")


@pytest.mark.parametrize(
    ("key", "words"), [(lambda m, n, k: (m, n), "M and N"), (lambda m, n, k: (m, n, k), "shape")], ids=["mn", "mnk"]
)
def test_a_rule_names_the_earlier_call_that_left_a_workspace_dirty(key, words):
    workspaces = {}

    def kernel(a, b):
        if len(b) <= 64:
            return healthy(a, b)
        workspace = workspaces.setdefault(key(len(a), b.shape[1], len(b)), torch.zeros(len(a), b.shape[1]))
        return workspace.add_(a.float() @ b.float()).half()

    (fault,) = hunt(kernel, calls=700, **SMALL).faults
    assert fault.rule.startswith(f"wrong where K > 64 and an earlier call had the same {words} (")
    assert "right in all" in fault.rule and fault.needs_repeats


def test_an_output_whose_format_depends_on_the_shape_is_a_fault():
    (fault,) = hunt(lambda a, b: (a @ b).bfloat16() if len(b) == 1 else a @ b, dtype="fp32", **SMALL).faults
    assert fault.kind == "misshapen" and fault.rule.startswith("wrong where K = 1 (")


def test_a_promise_that_only_short_sums_break_is_a_fault():
    def kernel(a, b):
        if len(b) < 32:
            a, b = ((x.contiguous().view(torch.int32) & -8192).view(torch.float32) for x in (a, b))
        return a @ b

    (fault,) = hunt(kernel, calls=100, dtype="fp32", allow=["partials"], **SMALL).faults
    assert (fault.kind, fault.judgement.permitted) == ("precision", False)


@pytest.mark.parametrize("seed", range(3))
def test_a_promise_that_is_kept_is_not_accused_at_one_term(seed):
    def kernel(a, b, scale_b, zero_b):
        return healthy(a, ((b.float() - zero_b.float()) * scale_b).half())

    weights = {"dtype_b": "uint4", "scale_b": True, "zero_b": True}
    assert hunt(kernel, calls=60, seed=seed, allow=["dequantised"], **weights, **SMALL | {"k": 1}).faults == []


@pytest.mark.parametrize(
    ("is_undecided", "passes"), [(lambda call, _: call["m"] > 32, False), (lambda _, n: n == 2, True)]
)
def test_outputs_that_stay_undecided_bar_a_pass_and_one_by_chance_does_not(monkeypatch, is_undecided, passes):
    seen = []

    def assess(self, call, out, *, explain=False):
        seen.extend([] if call.exact else [call])
        undecided = not call.exact and is_undecided(call, len(seen))
        return Assessment("undecided", cause="Give allow=['truncation'].") if undecided else Assessment("pass")

    monkeypatch.setattr(HuntedProduct, "assess", assess)
    found = hunt(healthy, **SMALL)
    assert (found.faults, found.undecided > 0, not found.gaps) == ([], True, passes)
    assert passes or "allow=['truncation']" in found.gaps[0]


def test_an_activation_that_cancels_in_its_tail_is_not_accused():
    def kernel(a, b):
        sums = healthy(a, b)
        return sums * torch.sigmoid(sums)

    assert hunt(kernel, calls=60, activation="silu", **SMALL).faults == []


@pytest.mark.parametrize("dtype_b", ["uint4", "uint8"])
def test_unsigned_weights_need_no_zero_point(dtype_b):
    hunt(healthy, calls=40, dtype_b=dtype_b, **SMALL).assert_none()


def test_uint8_that_is_read_as_int8_is_found():
    assert hunt(lambda a, b: healthy(a, b.view(torch.int8)), calls=40, dtype_b="uint8", **SMALL).faults


def test_numpys_numbers_make_the_same_search_as_pythons():
    def arguments(whole):
        sizes = {"m": whole(4), "n": [whole(3), whole(9)], "k": range(1, 99), "batches": whole(2)}
        others = {"padding_a": [whole(0), whole(3)], "multiple_of": whole(1), "memory": whole(2**31)}
        return sizes | others | {"seed": whole(1), "calls": whole(80), "options": {"tile": [whole(8), whole(16)]}}

    def kernel(a, b, tile):
        k = a.shape[-1] // tile * tile
        return healthy(a[..., :k], b[:, :k])

    (fault,) = hunt(kernel, **arguments(np.int64)).faults
    assert [fault] == hunt(kernel, **arguments(int)).faults and "np." not in fault.repeat
    only = {name: np.int64(value) for name, value in fault.call.items()}
    assert hunt(kernel, **arguments(int) | {"n": np.array([3, 9]), "seconds": np.int32(60), "only": only}).faults
