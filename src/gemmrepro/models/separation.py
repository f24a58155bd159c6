"""How far one tensor is from another of the same shape, in all the figures that a capture or a comparison needs."""

import math
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import torch

from gemmrepro.judge import thresholds
from gemmrepro.judge.judgement import Errors
from gemmrepro.models.reductions import can_reduce, reduce

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)  # in the order of reductions.cu
USUAL_ROUNDING = 0.42  # the deviation of one rounding's relative error, in unit roundoffs
_PIECE = 1 << 16  # elements at a time, which stay in a CPU's cache
_EXPONENT_BITS = 0x7FF << 52


class Separation(NamedTuple):
    """The largest difference and the sums are over the elements that are finite in both tensors."""

    largest: float
    absolute: float
    squares: float
    own_absolute: float
    own_squares: float
    other_absolute: float
    other_squares: float
    finite: float  # the number of those elements. The rest are counts too
    non_finite: float  # in the first tensor
    unlike: float  # not finite in one tensor, and not the same in the other. A NaN is the same as a NaN
    misrounded: float  # not the other's value, rounded to the first tensor's format
    beyond: float  # not that even if the other's value is moved by a few roundings of the format that kernels work in

    @classmethod
    def total(cls, parts: Iterable["Separation"]) -> "Separation":
        largest, *others = zip(*parts, strict=True)
        return cls(max(largest), *map(sum, others))

    @property
    def relative(self) -> float:
        """The norm of the difference over the larger norm. It is 0 only for equal values."""
        return math.sqrt(self._share(self.squares, self.own_squares, self.other_squares))

    @property
    def mean_relative(self) -> float:
        """The same in magnitudes. Unlike a norm, it is not ruled by a model's few huge activations."""
        return self._share(self.absolute, self.own_absolute, self.other_absolute)

    def errors(self) -> Errors:
        """Where the other tensor is the exact value."""
        relative = math.sqrt(self.squares / self.other_squares) if self.other_squares else 0.0
        mean = self.absolute / max(self.finite, 1)
        return Errors(self.largest, mean, relative, int(self.misrounded), int(self.non_finite))

    def _share(self, gap: float, *sizes: float) -> float:
        return math.inf if self.unlike else gap and gap / max(*sizes, math.ulp(0))


def distance(left: torch.Tensor, right: torch.Tensor) -> float:
    return separation(left, right).relative if left.shape == right.shape else math.inf


def separation(own: torch.Tensor, other: torch.Tensor) -> Separation:
    if own.is_complex() or other.is_complex():
        own, other = (torch.view_as_real(x if x.is_complex() else x.to(torch.complex128)) for x in (own, other))
    own, other = _flat(as_floats(own), as_floats(other))
    limits = _limits(own.dtype)
    if can_reduce(own):
        figures = own.new_zeros(len(Separation._fields), dtype=torch.float64)
        tensors = own, FLOATS.index(own.dtype), other, FLOATS.index(other.dtype)
        return Separation(*reduce("separation", own.numel(), figures, own.numel(), *tensors, *limits).tolist())
    pieces = zip(torch.split(own.cpu(), _PIECE), torch.split(other.cpu(), _PIECE), strict=True)
    return Separation.total(_of_piece(*pair, *limits) for pair in pieces)


def as_floats(x: torch.Tensor) -> torch.Tensor:
    if x.dtype in FLOATS:
        return x
    if x.dtype == getattr(torch, "float4_e2m1fn_x2", None):  # PyTorch cannot convert it, so its codes are compared
        x = x.view(torch.uint8)
    return x.float() if x.element_size() <= 2 else (x if x.is_cuda else x.cpu()).double()  # Apple's GPUs have no fp64


def _flat(own: torch.Tensor, other: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Dense, and in the order in which the first lies in memory, which as a rule takes no copy."""
    other = other.to(own.device)
    if not own.is_contiguous():
        order = sorted(range(own.dim()), key=own.stride, reverse=True)
        own, other = own.permute(order), other.permute(order)
    return own.contiguous().view(-1), other.contiguous().view(-1)


@cache
def _limits(dtype: torch.dtype) -> tuple[float, float, float]:
    """Half an ulp over its binade; the least half ulp; and what a kernel may err before its last rounding."""
    form, working = torch.finfo(dtype), torch.finfo(torch.promote_types(dtype, torch.float32))
    slack = thresholds.SCREENED_IN_FP32 * thresholds.LEAST_NOISE * working.eps / 2
    return form.eps / 2, max(form.tiny * form.eps / 2, working.tiny), slack  # GPUs flush what is below `tiny`


def _of_piece(own: torch.Tensor, other: torch.Tensor, unit: float, least_half_ulp: float, slack: float) -> Separation:
    x, y, rounded = own.double(), other.double(), other.to(own.dtype)
    gap = (x - y).abs_()
    absolute = float(gap.sum())
    if not math.isfinite(absolute) and not (finite := x.isfinite() & y.isfinite()).all():
        found = _of_piece(own[finite], other[finite], unit, least_half_ulp, slack)
        x, y, rounded = x[~finite], y[~finite], rounded[~finite]
        unlike, misrounded = (int(((x != z) & ~(x.isnan() & z.isnan())).sum()) for z in (y, rounded))
        return found._replace(
            non_finite=int((~x.isfinite()).sum()),
            unlike=unlike,
            misrounded=found.misrounded + misrounded,
            beyond=found.beyond + misrounded,
        )
    size, misrounded, beyond = y.abs(), int((own != rounded).count_nonzero()), 0
    if misrounded:
        binade = (x.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
        beyond = int((gap > binade.mul_(unit).clamp_min_(least_half_ulp).add_(size, alpha=slack)).count_nonzero())
    sums = map(float, (gap @ gap, x.abs().sum(), x @ x, size.sum(), y @ y))
    largest = float(gap.max()) if absolute else 0.0
    return Separation._make([largest, absolute, *sums, len(x), 0, 0, misrounded, beyond])
