"""`gemmrepro evidence`, and the workflow's stage of that name."""

import math
from pathlib import Path
from typing import Annotated

import typer

from gemmrepro.evidence.bundle.contents import jobs_of
from gemmrepro.evidence.bundle.making import make_bundle
from gemmrepro.pipeline.cases.case import Case, load_case
from gemmrepro.pipeline.results.runs import CPU, MODELLED, StoredRun, find_runs, load_runs, ran_edited_code, store_of
from gemmrepro.pipeline.results.validity import has_its_outputs, has_the_same_code, is_current, software
from gemmrepro.pipeline.runner.machine import probe
from gemmrepro.pipeline.runner.records import DamagedRun, Run
from gemmrepro.pipeline.toolkits.project import Project
from gemmrepro.report.analysis.single import run_case


def evidence(
    file: Annotated[Path, typer.Argument(metavar="CASE.yaml", show_default=False)],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The folder for both.", show_default="results/single/CASE")
    ] = None,
    with_tensors: Annotated[
        bool, typer.Option("--with-tensors", help="Also publish the case's tensor files, and the outputs made of them.")
    ] = False,
) -> None:
    """Write one case's zip and reply. It is run first, unless `gemmrepro run` has run it as it is now."""
    project = Project.load()
    case = load_case(project.case_file(file))
    results = Path("results/single", case.name)
    runs = _standing(project, case, results)
    modelled = {stored.machine == MODELLED for stored in runs if _ran(stored)}
    if modelled != {False, bool(case.model_jobs.series)}:
        run_case(project, case, results)
        runs = _standing(project, case, results)
    target = (output or results) / f"{case.name}.zip"
    notes = make_bundle(project, case, runs, store_of(results, None), results / "verdicts", target, with_tensors)
    _announce(target, notes)


def make_evidence(case: Path, output: Path, with_tensors: bool = False) -> None:
    project, loaded = Project.load(), load_case(case)
    runs, store = load_runs(project.results, project.recorded, loaded.name), store_of(project.results, project.recorded)
    _announce(output, make_bundle(project, loaded, runs, store, project.results / "verdicts", output, with_tensors))


def _standing(project: Project, case: Case, results: Path) -> list[StoredRun]:
    machine, found = probe(), []
    for path in find_runs(results, case.name):
        try:
            stored = StoredRun(run := Run.read(path))
        except DamagedRun:
            continue
        is_from_here = stored.machine == (machine.name if machine else CPU)
        if is_from_here and run.header.software != software(project, case.jobs, run):
            continue
        if ran_edited_code(results, run.header) or (is_from_here and not has_the_same_code(results, run, case.jobs)):
            continue
        is_whole = has_its_outputs(run, store_of(results, None))
        if is_whole and is_current(run, jobs_of(case, stored)) and not run.unimportable():
            found.append(stored)
    return found


def _ran(stored: StoredRun) -> bool:
    """A run from before there was a GPU, or a compiler, is worth making again."""
    return any(result.status in ("ok", "failed") for point in stored.run.points for result in point.results)


def _announce(target: Path, notes: list[str]) -> None:
    megabytes = math.ceil(target.stat().st_size / 1e5) / 10  # rounded up, so that none is said to have 0.0
    print(f"Attach {target} ({megabytes} MB), and paste {target.with_suffix('.md')}.", *notes, sep="\n  ")
