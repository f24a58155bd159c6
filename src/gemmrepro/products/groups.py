"""Grouped products, cut into plain ones. The shapes say what is cut, as in `torch.nn.functional.grouped_mm`."""

from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from gemmrepro.core.formats import Array, is_integer
from gemmrepro.errors import InputError
from gemmrepro.products.activations import activation_named
from gemmrepro.products.blocks import block_of, count_blocks, per_line
from gemmrepro.products.operands import SIDES, Operands, shaped_like, spell_shape

Axis = Literal["m", "n", "k"]

# By the number of dimensions of a and of b.
_CUT: dict[tuple[int, int], Axis] = {(2, 3): "m", (3, 2): "n", (2, 2): "k"}
_AXES = {"a": "mk", "b": "kn", "sum": "mn", "out": "mn"}


class Group(NamedTuple):
    number: int
    start: int  # along the axis that is cut
    end: int
    operands: Operands  # a plain product
    place: tuple[Any, ...]  # indexes its part of the output


def cut_axis(operands: Operands) -> Axis:
    a, b = operands.a.shape, operands.b.shape
    if (len(a), len(b)) not in _CUT:
        raise InputError(
            f"a is {spell_shape(a)} and b is {spell_shape(b)}, but with group_ends one of them must be a matrix, "
            "and the other a matrix or one matrix per group"
        )
    return _CUT[len(a), len(b)]


def output_shape(operands: Operands) -> tuple[int, ...]:
    """Of any product, with groups or without."""
    a, b = operands.a.shape, operands.b.shape

    def refusal(why: str) -> InputError:
        return InputError(f"a is {spell_shape(a)} and b is {spell_shape(b)}, {why}")

    if len(a) < 2 or len(b) < 2:
        raise refusal("but both must be matrices; give a vector as one row of a or one column of b")
    if a[-1] != b[-2]:
        raise refusal("but a must be m x k and b must be k x n; is one of them transposed?")
    columns = b[-1]
    if operands.activation is not None and activation_named(operands.activation).gated:
        if columns % 2:
            raise InputError(f"{operands.activation} needs an even number of columns, and b has {columns}")
        columns //= 2
    if operands.group_ends is not None:
        batches = (operands.group_ends.size,) if cut_axis(operands) == "k" else ()
        return *batches, a[-2], columns
    if a[:-2] == b[:-2]:
        return *a[:-1], columns
    try:
        return *np.broadcast_shapes(a[:-2], b[:-2]), a[-2], columns
    except ValueError:
        raise refusal("whose batch dimensions differ") from None


def split_groups(operands: Operands) -> list[Group]:
    """Empty groups are kept: one that has no k must still give zeros. Lines past the last group are in none."""
    output_shape(operands)
    axis = cut_axis(operands)
    if axis == "n" and operands.activation is not None and activation_named(operands.activation).gated:
        raise InputError(f"{operands.activation} pairs columns, so groups cannot cut them")
    groups = []
    for number, (start, end) in enumerate(pairwise([0, *checked_ends(operands)])):
        place = {"m": (slice(start, end),), "n": (slice(None), slice(start, end)), "k": (number,)}[axis]
        groups.append(Group(number, start, end, _one_group(operands, axis, number, start, end), place))
    return groups


def leaves_lines_out(operands: Operands) -> bool:
    """Whether there are groups, and they end before the axis that they cut does."""
    return operands.group_ends is not None and int(operands.group_ends[-1]) < _extents(operands)[cut_axis(operands)]


def without_padding(operands: Operands, out: Array) -> tuple[Operands, Array]:
    """Without the rows or columns past the last group, which a call leaves unwritten."""
    if operands.group_ends is None or not leaves_lines_out(operands) or (axis := cut_axis(operands)) == "k":
        return operands, out
    end = checked_ends(operands)[-1]
    return _lines(operands, axis, 0, end), out[:end] if axis == "m" else out[:, :end]


def checked_ends(operands: Operands) -> list[int]:
    ends, axis = operands.group_ends, cut_axis(operands)
    if ends is None or ends.ndim != 1 or not ends.size or not is_integer(ends.dtype):
        raise InputError("group_ends must be a list of whole numbers, one for each group")
    ends, extent = np.asarray(ends), _extents(operands)[axis]
    if ends[0] < 0 or ends[-1] > extent or (np.diff(ends.astype(np.int64)) < 0).any():
        raise InputError(
            f"group_ends must rise from 0 to at most {axis} = {extent}; if these are the groups' sizes, "
            "give their running sum"
        )
    for name, tensor in operands.tensors().items():
        if tensor.ndim > 3 or (tensor.ndim == 3 and len(tensor) not in (1, ends.size)):
            raise InputError(f"{name} is {spell_shape(tensor.shape)}, but group_ends has {ends.size} groups")
    return [int(end) for end in ends]


def _extents(operands: Operands) -> dict[str, int]:
    return {"m": operands.a.shape[-2], "n": operands.b.shape[-1], "k": operands.a.shape[-1]}


def _one_group(operands: Operands, axis: Axis, number: int, start: int, end: int) -> Operands:
    own = {name: x[number % len(x)] for name, x in operands.tensors().items() if x.ndim == 3}
    return _lines(operands.having(own | {"group_ends": None}), axis, start, end)


def _lines(operands: Operands, axis: Axis, start: int, end: int) -> Operands:
    extent = _extents(operands)[axis]
    blocks = {side: block_of(operands, side) for side in SIDES}
    changed: dict[str, Any] = {"block_a": blocks["a"], "block_b": blocks["b"]}
    for name, tensor in operands.tensors().items():
        if name == "group_ends":
            continue
        like = shaped_like(name)
        if axis in _AXES[like]:
            place = _AXES[like].index(axis) - 2
            size = blocks[like][place] if like in SIDES else 1
            if name in SIDES or (tensor.ndim >= -place and tensor.shape[place] != 1):
                tensor = _cut(name, tensor, place, size, extent, start, end)
        changed[name] = tensor
    return replace(operands, **changed)


def _cut(name: str, tensor: Array, axis: int, size: int, extent: int, start: int, end: int) -> Array:
    """Lines `start` to `end` of a tensor that has one value for each line, or for each block of `size` lines."""
    if tensor.shape[axis] not in (extent, count_blocks(extent, size)):
        raise InputError(f"{name} is {spell_shape(tensor.shape)}, but the axis that the groups cut has {extent}")
    if tensor.shape[axis] != extent and start % size == 0:
        lines = slice(start // size, count_blocks(end, size) if end > start else start // size)
    else:
        tensor, lines = per_line(tensor, axis, size, extent), slice(start, end)
    return tensor[..., lines] if axis == -1 else tensor[..., lines, :]
