"""The workflow's stages from runs to Parquet, and from there to the report."""

from functools import partial
from pathlib import Path

import pyarrow as pa

from gemmrepro import atomic
from gemmrepro.evidence.page import section_of
from gemmrepro.pipeline.cases.case import load_case
from gemmrepro.pipeline.results.runs import load_runs, store_of
from gemmrepro.pipeline.results.schema import read_tables, write_tables
from gemmrepro.pipeline.toolkits.project import Project
from gemmrepro.progress import progress
from gemmrepro.report.analysis.case_results import CaseResults
from gemmrepro.report.analysis.error_map import cached_error_map
from gemmrepro.report.analysis.recording import drop_unused_outputs, record
from gemmrepro.report.analysis.tables import tabulate
from gemmrepro.report.findings import findings
from gemmrepro.report.page import page
from gemmrepro.report.reproduction import WholeCase
from gemmrepro.report.terminal import overview


def judge_runs(case: Path, output: Path) -> None:
    project, loaded = Project.load(), load_case(case)
    runs = load_runs(project.results, project.recorded, loaded.name)
    store = store_of(project.results, project.recorded)
    write_tables(*tabulate(loaded, runs, store, project.config.toolkits, project.results / "verdicts"), output)


def collect_tables(output: Path, folders: list[Path]) -> None:
    results, comparisons = zip(*map(read_tables, folders), strict=True)
    write_tables(pa.concat_tables(results), pa.concat_tables(comparisons), output)


def record_runs() -> None:
    project = Project.load()
    for name, path in project.cases.items():
        for kept in record(load_case(path), project.results, project.root / "recorded"):
            print(f"{name}, {kept.point.name}, {kept.job.name}: no plan and no room; only its hash and screen are kept")
    drop_unused_outputs(project.root / "recorded")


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
