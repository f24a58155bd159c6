"""The workflow's stages from locks and a case to its runs."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gemmrepro import atomic
from gemmrepro.errors import InputError
from gemmrepro.pipeline.cases.case import load_case
from gemmrepro.pipeline.results import produce
from gemmrepro.pipeline.results.requests import renew
from gemmrepro.pipeline.results.runs import CPU, MESSAGES, find_runs, private_path, store_of
from gemmrepro.pipeline.runner.jobs import JobList
from gemmrepro.pipeline.runner.launch import Unavailable
from gemmrepro.pipeline.runner.records import DamagedRun, Run
from gemmrepro.pipeline.toolkits.launcher import fetch, image_of, prepare
from gemmrepro.pipeline.toolkits.project import Project

ANY_MACHINE = "any"


def toolkit_folder(toolkit: str, output: Path) -> None:
    """Install a toolkit's locked packages."""
    atomic.write_bytes(output, f"{fetch(Project.load(), toolkit)}\n".encode())


def toolkit_image(toolkit: str, output: Path) -> None:
    """Build a toolkit's image."""
    if image := image_of(Project.load(), toolkit):
        image.build()
    atomic.write_bytes(output, f"{image.reference if image else ''}\n".encode())


def make_jobs(case: Path, output: Path) -> None:
    load_case(case).jobs.write(output)


def compile_jobs(jobs: Path, machine: str, toolkit: str, output: Path) -> None:
    """On the way to a run, a compile error becomes `failed` rows. For `images` there are no rows, so it is an error."""
    project, programs = Project.load(), list(JobList.read(jobs).programs.values())
    target = None if machine in (CPU, ANY_MACHINE) else project.machine(machine)
    launches = prepare(project, toolkit, target, [program for program in programs if program.kind == "cuda"])
    failed = {key: each for key, each in launches.items() if isinstance(each, Unavailable) and each.status == "failed"}
    for key, failure in failed.items():
        print(f"{key} does not compile under {toolkit}: {failure.reason}\n{failure.log}")
    if failed and machine == ANY_MACHINE:
        raise InputError(f"{len(failed)} of {len(launches)} programs do not compile under {toolkit}")
    lines = [f"{key} failed\n" if key in failed else f"{key}\n" for key in launches]
    atomic.write_bytes(output, "".join(lines).encode())


def run_jobs(jobs: Path, machine: str, toolkit: str, receipt: Path) -> None:
    if renew(receipt):
        return
    project, job_list = Project.load(), JobList.read(jobs)
    target = None if machine == CPU else project.machine(machine)
    earlier = _readable(find_runs(project.results, job_list.case, machine))
    run = produce.run_jobs(project, job_list, toolkit, target, store_of(project.results, None), earlier)
    _deliver(project, run, receipt)
    print(f"{job_list.case} under {toolkit}: {len(run.points):,} points in {run.header.seconds} s")
    if run.messages:
        print(f"What the jobs that gave no output said is in {private_path(project.results, run.header, MESSAGES)}")


def run_models(case: Path, receipt: Path) -> None:
    if renew(receipt):
        return
    project = Project.load()
    _deliver(project, produce.run_models(load_case(case).model_jobs, store_of(project.results, None)), receipt)


def _deliver(project: Project, run: Run, receipt: Path) -> None:
    produce.keep(project, project.results, run)
    atomic.write_if_changed(receipt, run.header.run_id)


def _readable(paths: list[Path]) -> Iterator[Run]:
    for path in paths:
        with suppress(DamagedRun):  # it may be the very run that is being made again
            yield Run.read(path)
