"""A case's part of the report, with the reproducer that a reader can save from the page."""

import shlex
from collections.abc import Callable

from gemmrepro.analysis.case_results import CaseResults
from gemmrepro.analysis.error_map import ErrorMap
from gemmrepro.analysis.findings import Findings
from gemmrepro.analysis.result import Result
from gemmrepro.evidence.reproducer.source import reproducer
from gemmrepro.evidence.reproducer.trial import CannotReproduce, Trial
from gemmrepro.report.reproduction import Reproduction, SavedFile, WholeCase
from gemmrepro.report.section import Section, section


def section_of(
    data: CaseResults, findings: Findings, whole_case: WholeCase, map_of: Callable[[Result], ErrorMap | None]
) -> Section:
    try:
        reproduction = Reproduction(whole_case, _saved_file(data))
    except CannotReproduce as obstacle:
        reproduction = Reproduction(whole_case, None, str(obstacle))
    return section(data, findings, reproduction, map_of)


def _saved_file(data: CaseResults) -> SavedFile:
    sweeps = data.case.series
    if any(recipe.file for sweep in sweeps for recipe in sweep.recipes.values()):
        raise CannotReproduce(
            "it needs the case's tensor files. `gemmrepro evidence --with-tensors` puts both in a zip"
        )
    if any(backend.private() for backends in data.case.backends.values() for backend in backends.values()):
        raise CannotReproduce("it would show a value in the case's `env` or `arguments` that `publish` does not list")
    made = reproducer(data)
    commands = made.commands
    if any(data.case.programs[job.program].cutlass for job in made.trial.jobs):
        commands = [*_fetching_cutlass(made.trial), *commands]
    return SavedFile(made.name, made.text, commands, is_of_a_pair=len(made.trial.jobs) == 2)


def _fetching_cutlass(trial: Trial) -> list[str]:
    """Commands that get its headers from NVIDIA's package, in the release that ran if that is known."""
    loaded = [library for row in trial.one_run for library in row["libraries"] or []]
    pins = [f"=={library['version']}.*" for library in loaded if library["name"] == "cutlass"]
    package = shlex.quote("nvidia-cutlass" + next(iter(pins), ""))
    return [
        f"python3 -m pip install --no-deps --target cutlass {package}",
        "CUTLASS_PATH=cutlass/cutlass_library/source",
    ]
