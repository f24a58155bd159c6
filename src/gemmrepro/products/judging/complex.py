"""A complex output is judged as the real product that products/complex.py makes of it."""

from dataclasses import replace
from typing import Any

import numpy as np

from gemmrepro.core.formats import Array, interleaved
from gemmrepro.errors import InputError
from gemmrepro.judge.judgement import HEALTHY, Judgement, Reason, Where, reason
from gemmrepro.judge.wording import worded
from gemmrepro.products.complex import as_real, is_complex
from gemmrepro.products.judging.groups import JudgePart
from gemmrepro.products.judging.survey import survey
from gemmrepro.products.operands import Operands

# These speak of elements or of ranges of k, and so can be put in the complex product's terms. The rest cannot.
_KEPT = ("exact", "empty", "within-bound", "like-legal", "follows-rounding", "inside-bound")
_KEPT_DOUBTS = ("rare-kernel", "few-sums", "unlike-legal", "probe")
_KEPT_FAULTS = ("cast", "too-large", "not-finite", "special-value-lost", "zeros", "gain", "throughout")
_NOTES = ("terms-replaced", "under-noise")


def judge_complex(operands: Operands, out: Array, judge_part: JudgePart) -> Judgement:
    if not is_complex(operands) or out.dtype.kind != "c":
        raise InputError("the operands and out must both be complex, or both be real")

    def judge_as(given: Operands, result: Array) -> Judgement:
        return judge_part(as_real(given), interleaved(result), False, ())

    found = judge_as(operands, out)
    k = operands.a.shape[-1]
    reasons = [each for why in found.reasons if (each := _in_complex_terms(why, k))]
    if all(why.code in (*_NOTES, "throughout") for why in reasons):
        reasons = [reason("too-large")]
    where = _halved(found.where, k)
    if found.verdict in ("defect", "inconclusive"):
        for names in (["b"], ["a"], ["a", "b"]):
            conjugated = operands.having({name: np.conj(getattr(operands, name)) for name in names})
            is_closer = survey(as_real(conjugated), interleaved(out)).errors.mean_abs < found.errors.mean_abs / 2
            if is_closer and judge_as(conjugated, out).verdict in HEALTHY:
                found, reasons, where = replace(found, verdict="defect"), [reason("conjugated", names=names)], {}
                break
    if found.element:
        *others, column = found.element.index
        found = replace(found, element=replace(found.element, index=[*others, column // 2]))
        if found.verdict != "rounding":
            reasons = [*reasons, reason("complex-part", imaginary=bool(column % 2))]
    misrounded = min(found.errors.misrounded, out.size)  # it counted the two parts of each element
    return worded(replace(found, where=where, errors=replace(found.errors, misrounded=misrounded)), reasons)


def _in_complex_terms(why: Reason, k: int) -> Reason | None:
    if why.code == "terms" and not why.fields["period"]:
        fields: dict[str, Any] = why.fields | {"ranges": _halved({"k": why.fields["ranges"]}, k)["k"]}
        return Reason(why.code, fields)
    return why if why.code in _KEPT + _KEPT_DOUBTS + _KEPT_FAULTS + _NOTES else None


def _halved(where: Where, k: int) -> Where:
    """The real product has two columns and two k for each of the complex one's, and with a complex alpha K twice."""
    halved = dict(where)
    if "columns" in where:
        halved["columns"] = [[first // 2, last // 2] for first, last in where["columns"]]
    if "k" in where:
        spans = {(first // 2 % k, last // 2 % k) for first, last in where["k"]}
        halved["k"] = [[first, last] for first, last in sorted(spans) if first <= last]
    return halved
