"""Whether an output errs as some simulated kernels do: no more, not far less, and with no structure that they lack.

Every error is divided by its element's size first.
"""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from gemmrepro.core.formats import Array, finite_part, limits
from gemmrepro.judge.deviation import Deviation
from gemmrepro.judge.steps import Narrow
from gemmrepro.judge.thresholds import ENOUGH, LOUDER, MANY, PEAK, QUIETER, REFUTED, STRUCTURE

Mismatch = Literal["louder", "uneven", "structured"]


class Kernel(NamedTuple):
    """A simulated kernel is its error."""

    error: Array  # on the sample, before the last rounding
    rounding: float = 0  # its coarsest single rounding, relative to a sum's reach
    steady: Array | float = 0  # the part of the error that every kernel of its kind has: cutting, or rounded inputs
    is_usual: bool = True  # so common, and so quiet, that its noise excuses an error with nothing promised


Ladders = dict[Narrow, list[Kernel]]  # for each narrow step the kernels that take it, from quiet to loud


def all_steady(kernels: list[Kernel]) -> list[Kernel]:
    """For kernels whose error is no matter of luck."""
    return [kernel._replace(steady=kernel.error) for kernel in kernels]


def unusual(kernels: list[Kernel]) -> list[Kernel]:
    return [kernel._replace(is_usual=False) for kernel in kernels]


def combine(ladders: Ladders, steps: Iterable[Narrow]) -> list[Kernel]:
    """Kernels that take all these steps. The errors of different steps are small, so they add."""
    return [
        Kernel(
            np.sum([each.error for each in parts], axis=0),
            max(each.rounding for each in parts),
            sum(each.steady for each in parts),
        )
        for parts in product(*(ladders[step] for step in steps))
    ]


def every_kernel(ladders: Ladders) -> list[Kernel]:
    return [kernel for kernels in ladders.values() for kernel in kernels]


class _Profile(NamedTuple):
    """Of several outputs at once, which are the first axis."""

    level: Array  # the mean root of the excess, which a few large errors hardly move
    level_spread: Array  # the standard deviation of that root
    scatter: Array  # the root mean square of the error, less any part that follows the result
    structure: Array  # outputs x tests, in standard errors


class Comparison:
    def __init__(self, residual: Deviation, size: Array, counted: Array) -> None:
        """`size` is what each element's error is measured by. Only the `counted` elements go into averages."""
        self.residual, self.size, self.counted = residual, size, counted
        self.count = max(int(self.counted.sum()), 1)
        self.own = self._profile(self.residual.out[None])

    def mismatch(self, kernels: Sequence[Kernel], louder: float = LOUDER) -> Mismatch | None:
        """How the output is unlike these kernels, or None if it could be one of their kind."""
        if not kernels:
            return "louder"
        independent = self.independent_count(kernels)
        if self.is_louder(kernels, louder, independent):
            return "louder"
        alike = self.no_louder_than_output(kernels, independent)
        if not alike or self.is_louder(alike, LOUDER, independent):
            return "uneven"  # quiet in most elements, and loud in some
        return "structured" if independent >= ENOUGH and self._has_more_structure(alike) else None

    def independent_count(self, kernels: Sequence[Kernel]) -> float:
        """How many independent errors the sample is worth.

        On smooth data neighbouring sums round the same way. Noise then leans to one side by z standard errors, and
        not by one, as if there were z squared times fewer elements. Kernels with many slices do that on any data of
        one sign, so it is the kernels that lean least that count.
        """
        noises = [each.error - each.steady for each in kernels if np.any(each.error != each.steady)]
        if not noises:
            return self.count
        leans = np.abs(self._structure(np.array(noises) / self.size * self.counted)[:, :2]).max(1)
        return self.count / max(float(np.quantile(leans, 0.25)) ** 2, 1)

    def peak(self, kernels: Sequence[Kernel]) -> float:
        """The largest error of any of them. On few elements, at least that of their coarsest rounding."""
        simulated = max((float(np.max(np.abs(each.error) / self.size)) for each in kernels), default=0)
        return max([simulated, *(each.rounding for each in kernels if self.count < MANY)])

    def is_louder(
        self, kernels: Sequence[Kernel], factor: float, independent: float, allowed: Array | float = 0
    ) -> bool:
        """Than `factor` times the loudest of them, in its worst element or in its mean square.

        `allowed` is first taken off each element's error.
        """
        excess = np.where(self.residual.finite, np.maximum(self.residual.excess - allowed, 0), 0) / self.size
        peak = factor * PEAK * self.peak(kernels)
        if excess.max() > peak or not kernels:
            return bool(excess.any())
        errors = factor * np.abs([each.error for each in kernels])
        expected = self._mean(self._square_of_excess(errors) / np.square(self.size)).max()
        # Where few elements cross a rounding boundary, one of them more or less changes the mean by this much.
        luck = peak**2 / independent
        return bool(self._mean(np.square(excess)) > expected + luck)

    def no_louder_than_output(self, kernels: Sequence[Kernel], independent: float) -> list[Kernel]:
        """Those that could have made an output that is as quiet as this one is in most of its elements."""
        if independent < ENOUGH or not kernels:
            return list(kernels)
        theirs = self._profile(self._outputs(kernels))
        luck = REFUTED * theirs.level_spread / np.sqrt(independent)
        alike = (theirs.level - luck <= QUIETER * self.own.level) & (theirs.scatter <= QUIETER * self.own.scatter)
        return [kernel for kernel, is_alike in zip(kernels, alike, strict=True) if is_alike]

    def is_louder_throughout(self, kernels: Sequence[Kernel]) -> bool:
        """Whether even the output's usual error is beyond all of theirs."""
        return bool(not kernels or self.own.level > self._profile(self._outputs(kernels)).level.max() * LOUDER)

    def _outputs(self, kernels: Sequence[Kernel]) -> Array:
        return self.residual.stored(self.residual.exact + np.array([each.error for each in kernels]))

    def _square_of_excess(self, errors: Array) -> Array:
        """What an error d before the last rounding adds to the mean square of `Deviation.excess`.

        The rounding adds an error that is uniform over one ulp. So the excess is uniform from `low`, which is
        max(d - ulp, 0), up to d, with a chance of (d - low) / ulp, and otherwise zero. Using this expectation, and not
        the simulation's own roundings, spares the comparison their luck.
        """
        ulp = 2 * limits(self.residual.format).half_ulp(finite_part(self.residual.exact))
        low = np.maximum(errors - ulp, 0)
        squares: Array = np.minimum(errors / ulp, 1) * (errors**2 + errors * low + low**2) / 3
        return squares

    def _has_more_structure(self, kernels: Sequence[Kernel]) -> bool:
        """The output may lean twice as far as they do. Noise to nearest leans either way, and cutting only one."""
        theirs = self._profile(self._outputs(kernels)).structure
        noises = np.array([each.error - each.steady for each in kernels]) / self.size * self.counted
        margin = STRUCTURE + np.abs(self._structure(noises)).max(0)
        lowest, highest = 2 * np.minimum(theirs.min(0), 0) - margin, 2 * np.maximum(theirs.max(0), 0) + margin
        return bool(np.any((self.own.structure < lowest) | (self.own.structure > highest)))

    def _mean(self, values: Array) -> Array:
        mean: Array = np.where(self.counted, values, 0).sum((-3, -2, -1)) / self.count
        return mean

    def _profile(self, outputs: Array) -> _Profile:
        residual = self.residual
        error, exact = finite_part(outputs - residual.exact), finite_part(residual.exact) / self.size
        excess = np.maximum(np.abs(error) - limits(residual.format).half_ulp(outputs) - residual.function_error, 0)
        level = self._mean(np.sqrt(excess / self.size))
        level_spread = np.sqrt(np.maximum(self._mean(excess / self.size) - level**2, 0))

        gain = np.nan_to_num(self._mean(error / self.size * exact) / self._mean(exact * exact))
        scatter = np.sqrt(self._mean(np.square(error / self.size - gain[:, None, None, None] * exact)))

        # Against the rounded result, so that an element that is right adds no noise.
        shift = np.where((excess > 0) & self.counted, finite_part(outputs - residual.rounded) / self.size, 0)
        return _Profile(level, level_spread, scatter, self._structure(shift))

    def _structure(self, errors: Array) -> Array:
        """Whether errors follow the result, and whether they share a sign: overall, by column and by row."""
        agreements = (errors * finite_part(self.residual.exact) / self.size, errors)
        overall = [_lean(agreement, (1, 2, 3)) for agreement in agreements]
        by_line = [_lean_of_lines(agreement, axis) for agreement in agreements for axis in (2, 3)]
        return np.stack(overall + by_line, axis=1)


def _lean(values: Array, axes: tuple[int, ...]) -> Array:
    """The sum, in its own standard errors."""
    lean: Array = np.nan_to_num(values.sum(axes) / np.sqrt(np.square(values).sum(axes)))
    return lean


def _lean_of_lines(values: Array, axis: int) -> Array:
    lines = np.maximum(values.any(axis).sum((1, 2)), 1)
    # For pure noise the summed squares are chi-squared, with a mean of `lines` and a variance of twice that.
    surplus = (np.square(_lean(values, (axis,))).sum((1, 2)) - lines) / np.sqrt(2 * lines)
    # The root grows with the lean as the overall test does, and the factor keeps the threshold where it is.
    root: Array = np.sqrt(STRUCTURE * np.maximum(surplus, 0))
    return root
