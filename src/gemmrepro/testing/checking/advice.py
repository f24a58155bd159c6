"""Everything that is said about the user's own tensors and options. Each is a code with fields, and is worded here."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from gemmrepro.errors import InputError
from gemmrepro.judge.judgement import Judgement, Reason
from gemmrepro.simulation.steps import Narrow

Spelling = Literal["python", "command line"]

# `{give[name]}` is an option, and `{give[name]:value}` is one with its value.
_SENTENCES = {
    # Tensors that are not a product.
    "missing": "`{role}` is missing{among}; {save} it under that name, or give it with {give[role]}",
    "packed-weight": "`{name}` looks like packed weights; say how with {give[packing]}, as in {give[packing]:gptq}",
    "unknown-format": "`{role}` is {found}, which is no format of a product; "
    "if it holds the bits of another, name that with {give[dtype]} or {give[out_dtype]}",
    "four-bit-codes": "NumPy did not store the format of `{role}`, and it looks like one of 4 bits; "
    "name it, as in {give[format]:{role}=uint4} or {give[format]:{role}=e2m1}",
    "b-transposed": "{shapes}; it looks transposed: give it as `weight` ({give[weight]}), or {save} `b.mT`",
    "weight-transposed": "{shapes}; it looks transposed: give it as `b` ({give[b]})",
    "a-transposed": "{shapes}; `a` looks transposed: {save} `a.mT`",
    "packed-shape": "{shapes}; if one of them is packed, say how with {give[packing]}",
    "out-transposed": "{shapes}; it looks transposed: {save} `out.mT`",
    "out-gated": "{shapes}; if half the columns gate the others, give {give[activation]:silu-mul}",
    "out-grouped": "{shapes}; if `b` holds one matrix per group of rows, "
    "give {give[group_ends]} or {give[group_sizes]}",
    "other-call": "{shapes}; {save} them all from the same call",
    "beta-without-c": "there is a `beta` and no `c`; {save} `c` as it was before the call",
    "swizzled-shape": "{problem}. If the scales are in cuBLAS's tiles, give {give[swizzled]:True}",
    # Other readings of the tensors, under which the output is healthy.
    "square-b": "`out` is right if the square `b` is transposed. "
    "If so, give a `b` that is stored n x k as `weight` ({give[weight]}), and one stored k x n as `b`.",
    "square-a": "`out` is right if the square `a` is transposed. If so, {save} `a.mT`.",
    "square-out": "The square `out` is right once transposed. If it is column-major, {save} `out.mT`.",
    "autocast": "`out` is right for inputs cast to {format}, as under autocast. "
    "If they were, give {give[dtype]:{format}}.",
    "widened-fp8": "The inputs fit e4m3, and `out` is right for an fp8 call. If it was one, give {give[dtype]:e4m3}.",
    "input-bits": "`out` is right if these integers are the bits of {format}. If so, give {give[dtype]:{format}}.",
    "output-bits": "`out` is right if its integers are the bits of {format}. If so, give {give[out_dtype]:{format}}.",
    "other-format": "NumPy did not store the format of {names}, and `out` is right if it is {format}. "
    "If so, give {give[format]:{first}={format}}.",
    "scale-axis-b": "`scale_b` fits both ways round, and `out` is right if it lies as an n x k weight does. "
    "If so, give it as `weight_scale` ({give[weight_scale]}).",
    "scale-axis-a": "`scale_a` fits both ways round, and `out` is right if it has one value per row. "
    "If so, {save} it as m x 1.",
    "scale-applied": "`out` is right without `weight_scale`. If the weight is dequantised already, leave that out.",
    "even-blocks": "`out` is right if the blocks of `{side}` are {block}. If so, give {give[role]:{block}}.",
    "swizzled-scales": "`out` is right if the scales are read in the layout of cuBLAS's 128 x 4 tiles. "
    "If they are stored so, give {give[swizzled]:True}.",
    "gptq-version": "The zero points are off by one: `out` is right if they are read as {packing} stores them. "
    "If the checkpoint is of that version, give {give[packing]:{packing}}.",
    "gptq-wrap": "`out` is right if a zero point that is stored as {stored} stands for 0, and not for one more. "
    "Version 1 of GPTQ cannot store 0, and kernels differ here; store the zero points for {give[packing]:gptq-v2}.",
    "activation": "`out` is a correct product followed by {activation}. "
    "If the call applied that, give {give[activation]:{activation}}.",
    "quantised-input": "`out` is right for a kernel that quantises `a` to 8 bits itself. "
    "If this one does, give {give[allow]:quantised-inputs}.",
    # Signs that something was left out.
    "near-activation": "`out` is far closer to {activation} of the product than to the product, though not right. "
    "If the call applied that, give {give[activation]:{activation}} to learn where it is wrong.",
    "forgotten-bias": "`out` is the product plus one number per column, as from a bias. "
    "If the call had one, give `bias`.",
    "forgotten-scales": "`out` is the product times scales. If the call had them, give `scale_a` and `scale_b`.",
    "unused-tensors": "{names} went unused, and may be a part of the product. If so, give it with {give[role]}, "
    "or name the weights' {give[packing]}.",
    "unquantised-input": "`input_scale` went unused, since `a` is not quantised. If the call quantises it, "
    "{save} the quantised `a`, or give {give[allow]:quantised-inputs}.",
    "as-given": "If the tensors are just as the call had them, the fault is in the call: give {give[as_given]:True}.",
    # Notes on a verdict that stands.
    "short-sizes": "The groups' sizes, as the caller gave them, add up to only {total}.",
    "maybe-bias": "If the call added a bias, give `bias`.",
    "maybe-scales": "If the call had scales, give `scale_a` and `scale_b`.",
    "maybe-axis": "`scale_b` was taken to lie as a k x n `b` does; one that lies as `weight` does is `weight_scale`.",
    "maybe-format": "NumPy did not store the format of {names}, which was read as e4m3; "
    "name another with {give[format]}.",
    "maybe-packing": "The weights were read as {packing}. If a kernel has repacked them, {save} the checkpoint's.",
    "maybe-widened": "If `out` was {narrow} before it became {stored}, give {give[out_dtype]:{narrow}}.",
    "assumed-widened": "`out` is {stored} but holds only {narrow} values, and was judged as {narrow}; "
    "if the call's output was {stored}, give {give[out_dtype]:{stored}}.",
    "assumed-bits": "`out` is {stored} as the inputs are, and was likewise read as the bits of {format}; "
    "if it is not, give {give[out_dtype]}.",
    "not-linear": "Its output is not `x @ weight.T + bias`. If it should be, give linear=[{module}].",
    "no-case": "No case was written: {problem}.",
    "not-allowed": "That breaks the promise of {promise}: it takes a kernel that {deeds}. "
    "If that is meant, give {give[allow]:{needed}}.",
}

_DEEDS: dict[Narrow, str] = {
    "tf32": "cuts fp32 inputs to TF32",
    "fp8-accumulator": "sums in the short accumulator of fp8 tensor cores",
    "partials": "rounds partial sums to a narrow format",
    "accumulator": "keeps its running sum in a narrow format",
    "bias": "rounds the sum before it adds the bias",
    "products": "rounds each product before it adds it",
    "split-inputs": "splits fp32 inputs into narrower pieces",
    "dequantised": "rounds dequantised values to 16 bits",
    "truncation": "cuts the result toward zero",
    "cast-inputs": "casts its inputs to 16 bits",
    "quantised-inputs": "quantises its inputs to 8 bits",
}


class Mistake(InputError):
    """Bad input whose remedy is an option. As text it is spelled for Python."""

    def __init__(self, code: str, **fields: Any) -> None:
        self.reason = Reason(code, fields)
        super().__init__(sentence(self.reason, "python"))

    def __reduce__(self) -> tuple[Any, ...]:
        """So that it can cross from one process to another."""
        return InputError, self.args


def spelled(error: InputError, spelling: Spelling) -> str:
    return sentence(error.reason, spelling) if isinstance(error, Mistake) else str(error)


def noted(judgement: Judgement, notes: list[Reason], spelling: Spelling) -> Judgement:
    if not notes:  # so that nothing of a deferred judgement is read
        return judgement
    sentences = [judgement.cause, *(sentence(note, spelling) for note in notes)]
    return replace(judgement, cause=" ".join(filter(None, sentences)), reasons=[*judgement.reasons, *notes])


def sentence(reason: Reason, spelling: Spelling) -> str:
    fields = dict(reason.fields)
    if "names" in fields:
        fields |= {"names": " and ".join(f"`{name}`" for name in fields["names"]), "first": fields["names"][0]}
    if "block" in fields:
        fields["block"] = ",".join(map(str, fields["block"]))
    if reason.code == "not-allowed":
        fields = _broken_promise(**fields)
    save = "pass" if spelling == "python" else "save"
    return _SENTENCES[reason.code].format(give=_Options(spelling, fields.get("role", "")), save=save, **fields)


def _broken_promise(allowed: list[Narrow], explanations: list[list[Narrow]]) -> dict[str, str]:
    lacking = dict.fromkeys(" and ".join(_DEEDS[step] for step in steps) for steps in explanations)
    return {
        "promise": f"no narrow step but {', '.join(allowed)}" if allowed else "full precision",
        "deeds": ", or that ".join(lacking),
        "needed": ",".join([*allowed, *explanations[0]]),
    }


@dataclass(frozen=True)
class _Options:
    spelling: Spelling
    role: str  # what `give[role]` stands for

    def __getitem__(self, name: str) -> "_Option":
        return _Option(self.role if name == "role" else name, self.spelling)


@dataclass(frozen=True)
class _Option:
    name: str
    spelling: Spelling

    def __format__(self, value: str) -> str:
        if self.spelling == "command line":
            flag = "--" + self.name.replace("_", "-")
            return flag if value in ("", "True") else f"{flag} {value}"
        if not value:
            return f"{self.name}="
        if self.name == "allow":
            return f"allow={value.split(',')}"
        if self.name in ("block_a", "block_b"):
            return f"{self.name}=({value})"
        return f"{self.name}=True" if value == "True" else f'{self.name}="{value}"'
