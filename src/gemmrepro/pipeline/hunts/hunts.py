"""A hunt: searches of several implementations under one toolkit, and a case for each fault."""

import math
import os
import time
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from gemmrepro.errors import InputError
from gemmrepro.hunting.space import SearchPoint
from gemmrepro.pipeline.hunts.side_by_side import Budget, Task, results_so_far
from gemmrepro.pipeline.hunts.target import Target
from gemmrepro.pipeline.results.hunts import Hunt, Searched, StoredFault
from gemmrepro.pipeline.runner.launch import Launch, Unavailable
from gemmrepro.pipeline.runner.machine import Machine
from gemmrepro.pipeline.toolkits.launcher import prepare
from gemmrepro.pipeline.toolkits.project import Project

TIMEOUT = 20.0  # seconds after which a call counts as hung, unless the user says otherwise


@dataclass(frozen=True)
class HuntSite:
    project: Project
    machine: Machine | None
    toolkit: str

    def launches(self, targets: Sequence[Target]) -> dict[str, Launch | Unavailable]:
        """By target. This compiles, and downloads what a locked toolkit lacks."""
        found = prepare(self.project, self.toolkit, self.machine, [target.program for target in targets])
        return {target.name: target.obstacle() or found[target.program.key] for target in targets}


def hunt(targets: Sequence[Target], site: HuntSite, budget: Budget, seed: int, folder: Path) -> Hunt:
    """The cases go into `folder`."""
    *_, found = hunting(targets, site, budget, seed)
    return with_cases(found, targets, folder)


def hunting(targets: Sequence[Target], site: HuntSite, budget: Budget, seed: int) -> Generator[Hunt, None, None]:
    """The hunt as it stands after each change, without cases. Closing this ends it.

    Where there are fewer targets than workers, each is searched with several seeds.
    """
    launches, started = site.launches(targets), time.monotonic()
    ready = {target.name: launch for target in targets if isinstance(launch := launches[target.name], Launch)}
    copies = max(1, budget.workers // max(1, len(ready)))
    seeds = range(seed * copies, (seed + 1) * copies)
    tasks = [Task(target, ready[target.name], each) for target in targets if target.name in ready for each in seeds]
    unready = [_not_run(name, launch) for name, launch in launches.items() if isinstance(launch, Unavailable)]
    with closing(results_so_far(tasks, budget)) as rounds:
        for results in rounds:
            searches = [_merged([each for each in results + unready if each.name == name]) for name in launches]
            yield _record(site, budget, seed, started, searches)


def with_cases(found: Hunt, targets: Sequence[Target], folder: Path) -> Hunt:
    searches = []
    for target, searched in zip(targets, found.searches, strict=True):
        faults = [_with_case(target, fault, folder) for fault in searched.faults]
        searches.append(searched.model_copy(update={"faults": faults}))
    return found.model_copy(update={"searches": searches})


def repeat(targets: Sequence[Target], hunts: Sequence[Hunt], site: HuntSite, workers: int) -> Hunt:
    """Makes the smallest call of every fault in these hunts again, to show whether this toolkit has it.

    A call gets the project's whole `timeout` here, so that one which was only slow does not count as hung.
    """
    by_name = {target.name: target for target in targets}
    wanted = {
        f"{each.toolkit}/{fault.name}": (by_name[searched.name], fault.call)
        for each in hunts
        for searched in each.searches
        for fault in searched.faults
    }
    launches, started = site.launches([target for target, _ in wanted.values()]), time.monotonic()
    tasks, outcomes = {}, {}
    for fault, (target, call) in sorted(wanted.items(), key=lambda item: item[1][0].name):
        if isinstance(launch := launches[target.name], Launch):
            tasks[fault] = Task(target, launch, seed=0, only=target.hunted.space.smallest_point.having(**call))
        else:
            outcomes[fault] = _not_run(target.name, launch)
    budget = Budget(math.inf, workers, site.project.config.timeout)
    *_, results = results_so_far(list(tasks.values()), budget)
    outcomes |= dict(zip(tasks, results, strict=True))
    repeats = [outcomes[fault].model_copy(update={"repeats": fault}) for fault in wanted]
    return _record(site, budget, 0, started, repeats)


def _not_run(name: str, launch: Unavailable) -> Searched:
    return Searched(name=name, status="not-run", reason=launch.reason)


def _merged(copies: list[Searched]) -> Searched:
    """Searches of one target with different seeds. Of each symptom, the faults are those of the one that found most."""
    broken = [each for each in copies if each.status == "broken"]
    searched = [each for each in copies if each.largest]  # one that broke may have got some way
    if not searched:
        return (broken or copies)[0]
    by_symptom: dict[tuple[str, str], list[StoredFault]] = {}
    for copy in searched:
        for key in dict.fromkeys((fault.kind, fault.symptom) for fault in copy.faults):
            alike = [fault for fault in copy.faults if (fault.kind, fault.symptom) == key]
            by_symptom[key] = max(by_symptom.get(key, []), alike, key=len)
    faults = enumerate((fault for alike in by_symptom.values() for fault in alike), 1)
    merged: dict[str, Any] = {"faults": [each.model_copy(update={"name": f"{each.name}-{n}"}) for n, each in faults]}
    merged |= {name: sum(getattr(each, name) for each in copies) for name in ("calls", "refused", "undecided")}
    merged["refusals"] = dict(sum((Counter(each.refusals) for each in copies), Counter[str]()).most_common())
    merged["gaps"] = max((each.gaps for each in copies), key=len)
    merged["left_out"] = min((each.left_out for each in searched), key=len)
    merged["largest"] = {axis: max(each.largest[axis] for each in searched) for axis in searched[0].largest}
    return (broken or searched)[0].model_copy(update=merged)


def _with_case(target: Target, fault: StoredFault, folder: Path) -> StoredFault:
    case = ""
    with suppress(InputError):  # the call is past a case's limits
        wanted, call = folder / "cases" / f"{fault.name}.yaml", SearchPoint.of(fault.call)
        path = target.save_case(wanted, call, fault.kind, needs_repeats=fault.needs_repeats)
        case = os.path.relpath(path, folder)
    return fault.model_copy(update={"case": case})


def _record(site: HuntSite, budget: Budget, seed: int, started: float, searches: list[Searched]) -> Hunt:
    return Hunt(
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        machine=asdict(site.machine) if site.machine else {},
        toolkit=site.toolkit,
        seed=seed,
        workers=budget.workers,
        seconds=round(time.monotonic() - started, 1),
        searches=searches,
    )
