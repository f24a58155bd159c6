"""Shows each fused output of a corpus to the judge of `gemmrepro.match`, and counts both kinds of mistake."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from tally import table

from fused import drawing, operators, running
from fused.drawing import FusedCall
from fused.faults import FAULTS
from gemmrepro.references.verdict import judge


@dataclass
class FusedRecord:
    version: int
    product: FusedCall
    failed: str = ""  # why it has no output
    inputs_sha256: str = ""
    device: str = ""
    software: str = ""
    changed: int = 0  # the elements that differ in a second run without the fault
    is_close: bool = False  # it passes `assert_close`
    is_like_eager: bool = False  # it passes the rule of FlashAttention's tests

    @property
    def counts(self) -> bool:
        """A fault that changed nothing on these inputs is none."""
        return not self.failed and bool(self.changed or not self.product.fault)


class Judged(NamedTuple):
    name: str
    verdict: str  # with nothing allowed
    permitted: bool  # with the kernel's own `allow`
    cause: str


def records(corpus: Path) -> list[FusedRecord]:
    lines = [json.loads(line) for file in sorted(corpus.glob("*.jsonl")) for line in file.read_text().splitlines()]
    found = [FusedRecord(**line | {"product": FusedCall(**line["product"])}) for line in lines]
    return sorted(found, key=lambda record: record.product.name)


def judge_one(corpus: Path, record: FusedRecord) -> Judged:
    call, arguments = record.product, drawing.arguments(record.product)
    if running.sha256(arguments) != record.inputs_sha256:
        raise ValueError(f"{call.name}: the rebuilt inputs differ from those that ran")
    outputs = torch.load(corpus / "outputs" / f"{call.name}.pt")
    given = outputs, operators.reference(call.operator, call.options), arguments, {}
    plain = judge(*given, gradients=call.gradients)
    own = judge(*given, gradients=call.gradients, allow=call.allow) if call.allow else plain
    return Judged(call.name, plain.verdict, bool(own.permitted), own.cause)


_Row = tuple[FusedRecord, Judged]
_COLUMNS: dict[str, Callable[[_Row], bool]] = {
    "Called a defect": lambda row: row[1].verdict == "defect",
    "Fail by default": lambda row: row[1].verdict != "rounding",
    "Fail with their own `allow`": lambda row: not row[1].permitted,
    "Fail `assert_close`": lambda row: not row[0].is_close,
    "Fail FlashAttention's rule": lambda row: not row[0].is_like_eager,
}


def _kind(call: FusedCall) -> str:
    if not call.fault:
        return "healthy, with narrow steps" if call.allow else "healthy, with none"
    return "needlessly imprecise" if FAULTS[call.fault].precision else "faulty"


def summary(found: list[FusedRecord], answers: dict[str, Judged]) -> str:
    """In Markdown."""
    rows: dict[str, list[_Row]] = {}
    for record in found:
        if record.product.name in answers:
            rows.setdefault(_kind(record.product), []).append((record, answers[record.product.name]))
    counts = {
        "Calls drawn": len(found),
        "Did not run": sum(bool(record.failed) for record in found),
        "Faults that changed no element": sum(not record.failed and not record.counts for record in found),
        "Not judged in the time given": sum(record.counts for record in found) - len(answers),
        "Ran on": "; ".join(sorted({f"{record.device}, {record.software}" for record in found if record.device})),
    }
    notes = "".join(f"- {label}: {value}\n" for label, value in counts.items())
    return f"{table('Fused outputs', dict(sorted(rows.items())), _COLUMNS)}\n{notes}"


def misses(found: list[FusedRecord], answers: dict[str, Judged]) -> str:
    lines = []
    for record in found:
        call, answer = record.product, answers.get(record.product.name)
        if record.failed:
            lines.append(f"- {call}: {record.failed}\n")
        elif answer and (answer.permitted == bool(call.fault) or (answer.verdict == "defect" and not call.fault)):
            lines.append(f"- {call}: `{answer.verdict}`, and with its `allow`: {answer.cause}\n")
    return "".join(lines)
