"""Implementations that the runner answers itself, with no GPU."""

from typing import Literal

from pydantic import Field

from gemmrepro.backends.base import Backend, CaseFile, Promising
from gemmrepro.operation.problem import Problem
from gemmrepro.runner.program import Program


class Attached(Promising):
    """An output that a reporter computed and attached."""

    backend: Literal["attached"] = "attached"
    file: CaseFile = Field(description="A tensor file, relative to the case file.")
    tensor: str | None = Field(None, description="The output's name, if the file holds several tensors.")
    gpu: str = Field("", description="The GPU that the reporter says computed it.")

    def program(self, problem: Problem) -> Program:
        return Program("attached", "builtin", needs_gpu=False)

    def request(self) -> dict[str, str]:
        return {}


class Model(Backend):
    """A plan replayed on the CPU: a model, never a measurement."""

    backend: Literal["model"] = "model"
    plan: str = Field(min_length=1, max_length=200, description="As `gemmrepro replay --plan` takes it.")

    def program(self, problem: Problem) -> Program:
        return Program("model", "builtin", needs_gpu=False)

    def request(self) -> dict[str, str]:
        return {"plan": self.plan}

    def permitted(self, problem: Problem) -> None:
        return None
