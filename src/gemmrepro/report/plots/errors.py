"""The map of where a wrong output's errors sit."""

import math
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from markupsafe import Markup

from gemmrepro.report.analysis.error_map import ErrorMap
from gemmrepro.report.analysis.result import ResultRow
from gemmrepro.report.plots import svg
from gemmrepro.report.plots.scales import index_ticks

if TYPE_CHECKING:
    from matplotlib.figure import Figure as Canvas

# Each shade is for errors of up to a quarter of those of the one before. Smaller errors are left blank.
_OPACITIES = (0.95, 0.55, 0.25)
_SHADE_RATIO = 4
_NON_FINITE = -1  # in place of a shade
_MOST_RANGES = 64  # of a verdict's rows or columns. More are drawn as one

# The layout, in points.
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 14, 6, 36
_MAP_HEIGHT, _LINE_HEIGHT = 80, 16


class Box(NamedTuple):
    """In elements."""

    row: int
    column: int
    rows: int
    columns: int


@dataclass(frozen=True)
class ErrorFigure:
    result: ResultRow
    shape: tuple[int, int]
    block: tuple[int, int]
    largest: float  # of the finite errors; 0 if the output was not kept
    boxes: dict[int, list[Box]]  # by shade, the darkest first
    is_even: bool  # every cell has the same shade

    @property
    def has_non_finite(self) -> bool:
        return _NON_FINITE in self.boxes

    @property
    def shades(self) -> list[tuple[float, float]]:
        """The opacity of each that occurs, and the largest error that it stands for."""
        occurring = sorted(self.boxes.keys() - {_NON_FINITE}) if self.largest else []
        return [(_OPACITIES[shade], self.largest / _SHADE_RATIO**shade) for shade in occurring]

    def draw(self, description: str) -> Markup:
        return svg.draw(self._paint, _TOP + self._map_height + _BOTTOM, description)

    @property
    def _map_height(self) -> int:
        return min(_MAP_HEIGHT, _LINE_HEIGHT * min(self.shape))

    def _paint(self, canvas: "Canvas") -> None:
        """The longer side of the output lies across the page."""
        from matplotlib.patches import PathPatch
        from matplotlib.path import Path

        height, is_tall = _TOP + self._map_height + _BOTTOM, self.shape[0] > self.shape[1]
        width = svg.WIDTH - _LEFT - _RIGHT
        axes = canvas.add_axes((_LEFT / svg.WIDTH, _BOTTOM / height, width / svg.WIDTH, self._map_height / height))
        for shade, boxes in self.boxes.items():
            outlines = [Path(_corners(box, is_tall), closed=True) for box in boxes]
            colour, opacity = ("ink", 1) if shade == _NON_FINITE else ("bad", _OPACITIES[shade])
            outline = Path.make_compound_path(*outlines)
            axes.add_artist(PathPatch(outline, facecolor=svg.COLOURS[colour], alpha=opacity, linewidth=0))
        across, down = max(self.shape), min(self.shape)
        axes.set(xlim=(0, across), ylim=(down, 0))
        axes.set(xlabel="row" if is_tall else "column", ylabel="column" if is_tall else "row")
        for axis, ticks in ((axes.xaxis, index_ticks(across, 8)), (axes.yaxis, index_ticks(down, 4))):
            axis.set_ticks(list(ticks), list(ticks.values()))
        axes.spines[:].set_visible(True)


def error_figure(result: ResultRow, found: ErrorMap | None) -> ErrorFigure | None:
    """From the output if it was kept, or else from the rows and columns that its verdict names."""
    if found and found.output_sha256 == result.output_sha256:
        return _from_output(result, found)
    where = result.judgement.where if result.judgement else {}
    if not (where.get("rows") or where.get("columns")):
        return None
    shape = result.call.out_shape[-2], result.call.out_shape[-1]
    rows, columns = (_ranges(where.get(axis), size) for axis, size in zip(("rows", "columns"), shape, strict=True))
    boxes = [Box(top, left, bottom + 1 - top, right + 1 - left) for top, bottom in rows for left, right in columns]
    return ErrorFigure(result, shape, (1, 1), 0, {0: boxes}, is_even=False) if boxes != [Box(0, 0, *shape)] else None


def _from_output(result: ResultRow, found: ErrorMap) -> ErrorFigure:
    (m, n), (height, width) = found.shape, found.block
    largest = max((error for line in found.errors for error in line if math.isfinite(error)), default=0)

    def shade(error: float) -> int:
        if math.isinf(error):
            return _NON_FINITE
        return min(int(math.log(largest / error, _SHADE_RATIO)), len(_OPACITIES)) if error else len(_OPACITIES)

    boxes: dict[int, list[Box]] = {}
    for row, line in enumerate(found.errors):
        column = 0
        for level, run in groupby(line, shade):
            length = len(list(run))
            boxes.setdefault(level, []).append(Box(row * height, column * width, height, length * width))
            column += length
    is_even = len(boxes) == 1
    boxes.pop(len(_OPACITIES), None)
    return ErrorFigure(result, (m, n), (height, width), largest, boxes, is_even)


def _ranges(named: list[list[int]] | None, size: int) -> list[list[int]]:
    if not named:
        return [[0, size - 1]]
    return named if len(named) <= _MOST_RANGES else [[named[0][0], named[-1][1]]]


def _corners(box: Box, is_tall: bool) -> list[tuple[int, int]]:
    bottom, right = box.row + box.rows, box.column + box.columns
    corners = [(box.row, box.column), (bottom, box.column), (bottom, right), (box.row, right), (box.row, box.column)]
    return corners if is_tall else [(column, row) for row, column in corners]
