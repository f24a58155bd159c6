"""Which narrow steps account for an output's error, and whether that needs the caller's promise."""

from collections.abc import Callable
from itertools import combinations

import numpy as np

from gemmrepro.core.formats import Array, finite_part
from gemmrepro.judge.comparison import Kernel, Ladders, combine, every_kernel
from gemmrepro.judge.steps import NARROW_STEPS, ONLY_IF_ALLOWED, Narrow
from gemmrepro.judge.thresholds import ENOUGH, LEAST_MISROUNDED, LOUDER, LOUDER_THAN_USUAL, MANY
from gemmrepro.products.judging import effects
from gemmrepro.products.judging.bounds import Bounds
from gemmrepro.products.judging.inspection import RIVAL_STEPS, Inspection

_MOST_STEPS = 3  # that one kernel takes
# Steps that are taken once, after the sum. On their own they give known bits, and not only noise of some size.
_AFTER_THE_SUM = {"bias", "scalars", "truncation"}
# Steps that can give an infinity or a NaN where the result has none.
_OVERFLOWING = {"partials", "accumulator", "products", "split-inputs"}


def explanations_among(ladders: Ladders, seen: Inspection) -> list[list[Narrow]]:
    """Each smallest set of steps whose kernels err as the output does."""
    return _smallest_sets(_not_ruled_out(ladders, seen), seen, LOUDER)


def is_like_usual_kernel(seen: Inspection, as_part: bool = False) -> bool:
    """Whether the error needs no promise: it is a usual kernel's noise, or a simulated kernel nearly gives it.

    `as_part` is for a part that was chosen from an output with such noise. It may be fainter, or a little louder.
    """
    sample, kernels = seen.sample, seen.kernels
    misrounded = sample.residual.misrounded & sample.counted
    if misrounded.any() and not sample.residual.out[misrounded].any():  # any fault can give zeros
        return False
    sensitive = sample.bounds.sensitive & sample.counted
    is_faint = not as_part and sensitive.sum() >= ENOUGH and misrounded[sensitive].mean() < LEAST_MISROUNDED
    is_one_rounding_off = bool(np.all(sample.residual.excess <= sample.bounds.resolution))

    def excuses(step: Narrow, kernel: Kernel) -> bool:
        if is_constant(seen):
            return kernel.is_usual and is_one_rounding_off  # some kernel gives nearly any few numbers
        if kernel.is_usual and not (is_faint and step == "partials"):
            return bool(kernel.error.any())
        return step not in ONLY_IF_ALLOWED and misrounded.sum() >= ENOUGH and kernels.nearly_gives(kernel)

    usual = _only(_not_ruled_out(kernels.common, seen), excuses)
    return bool(_smallest_sets(usual, seen, LOUDER if as_part else LOUDER_THAN_USUAL))


def is_constant(seen: Inspection) -> bool:
    """Whether the output is many copies of a few sums, so that its error is a few numbers and no noise."""
    return seen.comparison.count < ENOUGH and seen.sample.residual.out.size >= MANY


def _not_ruled_out(ladders: Ladders, seen: Inspection) -> Ladders:
    nearly_gives = seen.kernels.nearly_gives
    if is_constant(seen):  # a loud kernel errs by some amount there, and not by any amount below that
        return _only(ladders, lambda _, each: (each.is_usual and bool(each.error.any())) or nearly_gives(each))

    # Beside other noise, cutting the result looks like any small loss. So it is never suggested there.
    may_cut = "truncation" in seen.kernels.common or "truncation" in seen.allow
    ladders = _only(ladders, lambda step, _: may_cut or step != "truncation")
    if not _errs_only_in_last_rounding(seen):
        return ladders

    residual = seen.sample.residual

    def is_as_near(step: Narrow, kernel: Kernel) -> bool:
        error = finite_part(residual.stored(residual.exact + kernel.error) - residual.exact)
        return _is_within_an_ulp(error, seen.sample.bounds, seen)

    ladders = _only(ladders, is_as_near)
    if any(map(nearly_gives, every_kernel(ladders))):
        return ladders
    return ladders | {"stochastic": effects.rounding_at_random(residual)}


def _errs_only_in_last_rounding(seen: Inspection) -> bool:
    """Each element is one of the two numbers beside its exact value, and often not the nearer one.

    That says something only if there are elements in which narrow sums would have shown.
    """
    window, sample = seen.window, seen.sample
    if window.distinct.sum() < MANY or np.count_nonzero(sample.counted & sample.bounds.revealing) < ENOUGH:
        return False
    is_often = window.misrounded[window.distinct].mean() >= LEAST_MISROUNDED
    return bool(is_often) and _is_within_an_ulp(window.error, seen.bounds, seen)


def _is_within_an_ulp(error: Array, bounds: Bounds, seen: Inspection) -> bool:
    of_sums = LOUDER * seen.comparison.peak(seen.kernels.full) * bounds.size
    return bool(np.all(np.abs(error) <= 2 * bounds.residual.slack + of_sums))


def _smallest_sets(ladders: Ladders, seen: Inspection, louder: float) -> list[list[Narrow]]:
    """The output may be `louder` times as loud as their kernels."""
    window = seen.window
    overflowed = seen.outside & ~window.finite
    if np.any(overflowed & (window.excess > seen.legal_limit(seen.bounds))):
        return []
    has_bits_to_compare = seen.comparison.count >= ENOUGH or is_constant(seen)

    found: list[list[Narrow]] = []
    for steps in _possible_sets(ladders, seen):
        if any(set(smaller) <= set(steps) for smaller in found):
            continue
        if overflowed.any() and _OVERFLOWING.isdisjoint(steps):
            continue
        kernels = combine(ladders, steps)
        if _AFTER_THE_SUM.issuperset(steps) and has_bits_to_compare:
            kernels = list(filter(seen.kernels.nearly_gives, kernels))
        if seen.comparison.mismatch(kernels, louder) is None:
            found.append(steps)
    return [_with_all_shown(steps, seen) for steps in found]


def _possible_sets(ladders: Ladders, seen: Inspection) -> list[list[Narrow]]:
    """The smallest first. A step that the error follows is in every one."""
    available, kernels = [step for step in NARROW_STEPS if step in ladders], seen.kernels

    def is_possible(steps: tuple[Narrow, ...]) -> bool:
        if any(len(rivals.intersection(steps)) > 1 for rivals in RIVAL_STEPS):
            return False
        if not kernels.followed.keys() <= set(steps):
            return False
        if kernels.shown is not None:
            return bool(kernels.like_shown.intersection(steps))
        # Rounded products that do not show would only lend their structure to another step.
        return steps == ("products",) or "products" not in steps

    sets = (steps for count in range(1, _MOST_STEPS + 1) for steps in combinations(available, count))
    return [list(steps) for steps in sets if is_possible(steps)]


def _with_all_shown(steps: list[Narrow], seen: Inspection) -> list[Narrow]:
    """A kernel that rounds twice is listed under one of its steps, and needs leave for both."""
    shown = seen.kernels.shown
    if shown is None or shown.step not in steps:
        return steps
    return [step for step in NARROW_STEPS if step in (*steps, *shown.steps)]


def _only(ladders: Ladders, keeps: Callable[[Narrow, Kernel], bool]) -> Ladders:
    kept = {step: [kernel for kernel in kernels if keeps(step, kernel)] for step, kernels in ladders.items()}
    return {step: kernels for step, kernels in kept.items() if kernels}
