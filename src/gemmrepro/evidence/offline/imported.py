"""Imported runs that the workflow must not make again. It reads this whenever it is parsed, so it stays light."""

from pathlib import Path

from gemmrepro.pipeline.results.runs import run_path
from gemmrepro.pipeline.results.validity import is_current
from gemmrepro.pipeline.runner.jobs import JobList
from gemmrepro.pipeline.runner.records import Run

IMPORTED = "imported"  # in `results`: a second copy of each run, which the workflow never writes


def is_protected(results: Path, machine: str, toolkit: str, jobs: JobList) -> bool:
    """Whether the run there was made on another machine like ours. Once the case changes, it is run here."""
    run, copy = (run_path(root, machine, toolkit, jobs.case) for root in (results, results / IMPORTED))
    is_copy = run.exists() and copy.exists() and run.read_bytes() == copy.read_bytes()
    return is_copy and is_current(Run.read(copy), jobs)
