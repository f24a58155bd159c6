"""The first release of a library under which a case's symptom shows, or the first under which it is gone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from gemmrepro import atomic
from gemmrepro.errors import InputError, UnimportableCode
from gemmrepro.pipeline.cases.case import Case
from gemmrepro.pipeline.results.runs import run_path
from gemmrepro.pipeline.results.schema import Row
from gemmrepro.pipeline.results.validity import is_current
from gemmrepro.pipeline.runner.machine import Machine
from gemmrepro.pipeline.runner.records import Run
from gemmrepro.pipeline.toolkits.config import HOST
from gemmrepro.pipeline.toolkits.lock import Unresolvable
from gemmrepro.pipeline.toolkits.project import Project
from gemmrepro.pipeline.toolkits.releases import DRIVER, VariedLibrary, variant
from gemmrepro.report.analysis.environments import numbers
from gemmrepro.report.analysis.single import run_case


@dataclass(frozen=True)
class ReleaseOutcome:
    release: str
    outcome: Literal["good", "bad", "skipped"]
    detail: str = ""


@dataclass(frozen=True)
class Bisection:
    steps: list[ReleaseOutcome]
    last_good: str | None = None
    first_bad: str | None = None
    untested: tuple[str, ...] = ()  # between the two, and unable to run: any of them may be the first bad one


def bisect(releases: Sequence[str], test: Callable[[str], ReleaseOutcome]) -> Bisection:
    """The ends are tested too, moving inward past releases that cannot run. Assumes one change from good to bad.

    To find a fix, give the releases newest first.
    """
    steps: list[ReleaseOutcome] = []
    left = list(releases)

    def outcome(at: int) -> str:
        steps.append(test(left.pop(at)))
        return steps[-1].outcome

    for end, expected in ((-1, "bad"), (0, "good")):
        found = "skipped"
        while left and found == "skipped":
            found = outcome(end)
        if found != expected:
            return Bisection(steps)
    while left:
        middle = len(left) // 2
        if (found := outcome(middle)) != "skipped":
            left = left[middle:] if found == "good" else left[:middle]
    good, bad = ([releases.index(s.release) for s in steps if s.outcome == each] for each in ("good", "bad"))
    return Bisection(steps, releases[max(good)], releases[min(bad)], tuple(releases[max(good) + 1 : min(bad)]))


def base_toolkit(project: Project, library: str, good: str) -> str:
    """The newest locked toolkit; for cuBLAS, no newer than `good`, whose functions the executables may then use."""
    cuda = {name: numbers(project.lock(name).cuda)[:2] for name in project.config.toolkits if name != HOST}
    fitting = [name for name in cuda if library != "cublas" or numbers(good)[:1] <= cuda[name] <= numbers(good)]
    if not fitting:
        raise InputError(f"no locked toolkit in the config suits {library} {good}; name one with --toolkit")
    return max(fitting, key=lambda name: (cuda[name], "+" not in name))


def own_driver(project: Project, machine: Machine, base: str) -> str:
    """The release of libcuda that a toolkit loads there as it is."""
    locked = "" if base == HOST else project.lock(base).driver_release
    return locked or machine.libcuda or machine.driver


def try_release(
    project: Project, case: Case, machine: Machine, base: str, library: str, release: str
) -> ReleaseOutcome:
    """Runs the ticket's own points alone. The results stay in results/bisect/, and the report gets the run."""
    name = VariedLibrary.read(library).name
    try:
        is_base = name == DRIVER and release == own_driver(project, machine, base)
        toolkit = base if is_base else variant(project, base, library, release)
    except Unresolvable as error:
        return ReleaseOutcome(release, "skipped", str(error))
    if reason := project.obstacle(machine, toolkit):
        return ReleaseOutcome(release, "skipped", reason)
    folder = project.results / "bisect" / case.name / toolkit
    try:
        tables = run_case(project, case.as_reported(), folder, toolkit)
    except UnimportableCode as error:
        return ReleaseOutcome(release, "skipped", str(error))
    rows, comparisons = (table.to_pylist() for table in tables)
    outcomes: dict[str, Literal["good", "bad"]] = {"reproduced": "bad", "not-reproduced": "good"}
    if (symptom := comparisons[0]["symptom"]) not in outcomes:
        return ReleaseOutcome(release, "skipped", next(filter(None, (row["reason"] for row in rows)), symptom))
    loaded = _loaded_releases(rows, name)
    if not case.symptom.crash and not any(numbers(each)[:3] == numbers(release)[:3] for each in loaded):
        return ReleaseOutcome(
            release, "skipped", f"the workers loaded {' and '.join(sorted(loaded)) or f'no {library}'}"
        )
    if case.path.resolve() in [path.resolve() for path in project.cases.values()]:
        _add_to_results(project.results, folder, case, machine.name, toolkit)
    defects = (row["cause"] for row in rows if row["verdict"] == "defect")
    return ReleaseOutcome(release, outcomes[symptom], next(defects, ""))


def _loaded_releases(rows: list[Row], library: str) -> set[str]:
    if library == DRIVER:
        return {row["driver"] for row in rows if row["driver"]}
    # cuBLASLt comes in cuBLAS's package, and a worker may load only one of them.
    names = ("cublas", "cublasLt") if library == "cublas" else (library,)
    return {each["version"] for row in rows for each in row["libraries"] if each["name"] in names}


def _add_to_results(results: Path, folder: Path, case: Case, machine: str, toolkit: str) -> None:
    """A run of the whole case under that toolkit says more, and stays."""
    target = run_path(results, machine, toolkit, case.name)
    if target.exists() and is_current(Run.read(target), case.jobs):
        return
    for output in folder.glob("outputs/[!.]*"):
        atomic.write_bytes(results / "outputs" / output.name, output.read_bytes())
    run = Run.read(run_path(folder, machine, toolkit, case.name))
    Run(replace(run.header, ticket_only=True), run.points).write(target)
