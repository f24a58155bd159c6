"""The faults that one machine's hunts found, against the toolkits that have them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gemmrepro.pipeline.results.hunts import Hunt, Searched, StoredFault


@dataclass(frozen=True)
class RepeatOutcome:
    """Of a fault's smallest call under one toolkit."""

    status: Literal["fails", "right", "refused", "undecided", "not-run"]
    kind: str = ""  # how it fails
    reason: str = ""  # why it was refused, or did not run


@dataclass(frozen=True)
class Sighting:
    toolkit: str
    fault: StoredFault
    folder: Path  # of its hunt


@dataclass(frozen=True)
class FaultRow:
    """Faults of one search that look alike, and that the same toolkits have. Each toolkit's hunt may have seen one."""

    search: str
    outcomes: dict[str, RepeatOutcome]  # by toolkit
    sightings: list[Sighting]


@dataclass(frozen=True)
class MachineHunts:
    hunts: list[Hunt]  # one for each toolkit
    rows: list[FaultRow]

    @classmethod
    def of(cls, hunts: Sequence[tuple[Hunt, Path]], repeats: Sequence[Hunt]) -> "MachineHunts":
        """Each hunt comes with its folder. `repeats` has the calls of all their faults, under each toolkit."""
        repeated = {(each.toolkit, call.repeats): call for each in repeats for call in each.searches}
        toolkits = [hunt.toolkit for hunt, _ in hunts]
        rows: list[FaultRow] = []
        for hunt, folder in hunts:
            for searched in hunt.searches:
                for fault in searched.faults:
                    name = f"{hunt.toolkit}/{fault.name}"
                    outcomes = {toolkit: _outcome(repeated.get((toolkit, name))) for toolkit in toolkits}
                    _add(rows, FaultRow(searched.name, outcomes, [Sighting(hunt.toolkit, fault, folder)]))
        order = [searched.name for hunt, _ in hunts for searched in hunt.searches]
        return cls([hunt for hunt, _ in hunts], sorted(rows, key=lambda row: order.index(row.search)))

    @property
    def search_names(self) -> list[str]:
        return list(dict.fromkeys(searched.name for hunt in self.hunts for searched in hunt.searches))


def _add(rows: list[FaultRow], new: FaultRow) -> None:
    """Two faults of one hunt stay apart, since its search has told them apart."""
    (sighting,) = new.sightings
    for row in rows:
        if _look(row) == _look(new) and all(each.toolkit != sighting.toolkit for each in row.sightings):
            row.sightings.append(sighting)
            return
    rows.append(new)


def _look(row: FaultRow) -> tuple[object, ...]:
    fault = row.sightings[0].fault
    return row.search, fault.kind, fault.symptom, [outcome.status for outcome in row.outcomes.values()]


def _outcome(call: Searched | None) -> RepeatOutcome:
    if call is None or call.status != "searched":
        return RepeatOutcome("not-run", reason=call.reason if call else "")
    if call.faults:
        return RepeatOutcome("fails", kind=call.faults[0].kind)
    if call.refused:
        return RepeatOutcome("refused", reason=next(iter(call.refusals), ""))
    return RepeatOutcome("undecided" if call.gaps else "right")
