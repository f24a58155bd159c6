"""A kernel that reads or writes in the wrong places is told so."""

import pytest
import torch
from references.kernels import DEVICE, codes, mlp, normal, rms_norm
from torch.nn import functional

from gemmrepro import match


def attention(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v)


def rotated(x, cos, sin):
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def rotated_neighbours(x, cos, sin):
    first, second = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([first * cos - second * sin, second * cos + first * sin], -1).flatten(-2).to(x.dtype)


def gated(x):
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def convolution(x, weight):
    return functional.conv1d(x, weight, groups=4)


def running_sum(x):
    return x.cumsum(-1)


QKV, ROTARY, NORM = [(3, 2, 20, 32)] * 3, [(2, 12, 32), (12, 16), (12, 16)], [(12, 48), (48,)]
MISTAKES = [
    (attention, lambda q, k, v: attention(q, k[:1], v[:1]), QKV, "axis 0 of `k` and `v`, the kernel reads index 0"),
    (rotated, rotated_neighbours, ROTARY, "the kernel pairs each element with its neighbour"),
    (rotated_neighbours, rotated, ROTARY, "the kernel pairs each element with its like in the other half"),
    (rotated, lambda x, cos, sin: rotated(x, cos, -sin), ROTARY, "`sin` with the other sign"),
    (rotated, lambda x, *tables: rotated(x, *(t.roll(1, 0) for t in tables)), ROTARY, "`sin` one place too early"),
    (gated, lambda x: gated(x.roll(32, -1)), [(6, 64)], "exchanges the two halves of the last axis of `x`"),
    (mlp, lambda x, gate, up, down: mlp(x, up, gate, down), [(6, 16), *[(16, 24)] * 2, (24, 16)], "`gate` for `up`"),
    (convolution, lambda x, w: convolution(x, w.flip(-1)), [(2, 4, 30), (4, 1, 3)], "`weight` backwards along axis 2"),
    (running_sum, lambda x: running_sum(x.view(2, -1, 64)).view(2, -1), [(2, 256)], "afresh after every 64 terms"),
    (rms_norm, lambda x, w: torch.cat([rms_norm(x, w)[:8], x[8:]]), NORM, "still have the values of `x`"),
    (rms_norm, lambda x, w: rms_norm(x, w)[[*range(8), 2, 0, 5, 1]], NORM, "row [8] has the values of [2]"),
]


@pytest.mark.parametrize(("reference", "kernel", "shapes", "words"), MISTAKES, ids=[each[3] for each in MISTAKES])
def test_the_cause_names_the_slip(reference, kernel, shapes, words):
    judgement = match(kernel, reference, normal(*shapes, seed=3))
    assert judgement.verdict == "defect"
    assert words in judgement.cause


def test_a_kernel_that_ignores_strides_is_told_whose():
    q, k, v = (each.transpose(1, 2) for each in normal(*[(2, 20, 3, 32)] * 3))
    judgement = match(attention(q, k, v.as_strided(v.shape, v.contiguous().stride())), attention, (q, k, v))
    assert "reads `v` as if it were contiguous, though its strides are (1920, 32, 96, 1)" in judgement.cause


def test_an_integer_argument_can_be_misread_too():
    def scaled(x, table, places):
        return x * table[places]

    args = *normal((3, 8, 32), (10, 32)), torch.arange(24, device=DEVICE).view(3, 8) % 10
    assert "axis 0 of `places`, the kernel reads index 0" in match(scaled(*args[:2], args[2][:1]), scaled, args).cause


def test_a_change_that_fits_only_the_sample_is_not_named():
    """In batch 1, reading batch 0 and reading the batch before are the same."""
    x, weight = normal((4, 256, 64), (4, 1, 64))
    x[1] *= 100
    judgement = match(x * weight.roll(1, 0), lambda x, weight: x * weight, (x, weight))
    assert "reads `weight` one place too early along axis 0" in judgement.cause


def test_rows_of_other_data_get_no_cause():
    x, weight = normal(*NORM)
    out = rms_norm(x, weight)
    out[8:] = rms_norm(*normal((4, 48), seed=9), weight)
    assert codes(match(out, rms_norm, (x, weight))) == ["too-large", "elements"]


def test_a_wrong_gradient_of_the_values_is_not_taken_for_a_query():
    class Spoilt(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, upstream: upstream + upstream.flip(-1) / 2)

    args = normal((1, 1, 20, 32), (1, 1, 22, 32), (1, 1, 22, 32))
    judgement = match(lambda q, k, v: attention(q, k, Spoilt.apply(v)), attention, args, gradients=True)
    assert (judgement.name, codes(judgement)) == ("v.grad", ["in-output", "too-large", "elements"])


def test_no_causal_convention_is_named_for_a_mask_of_padding():
    def padded(q, k, v, keys):
        return functional.scaled_dot_product_attention(q, k, v, (torch.arange(24, device=DEVICE) < keys)[None])

    args = normal((1, 1, 20, 32), (1, 1, 24, 32), (1, 1, 24, 32))
    judgement = match(padded(*args, 12), padded, (*args, 16))
    assert "misses keys 12 to 15" in judgement.cause
