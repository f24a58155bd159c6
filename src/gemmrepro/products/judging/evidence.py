"""Whether an output's error follows a pattern: the change that some rounding, or some fault, would make."""

from dataclasses import dataclass

import numpy as np

from gemmrepro.core.formats import Array
from gemmrepro.core.lazy import lazy
from gemmrepro.judge.slopes import doubt, slope
from gemmrepro.judge.thresholds import MANY
from gemmrepro.products.judging.residual import Residual

Axes = list[int | tuple[int, ...]]
_NOTHING_LEFT = 2.0**-24
_OVERALL: Axes = [(0, 1, 2)]


@dataclass(frozen=True, eq=False)
class Evidence:
    window: Residual
    region: Array  # the elements that are looked at
    healthy: Array  # what the output should be: a plan's result, or else the exact one rounded

    @classmethod
    def of(cls, window: Residual) -> "Evidence":
        return cls(window, np.ones(window.out.shape, bool), window.rounded)

    @lazy
    def used(self) -> Array:
        return self.region & self.window.distinct & np.isfinite(self.healthy)

    @lazy
    def weight(self) -> Array:
        """Makes elements of every size count alike, and those that are not used not at all."""
        return np.where(self.used, 1 / self.window.reach, 0)

    @lazy
    def shift(self) -> Array:
        return np.where(self.used, self.window.out - self.healthy, 0)

    @lazy
    def centred_axes(self) -> Axes:
        """Healthy errors can share a part along a row or a column. Among few lines, some k would match that by luck.

        So each line's mean is taken out where the lines are few, and always for the shorter side.
        """
        rows, columns = (int(self.used.any(axis).sum()) for axis in (2, 1))
        batches = len(self.used)
        lines = {2: (rows, columns), 1: (columns, rows)}
        return [axis for axis, (own, other) in lines.items() if other > batches and (own < MANY or own <= other)]

    @lazy
    def freedom(self) -> int:
        """How many elements are left to test a pattern with, once the trend and the pattern's size are taken out."""
        means = sum(int(self.used.any(axis).sum()) for axis in self.centred_axes or _OVERALL)
        return int(self.used.sum()) - means - 2

    def weighted(self, values: Array) -> Array:
        return np.where(self.used, values * self.weight, 0)

    def beyond_trend(self, values: Array) -> Array:
        """Weighted, and less any part that is steady along a line or follows the result, as cutting leaves."""
        return self._less_gain(values, self.centred_axes or _OVERALL)

    def beyond_gain(self, values: Array) -> Array:
        """The same, but it keeps the differences between lines, which a bias or a wrong scale makes."""
        return self._less_gain(values, _OVERALL)

    def doubt_from_lines(self, pattern: Array) -> float:
        """For a pattern that is mostly one number per row or column: the `doubt` that so many lines leave."""
        doubts = [1.0]
        for axis in (1, 2):
            shared = np.square(pattern.sum(axis)) / np.maximum(self.used.sum(axis), 1)
            if shared.sum() > np.square(pattern).sum() / 2:
                doubts.append(doubt(shared))
        return max(doubts)

    def _less_gain(self, values: Array, axes: Axes) -> Array:
        window = self.window
        result = window.exact if window.piece.activation else window.terms.gain * window.sums
        rest, trend = self._centred(values, axes), self._centred(result, axes)
        beyond: Array = rest - trend * np.nan_to_num(np.sum(rest * trend) / np.sum(np.square(trend)))
        # If the values were all trend, what is left is the rounding of this very calculation.
        is_all_trend = np.abs(beyond).max(initial=0) < _NOTHING_LEFT * np.abs(self.weighted(values)).max(initial=0)
        return np.zeros_like(beyond) if is_all_trend else beyond

    def _centred(self, values: Array, axes: Axes) -> Array:
        rest = self.weighted(values)
        for axis in axes:
            rest -= self.used * rest.sum(axis, keepdims=True) / np.maximum(self.used.sum(axis, keepdims=True), 1)
        return rest

    def fit(self, pattern: Array) -> float:
        """The multiple of the pattern that comes closest to the error."""
        return slope(self.weighted(self.window.error), self.weighted(pattern)).value

    def misfit(self, change: Array) -> float:
        return float(np.square(self.weighted(self.shift - change)).sum())

    def left_over(self, change: Array) -> float:
        """The share of the error that remains once the change is taken away. Two roundings' worth does not count."""
        window = self.window
        usable = self.region & window.finite
        size = np.maximum(window.reach, np.abs(window.error))
        before = np.maximum(np.abs(window.error) - 2 * window.slack, 0) / size
        after = np.maximum(np.abs(window.error - change) - 2 * window.slack, 0) / size
        share = np.nansum(after[usable]) / np.nansum(before[usable])
        return float(share) if np.isfinite(share) and np.isfinite(change[usable]).all() else np.inf
