"""A product's operands, rebuilt from its seed."""

from typing import Any

import data
import ml_dtypes
import numpy as np
from data import Stream
from product import Product

from gemmrepro.core.formats import FORMATS, Array
from gemmrepro.core.hashing import identity, inputs_sha256
from gemmrepro.products.operands import Operands

FP8_BLOCK = 128  # a has a scale for each 1 x 128 block, and b for each 128 x 128 block
INT4_GROUP = 64  # weights along k that share a scale and a zero point

_TWO_OF_FOUR = np.array([[1, 1, 0, 0], [1, 0, 0, 1], [0, 1, 1, 0], [0, 0, 1, 1]])


def operands(product: Product) -> Operands:
    stream, settings = Stream(product.seed), product.settings
    a, b = _factors(stream, product)
    size = _typical_size(a, b)
    given: dict[str, Any] = {}
    if "activation" in settings:
        # An activation is nearly linear on large sums, so bring them near 1, as a model's weights do.
        shrink = np.clip(size, 2.0**-6, 2.0**10)
        b, size = b / shrink, size / shrink
        given["activation"] = settings["activation"]
    given |= _quantised(product, a, b)
    if product.data == "non-finite":
        for name, value in ("a", np.inf), ("a", -np.inf), ("b", np.nan):
            given[name].flat[stream.below(given[name].size, 1)] = value

    # What is added is between 1/64 and 4 times the size of the product.
    addend = np.ldexp(size, stream.below(9, 1) - 6)
    if settings.get("bias"):
        given["bias"] = _stored(addend * stream.signed(product.n), product.out_dtype)
    if "beta" in settings:
        given["c"] = _stored(addend * stream.signed(product.m, product.n), product.out_dtype)
        given |= {name: np.array(settings[name], np.float32) for name in ("alpha", "beta")}
    if "group_ends" in settings:
        given["group_ends"] = np.array(settings["group_ends"], np.int32)
    return Operands(**given)


def sha256(given: Operands) -> str:
    return inputs_sha256({name: identity(tensor) for name, tensor in given.tensors().items()})


def _factors(stream: Stream, product: Product) -> tuple[Array, Array]:
    """`a` and `b` before they are rounded or quantised."""
    a_shape, b_shape = (product.m, product.k), (product.n, product.k)
    if product.batch:
        a_shape = (product.batch, *a_shape)
    if product.call == "bmm":
        b_shape = (product.batch, *b_shape)
    if "group_ends" in product.settings:
        b_shape = (len(product.settings["group_ends"]), *b_shape)
    a = data.lines(stream, product, a_shape, is_a=True)
    b = data.lines(stream, product, b_shape, is_a=False)
    if product.dtype == "complex64":
        a = a + 1j * data.lines(stream, product, a_shape, is_a=True)
        b = b + 1j * data.lines(stream, product, b_shape, is_a=False)
    if product.call == "2:4":
        a *= _TWO_OF_FOUR[stream.below(4, a.size // 4)].reshape(a.shape)
    if product.call == "csr":
        a[stream.unit(*a.shape) > product.settings["density"]] = 0
    return a, b.mT


def _typical_size(a: Array, b: Array) -> float:
    """A power of two near the size of the product's elements, from eight of them."""
    rows, columns = (x.real.reshape(-1, a.shape[-1]) for x in (a, b.mT))
    sample = np.arange(8)
    with np.errstate(all="ignore"):
        sums = data.total(rows[sample % len(rows)] * columns[sample % len(columns)])
    _, exponent = np.frexp(np.abs(sums).max() / 4)
    return float(np.ldexp(1.0, exponent))


def _quantised(product: Product, a: Array, b: Array) -> dict[str, Any]:
    """`a` and `b` as they are stored, with their scales and zero points."""
    dtype, (m, k), n = product.dtype, a.shape[-2:], b.shape[-1]
    match product.settings.get("scales"):
        case "tensor":
            return _symmetric("a", a, (m, k), dtype) | _symmetric("b", b, (k, n), dtype)
        case "rows":
            return _symmetric("a", a, (1, k), dtype) | _symmetric("b", b, (k, 1), dtype)
        case "blocks":
            blocks = {"block_a": (1, FP8_BLOCK), "block_b": (FP8_BLOCK, FP8_BLOCK)}
            return blocks | _symmetric("a", a, blocks["block_a"], dtype) | _symmetric("b", b, blocks["block_b"], dtype)
        case "zero-points":
            return _asymmetric("a", a, (1, k), "int8", "fp32") | _symmetric("b", b, (k, 1), dtype)
        case "int4":
            block = (INT4_GROUP, 1)
            return {"a": _stored(a, dtype), "block_b": block} | _asymmetric("b", b, block, "uint4", dtype)
    if dtype == "int8":
        return {"a": _symmetric("a", a, (m, k), dtype)["a"], "b": _symmetric("b", b, (k, n), dtype)["b"]}
    return {"a": _stored(a, dtype), "b": _stored(b, dtype)}


def _symmetric(side: str, values: Array, block: tuple[int, int], dtype: str) -> dict[str, Array]:
    """Each block's largest value becomes the format's largest."""
    scale = _scale(_block_maxima(np.abs(values), block) / float(_limits(dtype).max), "fp32")
    codes = values / _spread(scale, block, values.shape)
    return {side: _stored(codes, dtype), f"scale_{side}": scale}


def _asymmetric(side: str, values: Array, block: tuple[int, int], dtype: str, scale_dtype: str) -> dict[str, Array]:
    """Each block's range, widened to hold zero, becomes the format's range."""
    least, most = int(_limits(dtype).min), int(_limits(dtype).max)
    above, below = (np.maximum(_block_maxima(x, block), 0) for x in (values, -values))
    scale = _scale((above + below) / (most - least), scale_dtype)
    zero = np.clip(least + np.rint(below / scale.astype(np.float64)), least, most).astype(np.int32)
    codes = values / _spread(scale, block, values.shape) + _spread(zero, block, values.shape)
    return {side: _stored(codes, dtype), f"scale_{side}": scale, f"zero_{side}": zero}


def _scale(wanted: Array, dtype: str) -> Array:
    """A block of zeros gets the scale 1."""
    scale = _stored(wanted, dtype)
    scale[scale == 0] = 1
    return scale


def _block_maxima(values: Array, block: tuple[int, int]) -> Array:
    for axis, size in enumerate(block):
        values = np.maximum.reduceat(values, np.arange(0, values.shape[axis], size), axis)
    return values


def _spread(per_block: Array, block: tuple[int, int], shape: tuple[int, ...]) -> Array:
    rows, columns = (np.arange(extent) // size for extent, size in zip(shape, block, strict=True))
    return per_block.astype(np.float64)[rows][:, columns]


def _limits(dtype: str) -> Any:
    return (ml_dtypes.iinfo if "int" in dtype else ml_dtypes.finfo)(FORMATS[dtype])


def _stored(values: Array, dtype: str) -> Array:
    if dtype == "complex64":
        return np.ascontiguousarray(values, np.complex64)
    clipped = np.clip(values, float(_limits(dtype).min), float(_limits(dtype).max))
    if "int" in dtype:
        clipped = np.rint(clipped).astype(np.int32)
    elif dtype != "fp64":
        clipped = clipped.astype(np.float32)
    return np.ascontiguousarray(clipped, FORMATS[dtype])
