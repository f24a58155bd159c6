"""The ticket in each environment: a cell of the report's matrix, and a row of the case's table."""

from dataclasses import dataclass

import pandas as pd

from gemmrepro.analysis.case_results import MODELS, CaseResults
from gemmrepro.analysis.checks import Check, Status
from gemmrepro.analysis.environments import Environment, grouped
from gemmrepro.analysis.findings.answer import Kind, gravest, kind_of
from gemmrepro.analysis.findings.faults import Fault
from gemmrepro.analysis.findings.releases import Release, release_of
from gemmrepro.analysis.points import Points


@dataclass(frozen=True)
class Gap:
    """Implementations that did not run, at a point of the ticket's own or at any."""

    implementations: tuple[str, ...]
    reason: str
    environments: list[Environment]


@dataclass(frozen=True)
class Outcome:
    environment: Environment
    status: Status
    kind: Kind
    check: Check | None  # the best example here. None if none of the ticket's points ran
    points: Points | None  # where that check's subjects show the symptom, or else where they do not
    release: Release | None
    bug: Fault | None  # of one of the ticket's implementations, at any point
    other_faults: list[Fault]  # wrong outputs of the other implementations, and failed jobs
    lacks_tickets_call: bool  # the symptom's first subjects did not run, so any check is of others
    gaps: list[Gap]


def outcomes(data: CaseResults, faults: list[Fault]) -> list[Outcome]:
    all_gaps = gaps(data)
    return [_outcome(data, environment, faults, all_gaps) for environment in data.environments]


def gaps(data: CaseResults) -> list[Gap]:
    rows = data.results[(data.results["environment"] != MODELS) & (data.results["control"] == "")]
    is_absent = rows["status"].isin(["not-run", "unsupported"])
    never_ran = is_absent.groupby([rows["environment"], rows["implementation"]]).transform("all")
    is_tickets_own = pd.Series(False, rows.index)
    for seen in data.symptom.observations:
        is_tickets_own |= rows["implementation"].isin(seen.subjects) & rows["point"].isin(data.points_seen(seen))
    absent = data.in_order(rows[is_absent & (never_ran | is_tickets_own)])
    absent = absent.drop_duplicates(["environment", "implementation"]).fillna({"reason": ""})

    apart = [
        Gap(tuple(group["implementation"]), group["reason"].iloc[0], data.environments_of(group))
        for _, group in absent.groupby(["environment", "reason"])
    ]
    alike = grouped(apart, lambda gap: (gap.implementations, gap.reason))
    return [Gap(*key, [gap.environments[0] for gap in group]) for key, group in alike.items()]


def _outcome(data: CaseResults, environment: Environment, faults: list[Fault], all_gaps: list[Gap]) -> Outcome:
    checks = data.within(environment, data.checks)
    best = None if checks.empty else data.best(checks)
    status = best.status if best else "not-run"
    check = gravest(data, [best], checks) if best and status != "not-run" else None

    subjects = {name for seen in data.symptom.observations for name in seen.subjects} | set(data.symptom.forced or ())
    measured = [each for each in faults if environment in each.environments and each.example.origin == "measured"]
    bug = next((each for each in measured if each.is_bug and each.implementation in subjects), None)
    other_faults = [
        each for each in measured if each.kind == "failed" or (each.is_bug and each.implementation not in subjects)
    ]

    points = release = None
    if check:
        sweep = data.within(environment, data.sweep_of(check))
        is_alike = (sweep["shows"] == bool(check.shows)) & (sweep["unclear"] == (check.shows is None))
        points = data.points_of(sweep[is_alike])
        release = release_of(check.suspect, environment)
    return Outcome(
        environment=environment,
        status=status,
        kind="bug" if bug else kind_of(data, check) if check else "not-run",
        check=check,
        points=points,
        release=release,
        bug=bug,
        other_faults=other_faults,
        lacks_tickets_call=not ((checks["observation"] == 0) & ~checks["forced"]).any(),
        gaps=[gap for gap in all_gaps if environment in gap.environments],
    )
