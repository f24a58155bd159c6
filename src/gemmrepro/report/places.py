"""Some of a case's environments, grouped as a sentence names them."""

from typing import NamedTuple

from gemmrepro.report.analysis.environments import Environment, grouped


class Software(NamedTuple):
    """A toolkit, with the drivers that are meant. None is named if the machine ran it only with its own."""

    environment: Environment
    drivers: tuple[str, ...]
    has_every_driver: bool


class MachineGroup(NamedTuple):
    machines: list[str]
    toolkits: list[Software]


def by_machine(some: list[Environment], among: list[Environment]) -> list[MachineGroup]:
    """Machines that ran the same toolkits and drivers are named together."""
    machines = {place: _toolkits(own, among) for place, own in grouped(some, lambda each: each.place).items()}

    def key(place: str) -> tuple[object, ...]:
        return bool(place), *((each.version, bool(each.gpu), drivers) for each, drivers, _ in machines[place])

    return [MachineGroup(places, machines[places[0]]) for places in grouped(machines, key).values()]


def _toolkits(on_one_machine: list[Environment], among: list[Environment]) -> list[Software]:
    found = []
    for software, meant in grouped(on_one_machine, lambda each: each.software).items():
        there = [each for each in among if (each.machine, each.software) == (meant[0].machine, software)]
        names_drivers = any(each.swapped_driver for each in there)
        drivers = tuple(each.driver or each.swapped_driver or each.kernel_driver for each in meant if names_drivers)
        found.append(Software(meant[0], drivers, len(meant) == len(there)))
    return found
