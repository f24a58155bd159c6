"""One case from start to tables, with no workflow."""

from functools import partial
from pathlib import Path

import pyarrow as pa

from gemmrepro.errors import InputError
from gemmrepro.ownership import require_ours
from gemmrepro.pipeline.cases.case import Case
from gemmrepro.pipeline.results.produce import keep, run_jobs, run_models
from gemmrepro.pipeline.results.runs import StoredRun
from gemmrepro.pipeline.results.schema import COMPARISONS, RESULTS, read_table, write_tables
from gemmrepro.pipeline.runner.machine import probe
from gemmrepro.pipeline.runner.records import Run
from gemmrepro.pipeline.runner.store import Store
from gemmrepro.pipeline.toolkits.config import HOST
from gemmrepro.pipeline.toolkits.project import Project
from gemmrepro.report.analysis.tables import tabulate


def run_case(project: Project, case: Case, folder: Path, toolkit: str = HOST) -> tuple[pa.Table, pa.Table]:
    """Results and comparisons on this machine. `folder` is filled as the workflow fills `results`."""
    run, tables = run_and_tabulate(project, case, folder, toolkit)
    if error := run.import_error(f"{case.path}: "):
        raise error
    return tables


def run_and_tabulate(project: Project, case: Case, folder: Path, toolkit: str) -> tuple[Run, tuple[pa.Table, pa.Table]]:
    """The same, with the run, and with no error for code that cannot be imported."""
    for name, schema in (("results.parquet", RESULTS), ("comparisons.parquet", COMPARISONS)):
        require_ours(folder / name, partial(_is_table, schema))
    store = Store(folder / "outputs")
    runs = [StoredRun(run_jobs(project, case.jobs, toolkit, probe(), store))]
    if case.model_jobs.series:
        runs.append(StoredRun(run_models(case.model_jobs, store)))
    for stored in runs:
        keep(project, folder, stored.run)
    tables = tabulate(case, runs, store, cache=folder / "verdicts")
    write_tables(*tables, folder)
    return runs[0].run, tables


def _is_table(schema: pa.Schema, path: Path) -> bool:
    try:
        read_table(path, schema)
    except InputError:
        return False
    return True
