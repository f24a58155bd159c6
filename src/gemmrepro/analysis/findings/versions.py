"""Under which versions does it show? Toolkits are compared on one machine, at the points that both ran."""

from dataclasses import dataclass
from itertools import pairwise

import pandas as pd

from gemmrepro.analysis.case_results import CaseResults
from gemmrepro.analysis.checks import Check, Subjects
from gemmrepro.analysis.environments import Environment, grouped
from gemmrepro.analysis.findings.contrast import Switch, Track, contrast, same_bits, switches, tracks
from gemmrepro.analysis.findings.machines import MachineContrast, MachinePair, across_machines
from gemmrepro.analysis.findings.releases import Release, age, release_of


@dataclass(frozen=True)
class Boundary:
    """Neighbours among the toolkits that one machine ran, of which only one shows the symptom."""

    good: Release
    bad: Release
    check: Check  # under the bad one
    ends: bool  # the good one is the newer
    switches: list[Switch]  # from the older to the newer, at that check's point


@dataclass(frozen=True)
class History:
    subjects: Subjects
    tried: list[Environment]
    showing: list[Environment]
    boundaries: list[Boundary]  # by machine, the oldest first
    steady: list[str]  # the measured subjects that have the same bits everywhere
    machine_contrast: MachineContrast | None
    machine_pairs: list[MachinePair]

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
    machines = grouped(everywhere, lambda track: track.environment.machine)
    first = everywhere[0].first
    steady = {side.implementation for side in first.sides if side.origin == "measured"}
    for pair in pairwise(everywhere):
        steady &= set(same_bits(data, *pair))
    machine_contrast, machine_pairs = across_machines(data, everywhere)
    return History(
        subjects=first.subjects,
        tried=data.environments_of(checks),
        showing=data.environments_of(checks[checks["shows"]]),
        boundaries=[boundary for group in machines.values() for boundary in _boundaries(data, group)],
        steady=[name for name in first.subjects if name in steady],
        machine_contrast=machine_contrast,
        machine_pairs=machine_pairs,
    )


def _boundaries(data: CaseResults, on_one_machine: list[Track]) -> list[Boundary]:
    """A toolkit of unknown age has no place in the order, and two that loaded the same versions have no boundary."""
    dated = [track for track in on_one_machine if _age(track)[0]]
    found = []
    for old, new in pairwise(sorted(dated, key=_age)):
        if _age(old) < _age(new) and (checks := contrast(data, old, new)):
            good, bad = checks
            ends = good.environment == new.environment
            side = bad.sides.index(bad.suspect)
            good_release, bad_release = (release_of(each.sides[side], each.environment) for each in checks)
            changed = switches(bad, good) if ends else switches(good, bad)
            found.append(Boundary(good_release, bad_release, bad, ends, changed))
    return found


def _age(track: Track) -> list[tuple[int, ...]]:
    return age(track.first.sides, track.environment)
