"""The screen's quick ways give the figures of its plain one."""

import math
import warnings

import pytest
import torch
from references.kernels import DEVICE, attention, flash, mlp, normal, rms_norm

from gemmrepro import match
from gemmrepro.references import fused_figures, screen
from gemmrepro.references.figures import Figures
from gemmrepro.references.outputs import named
from gemmrepro.references.precision import permitted_precision
from gemmrepro.references.recording import record

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore:(divide|invalid|overflow).*:RuntimeWarning")  # from the interpreter

# Triton's interpreter has no bf16.
FORMATS = [torch.float16, torch.float32, *[torch.bfloat16] * (DEVICE == "cuda")]
CALLS = {
    "one rounding": (flash, attention, [(1, 2, 40, 24)] * 3),
    "several roundings": (lambda x, w: (x @ w).relu() @ w.mT, lambda x, w: (x @ w).relu() @ w.mT, [(35, 70), (70, 9)]),
    "no noise": (rms_norm, rms_norm, [(3, 130), (130,)]),
    "one row": (mlp, mlp, [(1, 100), (100, 8), (100, 8), (8, 100)]),
    "one number": (torch.sum, torch.sum, [(50,)]),
}


def compared(out, reference, args):
    recording = record(lambda: named(reference(*args)))
    precision = permitted_precision(recording, {"out": out})
    return screen.compared(list(recording.outputs.values()), [out], precision, screen.OneKernel)[0]


def fused(output):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "gemmrepro")
        return Figures(*fused_figures.fused_figures(output.out, output.exact, output.noisy, output.limits).tolist())


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_the_triton_kernel_gives_the_same_figures(name, dtype):
    kernel, reference, shapes = CALLS[name]
    args = normal(*shapes, dtype=dtype)
    out = kernel(*args)
    for each in (out, out * (1 + 4 * torch.finfo(dtype).eps)):
        output = compared(each, reference, args)
        assert fused(output) == pytest.approx(Figures(*output.measured.figures.tolist()), rel=1e-6, abs=1e-9)


@pytest.mark.parametrize("tile", fused_figures._TILES[1:], ids=str)
def test_so_it_does_with_its_other_tiles(tile, monkeypatch):
    kernel, reference, _ = CALLS["several roundings"]
    args = normal((2, 3, 10), (10, 9), dtype=torch.float16)
    output = compared(kernel(*args), reference, args)
    monkeypatch.setattr(fused_figures, "_TILES", (tile,))
    monkeypatch.setattr(fused_figures, "_tiling", fused_figures._tiling.__wrapped__)
    assert fused(output) == pytest.approx(Figures(*output.measured.figures.tolist()), rel=1e-6)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("spoilt", ["out", "exact", "noisy"])
def test_it_passes_nothing_with_a_value_that_is_not_finite(spoilt, value):
    args = normal(*[(1, 1, 8, 8)] * 3, dtype=torch.float16)
    output = compared(flash(*args), attention, args)
    assert output.limits.passes(fused(output))
    getattr(output, spoilt)[0, 0, 5, 3] = value
    assert not output.limits.passes(fused(output))


def test_scores_that_are_rightly_masked_need_no_closer_look():
    def masked_scores(q, k):
        is_later = torch.ones(16, 16, dtype=torch.bool, device=DEVICE).triu(1)
        return (q.float() @ k.float().mT).masked_fill(is_later, -math.inf).to(q.dtype)

    args = normal((16, 8), (16, 8))
    out = masked_scores(*args)
    judgement = match(out, masked_scores, args)
    assert (judgement.verdict, judgement.element, judgement.errors.non_finite) == ("rounding", None, 120)
    for place, value in (((2, 9), math.inf), ((2, 9), 0), ((9, 2), -math.inf), ((9, 2), 100)):
        wrong = out.clone()
        wrong[place] = value
        assert match(wrong, masked_scores, args).verdict == "defect"


def test_tf32_that_is_allowed_needs_no_closer_look_and_hides_no_fault():
    def reference(x, weight):
        return torch.nn.functional.conv1d(x.double(), weight.double()).float()

    args = normal((2, 32, 100), (16, 32, 3), dtype=torch.float32)
    out = reference(*(((each.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) for each in args))
    allowed = match(out, reference, args, allow=["tf32"])
    assert (allowed.verdict, allowed.permitted, allowed.element) == ("reduced-precision", True, None)
    assert not match(out, reference, args).permitted
    assert not match(out * 1.003, reference, args, allow=["tf32"]).permitted
    assert not match(reference(*args) * (1 + 2e-5), reference, args, allow=["tf32"]).permitted


@pytest.mark.parametrize("seed", range(4))
def test_large_weights_on_like_values_need_no_closer_look(seed):
    """As a trained model gives them to a token that is repeated."""
    q, k, v = args = normal(*[(1, 2, 256, 32)] * 3, seed=seed)
    v[..., 2, :] = v[..., 1, :]
    q[..., 0], k[..., :3, 0] = 0, 14
    q[..., 50::50, 0] = 4  # a few queries see little but the first three keys
    judgement = match(flash(*args), attention, args)
    assert (judgement.verdict, judgement.element) == ("rounding", None)
