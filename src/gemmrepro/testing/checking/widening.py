"""Tensors brought back to the formats that the call had."""

from collections.abc import Mapping

import numpy as np

from gemmrepro.errors import InputError
from gemmrepro.operation.formats import FORMATS, Array, DType, canonical, is_integer, name_of, round_to
from gemmrepro.operation.operands import Operands

PRECISION = {"bf16": 8, "fp16": 11, "fp32": 24, "e4m3": 4, "e5m2": 3}
_BLOCK = 2**22


def narrowed(tensor: Array, dtype: DType) -> Array | None:
    """The same values in another format, or None if it cannot hold one of them."""
    if tensor.dtype == dtype:
        return tensor
    tensor, result = np.asarray(tensor), np.empty(tensor.shape, dtype)
    wide, narrow = np.atleast_1d(tensor, result)
    step = max(1, _BLOCK * len(wide) // max(1, wide.size))
    for first in range(0, len(wide), step):
        values, cast = wide[first : first + step], narrow[first : first + step]
        if values.itemsize < 4:  # ml_dtypes cannot cast between all of its formats
            values = values.astype(np.float32)
        with np.errstate(all="ignore"):
            cast[...] = values
            if not ((cast.astype(values.dtype) == values) | (values != values)).all():
                return None
    return result


def declared(
    roles: Mapping[str, Array], dtype: str | None, out_dtype: str | None, packing: str | None
) -> dict[str, Array]:
    """The tensors in the formats that the user says the call had. Inputs are rounded, as the call's cast did."""
    spellings = {"a": dtype, "b": dtype, "weight": dtype, "out": out_dtype}
    if packing is not None:  # packed bytes stay as they are
        spellings |= {"b": None, "weight": None} | ({"a": None} if roles["a"].dtype == np.uint8 else {})
    result = dict(roles)
    for role, spelling in spellings.items():
        if spelling is not None and role in roles:
            result[role] = _in_format(role, roles[role], FORMATS[canonical(spelling)])

    # Whoever saved the inputs as their bits did the same to all that had their format. An int8 output may be just that.
    bits, real = roles["a"].dtype, result["a"].dtype
    if is_integer(bits) and not is_integer(real) and bits.itemsize == real.itemsize > 1:
        alike = ("c", "bias") if out_dtype else ("c", "bias", "out")
        result |= {role: roles[role].view(real) for role in alike if role in roles and roles[role].dtype == bits}
    return result


def _in_format(role: str, tensor: Array, target: DType) -> Array:
    if tensor.dtype == target:
        return tensor
    if tensor.dtype.kind in "iu" and not is_integer(target) and tensor.itemsize == target.itemsize:
        return tensor.view(target)
    if tensor.dtype.kind == "c" and target.kind != "c":
        raise InputError(f"`{role}` is complex, and {name_of(target)} is not; name the format that the call used")
    if role != "out" and target.kind == "c":
        return tensor.astype(target)
    if role != "out" and not is_integer(target):
        return round_to(tensor.astype(np.float64), target)
    if (same := narrowed(tensor, target)) is None:
        raise InputError(f"`{role}` holds values that {name_of(target)} cannot; name the format that the call used")
    return same


def narrowed_inputs(operands: Operands, dtype: DType) -> Operands:
    """`a` and `b`, and with them `c` and `bias`, in the output's format where they are wider and fit it."""
    if is_integer(dtype) or dtype.itemsize == 1 or dtype.kind == "c":
        return operands
    tensors = operands.tensors()
    wide = [x for x in ("a", "b", "c", "bias") if x in tensors and tensors[x].dtype in (np.float32, np.float64)]
    fits = {
        x: y for x in wide if tensors[x].itemsize > dtype.itemsize and (y := narrowed(tensors[x], dtype)) is not None
    }
    return operands.having(fits) if fits and all(x in fits for x in ("a", "b") if x in wide) else operands
