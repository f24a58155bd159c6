"""Sums that a plain loop keeps in 16 bits.

Such a sum stops growing once its terms are below half of its last place. That error can be far larger than the noise
that is simulated for a narrow accumulator. It is then excused only if the same loop gives the output.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from gemmrepro.references.graph import Node, edited
from gemmrepro.references.inquiry import OutputInquiry
from gemmrepro.references.narrower import Narrowing, can_confirm_a_replay, gives_nearly_all_bits
from gemmrepro.references.operators import reduced_axes, terms

# A shorter sum errs like noise, and a longer one would take seconds to repeat.
_FEWEST_TERMS, _MOST_TERMS = 16, 1 << 16
# PyTorch's CPU kernels give each thread a part of the terms, and an output may come from another machine.
_USUAL_THREADS = (1, 2, 4, 8, 16)


def replayed_accumulator(inquiry: OutputInquiry) -> list[Narrowing]:
    """Empty unless such a loop gives nearly all of the output's bits."""
    dtype = inquiry.precision.inputs
    sums = {node for node in inquiry.steps if node.kind == "sum" and node.is_float}
    sums = {node for node in sums if _FEWEST_TERMS <= terms(node) <= _MOST_TERMS}
    if not dtype or not sums or not can_confirm_a_replay(inquiry):
        return []
    for parts in sorted({*_USUAL_THREADS, torch.get_num_threads()}):
        looped = edited([inquiry.node], partial(_as_loop, sums, dtype, parts))[0]
        departure = inquiry.departure.beside(inquiry.value_of(looped))
        if not gives_nearly_all_bits(inquiry, departure):
            continue
        # The few elements that it misses must be within such an accumulator's noise.
        precision = replace(inquiry.precision, terms_in_partial=1)
        yardstick = inquiry.yardstick_of(precision)
        if yardstick.worst_element(departure) <= 1:
            return [Narrowing(["accumulator"], precision, yardstick, [], is_shown=True, is_replayed=True)]
    return []


def _as_loop(sums: set[Node], dtype: torch.dtype, parts: int, old: Node, node: Node) -> Node:
    if old not in sums:
        return node
    args = node.args[0], reduced_axes(old), dtype, parts, old.shape
    return Node(running_sum, args, {}, old.shape, old.dtype, old)


def running_sum(
    x: torch.Tensor, axes: Sequence[int], dtype: torch.dtype, parts: int, shape: Sequence[int]
) -> torch.Tensor:
    """Each part is added term by term in that format, and the parts are then added exactly."""
    rows = x.movedim(tuple(axes), tuple(range(len(axes)))).flatten(0, len(axes) - 1)  # one for each term
    length = math.ceil(len(rows) / parts)
    totals = rows.new_zeros(parts, *rows.shape[1:], dtype=dtype)
    for step in range(length):
        added = rows[step::length]  # the next term of each part that still has one
        totals[: len(added)] = totals[: len(added)] + added
    return totals.double().sum(0).reshape(shape)
