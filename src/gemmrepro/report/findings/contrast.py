"""The same subjects in two environments, compared at the points that both ran."""

from dataclasses import dataclass
from typing import Literal

import pandas as pd

from gemmrepro.report.analysis.case_results import CaseResults
from gemmrepro.report.analysis.checks import Check
from gemmrepro.report.analysis.environments import Environment
from gemmrepro.report.analysis.points import Points
from gemmrepro.report.analysis.result import ResultRow

Fact = Literal["kernel", "split_k", "reduction"]


@dataclass(frozen=True)
class Track:
    """The decided checks of some subjects, in one variant and one environment."""

    first: Check
    checks: pd.DataFrame

    @property
    def environment(self) -> Environment:
        return self.first.environment


@dataclass(frozen=True)
class Switch:
    """Something that the library chose differently for the same call."""

    implementation: str
    fact: Fact
    before: str | int
    after: str | int


def tracks(data: CaseResults, checks: pd.DataFrame) -> list[Track]:
    return [Track(data.check(group.index[0]), group) for _, group in checks.groupby("environment")]


def side_by_side(one: Track, other: Track) -> pd.DataFrame:
    """The columns of `other` end in _other. `label` is a check's label in the case's checks."""
    columns = ["point", "variant", "shows", "observation", "left_row", "right_row"]
    ours, theirs = (track.checks[columns].reset_index(names="label") for track in (one, other))
    return ours.merge(theirs, on="point", suffixes=("", "_other"))


def contrast(data: CaseResults, one: Track, other: Track) -> tuple[Check, Check, Points] | None:
    """If only one of the two shows the symptom: the check without it and the check with it, at the same point.

    The points are all those at which the two were compared.
    """
    if not (one.checks["shows"].any() or other.checks["shows"].any()):
        return None
    both = side_by_side(one, other)
    if both["shows"].any() == both["shows_other"].any():
        return None
    showing = both[both["shows"] | both["shows_other"]]
    row = showing.iloc[int((showing["observation"] >= 0).argmax())]  # at the ticket's own point, if that shows it
    ours, theirs = data.check(row["label"]), data.check(row["label_other"])
    good, bad = (theirs, ours) if ours.shows else (ours, theirs)
    return good, bad, data.points_of(both)


def same_bits(data: CaseResults, one: Track, other: Track) -> list[str]:
    """The subjects whose outputs are equal at every point that both ran."""
    both, hashes = side_by_side(one, other), data.results["output_sha256"]
    same = []
    for name, column in zip(one.first.subjects, ("left_row", "right_row"), strict=False):
        ours, theirs = (
            hashes.iloc[both[each].to_numpy()].reset_index(drop=True) for each in (column, f"{column}_other")
        )
        if len(both) and (ours.notna() & (ours == theirs)).all():
            same.append(name)
    return same


def switches(old: Check, new: Check) -> list[Switch]:
    """Only what both runs recorded can be compared."""
    found = []
    for old_side, new_side in zip(old.sides, new.sides, strict=True):
        before, after = _facts(old_side), _facts(new_side)
        changed = [fact for fact in before if fact in after and before[fact] != after[fact]]
        found += [Switch(old_side.implementation, fact, before[fact], after[fact]) for fact in changed]
    return found


def _facts(result: ResultRow) -> dict[Fact, str | int]:
    facts: dict[Fact, str | int | None] = {
        "kernel": result.main_kernel or None,
        "split_k": result.split_k,
        "reduction": result.reduction,
    }
    return {fact: value for fact, value in facts.items() if value is not None}
