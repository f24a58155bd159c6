"""The ticket in each environment: a cell of the report's matrix, and a row of the case's table."""

from dataclasses import dataclass

import pandas as pd

from gemmrepro.report.analysis.case_results import MODELS, CaseResults
from gemmrepro.report.analysis.checks import Check, Status
from gemmrepro.report.analysis.environments import Environment, grouped
from gemmrepro.report.analysis.points import Points
from gemmrepro.report.findings.answer import Kind, gravest, kind_of
from gemmrepro.report.findings.faults import Fault
from gemmrepro.report.findings.releases import Release, release_of


@dataclass(frozen=True)
class Absence:
    """Implementations that did not run, at a point of the ticket's own or at any."""

    implementations: tuple[str, ...]
    reason: str
    environments: list[Environment]


@dataclass(frozen=True)
class LesserDifference:
    """Where a pair has other bits, but differs by less than the ticket's symptom."""

    points: Points
    largest: Check


@dataclass(frozen=True)
class Outcome:
    """Only `status` and `bug` take the forced pair into account. All else is of the calls that the ticket makes."""

    environment: Environment
    status: Status
    kind: Kind
    check: Check | None  # the best example here. None if none of the ticket's points ran
    points: Points | None  # where that check's subjects show the symptom, or else where they do not
    lesser: LesserDifference | None  # of that check's subjects, if they do not show the symptom
    release: Release | None
    bug: Fault | None  # of one of the ticket's implementations, at any point
    other_faults: list[Fault]  # wrong outputs of the other implementations, and failed jobs
    lacks_tickets_call: bool  # the symptom's first subjects did not run, so any check is of others
    gaps: list[Absence]
    ran: set[str]  # the implementations that gave an output

    def differs_from(self, other: "Outcome") -> bool:
        """In its verdict or its shapes, if both ran the ticket's call, or in which other calls are at fault."""
        if self.faults_gone_since(other) or other.faults_gone_since(self):
            return True
        if self.lacks_tickets_call or other.lacks_tickets_call:
            return False
        return (self.kind, self.bug_or_symptom_points) != (other.kind, other.bug_or_symptom_points)

    def faults_gone_since(self, other: "Outcome") -> list[Fault]:
        """The other's faults, of implementations that ran here and have none."""
        clean = self.ran - {fault.implementation for fault in self.other_faults}
        return [fault for fault in other.other_faults if fault.implementation in clean]

    @property
    def bug_or_symptom_points(self) -> Points | None:
        return self.bug.points if self.bug else self.points


def outcomes(data: CaseResults, faults: list[Fault], all_gaps: list[Absence]) -> list[Outcome]:
    return [_outcome(data, environment, faults, all_gaps) for environment in data.environments]


def gaps(data: CaseResults) -> list[Absence]:
    is_wanted = (data.results["environment"] != MODELS) & (data.results["control"] == "")
    rows = data.results.loc[is_wanted, ["environment", "variant", "point", "implementation", "status", "reason"]]
    is_absent = rows["status"].isin(["not-run", "unsupported"])
    if not is_absent.any():
        return []
    never_ran = is_absent.groupby([rows["environment"], rows["implementation"]]).transform("all")
    is_tickets_own = pd.Series(False, rows.index)
    for seen in data.symptom.observations:
        is_tickets_own |= rows["implementation"].isin(seen.subjects) & rows["point"].isin(data.points_seen(seen))
    # A reason may name sizes, so it is taken at the ticket's own point.
    absent = pd.concat([rows[is_absent & is_tickets_own], rows[never_ran]])
    absent = data.in_order(absent.drop_duplicates(["environment", "implementation"])).fillna({"reason": ""})

    apart = [
        Absence(tuple(group["implementation"]), group["reason"].iloc[0], data.environments_of(group))
        for _, group in absent.groupby(["environment", "reason"])
    ]
    alike = grouped(apart, lambda gap: (gap.implementations, gap.reason))
    return [Absence(*key, [gap.environments[0] for gap in group]) for key, group in alike.items()]


def _outcome(data: CaseResults, environment: Environment, faults: list[Fault], all_gaps: list[Absence]) -> Outcome:
    checks = data.within(environment, data.checks)
    status = "not-run" if checks.empty else data.best(checks).status
    checks = checks[~checks["forced"]]
    best = None if checks.empty else data.best(checks)
    check = gravest(data, [best], checks) if best and best.status != "not-run" else None

    subjects = {name for seen in data.symptom.observations for name in seen.subjects} | set(data.symptom.forced or ())
    measured = [each for each in faults if environment in each.environments and each.example.origin == "measured"]
    bug = next((each for each in measured if each.is_bug and each.implementation in subjects), None)
    other_faults = [
        each for each in measured if each.kind == "failed" or (each.is_bug and each.implementation not in subjects)
    ]

    jobs = data.within(environment, data.jobs)
    points = lesser = release = None
    if check:
        sweep = data.sweep_of(check, checks)
        is_alike = (sweep["shows"] == bool(check.shows)) & (sweep["unclear"] == (check.shows is None))
        points = data.points_of(sweep[is_alike])
        lesser = None if check.shows else _lesser(data, sweep)
        release = release_of(check.suspect, environment)
    return Outcome(
        environment=environment,
        status=status,
        kind="bug" if bug else kind_of(data, check) if check else "not-run",
        check=check,
        points=points,
        lesser=lesser,
        release=release,
        bug=bug,
        other_faults=other_faults,
        lacks_tickets_call=not (checks["observation"] == 0).any(),
        ran=set(jobs["implementation"][~jobs["failed"]].unique()),
        gaps=[gap for gap in all_gaps if environment in gap.environments],
    )


def _lesser(data: CaseResults, sweep: pd.DataFrame) -> LesserDifference | None:
    rows = sweep[(sweep["right"] != "") & ~sweep["shows"] & ~sweep["unclear"] & ~sweep["identical"]]
    if rows.empty:
        return None
    return LesserDifference(data.points_of(rows), data.check(rows["max_diff"].fillna(0).idxmax()))
