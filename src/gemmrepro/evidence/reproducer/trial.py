"""What a reproducer tries: which implementations, at which point, and what counts as failing."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import pandas as pd

from gemmrepro.analysis.case_results import CaseResults, subjects_of
from gemmrepro.analysis.checks import Subjects
from gemmrepro.analysis.result import Result
from gemmrepro.results.schema import Row
from gemmrepro.runner.jobs import Implementation, Point, Series

_MOST_TRIED = 200

Candidate = tuple[str, Subjects]  # the name of a point, and the implementations to try there


class CannotReproduce(Exception):
    """The message completes "There is no stand-alone reproducer:"."""


@dataclass(frozen=True)
class Limit:
    """An element is wrong past `atol + rtol * |exact|`. With `only`, no other element is looked at."""

    atol: float
    rtol: float
    index: list[int]  # batch, row and column of the element that shows the fault best
    only: bool = False

    def allowance(self, magnitude: str) -> str:
        """As an expression in either language."""
        if not self.rtol:
            return repr(float(self.atol))
        return f"{float(self.atol)!r} + {float(self.rtol)!r} * {magnitude}"

    def catches(self, row: Row) -> bool:
        """Whether the row's worst element, which is all that it has of its output, would fail a reproducer."""
        if not row["element"]:
            return False
        element = json.loads(row["element"])
        is_looked_at = not self.only or [0, *element["index"]][-3:] == self.index
        is_right = abs(element["got"] - element["exact"]) <= self.atol + self.rtol * abs(element["exact"])
        return is_looked_at and not is_right


@dataclass(frozen=True)
class Trial:
    """Two jobs are compared with each other, and one with the exact product unless the symptom is a crash."""

    series: Series
    point: Point
    jobs: list[Implementation]
    crash: bool = False
    failing: list[Row] = field(default_factory=list)  # the first job's rows, where the trial failed ...
    passing: list[Row] = field(default_factory=list)  # ... and where it passed
    one_run: list[Row] = field(default_factory=list)  # every job's rows in one environment, where it failed if it did

    def limit(self) -> Limit:
        """The judge's tolerance, if that catches the fault; else one element, as when a small term is lost."""
        rows = [*self.one_run[:1], *(self.failing or self.passing)]
        row = next((row for row in rows if row["tolerance"] and row["element"]), None)
        if row is None:
            return self._limit_of_one_element()
        element, tolerance = json.loads(row["element"]), json.loads(row["tolerance"])
        index, atol, rtol = [0, *element["index"]][-3:], tolerance["atol"], tolerance["rtol"]
        error = abs(element["got"] - element["exact"])
        # What is allowed for a wild value includes that value's own rounding, which a right one would not have.
        element["allowed"] = min(element["allowed"], atol + rtol * abs(element["exact"]))
        if row["guard_bytes"] and error <= element["allowed"]:
            raise CannotReproduce("the values are right, and the fault is a stray write; use compute-sanitizer")
        if self.jobs[0].permitted != [] and row["permitted"] is not False:
            # A corrected call may take narrow steps, for which the tolerance has no room.
            room = _room(element) if self.failing else 0
            atol = max(atol, float(f"{1.05 * max(element['allowed'], room):.2g}"))
        if not math.isfinite(atol + rtol):
            raise CannotReproduce("the exact product overflows, so there is no limit to hold an output to")
        if self.failing and error <= atol + rtol * abs(element["exact"]):
            return Limit(element["allowed"] if element["allowed"] < error else error / 2, 0, index, only=True)
        return Limit(atol, rtol, index)

    def _limit_of_one_element(self) -> Limit:
        """The judge gives no tolerance for a complex output, or for a grouped one that has a defect."""
        rows = [*self.one_run[:1], *self.failing] if self.failing else []
        row = next((row for row in rows if row["judged"] == "full" and row["element"]), None)
        if row is None:
            raise CannotReproduce("no output was judged in full there, so there is no limit to hold one to")
        element = json.loads(row["element"])
        error, index = abs(element["got"] - element["exact"]), [0, *element["index"]][-3:]
        if error <= element["allowed"]:
            raise CannotReproduce("no single element is far enough from the exact product to show the fault")
        # `allowed` is for one part of a complex number, and for full precision, so a corrected call needs more room.
        room = max(2 * element["allowed"], _room(element))
        return Limit(error / 2 if error / 2 < room else room, 0, index, only=True)


def _room(element: dict[str, float]) -> float:
    """What a corrected call may err by: an eighth of the error that was seen.

    A value read from stray memory can be of any size, and an eighth of that would let most wrong outputs pass. So the
    error counts for no more than a right value's size. The second measure of that serves where this one is near zero.
    """
    error, size = abs(element["got"] - element["exact"]), max(abs(element["exact"]), 2**4 * element["allowed"])
    counted = error if error < size else size  # which is the size, too, if the error is NaN
    return counted / 8 if math.isfinite(counted) else 0


def trials(data: CaseResults, lead: tuple[Result, ...]) -> Iterator[Trial]:
    """First the example that the card opens with, and then the nearest to it, in case one file cannot hold that."""
    case = data.case
    places = {point.name: (series, point) for series, point in case.jobs.points()}
    if lead:
        yield _trial(data, *places[lead[0].point], tuple(side.implementation for side in lead), lead)
    subjects = list(dict.fromkeys(name for seen in case.symptom.observations for name in seen.subjects))

    def rank(candidate: Candidate) -> tuple[object, ...]:
        point_name, names = candidate
        series, point = places[point_name]
        is_tickets_own = any(
            set(names) <= set(seen.subjects) and seen.at.matches(series.variant, point.axes)
            for seen in case.symptom.observations
        )
        is_at_lead = any(side.point == point_name for side in lead)
        order = [subjects.index(each) if each in subjects else len(subjects) for each in names]
        problem = series.problem_at(point)
        terms = problem.m * problem.n * problem.k
        return not is_at_lead, not is_tickets_own, not point.keep, bool(series.variant), order, terms, candidate

    for tier in _tiers(data, subjects):
        for point_name, names in sorted(tier, key=rank)[:_MOST_TRIED]:
            yield _trial(data, *places[point_name], names, lead)


def _tiers(data: CaseResults, subjects: list[str]) -> list[set[Candidate]]:
    """Where a case has a bug, a pair that only differs would fail where there is none, and so is no candidate."""
    results, showing = data.results, data.checks[data.checks["shows"]]
    wrong = results[(results["origin"] == "measured") & results["wrong"] & results["element"].notna()]
    if data.symptom.crash:
        wrong = wrong.head(0)
    if len(wrong):
        showing = showing[showing["at_fault"]]

    def alone(rows: pd.DataFrame) -> set[Candidate]:
        return {(point, (name,)) for point, name in zip(rows["point"], rows["implementation"], strict=True)}

    def as_checked(checks: pd.DataFrame) -> set[Candidate]:
        return set(zip(checks["point"], map(subjects_of, checks["left"], checks["right"]), strict=True))

    tiers = [
        alone(wrong[wrong["implementation"].isin(subjects)]),
        alone(wrong),
        as_checked(showing[~showing["forced"]]),
        as_checked(showing[showing["forced"]]),
    ]
    if any(tiers):
        return tiers
    return [{(data.points_seen(seen)[0], seen.subjects) for seen in data.symptom.observations}]


def _trial(data: CaseResults, series: Series, point: Point, names: Subjects, lead: tuple[Result, ...]) -> Trial:
    jobs = [job for wanted in names for job in series.implementations if job.name == wanted]
    checks = data.checks_of(names)
    checks = checks[(checks["point"] == point.name) & ~checks["unclear"]].sort_values("environment")
    failing, passing = checks[checks["shows"]], checks[~checks["shows"]]
    telling = failing if len(failing) else passing
    beside_lead = telling["environment"].isin([data.results["environment"].iloc[side.position] for side in lead])
    one_run = pd.concat([telling[beside_lead], telling]).head(1)
    return Trial(
        series,
        point,
        jobs,
        crash=data.symptom.crash and len(names) == 1,
        failing=[data.row(position) for position in failing["left_row"]],
        passing=[data.row(position) for position in passing["left_row"]],
        one_run=[data.row(position) for side in ("left_row", "right_row")[: len(names)] for position in one_run[side]],
    )
