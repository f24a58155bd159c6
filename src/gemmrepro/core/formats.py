"""The table of number formats, what arithmetic needs to know of each, and conversions between them."""

from collections.abc import Collection
from functools import cache
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gemmrepro.errors import InputError

Array = NDArray[Any]
DType = np.dtype[Any]


class Format(NamedTuple):
    name: str
    scalar_type: Any
    kind: Literal["float", "integer", "complex", "boolean"]
    safetensors: str = ""  # its code in that container, which has none for formats that fill only part of a byte
    spellings: tuple[str, ...] = ()  # beside our name and NumPy's


TABLE = (
    Format("fp64", np.float64, "float", "F64", ("double", "f64")),
    Format("fp32", np.float32, "float", "F32", ("float", "f32")),
    Format("fp16", np.float16, "float", "F16", ("half", "f16")),
    Format("bf16", ml_dtypes.bfloat16, "float", "BF16"),
    Format("e4m3", ml_dtypes.float8_e4m3fn, "float", "F8_E4M3", ("e4m3fn", "fp8_e4m3")),
    Format("e5m2", ml_dtypes.float8_e5m2, "float", "F8_E5M2", ("fp8_e5m2",)),
    Format("e4m3fnuz", ml_dtypes.float8_e4m3fnuz, "float", "F8_E4M3FNUZ"),
    Format("e5m2fnuz", ml_dtypes.float8_e5m2fnuz, "float", "F8_E5M2FNUZ"),
    Format("e4m3b11fnuz", ml_dtypes.float8_e4m3b11fnuz, "float"),
    Format("e4m3ieee", ml_dtypes.float8_e4m3, "float"),
    Format("e3m4", ml_dtypes.float8_e3m4, "float"),
    Format("e8m0", ml_dtypes.float8_e8m0fnu, "float", "F8_E8M0", ("ue8m0", "e8m0fnu")),
    Format("e3m2", ml_dtypes.float6_e3m2fn, "float"),
    Format("e2m3", ml_dtypes.float6_e2m3fn, "float"),
    Format("e2m1", ml_dtypes.float4_e2m1fn, "float"),
    Format("int2", ml_dtypes.int2, "integer"),
    Format("uint2", ml_dtypes.uint2, "integer"),
    Format("int4", ml_dtypes.int4, "integer"),
    Format("uint4", ml_dtypes.uint4, "integer"),
    Format("int8", np.int8, "integer", "I8"),
    Format("uint8", np.uint8, "integer", "U8"),
    Format("int16", np.int16, "integer", "I16"),
    Format("int32", np.int32, "integer", "I32"),
    Format("int64", np.int64, "integer", "I64"),
    Format("complex64", np.complex64, "complex", "C64", ("cfloat",)),
    Format("complex128", np.complex128, "complex", "", ("cdouble",)),
    Format("bool", np.bool_, "boolean", "BOOL", ("boolean",)),  # of a mask
)

FORMATS: dict[str, DType] = {row.name: np.dtype(row.scalar_type) for row in TABLE}
NUMBER_FORMATS = {row.name: FORMATS[row.name] for row in TABLE if row.kind != "boolean"}
_NAMES = {dtype: name for name, dtype in FORMATS.items()}
_SPELLINGS = {word: row.name for row in TABLE for word in (row.name, FORMATS[row.name].name, *row.spellings)}
_INTEGERS = {FORMATS[row.name] for row in TABLE if row.kind in ("integer", "boolean")}


def canonical(spelling: str, among: Collection[str] = NUMBER_FORMATS) -> str:
    """Our name for a format as people write it: `BF16`, `bfloat16`, `torch.bfloat16`."""
    name = _SPELLINGS.get(spelling.strip().lower().rpartition(".")[2])
    if name is None or name not in among:
        raise InputError(f"unknown number format {spelling!r}; use one of {', '.join(among)}")
    return name


def name_of(dtype: DType) -> str:
    if dtype not in _NAMES:
        raise InputError(f"{dtype} is not a supported number format; use one of {', '.join(FORMATS)}")
    return _NAMES[dtype]


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu" or dtype in _INTEGERS


def round_to(values: Array, dtype: DType) -> Array:
    """fp64 values rounded once, to nearest even.

    A plain cast to bf16 or fp8 passes through fp32 and so rounds twice. Rounding that first step to odd makes the
    second one correct (Boldo and Melquiond, 2008).
    """
    with np.errstate(over="ignore", invalid="ignore"):
        if is_integer(dtype) or dtype.itemsize >= 4:
            return values.astype(dtype)
        single = values.astype(np.float32)
        overshot, inexact = np.abs(single) > np.abs(values), single != values
        odd: Array = (single.view(np.uint32) - overshot) | inexact
        return odd.view(np.float32).astype(dtype)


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
        # With only its exponent's bits, an fp64 number is the power of two at or below its size.
        binade = (values.view(np.int64) & (0x7FF << 52)).view(np.float64)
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
    bits, half = single.view(np.int32), 1 << TF32_DROPPED_BITS - 1
    # What is added before the low bits are cut. With one less than half, a tie rounds up only from an odd last bit.
    carry: Array | int = half if mode == "tf32-away" else 0
    if mode == "tf32":
        carry = half - 1 + (bits >> TF32_DROPPED_BITS & 1)
    rounded = ((bits if mode == "tf32-cut" else bits + carry) & -(1 << TF32_DROPPED_BITS)).view(np.float32)
    return np.where(np.isnan(single), single, rounded)


def quantum(values: Array, axis: int) -> Array:
    """The largest power of two that divides every value along the axis, or 0 if they span more than 62 bits."""
    largest = np.maximum(values.max(axis, keepdims=True, initial=0), -values.min(axis, keepdims=True, initial=0))
    unit = np.ldexp(1.0, np.frexp(largest)[1] - 62)
    scaled = values / unit
    whole = scaled.astype(np.int64)
    used_bits = np.bitwise_or.reduce(whole, axis, keepdims=True)
    lowest_bit = used_bits & -used_bits
    divisor = np.where(used_bits, unit * lowest_bit, np.inf)  # anything divides zeros
    return np.where((whole == scaled).all(axis, keepdims=True), divisor, 0)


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
