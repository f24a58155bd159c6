"""The one rule for what passes. Checks, hunts, captures, cases and shrinking all ask it."""

from typing import Literal

Decision = Literal["pass", "fail", "undecided"]


def decide(verdict: str | None, permitted: bool | None) -> Decision:
    """From a judgement's or a row's two fields of these names. A row that was not judged has no verdict.

    `permitted` is None where nothing was promised. An undecided output is no pass, but it is no accusation either.
    """
    if verdict == "rounding":
        return "pass"
    if verdict == "reduced-precision":
        return "fail" if permitted is False else "pass"
    return "fail" if verdict == "defect" else "undecided"
