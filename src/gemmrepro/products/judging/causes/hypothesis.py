"""A hypothesis says that the output is the right result plus a known change. This is what it takes to prove one."""

from collections.abc import Callable
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np

from gemmrepro.core.formats import Array
from gemmrepro.judge.comparison import Kernel
from gemmrepro.judge.judgement import Reason
from gemmrepro.judge.slopes import slope
from gemmrepro.judge.thresholds import (
    CHANCE,
    ENOUGH,
    FULL_SIZE,
    LEAST_FREEDOM,
    MANY,
    MIMICKED,
    SIGNIFICANT,
    SWALLOWED_PER_NOISE,
)
from gemmrepro.products.judging.evidence import Evidence
from gemmrepro.products.judging.inspection import Inspection


class Hypothesis(NamedTuple):
    reason: Reason
    change: Array
    # How many additions the change takes away from. Rounding can swallow a small addend whole, which looks the same.
    swallowable: int = 0
    k: tuple[tuple[int, int], ...] = ()  # the first and last k of each range that it is about
    is_fitted: bool = False  # its size was chosen to fit the error
    only_names: bool = False  # a healthy error could follow it, so it proves nothing
    # What is taken out of the change and the error before they are compared. Healthy errors have trends too.
    less: Literal["trend", "gain", "nothing"] = "trend"

    def view(self, evidence: Evidence) -> Callable[[Array], Array]:
        return {"trend": evidence.beyond_trend, "gain": evidence.beyond_gain, "nothing": evidence.weighted}[self.less]


class Support(IntEnum):
    NONE = 0
    NARROW = 1  # the change is there, and so it is in a legal kernel with a narrow step
    SUSPECTED = 2  # it is there and in no simulated kernel, yet a narrow step in an unusual place could make it
    PROVEN = 3


def support(hypothesis: Hypothesis, evidence: Evidence, seen: Inspection, is_noisy: bool) -> Support:
    """A change is proven if the error follows it beyond chance and at its full size, as no legal kernel's error does.

    `is_noisy` says that `evidence.healthy` leaves out roundings that the kernel may have made.
    """
    change = hypothesis.change
    # A region was chosen for its errors, so a change whose size is fitted there could follow them by that choice.
    is_circular = hypothesis.is_fitted and not evidence.region.all()
    if hypothesis.only_names or is_circular or not np.isfinite(change[evidence.used]).all():
        return Support.NONE
    if not hypothesis.swallowable and hypothesis.less != "nothing" and _hits_exactly(evidence, change, seen):
        return Support.PROVEN
    view = hypothesis.view(evidence)
    shift, pattern = view(evidence.shift), view(change)
    fitted = slope(shift, pattern)
    doubt = evidence.doubt_from_lines(pattern) if hypothesis.less == "gain" else 1
    is_significant = evidence.freedom >= ENOUGH and fitted.value > SIGNIFICANT * fitted.standard_error * doubt
    is_no_coincidence = doubt == 1 and _coincidence(shift, pattern, evidence) < CHANCE
    if fitted.value < FULL_SIZE[0] or not (is_significant or is_no_coincidence):
        return Support.NONE

    full_resolution = 2 * seen.bounds.accumulator.unit * evidence.window.reach
    if not _survives_rounding(hypothesis, evidence, seen, full_resolution, shift, pattern):
        return Support.NONE
    if is_noisy and _is_mimicked(hypothesis, seen, seen.kernels.full):
        return Support.NONE
    if is_noisy and _is_mimicked(hypothesis, seen, seen.as_quiet):
        return Support.NARROW
    is_decisive = _survives_rounding(
        hypothesis, evidence, seen, _resolution_shown(evidence, change, seen), shift, pattern
    )
    return Support.PROVEN if is_decisive else Support.SUSPECTED


def _hits_exactly(evidence: Evidence, change: Array, seen: Inspection) -> bool:
    """Whether the change gives each element that is off, to within the last rounding, too often for luck.

    That proves a change that moves only a few elements, such as another activation.
    """
    window = evidence.window
    tolerance = window.slack + seen.bounds.expected
    if np.any((np.abs(window.error - change) > tolerance) & evidence.region & window.finite):
        return False
    moved = evidence.used & (np.abs(window.error) > tolerance)
    # An element that strays by chance lands on one given value about this often.
    chances = np.minimum(tolerance / np.abs(window.error), 1)[moved]
    return bool(np.sum(np.log(np.sort(chances)[:ENOUGH])) < np.log(CHANCE))


def _resolution_shown(evidence: Evidence, change: Array, seen: Inspection) -> Array:
    """The largest term that the kernel can have swallowed, given how quiet the rest of its error is.

    To swallow a term, a kernel must round a sum to the output's format. Where the result is far smaller than that sum,
    the rounding's own error would stand out in it.
    """
    window, resolution = evidence.window, seen.bounds.resolution
    revealing = evidence.used & seen.bounds.revealing
    if revealing.sum() < MANY:
        return resolution
    noise = np.sqrt(np.mean(np.square((window.error - change) / resolution)[revealing]))
    shown: Array = np.minimum(resolution, np.maximum(window.slack, SWALLOWED_PER_NOISE * noise * resolution))
    return shown


def _survives_rounding(
    hypothesis: Hypothesis, evidence: Evidence, seen: Inspection, resolution: Array, shift: Array, pattern: Array
) -> bool:
    """Whether the change is there at its full size in elements where no rounding could have swallowed it."""
    change = evidence.weighted(hypothesis.change)
    if hypothesis.less == "nothing":  # cutting leaves trends of many times the resolution
        swallowed = evidence.weighted(resolution + seen.bounds.expected)
    else:
        swallowed = evidence.weighted(_roundings_within(hypothesis, evidence, resolution) * resolution)
    decisive = np.abs(change) > swallowed
    if decisive.sum() < min(ENOUGH, evidence.used.sum() / 2):
        return False
    if _is_full_size(evidence.weighted(evidence.shift), change, decisive):
        return True
    decisive &= np.abs(pattern) > swallowed
    return bool(decisive.sum() >= ENOUGH) and _is_full_size(shift, pattern, decisive)


def _roundings_within(hypothesis: Hypothesis, evidence: Evidence, resolution: Array) -> float:
    """Each term may meet a rounding of its own, unless they are ordinary terms and the rest shows few roundings."""
    terms, used = hypothesis.swallowable, evidence.used
    share = terms / max(evidence.window.k, 1)
    are_small = np.mean(np.abs(evidence.weighted(hypothesis.change))[used]) < share / 4
    if terms <= 1 or share > 1 / 2 or are_small:
        return terms
    variance = np.mean(np.square((evidence.window.error - hypothesis.change) / resolution)[used])
    # One rounding of a sum that grows from zero to the reach has a variance of a ninth of the resolution squared.
    return float(np.clip(9 * variance * share, 1, terms))


def _is_mimicked(hypothesis: Hypothesis, seen: Inspection, kernels: list[Kernel]) -> bool:
    """Whether one of these kernels has a good part of the change in its own error."""
    evidence = Evidence.of(seen.sample.residual)
    view = hypothesis.view(evidence)
    pattern = view(seen.sample.of(hypothesis.change))
    for kernel in kernels:
        fitted = slope(view(kernel.error), pattern)
        value = fitted.value
        if hypothesis.less != "trend":  # on smooth data, noise to nearest has a trend of either sign
            value = max(value, abs(slope(view(kernel.error - kernel.steady), pattern).value))
        # A slope that is inside the simulation's own noise shows nothing.
        if value > MIMICKED + min(2 * fitted.standard_error, 2 * fitted.plain_error):
            return True
    return False


def _coincidence(seen: Array, pattern: Array, evidence: Evidence) -> float:
    """For a few elements: the chance that each would come this close, of those that the trend has not used up."""
    seen, pattern = seen[evidence.used], pattern[evidence.used]
    if evidence.freedom < LEAST_FREEDOM or len(seen) >= MANY:
        return 1
    closeness = np.abs(seen - pattern).max() / np.abs(seen)
    return float(np.prod(np.sort(np.fmin(closeness, 1))[-evidence.freedom :]))


def _is_full_size(seen: Array, expected: Array, decisive: Array) -> bool:
    share = np.sum((seen * expected)[decisive]) / np.sum(np.square(expected[decisive]))
    return bool(FULL_SIZE[0] < share < FULL_SIZE[1])
