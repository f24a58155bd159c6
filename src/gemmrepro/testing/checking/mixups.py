"""Slips in saving that look like a defect: the tensors may not be the ones that the call used."""

import re
from contextlib import suppress

import numpy as np

from gemmrepro.errors import InputError
from gemmrepro.judge.exact import exact
from gemmrepro.judge.judgement import HEALTHY, Judgement, Reason
from gemmrepro.judge.verdict import judge
from gemmrepro.operation.formats import Array, is_integer
from gemmrepro.operation.operands import Operands
from gemmrepro.operation.packing.scales import is_quantised
from gemmrepro.testing.checking.given import Given
from gemmrepro.testing.checking.interpretations import activated, has_ambiguous_scale, interpretations
from gemmrepro.testing.checking.patterns import is_widespread, looks_like_bias, looks_scaled
from gemmrepro.testing.checking.sample import sample

# Words in a tensor's name, with the operand that they suggest.
_SUGGESTIVE = {
    **dict.fromkeys(("scale", "scales", "scaling", "descale", "absmax", "sf", "sfa", "sfb", "sa", "sb"), "scale_b"),
    **dict.fromkeys(("zero", "zeros", "qzeros", "zp", "azp"), "zero_b"),
    **dict.fromkeys(("offsets", "masked"), "group_ends"),
    "shift": "shift_b",
    "bias": "bias",
}
_WORDS_FOR_A = {"a", "x", "input", "act", "sfa", "sa", "azp"}

# An activation is taken to have been applied if it leaves less than this share of the error.
_MUCH_CLOSER = 0.25
# At this relative error an output has little to do with the product, as when a format is misread.
_UNRELATED = 0.25


def misunderstanding(given: Given, operands: Operands, out: Array, judgement: Judgement) -> list[Reason]:
    """Why an output that failed may not be the kernel's fault, and what to do then. Empty if nothing suggests so."""
    part, got = sample(operands, out)
    if not got.size:
        return []
    with np.errstate(all="ignore"):
        truth = exact(part)
        if reason := _healthy_interpretation(given, operands, out, truth, got):
            return [reason]
        # What was left out shows everywhere. Tensor cores cut toward zero, which looks like a small scale or bias.
        if judge(part, got.astype(out.dtype), search=False).verdict == "rounding":
            return []
        if _may_quantise_input(operands, out, judgement):
            return [Reason("quantised-input")]
        has_named_terms, has_codes = "k" in judgement.where, is_quantised(operands.a) or is_quantised(operands.b)
        unused = unused_parts(given, operands)
        if unused and is_widespread(got, truth) and (has_codes or not has_named_terms):
            return unused
        if out.dtype.kind == "c":
            return []
        if name := _near_activation(part, got, truth):
            return [Reason("near-activation", {"activation": name})]
        # Lost terms can mimic a bias over a few rows, so where some are named the likeness has to be closer.
        if len(got) < (4 if has_named_terms else 2) or got.shape[1] < 4 or operands.activation:
            return []
        if operands.bias is None and looks_like_bias(got, truth, out.dtype, part.a.shape[-1], has_named_terms):
            return unused or [Reason("forgotten-bias")]
        if _lacks_scales(operands, out) and looks_scaled(got, truth):
            return [Reason("forgotten-scales")]
    return []


def unused_parts(given: Given, operands: Operands) -> list[Reason]:
    """The tensors that went unused although their names suggest an operand."""
    suggested = {name: role for name in given.unused if (role := _suggested_role(name))}
    if operands.bias is not None:
        suggested = {name: role for name, role in suggested.items() if role != "bias"}
    reasons = []
    if suggested:
        reasons.append(Reason("unused-tensors", {"names": list(suggested)[:4], "role": next(iter(suggested.values()))}))
    if "input_scale" in given.roles and not is_quantised(operands.a):
        reasons.append(Reason("unquantised-input"))
    return reasons


def doubts(given: Given, operands: Operands, out: Array, judgement: Judgement) -> list[Reason]:
    """What deserves a word beside a failure, though nothing shows that it is the cause."""
    errors, notes = judgement.errors, unused_parts(given, operands)
    is_spread = errors.misrounded > 0.75 * out.size and "k" not in judgement.where
    # Any error in a single row could be a bias, and an activation hides a bias's pattern.
    hides_bias = out.size == out.shape[-1] > 1 or operands.activation
    if is_spread and hides_bias and operands.bias is None and not errors.non_finite:
        notes.append(Reason("maybe-bias"))
    if errors.relative < _UNRELATED and not errors.non_finite:
        return notes
    if is_spread and _lacks_scales(operands, out) and not errors.non_finite:
        notes.append(Reason("maybe-scales"))
    if has_ambiguous_scale(given, operands):
        notes.append(Reason("maybe-axis"))
    if not is_spread or "too-large" not in (reason.code for reason in judgement.reasons):  # or it has a known cause
        return notes
    if given.guessed:
        notes.append(Reason("maybe-format", {"names": list(given.guessed)}))
    if given.packing:
        notes.append(Reason("maybe-packing", {"packing": given.packing}))
    return notes


def _healthy_interpretation(given: Given, operands: Operands, out: Array, truth: Array, got: Array) -> Reason | None:
    """Only interpretations that bring a sample closer are judged in full, the closest first."""
    error, closer = _distance(got, truth), []
    for interpretation in interpretations(given, operands, out):
        with suppress(InputError):  # its shapes do not fit
            other_part, other_got = sample(interpretation.operands, interpretation.out)
            other_truth = exact(other_part)
            other_error = _distance(other_got, other_truth)
            only_formats = interpretation.operands.a.dtype != operands.a.dtype and np.array_equal(other_truth, truth)
            if only_formats or other_error < error or interpretation.out.dtype != out.dtype:
                closer.append((other_error, interpretation))
    for _, interpretation in sorted(closer, key=lambda pair: pair[0]):
        if judge(interpretation.operands, interpretation.out, search=False).verdict in HEALTHY:
            return interpretation.reason
    return None


def _may_quantise_input(operands: Operands, out: Array, judgement: Judgement) -> bool:
    """Kernels for quantised weights, such as llama.cpp's, often quantise `a` too. The judge has to be told so."""
    has_codes = is_quantised(operands.b) or operands.scale_b is not None
    if is_quantised(operands.a) or not has_codes or judgement.errors.relative > _UNRELATED:
        return False
    again = judge(operands, out, search=False, allow=["quantised-inputs"])
    return again.verdict in HEALTHY and "quantised-inputs" in again.narrow


def _near_activation(part: Operands, got: Array, truth: Array) -> str | None:
    """An output of zeros is close to the ReLU of a negative product, so some of it must be positive too."""
    if part.activation or (got > 0).mean() < 0.1:
        return None
    distances = {other.activation: _distance(got, exact(other)) for other, _ in activated(part)}
    if got.min() == 0:  # every other activation dips below zero
        distances = {"relu": distances["relu"]}
    closest = min(distances, key=distances.__getitem__)
    return closest if distances[closest] < _MUCH_CLOSER * _distance(got, truth) else None


def _distance(got: Array, truth: Array) -> float:
    distance = float(np.abs(got - truth).mean())
    return np.inf if np.isnan(distance) else distance


def _lacks_scales(operands: Operands, out: Array) -> bool:
    """Scales that were given and then misapplied are the kernel's fault."""
    has_scales = operands.tensors().keys() & {"scale_a", "scale_b", "alpha", "scale_out"}
    return not has_scales and operands.b.itemsize == 1 and not is_integer(out.dtype)


def _suggested_role(name: str) -> str | None:
    words = re.findall("[a-z]+", name.lower())
    role = next((_SUGGESTIVE[word] for word in words if word in _SUGGESTIVE), None)
    if role and role.endswith("_b") and _WORDS_FOR_A.intersection(words):
        return role.removesuffix("b") + "a"
    return role
