"""Which release of a library a result came from."""

from dataclasses import dataclass

from gemmrepro.report.analysis.environments import LIBRARY_NAMES, Environment, numbers
from gemmrepro.report.analysis.result import ResultRow

_PART_OF_EVERY_TOOLKIT = ("cudart", "nvcc")


@dataclass(frozen=True)
class Release:
    environment: Environment
    libraries: list[tuple[str, str]]  # the name and version of each that matters


def release_of(result: ResultRow, environment: Environment) -> Release:
    """A toolkit such as 12.4+cublas-12.6.3.3 was made to vary that library.

    Its name is then more exact than the library itself, which tells only three numbers of its version.
    """
    if environment.varied:
        return Release(environment, environment.varied)
    loaded = [(name, version) for name, version, _ in result.libraries if name not in _PART_OF_EVERY_TOOLKIT]
    called = [(name, version) for name, version in loaded if name == result.code.loaded_as]
    return Release(environment, (called or loaded)[:1])


def age(results: tuple[ResultRow, ...], environment: Environment) -> list[tuple[int, ...]]:
    """A key that sorts the oldest first. It starts with an empty tuple if nothing tells the age.

    The libraries that do the arithmetic weigh most. The releases in a toolkit's name come next, and tell apart two
    that report one version.
    """
    loaded = {(name, version) for result in results for name, version, _ in result.libraries}
    known = [numbers(version) for wanted in LIBRARY_NAMES for name, version in sorted(loaded) if name == wanted]
    varied = [numbers(version) for _, version in environment.varied]
    others = [numbers(version) for name, version in sorted(loaded) if name not in LIBRARY_NAMES]
    return [*known, *varied, *others] or [numbers(environment.toolkit)]
