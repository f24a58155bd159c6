"""What changed between two results: the gate for an upgrade."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from gemmrepro.pipeline.results.schema import Row
from gemmrepro.report.analysis.environments import numbers
from gemmrepro.report.analysis.gate import decision_of

# A time counts as changed past both of these; short kernels vary by a few microseconds from run to run.
TIME_RATIO = 1.25
TIME_MS = 0.005

_RANK = {"rounding": 0, "reduced-precision": 1, "inconclusive": 2, "forbidden-precision": 3, "defect": 4, "failed": 4}

Environment = tuple[str, str]  # machine, toolkit
Job = tuple[str, str]  # point, implementation


@dataclass(frozen=True)
class JobChange:
    case: str
    point: str
    implementation: str
    old: str | None  # machine/toolkit; None for a job that is new
    new: str | None
    changes: dict[str, tuple[Any, Any]]  # of verdict, inputs, bits, kernels and time_ms: (old, new)
    worse: bool = False
    lost: bool = False  # it ran before, and not now
    undecided: bool = False  # it is new, and neither passes nor fails


@dataclass(frozen=True)
class Diff:
    compared: int
    changes: list[JobChange]


def diff(old: list[Row], new: list[Row]) -> Diff:
    """Each new environment is compared with the old one most like it. Models are left out.

    A job that has nothing to be compared with is listed unless it passes, and so is a new case that did not run.
    """
    before, after = _grouped(old), _grouped(new)
    compared, changes = 0, []
    matched: set[tuple[str, Environment | None, Job]] = set()
    for case, earlier in before.items():
        later = after.get(case, {})
        pairs: list[tuple[Environment, Environment | None]] = [(_likest(earlier, later, new), new) for new in later]
        pairs += [(place, None) for place in earlier if place not in {was for was, _ in pairs}]
        for was, now in pairs:
            for job, rows in earlier[was].items():
                others = later[now].get(job) if now else None
                compared += others is not None
                matched.add((case, now, job))
                where = (case, *job, "/".join(was), "/".join(now) if now else None)
                if others is None:
                    changes.append(JobChange(*where, {"verdict": (_outcome(_worst(rows)), "not-run")}, lost=True))
                elif found := _changes(rows, others):
                    worse = "verdict" in found and _RANK[found["verdict"][1]] > _RANK[found["verdict"][0]]
                    changes.append(JobChange(*where, found, worse))
    for case, later in after.items():
        for now, jobs in later.items():
            changes += _of_new_jobs(case, now, jobs, [job for job in jobs if (case, now, job) not in matched])
    known = {row["case"] for row in old} | after.keys()
    for case, row in {row["case"]: row for row in new if row["case"] not in known and not row["origin"]}.items():
        job, place = (row["point"], row["implementation"]), f"{row['machine']}/{row['toolkit']}"
        changes.append(JobChange(case, *job, None, place, {"verdict": ("absent", "not-run")}, undecided=True))
    return Diff(compared, changes)


def _of_new_jobs(case: str, now: Environment, jobs: dict[Job, list[Row]], new: list[Job]) -> Iterator[JobChange]:
    """Beside the user's own kernel, an attached output only records what that once gave."""
    has_a_kernel = any(rows[0].get("backend") in ("python", "cuda") for rows in jobs.values())
    for job in new:
        worst = _worst(jobs[job])
        decision = decision_of(worst)
        if decision != "pass" and not (has_a_kernel and worst.get("backend") == "attached"):
            verdicts = {"verdict": ("absent", _outcome(worst))}
            yield JobChange(case, *job, None, "/".join(now), verdicts, decision == "fail", undecided=decision != "fail")


def _grouped(rows: Iterable[Row]) -> dict[str, dict[Environment, dict[Job, list[Row]]]]:
    grouped: dict[str, dict[Environment, dict[Job, list[Row]]]] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        if row["origin"] == "measured":
            jobs = grouped[row["case"]][row["machine"], row["toolkit"]]
            jobs.setdefault((row["point"], row["implementation"]), []).append(row)
    return grouped


def _likest(
    earlier: dict[Environment, dict[Job, list[Row]]], later: dict[Environment, dict[Job, list[Row]]], new: Environment
) -> Environment:
    """By GPU model, toolkit and machine, in that order; then the highest toolkit and the latest run."""
    ours = next(iter(later[new].values()))[0]

    def likeness(old: Environment) -> tuple[Any, ...]:
        theirs = next(iter(earlier[old].values()))[0]
        shared = (ours[key] == theirs[key] for key in ("gpu", "toolkit", "machine"))
        return (*shared, [*map(numbers, theirs["toolkit"].split("+"))], theirs["date"])

    return new if new in earlier else max(earlier, key=likeness)


def _outcome(row: Row) -> str:
    if row["status"] == "failed":
        return "failed"
    is_forbidden = row["verdict"] != "defect" and decision_of(row) == "fail"
    return "forbidden-precision" if is_forbidden else str(row["verdict"])


def _worst(rows: list[Row]) -> Row:
    return max(rows, key=lambda row: _RANK[_outcome(row)])


def _changes(before: list[Row], after: list[Row]) -> dict[str, tuple[Any, Any]]:
    old, new = _worst(before), _worst(after)
    found = {"verdict": (_outcome(old), _outcome(new))}
    if old["status"] == new["status"] == "ok":
        what, column = ("bits", "output_sha256")
        if old["inputs_sha256"] != new["inputs_sha256"]:
            what, column = ("inputs", "inputs_sha256")
        elif old[column] == new[column] and old["judged"] != new["judged"] and old["guard_bytes"] == new["guard_bytes"]:
            found = {}  # the same bytes, only screened on one side
        found |= {what: (old[column], new[column]), "kernels": (old["kernels"], new["kernels"])}
        times = (before[0]["time_ms"], after[0]["time_ms"])
        if all(times) and max(times) > max(TIME_RATIO * min(times), min(times) + TIME_MS):
            found["time_ms"] = times
    return {name: pair for name, pair in found.items() if pair[0] != pair[1]}
