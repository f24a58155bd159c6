"""What a pack does beside the GPU. Like the runner, it needs only NumPy and ml_dtypes."""

import json
import os
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gemmrepro.errors import InputError
from gemmrepro.evidence import archive
from gemmrepro.judge.judgement import Judgement
from gemmrepro.pipeline.results.runs import CPU, MESSAGES, StoredRun, find_runs, private_path, run_path, write_run
from gemmrepro.pipeline.runner import host
from gemmrepro.pipeline.runner.execute import execute
from gemmrepro.pipeline.runner.jobs import JobList
from gemmrepro.pipeline.runner.judging import Key
from gemmrepro.pipeline.runner.launch import NO_GPU, Launch, Unavailable, driver_folders, launch_all
from gemmrepro.pipeline.runner.machine import Machine, examine
from gemmrepro.pipeline.runner.program import Program
from gemmrepro.pipeline.runner.records import Run
from gemmrepro.pipeline.runner.store import Store
from gemmrepro.progress import progress
from gemmrepro.report.analysis.compact import copy_outputs
from gemmrepro.report.analysis.verdicts import Kept, judge_kept, kept_outputs

_MEMBER_BYTES = 1000  # a member's two headers and its checksum, with room for a plan or a small output


def run(home: Path) -> None:
    """Every case under every toolkit, but for the runs that have finished."""
    pack, found, results = json.loads((home / "pack.json").read_bytes()), examine(), home / "results"
    machine = found if isinstance(found, Machine) else None
    described = {"name": machine.name} | asdict(machine) if machine else {"name": CPU}
    cases = [jobs for jobs in _cases(home) if machine or _needs_no_gpu(jobs)]
    toolkits = [name for name, locked in pack["toolkits"].items() if not locked or _suits(name, locked, machine)]
    if not cases or not toolkits:
        raise InputError(f"nothing in this pack can run here: {machine.gpu if machine else found}")
    if (home / "cutlass").exists():
        os.environ["CUTLASS_PATH"] = str(home / "cutlass")
    for toolkit in toolkits:
        paths = {jobs.case: run_path(results, described["name"], toolkit, jobs.case) for jobs in cases}
        left = [jobs for jobs in cases if not paths[jobs.case].exists()]
        programs = {key: each for jobs in left for key, each in jobs.programs.items() if each.kind != "builtin"}
        launches = _launches(home, pack["toolkits"][toolkit], machine, programs)
        for jobs in left:
            earlier, store = map(Run.read, find_runs(results, jobs.case)), Store(results / "outputs")
            with progress(f"Running {jobs.case} under {toolkit}", len(list(jobs.points()))) as advance:
                options = {"timeout": pack["timeout"], "earlier": earlier, "progress": advance}
                done = execute(jobs, launches, described, toolkit, store, **options)
            write_run(results, done)
            print(f"{jobs.case} under {toolkit}: {len(done.points):,} points in {done.header.seconds} s", flush=True)
            for reason in sorted({r.reason for p in done.points for r in p.results if r.status == "not-run"}):
                print(f"  some of it did not run: {reason}", flush=True)
            if done.messages:
                print(f"  what its jobs said stays here, in {private_path(results, done.header, MESSAGES)}", flush=True)


def collect(home: Path, output: Path, limit: int | None) -> None:
    """Where the outputs are past `limit`, plans stand for them, and those with neither plan nor room stay behind."""
    results = home / "results"
    store, paths, cases = Store(results / "outputs"), find_runs(results), _cases(home)
    if not paths:
        raise InputError("no run has finished yet, so there is nothing to collect")
    kept = [kept_outputs(j, [StoredRun(Run.read(p)) for p in find_runs(results, j.case)], store) for j in cases]
    every = {key: each for part in kept for key, each in part.items()}
    files = {path for each in every.values() if (path := store.find(each.output.sha256, "bin"))}
    room = limit and limit - sum(path.stat().st_size for path in paths) - _MEMBER_BYTES * (len(paths) + len(files) + 1)
    left_out: list[Kept] = []
    with TemporaryDirectory(dir=home) as scratch:
        fits = room is None or sum(path.stat().st_size for path in files) <= room
        for path in [*paths, *files] if fits else paths:
            (copy := Path(scratch, path.relative_to(results))).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        if not fits:
            judgements: dict[Key, Judgement] = {}
            with progress("Seeking plans", len(every)) as advance:
                for jobs, part in zip(cases, kept, strict=True):
                    judgements |= judge_kept(jobs, part, store, results / "verdicts", advance)
            left_out = copy_outputs(every, judgements, store, Store(Path(scratch, "outputs")), max(room or 0, 0))
        archive.seal(Path(scratch), archive.RUNS, {}, output)
    size = output.stat().st_size
    if left_out:
        print(f"{len(left_out)} outputs had no plan and no room. Their rows keep the verdict of the screen.")
    print(f"Wrote {output} ({size / 2**20:.2f} MiB). Back in the project: gemmrepro import {output.name}")
    if limit and size > limit:
        raise InputError(f"{output}: the runs and plans alone are past --max-mib; pack fewer cases or toolkits")


def _cases(home: Path) -> list[JobList]:
    return [replace(JobList.read(path), folder=str(home / "files")) for path in sorted(home.glob("jobs/*.json"))]


def _needs_no_gpu(jobs: JobList) -> bool:
    return any(not program.needs_gpu and program.name != "model" for program in jobs.programs.values())


def _suits(name: str, locked: dict[str, Any], machine: Machine | None) -> bool:
    if machine and machine.capability not in locked["workers"]:
        print(f"{name} is passed over: it was not compiled for this GPU; pack with --capability {machine.capability}")
    return bool(machine and machine.capability in locked["workers"])


def _obstacle(home: Path, locked: dict[str, Any], machine: Machine) -> str | None:
    if reason := host.obstacle(machine, locked["cuda"], locked["driver"]):
        return reason
    return host.driver_refusal(locked["driver"], home / locked["libraries"]) if locked["driver"] else None


def _launches(
    home: Path, locked: dict[str, Any] | None, machine: Machine | None, programs: dict[str, Program]
) -> dict[str, Launch | Unavailable]:
    obstacle = _obstacle(home, locked, machine) if locked and machine else None

    def launch(program: Program) -> Launch | Unavailable:
        if program.needs_gpu and not machine:
            return NO_GPU
        if not (locked and machine):
            return host.launch(program, machine)
        if obstacle:
            return Unavailable("not-run", obstacle)
        if isinstance(worker := locked["workers"][machine.capability][program.key], dict):
            return Unavailable(**worker)
        folders = [str(home / locked["libraries"]), *driver_folders()]
        return Launch([str(home / worker)], env={"LD_LIBRARY_PATH": ":".join(folders)})

    return launch_all(launch, programs)
