"""What changed from one toolkit, driver or GPU to the next: how many of the case's outputs have other bits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from gemmrepro.report.analysis.case_results import CaseResults
from gemmrepro.report.analysis.environments import Environment, grouped, numbers
from gemmrepro.report.findings.circumstances import Circumstance, differences

Axis = Literal["toolkit", "driver", "GPU"]

# What is meant to differ along each axis.
_EXPECTED: dict[Axis, tuple[Circumstance, ...]] = {
    "toolkit": ("libraries", "container"),
    "driver": ("driver",),
    "GPU": ("GPU",),
}


@dataclass(frozen=True)
class VersionStep:
    """Of the outputs that both environments measured, from the same inputs."""

    axis: Axis
    before: Environment
    after: Environment
    also_differs: list[Circumstance]  # if anything does, a change cannot be put down to the axis
    outputs: int
    changed: int
    changed_in: list[str]  # implementations
    became_wrong: int
    became_right: int
    from_ptx: int  # outputs of kernels that the driver compiled
    unsteady: int  # further outputs, which change from run to run anyway and are not counted


def steps(data: CaseResults) -> list[VersionStep]:
    """Each environment against its nearest forerunner on each axis. Those of `bisect` ran too little to count."""
    outputs = _outputs(data)
    found = []
    for axis, chain in _chains([each for each in outputs if not each.bisected]):
        for place, after in enumerate(chain):
            tried = (_step(data, axis, before, after, outputs) for before in reversed(chain[:place]))
            if step := next(filter(None, tried), None):
                found.append(step)
    return found


def _chains(environments: list[Environment]) -> Iterator[tuple[Axis, list[Environment]]]:
    on_gpu = [each for each in environments if each.driver]
    for chain in grouped(on_gpu, lambda each: (each.hardware, each.software)).values():
        yield "driver", sorted(chain, key=lambda each: numbers(each.driver))
    for chain in grouped(environments, lambda each: (each.machine, each.swapped_driver)).values():
        yield "toolkit", chain
    for chain in grouped(on_gpu, lambda each: each.toolkit).values():
        yield "GPU", [alike[0] for alike in grouped(chain, lambda each: each.hardware).values()]


def _outputs(data: CaseResults) -> dict[Environment, pd.DataFrame]:
    """The first repeat of each job that gave an output, where `job` is a number that it has in every environment."""
    rows = data.results
    rows = rows[(rows["origin"] == "measured") & (rows["status"] == "ok") & (rows["backend"] != "attached")]
    outputs = rows[["environment", "implementation", "variant", "wrong", "undecided"]].assign(
        position=rows.index,
        job=rows.groupby(["point", "implementation"], sort=False).ngroup(),
        inputs=rows["inputs_sha256"].factorize()[0],
        bits=rows["output_sha256"].factorize()[0],
        on_cpu=rows["device"] == "cpu",
        ptx=rows["ptx"].eq(True),
    )
    outputs["is_steady"] = outputs.groupby(["environment", "job"])["bits"].transform("nunique") == 1
    first = outputs.drop_duplicates(["environment", "job"])
    return {data.environment(index): own for index, own in first.groupby("environment")}


def _step(
    data: CaseResults, axis: Axis, before: Environment, after: Environment, outputs: dict[Environment, pd.DataFrame]
) -> VersionStep | None:
    both = outputs[before].merge(outputs[after], on="job", suffixes=("", "_after"))
    both = both[both["inputs"] == both["inputs_after"]]
    if axis != "toolkit":  # a call on the CPU meets no driver and no GPU
        both = both[~both["on_cpu"]]
    if both.empty or (axis == "driver" and before.driver == after.driver):
        return None
    # A worker loads its libraries once, so one job of each implementation says all.
    samples = both.drop_duplicates(["implementation", "variant"])
    old, new = ([data.result(each) for each in samples[column]] for column in ("position", "position_after"))
    steady = both[both["is_steady"] & both["is_steady_after"]]
    changed = steady[steady["bits"] != steady["bits_after"]]
    return VersionStep(
        axis=axis,
        before=before,
        after=after,
        also_differs=[each for each in differences((before, old), (after, new)) if each not in _EXPECTED[axis]],
        outputs=len(steady),
        changed=len(changed),
        changed_in=list(changed["implementation"].unique()),
        became_wrong=int((~changed["wrong"] & ~changed["undecided"] & changed["wrong_after"]).sum()),
        became_right=int((changed["wrong"] & ~changed["wrong_after"] & ~changed["undecided_after"]).sum()),
        from_ptx=int(steady["ptx"].sum()),
        unsteady=len(both) - len(steady),
    )
