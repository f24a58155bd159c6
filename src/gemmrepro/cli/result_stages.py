"""The workflow's stages from runs to Parquet."""

from pathlib import Path

import pyarrow as pa

from gemmrepro.pipeline.cases.case import load_case
from gemmrepro.pipeline.results.runs import load_runs, store_of
from gemmrepro.pipeline.results.schema import read_tables, write_tables
from gemmrepro.pipeline.toolkits.project import Project
from gemmrepro.report.analysis.recording import drop_unused_outputs, record
from gemmrepro.report.analysis.tables import tabulate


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
