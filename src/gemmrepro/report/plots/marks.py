"""How series are told apart: by shape and size as well as by colour."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from gemmrepro.report.plots.svg import COLOURS

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Mark(NamedTuple):
    marker: str  # matplotlib's name
    glyph: str  # the same shape as a character, for the legend
    size: float  # in points
    colour: str  # a variable of style.css


# Hollow, and of unlike sizes, so that marks which fall on one spot all show. None is red or green, since on the page
# those colours mean wrong and harmless.
MARKS = [
    Mark("o", "○", 5, "series-0"),
    Mark("s", "□", 6, "series-1"),
    Mark("^", "△", 7, "series-2"),
    Mark("D", "◇", 6, "series-3"),
    Mark("v", "▽", 7, "series-0"),
    Mark("<", "◁", 7, "series-1"),
    Mark(">", "▷", 7, "series-2"),
    Mark("p", "⬠", 8, "series-3"),
]


def draw_marks(axes: "Axes", mark: Mark, xs: Sequence[float], ys: Sequence[float], wrong: bool) -> None:
    """The marks of wrong outputs are filled with red."""
    if not len(xs):
        return
    axes.plot(
        xs,
        ys,
        linestyle="none",
        marker=mark.marker,
        markersize=mark.size,
        markeredgecolor=COLOURS["bad" if wrong else mark.colour],
        markerfacecolor=COLOURS["bad"] if wrong else "none",
        clip_on=False,
    )
