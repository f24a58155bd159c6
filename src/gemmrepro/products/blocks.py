"""Blocks: the rows and columns of a matrix that share one scale, zero point and shift."""

from numbers import Integral
from typing import Any

import numpy as np

from gemmrepro.core.formats import Array
from gemmrepro.errors import InputError
from gemmrepro.products.operands import Block, Operands, Side, companions, spell_shape

# A block is a whole number of tensor-core steps. Other sizes that happen to divide an axis more likely mean a slip.
_LEAST_EVEN_SIZE = 16


def block_of(operands: Operands, side: Side) -> Block:
    """The block that was given, or else the one that fits the companions' shapes: of powers of two, or else even.

    Along each axis a companion has one value for all lines, one for each line, or one for each block.
    """
    tensors = {name: x for name in companions(side) if (x := getattr(operands, name)) is not None}
    given = getattr(operands, f"block_{side}")
    if not tensors and given is None:
        return 1, 1
    matrix = getattr(operands, side).shape
    shapes = {name: (1, 1, *x.shape) for name, x in tensors.items()}
    block = _inferred(side, matrix, shapes) if given is None else _checked(side, given)
    for name, shape in shapes.items():
        for axis in (-2, -1):
            if shape[axis] not in (1, matrix[axis], count_blocks(matrix[axis], block[axis])):
                wanted = (count_blocks(matrix[-2], block[0]), count_blocks(matrix[-1], block[1]))
                raise InputError(
                    f"{name} is {spell_shape(tensors[name].shape)}, but {side} is {spell_shape(matrix)}, "
                    f"which has {spell_shape(wanted)} blocks of {spell_shape(block)}"
                )
    return block


def count_blocks(extent: int, size: int) -> int:
    """The last block may be short."""
    return -(-extent // size)


def even_size(extent: int, count: int) -> int | None:
    """The size of so many equal blocks, such as 96, if kernels could have it."""
    if not count or not extent or extent % (count * _LEAST_EVEN_SIZE):
        return None
    return extent // count


def per_line(companion: Array, axis: int, size: int, extent: int) -> Array:
    """With each block's value repeated for all its lines along one axis. What already broadcasts is left as it is."""
    if companion.ndim < -axis or companion.shape[axis] in (1, extent):
        return companion
    lines: Any = (..., slice(extent), *[slice(None)] * (-1 - axis))
    repeated: Array = np.repeat(companion, size, axis)[lines]
    return repeated


def _checked(side: Side, given: object) -> Block:
    sizes = list(given) if isinstance(given, tuple | list | np.ndarray) else []
    if len(sizes) != 2 or not all(isinstance(size, Integral) and int(size) > 0 for size in sizes):
        raise InputError(f"block_{side} must be a number of rows and a number of columns, such as (1, 128)")
    return int(sizes[0]), int(sizes[1])


def _inferred(side: Side, matrix: tuple[int, ...], shapes: dict[str, tuple[int, ...]]) -> Block:
    block = [1, 1]
    for name, shape in shapes.items():
        for axis in (-2, -1):
            count, extent = shape[axis], matrix[axis]
            if count in (1, extent):
                continue
            # Doubling the size halves the count, so no two powers of two give the same count above 1.
            sizes = [2**bits for bits in range(extent.bit_length()) if count_blocks(extent, 2**bits) == count]
            size = sizes[0] if sizes else even_size(extent, count)
            if size is None:
                raise InputError(
                    f"{name} is {spell_shape(shape[2:])}, which does not broadcast to {spell_shape(matrix)}, "
                    f"and no block of powers of two fits it, nor do equal blocks; "
                    f"if it has one value per block, give block_{side}"
                )
            block[axis] = size
    return block[0], block[1]


TILE_LINES, TILE_BLOCKS = 128, 4  # scales for blocks of 128 x 128 are not swizzled, but are padded to as many blocks
TILE_SIZE = TILE_LINES * TILE_BLOCKS


def swizzle(scales: Array) -> Array:
    """From lines x blocks, to a flat array."""
    lines, blocks = scales.shape
    padded = np.pad(scales, ((0, -lines % TILE_LINES), (0, -blocks % TILE_BLOCKS)))
    tiles = padded.reshape(count_blocks(lines, TILE_LINES), 4, 32, count_blocks(blocks, TILE_BLOCKS), TILE_BLOCKS)
    return tiles.swapaxes(1, 3).ravel()


def unswizzle(stored: Array, lines: int, blocks: int) -> Array:
    """To batches x lines x blocks."""
    line_tiles, block_tiles = count_blocks(lines, TILE_LINES), count_blocks(blocks, TILE_BLOCKS)
    tiles = stored.reshape(-1, line_tiles, block_tiles, 32, 4, TILE_BLOCKS).swapaxes(2, 4)
    return tiles.reshape(-1, line_tiles * TILE_LINES, block_tiles * TILE_BLOCKS)[:, :lines, :blocks]
