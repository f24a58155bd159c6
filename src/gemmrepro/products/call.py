"""One product as a worker sees it: sizes, formats and where its elements lie in memory.

No operand but `a` and `b` has a field of its own. Any other row of `operands.OPERANDS` is either one of the
problem's `numbers` or one of its `extras`, under its name in that table.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

from gemmrepro.core.call import Call, Sizes, Storage
from gemmrepro.core.formats import FORMATS, Array, is_integer, name_of
from gemmrepro.products.activations import ACTIVATIONS
from gemmrepro.products.blocks import block_of, count_blocks
from gemmrepro.products.groups import Axis, cut_axis, output_shape
from gemmrepro.products.operands import OPERANDS, SETTINGS, SIDES, Block, Operands, Side

Per = Literal["tensor", "row", "column", "block", "element"]

AXES = ("batch", "m", "n", "k")
GROUP_ENDS = "group_ends"
_DENSE = Storage()


@dataclass(frozen=True)
class Extra:
    """A tensor beside `a` and `b`. It is dense and row-major, and its shape follows from the problem's sizes."""

    dtype: str
    per: Per  # it has one value for each of these, in the matrix that the table says it is shaped like
    stacked: bool = False  # it has a leading dimension, with one entry for each batch or group


@dataclass(frozen=True)
class Problem(Call):
    """The call of a matrix product, which a case gives as its `problem`. The output is dense and row-major."""

    m: int
    n: int  # columns of `b`. A gated activation gives the output half as many
    k: int
    dtype: str
    out_dtype: str
    batch: int | None = None  # None: plain matrices, with no batch dimension
    shared_b: bool = False  # one `b` for every batch, as with a 3-D input to a linear layer
    a: Storage = _DENSE
    b: Storage = _DENSE
    two_of_four: bool = False  # `a` has at most two non-zeros in every aligned four k
    b_dtype: str | None = None  # only where it is not `dtype`
    numbers: dict[str, float] = field(default_factory=dict)  # the operands that are given as one number
    extras: dict[str, Extra] = field(default_factory=dict)  # the operands that are tensors, beside `a` and `b`
    group_ends: tuple[int, ...] | None = None
    groups_cut: Axis | None = None  # given with `group_ends`, and never with `batch`
    # The rows of `operands.SETTINGS`.
    block_a: Block | None = None
    block_b: Block | None = None
    activation: str | None = None

    pruned = "a"

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Problem":
        """The inverse of `dataclasses.asdict`."""
        values = with_tuples(data)
        for side in SIDES:
            values[side] = Storage(**data[side])
        values["extras"] = {name: Extra(**extra) for name, extra in data["extras"].items()}
        return cls(**values)

    @property
    def sizes(self) -> Sizes:
        return {axis: size for axis in AXES if (size := getattr(self, axis)) is not None}

    def at(self, axes: Mapping[str, Any]) -> Self:
        sizes = {axis: axes[axis] for axis in AXES if axis in axes}
        return replace(self, **sizes, two_of_four=axes.get("sparsity") == "2:4")

    @property
    def elements(self) -> int:
        """The output counts as much as a `c`."""
        return sum(math.prod(self.shape_of(name)) for name in {"c", *self.tensor_names})

    @property
    def terms(self) -> int:
        return math.prod(self.out_shape) * self.k

    def is_drawn_transposed(self, name: str) -> bool:
        """`b` and what goes with it are drawn as an n x k weight, so that a wider `b` extends a narrower one."""
        return OPERANDS[name].shaped_like == "b" and len(self.shape_of(name)) > 1

    @property
    def unwritten(self) -> tuple[slice, ...] | None:
        """The lines past the last group."""
        if self.group_ends is None or self.groups_cut == "k":
            return None
        past = slice(self.group_ends[-1], None)
        return (past,) if self.groups_cut == "m" else (slice(None), past)

    def spelled_out(self) -> dict[str, Array]:
        """The operands whose values are a part of the description: its numbers, and where its groups end."""
        given: dict[str, Any] = dict(self.numbers)
        if self.group_ends is not None:
            given[GROUP_ENDS] = self.group_ends
        return {name: np.array(value, FORMATS[self.format_of(name)]) for name, value in given.items()}

    def operands(self) -> Operands:
        """Of a call that has its values."""
        return Operands.of(self.spelled_out() | dict(self.values) | self.settings())

    def with_extra(self, name: str, **changes: Any) -> "Problem":
        """With that operand as a tensor: in its usual form, but for these fields of `Extra`."""
        others = self.without(name)
        return replace(others, extras=self.extras | {name: replace(others.usual_extra(name), **changes)})

    def with_number(self, name: str, value: float) -> "Problem":
        return replace(self.without(name), numbers=self.numbers | {name: value})

    def without(self, *names: str) -> "Problem":
        numbers = {name: value for name, value in self.numbers.items() if name not in names}
        extras = {name: extra for name, extra in self.extras.items() if name not in names}
        return replace(self, numbers=numbers, extras=extras)

    def has(self, name: str) -> bool:
        return name in self.numbers or name in self.tensor_names

    def number(self, name: str) -> float:
        """An operand that is one number, or else the value that leaving it out stands for."""
        return self.numbers.get(name, float(OPERANDS[name].neutral or 0))

    @property
    def alpha(self) -> float:
        return self.number("alpha")

    @property
    def beta(self) -> float:
        """As BLAS takes it: zero where there is no `c`."""
        return self.number("beta") if self.has_c else 0.0

    @property
    def has_c(self) -> bool:
        return "c" in self.extras

    @property
    def has_bias(self) -> bool:
        return "bias" in self.extras

    @property
    def tensor_names(self) -> list[str]:
        """The operands that a worker gets as buffers, in the table's order."""
        given = {*SIDES, *self.extras}
        if self.group_ends is not None:
            given.add(GROUP_ENDS)
        return [name for name in OPERANDS if name in given]

    def settings(self) -> dict[str, Any]:
        return {name: value for name in SETTINGS if (value := getattr(self, name)) is not None}

    def parts(self) -> set[str]:
        """What it asks for beyond `a @ b`. A backend lists the parts that it takes, and so declines any new one.

        A number is its own name, such as `scale_a`, and so are `c` and `bias` in their usual form. The other parts
        read as `scale_a per row`, `bias in fp32`, `relu`, `groups along m`, `mixed formats` and `batch`.
        """
        parts = self.numbers.keys() - {"beta"}  # whatever takes `c` takes `beta`
        for name, extra in self.extras.items():
            usual, is_addend = self.usual_extra(name), not OPERANDS[name].is_number
            parts.add(name if is_addend and extra.per == usual.per else f"{name} per {extra.per}")
            if is_addend and extra.dtype != usual.dtype:
                parts.add(f"{name} in {extra.dtype}")
            if extra.stacked != usual.stacked:
                parts.add(f"stacked {name}" if extra.stacked else f"shared {name}")
        if self.activation:
            parts.add(self.activation)
        if self.groups_cut:
            parts.add(f"groups along {self.groups_cut}")
        if self.b_dtype:
            parts.add("mixed formats")
        if self.batch is not None:
            parts.add("batch")
        return parts

    def usual_extra(self, name: str) -> Extra:
        """The form that an operand has as a tensor, unless a case says otherwise."""
        like = OPERANDS[name].shaped_like
        stacked = len(self._matrix_shape(like)) == 3
        if like in SIDES:
            line: Per = "row" if like == "a" else "column"
            return Extra(self._number_format(name), "block" if self._block(like) else line, stacked)
        if OPERANDS[name].is_number:
            return Extra(self.out_dtype if self.is_complex else self._number_format(name), "tensor")
        return Extra(self.out_dtype, "column") if name == "bias" else Extra(self.out_dtype, "element", stacked)

    def format_of(self, name: str) -> str:
        """Of any operand that it has."""
        if name in SIDES:
            return self.b_dtype if name == "b" and self.b_dtype else self.dtype
        if name == GROUP_ENDS:
            return "int32"
        return self.extras[name].dtype if name in self.extras else self._number_format(name)

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Of any operand. One that it lacks has its usual shape."""
        if name in SIDES:
            return self._matrix_shape(name)
        if name == GROUP_ENDS:
            return (len(self.group_ends or ()),)
        if name in self.numbers:
            return ()
        extra, like = self.extras.get(name) or self.usual_extra(name), OPERANDS[name].shaped_like
        rows, columns = self._matrix_shape(like)[-2:]
        block = self._block(like) or (1, 1)
        shape = {
            "tensor": (1, 1),
            "row": (rows, 1),
            "column": (1, columns),
            "block": (count_blocks(rows, block[0]), count_blocks(columns, block[1])),
            "element": (rows, columns),
        }[extra.per]
        if extra.stacked:
            return self.stack_size, *shape
        if extra.per == "tensor":
            return ()
        return (columns,) if extra.per == "column" and like not in SIDES else shape

    def storage_of(self, name: str) -> Storage:
        return {"a": self.a, "b": self.b}.get(name, Storage())

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self._matrix_shape("out")

    @property
    def stack_size(self) -> int:
        """How many batches or groups there are."""
        return self.batch or len(self.group_ends or ()) or 1

    @property
    def is_complex(self) -> bool:
        return FORMATS[self.out_dtype].kind == "c"

    @property
    def is_gated(self) -> bool:
        return self.activation is not None and ACTIVATIONS[self.activation].gated

    def _matrix_shape(self, like: str) -> tuple[int, ...]:
        """Groups stack the one matrix that lacks the axis which they cut."""
        axes = {"a": "mk", "b": "kn"}.get(like, "mn")
        rows, columns = (getattr(self, axis) for axis in axes)
        if like == "out" and self.is_gated:
            columns //= 2
        if self.groups_cut:
            stacked = self.groups_cut not in axes
        else:
            stacked = self.batch is not None and not (like == "b" and self.shared_b)
        return (self.stack_size, rows, columns) if stacked else (rows, columns)

    def _block(self, like: str) -> Block | None:
        return {"a": self.block_a, "b": self.block_b}.get(like)

    def _number_format(self, name: str) -> str:
        """The zero point of whole numbers is a whole number, so that their product stays exact."""
        like = OPERANDS[name].shaped_like
        if name == f"zero_{like}" and is_integer(FORMATS[self.format_of(like)]) and self.number(name) % 1 == 0:
            return "int32"
        return "fp64" if self.out_dtype in ("fp64", "complex128") else "fp32"


def as_problem(call: Call) -> Problem:
    """For code that takes only products, as every backend does."""
    assert isinstance(call, Problem)
    return call


def with_tuples(data: dict[str, Any]) -> dict[str, Any]:
    """JSON makes lists of a dataclass's tuples."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in data.items()}


SCALES = ("scale_a", "scale_b", "scale_out")


def usual_output(dtype: str, operands: Collection[str]) -> str:
    """From the format of `a` and the names of the other operands."""
    is_narrow = FORMATS[dtype].itemsize == 1
    if not is_integer(FORMATS[dtype]):
        return "bf16" if is_narrow else dtype
    if any(scale in operands for scale in SCALES):
        return "fp32"
    return "int32" if is_narrow else dtype


_ALIGNMENT = 256  # elements; kernels tell no larger alignments apart


def storage_of(matrix: Any) -> Storage:
    """How a torch tensor or an array lies in memory, as far as a case can say it."""
    if str(getattr(matrix, "layout", "")) == "torch.strided":
        strides, offset = matrix.stride(), matrix.storage_offset() % _ALIGNMENT
    else:
        strides, offset = [x // matrix.itemsize for x in getattr(matrix, "strides", ())], 0
    if len(strides) < 2:
        return Storage()
    (rows, columns), (row_stride, column_stride) = matrix.shape[-2:], strides[-2:]
    if column_stride == 1 and row_stride >= columns:
        return Storage("row", row_stride if row_stride > columns else None, offset)
    if row_stride == 1 and column_stride >= rows:
        return Storage("column", column_stride if column_stride > rows else None, offset)
    return Storage()


def problem_of(operands: Operands, out_dtype: str, a: Storage = Storage(), b: Storage = Storage()) -> Problem:  # noqa: B008
    """The problem that these tensors pose. Several dimensions of batches become one."""
    dtype, b_dtype = name_of(operands.a.dtype), name_of(operands.b.dtype)
    (m, k), n = operands.a.shape[-2:], operands.b.shape[-1]
    problem = Problem(m, n, k, dtype, out_dtype, a=a, b=b, b_dtype=None if b_dtype == dtype else b_dtype)
    problem = replace(problem, activation=operands.activation)
    if operands.group_ends is not None:
        problem = replace(problem, group_ends=tuple(operands.group_ends.tolist()), groups_cut=cut_axis(operands))
    elif batches := output_shape(operands)[:-2]:
        of_b = [x for name, x in operands.tensors().items() if OPERANDS[name].shaped_like == "b"]
        problem = replace(problem, batch=math.prod(batches), shared_b=all(x.ndim <= 2 for x in of_b))
    for name, tensor in operands.tensors().items():
        if name not in (*SIDES, GROUP_ENDS):
            problem = _with_operand(problem, operands, name, tensor)
    if not problem.has_c:
        problem = problem.without("beta")
    elif not problem.has("beta"):
        problem = problem.with_number("beta", 1.0)
    return problem.without("alpha") if problem.numbers.get("alpha") == 1 else problem


def _with_operand(problem: Problem, operands: Operands, name: str, tensor: Array) -> Problem:
    row = OPERANDS[name]
    if not row.is_number:
        # Libraries take these in the output's format, so that is kept wherever it changes no value.
        dtype = problem.out_dtype if _holds(problem.out_dtype, tensor) else name_of(tensor.dtype)
        usual = problem.with_extra(name, dtype=dtype)
        if name == "c" or tensor.ndim == 1:
            return usual.with_extra(name, dtype=dtype, stacked=usual.extras[name].stacked or tensor.ndim > 2)
        return problem.with_extra(name, dtype=dtype, per=_lines(tensor) or "column", stacked=tensor.ndim > 2)
    side = row.shaped_like
    if side in SIDES and _is_per_block(operands, side, tensor):
        block: Any = {f"block_{side}": block_of(operands, side)}
        return replace(problem, **block).with_extra(name, dtype=name_of(tensor.dtype), stacked=tensor.ndim > 2)
    if tensor.size == 1 and not tensor.imag.any():
        return problem.with_number(name, float(tensor.real.flat[0]))
    return problem.with_extra(
        name, dtype=name_of(tensor.dtype), per=_lines(tensor) or "tensor", stacked=tensor.ndim > 2
    )


def _is_per_block(operands: Operands, side: Side, companion: Array) -> bool:
    """Either nothing else fits it, or the caller gave a block that does, and so has a kernel that expects one."""
    matrix, own = operands.tensors()[side].shape[-2:], (1, 1, *companion.shape)[-2:]
    if any(count not in (1, extent) for count, extent in zip(own, matrix, strict=True)):
        return True
    block = operands.settings().get(f"block_{side}")
    return block is not None and companion.ndim > 1 and own == tuple(map(count_blocks, matrix, block))


def _lines(tensor: Array) -> Per | None:
    """What a tensor that broadcasts has one value for; None if it has one for all."""
    rows, columns = (1, 1, *tensor.shape)[-2:]
    if rows == 1:
        return None if columns == 1 else "column"
    return "row" if columns == 1 else "element"


def _holds(dtype: str, tensor: Array) -> bool:
    if tensor.dtype.kind == "c" and FORMATS[dtype].kind != "c":
        return False
    with np.errstate(all="ignore"):
        again = tensor.astype(FORMATS[dtype]).astype(np.complex128)
    return np.array_equal(again, tensor.astype(np.complex128), equal_nan=True)
