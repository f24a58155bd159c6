"""Findings as text for a terminal."""

import re

from gemmrepro.report.comparison import comparison
from gemmrepro.report.findings import Findings
from gemmrepro.report.layout import render


def overview(cases: list[Findings]) -> str:
    """Where the runs came from, each case's verdict, and what changed between environments. Bugs come first."""
    return _printable(render("overview.txt", compared=comparison(cases)))


def account(findings: Findings) -> str:
    """Every answer in full, and each fault with its cause and place, or its reason and log."""
    return _printable(render("account.txt", found=findings))


def _printable(text: str) -> str:
    """A title or a log may hold control characters, which must not reach the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text.rstrip())
