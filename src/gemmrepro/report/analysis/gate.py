"""Whether a case passes as a test, from its rows."""

from typing import Literal

from gemmrepro.judge.passing import Decision, decide
from gemmrepro.pipeline.backends.user_code import UserCode
from gemmrepro.pipeline.cases.case import Case
from gemmrepro.pipeline.results.runs import MODELLED
from gemmrepro.pipeline.results.schema import Row
from gemmrepro.pipeline.runner.failures import NO_CRASH

# `invalid` is a case or a kernel that cannot be loaded, and `broken` a fault in gemmrepro.
Status = Literal["passed", "expected-defect", "failed", "unexpected-pass", "undecided", "not-run", "invalid", "broken"]


def decision_of(row: Row) -> Decision:
    """A job that failed has no output to judge, and is a fault all the same."""
    return "fail" if row["status"] == "failed" else decide(row["verdict"], row["permitted"])


def status_of(case: Case, rows: list[Row]) -> Status:
    """With the case's `expect`, which works as pytest's strict xfail does."""
    status = status_as_measured(case, rows)
    if case.document.expect != "defect":
        return status
    # Code that does not compile, or has no memory, has not shown its defect.
    shows_it = any(decision_of(row) == "fail" and row["failure"] not in NO_CRASH for row in _measured(case, rows))
    return "expected-defect" if shows_it else "unexpected-pass" if status == "passed" else status


def status_as_measured(case: Case, rows: list[Row]) -> Status:
    decisions = {decision_of(row) for row in _measured(case, rows)}
    if "fail" in decisions:
        return "failed"
    if not decisions or _lacks_results(case, rows):
        return "not-run"
    return "undecided" if "undecided" in decisions else "passed"


def past_outputs(case: Case) -> set[str]:
    """The attached outputs that only record what the user's kernel once gave. That kernel now speaks for itself."""
    subjects = {name for seen in case.symptom.observations for name in seen.subjects}
    implementations = case.document.implementations
    if not any(isinstance(implementations[name], UserCode) for name in subjects):
        return set()
    return {name for name, each in implementations.items() if each.backend == "attached"} - subjects


def _measured(case: Case, rows: list[Row]) -> list[Row]:
    """A model proves nothing."""
    past = past_outputs(case)
    return [row for row in rows if row["origin"] == "measured" and row["base"] not in past]


def _lacks_results(case: Case, rows: list[Row]) -> bool:
    """An implementation may decline a call, as long as the symptom's own ran at one of the ticket's points."""
    past = past_outputs(case)
    rows = [row for row in rows if row["machine"] != MODELLED and row["base"] not in past]
    ran = {(row["point"], row["implementation"]) for row in rows if row["status"] == "ok"}
    for seen in case.symptom.observations:
        points = [point for series, point in case.jobs.points() if seen.at.matches(series.variant, point.axes)]
        if not any(all((point.name, name) in ran for name in seen.subjects) for point in points):
            return True
    return any(row["status"] == "not-run" for row in rows)
