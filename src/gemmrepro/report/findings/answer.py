"""Is it a bug? Only a measured output can make it one, and only judged outputs can clear it."""

from dataclasses import dataclass
from typing import Literal, get_args

import pandas as pd

from gemmrepro.report.analysis.case_results import CaseResults
from gemmrepro.report.analysis.checks import Check, of_tickets_call
from gemmrepro.report.analysis.result import ResultRow
from gemmrepro.report.findings.faults import Fault

# `unpromised` is reduced precision that nothing allows or forbids. `not-seen` is a symptom that did not show.
Kind = Literal["bug", "undecided", "unpromised", "harmless", "not-seen", "not-run"]
KINDS: tuple[Kind, ...] = get_args(Kind)  # the gravest first


@dataclass(frozen=True)
class Answer:
    kind: Kind
    check: Check | None  # what it rests on
    culprits: list[ResultRow]  # the sides of that check which make it a bug
    other_bug: Fault | None  # a wrong output at some other call, if the ticket's own symptom is no bug
    other_check: Check | None  # that call's example

    @property
    def has_bug(self) -> bool:
        return self.kind == "bug" or self.other_bug is not None

    @property
    def wrong_results(self) -> list[ResultRow]:
        """Those that make it a bug, the gravest first."""
        results = [self.other_bug.example] if self.other_bug else self.culprits
        return sorted(results, key=lambda result: result.gravity, reverse=True)

    @property
    def order(self) -> tuple[bool, int, bool]:
        """A key that sorts bugs first, and those of real code before those of our rewrites."""
        return not self.has_bug, KINDS.index(self.kind), any(each.code.author == "rewrite" for each in self.culprits)


def answer(data: CaseResults, examples: list[Check], faults: list[Fault]) -> Answer:
    check = gravest(data, examples, data.checks)
    kind = kind_of(data, check) if check else "not-run"
    if check and kind == "bug":
        return Answer(kind, check, culprits(data, check), None, None)
    other_bug = next((fault for fault in faults if fault.is_bug), None)
    return Answer(kind, check, [], other_bug, data.check_of_wrong(other_bug.example) if other_bug else None)


def gravest(data: CaseResults, examples: list[Check], among: pd.DataFrame) -> Check | None:
    """One of the examples, unless an output of the ticket's own call has no verdict. That could be the bug."""
    unjudged = among[of_tickets_call(among) & among["unjudged"]]
    if not unjudged.empty:
        examples = [*examples, data.best(unjudged)]
    return min(examples, key=lambda check: KINDS.index(kind_of(data, check)), default=None)


def kind_of(data: CaseResults, check: Check) -> Kind:
    if check.status == "not-run":
        return "not-run"
    if culprits(data, check):
        return "bug"
    # A side that is wrong here is a model, which proves nothing.
    if check.shows is None or not check.all_healthy:
        return "undecided"
    if any(side.is_unpromised for side in check.sides):
        return "unpromised"
    return "harmless" if check.shows else "not-seen"


def culprits(data: CaseResults, check: Check) -> list[ResultRow]:
    """A failed job may be the fault of the machine or of the case. So it counts only if the ticket reports a crash."""
    crash_counts = data.symptom.crash and len(check.sides) == 1
    measured = (side for side in check.sides if side.origin == "measured")
    return [side for side in measured if side.wrong or (crash_counts and side.crashed)]
