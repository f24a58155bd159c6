"""Small numbers taken out of bytes and words."""

import numpy as np

from gemmrepro.core.formats import FORMATS, Array


def fields(packed: Array, bits: int, axis: int = -1) -> Array:
    """Unsigned numbers of 1 to 8 bits that run densely along an axis, lowest bits first, even across words."""
    by_line = np.moveaxis(packed, axis, -1)
    lines = by_line.shape[:-1]
    raw = np.ravel(by_line).view(np.uint8).reshape(*lines, by_line.shape[-1] * packed.itemsize)
    count = raw.shape[-1] * 8 // bits
    if 8 % bits == 0:
        shifted = np.stack([raw >> shift for shift in range(0, 8, bits)], axis=-1)  # a short last axis would be slow
        values: Array = (shifted & (2**bits - 1)).reshape(*lines, count)
    else:
        single_bits = np.unpackbits(raw, axis=-1, count=count * bits, bitorder="little")
        values = np.packbits(single_bits.reshape(*lines, count, bits), axis=-1, bitorder="little")[..., 0]
    return np.moveaxis(values, -1, axis)


def high_nibble_first(packed: Array) -> Array:
    return fields((packed << 4) | (packed >> 4), 4)


def fp4_pairs(packed: Array, axis: int = -1) -> Array:
    """e2m1 values, two to a byte, with the low nibble first."""
    return fields(packed, 4, axis).view(FORMATS["e2m1"])
