"""The sentence for each reason that the judge can give. No other module words a cause.

These sentences are read by people who have never seen gemmrepro: in a failed test, in a report, or in a ticket. So each
has to stand alone. Sizes and indices have no thousands separator, so that they can be searched for and pasted.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gemmrepro.judge.judgement import Judgement, Reason
from gemmrepro.judge.reference_wording import SENTENCES as _ABOUT_REFERENCES
from gemmrepro.judge.reference_wording import Ranges, spell_ranges
from gemmrepro.judge.steps import NARROW_STEPS

_SINGULAR = {"batches": "batch", "rows": "row", "columns": "column", "k": "k"}
_LEAST_DIGITS = 3

# Each completes "a kernel that ...".
_STEPS = {
    "tf32": "shortens its fp32 inputs to TF32",
    "fp8-accumulator": "adds in the short accumulator of fp8 tensor cores",
    "partials": "rounds partial sums to {format}",
    "accumulator": "keeps its accumulator in {format}",
    "bias": "rounds the sum to {format} before its bias, C or activation",
    "products": "rounds each product before it adds it",
    "split-inputs": "splits its fp32 inputs into narrower pieces",
    "dequantised": "rounds dequantised values to 16 bits",
    "truncation": "cuts the result toward zero",
    "stochastic": "rounds the result up or down at random",
    "subnormals": "flushes subnormal numbers to zero",
    "scalars": "rounds alpha or beta to {format}",
    "cast-inputs": "casts its inputs to a narrower format",
    "quantised-inputs": "quantises its inputs to 8 bits",
    "intermediates": "rounds intermediate values to {format}",
}
_ROUNDINGS = {
    "tf32": "were rounded to TF32",
    "tf32-away": "were rounded to TF32",
    "tf32-cut": "were cut to TF32, not rounded",
    "fp16": "were cast to fp16",
    "bf16": "were cast to bf16",
}
_DIFFERENCES = {
    "louder": "The error is larger than any usual kernel makes on these inputs, but not by enough to prove a fault.",
    "uneven": "Some elements are much further off than the rest, which is not how a correct kernel errs.",
    "structured": "The error is as small as a correct kernel's, but it leans one way, and a correct kernel's does not.",
}
_MISREADINGS = {
    "ignored": "The kernel ignored {name}: it was not applied.",
    "inverted": "The kernel divides by {name} where it should multiply.",
    "negated": "The kernel applied {name} with the wrong sign.",
    "off-by": "The zero points in {name} are off by {amount:+d}.",
    "first-only": "The first entry of {name} was used in place of all the others along {along}.",
    "shifted": "The entries of {name} are shifted by one along {along}: entry i{step:+d} was used in place of entry i.",
    "stale": "The last block along k, number {block}, was given the {name} of the block before it.",
    "coarser": "Each run of {span} k was given the {name} of its first {block}, so every k with "
    "k % {span} >= {block} is wrongly scaled.",
    "transposed": "The kernel read {name} in the wrong layout, with its two axes' strides exchanged.",
    "padded": "The kernel read {name} in the wrong layout, as if its blocks along k were padded to a multiple of 4.",
    "swizzled": "The kernel read {name} in the wrong layout, as if it were swizzled into tiles of 128 x 4.",
    "unswizzled": "The kernel read {name} in the wrong layout: it was swizzled into tiles of 128 x 4, "
    "and read as if it were not.",
}
_NAMED_FACTORS: dict[float, str] = {0: "missing", 2: "added twice", -1: "negated"}


def worded(judgement: Judgement, reasons: list[Reason], coverage: Reason | None = None) -> Judgement:
    """The judgement with these reasons, and with `cause`, `narrow` and `coverage` filled in to match."""
    narrow = []
    if judgement.verdict == "reduced-precision":
        taken = {step for explanation in judgement.explanations for step in explanation}
        narrow = [step for step in NARROW_STEPS if step in taken]
    return replace(
        judgement,
        reasons=reasons,
        cause=" ".join(map(sentence, reasons)),
        narrow=narrow,
        coverage=sentence(coverage) if coverage else "",
    )


def sentence(why: Reason) -> str:
    words = _SENTENCES[why.code]
    if isinstance(words, str):
        return words.format(**why.fields)
    return words(**why.fields)


def kernel_that(explanations: Sequence[Sequence[str]], format: str) -> str:
    """Such as "a kernel that rounds partial sums to bf16, or that keeps its accumulator in bf16"."""
    return "a kernel that " + ", or that ".join(doings(explanations, format))


def doings(explanations: Sequence[Sequence[str]], format: str) -> list[str]:
    """What a kernel does under each explanation, such as "rounds partial sums to bf16"."""
    return [" and ".join(_STEPS[step].format(format=format) for step in steps) for steps in explanations]


def _period(name: str, period: int, start: int, end: int) -> str:
    """The condition start <= name % period < end, without the parts that always hold."""
    residue = f"{name} % {period}"
    if end - start == 1:
        return f"{residue} == {start}"
    if start == 0:
        return f"{residue} < {end}"
    if end == period:
        return f"{residue} >= {start}"
    return f"{start} <= {residue} < {end}"


def _lines(
    axis: str, ranges: Ranges = (), count: int = 0, extent: int = 0, most: dict[str, int] | None = None, **period: int
) -> str:
    """Some rows, columns or batches: by their period, by the period that `most` of them have, or by their ranges."""
    if period:
        return f"{axis} with {_period(_SINGULAR[axis], **period)}"
    if most:
        pattern = _period(_SINGULAR[axis], most["period"], most["start"], most["end"])
        return f"{count} of {extent} {axis} ({most['count']} of them with {pattern})"
    if not ranges:
        return f"{count} of {extent} {axis}"
    is_one_line = len(ranges) == 1 and ranges[0][0] == ranges[0][1]
    return f"{_SINGULAR[axis] if is_one_line else axis} {spell_ranges(ranges)}"


def _place(count: int, size: int, places: list[dict[str, Any]]) -> str:
    shown = f"The error shows in {count:,} of {size:,} elements"
    if not places:
        return f"{shown}."
    return f"{shown}, in {' and '.join(_lines(**place) for place in places)}."


def _multiplied(factor: float) -> str:
    return _NAMED_FACTORS.get(factor, f"multiplied by {factor:.3g}")


def _terms(ranges: Ranges, factor: float, period: dict[str, int] | None) -> str:
    which = f"every k with {_period('k', **period)}" if period else f"k = {spell_ranges(ranges)}"
    return f"The terms for {which} are {_multiplied(factor)}."


def _equal_terms(count: int, k: int) -> str:
    """`count` is negative for terms that were lost."""
    verb = "is" if abs(count) == 1 else "are"
    fate = "missing" if count < 0 else "added twice"
    return f"{abs(count)} of the {k} terms {verb} {fate}. All terms are equal here, so the output cannot tell which k."


def _gain(part: str, factor: float) -> str:
    # A factor such as 1.00042 needs more digits, to show how it differs from 1.
    digits = _LEAST_DIGITS
    if factor != 1:
        digits = max(digits, 2 - math.floor(math.log10(abs(factor - 1))))
    shown = f"{factor:.{digits}g}"
    if part == "product" and factor == 0:
        return "The product is left out, so the output holds only what is added to it."
    if part == "product":
        return f"The product is multiplied by {shown} before the rest of the operation."
    if shown == "2":
        return "Elements are twice the right value, as if added to the output twice."
    return f"Elements are {shown} times the right value."


def _addend(name: str, factor: float) -> str:
    subject = "C" if name == "c" else "The bias"
    if factor == 0:
        return f"{subject} is left out."
    if isinstance(factor, int) and factor > 2:
        return f"{subject} is added {factor} times."
    return f"{subject} is {_multiplied(factor)}."


def _replayed(steps: Sequence[str], format: str, extent: str = "in every bit") -> str:
    kernel = kernel_that([steps], format) if steps else "a kernel that works at full precision"
    return f"The output matches, {extent}, a replay of {kernel}."


def _each_line(axes: Sequence[str]) -> str:
    return " and ".join(f"each {_SINGULAR[axis]}" for axis in axes)


def _strides(layouts: dict[str, str]) -> str:
    misread = (f"{name} was read as if it were dense and {layout}" for name, layout in layouts.items())
    return f"Strides were ignored: {' and '.join(misread)}."


def _in_group(group: int, axis: str, start: int, others: int) -> str:
    also = f", and in {others} more" if others else ""
    return (
        f"The error is in group {group}{also}. "
        f"The places that follow are counted from the start of group {group}, which is {_SINGULAR[axis]} {start}."
    )


def _empty_groups(groups: Ranges) -> str:
    is_one = len(groups) == 1 and groups[0][0] == groups[0][1]
    subject = (
        f"Group {groups[0][0]} is empty, so its" if is_one else f"Groups {spell_ranges(groups)} are empty, so their"
    )
    return f"{subject} output should be zero, apart from any bias or C. It is not, as if it was never written."


def _in_no_group(axis: str, first: int, last: int) -> str:
    lines = _lines(axis, [[first, last]])
    if axis == "k":
        fate = "Those terms were left out of the product"
    else:
        fate = "That part of the output is never written by such a call, and was not judged"
    return f"The groups end at {first}, so no group has {lines}. {fate}. If that is not meant, correct group_ends."


_SENTENCES: dict[str, str | Callable[..., str]] = {
    **_ABOUT_REFERENCES,
    # Outputs that pass.
    "empty": "The output is empty.",
    "exact": "Every element is the exact value, rounded once.",
    "within-bound": "Every element is within the rounding error that sums in {accumulator} can have.",
    "like-legal": lambda explanations, format: (
        f"In size and in pattern, the error is like that of {kernel_that(explanations, format)}."
    ),
    "follows-rounding": lambda inputs: f"The inputs {_ROUNDINGS.get(inputs, f'were split as in {inputs}')}.",
    "inside-bound": "Even so, no element errs by more than the worst case for sums in {accumulator}.",
    "replayed": _replayed,
    "window-replayed": lambda steps, format, plan: _replayed(steps, format, "in every bit that was tried"),
    "order-not-shown": (
        "Too few sums tell one order of adding from another here, so the output does not show how the kernel added."
    ),
    "integers-exact": lambda converted: (
        "Every element is the exact value, converted to an integer." if converted else "Every element is exact."
    ),
    "integers-overflow": (
        "The result does not fit in {format}, so the output {overflow}s: it has {got:.0f} where {exact:.0f} is right. "
        "Otherwise it is exact. Use a wider output type."
    ),
    # Outputs that cannot be decided.
    "unlike-legal": lambda difference: _DIFFERENCES[difference],
    "rare-kernel": lambda explanations, format: (
        f"The error is like that of {kernel_that(explanations, format)}. But usual kernels do not err so, and a fault "
        f"could. If you know that the kernel does that, allow {' and '.join(explanations[0])}."
    ),
    "few-values": (
        "The error is larger than a correct kernel's usually is. Some unusual order of narrow sums gives these values, "
        "but they are so few that one would give almost any."
    ),
    "swallowed": lambda name: (
        f"{'C' if name == 'c' else 'The bias'} changes no element then, so the output is also that of a kernel that "
        "leaves it out."
    ),
    "few-sums": (
        "The output has so few distinct sums that lower precision cannot be told from lost terms. Running the kernel "
        "on data whose sums all differ would tell."
    ),
    "other-data": "Running the kernel on data whose sums all differ would tell.",
    "misses-lean": "Some elements are steadily larger or smaller than the arithmetic of the rest would make them.",
    "mostly-in-no-group": (
        "The groups hold only {held} of the {extent} {axis}, so most of the output was not judged. If the rest is "
        "padding, leave it out of the tensors. Otherwise correct group_ends."
    ),
    "suspected": "The error fits the fault that is named next, but it is so small that lower precision could make it.",
    "probe": "Running the kernel on small integers would tell, because nothing can round there.",
    # Faults with no known cause.
    "too-large": "The error is far larger than any correct kernel makes.",
    "keeps-to-lines": "The errors keep to a few rows or columns inside a tile, as rounding errors do not.",
    "lone-errors": "A few elements are several roundings off, although their neighbours show no loss of precision.",
    "integers-differ": "The output differs from the exact product, although integer sums are exact in any order.",
    # Causes.
    "cast": "The fp32 inputs were rounded to {format} before they were multiplied.",
    "cast-overflowed": (
        "A cast of the inputs to fp16 overflowed: elements are Inf or NaN just where an input is too large for fp16."
    ),
    "special-value-lost": "An infinity or a NaN in the inputs did not reach the output as it should.",
    "not-finite": "Elements are NaN or Inf although no sum of these terms overflows: they may never have been written.",
    "zeros": "Elements are exactly zero, as if they were never written.",
    "constant": "Elements all hold {value:.6g}, as if they were never written.",
    "through-format": "The result was rounded to {format} on its way to the output.",
    "terms": _terms,
    "terms-wrong": lambda ranges: (
        f"The error rises and falls with the terms for k = {spell_ranges(ranges)}, and a correct kernel's does not."
    ),
    "equal-terms": _equal_terms,
    "gain": _gain,
    "offset": "Elements are all off by {value:+.3g}.",
    "line-factors": lambda axes: (
        f"The sums are right, but {_each_line(axes)} is multiplied by a wrong factor of its own, as from wrong scales."
    ),
    "line-offsets": lambda axes: f"{_each_line(axes).capitalize()} that is wrong is off by a steady amount of its own.",
    "addend": _addend,
    "beta": lambda times: "C is scaled by beta twice." if times else "C is added without being scaled by beta.",
    "bias-by-row": "The bias is added by row, not by column.",
    "other-activation": lambda given, used: (
        f"The activation is {used}, not {given}." if used else f"The {given} activation was not applied."
    ),
    "strides": _strides,
    "nibbles": "The two 4-bit codes in each byte of {name} are swapped, along {along}.",
    "misread": lambda how, **facts: _MISREADINGS[how].format(**facts),
    "block-scale": lambda name, k: f"The block k = {spell_ranges([k])} has the wrong {name}.",
    "misplaced": lambda axis, line, source: (
        f"Values are in the wrong place: {_SINGULAR[axis]} {line} holds those of {_SINGULAR[axis]} {source}."
    ),
    "conjugated": lambda names: f"The output is the product with {' and '.join(names)} conjugated.",
    "empty-groups": _empty_groups,
    "group-boundary": "The kernel ended group {group} at {used}, but group_ends says {given}.",
    # What is added to a cause.
    "terms-replaced": "That explains only a part of the error, so other values may have been added in their place.",
    "under-noise": "That explains only a part of the error. The rest may be rounding, or the fault may be wider.",
    "past-the-scales": (
        "The kernel may expect the blocks of {name} along k to be padded to a multiple of 4: the wrong {axis} are "
        "just those for which it would then read past the end of {name}."
    ),
    "place": _place,
    "in-part": lambda places: f"That shows in {' and '.join(_lines(**place) for place in places)}.",
    "apart-from-rounding": lambda inputs: f"That is apart from the inputs, which {_ROUNDINGS[inputs]}.",
    "throughout": "The error shows throughout the output.",
    "rest-replays": "A replay gives the rest of the output.",
    "complex-part": lambda imaginary: f"The element that is shown is the {'imaginary' if imaginary else 'real'} part.",
    "in-group": _in_group,
    # What was left out.
    "in-no-group": _in_no_group,
    "only-groups": lambda axis, first, last: (
        f"No group has {_lines(axis, [[first, last]])}, and only the groups were judged."
    ),
    "not-searched": "Every element was judged, but no plan was looked for, since K is above {longest}.",
    "partly-replayed": (
        "Every element was judged, but only some of each row, column and tile were replayed, since the product has "
        "more than {most:.1e} terms. The plan '{plan}' gives every bit of those."
    ),
}
