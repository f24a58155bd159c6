"""The reproducer's text. Users' words reach it only as one-line comments, and their code only as it is."""

import math
import re
import shlex
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jinja2

from gemmrepro.analysis.case_results import CaseResults
from gemmrepro.analysis.environments import NOT_PACKAGES
from gemmrepro.backends import Backend
from gemmrepro.cases.case import Case
from gemmrepro.evidence.reproducer import cuda, python
from gemmrepro.evidence.reproducer.operands import operands, placed
from gemmrepro.evidence.reproducer.trial import CannotReproduce, Trial, trials
from gemmrepro.operation.problem import Problem
from gemmrepro.results.schema import Row

_CHECKED_TERMS = 1 << 31  # of the exact product, which one CPU core adds in a few seconds
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__ or ""),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


@dataclass(frozen=True)
class Reproducer:
    name: str
    text: str
    commands: list[str]  # to build and run it, in the bundle's folder
    trial: Trial


def reproducer(data: CaseResults, withheld: Iterable[str] = ()) -> Reproducer:
    """Of the best trial that one file can hold. Raises CannotReproduce, with the first one's obstacle."""
    obstacles = []
    for trial in trials(data):
        try:
            if {recipe.file for recipe in trial.series.recipes.values()} & set(withheld):
                raise CannotReproduce("the inputs are the reporter's own tensors, which are left out")
            return write(data.case, trial)
        except CannotReproduce as obstacle:
            obstacles.append(obstacle)
    raise obstacles[0]


def write(case: Case, trial: Trial) -> Reproducer:
    backends = [case.backends[trial.series.variant][job.base, job.control] for job in trial.jobs]
    language = next((each for each in (cuda, python) if all(b.backend in each.BACKENDS for b in backends)), None)
    if language is None:
        raise CannotReproduce(f"one file cannot run {' beside '.join(f'`{b.backend}`' for b in backends)}")
    env = trial.jobs[0].env
    if any(job.env != env for job in trial.jobs) or not all(value.isprintable() for value in env.values()):
        raise CannotReproduce("its implementations need environments that one command cannot set")
    if reason := next((trial.point.unsupported[j.name] for j in trial.jobs if j.name in trial.point.unsupported), ""):
        raise CannotReproduce(reason)
    problem, made = trial.series.problem_at(trial.point), operands(trial.series, trial.point, case.path.parent)
    limit = None if trial.crash or len(trial.jobs) == 2 else trial.limit()
    calls: list[dict[str, Any]] = []
    for number, (job, backend) in enumerate(zip(trial.jobs, backends, strict=True)):
        own, function = trial.series.problem_at(trial.point, job), "run_" + re.sub(r"\W", "_", job.name)
        if number and function == calls[0]["function"]:
            function += "_"
        operands_of_call = {operand.name: placed(operand, own) for operand in made}
        call = {"name": job.name, "function": function, "backend": backend, "options": job.options}
        calls.append(call | {"problem": own, "placed": operands_of_call})
    shared = [min(getattr(call["problem"], size) for call in calls) for size in "mn"]
    context: dict[str, Any] = {
        "problem": problem,
        "operands": made,
        "calls": calls,
        "shared": [min(shared[0], problem.m), min(shared[1], problem.n)] if limit else shared,
        "limit": limit,
        "checked": limit and _checked(problem, calls[0]["problem"], limit.index, limit.only),
        "symptom": case.symptom,
        "repeats": case.document.repeats,
        "number": _number,
    }
    name, commands, more = language.prepare(backends, problem)
    commands[-1] = " ".join([*(f"{key}={shlex.quote(value)}" for key, value in env.items()), commands[-1]])
    context |= more | {"header": _header(case, trial, backends), "commands": commands}
    return Reproducer(name, _TEMPLATES.get_template(f"{name}.j2").render(context), commands, trial)


def _checked(problem: Problem, resized: Problem, index: list[int], only: bool) -> list[range]:
    """The batches, rows and columns to compare with the exact product: all, or as many round `index` as is quick."""
    sizes = [(1, *problem.out_shape)[-3], min(problem.m, resized.m), min(problem.n, resized.n)]
    if any(place >= size for place, size in zip(index, sizes, strict=True)):
        raise CannotReproduce("the wrong element lies in the padding")
    room, ranges = 1 if only else max(_CHECKED_TERMS // max(problem.k, 1), 1), list[range]()
    for place, size in zip(index[::-1], sizes[::-1], strict=True):
        count = min(size, room)
        first, room = min(place, size - count), room // count
        ranges.insert(0, range(first, first + count))
    return ranges


def _header(case: Case, trial: Trial, backends: list[Backend]) -> list[str]:
    names = " and ".join(job.name for job in trial.jobs)
    fault = "differ as in the ticket" if len(trial.jobs) == 2 else "crashes" if trial.crash else "is wrong"
    lines = [case.document.title, case.document.ticket.url]
    lines += [f"It fails while {names} {fault} at {trial.point.name}."]
    lines += [f"{job.name}: {backend.note()}" for job, backend in zip(trial.jobs, backends, strict=True) if job.note]
    failing = _places(trial.failing)
    lines += [f"That was measured on {'; '.join(failing)}." if failing else "That was not seen in this bundle's runs."]
    if passing := [place for place in _places(trial.passing) if place not in failing]:
        lines += [f"It did not happen on {'; '.join(passing)}."]
    if packages := _packages(trial):
        place = "Where it failed" if trial.failing else "Where it ran"
        lines += [f"{place}, the packages were: {' '.join(packages)}"]
    # A backslash would join the next line to a C++ comment.
    plain = ("".join(c if c.isprintable() and c != "\\" else " " for c in line).replace("??", "?") for line in lines)
    return [part for line in plain for part in textwrap.wrap(line, 112, break_long_words=False, break_on_hyphens=False)]


def _packages(trial: Trial) -> list[str]:
    """As pip takes them. PyPI's releases have no suffix such as +cu126."""
    loaded = [library for row in trial.one_run for library in row["libraries"] or []]
    packages = [each for each in loaded if each["name"] not in NOT_PACKAGES]
    return sorted({f"{each['name']}=={each['version'].partition('+')[0]}" for each in packages})


def _places(rows: list[Row]) -> list[str]:
    found: dict[str, dict[str, None]] = {}
    for row in rows:
        versions = {library["name"]: library["version"] for library in row["libraries"] or []}
        name = next((name for name in ("torch", "cublasLt", "cublas", "cusparse", "nvcc") if name in versions), "")
        software = f"{name} {versions[name]}" if name else f"the toolkit {row['toolkit']}"
        if name and "+" in row["toolkit"]:  # it differs from another in one release, which may be another library's
            software += f" (toolkit {row['toolkit']})"
        found.setdefault(row["gpu"] or "a CPU", {})[software] = None
    return [f"{gpu} with {', '.join(software)}" for gpu, software in found.items()]


def _number(value: float) -> str:
    """A literal in both languages, which define the names."""
    return repr(float(value)) if math.isfinite(value) else str(value).upper().replace("INF", "INFINITY")
