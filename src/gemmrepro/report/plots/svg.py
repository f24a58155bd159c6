"""Matplotlib's drawings as small SVG elements that stand in a page and take its colours.

Matplotlib takes half a second to import, so it is imported only once a plot is drawn.
"""

import hashlib
import io
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

from markupsafe import Markup

if TYPE_CHECKING:
    from matplotlib.figure import Figure as Canvas

# In points, which the page shows as CSS pixels or a little larger. This width fits a phone without shrinking the text.
WIDTH = 340
_POINTS_PER_INCH = 72

# Matplotlib knows no CSS variables. So each is drawn as a placeholder colour, which is then replaced by the variable.
_VARIABLES = ["ink", "quiet", "rule", "bad", *(f"series-{number}" for number in range(4))]
COLOURS = {name: f"#0100{number:02x}" for number, name in enumerate(_VARIABLES)}

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text
    "text.parse_math": False,
    "font.size": 11,
    "text.color": COLOURS["quiet"],
    "axes.labelcolor": COLOURS["quiet"],
    "axes.edgecolor": COLOURS["quiet"],
    "axes.facecolor": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "xtick.color": COLOURS["quiet"],
    "ytick.color": COLOURS["quiet"],
    "grid.color": COLOURS["rule"],
}
_XLINK_HREF = "{http://www.w3.org/1999/xlink}href"
_TAGS_LEFT_OUT = ("metadata", "style")  # matplotlib's style sheet would apply to the whole page


def draw(paint: Callable[["Canvas"], None], height: float, description: str) -> Markup:
    """`paint` draws on an empty canvas. `description` is the text alternative, for those who cannot see the plot."""
    import matplotlib
    from matplotlib.figure import Figure as Canvas

    # The user's own matplotlibrc must not change the page. The salt makes ids repeatable, and unlike other plots' ids.
    defaults = {name: value for name, value in matplotlib.rcParamsDefault.items() if name != "backend"}
    salt = hashlib.sha256(description.encode(errors="replace")).hexdigest()
    text = io.StringIO()
    with matplotlib.rc_context(defaults | _STYLE | {"svg.hashsalt": salt}):
        canvas = Canvas(figsize=(WIDTH / _POINTS_PER_INCH, height / _POINTS_PER_INCH), frameon=False)
        paint(canvas)
        canvas.savefig(text, format="svg")
    start = Markup('<svg viewBox="0 0 {} {}" role="img" aria-label="{}">').format(WIDTH, height, description)
    return start + Markup(_inner_svg(text.getvalue())) + Markup("</svg>")


def drawn_with() -> str:
    """The releases that decide a plot's bytes. FreeType measures the labels, and so places them."""
    import matplotlib
    from matplotlib import ft2font

    return f"matplotlib {matplotlib.__version__}, FreeType {ft2font.__freetype_version__}"


def _inner_svg(document: str) -> str:
    """The shapes and labels of an SVG file, in about a third of its bytes."""
    shapes = []
    for element in ElementTree.fromstring(document).iter():
        element.tag = element.tag.rpartition("}")[2]
        element.tail = None
        if element.tag != "text":
            element.text = None
        element.attrib = dict(_attribute(name, value) for name, value in element.items())
        if element.tag == "svg":
            shapes = list(element)
    return "".join(ElementTree.tostring(part, encoding="unicode") for shape in shapes for part in _ungrouped(shape))


def _ungrouped(element: ElementTree.Element) -> list[ElementTree.Element]:
    """Most groups only have a name, which would recur in each plot of the page."""
    if element.tag in _TAGS_LEFT_OUT:
        return []
    children = [part for child in element for part in _ungrouped(child)]
    if element.tag == "g":
        element.attrib.pop("id", None)
    if element.tag in ("g", "defs") and not children:
        return []
    if element.tag == "g" and not element.attrib:
        return children
    element[:] = children
    return [element]


def _attribute(name: str, value: str) -> tuple[str, str]:
    if name == _XLINK_HREF:
        return "href", value
    if name == "style":
        value = re.sub(r"font-(family|size): [^;]*(; )?", "", value)  # style.css sets the font
        value = re.sub(r"#0100(\w\w)", lambda match: f"var(--{_VARIABLES[int(match[1], 16)]})", value)
        return name, value.replace(": ", ":").replace("; ", ";")
    if name in ("d", "x", "y", "transform"):
        value = re.sub(r"\d+\.\d+", lambda match: f"{round(float(match[0]), 1):g}", " ".join(value.split()))
    if name == "d":
        value = re.sub(r" ?([A-Za-z]) ?", r"\1", value)
    return name, value
