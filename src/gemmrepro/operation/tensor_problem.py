"""The problem that given tensors pose: their sizes, formats and places in memory, without their values."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gemmrepro.operation.blocks import block_of, count_blocks
from gemmrepro.operation.call import Storage
from gemmrepro.operation.formats import FORMATS, Array, name_of
from gemmrepro.operation.groups import cut_axis, output_shape
from gemmrepro.operation.operands import OPERANDS, SIDES, Operands, Side
from gemmrepro.operation.problem import GROUP_ENDS, Per, Problem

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
