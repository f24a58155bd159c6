"""The implementation that has the bug: which terms it loses, where it gives NaN, and where it is right."""

import json
import math
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from gemmrepro.analysis.case_results import CaseResults
from gemmrepro.analysis.environments import Environment, grouped
from gemmrepro.analysis.findings.releases import Release, release_of
from gemmrepro.analysis.points import Points
from gemmrepro.analysis.result import Result

_FEWEST_SIZES = 3  # values of K, below which a formula would fit by chance
_COLUMNS = ["environment", "point", "variant", "k", "split_k", "wrong", "undecided", "crashed", "reasons", "non_finite"]
_TILES = (8, 16, 32, 64, 128, 256, 512, 1024)


@dataclass(frozen=True)
class Loss:
    """Each of these wrong outputs lacks K mod `divisor` terms."""

    divisor: int | Literal["splits"]
    outputs: int  # whose missing terms the judge counted
    wrong_outputs: int
    is_at_the_end: bool  # some outputs show which terms they lack, and in all of those they are the last


@dataclass(frozen=True)
class NotFinite:
    """Wrong outputs that hold NaN or infinity, in one environment."""

    points: Points
    environments: list[Environment]
    most: int  # elements of one output
    elements: int  # the size of that output


@dataclass(frozen=True)
class CleanRun:
    """Environments that have no wrong output, though they ran a point that is wrong elsewhere."""

    points: Points  # all that ran there
    environments: list[Environment]
    releases: list[Release]


@dataclass(frozen=True)
class Bug:
    example: Result
    loss: Loss | None
    not_finite: NotFinite | None
    clean_runs: list[CleanRun]  # those of the most points first


def bug(data: CaseResults, example: Result) -> Bug:
    is_its_own = (data.results["implementation"] == example.implementation) & (data.results["origin"] == "measured")
    rows = data.results.loc[is_its_own, _COLUMNS]
    wrong = rows[rows["wrong"]]
    return Bug(example, _loss(wrong), _not_finite(data, example, wrong), _clean_runs(data, example, rows))


def _loss(wrong: pd.DataFrame) -> Loss | None:
    missing = pd.DataFrame(map(_missing_terms, wrong["reasons"].fillna("[]")), wrong.index, ["count", "last"])
    counted = wrong.join(missing.astype(float)).dropna(subset="count")
    if counted["k"].nunique() < _FEWEST_SIZES:
        return None
    placed = counted.dropna(subset="last")
    is_at_the_end = len(placed) > 0 and bool((placed["last"] == placed["k"] - 1).all())
    # Where the number of parts and a tile both fit, the split is what tells the failing calls from the others.
    if (counted["k"] % counted["split_k"].astype(float) == counted["count"]).all():
        return Loss("splits", len(counted), len(wrong), is_at_the_end)
    tile = next((tile for tile in _TILES if (counted["k"] % tile == counted["count"]).all()), None)
    return Loss(tile, len(counted), len(wrong), is_at_the_end) if tile else None


def _missing_terms(reasons: str) -> tuple[int | None, int | None]:
    """How many the judge found missing, and the last k of them if it could tell that and they are one range."""
    for reason in json.loads(reasons):
        fields = reason["fields"]
        if reason["code"] == "equal-terms" and fields["count"] < 0:
            return -fields["count"], None
        if reason["code"] == "terms" and fields["factor"] == 0 and not fields["period"] and len(fields["ranges"]) == 1:
            ((first, last),) = fields["ranges"]
            return last - first + 1, last
    return None, None


def _not_finite(data: CaseResults, example: Result, wrong: pd.DataFrame) -> NotFinite | None:
    rows = wrong[(wrong["variant"] == example.variant) & (wrong["non_finite"] > 0)]
    if rows.empty:
        return None
    own = data.results["environment"].iloc[example.position]
    rows = rows[rows["environment"] == (own if (rows["environment"] == own).any() else rows["environment"].min())]
    worst = data.result(rows["non_finite"].idxmax())
    elements = math.prod(data.problem_of(worst).out_shape)
    return NotFinite(data.points_of(rows), data.environments_of(rows), worst.non_finite, elements)


def _clean_runs(data: CaseResults, example: Result, rows: pd.DataFrame) -> list[CleanRun]:
    has_doubt = rows["wrong"] | rows["undecided"]  # a job that failed is undecided too
    sweep = rows[rows["variant"] == example.variant]
    failing = sweep["point"][sweep["wrong"] | sweep["crashed"]].unique()
    found = []
    for index, clean in sweep[~sweep["environment"].isin(rows["environment"][has_doubt])].groupby("environment"):
        if clean["point"].isin(failing).any():
            found.append((data.points_of(clean), release_of(data.result(clean.index[0]), data.environment(index))))
    alike = grouped(found, lambda each: (each[0], each[1].environment.bisected))
    runs = [
        CleanRun(points, [release.environment for _, release in group], [release for _, release in group])
        for (points, _), group in alike.items()
    ]
    return sorted(runs, key=lambda run: -len(run.points))
