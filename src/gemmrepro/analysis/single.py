"""One case from start to tables, with no workflow."""

from pathlib import Path

import pyarrow as pa

from gemmrepro.analysis.tables import tabulate
from gemmrepro.cases.case import Case
from gemmrepro.results.produce import keep, run_jobs, run_models
from gemmrepro.results.runs import StoredRun
from gemmrepro.results.schema import write_tables
from gemmrepro.runner.machine import probe
from gemmrepro.runner.store import Store
from gemmrepro.runner.worker_pool import Unimportable
from gemmrepro.toolkits.config import HOST
from gemmrepro.toolkits.project import Project


def run_case(project: Project, case: Case, folder: Path, toolkit: str = HOST) -> tuple[pa.Table, pa.Table]:
    """Results and comparisons on this machine. `folder` is filled as the workflow fills `results`."""
    store = Store(folder / "outputs")
    runs = [StoredRun(run_jobs(project, case.jobs, toolkit, probe(), store))]
    if case.model_jobs.series:
        runs.append(StoredRun(run_models(case.model_jobs, store)))
    for stored in runs:
        keep(project, folder, stored.run)
    tables = tabulate(case, runs, store, cache=folder / "verdicts")
    write_tables(*tables, folder)
    if result := runs[0].run.unimportable():
        raise Unimportable(f"{case.path}: {result.implementation}: {runs[0].run.said_by(result)}")
    return tables
