"""What is known of one output once it has been surveyed: the bounds on its window, and the kernels on its sample."""

from collections.abc import Collection

import numpy as np

from gemmrepro.core.formats import Array
from gemmrepro.core.lazy import lazy
from gemmrepro.judge.comparison import Comparison, Kernel, Ladders, every_kernel
from gemmrepro.judge.places import Lines
from gemmrepro.judge.thresholds import ENOUGH, LOUDER, LOUDER_AT_FULL_PRECISION, PEAK, TOO_LOUD, TRUSTED_BOUND
from gemmrepro.products.judging.bounds import Bounds, narrow_output, without_limit
from gemmrepro.products.judging.legal import LegalKernels
from gemmrepro.products.judging.residual import Residual
from gemmrepro.products.judging.survey import Survey, draw_sample

# A kernel takes at most one step of each of these sets.
RIVAL_STEPS = (
    {"tf32", "split-inputs", "cast-inputs", "dequantised", "products", "fp8-accumulator"},
    {"partials", "accumulator"},
)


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
        return Comparison(self.sample.residual, self.sample.bounds.size, self.sample.counted)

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
        ladders, equal_slices = self.kernels.with_rare, self.kernels.equal_slices
        return ladders | {"partials": ladders["partials"] + equal_slices} if equal_slices else ladders

    def legal_limit(self, bounds: Bounds) -> Array:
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


def _by_rivals(ladders: Ladders) -> list[list[Kernel]]:
    """Lists of kernels, such that a real kernel has the errors of at most one from each."""
    sets = [*RIVAL_STEPS, *({str(step)} for step in ladders if not any(step in rivals for rivals in RIVAL_STEPS))]
    lists = [[kernel for step in ladders if step in steps for kernel in ladders[step]] for steps in sets]
    return [kernels for kernels in lists if kernels]
