"""Errors that prove a fault by where they sit.

A kernel may take narrow steps in some tiles only, as stream-K does. But it does not change its arithmetic inside a
tile, and steps that put one element of a tile several roundings off leave few of its neighbours correctly rounded.
"""

import math
import sys

import numpy as np

from gemmrepro.core.formats import Array
from gemmrepro.judge.thresholds import LOG_CHANCE_OF_OUTLIERS, LOG_CHANCE_OF_PLACE, SEVERAL_ROUNDINGS, SOME_TILES
from gemmrepro.products.judging.bounds import Bounds
from gemmrepro.products.judging.survey import Survey

_DEVIATIONS = np.geomspace(0.1, 256, 100)  # the levels of noise that are tried, in units of the resolution


def cuts_through_tiles(marked: Array, sensitive: Array, survey: Survey) -> bool:
    """Whether the marks keep, beyond chance, to some rows or columns of a few tiles."""
    marked, tiles, out = marked & sensitive, survey.tile_numbers, survey.window.out
    touched = np.isin(tiles, tiles[marked]) & sensitive
    if not 0 < touched.sum() <= SOME_TILES * sensitive.sum():
        return False
    for axis, others in ((1, (0, 2)), (2, (0, 1))):
        hit = marked.any(others, keepdims=True)
        # Equal values in one line may come from near-copies of one sum, so they count once.
        marks = np.unique(np.nonzero(marked)[axis] + 1j * np.nan_to_num(out[marked])).size
        choices = math.log(math.comb(int(touched.any(others).sum()), int(hit.sum())))
        if choices + marks * math.log((touched & hit).sum() / touched.sum()) < LOG_CHANCE_OF_PLACE:
            return True
    return False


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
