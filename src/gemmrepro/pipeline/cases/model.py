"""A case file, field by field. docs/cases.md explains it."""

from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints

from gemmrepro.pipeline.backends import AnyBackend
from gemmrepro.pipeline.cases.fields import Name, Section
from gemmrepro.pipeline.cases.product.checkpoint import Checkpoint
from gemmrepro.pipeline.cases.product.operands import Extras, Matrix
from gemmrepro.pipeline.cases.product.problem import Sweeps
from gemmrepro.pipeline.cases.symptom import Symptom

VERSION = (
    3  # the one that is written. Earlier versions have fewer fields, and one other default: see product/problem.py
)

Changes = dict[Name, dict[str, Any]]  # implementation: the options to replace


class Ticket(Section):
    url: Annotated[str, StringConstraints(pattern=r"^(https?://[^\s<>]+)?$")] = ""
    gpu: str = ""
    toolkit: str = ""
    summary: str = Field("", description="What the ticket reports, in a sentence or two.")


class Variant(Extras):
    """The same case with other sizes, data or settings."""

    label: str = Field("", description="What sets it apart, for the report.")
    problem: dict[str, Any] = Field({}, description="The fields of `problem` to replace.")
    a: Matrix | None = None
    b: Matrix | None = None
    implementations: Changes = Field({}, description="The options to replace, by implementation.")
    only: list[Name] | None = Field(None, min_length=1, description="The implementations to run; by default all.")


class CaseDocument(Extras):
    version: Literal[1, 2, 3]
    title: str = Field(min_length=1, max_length=300)
    ticket: Ticket = Ticket()
    assumptions: list[str] = Field([], description="What the ticket does not say, and this case supposes.")
    problem: Sweeps
    checkpoint: Checkpoint | None = None
    a: Matrix = Matrix()
    b: Matrix = Matrix()
    implementations: dict[Name, AnyBackend] = Field(min_length=1, max_length=32)
    symptom: Symptom | None = Field(None, description="By default the first two differ, or the only one is wrong.")
    expect: Literal["pass", "defect"] = Field("pass", description="With `defect`, `run` fails only if none shows.")
    controls: dict[Name, Changes] = Field({}, max_length=16, description="Settings that may remove the symptom.")
    variants: dict[Name, Variant] = Field({}, max_length=16)
    models: dict[Name, dict[Name, str]] = Field(
        {}, max_length=32, description="What the ticket's GPU may have done: a plan for each implementation."
    )
    repeats: int = Field(1, ge=1, le=10_000, description="Runs of each job, to measure how often it fails.")
