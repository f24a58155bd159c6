"""A case's part of the report, with the reproducer that a reader can save from the page."""

from collections.abc import Callable

from gemmrepro.evidence.reproducer.source import reproducer
from gemmrepro.evidence.reproducer.trial import CannotReproduce
from gemmrepro.report.analysis.case_results import CaseResults
from gemmrepro.report.analysis.error_map import ErrorMap
from gemmrepro.report.analysis.result import ResultRow
from gemmrepro.report.findings import Findings
from gemmrepro.report.page import CaseSection, section
from gemmrepro.report.reproduction import Reproducer, Reproduction, WholeCase


def section_of(
    data: CaseResults, findings: Findings, whole_case: WholeCase, map_of: Callable[[ResultRow], ErrorMap | None]
) -> CaseSection:
    try:
        reproduction = Reproduction(whole_case, _saved_file(data, findings))
    except CannotReproduce as obstacle:
        reproduction = Reproduction(whole_case, None, str(obstacle))
    return section(data, findings, reproduction, map_of)


def _saved_file(data: CaseResults, findings: Findings) -> Reproducer:
    sweeps = data.case.series
    if any(recipe.file for sweep in sweeps for recipe in sweep.recipes.values()):
        raise CannotReproduce(
            "it needs the case's tensor files. `gemmrepro evidence --with-tensors` puts both in a zip"
        )
    if any(backend.private() for backends in data.case.backends.values() for backend in backends.values()):
        raise CannotReproduce("it would show a value in the case's `env` or `arguments` that `publish` does not list")
    return reproducer(data, found=findings, stem=f"repro-{data.case.name}")
