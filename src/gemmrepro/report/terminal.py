"""Findings as text for a terminal."""

import re

from gemmrepro.analysis.environments import merged
from gemmrepro.analysis.findings import Findings
from gemmrepro.report.layout import render


def overview(cases: list[Findings]) -> str:
    """Where the runs came from, and each case's verdict. Bugs come first."""
    environments = merged(environment for each in cases for environment in each.environments)
    in_order = sorted(cases, key=lambda each: each.answer.order)
    return _printable(render("overview.txt", cases=in_order, environments=environments))


def account(findings: Findings) -> str:
    """Every answer in full, and each fault with its cause and place, or its reason and log."""
    return _printable(render("account.txt", found=findings))


def _printable(text: str) -> str:
    """A title or a log may hold control characters, which must not reach the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text.rstrip())
