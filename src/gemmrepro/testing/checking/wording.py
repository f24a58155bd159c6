"""A judgement as text, for a terminal or a failed test.

The first line gives the verdict, and says whether the output passes. The labelled lines after it say why, where and
what to do. The evidence and a tolerance come last, for those who read on.
"""

import textwrap
from collections.abc import Mapping

from gemmrepro.judge import wording as judge_wording
from gemmrepro.judge.judgement import Judgement, Tolerance, Where
from gemmrepro.operation.blocks import block_of
from gemmrepro.operation.formats import name_of
from gemmrepro.operation.operands import SIDES, Operands
from gemmrepro.testing.checking.advice import is_note, note
from gemmrepro.testing.checking.examine import Examined
from gemmrepro.testing.checking.next_steps import next_steps
from gemmrepro.testing.checking.product import size
from gemmrepro.testing.checking.reference import reference, widened

WIDTH = 110
_SHOWN_RANGES = 6
_PASTED = ("plan", "tolerance")  # the labels of lines that are never wrapped
_BASES = {
    "replay": "replay: the kernel's arithmetic was repeated on a CPU, and the bits were compared",
    "bound": "bound: a proof of how far full precision can be from the exact product",
    "statistics": "statistics: the error was compared with those of simulated correct kernels",
}


def describe(examined: Examined, strict: bool = False, is_saved: bool = False) -> str:
    """`strict` is as for `Examined.passes`. `is_saved` says that the user has asked for a case already."""
    judgement = examined.judgement
    answer = {
        "cause": _cause(examined),
        "where": places(judgement.where, _extents(examined)),
        "to do": " ".join(next_steps(examined, strict, is_saved)),
    }
    evidence = {
        "product": _product(examined),
        "error": _errors(examined),
        "element": _element(judgement),
        "coverage": judgement.coverage,
        "permitted": {None: "", True: "yes", False: "no"}[judgement.permitted],
        "basis": _BASES.get(judgement.basis or "", ""),
    }
    if judgement.replay:
        evidence["replay"] = judgement.replay.description
        evidence["plan"] = judgement.replay.plan
        evidence["also fits"] = " | ".join(judgement.replay.alternatives)
    if judgement.tolerance:
        evidence |= _tolerance(examined, judgement.tolerance)
    return f"{judgement.verdict}. {_meaning(examined, strict)}\n{labelled(answer)}\n\n{labelled(evidence)}"


def labelled(lines: dict[str, str]) -> str:
    """One indented line for each text that is not empty, behind its label."""
    return "\n".join(_line(label, text) for label, text in lines.items() if text)


def places(where: Where, extents: Mapping[str, int] | None = None) -> str:
    """Such as "k 992 to 999; rows 0 to 63 (all)". It can say "all" of the axes whose length is in `extents`."""
    parts = []
    for axis, ranges in where.items():
        if not ranges:
            continue
        part = f"{axis} {judge_wording.spell_ranges(ranges, _SHOWN_RANGES)}"
        if extents and axis in extents and ranges == [[0, extents[axis] - 1]]:
            part += " (all)"
        parts.append(part)
    return "; ".join(parts)


def _meaning(examined: Examined, strict: bool) -> str:
    judgement = examined.judgement
    if judgement.verdict == "defect":
        return "The output is wrong."
    if judgement.verdict == "inconclusive":
        return "The output does not pass, but nothing proves that the kernel is at fault."
    if judgement.verdict == "rounding":
        return "The output passes: full precision accounts for its error."
    if judgement.permitted is False:
        return "The output fails: it shows lower precision than you allowed."
    if not examined.passes(strict):
        return "The output fails: a strict check passes only full precision."
    if judgement.permitted:
        return "The output passes: a step that you allowed accounts for its error."
    return "The output passes: a step in lower precision accounts for its error."


def _cause(examined: Examined) -> str:
    """The judgement's `cause`, less the advice in it, which is shown under "to do"."""
    sentences = []
    for reason in examined.judgement.reasons:
        if is_note(reason):
            sentences.append(note(reason, examined.spelling).seen)
        elif reason.code != "probe":
            sentences.append(judge_wording.sentence(reason))
    return " ".join(filter(None, sentences))


def _extents(examined: Examined) -> dict[str, int]:
    rows, columns = examined.out.shape[-2:]
    return {"rows": rows, "columns": columns}


def _product(examined: Examined) -> str:
    """All that was taken to be a part of the product, so that the user sees if something was misunderstood."""
    operands, out = examined.operands, examined.out
    (m, k), n = operands.a.shape[-2:], operands.b.shape[-1]
    text = f"{size((m, n, k))} (m x n x k), {_input_formats(operands)}, {name_of(out.dtype)} output"
    if out.ndim > 2 and operands.group_ends is None:
        text = f"{size(out.shape[:-2])} batches of {text}"
    extras = _extras(operands)
    return f"{text}, with {', '.join(extras)}" if extras else text


def _input_formats(operands: Operands) -> str:
    a, b = name_of(operands.a.dtype), name_of(operands.b.dtype)
    return f"{a} inputs" if a == b else f"{a} by {b} inputs"


def _extras(operands: Operands) -> list[str]:
    extras = [name for name in operands.tensors() if name not in SIDES]
    for side in SIDES:
        block = block_of(operands, side)
        if block != (1, 1):
            extras.append(f"blocks of {size(block)} in {side}")
    if operands.activation:
        extras.append(operands.activation)
    return extras


def _errors(examined: Examined) -> str:
    errors = examined.judgement.errors
    sizes = f"max {errors.max_abs:.3g}, mean {errors.mean_abs:.3g}, relative {errors.relative:.3g}"
    misrounded = f"{errors.misrounded:,} of {examined.out.size:,} elements not correctly rounded"
    if errors.non_finite:
        return f"{sizes}, over the finite elements; {errors.non_finite:,} NaN or Inf; {misrounded}"
    return f"{sizes}; {misrounded}"


def _element(judgement: Judgement) -> str:
    element = judgement.element
    if element is None or judgement.verdict == "rounding":
        return ""
    return (
        f"out{element.index} is {element.got:.9g}, but should be {element.exact:.9g}; "
        f"full precision errs by at most {element.allowed:.3g} there"
    )


def _tolerance(examined: Examined, tolerance: Tolerance) -> dict[str, str]:
    exact = reference(examined.operands) if examined.is_as_held else None
    out = widened("out", examined.out.dtype.kind == "c")
    limits = f"atol={tolerance.atol!r}, rtol={tolerance.rtol!r}"
    remarks = [tolerance.misses]
    if examined.judgement.verdict == "reduced-precision":
        remarks.append("It is for full precision, so this output may fail it.")
    if exact is None:
        remarks.append("`exact` stands for the whole operation in fp64, on the dequantised values.")
    return {"tolerance": f"torch.testing.assert_close({out}, {exact or 'exact'}, {limits})", "": " ".join(remarks)}


def _line(label: str, text: str) -> str:
    head = f"  {label:<10} "
    if label in _PASTED:
        return head + text
    return textwrap.fill(text, WIDTH, initial_indent=head, subsequent_indent=" " * len(head), break_on_hyphens=False)
