"""Two machines under the same toolkit. A GPU or a driver is named as the cause only if nothing else differs."""

from dataclasses import dataclass
from itertools import combinations

from gemmrepro.analysis.case_results import CaseResults
from gemmrepro.analysis.checks import Check
from gemmrepro.analysis.environments import grouped
from gemmrepro.analysis.findings.circumstances import Difference, differences
from gemmrepro.analysis.findings.contrast import Switch, Track, contrast, switches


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


def across_machines(data: CaseResults, tracks: list[Track]) -> MachineContrast | None:
    """The contrast in which the least else differs."""
    by_toolkit = grouped((track for track in tracks if track.environment.gpu), lambda track: track.environment.toolkit)
    pairs = [pair for group in by_toolkit.values() for pair in combinations(group, 2)]
    contrasts = [_contrast(*found[:2]) for pair in pairs if (found := contrast(data, *pair))]
    return min(contrasts, key=lambda each: len(each.differences), default=None)


def _contrast(good: Check, bad: Check) -> MachineContrast:
    different = differences((good.environment, good.sides), (bad.environment, bad.sides))
    return MachineContrast(good, bad, different, switches(good, bad))
