"""Runs the templates in words/, which hold every sentence that the page, the reply and the terminal share.

They give plain text, in which names and code stand between backticks. That text may hold a user's own, so each medium
escapes it in its own way. In these templates any run of white space is one space, and a pilcrow (¶) ends a paragraph.
"""

import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from gemmrepro.products.operation import PRODUCT
from gemmrepro.report.analysis import environments
from gemmrepro.report.analysis.points import MOST_LISTED
from gemmrepro.report.findings.along_k import replay_hides_split
from gemmrepro.report.findings.ticket import digits_of, fits, is_as_reported
from gemmrepro.report.numbers import counted, element_value, number
from gemmrepro.report.places import by_machine

# What a finding tells after its verdict. Each is a file of words/ with a `heading`, and all but the call have a `text`.
TOPICS = ("why", "call", "shapes", "versions", "advice")


def paragraphs(name: str, *arguments: object) -> list[str]:
    """`name` is a file of words/ and one of its macros, such as "verdict.summary"."""
    file, macro = name.split(".")
    text = getattr(_jinja().get_template(f"{file}.txt").module, macro)(*arguments)
    return [" ".join(paragraph.split()) for paragraph in text.split("¶") if paragraph.strip()]


def say(name: str, *arguments: object) -> str:
    """The same, as one line."""
    return " ".join(paragraphs(name, *arguments))


def listing(items: Iterable[object], joint: str = "and") -> str:
    """Such as "a, b and c". What is repeated stands once."""
    *others, last = list(dict.fromkeys(str(item).strip() for item in items)) or [""]
    return f"{', '.join(others)} {joint} {last}" if others else last


def _each(items: Iterable[object], macro: Callable[..., str], *arguments: object) -> list[str]:
    return [macro(item, *arguments).strip() for item in items]


def _capital(text: str) -> str:
    """A name such as cuBLAS keeps its case."""
    return re.sub(r"^[a-z]+\b", lambda word: word[0].capitalize(), text.strip())


def _full_stop(text: str) -> str:
    """For a user's or a library's text, which may or may not end with one."""
    text = text.strip()
    return text if text.endswith((".", "!", "?")) else f"{text}."


def _trimmed(value: Any) -> Any:
    """So that a macro's own line breaks do not come between a word and its punctuation."""
    return value.strip() if isinstance(value, str) else value


@cache
def _jinja() -> Environment:
    jinja = Environment(loader=PackageLoader("gemmrepro.report", "words"), undefined=StrictUndefined, finalize=_trimmed)
    jinja.filters |= {
        "by_machine": by_machine,
        "capital": _capital,
        "code": "`{}`".format,
        "counted": counted,
        "each": _each,
        "element_value": element_value,
        "full_stop": _full_stop,
        "listing": listing,
        "number": number,
        "thousands": "{:,}".format,
    }
    jinja.globals |= {"LIBRARY_NAMES": environments.LIBRARY_NAMES, "MOST_LISTED": MOST_LISTED, "AXES": PRODUCT.axes}
    jinja.globals["is_of_a_product"] = lambda axes: {"m", "n", "k"} <= set(axes) <= {*PRODUCT.axes, "sparsity"}
    jinja.globals |= {
        "replay_hides_split": replay_hides_split,
        "digits_of": digits_of,
        "fits": fits,
        "is_as_reported": is_as_reported,
    }
    return jinja
