"""The one rule for what passes. Checks, hunts, captures, cases and shrinking all ask it."""

from collections.abc import Collection
from dataclasses import replace
from typing import Literal

from gemmrepro.judge.judgement import Judgement, Reason
from gemmrepro.judge.wording import worded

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


def held_to(judgement: Judgement, allow: Collection[str] | None) -> Judgement:
    """The judgement of a call that allows these narrow steps, from one that was made with nothing promised.

    An error that only an unusual kernel explains is inconclusive until there is a promise. Then it is kept or broken.
    """
    if allow is not None and judgement.verdict == "inconclusive" and judgement.explanations:
        reasons = [_settled(each) for each in judgement.reasons]
        settled = worded(replace(judgement, verdict="reduced-precision"), reasons)
        judgement = replace(settled, coverage=judgement.coverage)
    return replace(judgement, permitted=judgement.permitted_by(allow))


def _settled(doubt: Reason) -> Reason:
    return Reason("like-legal", doubt.fields) if doubt.code in ("rare-kernel", "few-sums") else doubt
