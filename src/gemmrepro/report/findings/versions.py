"""Under which toolkits and drivers, and on which machines, does it show? Each two are compared where both ran."""

from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import Literal

import pandas as pd

from gemmrepro.report.analysis.case_results import CaseResults
from gemmrepro.report.analysis.checks import Check, Subjects
from gemmrepro.report.analysis.environments import Environment, grouped, numbers
from gemmrepro.report.analysis.points import Points
from gemmrepro.report.analysis.result import ResultRow
from gemmrepro.report.findings.circumstances import Circumstance, differences
from gemmrepro.report.findings.releases import Release, age, release_of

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


@dataclass(frozen=True)
class Boundary:
    """Neighbours among one machine's toolkits, or among its drivers, of which only one shows the symptom."""

    good: Release
    bad: Release
    check: Check  # under the bad one
    ends: bool  # the good one is the newer
    switches: list[Switch]  # from the older to the newer, at that check's point
    points: Points  # at which the two were compared
    also_differs: list[Circumstance]  # beside the driver, if they are two drivers

    @property
    def is_of_drivers(self) -> bool:
        return self.good.environment.software == self.bad.environment.software


@dataclass(frozen=True)
class MachineContrast:
    """One machine shows the symptom, and the other does not."""

    good: Check
    bad: Check  # at the same point
    differences: list[Circumstance]
    switches: list[Switch]

    @property
    def cause(self) -> Circumstance | None:
        knows_libraries = any(side.libraries for side in self.bad.sides)
        if self.differences in (["GPU"], ["driver"]) and knows_libraries and not self.bad.is_intermittent:
            return self.differences[0]
        return None


@dataclass(frozen=True)
class History:
    subjects: Subjects
    tried: list[Environment]
    showing: list[Environment]
    chains: list[list[Boundary]]  # each along one machine's toolkits or drivers, the oldest first
    steady: list[str]  # the measured subjects that have the same bits everywhere
    machine_contrast: MachineContrast | None

    @property
    def boundaries(self) -> list[Boundary]:
        return [boundary for chain in self.chains for boundary in chain]

    @property
    def turning_points(self) -> list[Environment]:
        """Where the symptom begins or ends."""
        found = [release.environment for each in self.boundaries for release in (each.good, each.bad)]
        if self.machine_contrast:
            found += [self.machine_contrast.good.environment, self.machine_contrast.bad.environment]
        return found


def histories(data: CaseResults, examples: list[Check]) -> list[History]:
    """The first is of the subjects that ran most widely, of those that show the symptom if any do.

    Other subjects follow only if their symptom begins or ends somewhere else.
    """
    if not examples:
        return []
    lead, checks = examples[0], data.checks
    decided = checks[(checks["variant"] == lead.variant) & ~checks["forced"] & ~checks["unclear"]]
    found = [_history(data, group) for _, group in decided.groupby(["left", "right"], sort=False)]
    found.sort(key=lambda each: (not each.showing, -len(each.tried), each.subjects != lead.subjects))
    chosen = found[:1]
    for history in found[1:]:
        if history.turning_points and all(history.turning_points != each.turning_points for each in chosen):
            chosen.append(history)
    return chosen


def _history(data: CaseResults, checks: pd.DataFrame) -> History:
    everywhere = tracks(data, checks)
    with_one_driver = grouped(everywhere, lambda track: (track.environment.machine, track.environment.swapped_driver))
    with_one_toolkit = grouped(everywhere, lambda track: (track.environment.machine, track.environment.software))
    chains = [_between_toolkits(data, group) for group in with_one_driver.values()]
    chains += [_between_drivers(data, group) for group in with_one_toolkit.values()]
    first = everywhere[0].first
    steady = {side.implementation for side in first.sides if side.origin == "measured"}
    for pair in pairwise(everywhere):
        if steady:
            steady &= set(same_bits(data, *pair))
    return History(
        subjects=first.subjects,
        tried=data.environments_of(checks),
        showing=data.environments_of(checks[checks["shows"]]),
        chains=[chain for chain in chains if chain],
        steady=[name for name in first.subjects if name in steady],
        machine_contrast=_across_machines(data, everywhere),
    )


def _between_toolkits(data: CaseResults, group: list[Track]) -> list[Boundary]:
    """A toolkit of unknown age has no place in the order, and two that loaded the same versions have no boundary."""
    dated = sorted((track for track in group if _age(track)[0]), key=_age)
    return [each for old, new in pairwise(dated) if _age(old) < _age(new) and (each := _boundary(data, old, new))]


def _between_drivers(data: CaseResults, group: list[Track]) -> list[Boundary]:
    """A toolkit may bring the very driver that the machine has, and those two have no boundary."""
    dated = sorted(
        (each for each in group if each.environment.driver), key=lambda each: numbers(each.environment.driver)
    )
    unlike = [(old, new) for old, new in pairwise(dated) if old.environment.driver != new.environment.driver]
    return [each for old, new in unlike if (each := _boundary(data, old, new))]


def _boundary(data: CaseResults, old: Track, new: Track) -> Boundary | None:
    if not (found := contrast(data, old, new)):
        return None
    good, bad, points = found
    ends, side = good.environment == new.environment, bad.sides.index(bad.suspect)
    also_differs: list[Circumstance] = []
    if old.environment.software == new.environment.software:
        releases = [Release(each.environment, [("driver", each.environment.driver)]) for each in (good, bad)]
        different = differences((good.environment, good.sides), (bad.environment, bad.sides))
        also_differs = [each for each in different if each != "driver"]
    else:
        releases = [release_of(each.sides[side], each.environment) for each in (good, bad)]
    changed = switches(bad, good) if ends else switches(good, bad)
    return Boundary(releases[0], releases[1], bad, ends, changed, points, also_differs)


def _age(track: Track) -> list[tuple[int, ...]]:
    return age(track.first.sides, track.environment)


def _across_machines(data: CaseResults, tracks: list[Track]) -> MachineContrast | None:
    """Of two machines under one toolkit, the contrast in which the least else differs."""
    by_toolkit = grouped((track for track in tracks if track.environment.gpu), lambda track: track.environment.toolkit)
    pairs = [pair for group in by_toolkit.values() for pair in combinations(group, 2)]
    contrasts = [_machine_contrast(*found[:2]) for pair in pairs if (found := contrast(data, *pair))]
    return min(contrasts, key=lambda each: len(each.differences), default=None)


def _machine_contrast(good: Check, bad: Check) -> MachineContrast:
    different = differences((good.environment, good.sides), (bad.environment, bad.sides))
    return MachineContrast(good, bad, different, switches(good, bad))
