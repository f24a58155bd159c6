"""The usual ways to compute a product whose result does not depend on the order of the sums, and so can be worked out.

A way says how the inputs reach the multiplier, and where the epilogue rounds to the output's format.
"""

from dataclasses import replace
from typing import Literal, NamedTuple

from gemmrepro.core.formats import round_inputs
from gemmrepro.judge.steps import NARROW_STEPS, Narrow
from gemmrepro.judge.thresholds import LONGEST_USUAL_FP8_SUM
from gemmrepro.products.judging.bounds import fp8_fraction
from gemmrepro.products.operands import SIDES
from gemmrepro.products.product import Product
from gemmrepro.products.simulation.feeding import dequantised, input_roundings
from gemmrepro.products.simulation.inputs import TF32_MODES
from gemmrepro.products.simulation.plan import HALF_FORMATS, Fields, Plan

# The sum before C and the bias are added, what goes into the activation, and a gate before it multiplies.
Rounded = Literal["sum", "finished", "gate"]

_OFFSETS = {"zero_a", "zero_b", "shift_a", "shift_b"}


class Way(NamedTuple):
    step: Narrow | None  # the one that its inputs or its tensor cores take
    words: Fields  # of a plan, which say how
    rounded: tuple[Rounded, ...] = ()

    @property
    def steps(self) -> tuple[Narrow, ...]:
        return tuple(step for step in NARROW_STEPS if step == self.step or (step == "bias" and self.rounded))

    def fed(self, piece: Product) -> Product:
        """With the factors that are really multiplied."""
        if self.step == "tf32":
            return piece.having(**{side: round_inputs(piece.tensors[side], self.words["inputs"]) for side in SIDES})
        if self.step == "dequantised":
            return dequantised(piece, replace(Plan(step="fma", out=piece.format("out")), **self.words))
        return piece


FULL_PRECISION = Way(None, {})


def usual_ways(product: Product) -> list[Way]:
    """Those with the fewest steps first."""
    feedings = [FULL_PRECISION, *_narrow_feedings(product)]
    ways = [way._replace(rounded=rounded) for rounded in [(), *_early_roundings(product)] for way in feedings]
    return sorted(ways, key=lambda way: len(way.steps))


def _narrow_feedings(product: Product) -> list[Way]:
    ways = []
    if fp8_fraction(product) and _OFFSETS.isdisjoint(product.tensors):
        chunks = (LONGEST_USUAL_FP8_SUM, 0) if product.k > LONGEST_USUAL_FP8_SUM else (0,)
        ways += [Way("fp8-accumulator", {"chunk": chunk}) for chunk in chunks]
    are_fp32 = all(product.format(side) == "fp32" for side in SIDES) and _OFFSETS.isdisjoint(product.tensors)
    for words in input_roundings(product):
        if "dequantise" in words:
            ways.append(Way("dequantised", words))
        elif words["inputs"] in TF32_MODES and are_fp32 and not product.scaled_along_k:
            ways.append(Way("tf32", words))
    return ways


def _early_roundings(product: Product) -> list[tuple[Rounded, ...]]:
    given = product.tensors.keys()
    if product.format("out") not in HALF_FORMATS:
        return []
    # With no activation, `Terms` has `scale_out` in its gain.
    has_addend = bool(given & {"c", "bias"}) and (bool(product.activation) or "scale_out" not in given)
    before_adding: list[tuple[Rounded, ...]] = [(), ("sum",)] if has_addend else [()]
    before_activating: list[tuple[Rounded, ...]] = [()]
    # ReLU gives the same before rounding as after.
    if product.activation and (product.activation != "relu" or "scale_out" in given):
        before_activating += [("finished",), ("finished", "gate")] if product.is_gated else [("finished",)]
    return [(*first, *second) for first in before_adding for second in before_activating if first or second]
