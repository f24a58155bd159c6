"""Four-bit floating-point weights: e2m1, and bitsandbytes' tables for NF4 and its own FP4."""

import json
import math
from typing import Any

import numpy as np

from gemmrepro.core.bits import fp4_pairs, high_nibble_first
from gemmrepro.core.formats import Array
from gemmrepro.errors import InputError
from gemmrepro.products.blocks import count_blocks
from gemmrepro.products.packing.names import Named, take, take_needed

# From Dettmers and others, "QLoRA", 2023, appendix E.
_NF4 = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
# The magnitudes in bitsandbytes' FP4, which is not e2m1. The highest bit of a code is its sign.
_FP4_MAGNITUDES = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3], np.float32) / 12
_TABLES = {"nf4": _NF4, "fp4": np.concatenate([_FP4_MAGNITUDES, -_FP4_MAGNITUDES])}
_NESTED_BLOCK = 256
_BYTES = (np.uint8, np.int8)


def read_fp4(named: Named) -> Named:
    """Each matrix that is stored as bytes holds two values to a byte along k."""
    if "absmax" in named:
        return read_bitsandbytes(named, "fp4")
    if named["a"].dtype in _BYTES:
        named["a"] = fp4_pairs(named["a"])
    k = named["a"].shape[-1]
    if "b" in named and _fits_only_as_weight(named["b"], k):
        named = as_weight(named)
    if "weight" in named and named["weight"].dtype in _BYTES:
        weight = named["weight"]
        named["weight"] = fp4_pairs(weight.reshape(*weight.shape[:-2], -1) if _is_in_blocks(weight, k) else weight)
    if "b" in named and named["b"].dtype in _BYTES:
        named["b"] = fp4_pairs(named["b"], -2 if named["b"].ndim > 1 else -1)
    return named


def as_weight(named: Named) -> Named:
    """A checkpoint's n x k weight and its scales, where they were given as `b` and `scale_b`."""
    for ours, stored in {"b": "weight", "scale_b": "weight_scale"}.items():
        if ours in named and stored not in named:
            named[stored] = named.pop(ours)
    return named


def _fits_only_as_weight(b: Array, k: int) -> bool:
    if b.dtype not in _BYTES or b.ndim < 2 or 2 * b.shape[-2] == k:
        return False
    return bool(2 * b.shape[-1] == k or _is_in_blocks(b, k))


def _is_in_blocks(weight: Array, k: int) -> bool:
    """gpt-oss gives the bytes of each block an axis of their own: its weights are experts x n x k/32 x 16."""
    return weight.ndim > 2 and weight.shape[-2] > 1 and 2 * math.prod(weight.shape[-2:]) == k


def read_bitsandbytes(named: Named, kind: str) -> Named:
    """The n x k weight is flattened and then cut into blocks, so a block may run on into the next row.

    `kind` names the table of values, unless the tensors have their own or name another.
    """
    packed = take_needed(named, "weight", "weight", "b")
    if packed.dtype != np.uint8 and packed.shape[-1] != 1:  # `quant_storage` views one column of bytes as floats
        raise InputError(f"a 4-bit weight of bitsandbytes is uint8, but this one is {packed.dtype}")
    state = _state(named)
    absmax = _absmax(named, state)
    codes, k = high_nibble_first(packed.reshape(-1).view(np.uint8)), named["a"].shape[-1]
    if not k or codes.size % k > 1:  # an odd number of weights leaves one nibble spare
        raise InputError(f"the weight holds {codes.size:,} values of 4 bits, which is no multiple of k = {k}")
    n = codes.size // k
    sizes = [2**bits for bits in range(4, 13) if count_blocks(n * k, 2**bits) == absmax.size]
    if not sizes:
        raise InputError(f"`absmax` has {absmax.size:,} values, which fits no size of block for {n} x {k} weights")
    table = named.pop("quant_map", _TABLES.get(str(state.get("quant_type")), _TABLES[kind]))
    if table.shape != _NF4.shape:
        raise InputError("`quant_map` must have 16 values")
    shared = math.gcd(sizes[0], k)  # so many k have one scale in every row
    scales = absmax[np.arange(0, n * k, shared) // sizes[0]].reshape(n, -1)
    return named | {"b": table[codes[: n * k]].reshape(n, k).T, "scale_b": scales.T, "block_b": (shared, 1)}


def _state(named: Named) -> dict[str, Any]:
    """A state dict holds whatever is no tensor as the bytes of a JSON object."""
    stored = take(named, "quant_state")
    try:
        return {} if stored is None else dict(json.loads(np.asarray(stored).tobytes()))
    except (ValueError, TypeError):
        raise InputError("`quant_state` is not the JSON that bitsandbytes writes") from None


def _absmax(named: Named, state: dict[str, Any]) -> Array:
    """With double quantisation the scales are themselves codes into a table, with scales and an offset."""
    absmax = take_needed(named, "absmax", "absmax", "scale_b", "weight_scale").reshape(-1)
    if absmax.dtype != np.uint8:
        return absmax
    table, scales = (take_needed(named, name, name) for name in ("nested_quant_map", "nested_absmax"))
    if table.shape != (256,) or scales.shape != (count_blocks(absmax.size, _NESTED_BLOCK),):
        raise InputError(f"`nested_quant_map` must have 256 values, and `nested_absmax` one for each {_NESTED_BLOCK}")
    offset = named.pop("nested_offset", state.get("nested_offset"))
    if not isinstance(offset, float | int | np.ndarray):
        raise InputError("`absmax` is itself quantised, so it needs `nested_offset`, or a `quant_state` that has one")
    decoded: Array = table[absmax] * scales[np.arange(absmax.size) // _NESTED_BLOCK] + np.asarray(offset, np.float32)
    return decoded
