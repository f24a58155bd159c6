"""An output beside the exact product, for those who show it or check a claim about it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gemmrepro.core.formats import Array, differ, interleaved, is_integer, round_to, widen
from gemmrepro.judge.judgement import Element
from gemmrepro.judge.operation import ErrorPiece
from gemmrepro.products.complex import as_real, is_complex
from gemmrepro.products.exact import exact_piece, quick_exact
from gemmrepro.products.groups import cut_axis, split_groups
from gemmrepro.products.operands import Operands
from gemmrepro.products.product import Product, Region


def errors_in_pieces(operands: Operands, out: Array) -> Iterator[ErrorPiece]:
    for product, rows, columns in _plain_products(operands, out, *map(np.arange, out.shape[-2:])):
        for region in product.tiles():
            yield ErrorPiece(rows[region.rows], columns[region.columns], _errors(product.take(region)).max(axis=0))


def _plain_products(
    operands: Operands, out: Array, rows: Array, columns: Array
) -> Iterator[tuple[Product, Array, Array]]:
    """The real, ungrouped products that make up `out`, and which of `rows` and `columns` each of their lines is."""
    if operands.group_ends is not None:
        axis = cut_axis(operands)
        for group in split_groups(operands):
            its_rows = rows[group.start : group.end] if axis == "m" else rows
            its_columns = columns[group.start : group.end] if axis == "n" else columns
            yield from _plain_products(group.operands, out[group.place], its_rows, its_columns)
    elif is_complex(operands):
        yield Product.of(as_real(operands), interleaved(out)), rows, columns.repeat(2)
    else:
        yield Product.of(operands, out), rows, columns


def _errors(piece: Product) -> Array:
    out = piece.tensors["out"]
    with np.errstate(all="ignore"):
        exact, got = quick_exact(piece), widen(out)
        rounded = exact if is_integer(out.dtype) else widen(round_to(exact, out.dtype))
        finite = np.isfinite(got) & np.isfinite(rounded)
        return np.where(finite, np.abs(got - exact), np.where(differ(got, rounded), np.inf, 0))


def has_element(element: Element, operands: Operands, out: Array) -> bool:
    """The whole exact value would take too long for the sake of one element."""
    index = tuple(element.index)
    if len(index) != out.ndim or not all(0 <= i < size for i, size in zip(index, out.shape, strict=True)):
        return False
    if operands.group_ends is not None:
        return _is_in_its_group(element, operands, out)
    if is_complex(operands):  # the element is the real or the imaginary part
        parts = (replace(element, index=[*index[:-1], 2 * index[-1] + part]) for part in (0, 1))
        return any(has_element(part, as_real(operands), interleaved(out)) for part in parts)
    region = Region(*(slice(i, i + 1) for i in (0, *index)[-3:]))
    value = float(exact_piece(Product.of(operands).take(region)).item())
    return bool(np.isclose([element.got, element.exact], [float(out[index]), value], 1e-8, 0, equal_nan=True).all())


def _is_in_its_group(element: Element, operands: Operands, out: Array) -> bool:
    groups, axis, index = split_groups(operands), cut_axis(operands), list(element.index)
    if axis == "k":
        group = groups[index.pop(0)]
    else:
        cut = "mn".index(axis)
        if index[cut] >= groups[-1].end:
            return False
        group = next(each for each in groups if index[cut] < each.end)
        index[cut] -= group.start
    return has_element(replace(element, index=index), group.operands, out[group.place])
