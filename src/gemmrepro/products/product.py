"""A plain product whose shapes have been checked, and the pieces that it is worked on in. They may lie on a GPU."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product as combinations
from typing import Any, NamedTuple

import numpy as np

from gemmrepro.core.formats import Array, is_integer, name_of, widen
from gemmrepro.core.mapping import release_pages
from gemmrepro.errors import InputError
from gemmrepro.products.activations import ACTIVATIONS
from gemmrepro.products.blocks import block_of, per_line
from gemmrepro.products.groups import output_shape
from gemmrepro.products.operands import OPERANDS, SIDES, Operands, Side, companions, shaped_like, spell_shape

# These two bound the working memory: elements of a tile's output, and of each of its factors.
TILE_OUTPUTS = 2**20
TILE_INPUTS = 2**23
# The same on a GPU, which wants few large steps. These need about 1.5 GiB.
DEVICE_TILE = 2**22, 2**24

Index = slice | Array
K_AXIS = {"a": -1, "b": -2}
_ALL = slice(None)


class Region(NamedTuple):
    """Three slices, or three arrays of indices. Batches are numbered in row-major order."""

    batches: Index
    rows: Index
    columns: Index


@dataclass(frozen=True)
class Product:
    """Real and without groups: complex.py and groups.py turn the other products into such ones.

    Every tensor has the output's number of dimensions. Those of a piece have three: batch, row, column.
    A scale, zero point or shift has one value for each row of a or column of b, or one for all. Along k it may have
    one for each block, whose length is in `k_blocks`.
    """

    tensors: dict[str, Array]
    batch_shape: tuple[int, ...]
    activation: str = ""
    k_blocks: dict[str, int] = field(default_factory=lambda: {"a": 1, "b": 1})

    @classmethod
    def of(cls, operands: Operands, out: Array | None = None) -> "Product":
        tensors = operands.tensors() | ({} if out is None else {"out": out})
        shape = _checked_shape(operands, tensors)
        tensors = {name: _with_dimensions(x, len(shape)) for name, x in tensors.items()}
        k_blocks: dict[str, int] = {}
        for side in SIDES:
            block = block_of(operands, side)
            k_blocks[side] = block[K_AXIS[side]]
            across = -3 - K_AXIS[side]  # the axis that is not k
            for name in tensors.keys() & companions(side):
                tensors[name] = per_line(tensors[name], across, block[across], tensors[side].shape[across])
        return cls(tensors, shape[:-2], operands.activation or "", k_blocks)

    def having(self, **tensors: Array) -> "Product":
        return replace(self, tensors=self.tensors | tensors)

    def without(self, *names: str) -> "Product":
        return replace(self, tensors={name: x for name, x in self.tensors.items() if name not in names})

    @property
    def is_gated(self) -> bool:
        """If so, b has two columns for each of the output's: all the gates, and then what they multiply."""
        return bool(self.activation) and ACTIVATIONS[self.activation].gated

    @property
    def sum_shape(self) -> tuple[int, int, int]:
        return math.prod(self.batch_shape), self.tensors["a"].shape[-2], self.tensors["b"].shape[-1]

    @property
    def shape(self) -> tuple[int, int, int]:
        batches, rows, columns = self.sum_shape
        return batches, rows, columns // 2 if self.is_gated else columns

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.batch_shape, *self.shape[1:]

    @property
    def k(self) -> int:
        return int(self.tensors["a"].shape[-1])

    @property
    def kind(self) -> tuple[Any, ...]:
        """What the products of one kernel have in common, whatever their shapes."""
        return self.activation, *[(name, x.dtype) for name, x in self.tensors.items()]

    @property
    def accumulator(self) -> str:
        """The format of full-precision sums."""
        return "fp64" if "fp64" in (self.format("a"), self.format("b")) else "fp32"

    @property
    def has_fp32_inputs(self) -> bool:
        return self.accumulator == "fp32" and "fp32" in (self.format("a"), self.format("b"))

    @property
    def has_epilogue(self) -> bool:
        return bool(self.activation or self.tensors.keys() - {"a", "b", "out"})

    @property
    def is_integral(self) -> bool:
        whole_numbers = all(is_integer(x.dtype) for name, x in self.tensors.items() if name != "out")
        return whole_numbers and self.activation in ("", "relu")

    @property
    def scaled_along_k(self) -> bool:
        return any(self.varies_along_k(f"scale_{side}") for side in SIDES)

    def varies_along_k(self, companion: str) -> bool:
        return companion in self.tensors and self.tensors[companion].shape[K_AXIS[shaped_like(companion)]] != 1

    def format(self, name: str) -> str:
        return name_of(self.tensors[name].dtype)

    def value(self, name: str, real: type[np.floating] = np.float64) -> Array:
        """An operand of a piece in a wide format, with one value for each k where it had one for each block.

        An operand that was left out gives its neutral value.
        """
        if name not in self.tensors:
            return np.full((1, 1, 1), OPERANDS[name].neutral, real)
        values, like = widen(self.tensors[name], real), shaped_like(name)
        if like not in SIDES or values.shape[K_AXIS[like]] in (1, self.k):
            return values
        # Laid out as its matrix is, since arithmetic on two layouts at once is several times slower.
        row, column = self.tensors[like].strides[-2:]
        if abs(row) < abs(column):
            return per_line(values.mT, -3 - K_AXIS[like], self.k_blocks[like], self.k).mT
        return per_line(values, K_AXIS[like], self.k_blocks[like], self.k)

    def centred(self, side: Side) -> Array:
        """The stored numbers less their zero point, in fp64."""
        values = self.value(side)
        return values - self.value(f"zero_{side}") if f"zero_{side}" in self.tensors else values

    def dequantised(self, side: Side) -> Array:
        """What the stored numbers stand for, in fp64."""
        values = self.centred(side)
        if f"scale_{side}" in self.tensors:
            values = values * self.value(f"scale_{side}")
        return values + self.value(f"shift_{side}") if f"shift_{side}" in self.tensors else values

    def take(self, region: Region) -> "Product":
        batches = region.batches
        numbers = np.arange(*batches.indices(self.shape[0])) if isinstance(batches, slice) else batches
        leading = np.unravel_index(numbers, self.batch_shape) if self.batch_shape else ()
        pieces = {}
        for name, tensor in self.tensors.items():
            release_pages(tensor)  # those of the pieces before
            like = shaped_like(name)
            rows = _ALL if like == "b" or tensor.shape[-2] == 1 else region.rows
            columns = region.columns if like == "out" else self._sum_columns(region.columns)
            pieces[name] = _take(tensor, leading, rows, _ALL if like == "a" or tensor.shape[-1] == 1 else columns)
        return replace(self, tensors=pieces, batch_shape=(len(numbers),))

    def _sum_columns(self, columns: Index) -> Index:
        if not self.is_gated:
            return columns
        gates = np.arange(self.shape[2])[columns]
        return np.concatenate([gates, gates + self.shape[2]])

    def elements(self, index: tuple[Array, ...]) -> "Product":
        """These elements of a piece, as a batch of products that each give one element."""
        batch, row, column = (np.asarray(each)[:, None] for each in index)
        sum_column = np.hstack([column, column + self.shape[2]]) if self.is_gated else column
        pieces = {}
        for name, x in self.tensors.items():
            like = shaped_like(name)
            batches, rows = batch % x.shape[0], row % max(x.shape[1], 1)
            columns = (column if like == "out" else sum_column) % max(x.shape[2], 1)
            if like == "a":
                pieces[name] = x[batches, rows]
            elif like == "b":
                pieces[name] = x[batches, :, columns].mT
            else:
                pieces[name] = x[batches, rows, columns][:, None, :]
        return replace(self, tensors=pieces, batch_shape=(len(batch),))

    def whole(self) -> "Product":
        return self.take(Region(_ALL, _ALL, _ALL))

    def corner(self, outputs: int) -> "Product":
        """A first piece of at most so many elements, for a quick look."""
        return self.take(next(self._tiles_for_cpu(outputs)))

    def tiles(self, outputs: int = TILE_OUTPUTS) -> Iterator[Region]:
        """That suit the device. On a CPU they have at most so many elements."""
        return self.tiles_within(*DEVICE_TILE) if is_piece_on_device(self) else self._tiles_for_cpu(outputs)

    def _tiles_for_cpu(self, outputs: int) -> Iterator[Region]:
        """Small tiles stay in the cache, and large ones convert each input less often. K decides which matters."""
        return self.tiles_within(min(outputs, max(self.k // 2, 256) ** 2), TILE_INPUTS)

    def tiles_within(self, outputs: int, inputs: int) -> Iterator[Region]:
        """With at most so many elements of the output, and of each factor unless one line has more."""
        batches, m, n = self.shape
        lines = max(1, min(inputs // max(self.k, 1), outputs))
        rows = _even_share(m, min(lines, max(math.isqrt(outputs), outputs // max(n, 1))))
        columns = _even_share(n, min(lines, outputs // rows))
        group = max(1, min(outputs // (rows * columns), lines // max(rows, columns)))
        for batch, row, column in combinations(range(0, batches, group), range(0, m, rows), range(0, n, columns)):
            yield Region(slice(batch, batch + group), slice(row, row + rows), slice(column, column + columns))


def _with_dimensions(tensor: Array, count: int) -> Array:
    return tensor if tensor.ndim == count else tensor[(None,) * (count - tensor.ndim)]


def _even_share(extent: int, most: int) -> int:
    return math.ceil(extent / math.ceil(extent / most)) if extent else 1


def _take(tensor: Array, leading: tuple[Array, ...], rows: Index, columns: Index) -> Array:
    """Copies no more than the piece itself, and keeps a tensor that the batches share as one."""
    if not leading and isinstance(rows, slice) and isinstance(columns, slice):
        return tensor[None, rows, columns]
    where = [index if size > 1 else 0 * index[:1] for index, size in zip(leading, tensor.shape, strict=False)]
    if isinstance(rows, slice) and isinstance(columns, slice) and any(len(index) > 1 for index in where):
        return tensor[..., rows, columns][tuple(where)]
    lines = (rows, columns) if isinstance(rows, slice) or isinstance(columns, slice) else np.ix_(rows, columns)
    matrices = [tensor[batch][lines] for batch in np.broadcast(*where)] if where else [tensor[lines]]
    return matrices[0][None] if len(matrices) == 1 else np.stack(matrices)


def _checked_shape(operands: Operands, tensors: dict[str, Array]) -> tuple[int, ...]:
    for tensor in tensors.values():
        name_of(tensor.dtype)
    shape = output_shape(operands)
    if "out" in tensors:
        require_output_shape(operands, tensors["out"])
    targets = {"a": operands.a.shape, "b": operands.b.shape, "sum": (*shape[:-1], operands.b.shape[-1]), "out": shape}
    for name in tensors.keys() - {"a", "b", "out"}:
        own, target = tensors[name].shape, targets[shaped_like(name)]
        sizes = list(zip(own[::-1], target[::-1], strict=False))
        if shaped_like(name) in SIDES:
            sizes = sizes[2:]  # blocks.py checks the rows and columns
        if len(own) > len(target) or any(size not in (1, wanted) for size, wanted in sizes):
            raise InputError(f"{name} is {spell_shape(own)}, which does not broadcast to {spell_shape(target)}")
    return shape


def require_output_shape(operands: Operands, out: Array) -> None:
    if out.shape != (shape := output_shape(operands)):
        given = f"a is {spell_shape(operands.a.shape)} and b is {spell_shape(operands.b.shape)}"
        raise InputError(f"{given}, so out must be {spell_shape(shape)}, not {spell_shape(out.shape)}")


def is_on_device(array: Any) -> bool:
    return not isinstance(array, (np.ndarray, np.generic))


def is_piece_on_device(piece: Product) -> bool:
    return any(map(is_on_device, piece.tensors.values()))


def on_host(operands: Operands) -> Operands:
    return operands.having({name: np.asarray(x) for name, x in operands.tensors().items() if is_on_device(x)})


def piece_on_host(piece: Product) -> Product:
    if not is_piece_on_device(piece):
        return piece
    return piece.having(**{name: np.asarray(x) for name, x in piece.tensors.items()})
