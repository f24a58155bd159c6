"""Scales, zero points and shifts, from the ways in which they are stored to the way in which their matrix lies."""

import math
from collections.abc import Collection

import numpy as np

from gemmrepro.core.formats import FORMATS, Array, is_integer, name_of, widen
from gemmrepro.errors import InputError
from gemmrepro.products.blocks import TILE_BLOCKS, TILE_LINES, TILE_SIZE, block_of, count_blocks, even_size, unswizzle
from gemmrepro.products.operands import Block, Operands, Side, companions, spell_shape
from gemmrepro.products.packing.names import Named
from gemmrepro.products.product import K_AXIS

_NVFP4_BLOCK, _MX_BLOCK, _FP8_BLOCK = 16, 32, 128


def arranged(operands: Operands, side: Side, named: Named, swizzled: bool, has_weight: bool) -> Operands:
    """With the companions of one side lying as it does."""
    matrix, scale = getattr(operands, side), f"scale_{side}"
    given = {name: getattr(operands, name) for name in companions(side) if getattr(operands, name) is not None}
    by_line = _take_stored_by_line(side, matrix, named, given)
    if not given and not by_line:
        return operands
    stored = (given | by_line).get(scale)

    changed = {name: _from_lines(x, side, matrix) for name, x in by_line.items()}
    changed |= {name: _best_fit(operands, side, name, x, has_weight) for name, x in given.items()}
    if swizzled and stored is not None and stored.size > 1:
        changed[scale], length = _unswizzled(operands, side, stored)
        operands = operands.having({f"block_{side}": (1, length) if side == "a" else (length, 1)})
    operands = operands.having(changed)
    if stored is None:
        return operands
    operands = operands.having({scale: _without_padding(operands, side)})
    operands = operands.having({scale: _from_bytes(operands, side)})
    if getattr(operands, f"block_{side}") is None:
        operands = operands.having({f"block_{side}": _even_block_if_shown(operands, side)})
    return operands


def with_global_scales(operands: Operands, named: Named) -> Operands:
    """NVFP4 has a second scale for the whole tensor. ModelOpt's multiplies, and those of compressed-tensors divide."""
    powers = {"weight_scale_2": 1, "weight_global_scale": -1}
    if is_quantised(operands.a):
        powers["input_global_scale"] = -1
    if operands.a.dtype == FORMATS["e2m1"] and operands.scale_a is not None:  # beside its block scales
        powers["input_scale"] = 1
    present = {name: named.pop(name) for name in powers if name in named}
    if not present or operands.alpha is not None:  # a kernel's alpha is the product of these
        return operands
    alpha = np.ones(())
    for name, scale in present.items():
        factor = scale.astype(np.float64) ** powers[name]
        alpha = alpha * (factor.reshape(()) if factor.size == 1 else factor.reshape(-1, 1, 1))  # or one per expert
    return operands.having({"alpha": np.asarray(alpha)})


def even_block(operands: Operands, side: Side) -> Block | None:
    """Equal blocks that fit the scales as well as the inferred ones do: 96 and 128 both cut 288 k in three."""
    matrix, scale = getattr(operands, side), getattr(operands, f"scale_{side}")
    if scale is None or scale.ndim < 2:
        return None
    try:
        inferred = block_of(operands, side)
    except InputError:
        return None
    rows, columns = (
        size if size == 1 else even_size(extent, count) or size
        for size, extent, count in zip(inferred, matrix.shape[-2:], scale.shape[-2:], strict=True)
    )
    return None if (rows, columns) == inferred else (rows, columns)


def _even_block_if_shown(operands: Operands, side: Side) -> Block | None:
    """A quantiser gives each block's largest value the furthest code, so the codes show where the blocks are."""
    even = even_block(operands, side)
    if even is None:
        return None
    matrix, scale = getattr(operands, side), getattr(operands, f"scale_{side}")
    sizes = np.abs(widen(np.asarray(matrix), np.float32))
    furthest = sizes.max(initial=0)
    if name_of(matrix.dtype).startswith("int"):  # these reach one further below zero than above it
        furthest -= 1

    def share_with_furthest_code(block: Block) -> float:
        peaks = sizes
        for axis in (-2, -1):
            size = sizes.shape[axis] if scale.shape[axis] == 1 else block[axis]
            peaks = np.maximum.reduceat(peaks, np.arange(0, sizes.shape[axis], size), axis)
        return float(np.mean(peaks >= furthest))

    is_shown = sizes.size and share_with_furthest_code(block_of(operands, side)) < share_with_furthest_code(even) == 1
    return even if is_shown else None


def is_quantised(matrix: Array) -> bool:
    return matrix.itemsize == 1 or is_integer(matrix.dtype)


def _take_stored_by_line(side: Side, matrix: Array, named: Named, given: Collection[str]) -> dict[str, Array]:
    """The companions that have a row for each row of `a`, or for each row of `weight`, unless they are `given`."""
    if side == "b":
        names = {"weight_scale": "scale_b", "weight_zero_point": "zero_b"}
    elif is_quantised(matrix):
        names = {"x_scale": "scale_a", "input_scale": "scale_a"}
    else:  # a checkpoint's input_scale is for an input that is yet to be quantised
        names = {"x_scale": "scale_a"}
    taken: dict[str, Array] = {}
    for name, ours in names.items():
        if name in named and ours not in (*given, *taken):
            taken[ours] = named.pop(name)
    return taken


def _from_lines(tensor: Array, side: Side, matrix: Array) -> Array:
    """A tensor with fewer dimensions than its matrix has one value for each line, or for each expert."""
    if tensor.size == 1:
        return tensor.reshape(())
    by_line = matrix if side == "a" else matrix.mT
    if tensor.ndim < matrix.ndim and tensor.shape == by_line.shape[: tensor.ndim]:
        tensor = tensor.reshape(tensor.shape + (1,) * (matrix.ndim - tensor.ndim))
    elif tensor.ndim == 1:
        tensor = tensor[:, None]
    return tensor if side == "a" else tensor.mT


def _best_fit(operands: Operands, side: Side, name: str, tensor: Array, beside_weight: bool) -> Array:
    """As it was given, unless its shape says that it has a value for each line, or that it lies as `weight` does."""
    matrix = getattr(operands, side)
    if tensor.size == 1:
        return tensor
    candidates = [tensor]
    if tensor.ndim < matrix.ndim or (side == "b" and beside_weight):
        candidates.append(_from_lines(tensor, side, matrix))
    alone = Operands(operands.a, operands.b, **operands.settings())
    return min(candidates, key=lambda candidate: _oddness(alone.having({name: candidate}), side, candidate))


def _oddness(operands: Operands, side: Side, companion: Array) -> int:
    """0 if it plainly broadcasts, 1 for blocks that are lines or squares, 2 for other blocks, 3 if nothing fits."""
    try:
        block = block_of(operands, side)
        np.broadcast_shapes(companion.shape[:-2], getattr(operands, side).shape[:-2])
    except ValueError:
        return 3
    if block == (1, 1):
        return 0
    return 1 if 1 in block or block[0] == block[1] else 2


def _unswizzled(operands: Operands, side: Side, stored: Array) -> tuple[Array, int]:
    """The scales, and the length of their blocks along k."""
    matrix = getattr(operands, side)
    *batches, lines, k = (matrix if side == "a" else matrix.mT).shape
    line_tiles = count_blocks(lines, TILE_LINES)
    lengths = _possible_lengths(operands, side, stored)
    k_tiles = {length: count_blocks(count_blocks(k, length), TILE_BLOCKS) for length in lengths}
    sizes = {length: math.prod(batches) * line_tiles * k_tiles[length] * TILE_SIZE for length in lengths}
    fitting = [length for length in lengths if sizes[length] == stored.size]
    if len(fitting) != 1:
        wanted = " or ".join(f"{sizes[length]:,} for blocks of {length}" for length in lengths)
        raise InputError(
            f"the swizzled scale_{side} has {stored.size:,} values, and {side} of {spell_shape(matrix.shape)} "
            f"takes {wanted}; if the scales are swizzled, give block_{side}"
        )
    (length,) = fitting
    scales = unswizzle(stored, lines, count_blocks(k, length)).reshape(*batches, lines, -1)
    return scales if side == "a" else scales.mT, length


def _possible_lengths(operands: Operands, side: Side, stored: Array) -> list[int]:
    if getattr(operands, f"block_{side}") is not None:
        return [block_of(Operands(operands.a, operands.b, **operands.settings()), side)[K_AXIS[side]]]
    if stored.dtype == FORMATS["e4m3"]:
        return [_NVFP4_BLOCK]
    if stored.dtype == FORMATS["e8m0"] or getattr(operands, side).dtype != FORMATS["e2m1"]:
        return [_MX_BLOCK]
    return [_NVFP4_BLOCK, _MX_BLOCK]


def _without_padding(operands: Operands, side: Side) -> Array:
    """cuBLAS takes the scales of 128 x 128 blocks with their number along k padded to a multiple of 4."""
    scale: Array = getattr(operands, f"scale_{side}")
    matrix, k_axis = getattr(operands, side), K_AXIS[side]
    shape = [count_blocks(extent, _FP8_BLOCK) for extent in matrix.shape[-2:]]
    count = shape[k_axis]
    shape[k_axis] = count_blocks(count, TILE_BLOCKS) * TILE_BLOCKS
    if getattr(operands, f"block_{side}") is not None:
        has_such_blocks = np.array_equal(getattr(operands, f"block_{side}"), (_FP8_BLOCK, _FP8_BLOCK))
    else:  # the same shape could mean shorter blocks, so the other side's scales must speak for these
        other = operands.scale_b if side == "a" else operands.scale_a
        has_such_blocks = other is not None and other.ndim >= 2 and other.shape[-3 - k_axis] == count
        has_such_blocks = has_such_blocks and matrix.itemsize == 1
    if has_such_blocks and list(scale.shape[-2:]) == shape:
        scale = np.take(scale, range(count), k_axis)
    return scale


def _from_bytes(operands: Operands, side: Side) -> Array:
    """Block scales of fp4 and fp8 are often held as uint8. NVFP4's are then e4m3, and all others are exponents."""
    scale: Array = getattr(operands, f"scale_{side}")
    matrix = getattr(operands, side)
    if scale.dtype != np.uint8 or scale.ndim < 2 or matrix.itemsize > 1 or is_integer(matrix.dtype):
        return scale
    k, count = matrix.shape[K_AXIS[side]], scale.shape[K_AXIS[side]]
    if matrix.dtype == FORMATS["e2m1"] and count == count_blocks(k, _NVFP4_BLOCK):
        return scale.view(FORMATS["e4m3"])
    return scale.view(FORMATS["e8m0"]) if count < k and (count > 1 or k <= _MX_BLOCK) else scale
