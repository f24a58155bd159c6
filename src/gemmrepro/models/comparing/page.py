"""A comparison as one HTML page: its answer, and the difference by layer against what rounding gives."""

import html
import io
import math
import re
from collections.abc import Sequence

from gemmrepro.errors import missing_dependency

_MOST_LABELS = 12
_STYLE = """body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
svg { width: 100%; height: auto } pre { white-space: pre-wrap; font-size: 13px }"""


def page(
    verdict: str,
    answer: str,
    details: str,
    modules: Sequence[str],
    curves: dict[str, list[float | None]],
    culprit: str | None,
) -> str:
    """Each curve has a value for each of the modules."""
    has_values = any(any(values) for values in curves.values())
    plot = _plot(modules, curves, culprit) if has_values else "<p>There is no measured difference to plot.</p>"
    marked = re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(answer))
    return (
        f'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<title>Two runs of a model</title>\n'
        f"<style>{_STYLE}</style>\n<h1>Two runs of a model: {verdict}</h1>\n<p>{marked}</p>\n{plot}\n"
        f"<h2>The first matrix product that differs</h2>\n<pre>{html.escape(details)}</pre>\n</html>\n"
    )


def _plot(modules: Sequence[str], curves: dict[str, list[float | None]], culprit: str | None) -> str:
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError as error:
        raise missing_dependency("writing a page", error) from None
    figure = Figure(figsize=(10, 5), layout="constrained")
    axes = figure.subplots()
    for (label, values), style in zip(curves.items(), ("C0.-", "C7--", "C3.-"), strict=True):
        if any(values):  # a logarithmic axis has no place for zero, which leaves a gap
            axes.plot([value or math.nan for value in values], style, label=label, linewidth=1, markersize=3)
    if culprit in modules:
        axes.axvline(modules.index(culprit), color="black", linewidth=1, linestyle=":", label="the culprit")
    places = range(len(modules) - 1, -1, -math.ceil(len(modules) / _MOST_LABELS))
    names = [modules[place] or "the result" for place in places]
    axes.set_xticks(places, names, rotation=25, horizontalalignment="right", fontsize=8, parse_math=False)
    axes.set(yscale="log", ylabel="difference, relative to the module's output")
    axes.legend(title="The difference between the runs")
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()[text.getvalue().index("<svg") :]
