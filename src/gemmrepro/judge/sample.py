"""The part of the window on which legal kernels are simulated: its worst elements, and others at random."""

from dataclasses import dataclass

import numpy as np

from gemmrepro.judge.bounds import Bounds
from gemmrepro.judge.places import OTHER_AXES, Lines
from gemmrepro.judge.residual import Residual
from gemmrepro.operation.formats import Array
from gemmrepro.operation.product import Region

# A thousand elements give the size of the noise to 2%.
SAMPLE_OUTPUTS = 2**10
SAMPLE_TERMS = 2**24  # fewer elements where K is long, since some thirty kernels add them all
_LEAST_OUTPUTS = 2**6
_WORST = 4


@dataclass(frozen=True)
class Sample:
    bounds: Bounds
    lines: Lines  # its place in the window
    counted: Array  # the elements that go into averages: distinct ones, and none that was chosen for being bad

    @property
    def residual(self) -> Residual:
        return self.bounds.residual

    def of(self, values: Array) -> Array:
        """From values for the whole window."""
        return np.asarray(values[np.ix_(*self.lines)])


def draw_sample(bounds: Bounds, among: Array) -> Sample:
    """`among` are the elements of the window that the sample is to stand for."""
    window = bounds.residual
    candidates = [np.flatnonzero(among.any(others)) for others in OTHER_AXES]
    counts = _shape([len(lines) for lines in candidates], window.k)
    if tuple(counts) == window.out.shape:
        return Sample(bounds, (candidates[0], candidates[1], candidates[2]), window.distinct & among)

    badness = np.where(window.finite, window.excess / bounds.size, 0)
    worst = np.unravel_index(np.argsort(-badness, axis=None, kind="stable")[:_WORST], badness.shape)
    random = np.random.default_rng(0)
    batches, rows, columns = (
        np.sort(list(dict.fromkeys([*needed, *random.permutation(lines)]))[:count])
        for needed, lines, count in zip(worst, candidates, counts, strict=True)
    )
    unbiased = among.copy()
    unbiased[worst] = False
    part = Residual(window.piece.take(Region(batches, rows, columns)))
    return Sample(Bounds(part), (batches, rows, columns), part.distinct & unbiased[np.ix_(batches, rows, columns)])


def _shape(extents: list[int], k: int) -> list[int]:
    """As square as it can be, with further batches only where one is too small."""
    outputs = int(np.clip(SAMPLE_TERMS // max(k, 1), _LEAST_OUTPUTS, SAMPLE_OUTPUTS))
    batches, m, n = extents
    rows = min(m, max(int(outputs**0.5), outputs // n))
    columns = min(n, outputs // rows)
    return [min(batches, max(outputs // (rows * columns), 1)), rows, columns]
