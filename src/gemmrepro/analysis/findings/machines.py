"""Two machines under the same toolkit. A GPU or a driver is named as the cause only if nothing else differs."""

import re
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

from gemmrepro.analysis.case_results import CaseResults
from gemmrepro.analysis.checks import Check
from gemmrepro.analysis.environments import Environment, grouped
from gemmrepro.analysis.findings.contrast import Switch, Track, contrast, same_bits, side_by_side, switches

Difference = Literal["GPU", "driver", "libraries", "container", "inputs"]


@dataclass(frozen=True)
class MachineContrast:
    """One machine shows the symptom, and the other does not."""

    good: Check
    bad: Check  # at the same point
    differences: list[Difference]
    switches: list[Switch]

    @property
    def cause(self) -> Difference | None:
        knows_libraries = any(side.libraries for side in self.bad.sides)
        if self.differences in (["GPU"], ["driver"]) and knows_libraries and not self.bad.is_intermittent:
            return self.differences[0]
        return None


@dataclass(frozen=True)
class MachinePair:
    """Both machines show the symptom, or neither does."""

    one: Environment
    other: Environment
    both_show: bool
    disagreements: int  # how many points show it on only one of them
    same_bits: bool


def across_machines(data: CaseResults, tracks: list[Track]) -> tuple[MachineContrast | None, list[MachinePair]]:
    """The contrast in which the least else differs. If there is none, how far each two machines agree."""
    on_gpu = [track for track in tracks if any(side.driver for side in track.first.sides)]
    by_toolkit = grouped(on_gpu, lambda track: track.environment.toolkit)
    pairs = [pair for group in by_toolkit.values() for pair in combinations(group, 2) if len(side_by_side(*pair))]
    contrasts = [_contrast(*checks) for pair in pairs if (checks := contrast(data, *pair))]
    if contrasts:
        return min(contrasts, key=lambda each: len(each.differences)), []
    return None, [_agreement(data, *pair) for pair in pairs]


def _agreement(data: CaseResults, one: Track, other: Track) -> MachinePair:
    both = side_by_side(one, other)
    return MachinePair(
        one=one.environment,
        other=other.environment,
        both_show=bool(both["shows"].any()),
        disagreements=int((both["shows"] != both["shows_other"]).sum()),
        same_bits=same_bits(data, one, other) == list(one.first.subjects),
    )


def _contrast(good: Check, bad: Check) -> MachineContrast:
    ours, theirs = _circumstances(good), _circumstances(bad)
    if any(side.status != "ok" for side in bad.sides):  # a job that failed recorded no inputs
        del ours["inputs"]
    differences = [name for name in ours if ours[name] != theirs[name]]
    return MachineContrast(good, bad, differences, switches(good, bad))


def _circumstances(check: Check) -> dict[Difference, object]:
    environment = check.environment
    # A machine's name is its GPU, its MIG slice and its driver, and then a hash.
    gpu_and_slice = re.sub(r"-\w+$", "", environment.machine).replace(environment.driver, "")
    return {
        "GPU": (environment.gpu, gpu_and_slice),
        "driver": environment.driver,
        "libraries": [side.libraries for side in check.sides],
        "container": [side.container for side in check.sides],
        "inputs": [side.inputs_sha256 for side in check.sides],
    }
