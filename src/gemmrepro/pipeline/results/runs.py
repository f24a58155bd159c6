"""Stored runs, matched to today's jobs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from gemmrepro import atomic
from gemmrepro.pipeline.results.loaded import Loaded
from gemmrepro.pipeline.runner.jobs import Implementation, Point, Series
from gemmrepro.pipeline.runner.records import FILE_NAME, Header, Output, PointRecord, Result, Run
from gemmrepro.pipeline.runner.store import Store

# The machines that are no GPU, and the toolkit of the one that has none.
CPU = "cpu"
MODELLED = "modelled"
NO_MACHINE = "none"
NO_TOOLKIT = "none"

MESSAGES, LOADED = "failures.log", "loaded.json"  # a run's private files


def run_path(root: Path, machine: str, toolkit: str, case: str) -> Path:
    """`root` is a project's `results` or `recorded` folder."""
    return root / "runs" / machine / toolkit / case / FILE_NAME


def private_path(root: Path, header: Header, name: str) -> Path:
    """Of a file that belongs to a run and may hold secrets. No command copies it anywhere."""
    return root / "private" / str(header.machine["name"]) / header.toolkit / header.case / name


def write_run(root: Path, run: Run) -> None:
    """With the programs' own messages apart from it, for whoever ran them."""
    header, log = run.header, private_path(root, run.header, MESSAGES)
    log.unlink(missing_ok=True)
    if run.messages:
        entries = [f"{each.implementation} at {each.point}: {each.reason}\n{each.log}\n" for each in run.messages]
        atomic.write_bytes(log, "".join(entries).encode())
    run.write(run_path(root, header.machine["name"], header.toolkit, header.case))


def find_runs(root: Path, case: str = "*", machine: str = "*") -> list[Path]:
    return sorted(root.glob(str(run_path(Path(), machine, "*", case))))


@dataclass(frozen=True)
class StoredRun:
    run: Run
    recorded: bool = False  # it came with the project, and was not made or imported by this user

    @property
    def machine(self) -> str:
        return str(self.run.header.machine["name"])

    @cached_property
    def _points(self) -> dict[str, PointRecord]:
        return {point.name: point for point in self.run.points}

    def record(self, series: Series, point: Point) -> PointRecord | None:
        """None if the run lacks the point, or made its inputs in another way."""
        return self._points.get(point.name) if self.run.header.inputs.get(series.variant) == series.digest else None

    def results(self, series: Series, point: Point, job: Implementation) -> Iterator[tuple[Result, Output | None]]:
        """One per repeat; none if the job's settings have changed since."""
        record = self.record(series, point)
        if record and self.run.header.settings[series.variant].get(job.name) == job.digest:
            for result in record.results:
                if result.implementation == job.name:
                    yield result, None if result.output is None else record.outputs[result.output]


def runs_to_show(results: Path, recorded: Path | None, case: str, planned: Iterable[Path] = ()) -> list[Path]:
    """The user's own runs, made or `planned`, and then the recorded ones of other machines and toolkits."""
    own = sorted({*find_runs(results, case), *planned})
    shipped = find_runs(recorded, case) if recorded else []
    return own + [path for path in shipped if path.parts[-4:] not in {each.parts[-4:] for each in own}]


def load_runs(results: Path, recorded: Path | None, case: str) -> list[StoredRun]:
    stored = []
    for path in runs_to_show(results, recorded, case):
        run = Run.read(path)
        if ran_edited_code(results, run.header):
            run = _without_python_jobs(run)
        stored.append(StoredRun(run, recorded=not path.is_relative_to(results)))
    return stored


def ran_edited_code(results: Path, header: Header) -> bool:
    """For a run that is not made again, such as an earlier driver's. An edit must not pass for that driver's effect."""
    loaded = Loaded.read(private_path(results, header, LOADED), header.run_id)
    return loaded is not None and loaded.own_code_is_edited()


def _without_python_jobs(run: Run) -> Run:
    """Their rows are then `not-run`, as after a change of the case."""
    edited = {name for name, worker in run.header.workers.items() if worker["program"].startswith("python-")}
    settings = {
        variant: {name: digest for name, digest in jobs.items() if name not in edited}
        for variant, jobs in run.header.settings.items()
    }
    return replace(run, header=replace(run.header, settings=settings))


def store_of(results: Path, recorded: Path | None) -> Store:
    return Store(results / "outputs", *([recorded / "outputs"] if recorded else []))
