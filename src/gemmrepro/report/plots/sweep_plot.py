"""One plot of errors or differences across a sweep."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd
from markupsafe import Markup

from gemmrepro.report.plots import svg
from gemmrepro.report.plots.marks import MARKS, draw_marks
from gemmrepro.report.plots.scales import Scale

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure as Canvas

# The layout, in points. A logarithmic axis cannot show zero, so exact zeros get a strip of their own below it, with a
# lane for each series.
_LEFT, _RIGHT, _TOP = 64, 12, 8
_BOTTOM, _BOTTOM_FOR_TURNED_LABELS = 38, 64
_LOG_HEIGHT, _GAP, _LANE = 125, 9, 9
_PLOT_WIDTH = svg.WIDTH - _LEFT - _RIGHT

_CHARACTER_WIDTH = 7  # of a digit in a tick's label
_SERIES_SHIFT = 4.5  # series are drawn this far apart, where the sweep has so few values that there is room
_LEAST_DISTANCE = 3  # of the marks of one series that are closer than this, one is drawn
_BAND_MARGIN = 3
_MOST_LARGE_MARKS, _SMALL_MARKS = 60, 0.45  # more marks than this are drawn at this share of their size


@dataclass(frozen=True)
class SweepAxes:
    """What all the plots of one figure share, so that they can be compared."""

    x: Scale
    y: Scale
    series: int  # how many
    has_positive: bool
    has_zero: bool
    band: tuple[float, float] | None  # the positions of the first and the last of the ticket's own points
    stars: list[tuple[float, float]]  # the ticket's own figures: a position, and a value
    threshold: float | None

    def draw(self, points: pd.DataFrame, x_label: str, y_label: str, description: str) -> Markup:
        """`points` has the columns series, position, value and wrong."""
        return svg.draw(lambda canvas: self._paint(canvas, points, x_label, y_label), self._height, description)

    @property
    def _turns_labels(self) -> bool:
        longest = max(map(len, self.x.ticks.values()), default=0)
        return longest * _CHARACTER_WIDTH * len(self.x.ticks) > _PLOT_WIDTH and bool(self.x.categories)

    @property
    def _bottom(self) -> int:
        return _BOTTOM_FOR_TURNED_LABELS if self._turns_labels else _BOTTOM

    @property
    def _strip_height(self) -> int:
        return _LANE * self.series + 4 if self.has_zero else 0

    @property
    def _height(self) -> int:
        log_height = _LOG_HEIGHT if self.has_positive else 0
        gap = _GAP if self.has_positive and self.has_zero else 0
        return self._bottom + self._strip_height + gap + log_height + _TOP

    def _paint(self, canvas: "Canvas", points: pd.DataFrame, x_label: str, y_label: str) -> None:
        parts = []
        if self.has_positive:
            parts.append(self._add_axes(canvas, self._height - _TOP - _LOG_HEIGHT, _LOG_HEIGHT))
            self._paint_positive(parts[-1], points[points["value"] > 0])
        if self.has_zero:
            parts.append(self._add_axes(canvas, self._bottom, self._strip_height))
            self._paint_zeros(parts[-1], points[points["value"] == 0])
        for upper in parts[:-1]:
            upper.set_xticks([])
        self._tick_x(parts[-1])
        parts[-1].set_xlabel(x_label)
        if self.has_positive:
            parts[0].set_ylabel(y_label)

    def _add_axes(self, canvas: "Canvas", bottom: int, height: int) -> "Axes":
        axes = canvas.add_axes(
            (_LEFT / svg.WIDTH, bottom / self._height, _PLOT_WIDTH / svg.WIDTH, height / self._height)
        )
        axes.set_xlim(self.x.limits)
        if self.band:
            margin = 0.5 if self.x.categories else _BAND_MARGIN * self.x.length / _PLOT_WIDTH
            first, last = self.band
            axes.axvspan(first - margin, last + margin, color=svg.COLOURS["quiet"], alpha=0.16, linewidth=0)
        return axes

    def _paint_positive(self, axes: "Axes", points: pd.DataFrame) -> None:
        axes.set_ylim(self.y.limits)
        axes.set_yticks(list(self.y.ticks), list(self.y.ticks.values()))
        axes.yaxis.set_label_coords(-(_LEFT - 13) / _PLOT_WIDTH, 0.5)
        axes.grid(axis="y")
        if self.threshold:
            axes.axhline(self.y.position(self.threshold), color=svg.COLOURS["ink"], linestyle="--", linewidth=0.9)
        heights = points["value"].map(self.y.position).astype(float)
        self._paint_series(axes, points.assign(y=heights), self.y.length / _LOG_HEIGHT)
        for position, value in self.stars:
            (star,) = axes.plot([position], [self.y.position(value)], marker="*", markersize=17, clip_on=False)
            star.set(markeredgecolor=svg.COLOURS["ink"], markerfacecolor="none", markeredgewidth=0.8)

    def _paint_zeros(self, axes: "Axes", points: pd.DataFrame) -> None:
        axes.set_ylim(self.series - 0.3, -0.7)
        axes.set_yticks([(self.series - 1) / 2], ["exactly 0"])
        axes.tick_params(axis="y", length=0)
        self._paint_series(axes, points.assign(y=points["series"]), 1 / _LANE)

    def _paint_series(self, axes: "Axes", points: pd.DataFrame, y_per_point: float) -> None:
        """Thousands of marks would only cover each other. One is kept in each small cell, so an outlier always is."""
        x_per_point = self.x.length / _PLOT_WIDTH
        cells = points.assign(
            column=points["position"] // (_LEAST_DISTANCE * x_per_point),
            line=points["y"] // (_LEAST_DISTANCE * y_per_point),
        )
        drawn = cells.drop_duplicates(["series", "wrong", "column", "line"])
        step = min(_SERIES_SHIFT * x_per_point, 0.8 / self.series) if self.x.categories else 0
        scale = _SMALL_MARKS if len(drawn) > _MOST_LARGE_MARKS else 1
        for series in range(self.series):
            mark = MARKS[series]._replace(size=MARKS[series].size * scale)
            shift = step * (series - (self.series - 1) / 2)
            for wrong in (False, True):
                own = drawn[(drawn["series"] == series) & (drawn["wrong"] == wrong)]
                draw_marks(axes, mark, (own["position"] + shift).tolist(), own["y"].tolist(), wrong)

    def _tick_x(self, axes: "Axes") -> None:
        labels = list(self.x.ticks.values())
        if self._turns_labels:
            axes.set_xticks(list(self.x.ticks), labels, rotation=45, ha="right", rotation_mode="anchor")
        elif labels:
            axes.set_xticks(list(self.x.ticks), labels)
        else:
            axes.locator_params(axis="x", nbins=4, integer=True)
            axes.xaxis.set_major_formatter("{x:,.0f}")
