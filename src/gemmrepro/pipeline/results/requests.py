"""How the workflow is told which runs to make.

Snakemake goes by files' times, and deletes a rule's output before it makes it again. So a run file is no rule's output.
The rule takes a *request* and gives a *receipt*, and replaces the run file only once the new run is whole. Before the
workflow starts, each run is looked at: one that stands gets a receipt, and any other a new request.

Snakemake also starts the rule for reasons of its own, such as a file's time or a rule that an upgrade has changed. So a
run that stands is marked, and the rule then only writes its receipt again.
"""

import uuid
from pathlib import Path

from gemmrepro import atomic
from gemmrepro.pipeline.results.runs import MODELLED, run_path, store_of
from gemmrepro.pipeline.results.validity import has_its_outputs, has_the_same_code, is_current, software
from gemmrepro.pipeline.runner.jobs import JobList
from gemmrepro.pipeline.runner.records import DamagedRun, Run
from gemmrepro.pipeline.toolkits.project import Project

STATE = "state"  # in `results`
_STANDS = "stands"


def state_file(root: Path, machine: str, toolkit: str, case: str, name: str) -> Path:
    return root / STATE / "runs" / machine / toolkit / case / name


def review(project: Project, jobs: JobList, machine: str, toolkit: str) -> None:
    request, receipt = (state_file(project.results, machine, toolkit, jobs.case, x) for x in ("request", "receipt"))
    run = _standing(project, jobs, machine, toolkit)
    receipt.with_name(_STANDS).unlink(missing_ok=True)
    if run is None or not request.exists():
        # Snakemake overlooks a newer file whose contents it knows.
        atomic.write_if_changed(request, uuid.uuid4().hex)
    if run:
        atomic.write_if_changed(receipt.with_name(_STANDS), run.header.run_id)
        atomic.write_if_changed(receipt, run.header.run_id)
        if receipt.stat().st_mtime_ns < request.stat().st_mtime_ns:  # what outdated the run has been undone
            receipt.touch()


def force(root: Path) -> None:
    """Every run that the workflow now starts is really made."""
    for mark in root.glob(str(state_file(Path(), "*", "*", "*", _STANDS))):
        mark.unlink()


def renew(receipt: Path) -> bool:
    """Writes the receipt of a run that stands. False if the run has to be made."""
    mark = receipt.with_name(_STANDS)
    if mark.exists():
        atomic.write_bytes(receipt, mark.read_bytes())
    return mark.exists()


def _standing(project: Project, jobs: JobList, machine: str, toolkit: str) -> Run | None:
    try:
        run = Run.read(run_path(project.results, machine, toolkit, jobs.case))
    except (FileNotFoundError, DamagedRun):
        return None
    whole = is_current(run, jobs) and has_its_outputs(run, store_of(project.results, None))
    if whole and machine != MODELLED:
        return run if has_the_same_code(project.results, run, jobs) and _same_software(project, jobs, run) else None
    return run if whole else None


def _same_software(project: Project, jobs: JobList, run: Run) -> bool:
    header, today = run.header, software(project, jobs, run)
    if header.software:
        return header.software == today
    # A run of the first release does not say what it loaded. It is held to what was here when it was first seen.
    seen = state_file(project.results, header.machine["name"], header.toolkit, header.case, "software")
    if not seen.exists():
        atomic.write_if_changed(seen, today)
    return seen.read_bytes() == today.encode()
