"""A stored hunt: what each search covered under one toolkit, and the faults that it found."""

import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from gemmrepro import atomic
from gemmrepro.errors import InputError, require_version

VERSION = 3  # there was no version 2. Version 1 lacks the fields that are marked below


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class StoredFault(_Record):
    name: str  # its search's name and a number; no other fault of the hunt has it
    kind: str  # as `gemmrepro.hunt` names them, such as `values` or `crash`
    symptom: str  # a code that failures of one mistake share
    rule: str
    cause: str
    shape: tuple[int, ...]  # of the smallest call that was seen to fail
    axes: tuple[str, ...] = ("m", "n", "k")  # of `shape`; since version 3
    call: dict[str, Any]  # that call
    needs: tuple[str, ...] = ()  # the fields of `call`, beside its shape, that are not the plainest; since version 3
    kernel: str  # what ran for it, where that is known
    needs_repeats: bool = False  # that call may be right the first time; since version 3
    case: str = ""  # its case file, relative to the hunt's; empty if no case can say that call, or the hunt was killed


class Searched(_Record):
    """`broken` is a fault in gemmrepro itself. With that and `not-run`, `reason` says more.

    A search that broke or was cut short has what it had found until then.
    """

    name: str
    status: Literal["searched", "not-run", "broken"]
    reason: str = ""
    repeats: str = ""  # `TOOLKIT/FAULT`, if this was no search but one call: the smallest of that fault
    calls: int = 0
    refused: int = 0
    undecided: int = 0
    seconds: float = 0
    refusals: dict[str, int] = {}  # the commonest messages, and how often each came
    gaps: list[str] = []  # why finding no fault would not be a pass
    left_out: list[str] = []  # what was refused altogether, or was too large to try; since version 3
    largest: dict[str, int] = {}  # size that was checked, by axis; since version 3
    libraries: dict[str, str] = {}  # the version that each loaded library reported
    faults: list[StoredFault] = []


class Hunt(_Record):
    version: int = VERSION
    date: str
    machine: dict[str, Any]  # empty where there was no GPU
    toolkit: str
    seed: int
    workers: int
    seconds: float  # that the searches took side by side, without compiling
    searches: list[Searched]

    @property
    def faults(self) -> list[StoredFault]:
        return [fault for each in self.searches for fault in each.faults]

    @property
    def lacking(self) -> list[Searched]:
        """The searches that did not run, or covered too little."""
        return [each for each in self.searches if each.status != "searched" or each.gaps]

    @property
    def is_broken(self) -> bool:
        return any(each.status == "broken" for each in self.searches)

    def write(self, path: Path) -> None:
        atomic.write_bytes(path, self.model_dump_json(indent=1).encode() + b"\n")

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            data = json.loads(path.read_bytes())
            require_version(path, data["version"], 1, VERSION)
            return cls.model_validate(data)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, ValidationError):
            raise InputError(f"{path}: is damaged, or no stored hunt; delete it, and hunt again") from None

    @classmethod
    def is_stored_in(cls, path: Path) -> bool:
        try:
            cls.read(path)
        except InputError:
            return False
        return True
