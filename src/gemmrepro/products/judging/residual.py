"""One piece of a product's output beside its exact value, and the sizes of its sums, which its error is measured by."""

from itertools import product
from typing import NamedTuple

import numpy as np

from gemmrepro.core.formats import Array, Limits, finite_part, has_infinity, widen
from gemmrepro.core.lazy import lazy
from gemmrepro.judge.deviation import Deviation
from gemmrepro.judge.thresholds import ACTIVATION_ERROR, ACTIVATION_ERROR_IN_FP64, LEAST_ACTIVATION_SLOPE, SLOPE_SPAN
from gemmrepro.products.activations import ACTIVATIONS
from gemmrepro.products.exact import Terms, activated, stretches, sum_magnitudes, sum_products
from gemmrepro.products.product import Product

_COMPARED_BITS = 32
_LEAST_SQUARED = 2.0**-400  # the squares of smaller terms could underflow


class _Walk(NamedTuple):
    norm: Array
    range: Array  # of the running sum
    least_stretch: Array


class Residual(Deviation):
    """With an activation, a size is that of the sum, times the steepest slope of the activation near it."""

    def __init__(self, piece: Product) -> None:
        self.piece, self.k, self.terms = piece, piece.k, Terms.of(piece)
        self.sums = sum_products(self.terms.a, self.terms.b, piece.accumulator)
        self.finished = self.terms.finish(self.sums)  # what goes into the activation
        super().__init__(widen(piece.tensors["out"]), activated(piece, self.finished), piece.format("out"))
        self.sums_of_some: dict[bytes, Array] = {}  # of the k that a mask chooses, for causes/terms.py
        self.has_special_factor = np.zeros((1, 1, 1), bool)  # the sums that an infinity or a NaN in a or b enters
        if not np.isfinite(self.finished).all():
            self._set_aside_special_values()

    def _set_aside_special_values(self) -> None:
        """Sparse kernels skip zeros and BLAS skips a zero alpha, so 0 x Inf may give either NaN or nothing."""
        a, b, gain, c, bias = self.terms
        without = self.terms.finish(sum_products(finite_part(a), finite_part(b), self.piece.accumulator))
        special = _sum_of_special_terms(a, b)
        self.has_special_factor = special != 0
        skipping = activated(self.piece, without + np.where(self.has_special_factor & (gain != 0), gain * special, 0))
        self.exact = np.where(np.isnan(self.out) | np.isnan(skipping), self.exact, skipping)
        if self.piece.activation:  # a GPU's max(x, 0) turns NaN into 0
            self.exact = np.where(np.isnan(self.exact) & (self.out == 0), 0, self.exact)
        self.terms = Terms(*map(finite_part, (a, b, gain, c, bias)))
        self.finished = finite_part(without)

    @lazy
    def function_error(self) -> Array:
        if not self.piece.activation:
            return np.zeros((1, 1, 1))
        size = np.abs(self.finished)
        if self.piece.is_gated:
            size = np.multiply(*np.split(size, 2, axis=-1))
        share = ACTIVATION_ERROR[self.piece.activation]
        if self.piece.accumulator == "fp64":
            share = min(share, ACTIVATION_ERROR_IN_FP64)
        error: Array = share * size * np.abs(self.piece.value("scale_out"))
        return error

    @lazy
    def may_be_nan(self) -> Array:
        activation = self.piece.activation
        if activation and not ACTIVATIONS[activation].exact:
            return np.ones((1, 1, 1), bool)  # the usual formulas of such activations meet Inf x 0 or Inf / Inf
        # A kernel that corrects its sums for zero points afterwards takes one infinity from another.
        has_offsets = any(name.startswith(("zero", "shift")) for name in self.piece.tensors)
        return self.has_special_factor & has_offsets

    def can_overflow(self, form: Limits, any_order: bool) -> Array:
        """The outputs that are not finite, and that a partial sum too large for this format would give.

        An infinity needs that much of its own sign, and a NaN needs both signs.
        """
        _, _, gain, c, bias = self.terms
        magnitudes = np.abs(gain) * sum_magnitudes(self.terms.a, self.terms.b)
        size = magnitudes if any_order else np.minimum(self._walk.range + self._walk.norm, magnitudes)
        result = gain * sum_products(self.terms.a, self.terms.b, "fp32")
        # A kernel may apply small scales last, and then its sums are that much larger.
        last_scale = 1 if self.piece.activation else np.minimum(np.abs(self.piece.value("scale_out")), 1)
        toward = []
        for sign in (1, -1):
            # This is twice the sum of the terms that have the sign, since rounding can double what a term adds.
            products = np.minimum(size, magnitudes + sign * result) / np.minimum(np.abs(gain), 1)
            addend = (np.maximum(sign * c, 0) + np.maximum(sign * bias, 0)) / last_scale
            toward.append(products >= (form.largest - addend) + form.unit * 2.0**form.greatest)
        up, down = toward
        if self.piece.activation or (gain < 0).any():  # either may turn an infinity round, or into NaN
            return self._any_sum(up | down) & ~np.isfinite(self.out)
        reaches_both = (up | (self.exact == np.inf)) & (down | (self.exact == -np.inf))
        may_be_nan = reaches_both if has_infinity(self.format) else up | down
        may_be_infinite = np.where(self.out > 0, up, down) & np.isfinite(self.exact)
        overflowed: Array = (np.isnan(self.out) & may_be_nan) | (np.isinf(self.out) & may_be_infinite)
        return overflowed

    def _any_sum(self, marks: Array) -> Array:
        """For each element, whether one of its sums is marked. Only a gated element has two."""
        return np.asarray(np.logical_or(*np.split(marks, 2, axis=-1))) if self.piece.is_gated else marks

    def effect(self, change: Array) -> Array:
        """What a change to the finished sums does to the output."""
        if not self.piece.activation:
            return np.broadcast_to(change, self.out.shape)
        return finite_part(activated(self.piece, self.finished + change) - self.exact)

    @lazy
    def slope(self) -> Array:
        """What a small change to `sums` does to the output. With a gate, to the half that the gate multiplies."""
        gain = np.broadcast_to(self.terms.gain, self.sums.shape)
        if not self.piece.activation:
            return gain
        step = 2.0**-20 * (np.abs(self.finished) + self._reach_of_sums)
        step[..., : -self.out.shape[-1]] = 0
        own = slice(-self.out.shape[-1], None)
        slope: Array = finite_part(self.effect(step) / step[..., own]) * gain[..., own]
        return slope

    def in_output(self, size: Array) -> Array:
        """The most that an error of this size in the finished sums does to the output."""
        if not self.piece.activation:
            return size
        scaled = size * self._steepness
        if self.piece.is_gated:
            scaled = np.add(*np.split(scaled, 2, axis=-1))
        result: Array = scaled * np.abs(self.piece.value("scale_out"))
        return result

    @lazy
    def _steepness(self) -> Array:
        """The largest slope of the output on each sum, a little to each side of it."""
        function = ACTIVATIONS[self.piece.activation].function
        span = np.maximum(self._reach_of_sums * SLOPE_SPAN, 2.0**-20 * np.abs(self.finished))
        values = np.stack([function(self.finished + span * place) for place in (-2, -1, 0, 1, 2)])
        slopes: Array = np.nan_to_num(np.abs(np.diff(values, axis=0)).max(0) / span)
        if not ACTIVATIONS[self.piece.activation].exact:
            slopes = np.maximum(slopes, LEAST_ACTIVATION_SLOPE)
        if not self.piece.is_gated:
            return slopes
        half = self.out.shape[-1]
        on_gate = slopes[..., :half] * (np.abs(self.finished) + span)[..., half:]
        return np.concatenate([on_gate, np.abs(values).max(0)[..., :half]], axis=-1)

    @lazy
    def columns(self) -> Array:
        """Those of b, with k last and dense. With a gate, the half that the gate multiplies."""
        return np.ascontiguousarray(self.terms.b[..., -self.out.shape[-1] :].mT)

    @lazy
    def addend(self) -> Array:
        return self.in_output(self._addend_of_sums)

    @lazy
    def total(self) -> Array:
        """The sum of the terms' magnitudes: no partial sum, in any order, is larger."""
        return self.in_output(self._total_of_sums)

    @lazy
    def norm(self) -> Array:
        """The root of the products' summed squares: what random signs make of a sum, and at least its largest term."""
        return self.in_output(self._walk.norm)

    @lazy
    def reach(self) -> Array:
        """How large a sum of neighbouring terms gets: the running sum's range, and `norm` for what it does unseen."""
        return self.in_output(self._reach_of_sums)

    @lazy
    def least_stretch(self) -> Array:
        """The `norm` of the stretch of K that contributes least."""
        return self.in_output(self._walk.least_stretch)

    @lazy
    def _addend_of_sums(self) -> Array:
        return np.abs(self.terms.c) + np.abs(self.terms.bias)

    @lazy
    def _total_of_sums(self) -> Array:
        magnitudes = sum_magnitudes(self.terms.a, self.terms.b)
        total: Array = np.abs(self.terms.gain) * magnitudes + self._addend_of_sums
        return total

    @lazy
    def _reach_of_sums(self) -> Array:
        reach: Array = np.minimum(self._walk.range + self._walk.norm + self._addend_of_sums, self._total_of_sums)
        return reach

    @lazy
    def _walk(self) -> _Walk:
        running, highest, lowest, squares = (np.zeros_like(self.sums) for _ in range(4))
        least = np.full_like(self.sums, np.inf)
        for rows, columns in stretches(self.terms.a, self.terms.b):
            running += rows @ columns
            np.maximum(highest, running, out=highest)
            np.minimum(lowest, running, out=lowest)
            stretch = np.square(rows) @ np.square(columns)
            squares += stretch
            np.minimum(least, stretch, out=least)
        gain = np.abs(self.terms.gain)
        return _Walk(gain * np.sqrt(squares), gain * (highest - lowest), gain * np.sqrt(least))

    @lazy
    def distinct(self) -> Array:
        """One of each set of elements that may be copies of one sum. Copies would count the same evidence twice."""
        own_sums = np.asarray(self.sums[..., : self.out.shape[-1]])
        # BLAS adds the edges of a matrix in another order, so copies differ in their last bits.
        significands = np.rint(np.abs(np.frexp(own_sums)[0]) * 2.0**_COMPARED_BITS)
        first = np.zeros(self.out.size, bool)
        first[np.unique(significands, return_index=True)[1]] = True
        # A sum that is not zero has a norm, which then need not be worked out.
        all_have_terms = not self.piece.activation and np.all(np.abs(self.sums * self.terms.gain) > _LEAST_SQUARED)
        return first.reshape(self.out.shape) & self.finite & (all_have_terms or self.norm > 0)


def _sum_of_special_terms(a: Array, b: Array) -> Array:
    """Of the terms that are infinite or NaN and have no zero factor. It is zero where there are none."""

    def meet(left: Array, right: Array) -> Array:
        met: Array = np.matmul(left, right, dtype=float) > 0
        return met

    total = np.zeros((1, 1, 1))
    if np.isfinite(a).all() and np.isfinite(b).all():
        return total
    for sign_a, sign_b in product((1, -1), repeat=2):
        left, right = sign_a * a, sign_b * b
        is_infinite = meet(left == np.inf, right > 0) | meet(left > 0, right == np.inf)
        total = total + np.where(is_infinite, sign_a * sign_b * np.inf, 0)
    return np.where(meet(np.isnan(a), b != 0) | meet(a != 0, np.isnan(b)), np.nan, total)
