"""All that the page shows of one case. It holds few rows, so a report of many cases needs little memory."""

from collections.abc import Callable
from dataclasses import dataclass

from gemmrepro.report.analysis.agreement import agreement
from gemmrepro.report.analysis.case_results import CaseResults
from gemmrepro.report.analysis.checks import Check
from gemmrepro.report.analysis.environments import Environment
from gemmrepro.report.analysis.error_map import ErrorMap
from gemmrepro.report.analysis.result import ResultRow
from gemmrepro.report.findings import Findings
from gemmrepro.report.plots.errors import ErrorFigure, error_figure
from gemmrepro.report.plots.sweeps import SweepFigure, sweep_figures
from gemmrepro.report.reproduction import Reproduction


@dataclass(frozen=True)
class ExampleDetails:
    """Every implementation at the point of one example."""

    check: Check
    results: list[ResultRow]  # in that check's environment
    agreement: list[dict[str, list[Environment]]]


@dataclass(frozen=True)
class CaseSection:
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
