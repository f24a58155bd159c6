"""Parts of the call that may have been left out of the product: tensors that went unused, and ones never given.

In the tests of patterns, `got` is a sample of the output and `truth` is the exact product there.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from gemmrepro.checking.given import Given
from gemmrepro.checking.product import fit_output, sample
from gemmrepro.checking.readings import MUCH_CLOSER, activated, distance, has_ambiguous_scale
from gemmrepro.core.formats import Array, DType, finite_part, is_integer, limits, name_of
from gemmrepro.errors import InputError
from gemmrepro.judge.judgement import Judgement, Reason
from gemmrepro.judge.slopes import slope
from gemmrepro.judge.thresholds import LEAST_SLOPE
from gemmrepro.products.exact import exact, quick_exact
from gemmrepro.products.judging.effects import quantising_inputs
from gemmrepro.products.judging.residual import Residual
from gemmrepro.products.judging.verdict import is_rounding
from gemmrepro.products.operands import Operands
from gemmrepro.products.packing.scales import is_quantised
from gemmrepro.products.product import Product

# Words in a tensor's name, with the operand that they suggest.
_SUGGESTIVE = {
    **dict.fromkeys(("scale", "scales", "scaling", "descale", "absmax", "sf", "sfa", "sfb", "sa", "sb"), "scale_b"),
    **dict.fromkeys(("zero", "zeros", "qzeros", "zp", "azp"), "zero_b"),
    **dict.fromkeys(("offsets", "masked"), "group_ends"),
    **dict.fromkeys(("residual", "skip", "addend", "before", "old", "init", "initial", "prev"), "c"),
    **dict.fromkeys(("topk", "routing"), "scale_out"),
    **dict.fromkeys(("multiplier", "factor", "gain"), "alpha"),
    **{name: name for name in ("bias", "alpha", "beta")},
    "shift": "shift_b",
}
_WORDS_FOR_A = {"a", "x", "input", "act", "sfa", "sa", "azp"}
_WORDS_FOR_AN_OUTPUT = {"out", "output", "result", "ref", "reference", "expected", "actual", "golden", "ours", "theirs"}
# The scales with which a kernel may quantise `a` itself. They cancel, so they change the product only by that rounding.
_QUANTISING_SCALES = ("input_scale", "input_global_scale")

# At this relative error an output has little to do with the product, as when a format is misread.
UNRELATED = 0.25
# What was left out shows nearly everywhere: it misrounds at least this share of the elements.
_NEARLY_ALL = 0.75
# An output of zeros is close to the ReLU of a negative product, so at least this share of it must be positive.
_LEAST_POSITIVE = 0.1
# Weights that were read in the wrong order give sums of about the right size, which hardly follow the right ones.
_SAME_SIZE, _FOLLOWS = 2, 0.5

# What an fp32 sum loses for each k, relative to its result. Tensor cores cut toward zero at every step of 4 to 16
# terms, and lose about 2^-24 each time.
_LOSS_PER_TERM = 2.0**-26
_LEAST_LOSS = 2.0**-19
# TF32, 16-bit partial sums and dequantised weights lose less than this.
_NARROW_LOSS = 2.0**-7

# A bias shows as an offset for each column, around which the error scatters. It takes two rows to see that, and a few
# columns. Lost terms can mimic it over a few rows, so where the judge names some it takes more.
_LEAST_ROWS, _LEAST_ROWS_BESIDE_LOST_TERMS, _LEAST_COLUMNS = 2, 4, 4
# Offsets of so many times the scatter are no chance, even beside lost terms or the noise of a narrow step.
_PLAIN_OFFSET = 8
# The product has to vary down a column by so many times the scatter, or a constant output would look like a bias.
_LEAST_VARIATION = 4
# Terms lost from positive data shift all columns alike. A bias differs between them by this share of its size ...
_LEAST_SPREAD = 0.4
# ... or else it is a constant, which is far steadier than any sum of lost terms.
_STEADY_OFFSET = 50

# A factor within this of 1, such as 2, is a kernel's usual mistake. Scales map a format's whole range, and are far off.
_PLAIN_FACTOR = 4
# In binades: how well factors fit, which allows for the rounding of bf16, and how far from 1 scales typically are.
_FACTOR_FIT, _LEAST_SCALING = 0.02, 0.2
# A scale keeps the sign. Only elements near zero can lose it by rounding, and they are less than this share.
_MOST_SIGN_CHANGES = 0.05

_BAND = 64  # rows that are looked at together


class UnusedTensors(NamedTuple):
    """Their names, by what they may be."""

    parts: list[str]  # the call may have used them
    quantising: list[str]  # the call may have quantised `a` with them
    harmless: list[str]  # other layers, other outputs, and counts such as a seed
    are_numbers: bool  # each of the first two kinds is a single number

    def reasons(self) -> list[Reason]:
        reasons = []
        if self.parts:
            role = next(filter(None, map(_suggested_role, self.parts)), "")
            reasons.append(Reason("unused-operand" if role else "unused-tensors", {"names": self.parts, "role": role}))
        if self.quantising:
            reasons.append(Reason("unquantised-input", {"names": self.quantising}))
        if self.harmless:
            reasons.append(Reason("set-aside", {"names": self.harmless}))
        return reasons


def unused_tensors(given: Given, unread: Collection[str], operands: Operands) -> UnusedTensors:
    """`unread` are the roles whose tensors are no part of the operands."""
    tensors = {given.names.get(role, role): given.roles[role] for role in unread} | given.unused
    quantising = [
        given.names.get(role, role)
        for role in unread
        if role in _QUANTISING_SCALES and given.roles[role].size == 1 and not is_quantised(operands.a)
    ]
    harmless = [name for name, tensor in given.unused.items() if _is_harmless(name, tensor, operands)]
    parts = [name for name in tensors if name not in (*quantising, *harmless)]
    are_numbers = all((tensor := tensors[name]) is not None and tensor.size == 1 for name in parts)
    return UnusedTensors(parts, quantising, [*harmless, *given.unrelated], are_numbers)


def _is_harmless(name: str, tensor: Array | None, operands: Operands) -> bool:
    if tensor is None:
        return False
    if not tensor.size:
        return True
    if _suggested_role(name):
        return False
    is_count = tensor.ndim == 0 and tensor.dtype.kind in "iub"
    return is_count or _is_an_output(name, tensor, operands)


def _is_an_output(name: str, tensor: Array, operands: Operands) -> bool:
    """One of the output's shape is another output if it is named so, or if it is close to the product itself."""
    try:
        part, got = sample(operands, fit_output(operands, tensor))
    except InputError:
        return False
    if _WORDS_FOR_AN_OUTPUT.intersection(_words(name)[:1]):  # `out_triton` is one, but `lora_out` is a term
        return True
    with np.errstate(all="ignore"):
        truth = exact(part)
        return bool(got.size and np.median(np.abs(got - truth)) < UNRELATED * np.median(np.abs(truth)))


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower())


def _suggested_role(name: str) -> str | None:
    words = _words(name)
    role = next((_SUGGESTIVE[word] for word in words if word in _SUGGESTIVE), None)
    if role and role.endswith("_b") and _WORDS_FOR_A.intersection(words):
        return role.removesuffix("b") + "a"
    return role


def may_explain(unused: UnusedTensors, operands: Operands, out: Array, judgement: Judgement) -> bool:
    """Whether an output may have failed only because these tensors were left out of the product."""
    if not unused.parts and not unused.quantising:
        return False
    if not _is_written(out):
        return False
    if not unused.are_numbers:
        return True
    # One number changes every element, and it cannot take whole terms out of a sum of plain numbers.
    has_codes = is_quantised(operands.a) or is_quantised(operands.b)
    if "k" in judgement.where and not has_codes:
        return False
    rows, columns = out.shape[-2:]
    whole = {"rows": [[0, rows - 1]], "columns": [[0, columns - 1]]}
    is_everywhere = all(judgement.where.get(axis, everything) == everything for axis, everything in whole.items())
    return is_everywhere or judgement.errors.misrounded > _NEARLY_ALL * out.size


def forgotten(given: Given, operands: Operands, out: Array, judgement: Judgement) -> list[Reason]:
    """What the error's pattern shows to be missing from the tensors of an output that failed. Empty if nothing."""
    part, got = sample(operands, out)
    if not got.size or out.dtype.kind == "c":
        return []
    # What was left out shows everywhere. Tensor cores cut toward zero, which looks like a small scale or bias.
    if is_rounding(part, got.astype(out.dtype)):
        return []
    truth, has_named_terms = exact(part), "k" in judgement.where
    if name := _near_activation(part, got, truth):
        return [Reason("near-activation", {"activation": name})]
    if given.packing and has_no_known_cause(judgement) and _looks_shuffled(got, truth):
        return [Reason("repacked", {"packing": given.packing})]
    least_rows = _LEAST_ROWS_BESIDE_LOST_TERMS if has_named_terms else _LEAST_ROWS
    if len(got) < least_rows or got.shape[1] < _LEAST_COLUMNS or operands.activation:
        return []
    if operands.bias is None and _looks_like_bias(got, truth, out.dtype, part.a.shape[-1], has_named_terms):
        return [Reason("forgotten-bias")]
    if _lacks_scales(operands, out) and _looks_scaled(got, truth):
        return [Reason("forgotten-scales")]
    return []


def follows_quantised_input(operands: Operands, out: Array) -> bool:
    """Whether the error follows that of a kernel which quantises `a` to 8 bits in one of the usual ways."""
    part, got = sample(operands, out)
    residual = Residual(Product.of(part, got.astype(out.dtype)).whole())
    error = finite_part(residual.error / residual.norm)
    slopes = (slope(error, finite_part(each.error / residual.norm)) for each in quantising_inputs(residual))
    return any(each.exceeds(LEAST_SLOPE) for each in slopes)


def doubts(given: Given, operands: Operands, out: Array, judgement: Judgement) -> list[Reason]:
    """What deserves a word beside a failure, though nothing shows that it is the cause."""
    errors, notes = judgement.errors, []
    if not _is_written(out):
        return []
    is_spread = errors.misrounded > _NEARLY_ALL * out.size and "k" not in judgement.where
    is_unexplained = is_spread and has_no_known_cause(judgement)
    # Any error in a single row could be a bias, and an activation hides a bias's pattern.
    hides_bias = out.size == out.shape[-1] > 1 or operands.activation
    if is_unexplained and hides_bias and operands.bias is None and not errors.non_finite:
        notes.append(Reason("maybe-bias"))
    if errors.relative < UNRELATED and not errors.non_finite:
        return notes
    if is_spread and _lacks_scales(operands, out) and not errors.non_finite:
        notes.append(Reason("maybe-scales"))
    if has_ambiguous_scale(given, operands):
        notes.append(Reason("maybe-axis"))
    if is_unexplained and given.guessed:
        notes.append(Reason("maybe-format", {"names": list(given.guessed)}))
    return notes


def _is_written(out: Array) -> bool:
    """Nothing that was left out explains an output that holds only zeros or NaNs."""
    matrices = (out[batch] for batch in np.ndindex(out.shape[:-2]))
    bands = (np.asarray(x[first : first + _BAND]) for x in matrices for first in range(0, len(x), _BAND))
    return any((np.isfinite(band) & (band != 0)).any() for band in bands)


def has_no_known_cause(judgement: Judgement) -> bool:
    return judgement.verdict != "defect" or any(reason.code == "too-large" for reason in judgement.reasons)


def _lacks_scales(operands: Operands, out: Array) -> bool:
    """Scales that were given and then misapplied are the kernel's fault."""
    has_scales = operands.tensors().keys() & {"scale_a", "scale_b", "alpha", "scale_out"}
    return not has_scales and operands.b.itemsize == 1 and not is_integer(out.dtype)


def _near_activation(part: Operands, got: Array, truth: Array) -> str | None:
    if part.activation or (got > 0).mean() < _LEAST_POSITIVE:
        return None
    distances = {other.activation: distance(got, exact(other, quick_exact)) for other, _ in activated(part)}
    if got.min() == 0:  # every other activation dips below zero
        distances = {"relu": distances["relu"]}
    closest = min(distances, key=distances.__getitem__)
    return closest if distances[closest] < MUCH_CLOSER * distance(got, truth) else None


def _correlation(got: Array, truth: Array) -> float:
    return float(np.corrcoef(got.ravel(), truth.ravel())[0, 1]) if got.size > 1 else np.nan


def _looks_shuffled(got: Array, truth: Array) -> bool:
    has_same_size = truth.std() / _SAME_SIZE < got.std() < truth.std() * _SAME_SIZE
    return bool(has_same_size and abs(_correlation(got, truth)) < _FOLLOWS)


def _looks_like_bias(got: Array, truth: Array, out_dtype: DType, k: int, has_named_terms: bool) -> bool:
    """Each column is off by one number, to within rounding."""
    offsets = (got - truth).mean(axis=0)
    typical = np.median(np.abs(offsets))
    scatter = np.sqrt(np.mean((got - truth - offsets) ** 2))
    is_plain = typical > _PLAIN_OFFSET * scatter
    loss = 0.0
    if not is_integer(out_dtype):
        loss = max(limits(name_of(out_dtype)).unit, _LEAST_LOSS, k * _LOSS_PER_TERM)
        if is_plain and not has_named_terms:
            loss = max(loss, _NARROW_LOSS)
    scatter_is_rounding = scatter <= loss * np.sqrt(np.mean(got**2))
    product_varies = truth.std(axis=0).mean() > _LEAST_VARIATION * scatter
    stands_out = is_plain if has_named_terms else typical > scatter
    is_unlike_lost_terms = offsets.std() > _LEAST_SPREAD * typical or typical > _STEADY_OFFSET * scatter
    return bool(scatter_is_rounding and product_varies and stands_out and is_unlike_lost_terms)


def _looks_scaled(got: Array, truth: Array) -> bool:
    """The ratio to the product is one number per row times one per column, or is what scales per block leave."""
    if truth.std() == 0:
        return False
    is_tiny = np.abs(got).mean() < np.abs(truth).mean() / _PLAIN_FACTOR**2
    if is_tiny and _correlation(got, truth) > _FOLLOWS:
        return True
    ratio = np.log2(np.where(got * truth > 0, got / truth, np.nan))
    changed_sign = np.isnan(ratio)
    has_changed_line = changed_sign.all(axis=0).any() or changed_sign.all(axis=1).any()
    if changed_sign.mean() > _MOST_SIGN_CHANGES or has_changed_line:
        return False
    overall = np.nanmedian(ratio)
    if np.nanmedian(np.abs(ratio - overall)) < _FACTOR_FIT:  # one factor for all
        return bool(abs(overall) > np.log2(_PLAIN_FACTOR) + _FACTOR_FIT)
    rest = ratio - np.nanmedian(ratio, axis=1, keepdims=True)
    rest -= np.nanmedian(rest, axis=0)
    return bool(np.nanmedian(np.abs(rest)) < _FACTOR_FIT and np.nanmedian(np.abs(ratio)) > _LEAST_SCALING)
