"""What every backend offers."""

import os
from abc import ABC, abstractmethod
from pathlib import Path, PosixPath
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    StringConstraints,
    ValidationInfo,
    field_validator,
)

from gemmrepro.operation.problem import Problem
from gemmrepro.runner.program import Program
from gemmrepro.simulation.steps import Narrow, read_allow

EnvName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class SpelledPath(PosixPath):
    """An absolute path that remembers its `spelling` relative to the case file, which is all that may be shared."""

    spelling: str

    def __reduce__(self) -> tuple[Any, ...]:
        return SpelledPath, (str(self),), {"spelling": self.spelling}


def _locate(value: object, info: ValidationInfo) -> SpelledPath:
    if isinstance(value, SpelledPath):
        return value
    if not isinstance(value, str | Path):
        raise ValueError("should be the path of a file")
    folder = Path((info.context or {}).get("folder", ".")).absolute()
    path = SpelledPath(folder / os.path.expanduser(value))  # noqa: PTH111 (Path.expanduser raises on `~name`)
    if not path.is_file():
        raise ValueError(f"there is no file {path}; paths are relative to the case file")
    path.spelling = os.path.relpath(path, folder)
    return path


CaseFile = Annotated[
    SpelledPath,
    PlainValidator(_locate, json_schema_input_type=str),
    PlainSerializer(lambda path: path.spelling, return_type=str, when_used="json"),
]


class Backend(BaseModel, ABC):
    """One entry of a case's `implementations`. A subclass adds its options as fields."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    backend: str
    label: str = Field("", description="A note that the report shows wherever it names this implementation.")
    env: dict[EnvName, str] = Field({}, description="Environment variables for the worker.")
    m: int | None = Field(None, gt=0, description="Use only the first rows of `a`, or add zero rows.")
    n: int | None = Field(None, gt=0, description="Use only the first columns of `b`, or add zero columns.")
    dirty_workspace: bool = Field(False, description="Fill the workspace with NaN before the call.")

    @abstractmethod
    def program(self, problem: Problem) -> Program:
        """The worker. Called once per combination of formats and layouts, so it must not depend on sizes."""

    @abstractmethod
    def request(self) -> dict[str, str]:
        """The options as the worker reads them."""

    def choices(self, problem: Problem) -> dict[str, str]:
        """Further fields of the request, which the problem settles. They must not depend on its sizes."""
        return {}

    def worker_options(self, problem: Problem) -> dict[str, str]:
        """All that a request has beside the problem itself."""
        return self.request() | self.choices(problem) | ({"dirty_workspace": "1"} if self.dirty_workspace else {})

    @abstractmethod
    def permitted(self, problem: Problem) -> frozenset[Narrow] | None:
        """The narrow steps that these settings allow; None if nothing was promised."""

    def unsupported(self, problem: Problem) -> str | None:
        """Why this backend cannot compute the problem, if that is known without a GPU."""
        return None

    def hunted_options(self) -> dict[str, list[Any]]:
        """The options that a hunt varies, each with its present value first. They must not change the worker."""
        return {}

    def known_cause(self, narrow: list[Narrow]) -> str:
        """A sentence, if the library is known to take these steps although its settings forbid them."""
        return ""

    def note(self) -> str:
        """What a reader must know wherever this implementation is shown."""
        return self.label


class Promising(Backend):
    """An implementation of which only the case can say what it may do."""

    permits: tuple[Narrow, ...] | None = Field(
        None, alias="permitted", description="The narrow steps that it may take. By default nothing is promised."
    )

    model_config = Backend.model_config | {"serialize_by_alias": True}

    @field_validator("permits", mode="before")
    @classmethod
    def _as_allow_is_read(cls, steps: Any) -> Any:
        """A list keeps its order, which is part of the digest that stored runs have."""
        if isinstance(steps, list):
            return [step for word in steps for step in read_allow([word])]
        return read_allow(steps) if isinstance(steps, str) else steps

    def permitted(self, problem: Problem) -> frozenset[Narrow] | None:
        return None if self.permits is None else frozenset(self.permits)
