"""How much an output says about the kernel that made it.

Among thousands of plans, one gives any few numbers. A plan is evidence only where the output could have refuted it.
"""

import numpy as np

from gemmrepro.judge.residual import Residual
from gemmrepro.judge.thresholds import TELLING_BITS
from gemmrepro.operation.floats import limits
from gemmrepro.operation.formats import Array


def tells_from(part: Residual, rival: Array) -> bool:
    """Whether the output differs from a rival's in so many distinct sums that no plan gives them all by luck."""
    return _bits_against(part, rival) >= TELLING_BITS


def _bits_against(part: Residual, rival: Array) -> float:
    """An element that is d ulps from the rival's is one of 2d + 1 values as near, so it tells log2(2d + 1) bits."""
    used = part.distinct & np.isfinite(rival)
    pairs, counts = np.unique(rival[used] + 1j * part.out[used], return_counts=True)
    expected, got = pairs.real, pairs.imag
    ulps = np.abs(got - expected) / (2 * limits(part.format).half_ulp(np.maximum(np.abs(got), np.abs(expected))))
    bits = np.log2(2 * np.ceil(ulps) + 1)

    # On nearly constant data, distinct sums still round alike. So one value of the output counts once. It counts again
    # for each element with the same rival's value that came out otherwise, since a plan had to say which was which.
    _, same_got, sharing = np.unique(got, return_inverse=True, return_counts=True)
    _, same_expected = np.unique(expected, return_inverse=True)
    otherwise = np.bincount(same_expected, counts)[same_expected] - counts
    return float(np.sum(bits * (1 / sharing[same_got] + np.minimum(counts - 1, otherwise))))
