"""The figures by which an operator passes at a first look, and by which two runs are compared."""

import math

import pytest
import torch

import gemmrepro
from gemmrepro.models import operator_judging
from gemmrepro.models.separation import FLOATS, distance, separation

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_each_figure():
    own = torch.tensor([1, 2, 4, math.inf, math.nan, math.inf, 3], dtype=torch.float16)
    other = torch.tensor([1, 2 + 2**-10 + 2**-22, 5, 1e6, math.nan, math.inf, math.nan], dtype=torch.float64)
    found = separation(own, other)
    assert (found.largest, found.own_absolute, found.own_squares) == (1, 7, 21)
    assert (found.finite, found.non_finite, found.unlike, found.misrounded, found.beyond) == (3, 3, 2, 3, 2)
    assert found.relative == math.inf and distance(own[:3], 2 * own[:3]) == 0.5


@needs_gpu
@pytest.mark.parametrize("other", FLOATS)
@pytest.mark.parametrize("own", FLOATS)
def test_a_gpu_finds_the_same_figures(own, other):
    torch.manual_seed(0)
    exact = torch.randn(301, 517, dtype=torch.float64) * torch.logspace(-9, 5, 517)
    exact[:2, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    pair = (
        (exact * (1 + torch.randn(301, 1) * 1e-3)).to(own).T,
        exact.roll(1, 0).lerp(exact, 1).to(other).T.contiguous(),
    )
    assert separation(*(x.cuda() for x in pair)) == pytest.approx(separation(*pair), rel=1e-10)


def test_large_elementwise_work_passes_in_pieces_without_the_judge(monkeypatch):
    monkeypatch.setattr(operator_judging, "judge", None)
    torch.manual_seed(0)
    x, gains = torch.randn(3, 700, 64).bfloat16(), torch.randn(3, 1, 64).bfloat16()
    with gemmrepro.capture() as recording:
        out = x.clone().mul_(gains)
    (errors,) = [each.judgement.errors for each in recording.operators]
    assert errors.max_abs == (out.double() - x.double() * gains.double()).abs().max() and not errors.misrounded
