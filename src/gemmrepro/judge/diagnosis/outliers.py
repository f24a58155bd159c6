"""A few large errors in an output that is otherwise at full precision.

A kernel may take narrow steps in some tiles only, as stream-K does. But steps that put one element of a tile several
roundings off leave few of its neighbours correctly rounded.
"""

import math
import sys

import numpy as np

from gemmrepro.judge.bounds import Bounds
from gemmrepro.judge.survey import Survey
from gemmrepro.judge.thresholds import LOG_CHANCE_OF_OUTLIERS, SEVERAL_ROUNDINGS
from gemmrepro.operation.formats import Array

_DEVIATIONS = np.geomspace(0.1, 256, 100)  # the levels of noise that are tried, in units of the resolution


def lone_errors(bounds: Bounds, survey: Survey) -> Array:
    """The large errors, if no level of noise could give both them and the rest of the worst one's tile."""
    window, tiles = bounds.residual, survey.tile_numbers
    levels = np.where(bounds.sensitive, (window.excess - bounds.expected) / bounds.resolution, 0)
    worst = np.unravel_index(np.argmax(levels), levels.shape)
    as_coarse = bounds.resolution >= bounds.resolution[worst] / 2  # far smaller sums may stay exact
    peers = (tiles == tiles[worst]) & bounds.sensitive & as_coarse
    loud = np.sort(levels[peers & (levels > SEVERAL_ROUNDINGS)])[::-1]
    size, quiet = int(peers.sum()), int((peers & ~window.misrounded).sum())
    # One element alone is left to a probe.
    chances = (_chance(size, quiet, count, level) for count, level in enumerate(loud[1:], 2))
    return (levels > SEVERAL_ROUNDINGS) & (
        min(chances, default=0) + math.log(max(len(loud), 1)) < LOG_CHANCE_OF_OUTLIERS
    )


def _chance(size: int, quiet: int, loud: int, level: float) -> float:
    """The logarithm of a bound: that `loud` elements pass `level` and `quiet` others stay within the resolution.

    A sum of rounding errors has lighter tails than the normal distribution, and a bias makes the quiet ones rarer.
    """
    ways = math.log(math.comb(size, loud) * math.comb(size - loud, quiet))
    return ways + max(
        loud * math.log(max(math.erfc(level / scale), sys.float_info.min)) + quiet * math.log(math.erf(1 / scale))
        for scale in _DEVIATIONS * math.sqrt(2)
    )
