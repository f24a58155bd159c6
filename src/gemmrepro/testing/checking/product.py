"""Named tensors as one product, or the reason why they are not one."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gemmrepro.errors import InputError
from gemmrepro.operation.blocks import block_of
from gemmrepro.operation.formats import FORMATS, Array, is_integer
from gemmrepro.operation.groups import output_shape
from gemmrepro.operation.operands import SIDES, Operands, Side
from gemmrepro.operation.packing import unpack
from gemmrepro.operation.swizzle import TILE_SIZE
from gemmrepro.testing.checking.advice import Mistake


def operands_of(roles: Mapping[str, Array], settings: Mapping[str, Any] | None = None) -> Operands:
    settings = settings or {}
    for role, tensor in roles.items():
        is_packed = tensor.dtype == np.uint32 and "packing" in settings
        if tensor.dtype not in FORMATS.values() and not is_packed:
            raise Mistake("unknown-format", role=role, found=str(tensor.dtype))
    operands = unpack(roles, **settings)
    if operands.a.shape[-1] != operands.b.shape[-2]:
        raise _mismatch(operands.a, operands.b, weight="weight" in roles)
    if "beta" in roles and "c" not in roles and roles["beta"].any():
        raise Mistake("beta-without-c")
    for side in SIDES:
        _require_blocks(operands, side)
    return operands if operands.bias is None else operands.having({"bias": _bias(operands, operands.bias)})


def fit_output(operands: Operands, out: Array) -> Array:
    """`out` in the product's shape. Sizes of 1 may have been dropped, and batches folded into rows."""
    shape = output_shape(operands)
    plain = {tuple(x for x in form if x != 1) for form in (shape, (math.prod(shape[:-1]), shape[-1]))}
    found = tuple(x for x in out.shape if x != 1)
    if found in plain or (len(shape) == 2 and out.shape[-1:] == shape[-1:] and out.size == math.prod(shape)):
        return out.reshape(shape)
    likely = {
        (*shape[:-1], shape[-1] / 2): "out-gated",
        (*shape[:-2], shape[-1], shape[-2]): "out-transposed",
    }
    if (operands.a.ndim, operands.b.ndim, len(shape)) == (2, 3, 3):
        likely[shape[1:]] = "out-grouped"
    shapes = f"`out` is {size(out.shape)}, but `a` times `b` is {size(shape)}"
    raise Mistake(likely.get(out.shape, "other-call"), shapes=shapes)


def size(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape)) or "a single number"


def _bias(operands: Operands, bias: Array) -> Array:
    """One row, or one for each group or matrix of `b`."""
    n = operands.b.shape[-1]
    if bias.size == n:
        return bias.reshape(-1)
    stack = operands.b.shape[:-2] if operands.group_ends is None else (operands.group_ends.size,)
    if stack and bias.shape in ((*stack, n), (*stack, 1, n)):
        return bias.reshape(*stack, 1, n)
    raise InputError(f"`bias` is {size(bias.shape)}, and n is {n}; give anything else that is added as `c`")


def _require_blocks(operands: Operands, side: Side) -> None:
    try:
        block_of(operands, side)
    except InputError as error:
        scale = getattr(operands, f"scale_{side}")
        if scale is not None and scale.itemsize == 1 and scale.size % TILE_SIZE == 0:
            raise Mistake("swizzled-shape", problem=str(error)) from None
        raise


def _mismatch(a: Array, b: Array, *, weight: bool) -> Mistake:
    second = f"`weight` must be n x {a.shape[-1]}" if weight else f"`b` must be {a.shape[-1]} x n"
    shapes = f"`a` is {size(a.shape)}, so {second}, but it is {size((b.mT if weight else b).shape)}"
    is_packed = b.dtype in (np.int32, np.uint8) and not is_integer(a.dtype)
    if a.shape[-1] == b.shape[-1] and not is_packed:
        return Mistake("weight-transposed" if weight else "b-transposed", shapes=shapes)
    if a.shape[-2] in b.shape[-2:] and not is_packed:
        return Mistake("a-transposed", shapes=shapes)
    return Mistake("packed-shape" if is_integer(a.dtype) or is_integer(b.dtype) else "other-call", shapes=shapes)
