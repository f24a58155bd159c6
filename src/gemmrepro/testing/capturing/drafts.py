"""What a case of captured products will hold. Writing its file takes the pipeline, so cases/failures.py does that."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemmrepro.operation.formats import FORMATS, Array, name_of
from gemmrepro.operation.operands import Operands
from gemmrepro.operation.problem import Problem
from gemmrepro.operation.tensor_problem import problem_of, storage_of
from gemmrepro.testing.capturing.calls import Call, right_matrix

_LONGEST_NAME = 100  # characters. The end of a module's name says the most, so that is kept.


@dataclass(frozen=True)
class CaseDraft:
    name: str
    title: str
    problem: Problem
    operands: Operands
    outputs: dict[str, Array]  # to attach, by the name of their implementation
    torch_calls: dict[str, dict[str, Any]]  # the options of each implementation that makes the call again
    subject: str | None = None  # the implementation that is wrong


# Writes a draft as a case in a folder, and returns the case's path.
WriteDraft = Callable[[Path, CaseDraft], Path]


def case_name(call: Call) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "-", f"{call.place.module} {call.name}")
    return name[-_LONGEST_NAME:].strip("-")


def problem_as_called(call: Call, operands: Operands, out: Array) -> Problem:
    # How packed tensors lay in memory says nothing of the unpacked ones that a case holds.
    is_packed = "packing" in call.given or operands.b.dtype == FORMATS["e2m1"]
    a, b = (operands.a, operands.b) if is_packed else (call.given["a"], right_matrix(call.given))
    return problem_of(operands, name_of(out.dtype), storage_of(a), storage_of(b))
