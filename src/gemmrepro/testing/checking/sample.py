"""A small part of a product, for questions that do not need all of it."""

import numpy as np

from gemmrepro.operation.device import piece_on_host
from gemmrepro.operation.formats import Array
from gemmrepro.operation.groups import split_groups
from gemmrepro.operation.operands import Operands
from gemmrepro.operation.product import Product, Region

_LINES = 48


def sample(operands: Operands, out: Array) -> tuple[Operands, Array]:
    """Rows and columns from across the first batch or the largest group, with that part of `out` in fp64."""
    if operands.group_ends is not None:
        largest = max(split_groups(operands), key=lambda group: group.end - group.start)
        operands, out = largest.operands, out[largest.place]
    rows, columns = (np.linspace(0, n - 1, min(n, _LINES)).astype(int) for n in out.shape[-2:])
    piece = piece_on_host(Product.of(operands, out).take(Region(np.zeros(1, int), rows, columns)))
    tensors = {name: x[0] for name, x in piece.tensors.items()}
    got = tensors.pop("out")
    blocks = {"block_a": (1, piece.k_blocks["a"]), "block_b": (piece.k_blocks["b"], 1)}
    part = Operands.of(tensors | blocks | {"activation": operands.activation})
    return part, got.astype(np.complex128 if got.dtype.kind == "c" else np.float64)
