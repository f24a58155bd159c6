"""An output beside its exact value, whatever the operation: element by element, and added up."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gemmrepro.core.formats import (
    FORMATS,
    Array,
    differ,
    finite_part,
    has_infinity,
    is_integer,
    limits,
    round_to,
    widen,
)
from gemmrepro.core.lazy import lazy
from gemmrepro.judge.judgement import Errors


class Deviation:
    """Arrays are fp64, batches x rows x columns, in the output's units. Each is computed when first used."""

    def __init__(self, out: Array, exact: Array, format: str) -> None:
        self.out, self.exact, self.format = out, exact, format

    @lazy
    def function_error(self) -> Array:
        """What the operation's last function may err by itself, as one that is built on an approximate exp does."""
        return np.zeros((1, 1, 1))

    @lazy
    def may_be_nan(self) -> Array:
        """Where a correct kernel may give NaN for an exact value that is infinite."""
        return np.zeros((1, 1, 1), bool)

    @lazy
    def finite(self) -> Array:
        return np.isfinite(self.out) & np.isfinite(self.exact)

    @lazy
    def error(self) -> Array:
        """Zero where either value is not finite."""
        return finite_part(self.out - self.exact)

    @lazy
    def rounded(self) -> Array:
        """The best that the output's format can hold."""
        return self.stored(self.exact)

    def stored(self, values: Array) -> Array:
        dtype = FORMATS[self.format]
        return np.rint(values) if is_integer(dtype) else widen(round_to(values, dtype))

    @lazy
    def misrounded(self) -> Array:
        return differ(self.out, self.rounded)

    def count_misses(self, values: Array, target: Array) -> int:
        """How many of these values do not round to the target, beyond `function_error`."""
        stored = self.stored(values)
        is_near = np.abs(stored - target) <= self.function_error
        return int(np.count_nonzero(differ(stored, target) & ~is_near))

    @lazy
    def slack(self) -> Array:
        """The error that the output would have from its last rounding and from `function_error`."""
        if is_integer(FORMATS[self.format]):
            return 0.5 + self.function_error
        half_ulp = limits(self.format).half_ulp(self.out)
        return half_ulp + self.function_error if self.function_error.any() else half_ulp

    @lazy
    def excess(self) -> Array:
        """How far the exact value lies from any number that rounds to the output. Infinite for a stray NaN."""
        excess: Array = np.maximum(np.abs(self.error) - self.slack, 0)
        if is_integer(FORMATS[self.format]):
            return excess
        form = limits(self.format)
        at_the_end = np.zeros((), bool)
        if FORMATS[self.format].itemsize == 1:  # conversions to these formats may saturate
            at_the_end = np.abs(self.out) == form.largest
            excess[at_the_end & (np.sign(self.out) * self.exact > form.largest)] = 0
        if self.finite.all():
            return excess
        # A format that has no infinity overflows to NaN.
        toward = np.sign(np.where(np.isnan(self.out) & (not has_infinity(self.format)), self.exact, self.out))
        overflow = form.largest + form.unit * 2.0**form.greatest
        short_of_overflow = np.nan_to_num(np.maximum(overflow - toward * self.exact, 0), nan=np.inf, posinf=np.inf)
        saturated = at_the_end & (self.out * self.exact == np.inf)
        may_be_nan = self.may_be_nan | (not has_infinity(self.format))
        kept = ~differ(self.out, self.exact) | saturated | (np.isnan(self.out) & may_be_nan)
        special = np.where(np.isfinite(self.exact), short_of_overflow, np.where(kept, 0, np.inf))
        return np.where(self.finite, excess, special)


class Tally(NamedTuple):
    """The sums are over the elements where both values are finite."""

    largest: float = 0
    absolute: float = 0
    squares: float = 0
    exact_squares: float = 0
    finite: int = 0
    misrounded: int = 0
    non_finite: int = 0

    @classmethod
    def of(cls, residual: Deviation) -> "Tally":
        error = np.abs(residual.error).ravel()
        finite = int(np.count_nonzero(residual.finite))
        exact = residual.exact.ravel() if finite == error.size else residual.exact[residual.finite]
        non_finite = 0 if finite == error.size else int(np.count_nonzero(~np.isfinite(residual.out)))
        misrounded = int(np.count_nonzero(residual.misrounded))
        return cls(error.max(), error.sum(), float(error @ error), float(exact @ exact), finite, misrounded, non_finite)

    @classmethod
    def total(cls, tallies: Sequence["Tally"]) -> "Tally":
        largest, *others = zip(cls(), *tallies, strict=True)
        return cls(max(largest), *map(sum, others))

    def errors(self) -> Errors:
        with np.errstate(all="ignore"):
            relative = float(np.nan_to_num(np.sqrt(np.divide(self.squares, self.exact_squares))))
        mean = float(self.absolute / max(self.finite, 1))
        return Errors(float(self.largest), mean, relative, self.misrounded, self.non_finite)
