"""The dozen figures by which the screen passes an output, and what it allows them.

An element's *excess* is its error less half an ulp, and its *deviation* is the noise that it may have. A NaN in any
figure fails its comparison. figures_kernel.py works the same figures out on a GPU, in a few passes over memory.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from gemmrepro.judge import thresholds
from gemmrepro.judge.judgement import Errors
from gemmrepro.references.departure import Departure
from gemmrepro.references.one_kernel import norm
from gemmrepro.references.yardstick import least_deviations, pooled, share_in_excess

Tensor = torch.Tensor

_DIGITS = 9  # of a sum over the output. A GPU adds in any order, which changes the later ones from call to call


class Figures(NamedTuple):
    largest_error: float
    sum_of_errors: float  # of their sizes
    squared_error: float
    squared_exact: float
    misrounded: float
    worst: float  # the largest square of an excess, in deviations
    # The others are only for an output with simulated noise.
    worst_row: float = 0  # the sum of such squares, in times what is allowed
    worst_column: float = 0
    found: float = 0  # the sum of all such squares
    usual: float = 0  # and what the noise would give
    along: float = 0  # the product of the error and the exact value, both in deviations
    squared_pattern: float = 0  # the square of the latter


@dataclass(frozen=True)
class Limits:
    shape: tuple[int, int, int]  # of the output, as matrices
    unit: float  # the kernel's unit roundoff, or zero for integers
    is_noisy: bool  # whether a kernel was simulated for it. If not, it may only err in its last few steps
    may_cancel: bool  # whether the simulated kernel has several roundings, which can cancel in a whole row
    most_gain: float

    @cached_property
    def count(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def element(self) -> float:
        """In deviations."""
        if not self.is_noisy:
            return thresholds.SCREENED_IN_FP32
        lowest, highest = thresholds.SCREENED_ELEMENTS
        return min(max(thresholds.SCREENED_GROWTH * math.log(self.count), lowest), highest)

    @property
    def slack(self) -> float:
        """In a sum of squares, for its few largest."""
        return 2 * self.element**2

    @property
    def louder(self) -> float:
        """Among many lines some are loud by luck, above all those whose errors come from only a few roundings."""
        return thresholds.LOUDER + thresholds.SCREENED_LINES * math.log(self.count / min(self.shape[1:]))

    def is_whole_quiet(self, figures: Figures) -> bool:
        """And each of its columns."""
        if not (math.isfinite(figures.sum_of_errors) and figures.worst_column <= 1):
            return False
        pattern = math.sqrt(figures.squared_pattern)
        least_effect = thresholds.LEAST_EFFECT * math.sqrt(self.count) / 2
        by_chance = max(thresholds.UNLIKE_THE_REST, least_effect, self.most_gain * pattern)
        return figures.found <= figures.usual + self.slack and abs(figures.along) <= by_chance * pattern

    def are_rows_quiet(self, figures: Figures) -> bool:
        """And each of their elements."""
        return figures.worst <= self.element**2 and figures.worst_row <= 1

    def passes(self, figures: Figures) -> bool:
        return self.is_whole_quiet(figures) and self.are_rows_quiet(figures)

    def errors(self, figures: Figures) -> Errors:
        """As `Departure.errors`, for an output that passes."""
        relative = math.sqrt(figures.squared_error / figures.squared_exact) if figures.squared_exact else 0.0
        mean, relative = (float(f"{each:.{_DIGITS}g}") for each in (figures.sum_of_errors / self.count, relative))
        return Errors(figures.largest_error, mean, relative, int(figures.misrounded), 0)


class Measured(NamedTuple):
    figures: Tensor  # on the output's device
    squares: Tensor  # of each element's excess, in deviations
    rows: Tensor | None  # the sum of those for each row, in times what is allowed


def measure(departure: Departure, noisy: Tensor, limits: Limits) -> Measured:
    """`noisy` is the simulated kernel's output, as matrices."""
    exact, half_ulp = departure.exact, departure.half_ulp
    deviation = _deviations(exact, noisy, limits).clamp_min_(torch.finfo(torch.float64).tiny)
    error = departure.out - exact
    size = error.abs()
    misrounded = (departure.out != departure.rounded).sum()
    figures = [size.max(), size.sum(), _dot(error, error), _dot(exact, exact), misrounded]
    squares = size.sub_(half_ulp).clamp_min_(0).div_(deviation).square_()
    figures.append(squares.max())
    if not limits.is_noisy:
        return Measured(torch.stack(figures), squares, None)

    louder, slack = limits.louder, limits.slack
    expected = share_in_excess((deviation / half_ulp).mul_(louder / 2))
    rows = squares.sum(-1, keepdim=True) / expected.sum(-1, keepdim=True).mul_(louder**2).add_(slack)
    columns = squares.sum(-2) / expected.sum(-2).mul_(louder**2).add_(slack)
    figures += [rows.max(), columns.max(), squares.sum(), expected.sum()]
    del expected

    total = torch.hypot(deviation, half_ulp / math.sqrt(3))  # with the last rounding, which is uniform
    pattern = exact / total
    figures += [_dot(error.div_(total), pattern), _dot(pattern, pattern)]
    return Measured(torch.stack(figures), squares, rows)


def _deviations(exact: Tensor, noisy: Tensor, limits: Limits) -> Tensor:
    if not limits.is_noisy:
        return least_deviations(exact, limits.unit)
    noise = (noisy - exact).abs_()
    least: Tensor | float = thresholds.LEAST_NOISE * limits.unit
    if limits.may_cancel:  # so no row is taken to be far quieter, for its size, than rows usually are
        logarithms = (norm(noise, -1) / norm(exact, -1)).log_().nan_to_num_(math.nan, math.nan, math.nan)
        least = logarithms.nanmean().exp_().nan_to_num_(0).mul_(thresholds.SCREENED_ROWS).add_(least)
    return pooled(noise.clamp_(min=exact.abs().mul_(least)))


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return first.flatten() @ second.flatten()
