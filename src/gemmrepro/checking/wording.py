"""A judgement as text, for a terminal or a failed test.

The first line gives the verdict, and says whether the output passes. The labelled lines after it say why, where and
what to do. The evidence and a tolerance come last, for those who read on.
"""

import textwrap
from collections.abc import Mapping

from gemmrepro.checking.advice import Spelling, is_note, note, option
from gemmrepro.checking.examine import Examined
from gemmrepro.checking.product import size
from gemmrepro.core.difference import difference
from gemmrepro.core.formats import name_of
from gemmrepro.judge import wording as judge_wording
from gemmrepro.judge.judgement import Judgement, Reason, Tolerance, Where
from gemmrepro.judge.reference_wording import spell_ranges
from gemmrepro.products.blocks import block_of
from gemmrepro.products.operands import OPERANDS, SIDES, Operands, Side, companions
from gemmrepro.products.simulation.plan import HALF_FORMATS

WIDTH = 110
_SHOWN_RANGES = 6
_PASTED = ("plan", "tolerance")  # the labels of lines that are never wrapped
_BASES = {
    "replay": "replay: the kernel's arithmetic was repeated, and the bits were compared",
    "bound": "bound: a proof of how far full precision can be from the exact product",
    "statistics": "statistics: the error was compared with those of simulated correct kernels",
}
# Reasons that only lead up to a cause, by saying where it is or how sure.
_PREAMBLES = ("in-output", "in-group", "suspected", "right-without", "wrong-without")
_MATMUL_FLAGS = "torch.backends.cuda.matmul"
# Mean errors within this factor of each other are called about equal.
_ABOUT_EQUAL = 1.05
_ACTIVATIONS = {
    "relu": "torch.relu({})",
    "gelu": "torch.nn.functional.gelu({})",
    "gelu-tanh": 'torch.nn.functional.gelu({}, approximate="tanh")',
    "silu": "torch.nn.functional.silu({})",
}
# What each companion does to its matrix, in the order in which they apply.
_DEQUANTISING = {"zero": "({matrix} - {value})", "scale": "({value} * {matrix})", "shift": "({matrix} + {value})"}


def describe(examined: Examined, is_saved: bool = False) -> str:
    """`is_saved` says that the user has asked for a case already."""
    judgement = examined.judgement
    answer = {
        "cause": _cause(examined),
        "where": places(judgement.where, _extents(examined)),
        "to do": " ".join(_next_steps(examined, is_saved)),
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
    return f"{judgement.verdict}. {_meaning(examined)}\n{labelled(answer)}\n\n{labelled(evidence)}"


def as_failure(judgement: Judgement, description: str) -> str:
    """The message of an assertion. pytest's summary has only the start of its first line, so that gives the cause."""
    return f"{judgement.verdict}. {_cause_in_short(judgement)}\n  {'verdict':<10} {description}"


def _cause_in_short(judgement: Judgement) -> str:
    reasons = judgement.reasons
    if judgement.verdict == "reduced-precision":
        format = next((each.fields["format"] for each in reasons if "format" in each.fields), "a narrower format")
        return f"The kernel {', or '.join(judge_wording.doings(judgement.explanations, format))}."
    telling = next((each for each in reasons if each.code not in _PREAMBLES), reasons[0])
    step = telling.fields.get("step")
    if isinstance(step, dict):  # a line of a reference, whose quoted code would push the cause out of sight
        telling = Reason(telling.code, telling.fields | {"step": step | {"code": ""}})
    return _seen(telling, "python")


def labelled(lines: dict[str, str]) -> str:
    """One indented line for each text that is not empty, behind its label."""
    return "\n".join(_line(label, text) for label, text in lines.items() if text)


def places(where: Where, extents: Mapping[str, int] | None = None) -> str:
    """Such as "k 992 to 999; rows 0 to 63 (all)". It can say "all" of the axes whose length is in `extents`."""
    parts = []
    for axis, ranges in where.items():
        if not ranges:
            continue
        part = f"{axis} {spell_ranges(ranges, _SHOWN_RANGES)}"
        if extents and axis in extents and ranges == [[0, extents[axis] - 1]]:
            part += " (all)"
        parts.append(part)
    return "; ".join(parts)


def _meaning(examined: Examined) -> str:
    judgement = examined.judgement
    if judgement.verdict == "defect":
        return "The output is wrong."
    if judgement.verdict == "inconclusive":
        return "The output does not pass, but nothing proves that the kernel is at fault."
    if judgement.verdict == "rounding":
        return "The output passes: full precision accounts for its error."
    if examined.decision == "fail" and examined.strict:
        return "The output fails: a strict check passes only full precision."
    if examined.decision == "fail":
        return "The output fails: it shows lower precision than you allowed."
    if judgement.permitted and not examined.strict:
        return "The output passes: a step that you allowed accounts for its error."
    return "The output passes: a step in lower precision accounts for its error."


def _next_steps(examined: Examined, is_saved: bool) -> list[str]:
    """Doubts about the tensors come first, since the verdict changes if one of them is right."""
    judgement = examined.judgement
    notes = [note(reason, examined.spelling) for reason in judgement.reasons if is_note(reason)]
    steps = [each.to_do for each in notes if each.to_do]
    if judgement.verdict == "defect":
        steps += _where_to_look(examined)
        if not is_saved:
            save_case = option("save_case", "DIR", examined.spelling)
            steps.append(f"To report it, give {save_case}, which saves the product as a case that others can run.")
    if judgement.verdict == "reduced-precision":
        steps += _about_narrow_steps(examined)
    if Reason("probe") in judgement.reasons:
        steps.append(judge_wording.sentence(Reason("probe")))
    return steps


def _where_to_look(examined: Examined) -> list[str]:
    where, operands = examined.judgement.where, examined.operands
    rows, columns = examined.out.shape[-2:]
    k_ranges = where.get("k", [])
    # Each group has an end of its own along K.
    is_tail = len(k_ranges) == 1 and k_ranges[0][1] == operands.a.shape[-1] - 1 and operands.group_ends is None
    whole = {"rows": [[0, rows - 1]], "columns": [[0, columns - 1]]}
    is_confined = any(where.get(axis, everything) != everything for axis, everything in whole.items())

    if is_tail:
        return ["Look at how the kernel handles the end of K."]
    if k_ranges:
        return ["Look at how the kernel handles those k."]
    return ["Look at how the kernel handles that part of the output."] if is_confined else []


def _about_narrow_steps(examined: Examined) -> list[str]:
    judgement = examined.judgement
    if judgement.permitted:
        return []
    steps = []
    out_format = name_of(examined.out.dtype)
    if judgement.permitted is None and judgement.explanations:
        kernel = judge_wording.kernel_that(judgement.explanations[:1], out_format)
        allow = option("allow", ",".join(judgement.explanations[0]), examined.spelling)
        steps.append(f"If you know that this is {kernel}, give {allow}, so that any other step fails.")
    if "tf32" in judgement.narrow:
        steps.append(f'To turn TF32 off, set {_MATMUL_FLAGS}.allow_tf32 = False, or input_precision="ieee" in Triton.')
    # An error of that size may as well come from outside any kernel, as it does from an all-reduce.
    is_replayed = judgement.replay is not None and judgement.replay.decisive
    if is_replayed and "partials" in judgement.narrow and out_format in HALF_FORMATS:
        flag = f"{_MATMUL_FLAGS}.allow_{out_format}_reduced_precision_reduction"
        steps.append(f"To forbid narrow partial sums in PyTorch's own kernels, set {flag} = False.")
    return steps


def _cause(examined: Examined) -> str:
    """The judgement's `cause`, less the advice in it, which is shown under "to do"."""
    reasons = [each for each in examined.judgement.reasons if each.code != "probe"]
    return " ".join(filter(None, (_seen(each, examined.spelling) for each in reasons)))


def _seen(reason: Reason, spelling: Spelling) -> str:
    return note(reason, spelling).seen if is_note(reason) else judge_wording.sentence(reason)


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


def error_sizes(judgement: Judgement) -> str:
    errors = judgement.errors
    return f"max {errors.max_abs:.3g}, mean {errors.mean_abs:.3g}, relative {errors.relative:.3g}"


def _errors(examined: Examined) -> str:
    errors = examined.judgement.errors
    sizes = error_sizes(examined.judgement)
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
    exact = _reference(examined.operands) if examined.is_as_held else None
    out = _widened("out", examined.out.dtype.kind == "c")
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


def compare(sides: Mapping[str, Examined]) -> str:
    """Each side was judged against the exact product, so this only puts the two verdicts together."""
    left, right = sides.values()
    gap = difference(left.out, right.out)
    if not gap.differing:
        return f"The two outputs are equal, and their verdict is {left.judgement.verdict}."
    return (
        f"{_blame(sides)} They differ in {gap.differing:,} of {gap.elements:,} elements "
        f"(max {gap.max_diff:.6g}, mean {gap.mean_diff:.6g})."
    )


def _blame(sides: Mapping[str, Examined]) -> str:
    def having(verdict: str) -> list[str]:
        return [name for name, examined in sides.items() if examined.judgement.verdict == verdict]

    wrong, undecided, narrow = having("defect"), having("inconclusive"), having("reduced-precision")
    if len(wrong) == len(sides):
        return "Both are wrong."
    if wrong:
        return f"Of the two outputs, {wrong[0]} is wrong."
    if undecided:
        return f"The evidence cannot tell whether {' or '.join(undecided)} is wrong."
    why = f"{' and '.join(narrow)} took a step in lower precision" if narrow else "they only round differently"
    return f"Neither is wrong: {why}. {_more_accurate(sides)}"


def _more_accurate(sides: Mapping[str, Examined]) -> str:
    errors = {name: examined.judgement.errors.mean_abs for name, examined in sides.items()}
    best, worst = sorted(errors, key=errors.__getitem__)
    figures = f"(mean error {errors[best]:.3g} against {errors[worst]:.3g})"
    if errors[worst] > _ABOUT_EQUAL * errors[best]:
        return f"Of the two, {best} is the more accurate {figures}."
    return f"They are about as accurate {figures}."


def _reference(operands: Operands) -> str | None:
    """The operation as an expression in PyTorch, for a tolerance that is pasted into a test.

    It is in fp64, from tensors that have the operands' names. None if one line cannot say it.
    """
    if operands.group_ends is not None or operands.activation not in (None, *_ACTIVATIONS):
        return None
    given = operands.tensors()

    def times(factor: str, term: str) -> str:
        return f"{_wide(operands, factor)} * {term}" if factor in given else term

    product = f"{_dequantised(operands, 'a')} @ {_dequantised(operands, 'b')}"
    terms = [times("alpha", f"({product})") if "alpha" in given else product]
    if "c" in given:
        terms.append(times("beta", _wide(operands, "c")))
    if "bias" in given:
        terms.append(_wide(operands, "bias"))
    total = " + ".join(terms)
    if operands.activation:
        total = _ACTIVATIONS[operands.activation].format(total)
    return times("scale_out", f"({total})") if "scale_out" in given else total


def _widened(name: str, is_complex: bool) -> str:
    return f"{name}.cdouble()" if is_complex else f"{name}.double()"


def _wide(operands: Operands, name: str) -> str:
    """A single number may be a Python one, which has no methods."""
    tensor = operands.tensors()[name]
    if OPERANDS[name].is_number and tensor.ndim == 0:
        return name
    return _widened(name, "c" in (tensor.dtype.kind, operands.a.dtype.kind, operands.b.dtype.kind))


def _dequantised(operands: Operands, side: Side) -> str:
    given, block = operands.tensors(), block_of(operands, side)
    values = {name: _wide(operands, name) for name in companions(side) if name in given}
    for name in values:
        for axis in (-2, -1):
            extent = given[side].shape[axis]
            if given[name].ndim >= -axis and given[name].shape[axis] not in (1, extent):
                values[name] += f".repeat_interleave({block[axis]}, {axis}).narrow({axis}, 0, {extent})"
    matrix = _wide(operands, side)
    for kind, expression in _DEQUANTISING.items():
        if f"{kind}_{side}" in values:
            matrix = expression.format(matrix=matrix, value=values[f"{kind}_{side}"])
    return matrix
