"""What differs between two runs of the same calls. One thing is named as a cause only if nothing else differs."""

from collections.abc import Sequence
from typing import Literal

from gemmrepro.report.analysis.environments import LIBRARY_NAMES, NOT_PACKAGES, Environment, LoadedLibrary
from gemmrepro.report.analysis.result import ResultRow

Circumstance = Literal["GPU", "driver", "libraries", "container", "inputs"]
Run = tuple[Environment, Sequence[ResultRow]]


def differences(one: Run, other: Run) -> list[Circumstance]:
    ours, theirs = _circumstances(*one), _circumstances(*other)
    if any(result.status != "ok" for result in (*one[1], *other[1])):  # a job that failed recorded no inputs
        del ours["inputs"]
    return [name for name in ours if ours[name] != theirs[name]]


def _circumstances(environment: Environment, results: Sequence[ResultRow]) -> dict[Circumstance, object]:
    return {
        "GPU": (environment.gpu, environment.hardware),
        "driver": (environment.driver, environment.kernel_driver),
        "libraries": [_telling_libraries(result) for result in results],
        "container": [result.container for result in results],
        "inputs": [result.inputs_sha256 for result in results],
    }


def _telling_libraries(result: ResultRow) -> list[LoadedLibrary]:
    """A user's own code may depend on any package. Ours does not on those that a framework imports, such as tqdm."""
    if result.code.author == "user":
        return result.libraries
    return [each for each in result.libraries if each[0] in LIBRARY_NAMES or each[0] in NOT_PACKAGES]
