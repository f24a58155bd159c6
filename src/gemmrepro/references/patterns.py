"""What can be said of an output's wrong elements where no change of the reference gives them."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from gemmrepro.judge import thresholds
from gemmrepro.judge.judgement import Reason, reason
from gemmrepro.references.graph import Node
from gemmrepro.references.inquiry import OutputInquiry
from gemmrepro.references.lines import described
from gemmrepro.references.operators import REARRANGING

Tensor = torch.Tensor

_PICKING = REARRANGING | {"index", "gather", "index_select"}
_MOST_ROWS = 32  # that are looked for among the right ones
_FINGERPRINT = 16  # elements of a row, by which it is looked for
# A row has to be this much nearer to another place's. Neighbouring rows are often alike, but not so much more alike.
_NEARER = 1 / 32


def pattern_of(inquiry: OutputInquiry, names: Mapping[Node, str]) -> Reason | None:
    departure, yardstick = inquiry.departure, inquiry.yardstick
    wrong = yardstick.marks(departure)
    values = departure.out[wrong]
    if len(values) and not values.any():
        return reason("zeros")
    if len(values) >= thresholds.LEAST_FREEDOM and (values == values[0]).all() and departure.exact[wrong].std() > 0:
        return reason("constant", value=float(values[0]))
    if len(values) >= thresholds.ENOUGH and (moved := _unchanged(inquiry, wrong, names) or _moved(inquiry, wrong)):
        return moved
    exact, weights = departure.finite_exact, yardstick.total_deviation**-2
    if exact.shape[-1] < thresholds.ENOUGH:
        return None
    factors = ((departure.out * exact * weights).sum(-1) / (exact * exact * weights).sum(-1)).nan_to_num(1)
    scaled = departure.beside(exact * factors[..., None])
    left_over = yardstick.misfit(scaled) / (yardstick.misfit(departure) or math.nan)
    return reason("row-factors", **_row_factor(inquiry, names)) if left_over <= thresholds.LEFT_OVER else None


def _unchanged(inquiry: OutputInquiry, wrong: Tensor, names: Mapping[Node, str]) -> Reason | None:
    """A kernel that works in place leaves an argument's values where it writes nothing."""
    for argument, name in names.items():
        is_alike = (argument.shape, argument.dtype) == (inquiry.node.shape, inquiry.node.dtype)
        if is_alike and torch.equal(inquiry.value_of(argument)[wrong], inquiry.departure.out[wrong]):
            return reason("holds-argument", name=name)
    return None


def _moved(inquiry: OutputInquiry, wrong: Tensor) -> Reason | None:
    """Whether the wrong rows are right ones from other places, as after a slip in an offset or in the order of axes."""
    width = inquiry.departure.out.shape[-1]
    places = wrong.any(-1).flatten().nonzero()[:, 0]
    if width < thresholds.ENOUGH or inquiry.node.shape[-1:] != (width,):
        return None
    places = places[:: -(-len(places) // _MOST_ROWS)]
    rows, exact = inquiry.departure.out.reshape(-1, width)[places], inquiry.whole(inquiry.node).reshape(-1, width)
    exact = exact.to(rows.device, rows.dtype)
    sources = torch.cdist(rows[:, :_FINGERPRINT], exact[:, :_FINGERPRINT]).nan_to_num(math.inf).argmin(1)
    now = (rows - exact[sources]).norm(dim=1)
    before = inquiry.departure.error.reshape(-1, width)[places].norm(dim=1)
    if not (now <= _NEARER * before).all():
        return None
    row = inquiry.window.index_in_whole(inquiry.departure.index_of(int(places[0]) * width))[:-1]
    source = [int(each) for each in np.unravel_index(int(sources[0]), inquiry.node.shape[:-1])]
    return reason("rows-moved", row=row, source=source)


def _row_factor(inquiry: OutputInquiry, names: Mapping[Node, str]) -> dict[str, object]:
    """The last step that multiplies each row by a number of its own, and the argument that holds those numbers."""
    for node in reversed(inquiry.steps):
        scales_rows = node.kind in ("mul", "div") and node.shape[-1:] == inquiry.node.shape[-1:]
        factors = [each for each in node.inputs if scales_rows and each.shape[-1:] == (1,) and each.size > 1]
        if factors:
            factor = factors[0]
            while factor not in names and factor.inputs and factor.kind in _PICKING:
                factor = factor.inputs[0]
            return {"step": described(node)} | ({"name": names[factor]} if factor in names else {})
    return {}
