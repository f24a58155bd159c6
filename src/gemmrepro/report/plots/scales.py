"""Where values lie along an axis, and which of them get a tick."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from gemmrepro.report.numbers import number

_Tick = TypeVar("_Tick")

_MOST_TICKS = 6
_MOST_CATEGORIES = 12  # each gets a label of its own, and a phone has room for no more
_LEAST_LOG_RANGE = 16  # the ratio of a sweep's ends, below which a logarithmic axis gains nothing
# By the decades that an axis spans at most. A short axis needs fine ticks, which would crowd a long one.
_TICKS_IN_A_DECADE: dict[float, tuple[float, ...]] = {0.5: (1, 1.5, 2, 2.5, 3, 4, 5, 7), 1.5: (1, 2, 5), math.inf: (1,)}
_MARGIN = 0.04  # of an axis's length, so that no mark is drawn on its frame


@dataclass(frozen=True)
class Scale:
    """A value's position is its logarithm, its place among the categories, or the value itself."""

    limits: tuple[float, float]
    ticks: dict[float, str]  # the label at each position
    logarithmic: bool = False
    categories: tuple[str, ...] = ()

    def position(self, value: float | str) -> float:
        if self.categories:
            return self.categories.index(str(value))
        return math.log10(float(value)) if self.logarithmic else float(value)

    @property
    def length(self) -> float:
        return self.limits[1] - self.limits[0]


def log_scale(values: Iterable[float]) -> Scale:
    """For errors and times, from a round number to a round number. It has no place for zero, which is left out."""
    logs = [math.log10(value) for value in values if 0 < value < math.inf] or [0]
    low, high = min(logs), max(logs)
    decades = range(math.floor(low) - 1, math.ceil(high) + 2)
    factors = next(factors for widest, factors in _TICKS_IN_A_DECADE.items() if high - low <= widest)
    rounds = {power + math.log10(factor): _label(factor, power) for power in decades for factor in factors}
    first = max(position for position in rounds if position <= low)
    last = min(position for position in rounds if position >= high and position > first)
    positions = [position for position in rounds if first <= position <= last]
    return Scale(_widened(first, last), {each: rounds[each] for each in _thinned(positions)}, logarithmic=True)


def sweep_scale(values: Sequence[int | str]) -> Scale:
    """For a swept size. A few values are spaced evenly, so that K = 128,128 can be told from K = 128,256."""
    sizes = sorted(value for value in values if isinstance(value, int))
    if len(values) <= _MOST_CATEGORIES or len(sizes) < len(values):
        ordered = [*sizes, *(value for value in values if isinstance(value, str))]
        labels = [f"{value:,}" if isinstance(value, int) else str(value) for value in ordered]
        ticks = {float(place): labels[place] for place in _thinned(range(len(labels)), _MOST_CATEGORIES)}
        return Scale((-0.5, len(labels) - 0.5), ticks, categories=tuple(map(str, ordered)))
    low, high = sizes[0], sizes[-1]
    # A linear axis would squeeze a fifth of the values into its first sixteenth, as it does to powers of two.
    if low > 0 and np.quantile(sizes, 0.2) * _LEAST_LOG_RANGE <= high:
        powers = range(math.ceil(math.log2(low)), math.floor(math.log2(high)) + 1)
        ticks = {math.log10(2**power): f"{2**power:,}" for power in _thinned(powers, _MOST_TICKS + 1)}
        return Scale(_widened(math.log10(low), math.log10(high)), ticks, logarithmic=True)
    return Scale(_widened(low, high), {})  # matplotlib chooses the ticks


def index_ticks(size: int, most: int) -> dict[float, str]:
    """For rows or columns. They are multiples of a power of two, as the edges of a kernel's tiles are."""
    step = 1 << (math.ceil(size / most) - 1).bit_length()
    return {float(index): f"{index:,}" for index in range(0, size, step)}


def _label(factor: float, power: int) -> str:
    return number(factor * 10.0**power) if -3 <= power <= 5 else f"{factor}e{power}"


def _widened(low: float, high: float) -> tuple[float, float]:
    margin = _MARGIN * (high - low)
    return low - margin, high + margin


def _thinned(ticks: Sequence[_Tick], most: int = _MOST_TICKS) -> Sequence[_Tick]:
    return ticks[:: math.ceil(len(ticks) / most)]
