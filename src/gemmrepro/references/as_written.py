"""What the reference itself does, in its own formats. A kernel may round, and overflow, wherever that does."""

import math
from dataclasses import replace
from typing import Any

import torch

from gemmrepro.judge import thresholds
from gemmrepro.references.graph import Node, edited, steps_to, substituted, wide_dtype, widened
from gemmrepro.references.inquiry import OutputInquiry
from gemmrepro.references.narrower import narrowings
from gemmrepro.references.operators import NARROW_SUMS, PRODUCTS, computes, gives_several, is_compound, terms
from gemmrepro.references.playing import Unfollowed
from gemmrepro.references.precision import Precision

_ROUNDINGS = ("intermediates", "scalars", "partials", "accumulator")
# How often one of `NARROW_SUMS` may round. PyTorch's scan of 8,192 terms needs the last, and more would hide faults.
_ROUNDINGS_OF_A_SUM = (2, 4, 16, 64, 256)


def with_own_roundings(inquiry: OutputInquiry, recorded: Node) -> OutputInquiry:
    """Some of PyTorch's 16-bit operators round inside too, as `mse_loss` does. Some in fp32 err by more than a few
    roundings, as an interpolation does, which computes its coordinates in fp32.

    If the reference's own output shows that, the rounding which accounts for it is permitted. It has to be a rounding,
    so a fault in one of PyTorch's operators excuses nothing. `recorded` is the output with its operators whole.
    """
    steps = [node for node in steps_to([recorded]) if _may_round_inside(node)]
    if not steps:
        return inquiry
    try:
        own = inquiry.of_other_output(inquiry.value_of(edited([recorded], _in_own_format)[0]))
    except Unfollowed:
        return inquiry
    if own.loudness.passes:
        return inquiry
    if any(node.dtype.itemsize <= 2 for node in steps):
        return _with_narrow_roundings(inquiry, own)
    return inquiry if inquiry.precision.inputs else _with_louder_fp32(inquiry, own)


def _with_narrow_roundings(inquiry: OutputInquiry, own: OutputInquiry) -> OutputInquiry:
    if narrow := narrowings(own, _ROUNDINGS):
        return inquiry.permitting(narrow[0].precision)
    if precision := _precision_of_narrow_sums(own):
        return inquiry.permitting(precision)
    # It rounds less than any kernel that we simulate. That excuses its own values, and no others.
    inside = frozenset(filter(computes, inquiry.steps))
    loudest = inquiry.yardstick_of(replace(inquiry.precision, inside=inside, rounds_scalars=True))
    return _held_to_nearer(inquiry, own) if loudest.worst_element(own.departure) <= thresholds.TOO_LOUD else inquiry


def _precision_of_narrow_sums(own: OutputInquiry) -> Precision | None:
    """The quietest that covers the error, even if most elements are far quieter, as those early in a scan are.

    Atomics land in another order every time, so the reference's own values would not do.
    """
    lengths = [terms(node) for node in own.steps if node.kind in NARROW_SUMS and node.dtype.itemsize <= 2]
    if not lengths:
        return None
    for roundings in _ROUNDINGS_OF_A_SUM:
        precision = replace(own.precision, terms_in_partial=math.ceil(max(lengths) / roundings))
        if own.is_as_quiet_as(precision):
            return precision
    return None


def _with_louder_fp32(inquiry: OutputInquiry, own: OutputInquiry) -> OutputInquiry:
    if own.departure.errors().relative > thresholds.LOUDEST_OPERATOR:
        return inquiry
    unit = min(2 * own.loudness.times * inquiry.precision.unit, thresholds.LOUDEST_OPERATOR / thresholds.WORST_ELEMENT)
    # An element that is nearly zero can be far out even so.
    return _held_to_nearer(inquiry.permitting(replace(inquiry.precision, unit=unit)), own)


def _held_to_nearer(inquiry: OutputInquiry, own: OutputInquiry) -> OutputInquiry:
    """Each element, of the exact value and the reference's own."""
    exact, theirs, out = inquiry.departure.exact, own.departure.out, inquiry.departure.out
    inquiry.hold_to(theirs.where((out - theirs).abs() < (out - exact).abs(), exact))
    return inquiry


def _may_round_inside(node: Node) -> bool:
    """A product in fp32 is left out, since whether it uses TF32 is up to a flag, and no part of the promise."""
    if node.dtype.itemsize <= 2:
        return computes(node)
    return node.dtype.to_real() == torch.float32 and is_compound(node) and node.kind not in PRODUCTS


def _in_own_format(old: Node, node: Node) -> Node:
    if not _may_round_inside(old):
        return node.then(_through, old.dtype) if old.rounds else node
    formats = [each.dtype for each in old.inputs]
    return Node(_called_in, (old.op, formats, old.dtype, node.kwargs, *node.args), {}, old.shape, old.dtype, old)


def _called_in(op: Any, formats: list[torch.dtype], dtype: torch.dtype, kwargs: dict[str, Any], *args: Any) -> Any:
    def own(value: Any) -> Any:
        return dtype if isinstance(value, torch.dtype) and value == wide_dtype(dtype) else value

    in_order = iter(formats)
    narrow = substituted(map(own, args), lambda tensor: tensor.to(next(in_order)), torch.Tensor)
    result = op(*narrow, **{key: own(value) for key, value in kwargs.items()})
    if isinstance(result, torch.Tensor):
        return widened(result)
    return tuple(each if each is None else widened(each) for each in result)


def excuse_own_overflows(inquiry: OutputInquiry) -> None:
    def edit(old: Node, node: Node) -> Node:
        return node.then(_through, old.dtype) if old.is_float and not gives_several(old) else node

    own, departure = inquiry.value_of(edited([inquiry.node], edit)[0]), inquiry.departure
    overflows = ~own.isfinite() & ~departure.out.isfinite() & departure.exact.isfinite()
    inquiry.hold_to(departure.exact.where(~overflows, departure.out))


def _through(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype).to(x.dtype)
