"""The few checks by which a ticket is described."""

from dataclasses import dataclass

from gemmrepro.report.analysis.case_results import CaseResults
from gemmrepro.report.analysis.checks import STATUSES, Check
from gemmrepro.report.analysis.environments import Environment
from gemmrepro.report.analysis.points import Points


@dataclass(frozen=True)
class Example:
    check: Check
    environments: list[Environment]  # where the same subjects have the same status
    clean: Points | None  # those of the ticket's own points at which the symptom did not show there
    clean_has_same_bits: bool


def examples(data: CaseResults) -> list[Example]:
    """The best check of each variant that the ticket speaks of. Any other variant counts with the first."""
    first, *others = dict.fromkeys(seen.at.variant for seen in data.symptom.observations)
    checks = data.checks
    variant = checks["variant"].where(checks["variant"].isin(others), first)
    best = [data.best(checks[variant == name]) for name in (first, *others) if (variant == name).any()]
    best.sort(key=lambda check: STATUSES.index(check.status))
    return [_example(data, check) for check in best]


def forced_example(data: CaseResults, chosen: list[Check]) -> Example | None:
    showing = data.checks[data.checks["forced"] & data.checks["shows"]]
    if showing.empty or any(check.forced for check in chosen):
        return None
    return _example(data, data.best(showing))


def _example(data: CaseResults, check: Check) -> Example:
    sweep = data.sweep_of(check)
    alike = sweep[sweep["status"] == STATUSES.index(check.status)]
    # The forced pair stands for the ticket's own, so it is the ticket's pair that may be clean.
    own = data.checks[data.checks["observation"] == 0] if check.forced else sweep
    own = own[own["environment"].isin(alike["environment"])]
    clean = own[own["status"] == STATUSES.index("not-reproduced")]
    clean_points = None if clean.empty else data.points_of(clean)
    return Example(check, data.environments_of(alike), clean_points, bool(clean["identical"].all()))
