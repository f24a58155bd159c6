"""What is known of one output once it has been surveyed: the bounds on its window, and the kernels on its sample."""

from collections.abc import Callable, Collection
from itertools import combinations

import numpy as np

from gemmrepro.judge import effects
from gemmrepro.judge.bounds import Bounds, narrow_output, without_limit
from gemmrepro.judge.comparison import Comparison, Difference
from gemmrepro.judge.ladders import Kernel, Ladders, combine, every_kernel
from gemmrepro.judge.lazy import lazy
from gemmrepro.judge.legal import LegalKernels
from gemmrepro.judge.residual import Residual
from gemmrepro.judge.sample import draw_sample
from gemmrepro.judge.survey import Lines, Survey
from gemmrepro.judge.thresholds import (
    ENOUGH,
    LEAST_MISROUNDED,
    LOUDER,
    LOUDER_AT_FULL_PRECISION,
    LOUDER_THAN_USUAL,
    MANY,
    PEAK,
    TOO_LOUD,
    TRUSTED_BOUND,
)
from gemmrepro.operation.floats import finite_part
from gemmrepro.operation.formats import Array
from gemmrepro.simulation.steps import NARROW_STEPS, ONLY_IF_ALLOWED, Narrow

# A kernel takes at most one step of each of these sets.
_RIVALS = (
    {"tf32", "split-inputs", "cast-inputs", "dequantised", "products", "fp8-accumulator"},
    {"partials", "accumulator"},
)
_MOST_STEPS = 3
# Steps that are taken once, after the sum.
_GIVE_KNOWN_BITS: tuple[Narrow, ...] = ("bias", "scalars", "truncation")
# The steps that can give an infinity or a NaN where the result has none.
_OVERFLOWING: tuple[Narrow, ...] = ("partials", "accumulator", "products", "split-inputs")


class Inspection:
    def __init__(self, survey: Survey, bounds: Bounds, allow: Collection[str], among: Array | None = None) -> None:
        """`among` limits the comparison with legal kernels to some elements of the window."""
        self.survey, self.window, self.bounds, self.allow = survey, survey.window, bounds, allow
        self.sample = draw_sample(bounds, np.ones(self.window.out.shape, bool) if among is None else among)
        self.kernels = LegalKernels(self.sample, allow)

    def at(self, lines: Lines) -> "Inspection":
        """Of another part of the same output."""
        return Inspection.of(self.survey.at(lines), self.allow)

    @classmethod
    def of(cls, survey: Survey, allow: Collection[str]) -> "Inspection":
        return cls(survey, Bounds(survey.window), allow)

    @lazy
    def comparison(self) -> Comparison:
        return Comparison(self.sample)

    @lazy
    def outside(self) -> Array:
        """The elements that are beyond the bound for full precision."""
        outside: Array = self.window.excess > self.bounds.expected
        return outside

    @lazy
    def is_full_precision(self) -> bool:
        """At large K a narrow step's error fits inside the bound, so the output must be as quiet as kernels are too."""
        if self.outside.any():
            return False
        if not self.window.misrounded.any():
            return True
        if self.kernels.shown:
            return False
        sample, count = self.sample, self.comparison.count
        # Errors to nearest add up as the root of their number. This spares kernels whose simulations were lucky.
        luck = sample.bounds.accumulator.unit * np.sqrt(self.window.k) * sample.residual.reach
        if count < ENOUGH:
            luck = np.minimum(sample.bounds.expected, TRUSTED_BOUND * sample.bounds.size)
        if np.all(sample.residual.excess <= luck):
            return True
        return not self.comparison.is_louder(self.kernels.full, LOUDER_AT_FULL_PRECISION, count, luck)

    @lazy
    def independent(self) -> float:
        return self.comparison.independent_count(every_kernel(self.kernels.common))

    @lazy
    def as_quiet(self) -> list[Kernel]:
        """The kernels with narrow steps that are no louder than the output."""
        return self.comparison.no_louder_than_output(every_kernel(self._every_ladder), self.independent)

    @lazy
    def _every_ladder(self) -> Ladders:
        ladders, resonant = self.kernels.rare, self.kernels.resonant
        return ladders | {"partials": ladders["partials"] + resonant} if resonant else ladders

    def usual(self, bounds: Bounds) -> Array:
        """The most that the common legal kernels err, on the window or on any other piece of the output."""
        if self.is_full_precision:
            return bounds.expected
        limit = bounds.expected + LOUDER * PEAK * self._peak(self.kernels.common) * bounds.size
        return self._with_overflow(limit, bounds.residual, any_order=False)

    @lazy
    def beyond_any_kernel(self) -> Array:
        """Elements whose error proves a defect: those that are too far out, or all if together they are too loud."""
        if self.is_full_precision:
            return self.outside
        bounds, ladders = self.bounds, self._every_ladder
        limit = bounds.generous + TOO_LOUD * PEAK * self._peak(ladders) * bounds.size
        beyond: Array = self.window.excess > self._with_overflow(limit, self.window, any_order=True)
        if beyond.any():
            return beyond
        loudest = [max(kernels, key=self._loudness) for kernels in _by_rivals(ladders)]
        # Magnitudes are added, so that two steps' errors cannot cancel.
        together = [Kernel(np.sum([np.abs(each.error) for each in loudest], axis=0))] if loudest else []
        if self.comparison.is_louder(
            together + every_kernel(ladders), TOO_LOUD, self.independent, self.sample.bounds.generous
        ):
            return self.window.excess > bounds.generous
        return beyond

    def is_like_usual_kernel(self, as_part: bool = False) -> bool:
        """Whether the error needs no promise: it is a usual kernel's noise, or a simulated kernel nearly gives it.

        `as_part` is for a part that was chosen from an output with such noise. It may be fainter, or a little louder.
        """
        sample, kernels = self.sample, self.kernels
        misrounded = sample.residual.misrounded & sample.counted
        if misrounded.any() and not sample.residual.out[misrounded].any():  # any fault can give zeros
            return False
        sensitive = sample.bounds.sensitive & sample.counted
        is_faint = sensitive.sum() >= ENOUGH and misrounded[sensitive].mean() < LEAST_MISROUNDED

        def excuses(step: Narrow, kernel: Kernel) -> bool:
            if self._is_constant:
                is_one_rounding_off = np.all(sample.residual.excess <= sample.bounds.grain)
                return kernel.is_usual and bool(is_one_rounding_off or kernels.nearly_gives(kernel))
            if kernel.is_usual and (step != "partials" or as_part or not is_faint):
                return bool(kernel.error.any())
            return step not in ONLY_IF_ALLOWED and misrounded.sum() >= ENOUGH and kernels.nearly_gives(kernel)

        usual = _only(self._not_ruled_out(kernels.common), excuses)
        return bool(self._explanations(usual, LOUDER if as_part else LOUDER_THAN_USUAL))

    @lazy
    def _is_constant(self) -> bool:
        """Whether the output is many copies of a few sums, so that its error is a few numbers and no noise."""
        return self.comparison.count < ENOUGH and self.sample.residual.out.size >= MANY

    @lazy
    def _errs_in_last_rounding(self) -> bool:
        """Whether each element is one of the two numbers beside its exact value, and often not the nearer one."""
        window = self.window
        is_often = window.distinct.sum() >= MANY and window.misrounded[window.distinct].mean() >= LEAST_MISROUNDED
        return bool(is_often) and self._is_within_an_ulp(window.error, self.bounds)

    def _is_within_an_ulp(self, error: Array, bounds: Bounds) -> bool:
        of_sums = LOUDER * self.comparison.peak(self.kernels.full) * bounds.size
        return bool(np.all(np.abs(error) <= 2 * bounds.residual.slack + of_sums))

    def explanations(self, ladders: Ladders) -> list[list[Narrow]]:
        """Each smallest set of steps whose kernels err as the output does."""
        return self._explanations(self._not_ruled_out(ladders), LOUDER)

    def _not_ruled_out(self, ladders: Ladders) -> Ladders:
        if self._is_constant:  # a loud kernel errs by some amount there, and not by any amount below that
            gives = self.kernels.nearly_gives
            return _only(ladders, lambda _, each: (each.is_usual and bool(each.error.any())) or gives(each))
        # Beside other noise, cutting the result looks like any small loss. So it is never suggested there.
        may_cut = "truncation" in self.kernels.common or "truncation" in self.allow
        ladders = _only(ladders, lambda step, _: may_cut or step != "truncation")
        if not self._errs_in_last_rounding:
            return ladders
        # Narrow sums show in the elements that are far smaller than their partial sums, if there are any.
        residual, bounds = self.sample.residual, self.sample.bounds
        if np.count_nonzero(self.sample.counted & (residual.slack < bounds.grain / 4)) < ENOUGH:
            return ladders

        def is_as_near(step: Narrow, kernel: Kernel) -> bool:
            error = finite_part(residual.stored(residual.exact + kernel.error) - residual.exact)
            return self._is_within_an_ulp(error, bounds)

        ladders = _only(ladders, is_as_near)
        if any(map(self.kernels.nearly_gives, every_kernel(ladders))):
            return ladders
        return ladders | {"stochastic": effects.rounding_at_random(residual)}

    def _explanations(self, ladders: Ladders, louder: float) -> list[list[Narrow]]:
        window = self.window
        overflowed = self.outside & ~window.finite
        if np.any(overflowed & (window.excess > self.usual(self.bounds))):
            return []
        found: list[list[Narrow]] = []
        for steps in self._sets_of_steps(ladders):
            if any(set(smaller) <= set(steps) for smaller in found):
                continue
            if overflowed.any() and not set(steps) & set(_OVERFLOWING):
                continue
            kernels = combine(ladders, steps)
            if set(steps) <= set(_GIVE_KNOWN_BITS) and (self.comparison.count >= ENOUGH or self._is_constant):
                kernels = [kernel for kernel in kernels if self.kernels.nearly_gives(kernel)]
            if self.comparison.difference(kernels, louder) is None:
                found.append(steps)
        return [self._with_all_shown(steps) for steps in found]

    def _with_all_shown(self, steps: list[Narrow]) -> list[Narrow]:
        """A kernel that rounds twice is listed under one of its steps, and needs leave for both."""
        shown = self.kernels.shown
        if shown is None or shown.step not in steps:
            return steps
        return [step for step in NARROW_STEPS if step in (*steps, *shown.steps)]

    def difference(self) -> Difference:
        """How an output that no steps explain is unlike the common kernels."""
        return self.comparison.difference(every_kernel(self.kernels.common)) or "uneven"

    def _sets_of_steps(self, ladders: Ladders) -> list[list[Narrow]]:
        """The smallest first. A rounding that the error follows is in every one."""
        available = [step for step in NARROW_STEPS if step in ladders]
        shown = self.kernels.shown

        def is_possible(steps: tuple[Narrow, ...]) -> bool:
            if any(len(rivals.intersection(steps)) > 1 for rivals in _RIVALS):
                return False
            if not self.kernels.followed.keys() <= set(steps):
                return False
            if shown is not None:
                return bool(self.kernels.like_shown.intersection(steps))
            # Rounded products that do not show would only lend their structure to another step.
            return steps == ("products",) or "products" not in steps

        sets = (steps for count in range(1, _MOST_STEPS + 1) for steps in combinations(available, count))
        return [list(steps) for steps in sets if is_possible(steps)]

    def _peak(self, ladders: Ladders) -> float:
        return sum(self.comparison.peak(kernels) for kernels in _by_rivals(ladders))

    def _loudness(self, kernel: Kernel) -> float:
        return float(np.square(kernel.error / self.sample.bounds.size).sum())

    def _with_overflow(self, limit: Array, part: Residual, any_order: bool) -> Array:
        shown = self.kernels.shown
        if shown and shown.step == "split-inputs":  # an infinity meets small pieces of both signs
            limit = np.where(part.has_special_factor & np.isnan(part.out), np.inf, limit)
        form = narrow_output(part.piece)
        return without_limit(limit, part, form, any_order) if form else limit


def _only(ladders: Ladders, keeps: Callable[[Narrow, Kernel], bool]) -> Ladders:
    kept = {step: [kernel for kernel in kernels if keeps(step, kernel)] for step, kernels in ladders.items()}
    return {step: kernels for step, kernels in kept.items() if kernels}


def _by_rivals(ladders: Ladders) -> list[list[Kernel]]:
    """Lists of kernels, such that a real kernel has the errors of at most one from each."""
    sets = [*_RIVALS, *({str(step)} for step in ladders if not any(step in rivals for rivals in _RIVALS))]
    lists = [[kernel for step in ladders if step in steps for kernel in ladders[step]] for steps in sets]
    return [kernels for kernels in lists if kernels]
