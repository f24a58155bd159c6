"""The findings that only a matrix product has: how K was split, and which of its terms were lost."""

import json
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from gemmrepro.hunting.product.quantities import splitting
from gemmrepro.pipeline.runner.jobs import Axes
from gemmrepro.products.simulation.plan import parse
from gemmrepro.report.analysis.result import ResultRow

LOSS_COLUMNS = ["k", "split_k", "reasons"]  # of the results, which `loss` reads

_FEWEST_SIZES = 3  # values of K, below which a formula would fit by chance
_TILES = (8, 16, 32, 64, 128, 256, 512, 1024)


@dataclass(frozen=True)
class Loss:
    """Each of these wrong outputs lacks K mod `divisor` terms."""

    divisor: int | Literal["splits"]
    outputs: int  # whose missing terms the judge counted
    wrong_outputs: int
    is_at_the_end: bool  # some outputs show which terms they lack, and in all of those they are the last


def replay_hides_split(result: ResultRow) -> bool:
    """The library split K, but one pass along K gives the same bits, as any plan does on all ones.

    A library's parts may be a plan's slices, which are contiguous, or its lanes, which are interleaved.
    """
    replay = result.judgement.replay if result.judgement else None
    if not replay or not result.split_k or result.split_k <= 1:
        return False
    plan = parse(replay.plan)
    return plan.slices(result.call.sizes["k"]) == 1 and plan.lanes.parts == 1


def names_k(result: ResultRow) -> bool:
    """Whether its judgement says at which k the fault lies."""
    return result.judgement is not None and "k" in result.judgement.where


def split_quantities(axes: Axes, splits: int) -> dict[str, Any]:
    """What a rule may say of how K was split at a point."""
    return splitting(axes["k"], splits)


def loss(wrong: pd.DataFrame) -> Loss | None:
    """Of one implementation's wrong results."""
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
