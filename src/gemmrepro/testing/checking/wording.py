"""A judgement as text, for a terminal or a failed test."""

import textwrap

from gemmrepro.judge.judgement import Tolerance, Where
from gemmrepro.operation.blocks import block_of
from gemmrepro.operation.formats import name_of
from gemmrepro.operation.operands import SIDES, Operands
from gemmrepro.testing.checking.examine import Examined
from gemmrepro.testing.checking.product import size
from gemmrepro.testing.checking.reference import reference, widened


def describe(examined: Examined) -> str:
    """The verdict alone on the first line, then one labelled line for each thing that is known."""
    a, out, judgement = examined.operands.a, examined.out, examined.judgement
    errors, element, tolerance = judgement.errors, judgement.element, judgement.tolerance
    is_batched = out.ndim > 2 and examined.operands.group_ends is None
    batches = f"{size(out.shape[:-2])} batches of " if is_batched else ""
    shape = size((a.shape[-2], examined.operands.b.shape[-1], a.shape[-1]))
    lines = {
        "cause": judgement.cause,
        "where": places(judgement.where),
        "basis": judgement.basis or "",
        "permitted": {None: "", True: "yes", False: "no"}[judgement.permitted],
        "product": f"{batches}{shape} (m x n x k), {_formats(examined)}",
        "with": _extras(examined.operands),
        "error": f"max {errors.max_abs:.3g}, mean {errors.mean_abs:.3g}, relative {errors.relative:.3g}; "
        f"{errors.misrounded:,} of {out.size:,} elements are not the exact value rounded once",
        "coverage": judgement.coverage,
    }
    if element and judgement.verdict != "rounding":
        lines["element"] = (
            f"out{element.index} is {element.got:.9g}, exactly {element.exact:.9g}; "
            f"an error of {element.allowed:.3g} would be allowed"
        )
    if judgement.replay:
        lines["replay"] = f"every bit. {judgement.replay.description}"
        lines["plan"] = judgement.replay.plan
        lines["also fits"] = " | ".join(judgement.replay.alternatives)
    if tolerance:
        lines |= _tolerance(examined, tolerance)
    return f"{judgement.verdict}\n{labelled(lines)}"


def labelled(lines: dict[str, str]) -> str:
    return "\n".join(_line(label, text) for label, text in lines.items() if text)


def places(where: Where) -> str:
    def spans(ranges: list[list[int]]) -> str:
        shown = ", ".join(str(first) if first == last else f"{first} to {last}" for first, last in ranges[:6])
        return shown + (f" and {len(ranges) - 6} more" if len(ranges) > 6 else "")

    return "; ".join(f"{axis} {spans(ranges)}" for axis, ranges in where.items() if ranges)


def _formats(examined: Examined) -> str:
    a, b = name_of(examined.operands.a.dtype), name_of(examined.operands.b.dtype)
    return f"{a if a == b else f'{a} by {b}'} to {name_of(examined.out.dtype)}"


def _extras(operands: Operands) -> str:
    """All that was taken to be a part of the product, so that a misreading shows."""
    parts = [name for name in operands.tensors() if name not in SIDES]
    for side in SIDES:
        if (block := block_of(operands, side)) != (1, 1):
            parts.append(f"blocks of {size(block)} in {side}")
    if operands.activation:
        parts.append(operands.activation)
    return ", ".join(parts)


def _tolerance(examined: Examined, tolerance: Tolerance) -> dict[str, str]:
    exact = reference(examined.operands) if examined.is_as_held else None
    out = widened("out", examined.out.dtype.kind == "c")
    limits = f"atol={tolerance.atol!r}, rtol={tolerance.rtol!r}"
    return {
        "tolerance": f"torch.testing.assert_close({out}, {exact or 'exact'}, {limits})",
        "exact": "" if exact else "stands for the whole operation in fp64, on the dequantised values",
        "it misses": tolerance.misses,
    }


def _line(label: str, text: str) -> str:
    """Lines that are meant to be pasted are not wrapped."""
    head = f"  {label:<10} "
    if label in ("plan", "tolerance"):
        return head + text
    return textwrap.fill(text, 110, initial_indent=head, subsequent_indent=" " * len(head), break_on_hyphens=False)
