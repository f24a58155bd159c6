"""Narrow steps whose effect does not depend on the order of the sum: rounded inputs, and rounded products.

Their effect on each element can be worked out, so the error either follows it or does not. That finds TF32 where its
error is inside the bound for fp32, and it keeps TF32 from excusing an error that merely has the same size.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gemmrepro.core.formats import Array, finite_part
from gemmrepro.judge.slopes import Slope, slope
from gemmrepro.judge.steps import Narrow
from gemmrepro.judge.thresholds import CAST_MARGIN, ENOUGH, LEAST_SLOPE, REFUTED
from gemmrepro.products.judging.evidence import Evidence
from gemmrepro.products.judging.residual import Residual
from gemmrepro.products.simulation.description import narrow_steps
from gemmrepro.products.simulation.feeding import fed_pairs, input_roundings, is_quantised
from gemmrepro.products.simulation.plan import HALF_FORMATS, Cut, Fields, Plan
from gemmrepro.products.simulation.replay import objection, replay_unstored

# The noise of rounded products can make the second closest way of dequantising look the closest.
_CLOSEST_WAYS = 2


class Rounding(NamedTuple):
    steps: list[Narrow]  # one, or two for a kernel that rounds dequantised values and then their products
    plan: Plan  # a kernel that rounds this way
    fields: Fields  # the words of the plan that say so
    effect: Array  # on each element
    slope: Slope  # of the output's error on that effect
    misfit: float  # what is left of the error without that effect

    @property
    def step(self) -> Narrow:
        """The step under which its kernels are listed."""
        return self.steps[0]

    @property
    def is_shown(self) -> bool:
        return self.slope.exceeds(LEAST_SLOPE)

    @property
    def is_refuted(self) -> bool:
        return self.slope.value + REFUTED * self.slope.standard_error < LEAST_SLOPE


def find_roundings(residual: Residual) -> list[Rounding]:
    """Each one that the formats permit, that changes something, and that the error does not rule out."""
    evidence = Evidence.of(residual)
    seen = evidence.beyond_trend(evidence.shift)

    def fitted(options: list[Fields]) -> Iterator[Rounding]:
        for fields in options:
            plan = _plan_with(fields, residual)
            steps = narrow_steps(plan, residual.piece)
            effect = _effect(plan, residual) if steps else np.zeros(1)
            if effect.any():
                pattern = evidence.beyond_trend(effect)
                misfit = float(np.abs(seen - pattern).sum())
                fit = slope(seen, pattern) if evidence.freedom >= ENOUGH else Slope(0, np.inf, np.inf)
                yield Rounding(steps if plan.products else steps[:1], plan, fields, effect, fit, misfit)

    found = list(fitted(input_roundings(residual.piece) + _product_roundings(residual)))
    # Two roundings are louder than either, so they count only where the error follows them better than any one.
    closest = min((rounding.misfit for rounding in found), default=np.inf)
    pairs = fitted(_dequantised_products(residual, found))
    found += [pair for pair in pairs if pair.is_shown and pair.misfit < closest]
    return [rounding for rounding in found if not rounding.is_refuted]


def best_shown(roundings: list[Rounding]) -> Rounding | None:
    def misfit(rounding: Rounding) -> float:
        return rounding.misfit * (CAST_MARGIN if rounding.step == "cast-inputs" else 1)

    return min((rounding for rounding in roundings if rounding.is_shown), key=misfit, default=None)


def _product_roundings(residual: Residual) -> list[Fields]:
    """`a * b` in a 16-bit format is rounded to that format."""
    piece = residual.piece
    name = piece.format("a")
    return [{"products": name}] if name in HALF_FORMATS and piece.format("b") == name else []


def _dequantised_products(residual: Residual, alone: list[Rounding]) -> list[Fields]:
    """Kernels for one row dequantise a weight to the format of `a`, and multiply the two in that format.

    Rounding the products is slow to simulate, so it is tried with only the closest ways of dequantising.
    """
    piece = residual.piece
    name = piece.format("a")
    if name not in HALF_FORMATS or is_quantised(piece, "a") or not is_quantised(piece, "b"):
        return []
    ways = [rounding for rounding in alone if "dequantise" in rounding.fields and not rounding.is_refuted]
    closest = [rounding.fields for rounding in sorted(ways, key=lambda rounding: rounding.misfit)[:_CLOSEST_WAYS]]
    # There is none if dequantising is exact, as it is for MXFP4.
    return [fields | {"products": name} for fields in closest or [{"dequantise": name}]]


def _plan_with(fields: Fields, residual: Residual) -> Plan:
    piece = residual.piece
    on_tensor_cores = replace(Plan(step="hopper", out=residual.format), **fields)
    if "products" not in fields and not objection(on_tensor_cores, piece):
        return on_tensor_cores
    # Many lanes keep the sum's own error far below the rounding's.
    chain = replace(on_tensor_cores, step="fma", lanes=Cut(32), fold="tree")
    return replace(chain, dequantise="fp32") if objection(chain, piece) else chain


def _effect(plan: Plan, residual: Residual) -> Array:
    if not plan.products:
        return _effect_of_inputs(plan, residual)
    with_it, without = (replay_unstored(residual.piece, each) for each in (plan, replace(plan, products="")))
    of_products = finite_part(with_it.astype(np.float64) - without)
    return of_products + _effect_of_inputs(plan, residual) if plan.dequantise else of_products


def _effect_of_inputs(plan: Plan, residual: Residual) -> Array:
    sums = sum(a @ b for a, b in fed_pairs(residual.piece, plan))
    return residual.effect(finite_part(residual.terms.gain * (sums - residual.sums)))
