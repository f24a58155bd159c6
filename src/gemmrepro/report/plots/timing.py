"""The time and the mean error of each implementation at one point. Each has its own line, so none is hidden."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from markupsafe import Markup

from gemmrepro.analysis.result import Result
from gemmrepro.report.numbers import number
from gemmrepro.report.plots import svg

if TYPE_CHECKING:
    from matplotlib.figure import Figure as Canvas

_MOST_LINES = 12
_LONGEST_NAME = 22

# The layout, in points.
_NAMES_WIDTH, _PANEL_WIDTH, _GAP = 136, 74, 34
_LINE_HEIGHT, _TOP, _BOTTOM = 16, 4, 36


@dataclass(frozen=True)
class TimingFigure:
    results: list[Result]

    def draw(self, description: str) -> Markup:
        return svg.draw(self._paint, self._height, description)

    @property
    def _height(self) -> int:
        return _TOP + _LINE_HEIGHT * len(self.results) + _BOTTOM

    def _paint(self, canvas: "Canvas") -> None:
        panels = {
            "time, µs": [(result.time_ms or 0) * 1000 for result in self.results],
            "mean error": [result.mean_error or 0 for result in self.results],
        }
        colours = [svg.COLOURS["bad" if result.wrong else "series-0"] for result in self.results]
        lines, bars_height = range(len(self.results)), _LINE_HEIGHT * len(self.results)
        for index, (label, values) in enumerate(panels.items()):
            left = _NAMES_WIDTH + index * (_PANEL_WIDTH + _GAP)
            place = left / svg.WIDTH, _BOTTOM / self._height, _PANEL_WIDTH / svg.WIDTH, bars_height / self._height
            axes = canvas.add_axes(place)
            axes.barh(lines, values, height=0.6, color=colours)
            top = max(values) or 1
            axes.set(xlim=(0, top), ylim=(len(lines) - 0.5, -0.5), xlabel=label, yticks=[])
            axes.set_xticks([0, top], ["0", number(top)])
        canvas.axes[0].set_yticks(lines, [_shortened(result.implementation) for result in self.results])


def timing_figure(results: list[Result]) -> TimingFigure | None:
    timed = [each for each in results if each.time_ms and each.origin == "measured" and each.status == "ok"]
    return TimingFigure(timed[:_MOST_LINES]) if len(timed) > 1 else None


def _shortened(name: str) -> str:
    """Its end is kept, since that names the control."""
    return name if len(name) <= _LONGEST_NAME else "…" + name[1 - _LONGEST_NAME :]
