"""The workflow's stage from Parquet to the report."""

from functools import partial
from pathlib import Path

from gemmrepro import atomic
from gemmrepro.evidence.page import section_of
from gemmrepro.pipeline.cases.case import load_case
from gemmrepro.pipeline.results.schema import read_tables
from gemmrepro.pipeline.toolkits.project import Project
from gemmrepro.progress import progress
from gemmrepro.report.analysis.case_results import CaseResults
from gemmrepro.report.analysis.error_map import cached_error_map
from gemmrepro.report.findings import findings
from gemmrepro.report.page import page
from gemmrepro.report.reproduction import WholeCase
from gemmrepro.report.terminal import overview


def render_report(output: Path, folder: Path, cases: list[Path]) -> None:
    """`folder` holds a folder for each case, with its tables."""
    project, sections = Project.load(), []
    with progress("Writing the findings", len(cases)) as advance:
        for case in map(load_case, cases):
            data = CaseResults(case, *read_tables(folder / case.name))
            map_of = partial(cached_error_map, case, project.results, project.recorded)
            sections.append(section_of(data, findings(data), WholeCase.of(case.path), map_of))
            advance()
    atomic.write_bytes(output, page(sections).encode())
    print(f"\n{overview([each.findings for each in sections])}\n\nThe report is {output}\n")
