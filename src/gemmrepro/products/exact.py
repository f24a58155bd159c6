"""The exact product of the stored inputs."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from gemmrepro.core.formats import Array, finite_part
from gemmrepro.products.activations import ACTIVATIONS
from gemmrepro.products.complex import as_real, is_complex
from gemmrepro.products.groups import output_shape, split_groups
from gemmrepro.products.operands import SIDES, Operands, Side
from gemmrepro.products.product import Product

# The running sum is looked at this many times along K.
STRETCHES = 8


class Terms(NamedTuple):
    """A piece in fp64, as `gain * (a @ b) + c + bias`. With an activation, that is what goes into it.

    A scale goes into the gain where it can, which keeps the factors' few bits and so their products exact.
    """

    a: Array
    b: Array
    gain: Array
    c: Array
    bias: Array

    @classmethod
    def of(cls, piece: Product) -> "Terms":
        a, b = (piece.dequantised(side) if _is_scaled_inside(piece, side) else piece.centred(side) for side in SIDES)
        return cls(a, b, *finishing(piece))

    def finish(self, sums: Array) -> Array:
        if np.any(self.gain != 1):
            sums = sums * self.gain
        addend = self.c + self.bias
        return sums + addend if addend.any() else sums


def finishing(piece: Product) -> tuple[Array, Array, Array]:
    """The gain, C and the bias of `Terms`."""
    gain, c, bias = (piece.value(name) for name in ("alpha", "c", "bias"))
    for side in SIDES:
        if f"scale_{side}" in piece.tensors and not _is_scaled_inside(piece, side):
            gain = gain * piece.value(f"scale_{side}")
    if "beta" in piece.tensors:
        beta = piece.value("beta")
        c = np.where(beta == 0, 0.0, beta * c)  # as in BLAS, a zero beta hides whatever is in c
    if piece.activation or "scale_out" not in piece.tensors:
        return gain, c, bias
    last = piece.value("scale_out")
    return last * gain, last * c, last * bias


def _is_scaled_inside(piece: Product, side: Side) -> bool:
    return piece.varies_along_k(f"scale_{side}") or f"shift_{side}" in piece.tensors


def activated(piece: Product, finished: Array) -> Array:
    """From the result of `Terms.finish` to the output's value."""
    if not piece.activation:
        return finished
    result: Array = piece.value("scale_out") * ACTIVATIONS[piece.activation](finished)
    return result


def quick_exact(piece: Product) -> Array:
    """Far more accurate than any kernel, but without the care that `exact_piece` takes where terms cancel."""
    terms = Terms.of(piece)
    return activated(piece, terms.finish(sum_products(terms.a, terms.b, piece.accumulator)))


def exact_piece(piece: Product) -> Array:
    with np.errstate(all="ignore"):
        terms = Terms.of(piece)
        sums = sum_products(terms.a, terms.b, piece.accumulator)
        if piece.accumulator == "fp32" and _may_be_off(sums, terms.a, terms.b).any():
            sums = np.where(np.isfinite(sums), _sum_carefully(finite_part(terms.a), finite_part(terms.b)), sums)
        return activated(piece, terms.finish(sums))


def _may_be_off(sums: Array, a: Array, b: Array) -> Array:
    """The sums that adding up `a @ b` in fp64 can have moved by more than a small part of an fp32 ulp."""
    may_be_off: Array = a.shape[-1] * 2.0**-53 * sum_magnitudes(a, b) > 2.0**-30 * np.abs(sums)
    return may_be_off


def _sum_carefully(a: Array, b: Array) -> Array:
    """For finite factors whose products are exact in fp64.

    The leading bits' product is exact, so only the rest can be off. That leaves next to no sums to add one by one.
    """
    high_a, high_b = _leading_bits(a, -1), _leading_bits(b, -2)
    rests = (high_a, b - high_b), (a - high_a, b)
    sums: Array = high_a @ high_b + sum(left @ right for left, right in rests)
    a, b = (np.broadcast_to(x, (len(sums), *x.shape[1:])) for x in (a, b))
    for batch, row, column in np.argwhere(_may_be_off(sums, *rests[0]) | _may_be_off(sums, *rests[1])):
        products = (x[0] * y[:, 0] for x, y in stretches(a[batch, row, None], b[batch, :, column, None]))
        sums[batch, row, column] = math.fsum(chain.from_iterable(products))
    return sums


def exact(operands: Operands, of_piece: Callable[[Product], Array] = exact_piece) -> Array:
    """In fp64, good to far below an fp32 ulp even where terms cancel. Meant for small products.

    Elements that are in no group are zero.
    """
    if operands.group_ends is not None:
        result = np.zeros(output_shape(operands), np.complex128 if is_complex(operands) else np.float64)
        for group in split_groups(operands):
            result[group.place] = exact(group.operands, of_piece)
        return result
    if is_complex(operands):
        return np.ascontiguousarray(exact(as_real(operands), of_piece)).view(np.complex128)
    product = Product.of(operands)
    return of_piece(product.whole()).reshape(product.out_shape)


def stretches(a: Array, b: Array) -> list[tuple[Array, Array]]:
    """The factors, cut along K. What is made of one stretch at a time takes little memory."""
    edges = sorted({a.shape[-1] * place // STRETCHES for place in range(STRETCHES + 1)})
    return [(a[..., start:end], b[..., start:end, :]) for start, end in pairwise(edges)] or [(a, b)]


def sum_magnitudes(a: Array, b: Array) -> Array:
    """`|a| @ |b|`"""
    return reduce(operator.iadd, (np.abs(rows) @ np.abs(columns) for rows, columns in stretches(a, b)))


def sum_products(a: Array, b: Array, accumulator: str) -> Array:
    """`a @ b` with an error far below that of the given accumulator.

    fp64 itself does for fp32. For fp64, the leading bits of each row and column are split off, so few that their
    product is exact in any order; the rest is a millionth of the whole (Ozaki, Ogita, Oishi and Rump, 2012).
    """
    plain: Array = a @ b
    if accumulator == "fp32":
        return plain
    a, b = finite_part(a), finite_part(b)
    high_a, high_b = _leading_bits(a, -1), _leading_bits(b, -2)
    return np.where(np.isfinite(plain), high_a @ high_b + (high_a @ (b - high_b) + (a - high_a) @ b), plain)


def _leading_bits(values: Array, axis: int) -> Array:
    """So few that products of them add up exactly along the axis."""
    bits = (52 - values.shape[axis].bit_length()) // 2
    _, exponent = np.frexp(np.abs(values).max(axis, keepdims=True, initial=0))
    leading: Array = np.ldexp(np.trunc(np.ldexp(values, bits - exponent)), exponent - bits)
    return leading
