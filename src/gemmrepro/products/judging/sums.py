"""A piece's sums in fp64, and how large they get, for the screens.

residual.py gives the judge the same. This takes a quarter of its steps, which is what a small product costs on a GPU,
and so knows the reach only from below.
"""

import numpy as np

from gemmrepro.core.formats import Array, widen
from gemmrepro.core.lazy import lazy
from gemmrepro.products.exact import STRETCHES, Terms, finishing, sum_magnitudes, sum_products
from gemmrepro.products.product import Product, is_on_device


class Sums:
    """Sizes are those of the bare sums. `finished` turns one into the units of what goes into the activation."""

    def __init__(self, piece: Product) -> None:
        self.piece = piece
        self.gain, self.c, self.bias = finishing(piece)

    @lazy
    def terms(self) -> Terms:
        return Terms.of(self.piece)

    @lazy
    def out(self) -> Array:
        return widen(self.piece.tensors["out"])

    @lazy
    def exact(self) -> Array:
        return sum_products(self.terms.a, self.terms.b, self.piece.accumulator)

    def scaled(self, sums: Array) -> Array:
        is_one = isinstance(self.gain, np.ndarray) and self.gain.size == 1 and self.gain.item() == 1
        return sums if is_one else sums * self.gain

    def with_addends(self, values: Array) -> Array:
        for addend in self.addends:
            values = values + addend
        return values

    @lazy
    def addends(self) -> list[Array]:
        return [x for name, x in (("c", self.c), ("bias", self.bias)) if name in self.piece.tensors]

    def finished(self, size: Array) -> Array:
        size = size if (scaled := self.scaled(size)) is size else np.abs(scaled)
        for addend in self.addends:
            size = size + np.abs(addend)
        return size

    @lazy
    def squares(self) -> tuple[Array, Array]:
        return np.square(self.terms.a), np.square(self.terms.b)

    @lazy
    def first_size(self) -> Array:
        """At most the reach, for an eighth of a product: the sum itself, or the norm of its first terms."""
        head = max(self.piece.k // STRETCHES, 128)
        norm = np.sqrt(np.square(self.terms.a[..., :head]) @ np.square(self.terms.b[..., :head, :]))
        size: Array = np.maximum(np.abs(self.exact), norm)
        return size

    @lazy
    def spread(self) -> Array:
        """How large a partial sum is on average over all orders, up to a factor."""
        spread: Array = np.sqrt(np.square(self.exact) + np.matmul(*self.squares))
        return spread

    @lazy
    def size(self) -> Array:
        """Nearly the reach, which is at most the sum of the terms' magnitudes. The length of the walk is less still."""
        capped: Array = np.minimum(self._uncapped, np.maximum(np.abs(self.stretches).sum(0), self.norm))
        return capped

    @lazy
    def full_size(self) -> Array:
        """The reach, for a further product."""
        capped: Array = np.minimum(self._uncapped, sum_magnitudes(self.terms.a, self.terms.b))
        return capped

    @lazy
    def _uncapped(self) -> Array:
        running = np.cumsum(self.stretches, 0) if is_on_device(self.stretches) else self._running()
        if self.piece.accumulator == "fp32":
            vars(self).setdefault("exact", running[-1])  # which spares that product
        uncapped: Array = running.max(0, initial=0) - running.min(0, initial=0) + self.norm
        return uncapped

    def _running(self) -> Array:
        """Several times as fast as NumPy's cumsum along the first axis."""
        running = self.stretches.copy()
        for place in range(1, len(running)):
            running[place] += running[place - 1]
        return running

    @lazy
    def norm(self) -> Array:
        norm: Array = np.sqrt(np.matmul(*self.squares))
        return norm

    @lazy
    def stretches(self) -> Array:
        return sums_of_slices(self.terms.a, self.terms.b, STRETCHES)


def sums_of_slices(a: Array, b: Array, count: int) -> Array:
    """Of equal slices of K, which are the first axis. The last also has what is left over."""
    count = max(min(count, a.shape[-1]), 1)
    width, leftover = divmod(a.shape[-1], count)
    end = width * count
    rows = a[..., :end].reshape(*a.shape[:-1], count, width).swapaxes(-2, -3)
    sums: Array = (rows @ b[..., :end, :].reshape(*b.shape[:-2], count, width, b.shape[-1])).swapaxes(0, 1)
    if leftover:
        sums[-1] += a[..., end:] @ b[..., end:, :]
    return sums
