"""GGUF's types, decoded by the `gguf` package. A row of n is a run of blocks, each with its scales among its bytes.

That package gives only the finished weights. The codes are what it gives once every scale is set to one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gemmrepro.core.formats import FORMATS, Array
from gemmrepro.errors import InputError
from gemmrepro.products.operands import spell_shape
from gemmrepro.products.packing.names import Named, refuse, take_needed


class _Scales(NamedTuple):
    scale: Array  # for each block, one value for each of its equal parts
    shift: Array | None
    neutral: dict[int, list[int]]  # by their place in a block, the bytes that make each scale 1 and each shift 0


_ONE, _ZERO = [0x00, 0x3C], [0x00, 0x00]  # in fp16


def _half(blocks: Array, place: int) -> Array:
    return np.ascontiguousarray(blocks[..., place : place + 2]).view(np.float16)


def _one_scale(blocks: Array) -> _Scales:
    return _Scales(_half(blocks, 0), None, {0: _ONE})


def _scale_and_shift(blocks: Array) -> _Scales:
    return _Scales(_half(blocks, 0), _half(blocks, 2), {0: _ONE + _ZERO})


def _exponent(blocks: Array) -> _Scales:
    return _Scales(blocks[..., :1].view(FORMATS["e8m0"]), None, {0: [127]})


def _eight_parts(blocks: Array) -> _Scales:
    """Each part has a scale and a minimum of 6 bits, which two fp16 numbers multiply."""
    parts = _gguf().quants.Q4_K.get_scale_min(blocks[..., 4:16].reshape(-1, 12))
    scales, minima = (x.reshape(*blocks.shape[:-1], 8).astype(np.float32) for x in parts)
    ones = [1] * 4 + [0] * 4 + [1] * 4
    return _Scales(_half(blocks, 0) * scales, -_half(blocks, 2) * minima, {0: _ONE + _ZERO + ones})


def _sixteen_parts(blocks: Array) -> _Scales:
    """The block ends with an int8 scale for each part, and an fp16 number that multiplies them."""
    scales = blocks[..., 192:208].view(np.int8).astype(np.float32)
    return _Scales(_half(blocks, 208) * scales, None, {192: [1] * 16 + _ONE})


class _Layout(NamedTuple):
    scales: Callable[[Array], _Scales]
    codes: str  # their format
    zero: int = 0


_LAYOUTS = {
    "q4_0": _Layout(_one_scale, "uint4", 8),
    "q4_1": _Layout(_scale_and_shift, "uint4"),
    "q5_0": _Layout(_one_scale, "uint8", 16),
    "q5_1": _Layout(_scale_and_shift, "uint8"),
    "q8_0": _Layout(_one_scale, "int8"),
    "iq4_nl": _Layout(_one_scale, "int8"),
    "mxfp4": _Layout(_exponent, "e2m1"),
    "q4_k": _Layout(_eight_parts, "uint4"),
    "q5_k": _Layout(_eight_parts, "uint8"),
    "q6_k": _Layout(_sixteen_parts, "uint8", 32),
}
# These are taken as their finished weights, with a scale of one to show that a kernel has to decode them.
_DECODED_WHOLE = "q2_k q3_k iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s iq4_xs tq1_0 tq2_0 nvfp4"
GGUF_TYPES = (*_LAYOUTS, *_DECODED_WHOLE.split())


def read_gguf(named: Named, name: str) -> Named:
    refuse(named, "scale_b", "zero_b", "shift_b")
    gguf = _gguf()
    kind = gguf.GGMLQuantizationType[name.upper()]
    block_length, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    raw, k = take_needed(named, "weight", "weight", "b"), named["a"].shape[-1]
    if not k or k % block_length:
        raise InputError(f"{name} has blocks of {block_length}, and k = {k} is no multiple of that")
    row_bytes = k // block_length * block_bytes
    if raw.ndim == 1 and raw.size % row_bytes == 0:
        raw = raw.reshape(-1, row_bytes)
    if raw.dtype not in (np.uint8, np.int8) or raw.shape[-1] != row_bytes or not raw.size:
        given = f"{raw.dtype} of {spell_shape(raw.shape)}"
        raise InputError(
            f"with k = {k}, GGUF's {name} is uint8 of n x {row_bytes}, but this weight is {given}; "
            "4-bit floats whose scales are a tensor of their own have the packing fp4"
        )
    raw = np.array(raw, order="C").view(np.uint8)  # a copy, whose scales are overwritten
    if name not in _LAYOUTS:
        return named | {"b": gguf.dequantize(raw, kind).mT, "scale_b": np.ones((), np.float32)}

    layout, blocks = _LAYOUTS[name], raw.reshape(*raw.shape[:-1], -1, block_bytes)
    found = layout.scales(blocks.copy())
    for place, neutral in found.neutral.items():
        blocks[..., place : place + len(neutral)] = neutral
    codes = gguf.dequantize(raw, kind) + layout.zero
    named |= {"b": codes.astype(FORMATS[layout.codes]).mT, "block_b": (block_length // found.scale.shape[-1], 1)}
    named["scale_b"] = found.scale.reshape(*raw.shape[:-1], -1).mT
    if found.shift is not None:
        named["shift_b"] = found.shift.reshape(*raw.shape[:-1], -1).mT
    if layout.zero:
        named["zero_b"] = np.array(layout.zero, np.uint8)
    return named


def _gguf() -> Any:
    try:
        import gguf
    except ImportError:
        raise InputError("GGUF's types need the gguf package: install gemmrepro[gguf]") from None
    return gguf
