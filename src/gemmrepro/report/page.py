"""The report as one HTML page, which needs no network and no script. The same rows give the same text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from gemmrepro.report.analysis.agreement import agreement
from gemmrepro.report.analysis.case_results import CaseResults
from gemmrepro.report.analysis.checks import Check
from gemmrepro.report.analysis.environments import Environment
from gemmrepro.report.analysis.error_map import ErrorMap
from gemmrepro.report.analysis.result import ResultRow
from gemmrepro.report.comparison import comparison
from gemmrepro.report.findings import Findings
from gemmrepro.report.layout import render
from gemmrepro.report.plots.errors import ErrorFigure, error_figure
from gemmrepro.report.plots.sweeps import SweepFigure, sweep_figures
from gemmrepro.report.reproduction import Reproduction

# Characters of cases' sections. Past it, a case has only its answers, which keeps the page under 5 MB.
DETAIL_BUDGET = 3_000_000


@dataclass(frozen=True)
class ExampleDetails:
    """Every implementation at the point of one example."""

    check: Check
    results: list[ResultRow]  # in that check's environment
    agreement: list[dict[str, list[Environment]]]


@dataclass(frozen=True)
class CaseSection:
    """All that the page shows of one case. It holds few rows, so a report of many cases needs little memory."""

    findings: Findings
    reproduction: Reproduction
    details: list[ExampleDetails]
    errors: ErrorFigure | None
    sweeps: list[SweepFigure]


def section(
    data: CaseResults, findings: Findings, reproduction: Reproduction, map_of: Callable[[ResultRow], ErrorMap | None]
) -> CaseSection:
    """`map_of` is asked only about a wrong output, since the map of a healthy one shows nothing but noise."""
    details = [_detail(data, check) for check in findings.checks]
    result = findings.key_result
    return CaseSection(
        findings=findings,
        reproduction=reproduction,
        details=details,
        errors=error_figure(result, map_of(result)) if result and result.verdict == "defect" else None,
        sweeps=sweep_figures(data),
    )


def _detail(data: CaseResults, check: Check) -> ExampleDetails:
    first_repeats = map(data.result, data.within(check.environment, data.first_repeats_at(check.point)).index)
    sides = {side.implementation: side for side in check.sides}  # one may be a later repeat, which is at fault
    results = [sides.get(result.implementation, result) for result in first_repeats]
    return ExampleDetails(check, results, agreement(data, check.point))


def page(sections: Sequence[CaseSection]) -> str:
    bodies, room = [], DETAIL_BUDGET
    for part in sorted(sections, key=lambda each: each.findings.answer.order):
        bodies.append(Markup(render("case.html", part=part, found=part.findings, is_brief=room <= 0)))
        room -= len(bodies[-1])
    return render("page.html", compared=comparison([part.findings for part in sections]), bodies=bodies)
