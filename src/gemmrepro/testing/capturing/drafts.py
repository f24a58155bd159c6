"""What a case of captured products will hold. Writing its file takes the pipeline, so cases/failures.py does that."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemmrepro.operation.formats import Array
from gemmrepro.operation.problem import Problem


@dataclass(frozen=True)
class CaseDraft:
    name: str
    title: str
    call: Problem  # with its values
    outputs: dict[str, Array]  # to attach, by the name of their implementation
    torch_calls: dict[str, dict[str, Any]]  # the options of each implementation that makes the call again
    subject: str | None = None  # the implementation that is wrong


# Writes a draft as a case in a folder, and returns the case's path.
WriteDraft = Callable[[Path, CaseDraft], Path]
