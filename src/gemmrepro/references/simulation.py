"""Simulated kernels: the reference's graph, with rounding wherever a kernel may round.

Roundings to fp32 are noise. Roundings to narrower formats are real, but each value is first scaled by a factor that
differs from run to run. So the runs differ, and yet equal values round the same way, as they do in a kernel.
"""

import math
from collections.abc import Hashable, Sequence

import torch

from gemmrepro.judge import thresholds
from gemmrepro.references.convolutions import is_gradient_of_filters
from gemmrepro.references.graph import Node, edited, steps_to, users_of
from gemmrepro.references.luck import Luck
from gemmrepro.references.operators import (
    APPROXIMATED,
    ERRS_LIKE_ARGUMENT,
    EXPONENTIALS,
    KINKS,
    MOVES,
    PRODUCTS,
    REARRANGING,
    SOFTMAXES,
    WITHOUT_CONSTANTS,
    computes,
    gives_several,
    is_pointwise,
    significant_bits,
    source,
    terms,
)
from gemmrepro.references.precision import Precision
from gemmrepro.references.roundings import (
    UNIFORM,
    blurred,
    held_in,
    quantised,
    rounded,
    squared_over,
    stretched,
    usual_size_of_filters,
    with_noise_of_usual_size,
    with_noisy_total,
    with_slope,
)

aten = torch.ops.aten

TF32_BITS = 11
_LEAST_FP16 = 2.0**-24
_NORMALISING = SOFTMAXES | {"_log_softmax"}
_FP8_ACCUMULATOR_UNIT = 2.0**-14  # Hopper's fp8 tensor cores keep 13 bits below the largest term


def simulated(outputs: Sequence[Node], precision: Precision, luck: Luck, rounds_outputs: bool = False) -> list[Node]:
    last = set() if rounds_outputs else last_roundings(outputs)
    noisy = edited(outputs, Simulation(precision, luck, last).edit)
    return [_with_subnormal_rounding(each, luck) for each in noisy] if precision.further else noisy


def _with_subnormal_rounding(output: Node, luck: Luck) -> Node:
    """A kernel may round intermediate values that the reference lacks, as PyTorch's gradient of softmax does.

    Among fp16's subnormal numbers such a rounding is as large as the last one, however small the terms are.
    """
    if output.dtype != torch.float16:
        return output
    return output.then(blurred, 1.0, _LEAST_FP16 / UNIFORM, luck.generator)


def last_roundings(outputs: Sequence[Node]) -> set[Node]:
    """The values that are only moved to an output. Its own rounding is allowed for exactly, and not simulated."""
    steps = steps_to(outputs)
    users, last = users_of(steps), set[Node]()
    for node in reversed(steps):
        if all(user in last and user.kind in MOVES and user.is_float for user in users[node]):
            last.add(node)
    return last


class Simulation:
    def __init__(self, precision: Precision, luck: Luck, last: set[Node]) -> None:
        self._precision, self._luck, self._last = precision, luck, last
        self._after_exponential: set[Node] = set()
        self._new: dict[Node, Node] = {}
        self._rounded_operands: dict[tuple[Node, torch.dtype], Node] = {}

    def edit(self, old: Node, node: Node) -> Node:
        precision, kind = self._precision, old.kind
        if kind in ("eq", "ne"):  # as a backward pass asks which element was the largest, and noise would say none
            node = old
        if precision.inputs and not precision.further.isdisjoint(old.inputs):
            node = self._with_rounded_inputs(old, precision.inputs)
        if precision.rounds_scalars and precision.inputs and computes(old):
            node = _with_rounded_scalars(node, precision.inputs)
        inside = precision.inputs if old in precision.inside else None
        if inside and old.kind not in _NORMALISING:
            node = _with_rounded_arguments(node, inside, self._luck)
        if kind in EXPONENTIALS or not self._after_exponential.isdisjoint(old.inputs):
            self._after_exponential.add(old)
        if kind in PRODUCTS:
            node = self._with_rounded_operands(old, node)
        elif kind == "sum" and old.is_float:
            node = self._with_rounded_terms(old, node)
        elif kind in KINKS and old.is_float and node is not old:
            node = _across_kink(old, node)
        if computes(old):
            node = self._in_working_format(old, node)
        elif is_gradient_of_filters(old):
            node = self._with_noise_of_winograd(old, node)
        if inside and old.kind in _NORMALISING:
            node = _with_rounded_total(old, node, self._new[old.args[0]], inside, self._luck)
        if old.rounds and old not in self._last:
            node = self._rounded(node, old.dtype, old)
        elif old in precision.further and old in self._last and precision.inputs:
            node = self._rounded(node, precision.inputs, old)
        self._new[old] = node
        return node

    def _rounded(self, node: Node, dtype: torch.dtype, old: Node) -> Node:
        op = quantised if dtype.itemsize == 1 and not old.rounds else rounded
        return node.then(op, dtype, self._luck.scale(old), self._precision.loudness)

    def _jittered(self, node: Node, own: float, common: float, key: Hashable) -> Node:
        return self._luck.jittered(node, own * self._precision.loudness, common * self._precision.loudness, key)

    def _with_rounded_inputs(self, old: Node, dtype: torch.dtype) -> Node:
        """A kernel may round a value for one of its uses and not for another, so each has errors of its own."""

        def taken(each: Node) -> Node:
            is_rounded = each in self._precision.further and each not in self._last
            return self._rounded(self._new[each], dtype, old) if is_rounded else self._new[each]

        return old.with_inputs(taken)

    def _with_rounded_operands(self, old: Node, node: Node) -> Node:
        precision, args = self._precision, list(node.args)
        for place in PRODUCTS[old.kind]:
            operand = old.args[place]
            dtype = precision.operands if precision.operands and not _is_scaled_codes(operand) else precision.inputs
            if dtype and operand.bits > significant_bits(dtype):
                args[place] = self._rounded_operand(operand, dtype)
            elif precision.uses_tf32 and operand.bits > TF32_BITS:
                # Some kernels cut to TF32 and do not round, which shrinks every value by a unit roundoff on average.
                args[place] = self._jittered(args[place], 2.0**-TF32_BITS / 2, 2.0**-TF32_BITS / 2, "tf32")
        return node if args == list(node.args) else node.with_args(args)

    def _rounded_operand(self, operand: Node, dtype: torch.dtype) -> Node:
        """Rounded before it is rearranged, so that a value which two products use is rounded once."""
        if (operand, dtype) not in self._rounded_operands:
            if operand.kind in REARRANGING and operand.inputs[0].is_float and operand.kind != "widened":
                node = self._new[operand].with_inputs(lambda _: self._rounded_operand(operand.inputs[0], dtype))
            else:
                node = self._rounded(self._new[operand], dtype, operand)
            self._rounded_operands[operand, dtype] = node
        return self._rounded_operands[operand, dtype]

    def _with_rounded_terms(self, old: Node, node: Node) -> Node:
        """Some sums have terms that a kernel may round, though the reference does not."""
        summed, precision = source(old.args[0]), self._precision
        if self._is_row_term(summed):
            # In fp32 too a kernel makes this sum apart from dP, so their errors do not cancel as in the reference.
            deviation = thresholds.NOISE_OF_ROW_TERMS * math.sqrt(terms(self._product_of(summed))) * precision.unit
            deviation += 2.0 ** -significant_bits(precision.inputs) / 2 if precision.inputs else 0
            return self._with_row_term(old, node, deviation)
        if precision.inputs and (is_summed_product(old) or _is_product_by_hand(summed, precision.inputs)):
            return node.with_args([self._rounded(node.args[0], precision.inputs, old), *node.args[1:]])
        return node

    def _with_row_term(self, old: Node, node: Node, deviation: float) -> Node:
        """A flash kernel's backward pass takes each row's sum of P * dP as that of dO * O, from the rounded O.

        That is the same sum with each element of dO off by a rounding, and with the weights rounded.
        """
        again, dtype = self._from_noisy_product(old.args[0], deviation), self._precision.inputs
        return node.with_args([self._rounded(again, dtype, old) if dtype else again, *node.args[1:]])

    def _product_of(self, node: Node) -> Node:
        while (behind := self._product_behind(node)) is not node:
            assert behind
            node = behind
        return node

    def _is_row_term(self, node: Node) -> bool:
        node = node.inputs[0] if node.kind == "neg" else node  # as in the backward pass of exp(scores - LSE)
        return node.kind == "mul" and node in self._after_exponential and self._product_behind(node) is not None

    def _product_behind(self, node: Node) -> Node | None:
        """The input through which a node is a multiple of some product's result, or the node if it is that product."""
        if node.kind in ("mm", "bmm"):
            return node
        if node.kind in REARRANGING or node.kind in ("mul", "div", "neg", "masked_fill", "where"):
            inputs = node.inputs[:1] if node.kind == "div" else node.inputs
            return next((each for each in inputs if each.is_float and self._product_behind(each)), None)
        return None

    def _from_noisy_product(self, old: Node, deviation: float) -> Node:
        behind = self._product_behind(old)
        assert behind
        if behind is old:
            left = self._jittered(self._new[old.args[0]], deviation, deviation / 2, "row term")
            return old.with_args([left, self._new[old.args[1]]])
        again = self._from_noisy_product(behind, deviation)
        return old.with_inputs(lambda each: again if each is behind else self._new[each])

    def _in_working_format(self, old: Node, node: Node) -> Node:
        precision, kind, count = self._precision, old.kind, terms(old)
        unit, of_sum = precision.unit, thresholds.NOISE_OF_SUMS * math.sqrt(count) * precision.unit
        if precision.terms_in_partial and precision.inputs and count > 1:
            roundings = math.ceil(count / precision.terms_in_partial)
            of_sum += thresholds.NOISE_OF_SUMS * math.sqrt(roundings) * 2.0 ** -significant_bits(precision.inputs)
        own = thresholds.NOISE_OF_ARGUMENTS * unit
        first = node.inputs[0] if node.inputs else node
        if kind in PRODUCTS:
            gain = thresholds.GAIN_OF_PRODUCTS * count * unit
            if precision.has_fp8_accumulator:
                terms_in_sum = min(count, thresholds.LONGEST_USUAL_FP8_SUM)
                of_sum += thresholds.NOISE_OF_SUMS * math.sqrt(terms_in_sum) * _FP8_ACCUMULATOR_UNIT
                gain += thresholds.GAIN_OF_PRODUCTS * terms_in_sum * _FP8_ACCUMULATOR_UNIT
            node = self._with_noisy_terms(old, node, own + of_sum, gain)
        else:
            # In a softmax, the error of the sum is not that of the scores.
            level = own if kind in _NORMALISING or count == 1 else own + of_sum
            node = node.with_inputs(lambda each: self._jittered(each, level, own / 2, kind) if each.is_float else each)
        if gives_several(old):
            return node
        if kind in _NORMALISING:
            levels = (own + of_sum) * precision.loudness, thresholds.NOISE_OF_LOGARITHMS * unit * precision.loudness
            return node.then(with_noisy_total, first, old.args[1], kind in SOFTMAXES, *levels, self._luck.common(kind))
        if count > 1 or not old.inputs:
            node = self._jittered(node, own + of_sum * (not is_pointwise(old.op)), own / 2, (kind, "result"))
        if kind in ("sum", "mean") and count >= thresholds.MANY_TERMS:
            node = node.then(
                aten.add.Tensor, self._error_of_equal_terms(old, thresholds.NOISE_OF_EQUAL_TERMS * count * unit)
            )
        if kind == "convolution":
            node = node.then(with_noise_of_usual_size, thresholds.NOISE_OF_CONVOLUTIONS * unit, self._luck.generator)
        return self._with_error_of_function(old, node)

    def _with_noise_of_winograd(self, old: Node, node: Node) -> Node:
        level = thresholds.NOISE_OF_FILTER_GRADIENTS * math.sqrt(terms(old.inputs[0])) * self._precision.unit
        return self._blurred(node, old.then(usual_size_of_filters), level)

    def _with_error_of_function(self, old: Node, node: Node) -> Node:
        precision, kind = self._precision, old.kind
        if kind not in APPROXIMATED or gives_several(old) or kind in _NORMALISING:
            return node
        level = thresholds.NOISE_OF_FUNCTIONS * precision.unit
        of_tanh = thresholds.NOISE_OF_APPROXIMATE_TANH * precision.unit
        if old.kwargs.get("approximate") == "tanh" or (precision.inputs and "tanh" in kind):
            level = of_tanh
        elif kind == "tanh":  # in fp32 it matters that the instruction's error is relative to its result
            node = self._jittered(node, of_tanh, of_tanh / 2, kind)
        return self._blurred(node, old.inputs[0] if kind in ERRS_LIKE_ARGUMENT else 1.0, level)

    def _blurred(self, node: Node, size: Node | float, level: float) -> Node:
        return node.then(blurred, size, level * self._precision.loudness, self._luck.generator)

    def _error_of_equal_terms(self, old: Node, level: float) -> Node:
        """Equal terms get equal noise, so the sum of their noise is as large as the sum. Its square over the sum of
        their sizes is then that large too, and for terms that differ it is next to nothing."""
        added, others = old.args[0], old.args[1:]
        noise = old.with_args([self._luck.jittered(added, 1, 0, "equal terms").then(aten.sub.Tensor, added), *others])
        return noise.then(squared_over, old.with_args([added.then(aten.abs.default), *others]), level)

    def _with_noisy_terms(self, old: Node, node: Node, level: float, gain: float) -> Node:
        """Both factors get noise. That of one alone would be shared by all its sums, and could cancel among them."""
        args, places = list(node.args), PRODUCTS[old.kind]
        for place in places:
            args[place] = self._jittered(args[place], level / math.sqrt(2), gain / 2, "product")
        return node.with_args(args)


def _across_kink(old: Node, node: Node) -> Node:
    """A value that lies three deviations below a ReLU's zero gets across in no run, and yet does in some element of a
    large output. So the noise is carried by the operator's mean slope over a wide range around the exact value."""
    noisy, times = dict(zip(old.inputs, node.inputs, strict=True)), thresholds.NEAR_A_KINK

    def moved(by: float) -> Node:
        return old.with_inputs(lambda each: each if noisy[each] is each else each.then(stretched, noisy[each], by))

    return old.then(with_slope, moved(times), moved(-times), times)


def rounded_inside(node: Node, dtype: torch.dtype, luck: Luck) -> Node:
    if node.kind in _NORMALISING:
        return _with_rounded_total(node, node, node.args[0], dtype, luck)
    return _with_rounded_arguments(node, dtype, luck)


def _with_rounded_total(softmax: Node, result: Node, scores: Node, dtype: torch.dtype, luck: Luck) -> Node:
    deviation, is_logarithm = 2.0 ** -significant_bits(dtype) / 2, softmax.kind not in SOFTMAXES
    return result.then(with_noisy_total, scores, softmax.args[1], not is_logarithm, deviation, 0, luck.common("inside"))


def _with_rounded_arguments(node: Node, dtype: torch.dtype, luck: Luck) -> Node:
    """Which values a compound operator makes is not known, so each argument gets a rounding's noise."""
    deviation = 2.0 ** -significant_bits(dtype) / 2
    common = 0 if node.kind in WITHOUT_CONSTANTS else deviation / 2

    def noisy(each: Node) -> Node:
        return luck.jittered(each, deviation, common, "inside") if each.is_float else each

    if node.kind in PRODUCTS and len(node.inputs) == 2:  # only one factor takes a scale
        return node.with_args([noisy(node.args[0]), *node.args[1:]])
    return node.with_inputs(noisy) if node.inputs else noisy(node)


def _with_rounded_scalars(node: Node, dtype: torch.dtype) -> Node:
    def is_scalar(argument: object) -> bool:
        return type(argument) is float or (type(argument) is int and is_pointwise(node.op))  # or else it is an axis

    return node.with_args([held_in(each, dtype) if is_scalar(each) else each for each in node.args])


def is_summed_product(node: Node) -> bool:
    """As the gradient of keys that several heads share is. A kernel gives each head's, and those are then added."""
    return node.kind == "sum" and source(node.args[0]).kind in ("mm", "bmm")


def _is_scaled_codes(operand: Node) -> bool:
    """A kernel multiplies the 8-bit codes themselves, and scales afterwards."""
    made = source(operand)
    return made.kind in ("mul", "div") and made.inputs[0].bits <= significant_bits(torch.float8_e4m3fn)


def _is_product_by_hand(terms: Node, dtype: torch.dtype) -> bool:
    """Such as `(weights[..., None] * v).sum(-2)`, whose weights were computed."""
    if terms.kind != "mul" or len({each.size for each in terms.inputs}) != 2:
        return False
    weights = min(terms.inputs, key=lambda each: each.size)
    return weights.bits > significant_bits(dtype) and weights.size > 1
