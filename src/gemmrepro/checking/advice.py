"""Everything that is said about the user's own tensors and options. Each is a code with fields, and is worded here.

The same advice is spelled differently in Python and on the command line. So in the texts below, `{give[name]}` stands
for an option, `{give[name]:value}` for one with its value, and `{save}` for "pass" or "save".
"""

import shlex
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from gemmrepro.errors import InputError
from gemmrepro.judge.judgement import Judgement, Reason
from gemmrepro.judge.steps import Narrow
from gemmrepro.judge.wording import kernel_that

Spelling = Literal["python", "command line"]


class Remark(NamedTuple):
    """A remark beside a verdict. Either half may be empty."""

    seen: str
    to_do: str


# Errors, for tensors that do not make a product.
_MISTAKES = {
    "missing": "`{role}` is missing{among}; {save} it under that name, or give it with {give[role]}",
    "packed-weight": "`{name}` looks like packed weights; say how they are packed, as in {give[packing]:gptq}",
    "attention": "`{query}`, `{key}` and `{value}` look like the inputs of attention, which is no single matrix "
    "product, so it cannot be judged as a whole. To judge one of its products, {save} that product's own output. "
    "For the scores before the softmax, give `{query}` as `a`, `{key}` as `weight`, their scale as `alpha`, "
    "and {give[ignore]:{value}}",
    "routed-experts": "`{name}` sends each row to its experts, and a routed product cannot be judged as it is. "
    "To judge the experts' product, sort the rows of `a` and `out` by expert, with a row for each choice of an expert. "
    "Then give {give[group_sizes]}, and any routing weights as a column `scale_out`",
    "unknown-format": "`{role}` is {found}, which is not a number format that a product can have; "
    "if it holds the bits of another format, name that with {give[dtype]} or {give[out_dtype]}",
    "four-bit-codes": "NumPy did not store the format of `{role}`, and it looks like one of 4 bits; "
    "name it, as in {give[format]:{role}=uint4} or {give[format]:{role}=e2m1}",
    "b-transposed": "{shapes}. It looks transposed: give it as `weight` ({give[weight]}), or {save} `b.mT`",
    "weight-transposed": "{shapes}. It looks transposed: give it as `b` ({give[b]})",
    "a-transposed": "{shapes}. `a` looks transposed: {save} `a.mT`",
    "packed-shape": "{shapes}. If one of them is packed, say how with {give[packing]}",
    "out-transposed": "{shapes}. It looks transposed: {save} `out.mT`",
    "out-gated": "{shapes}. If half the columns gate the others, give {give[activation]:silu-mul}",
    "out-grouped": "{shapes}. If `b` holds one matrix per group of rows, "
    "give {give[group_ends]} or {give[group_sizes]}",
    "other-call": "{shapes}. Check that they all come from the same call",
    "beta-without-c": "there is a `beta`, but no `c` for it to multiply; {save} `c` as it was before the call",
    "swizzled-shape": "{problem}. If the scales are in cuBLAS's tiles, give {give[swizzled]:True}",
}

_NOTES = {
    # Other readings of the tensors. `{right}` says whether the output is then right, or only far closer.
    "widened-output": Remark(
        "`out` is {stored} but holds only {narrow} values, and it is right for a call that returns {narrow}.",
        "If the call returned {narrow}, give {give[out_dtype]:{narrow}}.",
    ),
    "widened-inputs": Remark(
        "The inputs are saved in a wider format but hold only {format} values, and `out` is right for a {format} call.",
        "If the call's inputs were {format}, give {give[dtype]:{format}}.",
    ),
    "swapped-nibbles": Remark(
        "`out` is {right} if the two codes in each byte of `{name}` change places.",
        "If they are stored in that order, swap the halves of each byte before you {save} it.",
    ),
    "intel-int4": Remark(
        "`out` is {right} if each byte of `{name}` has its first code in the low half, as on Intel's GPUs.",
        "If it is stored so, {save} it as int32 of n x k/8.",
    ),
    "square-b": Remark(
        "`out` is {right} if the square `b` is transposed.",
        "If `b` is stored n x k, give it as `weight` ({give[weight]}). If it is stored k x n, give it as `b`.",
    ),
    "square-a": Remark("`out` is {right} if the square `a` is transposed.", "If `a` is stored k x m, {save} `a.mT`."),
    "square-out": Remark("The square `out` is {right} once transposed.", "If it is column-major, {save} `out.mT`."),
    "autocast": Remark(
        "`out` is right for inputs that were cast to {format} before the call, or by autocast.",
        "If they were cast, give {give[dtype]:{format}}.",
    ),
    "widened-fp8": Remark(
        "The inputs fit e4m3, and `out` is right for an fp8 call.", "If the call was in fp8, give {give[dtype]:e4m3}."
    ),
    "input-bits": Remark(
        "`out` is right if these integers are the bits of {format}.", "If they are, give {give[dtype]:{format}}."
    ),
    "output-bits": Remark(
        "`out` is right if its integers are the bits of {format}.", "If they are, give {give[out_dtype]:{format}}."
    ),
    "other-format": Remark(
        "NumPy did not store the format of {names}, and `out` is {right} if it is {format}.",
        "If that is the format, give {give[format]:{first}={format}}.",
    ),
    "scale-axis-b": Remark(
        "`scale_b` fits both ways round, and `out` is {right} if it is laid out like an n x k weight.",
        "If it is laid out so, give it as `weight_scale` ({give[weight_scale]}).",
    ),
    "scale-axis-a": Remark(
        "`scale_a` fits both ways round, and `out` is {right} if it has one value per row.",
        "If it has one value per row, {save} it as m x 1.",
    ),
    "scale-applied": Remark(
        "`out` is {right} without `weight_scale`.", "If the weight is dequantised already, leave `weight_scale` out."
    ),
    "even-blocks": Remark(
        "`out` is {right} if the blocks of `{side}` that share a scale are {block}.",
        "If they are, give {give[role]:{block}}.",
    ),
    "swizzled-scales": Remark(
        "`out` is {right} if the scales are read in the layout of cuBLAS's 128 x 4 tiles.",
        "If they are stored so, give {give[swizzled]:True}.",
    ),
    "gptq-version": Remark(
        "The zero points are off by one: `out` is {right} if they are read as {packing} stores them.",
        "If the checkpoint is of that version, give {give[packing]:{packing}}.",
    ),
    "gptq-wrap": Remark(
        "Version 1 of GPTQ cannot store a zero point of 0, and kernels differ in what they make of one. "
        "`out` is {right} if it is read as {packing} reads it.",
        "If the weights were made for that reading, give {give[packing]:{packing}}.",
    ),
    "activation": Remark(
        "`out` is a correct product followed by {activation}.",
        "If the call applied that, give {give[activation]:{activation}}.",
    ),
    "quantised-input": Remark(
        "The error follows that of a kernel that quantises `a` to 8 bits itself.",
        "If you know that this kernel does so, give {give[allow]:quantised-inputs}.",
    ),
    # Signs that something was left out.
    "near-activation": Remark(
        "`out` is far closer to {activation} of the product than to the product itself, though it is still not right.",
        "If the call applied {activation}, give {give[activation]:{activation}} to learn where it is wrong.",
    ),
    "forgotten-bias": Remark(
        "`out` is the product plus one number per column, as from a bias.", "If the call had a bias, give `bias`."
    ),
    "forgotten-scales": Remark(
        "`out` is the product times some scales.", "If the call had scales, give `scale_a` and `scale_b`."
    ),
    "maybe-quantised": Remark(
        "The error is as large as that of a kernel that quantises `a` itself, but a fault could be too.",
        "If this kernel quantises `a`, {save} the quantised `a` with its scales.",
    ),
    "repacked": Remark(
        "The weights were read as {packing}, and `out` has only its size in common with their product.",
        "If a kernel has repacked them, {save} the checkpoint's own.",
    ),
    "right-without": Remark("`out` is right for the tensors that were used.", ""),
    "wrong-without": Remark("`out` does not pass for the tensors that were used.", ""),
    "unused-tensors": Remark(
        "{names} went unused, and may be a part of the call.",
        "If the call adds something that is made from such a tensor, give that term as `c`. "
        "If the call makes no use of it, give {give[ignore]:{ignored}}.",
    ),
    "unused-operand": Remark(
        "{names} went unused, and may be a part of the call.",
        "If the call used such a tensor, give it with {give[role]}, or name the weights' {give[packing]}. "
        "If the call makes no use of it, give {give[ignore]:{ignored}}.",
    ),
    "unquantised-input": Remark(
        "{names} went unused, since `a` is not quantised.", "If the call quantises `a`, {save} the quantised `a`."
    ),
    "as-given": Remark(
        "", "If the tensors are just as the call had them, the fault is in the call: give {give[as_given]:True}."
    ),
    # Notes on a verdict that stands.
    "short-sizes": Remark("The groups' sizes, as the caller gave them, add up to only {total}.", ""),
    "maybe-bias": Remark("", "If the call added a bias, give `bias`."),
    "maybe-scales": Remark("", "If the call had scales, give `scale_a` and `scale_b`."),
    "maybe-axis": Remark(
        "`scale_b` was taken to be laid out like a k x n `b`.",
        "If it is laid out like an n x k weight, give it as `weight_scale`.",
    ),
    "maybe-format": Remark(
        "NumPy did not store the format of {names}, which was read as e4m3.",
        "If it has another format, name that with {give[format]}.",
    ),
    "set-aside": Remark("{names} went unused, and seemed to be no part of this call.", ""),
    "maybe-cast": Remark("", "If the inputs were not fp64 in the call, name their format with {give[dtype]}."),
    "maybe-widened": Remark("", "If `out` was {narrow} before it became {stored}, give {give[out_dtype]:{narrow}}."),
    "assumed-widened": Remark(
        "`out` is {stored} but holds only {narrow} values, so it was judged as {narrow}.",
        "If the call's output really was {stored}, give {give[out_dtype]:{stored}}.",
    ),
    "assumed-bits": Remark(
        "`out` is {stored} as the inputs are, so it too was read as the bits of {format}.",
        "If it has another format, name that with {give[out_dtype]}.",
    ),
    "not-linear": Remark("Its output is not `x @ weight.T + bias`.", "If it should be, give linear=[{module}]."),
    "no-case": Remark("No case was written: {problem}.", ""),
    "not-allowed": Remark(
        "That breaks the promise of {promise}.", "If you know that this is {kernel}, give {give[allow]:{needed}}."
    ),
    "not-strict": Remark(
        "", "If you know that this is {kernel}, give {give[allow]:{needed}} in place of {give[strict]:True}."
    ),
    "may-allow": Remark("", "If you know that this is {kernel}, give {give[allow]:{needed}}."),
}
_SHOWN_NAMES = 4


class Mistake(InputError):
    """Bad input whose remedy is an option. As text it is spelled for Python."""

    def __init__(self, code: str, **fields: Any) -> None:
        self.reason = Reason(code, fields)
        super().__init__(spelled(self, "python"))

    def __reduce__(self) -> tuple[Any, ...]:
        """So that it can cross from one process to another."""
        return InputError, self.args


def spelled(error: InputError, spelling: Spelling) -> str:
    if not isinstance(error, Mistake):
        return str(error)
    return _filled(_MISTAKES[error.reason.code], error.reason, spelling)


def noted(judgement: Judgement, notes: list[Reason], spelling: Spelling) -> Judgement:
    """The judgement with these notes at the end of its reasons, and of its cause."""
    if not notes:  # so that nothing of a deferred judgement is read
        return judgement
    sentences = [judgement.cause, *(sentence(each, spelling) for each in notes)]
    return replace(judgement, cause=" ".join(filter(None, sentences)), reasons=[*judgement.reasons, *notes])


def is_note(reason: Reason) -> bool:
    """Whether it is worded here, and not by the judge."""
    return reason.code in _NOTES


def note(reason: Reason, spelling: Spelling) -> Remark:
    return Remark(*(_filled(half, reason, spelling) for half in _NOTES[reason.code]))


def sentence(reason: Reason, spelling: Spelling) -> str:
    """Both halves of a note."""
    return " ".join(filter(None, note(reason, spelling)))


def option(name: str, value: str, spelling: Spelling) -> str:
    """Such as `--out-dtype bf16` or `out_dtype="bf16"`. With no value, it is the option's name alone."""
    if spelling == "command line":
        flag = "--" + name.replace("_", "-")
        return flag if value in ("", "True") else f"{flag} {shlex.quote(value)}"
    if name in ("allow", "ignore") and value:
        return "allow=[]" if (name, value) == ("allow", "none") else f"{name}={value.split(',')}"
    if name in ("block_a", "block_b") and value:
        return f"{name}=({value})"
    return f"{name}={value}" if value in ("", "True") else f'{name}="{value}"'


def _filled(text: str, reason: Reason, spelling: Spelling) -> str:
    fields = dict(reason.fields)
    if "names" in fields:
        names = fields["names"]
        ignored = ",".join(names) if len(names) <= _SHOWN_NAMES else "*"
        fields |= {"names": _listed(names), "first": names[0], "ignored": ignored}
    fields["right"] = "right" if fields.get("is_right", True) else "still wrong, but far closer,"
    if "block" in fields:
        fields["block"] = ",".join(map(str, fields["block"]))
    if "explanations" in fields:
        fields |= _steps_to_allow(fields.get("allowed", []), fields["explanations"], fields["format"])
    save = "pass" if spelling == "python" else "save"
    return text.format(give=_OptionsByName(spelling, fields.get("role", "")), save=save, **fields)


def _listed(names: list[str]) -> str:
    shown = [f"`{name}`" for name in names[:_SHOWN_NAMES]]
    if len(names) > _SHOWN_NAMES:
        shown.append(f"{len(names) - _SHOWN_NAMES:,} more")
    *first, last = shown
    return f"{', '.join(first)} and {last}" if first else last


def _steps_to_allow(allowed: list[Narrow], explanations: list[list[Narrow]], out_format: str) -> dict[str, str]:
    """Each of `explanations` is some steps that would have to be allowed too. The first needs the fewest."""
    return {
        "promise": f"no narrow step but {', '.join(allowed)}" if allowed else "full precision",
        "kernel": kernel_that(explanations[:1], out_format),
        "needed": ",".join([*allowed, *explanations[0]]),
    }


@dataclass(frozen=True)
class _OptionsByName:
    """What `give` is in a text."""

    spelling: Spelling
    role: str  # what `give[role]` stands for

    def __getitem__(self, name: str) -> "_SpelledOption":
        return _SpelledOption(self.role if name == "role" else name, self.spelling)


@dataclass(frozen=True)
class _SpelledOption:
    name: str
    spelling: Spelling

    def __format__(self, value: str) -> str:
        return option(self.name, value, self.spelling)
