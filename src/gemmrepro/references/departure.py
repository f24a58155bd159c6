"""A kernel's output beside the exact value of its reference, element by element."""

import math
from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np
import torch

from gemmrepro.judge.judgement import Errors
from gemmrepro.references.operators import significant_bits

Tensor = torch.Tensor

_EXPONENT_BITS = 0x7FF << 52
_LEAST_NORMAL_FP32 = 2.0**-126  # GPUs flush what is smaller
_LARGEST_SMALL_FILTER = 5  # taps along a side, which covers the usual 3 x 3 and 5 x 5


def as_matrices(tensor: Tensor, leading: int = 0) -> Tensor:
    """Batches x rows x columns, after so many leading axes. A complex number is two columns."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj()).flatten(-2 if tensor.ndim > leading else -1)
    return tensor.reshape(*tensor.shape[:leading], *_last_two(tensor.shape[leading:]))


def matrices_shape(tensor: Tensor) -> tuple[int, int, int]:
    """That of `as_matrices`."""
    return _last_two(as_matrices(tensor).shape if tensor.is_complex() else tensor.shape)


def _last_two(shape: Sequence[int]) -> tuple[int, int, int]:
    sizes = [size for size in shape if size != 1]
    # A row of three taps is too short to show how large its noise is, so a small filter counts as one row.
    may_be_filters = len(shape) > 3 and len(sizes) > 2
    if may_be_filters and max(sizes[-2:]) <= _LARGEST_SMALL_FILTER:
        sizes[-2:] = [sizes[-2] * sizes[-1]]
    *batches, rows, columns = 1, 1, *sizes
    return math.prod(batches), rows, columns


@cache
def last_format(own: torch.dtype, promised: torch.dtype) -> torch.dtype:
    """The reference gives its output in the `promised` format, so a wider one may have been rounded to that."""
    formats = [each.to_real() for each in (own, promised) if each.is_floating_point or each.is_complex]
    return min(formats, key=significant_bits) if len(formats) == 2 else torch.int64


class Departure:
    """An output beside its exact value, both in fp64, on their device. `judge.Deviation` is this for a NumPy array."""

    def __init__(self, out: Tensor, exact: Tensor, dtype: torch.dtype, unit: float, shape: torch.Size) -> None:
        """Both are matrices. `dtype` is what the output was last rounded to, and `unit` the kernel's unit roundoff."""
        self.out, self.exact, self.dtype, self.unit, self.shape = out, exact, dtype, unit, shape

    @classmethod
    def of(cls, out: Tensor, exact: Tensor, promised: torch.dtype, unit: float) -> "Departure":
        dtype = last_format(out.dtype, promised)
        exact = as_matrices(exact.to(out.device)).double()
        if dtype.itemsize == 1 and dtype.is_floating_point:  # kernels saturate when they convert to 8 bits
            exact = exact.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
        return cls(as_matrices(out).double(), exact, dtype, unit, out.shape)

    def beside(self, exact: Tensor) -> "Departure":
        other = Departure(self.out, exact, self.dtype, self.unit, self.shape)
        other.half_ulp = self.half_ulp
        return other

    def shaped(self, mask: Tensor) -> Tensor:
        """In the output's own shape. A complex number is marked if either of its parts is."""
        return mask.reshape(*self.shape, -1).any(-1)

    def index_of(self, place: int) -> list[int]:
        parts = self.out.numel() // self.shape.numel()
        return [int(each) for each in np.unravel_index(place // parts, self.shape)]

    @cached_property
    def half_ulp(self) -> Tensor:
        if not self.dtype.is_floating_point:
            return self.out.new_zeros(())
        form = torch.finfo(self.dtype)
        # With only its exponent's bits, an fp64 number is the power of two at or below its size.
        binade = (self.out.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
        half = binade.clamp_(form.tiny, form.max).mul_(2.0 ** -significant_bits(self.dtype))
        return half.clamp_min_(_LEAST_NORMAL_FP32) if self.dtype != torch.float64 else half

    @cached_property
    def finite_exact(self) -> Tensor:
        return self.exact.nan_to_num(0, 0, 0)

    @cached_property
    def error(self) -> Tensor:
        """Zero where either value is not finite."""
        return (self.out - self.exact).nan_to_num_(0, 0, 0)

    @cached_property
    def excess(self) -> Tensor:
        """How far the exact value lies from any number that rounds to the output."""
        return self.error.abs().sub_(self.half_ulp).clamp_min_(0)

    @cached_property
    def rounded(self) -> Tensor:
        return self.stored(self.exact)

    def stored(self, values: Tensor) -> Tensor:
        return values.to(self.dtype).double()

    @cached_property
    def misrounded(self) -> Tensor:
        return (self.out != self.rounded) & ~(self.out.isnan() & self.rounded.isnan())

    @cached_property
    def special(self) -> Tensor:
        """Where one value is not finite, and the other does not round to the same."""
        differs = self.misrounded & ~(self.out.isfinite() & self.exact.isfinite())
        if not self.dtype.is_floating_point:
            return differs
        # A value within a rounding of the format's largest may go either way.
        may_overflow = self.exact * self.out.sign() >= torch.finfo(self.dtype).max * (1 - torch.finfo(self.dtype).eps)
        return differs & ~(may_overflow & self.out.isinf())

    def errors(self) -> Errors:
        size, finite = self.error.abs(), self.out.isfinite()
        both = (finite & self.exact.isfinite()).sum().clamp_min(1)
        relative = (size.norm() / (self.finite_exact * finite).norm()).nan_to_num(0, math.inf)
        figures = [size.max(), size.sum() / both, relative, self.misrounded.sum(), (~finite).sum()]
        largest, mean, relative, misrounded, non_finite = torch.stack(figures).tolist()
        return Errors(largest, mean, relative, int(misrounded), int(non_finite))
