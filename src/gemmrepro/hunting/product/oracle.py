"""Decides a product's output on exact inputs, for hunts and probes. One comparison settles most."""

import numpy as np

from gemmrepro.core.formats import Array, is_integer, limits, name_of, round_to, widen
from gemmrepro.hunting.oracle import Allow, Assessment, assess_once
from gemmrepro.judge.judgement import Judgement
from gemmrepro.judge.thresholds import ACTIVATION_ERROR
from gemmrepro.products.activations import ACTIVATIONS
from gemmrepro.products.call import Problem
from gemmrepro.products.exact import Terms, activated, exact
from gemmrepro.products.operation import PRODUCT
from gemmrepro.products.product import Product

# Exact inputs are there to show gross errors. So beside the error that the judge allows an activation, it may be off by
# so many units in the last place. Ordinary data holds it to the judge's bound.
_ACTIVATION_ULPS = 2

# The judge's codes that one mistake gives by turns, at different shapes. Any other code says only that data is wrong.
_SYMPTOMS = {
    "terms": ("terms", "equal-terms"),
    "unwritten": ("zeros", "constant", "not-finite"),
    "addend": ("addend", "beta", "bias-by-row"),
    "factor": ("gain", "line-factors", "misread", "block-scale"),
    "offset": ("offset", "line-offsets"),
}


def expected_output(call: Problem) -> Array:
    """Of exact inputs, whose sums need no care where terms cancel."""
    return exact(call.operands(), of_piece=_expected_piece)


def _expected_piece(piece: Product) -> Array:
    terms = Terms.of(piece)
    has_terms = terms.b.any(axis=(0, 2))  # along a long K, most rows of b are zero
    a, b = (terms.a, terms.b) if has_terms.all() else (terms.a[..., has_terms], terms.b[:, has_terms])
    return activated(piece, terms.finish(a @ b))


def misses(call: Problem, out: Array, expected: Array) -> Array:
    """The elements of an output of exact inputs that are not plainly right."""
    got = out if out.dtype.kind == "c" else widen(out)
    differs: Array = got != expected
    if not differs.any() or is_integer(out.dtype) or out.dtype.kind == "c":
        return differs
    differs &= got != widen(round_to(expected, out.dtype))
    activation_rounds = call.activation and not ACTIVATIONS[call.activation].exact
    if activation_rounds and out.itemsize > 1 and differs.any():
        is_close = np.abs(got - expected) <= _room_for_the_activation(call, expected, name_of(out.dtype))
        differs &= ~is_close
    return differs


def assess_exact(
    call: Problem, out: Array, expected: Array, allow: Allow, *, cannot_round: bool, explain: bool = False
) -> Assessment:
    """`cannot_round` says that no step of a right kernel rounds, as far as the inputs decide that."""
    missed = misses(call, out, expected)
    if not missed.any():
        return Assessment("pass")
    holds_the_output = np.array_equal(expected.astype(out.dtype).astype(expected.dtype), expected)
    if cannot_round and holds_the_output and "quantised-inputs" not in (allow or ()):
        return _explained_proof(call, out, expected, missed) if explain else Assessment("fail", is_proof=True)
    assessment = assess_once(PRODUCT, call, out, allow, search=False)  # no plan shows on whole numbers
    if assessment.decision == "fail" and assessment.judgement and assessment.judgement.verdict != "defect":
        # Small whole numbers are poor evidence of which narrow step was taken, so ordinary data must settle that.
        return Assessment("undecided", needed_judge=True, cause=assessment.cause)
    return assessment


def _room_for_the_activation(call: Problem, expected: Array, out_format: str) -> Array:
    activation = str(call.activation)
    size = np.abs(exact(call.operands().having({"activation": None}), of_piece=_expected_piece))
    if ACTIVATIONS[activation].gated:
        size = np.multiply(*np.split(size, 2, axis=-1))
    ulp = 2 * limits(out_format).half_ulp(np.ascontiguousarray(expected))
    room: Array = _ACTIVATION_ULPS * ulp + ACTIVATION_ERROR[activation] * size
    return room


def _explained_proof(call: Problem, out: Array, expected: Array, missed: Array) -> Assessment:
    """The judge does not know that these inputs cannot round. It is asked only for a pattern in the error."""
    judgement = PRODUCT.judge(call, out, search=False, allow=[])
    cause = judgement.cause
    if judgement.verdict != "defect":
        index = tuple(map(int, np.unravel_index(missed.argmax(), missed.shape)))
        cause = (
            f"On inputs that cannot round, {missed.sum():,} of {missed.size:,} elements are wrong. "
            f"out{list(index)} is {out[index].item():.9g}, not {expected[index].item():.9g}."
        )
    return Assessment("fail", is_proof=True, judgement=judgement, cause=cause)


def symptom(judgement: Judgement) -> str:
    codes = {reason.code for reason in judgement.reasons}
    return next((name for name, members in _SYMPTOMS.items() if codes.intersection(members)), "")
