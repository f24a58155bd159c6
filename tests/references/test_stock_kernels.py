"""Healthy outputs of the algorithms that cuDNN and PyTorch choose, emulated so that they need no GPU."""

from functools import partial

import pytest
import torch
from references.kernels import normal
from torch.nn import functional

from gemmrepro import match
from gemmrepro.references import as_written
from gemmrepro.references.inquiry import OutputInquiry


def weight_gradient(upstream, x):
    return torch.nn.grad.conv2d_weight(x, (upstream.shape[1], x.shape[1], 3, 3), upstream, padding=1)


def winograd_weight_gradient(upstream, x):
    """F(3 x 3, 4 x 4), from the values of polynomials at five points and at infinity."""
    points = x.new_tensor([0, 1, -1, 2, -2], dtype=torch.float64)

    def at_points(terms):
        powers = points[:, None] ** torch.arange(terms, device=x.device)
        return torch.cat([powers, torch.eye(terms, device=x.device)[-1:]])

    back, of_upstream, of_x = at_points(3).T.float(), at_points(4).float(), at_points(6).inverse().T.float()
    left = of_upstream @ upstream.unfold(2, 4, 4).unfold(3, 4, 4) @ of_upstream.T
    right = of_x @ functional.pad(x, (1, 1, 1, 1)).unfold(2, 6, 4).unfold(3, 6, 4) @ of_x.T
    return back @ torch.einsum("nkhwij,nchwij->kcij", left, right) @ back.T


def sparse_tensors(channels, size):
    """As after a ReLU and before a pooling, so that some taps have few terms or none."""
    upstream, x = normal(*[(2, channels, size, size)] * 2, dtype=torch.float32)
    return upstream * (upstream.abs() > 1.5), (
        x - torch.linspace(0, 2.5, channels, device=x.device)[:, None, None]
    ).relu()


def cut_to_tf32(x):
    return (x.view(torch.int32) & -(1 << 13)).view(torch.float32)


@pytest.mark.parametrize("size", [8, 28])
def test_winograds_weight_gradient_passes_and_hides_no_lost_sample(size):
    upstream, x = args = sparse_tensors(32, size)
    assert match(winograd_weight_gradient(*args), weight_gradient, args).verdict == "rounding"
    assert match(winograd_weight_gradient(upstream[1:], x[1:]), weight_gradient, args).verdict == "defect"


@pytest.mark.slow
def test_a_large_weight_gradient_whose_factors_are_cut_to_tf32_is_no_defect(monkeypatch):
    args = sparse_tensors(320, 6)
    out = weight_gradient(*(cut_to_tf32(each).double() for each in args)).float()
    assert match(out, weight_gradient, args).narrow == ["tf32"]
    # As if one element, outside the part that showed TF32, had been a little beyond its simulation.
    monkeypatch.setattr(OutputInquiry, "is_as_quiet_as", lambda self, precision: False)
    assert match(out, weight_gradient, args).verdict == "inconclusive"


def test_the_gpus_approximate_tanh_passes_in_fp32_and_a_cruder_one_does_not():
    (x,) = normal((64, 256), dtype=torch.float32)

    def approximated(share):
        return (x.double().tanh() * (1 + share * (x * 100).sin())).float()

    assert match(approximated(2.0**-17.5), torch.tanh, (x,)).verdict == "rounding"
    assert not match(approximated(2.0**-13), torch.tanh, (x,)).permitted


def scan_in_own_format(x):
    """As PyTorch's kernel does on a GPU: in rounds that each add what lies twice as far back."""
    for distance in (1 << power for power in range(x.shape[-1].bit_length() - 1)):
        x = x + functional.pad(x, (distance, -distance))
    return x


def test_a_scan_may_be_as_loud_as_the_references_own(monkeypatch):
    def called_in(op, formats, dtype, kwargs, x, axis):
        return scan_in_own_format(x.to(dtype)).double()

    x = normal((4, 1024))[0] + 1
    monkeypatch.setattr(as_written, "_called_in", called_in)
    monkeypatch.setattr(as_written, "narrowings", lambda *args: [])  # which fit no scan that is long enough
    out, reference = scan_in_own_format(x), partial(torch.cumsum, dim=-1)
    other_order = scan_in_own_format(x.view(4, 512, 2).sum(-1)).repeat_interleave(2, -1)
    out[:, 1::2] = other_order[:, 1::2]
    assert match(out, reference, (x,)).verdict == "rounding"
    assert match(out * 1.03, reference, (x,)).verdict == "defect"


def test_the_gradient_of_a_softmax_in_fp16_may_round_its_subnormal_terms():
    x, upstream = normal((3, 2000), (3, 2000), dtype=torch.float16)
    weights = (x * 4).softmax(-1)

    def reference(upstream, weights):
        upstream, weights = upstream.float(), weights.float()
        return (weights * (upstream - (upstream * weights).sum(-1, keepdim=True))).half()

    terms = (upstream * weights).float()
    out = (terms - weights.float() * terms.sum(-1, keepdim=True)).half()
    assert match(out, reference, (upstream, weights), allow=["intermediates"]).permitted
    assert not match(out.where(out.abs() > 1e-6, 0), reference, (upstream, weights), allow=["intermediates"]).permitted
