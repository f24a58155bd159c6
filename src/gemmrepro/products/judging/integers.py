"""Integer outputs. Sums of integers are exact in any order, so the only freedom is what happens on overflow."""

from dataclasses import replace
from functools import partial

import numpy as np

from gemmrepro.core.formats import Array
from gemmrepro.judge.judgement import Replay, reason
from gemmrepro.products.judging.bounds import Bounds
from gemmrepro.products.judging.causes.faults import name_fault
from gemmrepro.products.judging.causes.inquiry import Inquiry
from gemmrepro.products.judging.finding import Finding
from gemmrepro.products.judging.inspection import Inspection
from gemmrepro.products.judging.residual import Residual
from gemmrepro.products.judging.survey import Survey
from gemmrepro.products.simulation import epilogue
from gemmrepro.products.simulation.description import describe
from gemmrepro.products.simulation.plan import Plan
from gemmrepro.products.simulation.replay import integer_product, objection, replay_tiles

_OVERFLOWS = ("", "wrap", "saturate")


def weigh_integers(survey: Survey, search: bool) -> Finding:
    window = survey.window
    counts = {}
    for overflow in sorted(_OVERFLOWS, key=lambda overflow: wrong_elements(window, overflow).sum()):
        counts[overflow] = survey.locate(partial(wrong_elements, overflow=overflow))[0]
        if counts[overflow] == 0:
            finding = _healthy(survey, overflow)
            replay = _replay(survey, overflow) if search else None
            return replace(finding, basis="replay", replay=replay) if replay else finding
    is_wrong = partial(wrong_elements, overflow=min(counts, key=counts.__getitem__))
    wrong = is_wrong(window)
    inquiry = Inquiry(Inspection(survey, Bounds(window), ()), window.rounded, wrong, is_wrong, is_noisy=False)
    return replace(name_fault(inquiry, wrong, reason("integers-differ")), basis="bound")


def _healthy(survey: Survey, overflow: str) -> Finding:
    window = survey.window
    if not overflow:
        return Finding("rounding", "bound", [reason("integers-exact", converted=not window.piece.is_integral)])
    at = np.argmax(np.abs(window.error))
    example = {"got": float(window.out.flat[at]), "exact": float(window.exact.flat[at])}
    overflows = reason("integers-overflow", format=window.format, overflow=overflow, **example)
    return Finding("reduced-precision", "bound", [overflows], [["accumulator"]])


def _replay(survey: Survey, overflow: str) -> Replay | None:
    product, plan = survey.product, Plan(step="integer", overflow=overflow, out=survey.window.format)
    tiles = () if objection(plan, product) else replay_tiles(product, plan)
    if tiles and all(np.array_equal(values, product.take(region).tensors["out"]) for region, values in tiles):
        return Replay(str(plan), describe(plan, product.k) + ".")
    return None


def wrong_elements(residual: Residual, overflow: str) -> Array:
    """Where no healthy result gives the output, if results too large for it wrap, saturate, or do not occur."""
    piece, plan = residual.piece, Plan(step="integer", out=residual.format, overflow=overflow)
    out = piece.tensors["out"]

    def stored(values: Array) -> Array:
        return epilogue.store(values, plan if overflow else replace(plan, out="int64"))

    if piece.is_integral:
        return np.not_equal(stored(integer_product(piece)), out)
    # Floating-point scales round in fp32. The conversion is then to nearest, or toward zero as in C.
    exact, slack = residual.exact, Bounds(residual).expected + residual.function_error
    wrong: Array = np.abs(residual.error) > slack + 0.5
    for result in (exact - slack, exact, exact + slack):
        wrong &= (stored(np.rint(result)) != out) & (stored(np.trunc(result)) != out)
    return wrong
