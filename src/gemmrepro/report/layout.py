"""Runs the templates in templates/, which lay the shared words out as a page or for a terminal."""

import re
import textwrap
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape
from markupsafe import Markup, escape

from gemmrepro.report import wording
from gemmrepro.report.analysis import environments
from gemmrepro.report.numbers import counted, number

_TERMINAL_WIDTH = 110


def render(template: str, **variables: object) -> str:
    """The variables are escaped if the template's name ends in .html."""
    return _jinja().get_template(template).render(variables)


def _prose(text: str) -> Markup:
    """Backticks set names and settings as code. All else stays text."""
    html = re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text)))
    # A browser would break a number such as 8.5e-4 at its minus sign, and M = 8 at either space.
    return Markup(re.sub(r"(?<= )(?:[\d.]{1,9}e-\d+|[MNK] = \d{1,9})", r'<span class="whole">\g<0></span>', html))


def _anchor(environment: environments.Environment) -> str:
    return f"{environment.machine}--{environment.toolkit}"


def _wrapped(text: str, head: str = "") -> str:
    """Further lines are indented as far as `head` reaches."""
    indent = " " * len(head)
    wrapper = textwrap.TextWrapper(_TERMINAL_WIDTH, head, indent, break_on_hyphens=False, break_long_words=False)
    return wrapper.fill(text)


@cache
def _jinja() -> Environment:
    jinja = Environment(
        loader=PackageLoader("gemmrepro.report"),
        autoescape=select_autoescape(["html"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jinja.filters |= {
        "anchor": _anchor,
        "counted": counted,
        "number": number,
        "prose": _prose,
        "thousands": "{:,}".format,
        "wrapped": _wrapped,
    }
    jinja.globals |= {"say": wording.say, "paragraphs": wording.paragraphs, "TOPICS": wording.TOPICS}
    return jinja
