"""What arithmetic needs to know of a number format, and conversions between formats."""

from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from gemmrepro.operation.formats import FORMATS, Array, round_to

TF32_DROPPED_BITS = 13


class Limits(NamedTuple):
    fraction: int  # bits
    least: int  # exponent of the least normal number
    greatest: int  # exponent of the largest
    largest: float

    @property
    def unit(self) -> float:
        """The unit roundoff: the largest relative error of rounding to nearest."""
        return 2.0 ** -(self.fraction + 1)

    @property
    def tiny(self) -> float:
        return 2.0**self.least

    def half_ulp(self, values: Array) -> Array:
        binade = (values.view(np.uint64) & np.uint64(0x7FF << 52)).view(np.float64)
        half: Array = np.clip(binade, self.tiny, 2.0**self.greatest) * self.unit
        return half


@cache
def limits(name: str) -> Limits:
    info = ml_dtypes.finfo(FORMATS[name])  # type: ignore[no-untyped-call]
    return Limits(int(info.nmant), int(info.minexp), int(info.maxexp) - 1, float(info.max))


def widen(tensor: Array, dtype: type[np.floating] = np.float64) -> Array:
    """A plain cast, except that formats of one byte go by table, which is several times faster."""
    if tensor.itemsize == 1 and tensor.dtype.kind not in "iu" and isinstance(tensor, np.ndarray):
        table: Array = np.arange(256, dtype=np.uint8).view(tensor.dtype).astype(dtype)
        return table[tensor.view(np.uint8)]
    return tensor.astype(dtype, copy=False)


def round_inputs(tensor: Array, mode: str) -> Array:
    """As fp32, after rounding to a 16-bit format or in one of the ways to TF32."""
    if mode in FORMATS:
        return widen(round_to(widen(tensor), FORMATS[mode]), np.float32)
    single = widen(tensor, np.float32)
    bits, half = single.view(np.uint32), np.uint32(1 << TF32_DROPPED_BITS - 1)
    carry = half - 1 + (bits >> TF32_DROPPED_BITS & 1) if mode == "tf32" else half * (mode == "tf32-away")
    rounded = ((bits + carry) >> TF32_DROPPED_BITS << TF32_DROPPED_BITS).view(np.float32)
    return np.where(np.isnan(single), single, rounded)


def quantum(values: Array, axis: int) -> Array:
    """The largest power of two that divides every value along the axis, or 0 if they span more than 62 bits."""
    largest = np.maximum(values.max(axis, keepdims=True, initial=0), -values.min(axis, keepdims=True, initial=0))
    unit = np.ldexp(1.0, np.frexp(largest)[1] - 62)
    whole = (scaled := values / unit).astype(np.int64)
    used = np.bitwise_or.reduce(whole, axis, keepdims=True)
    return np.where((whole == scaled).all(axis, keepdims=True), np.where(used, unit * (used & -used), np.inf), 0)


def differ(x: Array, y: Array) -> Array:
    """By value. Zeros of either sign agree, and so do NaNs, whose payload no format promises."""
    different: Array = (x != y) & ~(np.isnan(x) & np.isnan(y))
    return different


def finite_part(values: Array) -> Array:
    """With zeros for infinities and NaNs. The array itself if it has none."""
    finite = np.isfinite(values)
    return values if finite.all() else np.where(finite, values, 0)


def bits_differ(x: Array, y: Array) -> Array:
    different: Array = x.view(f"u{x.itemsize}") != y.view(f"u{y.itemsize}")
    return different


@cache
def has_infinity(name: str) -> bool:
    return bool(np.isinf(round_to(np.array([np.inf]), FORMATS[name]).astype(np.float32)).all())


def interleaved(values: Array) -> Array:
    """Complex values as real ones, with twice the columns: each real part and then its imaginary part."""
    return np.ascontiguousarray(values).view(values.real.dtype)
