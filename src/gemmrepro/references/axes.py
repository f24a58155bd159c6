"""Along which axes a step can be cut: a part of its result then needs only the same part of its inputs."""

import math
from typing import Any, NamedTuple

from gemmrepro.references.graph import Node
from gemmrepro.references.operators import ALONG_AXIS, REDUCTIONS, is_pointwise, reduced_axes


class AxisCut(NamedTuple):
    result: int | None  # the result's axis. None if the step adds along the cut, so that its parts must be added
    inputs: tuple[int | None, ...]  # an axis for each of the node's inputs, or None for one that is needed whole


def cuts(node: Node) -> list[AxisCut]:
    """An operator that is not known here has none, and is always played whole."""
    kind, rank = node.kind, len(node.shape)
    if is_pointwise(node.op) or kind in ("alias", "detach", "expand", "full"):
        return [_broadcast(node, axis) for axis in range(rank)]
    if kind in ALONG_AXIS:
        return _all_but(node, [node.args[ALONG_AXIS[kind]]])
    if kind in ("squared_weights", "with_row_error"):
        return _all_but(node, [-1])
    if kind == "with_noisy_total":
        return _all_but(node, [node.args[2]])
    if kind in ("slice", "slice_scatter", "cat"):
        place = 2 if kind == "slice_scatter" else 1
        return _all_but(node, [node.args[place] if len(node.args) > place else 0])
    if kind in ("tril", "triu"):
        return _all_but(node, [-2, -1])
    if kind in ("gather", "scatter", "scatter_add") and all(len(each.shape) == rank for each in node.inputs):
        return _all_but(node, [node.args[1]])
    if kind in ("reshape", "squeeze", "unsqueeze"):
        return _reshaped(node.inputs[0].shape, node.shape)
    if kind in ("transpose", "t", "permute"):
        return [AxisCut(axis, (source,)) for axis, source in enumerate(_order(node))]
    if kind == "select":
        return _reduced(node, [node.args[1]])
    if kind in REDUCTIONS and len(node.inputs) == 1:
        return _reduced(node, reduced_axes(node))
    if kind in ("mm", "bmm"):
        rows, columns = rank - 2, rank - 1
        batches = [AxisCut(0, (0, 0))] if kind == "bmm" else []
        return [
            *batches,
            AxisCut(rows, (rows, None)),
            AxisCut(columns, (None, columns)),
            AxisCut(None, (columns, rows)),
        ]
    if kind == "addmm":
        return [AxisCut(0, (_broadcast(node, 0).inputs[0], 0, None))]
    if kind == "convolution":
        return [AxisCut(0, (0, *[None] * (len(node.inputs) - 1)))]
    if kind == "getitem":  # the results of a reduction, such as the values and the places of maxima, have one shape
        is_alike = node.inputs[0].kind in REDUCTIONS
        return [AxisCut(axis, (axis,)) for axis in range(rank)] if is_alike else []
    return []


def arguments_for(node: Node, args: list[Any], shape: tuple[int, ...]) -> list[Any]:
    """Some operators are told their result's shape, and a part has another."""
    kind = node.kind
    if kind in ("reshape", "expand"):
        return [args[0], list(shape)]
    if kind == "full":
        return [list(shape), *args[1:]]
    return args


def shortened(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _broadcast(node: Node, axis: int) -> AxisCut:
    from_end = axis - len(node.shape)

    def its_axis(shape: tuple[int, ...]) -> int | None:
        return len(shape) + from_end if len(shape) >= -from_end and shape[from_end] == node.shape[axis] else None

    return AxisCut(axis, tuple(its_axis(each.shape) for each in node.inputs))


def _all_but(node: Node, axes: list[int]) -> list[AxisCut]:
    rank = len(node.shape)
    used = {axis % rank for axis in axes} if rank else set()
    free = [axis for axis in range(rank) if axis not in used]
    found = [_broadcast(node, axis) for axis in free]
    # An input that is shorter along the axis is not broadcast by these operators, unless it is one number.
    return [
        cut
        for cut in found
        if all(axis is not None or not each.shape for each, axis in zip(node.inputs, cut.inputs, strict=True))
    ]


def _reshaped(before: tuple[int, ...], after: tuple[int, ...]) -> list[AxisCut]:
    """Two axes that have equally many elements in front of them run through memory together, share for share."""
    starts = {math.prod(before[:axis]): axis for axis, size in enumerate(before) if size > 1}
    fronts = {axis: math.prod(after[:axis]) for axis, size in enumerate(after) if size > 1}
    return [AxisCut(axis, (starts[front],)) for axis, front in fronts.items() if front in starts]


def _order(node: Node) -> list[int]:
    rank = len(node.shape)
    if node.kind == "permute":
        return [axis % rank for axis in node.args[1]]
    order = list(range(rank))
    if rank > 1:
        first, second = node.args[1:3] if node.kind == "transpose" else (0, 1)
        order[first], order[second] = order[second], order[first]
    return order


def _reduced(node: Node, axes: Any) -> list[AxisCut]:
    rank = len(node.inputs[0].shape)
    dropped = {axis % rank for axis in axes} if rank else set()
    kept = [axis for axis in range(rank) if axis not in dropped]
    keeps_rank = len(node.shape) == rank
    found = [AxisCut(axis if keeps_rank else place, (axis,)) for place, axis in enumerate(kept)]
    return found + [AxisCut(None, (axis,)) for axis in dropped if node.kind == "sum"]
