"""Make a run on this machine."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from gemmrepro.machine import cores
from gemmrepro.pipeline.results.loaded import Loaded
from gemmrepro.pipeline.results.runs import CPU, LOADED, MODELLED, NO_TOOLKIT, private_path, write_run
from gemmrepro.pipeline.results.validity import software
from gemmrepro.pipeline.runner.execute import execute
from gemmrepro.pipeline.runner.jobs import JobList
from gemmrepro.pipeline.runner.machine import Machine
from gemmrepro.pipeline.runner.records import Run
from gemmrepro.pipeline.runner.store import Store
from gemmrepro.pipeline.toolkits.config import HOST
from gemmrepro.pipeline.toolkits.launcher import prepare
from gemmrepro.pipeline.toolkits.project import Project
from gemmrepro.progress import progress


def run_jobs(
    project: Project, jobs: JobList, toolkit: str, machine: Machine | None, store: Store, earlier: Iterable[Run] = ()
) -> Run:
    """Compiles what is missing. With no machine, the jobs that need a GPU are `not-run`."""
    if machine:
        project.confirm(machine)
    launches = prepare(project, toolkit, machine, jobs.programs.values())
    described = {"name": machine.name} | asdict(machine) if machine else {"name": CPU}
    timeout, points = project.config.timeout, len(list(jobs.points()))
    # Points are screened side by side. If each also took every core for its BLAS, a sweep would take twice as long.
    threads = max(1, cores() // points)
    with threadpool_limits(threads, "blas"), progress(f"Running {jobs.case} under {toolkit}", points) as advance:
        run = execute(jobs, launches, described, toolkit, store, timeout=timeout, earlier=earlier, progress=advance)
    return replace(run, header=replace(run.header, software=software(project, jobs, run)))


def keep(project: Project, root: Path, run: Run) -> None:
    """Stores a run that was just made, and what is needed to tell later whether it still stands."""
    header = run.header
    if run.loads.files:
        elsewhere = bool(project.config.machines) or any(worker["container"] for worker in header.workers.values())
        loaded = Loaded.of(header.run_id, run.loads, inherits=header.toolkit == HOST, ran_elsewhere=elsewhere)
        loaded.write(private_path(root, header, LOADED))
    write_run(root, run)


def run_models(jobs: JobList, store: Store) -> Run:
    """Replay a case's `model_jobs`."""
    return execute(jobs, {}, {"name": MODELLED}, NO_TOOLKIT, store)
