"""A large output is questioned in a sample, and all the rest is still held to what that shows."""

import pytest
import torch
from references.kernels import Flash, attention, codes, flash, normal, rms_norm

from gemmrepro import match
from gemmrepro.references import closer_look, windows
from gemmrepro.references.outputs import named
from gemmrepro.references.recording import in_detail, record

SHAPES = [(1024, 128), (128,)]


def rounding_twice(x, weight):
    return rms_norm(x, torch.ones_like(weight)) * weight


@pytest.fixture
def windows_looked_at(monkeypatch):
    found, doubted_windows = [], closer_look._doubted_windows

    def noting(node, screened):
        found.extend(each := doubted_windows(node, screened))
        return each

    monkeypatch.setattr(closer_look, "_doubted_windows", noting)
    return found


@pytest.mark.parametrize("allow", [[], ["intermediates"]])
def test_a_sample_and_the_screen_are_enough_for_a_narrow_step(allow, windows_looked_at):
    judgement = match(rounding_twice, rms_norm, normal(*SHAPES), allow=allow)
    assert (judgement.verdict, judgement.permitted) == ("reduced-precision", bool(allow))
    assert windows_looked_at == []


@pytest.mark.parametrize("place", [(700, slice(None)), (slice(None), 77), (3, 5), (slice(512, None), slice(None))])
def test_a_fault_is_found_beside_a_narrow_step(place):
    args = normal(*SHAPES)
    out = rounding_twice(*args)
    out[place] *= 1.2 if place == (3, 5) else 1.03
    assert match(out, rms_norm, args, allow=["intermediates"]).verdict == "defect"


def test_a_faint_fault_outside_the_sample_is_found(monkeypatch):
    monkeypatch.setattr(closer_look.Screened, "most_doubted", lambda self: [0, 0])
    args = normal(*SHAPES)
    out = rounding_twice(*args)
    out[512:] = (rms_norm(args[0].float(), torch.ones_like(args[1])).bfloat16().float() * args[1] * 1.003)[512:]
    assert not match(out, rms_norm, args, allow=["intermediates"]).permitted


def test_a_sample_of_a_batch_norm_is_some_of_its_channels():
    (x,) = normal((16, 32, 24, 24))
    recording = record(lambda: named(torch.nn.functional.batch_norm(x, None, None, training=True)))
    node = in_detail(recording.outputs)["out"]
    sample = windows.Window().sample_around(node, [9, 20, 3, 3])
    [(axis, start, length)] = sample.spans
    assert axis == 1 and start <= 20 < start + length <= start + 4


def test_rows_whose_two_roundings_cancel_need_no_closer_look():
    """With one query, each row of the keys' gradient is one number times that query."""
    args = normal((2, 4, 1, 64), (2, 4, 512, 64), (2, 4, 512, 64))
    judgement = match(Flash.apply, attention, args, gradients=True)
    assert [(each.verdict, each.element) for each in judgement.outputs] == [("rounding", None)] * 4


def test_a_value_just_below_the_kink_of_a_relu_may_get_across():
    """Among millions of sums, one lies three deviations below zero and errs by four."""
    x, weight = normal((8, 64), (64, 64), dtype=torch.float16)
    x, weight = x.abs() + 1, weight.abs()

    def reference(x, weight, bias):
        return (x.float().sqrt() @ weight.float() + bias).relu()

    sums = x.double().sqrt() @ weight.double()
    noise = 0.42 * 2.0**-11 * (x.double() @ weight.double().square()).sqrt()
    bias = (-sums - 100 * noise).float()
    bias[3, 5] = -sums[3, 5] - 3 * noise[3, 5]
    out = reference(x, weight, bias)
    out[3, 5] = noise[3, 5]  # four deviations above its exact sum
    assert match(out, reference, (x, weight, bias)).verdict == "rounding"
    out[3, 6] = noise[3, 6]
    assert not match(out, reference, (x, weight, bias)).permitted


def test_a_fault_in_one_head_is_named_for_that_head():
    args = normal(*[(2, 3, 96, 64)] * 3)
    out = flash(*args)
    out[1, 2] = flash(*args, scale=1.03)[1, 2]
    judgement = match(out, attention, args)
    assert codes(judgement) == ["other-constant", "in-some-rows", "elements"]
    assert (judgement.where["axis 0"], judgement.where["axis 1"]) == ([[1, 1]], [[2, 2]])
