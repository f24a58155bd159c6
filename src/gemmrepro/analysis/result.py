"""One row of results.parquet, with types. docs/formats.md explains each column."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from gemmrepro.analysis.environments import LoadedLibrary, libraries_of
from gemmrepro.backends.description import Library
from gemmrepro.judge.passing import decide
from gemmrepro.operation.formats import FORMATS
from gemmrepro.runner.failures import Failure
from gemmrepro.simulation.plan import parse

_PRODUCT_KERNEL = re.compile("gem[mv]|mma|nvjet|csrmm|spmm|matmul", re.IGNORECASE)


@dataclass(frozen=True)
class Shape:
    m: int
    n: int
    k: int
    batch: int | None = None
    sparsity: int | str | None = None  # a percentage, or a pattern such as 2:4


@dataclass(frozen=True)
class Element:
    """One element of an output, which a reader can check by hand."""

    index: list[int]
    got: float
    exact: float
    part: str  # of a complex number: "real", "imaginary" or "unknown". It is empty for a real output


@dataclass(frozen=True)
class Tolerance:
    atol: float
    rtol: float
    misses: str  # the judge's sentence on what it would let pass


@dataclass(frozen=True)
class Result:
    position: int  # in the table
    shape: Shape
    point: str
    variant: str
    machine: str
    toolkit: str
    recorded: bool | None
    implementation: str
    base: str
    control: str
    repeat: int
    backend: str
    code: Library  # whose code it ran
    label: str  # what the case says of it
    known_cause: str  # what its backend knows of a forbidden narrow step
    status: str
    reason: str | None
    log: str | None
    failure: Failure | None
    origin: str | None
    device: str | None
    gpu: str | None
    driver: str | None
    container: str | None
    libraries: list[LoadedLibrary]
    kernels: list[str]  # without their signatures
    split_k: int | None
    reduction: str | None
    time_ms: float | None
    inputs_sha256: str | None
    output_sha256: str | None
    judged: str | None
    coverage: str | None
    verdict: str | None
    cause: str | None
    where: dict[str, list[list[int]]]  # for each of `rows`, `columns` and `k`, the first and last of some ranges
    narrow: list[str]
    permitted: bool | None
    plan: str | None
    plan_description: str | None
    plan_shown: bool | None  # False if other plans could not have been told from it
    other_plans: list[str]
    max_error: float | None
    mean_error: float | None
    non_finite: int
    guard_bytes: int | None
    padding: float | None
    element: Element | None
    tolerance: Tolerance | None
    wrong: bool  # it has a defect, or takes a narrow step that its settings forbid
    crashed: bool

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> Self:
        """`row` has the table's columns, and each field that is no column."""
        sparsity = row["sparsity"]
        if sparsity and sparsity.isdigit():
            sparsity = int(sparsity)
        parsed = {
            "shape": Shape(row["m"], row["n"], row["k"], row["batch"], sparsity),
            "libraries": libraries_of([row]),
            "kernels": list(dict.fromkeys(map(_without_signature, row["kernels"] or []))),
            "where": json.loads(row["where"] or "{}"),
            "narrow": row["narrow"] or [],
            "other_plans": row["other_plans"] or [],
            "non_finite": row["non_finite"] or 0,
            "element": element_of(row),
            "tolerance": _tolerance_of(row),
        }
        as_stored = {field.name: row[field.name] for field in fields(cls) if field.name not in parsed}
        return cls(**as_stored, **parsed)

    @property
    def main_kernel(self) -> str:
        """The one that multiplies, as far as names tell. A framework launches casts and copies around it."""
        products = [name for name in self.kernels if _PRODUCT_KERNEL.search(name)]
        return next(iter(products + self.kernels), "")

    @property
    def is_unpromised(self) -> bool:
        """Whether it took a narrow step that nothing allows or forbids."""
        return self.origin == "measured" and self.verdict == "reduced-precision" and self.permitted is None

    @property
    def replay_hides_split(self) -> bool:
        """The library split K, but one pass along K gives the same bits, as any plan does on all ones.

        A library's parts may be a plan's slices, which are contiguous, or its lanes, which are interleaved.
        """
        if not self.plan or not self.split_k or self.split_k <= 1:
            return False
        plan = parse(self.plan)
        return plan.slices(self.shape.k) == 1 and plan.lanes.parts == 1

    @property
    def has_wrong_element(self) -> bool:
        """Whether `element` shows what is wrong. It does not for a stray write, which may leave every value right."""
        return self.wrong and self.element is not None and not self.guard_bytes

    @property
    def passes(self) -> bool:
        return decide(self.verdict, self.permitted) == "pass"

    @property
    def gravity(self) -> tuple[float, ...]:
        """A key by which the result that has the most to answer for sorts last."""
        return (
            self.origin == "measured",
            self.verdict == "defect",
            self.permitted is False,
            self.status == "failed",
            self.verdict != "rounding",
            self.mean_error or 0,
        )


def element_of(row: Mapping[str, Any]) -> Element | None:
    if not row["element"]:
        return None
    part = ""
    if FORMATS[row["out_dtype"]].kind == "c":
        part = "unknown"
        for reason in json.loads(row["reasons"] or "[]"):
            if reason["code"] == "complex-part":
                part = "imaginary" if reason["fields"]["imaginary"] else "real"
                break
    stored = json.loads(row["element"])
    return Element(stored["index"], stored["got"], stored["exact"], part)


def _tolerance_of(row: Mapping[str, Any]) -> Tolerance | None:
    if not row["tolerance"]:
        return None
    stored = json.loads(row["tolerance"])
    return Tolerance(stored["atol"], stored["rtol"], stored["misses"])


def _without_signature(kernel: str) -> str:
    """CUTLASS launches every kernel through one template, so there the template's argument is the name."""
    if wrapped := re.match(r"void cutlass::Kernel2?<([\w:]+)", kernel):
        return wrapped[1]
    plain = re.sub(r"^void |^std::enable_if<.*?>::type |\(anonymous namespace\)::", "", kernel)
    return re.split(r"[<(]", plain)[0]
