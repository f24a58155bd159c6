"""A run as it is stored: xz-compressed JSON lines, a header and then one line per point. See docs/formats.md."""

import json
import lzma
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from gemmrepro import atomic
from gemmrepro.core.difference import Distance
from gemmrepro.errors import InputError, UnimportableCode, require_version
from gemmrepro.judge.judgement import Judgement
from gemmrepro.pipeline.runner.failures import Failure, failure_before_version_3
from gemmrepro.pipeline.runner.judging import Key

VERSION = 3
VERSIONS = (1, 2, VERSION)  # see `upgraded`
FILE_NAME = "run.jsonl.xz"
MAX_BYTES = 1 << 29  # unpacked


class DamagedRun(InputError):
    pass


@dataclass(frozen=True)
class Output:
    sha256: str
    inputs_sha256: str
    dtype: str
    shape: list[int]
    screen: Judgement  # made beside the GPU, on every element but with no search for a plan
    padding: float | None = None  # the sum of magnitudes in the rows and columns that were added as zeros
    allowed: list[str] = field(default_factory=list)  # the steps that the judge was told of; see `judging.Key`

    @property
    def key(self) -> Key:
        return self.inputs_sha256, self.sha256, tuple(self.allowed)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Result:
    implementation: str
    repeat: int
    status: str
    reason: str = ""  # as `privacy.public_reason` gives it
    log: str = ""  # only runs before version 3 have one
    output: int | None = None  # its place in the point's outputs, where equal ones stand once
    device: str = ""  # gpu, cpu, model or attached
    time_ms: float | None = None
    kernels: list[str] = field(default_factory=list)
    algorithm: dict[str, Any] = field(default_factory=dict)
    guard_bytes: int = 0
    unimportable: bool = False  # the user's code could not be loaded, so the status is `not-run`
    failure: Failure | Literal[""] = ""  # how it failed, if that is its status
    exception: str = ""  # the type's name, if Python raised one


@dataclass(frozen=True)
class PointRecord:
    name: str
    variant: str
    outputs: list[Output]
    results: list[Result]
    differences: list[list[Distance]]  # [i][j] for j < i

    def between(self, left: int, right: int) -> Distance | None:
        """None where both are the same output."""
        return self.differences[max(left, right)][min(left, right)] if left != right else None


@dataclass(frozen=True)
class Header:
    run_id: str
    date: str
    case: str
    machine: dict[str, Any]  # its `name`, and for a GPU what was probed
    toolkit: str
    judge: str | int  # the build that made the screens; a number in version 1
    seconds: float
    inputs: dict[str, str]  # variant: digest
    settings: dict[str, dict[str, str]]  # variant: implementation: digest
    workers: dict[str, dict[str, Any]]  # implementation: its `program`, `container`, `libraries` and `packages`
    kept: list[str] = field(default_factory=list)  # the hashes of the outputs that were stored
    software: str = ""  # a digest of what it loaded, by which the project that made it tells that it is outdated
    ticket_only: bool = False  # it left out all but the symptom's implementations and points
    quotes_programs: bool = False  # its reasons and logs are the programs' own text, as before version 3


@dataclass(frozen=True)
class Message:
    """What a job that gave no output had to say, in its own words."""

    implementation: str
    point: str
    reason: str
    log: str


@dataclass(frozen=True)
class Loads:
    """As the workers listed them. `gemmrepro.pipeline.results.loaded` explains the fields."""

    files: dict[str, list[int]] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    folders: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Run:
    header: Header
    points: list[PointRecord]
    # These two may hold secrets. Only a run that was just made has them, and `write` leaves them out.
    messages: list[Message] = field(default_factory=list, compare=False)
    loads: Loads = field(default_factory=Loads, compare=False)

    def unimportable(self) -> Result | None:
        """The first result of code that could not be loaded."""
        return next((result for point in self.points for result in point.results if result.unimportable), None)

    def import_error(self, prefix: str = "") -> UnimportableCode | None:
        """For that result, in the program's own words if this run still has those."""
        if not (result := self.unimportable()):
            return None
        said = (each.reason for each in reversed(self.messages) if each.implementation == result.implementation)
        error = UnimportableCode(f"{prefix}{result.implementation}: {next(said, result.reason)}")
        error.public = f"{prefix}{result.implementation}: {result.reason}"
        return error

    def write(self, path: Path) -> None:
        lines = [{"version": VERSION} | vars(self.header), *self.points]
        text = "".join(json.dumps(line, default=vars, separators=(",", ":")) + "\n" for line in lines)
        atomic.write_bytes(path, lzma.compress(text.encode(), preset=2))

    @classmethod
    def read(cls, path: Path, points: bool = True) -> "Run":
        try:
            with lzma.open(path) as file:
                data = file.read(MAX_BYTES + 1) if points else file.readline(MAX_BYTES + 1)
            if len(data) > MAX_BYTES:
                raise InputError(f"{path}: unpacks to more than the limit of {MAX_BYTES >> 20} MiB")
            header, *lines = map(json.loads, data.splitlines())
            require_version(path, version := header.pop("version"), *VERSIONS)
            return upgraded(cls(Header(**header), [_point(line) for line in lines]), version)
        except InputError:
            raise
        except (lzma.LZMAError, EOFError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise DamagedRun(f"{path}: not a whole run file ({error}); delete it to run it again") from None


def upgraded(run: Run, version: int) -> Run:
    """Fills in what earlier versions lack, where that is not a field's default."""
    if version == VERSION:
        return run
    for point in run.points:
        point.outputs[:] = [replace(output, screen=with_explanations(output.screen)) for output in point.outputs]
        for place, result in enumerate(point.results):
            if result.status == "failed":
                failure, exception = failure_before_version_3(result.reason)
                point.results[place] = replace(result, failure=failure, exception=exception)
    return Run(replace(run.header, quotes_programs=True), run.points)


def with_explanations(judgement: Judgement) -> Judgement:
    """A judgement of version 1 has only `narrow`: all the steps of a decisive plan, or else any one of them."""
    if judgement.explanations or not judgement.narrow:
        return judgement
    if judgement.replay and judgement.replay.decisive:
        return replace(judgement, explanations=[judgement.narrow])
    return replace(judgement, explanations=[[step] for step in judgement.narrow])


def _point(data: dict[str, Any]) -> PointRecord:
    return PointRecord(
        data["name"],
        data["variant"],
        [Output(**output | {"screen": Judgement.from_json(output["screen"])}) for output in data["outputs"]],
        [Result(**result) for result in data["results"]],
        [[Distance(**difference) for difference in row] for row in data["differences"]],
    )
