"""A call that a hunt drew, as the problem that a worker or a case takes."""

from dataclasses import replace

from gemmrepro.errors import InputError
from gemmrepro.hunting.calls import Call
from gemmrepro.hunting.layouts import LAID_OUT, placement_of_matrix
from gemmrepro.operation.formats import name_of
from gemmrepro.operation.operands import SIDES, Operands, Side, companions
from gemmrepro.operation.problem import GROUP_ENDS, Problem, Storage


def problem_of_call(call: Call, operands: Operands) -> Problem:
    """`operands` are the call's, though their formats may have been changed, and batches may share their `b`."""
    _require_dense_extras(call)
    dtype, b_dtype = name_of(operands.a.dtype), name_of(operands.b.dtype)
    tensors = {name: tensor for name, tensor in operands.tensors().items() if name not in (*SIDES, GROUP_ENDS)}
    batch = operands.a.shape[0] if operands.a.ndim == 3 and operands.group_ends is None else None
    blocks = {side: call.get(f"block_{side}") if _has_tensors(operands, side) else None for side in SIDES}
    problem = Problem(
        *call.shape,
        dtype=dtype,
        b_dtype=None if b_dtype == dtype else b_dtype,
        out_dtype=call.format_of("out"),
        batch=batch,
        shared_b=batch is not None and operands.b.ndim == 2,
        a=storage_in(call, "a"),
        b=storage_in(call, "b"),
        two_of_four=call.get("sparsity") == "2:4",
        numbers={name: float(tensor) for name, tensor in tensors.items() if not tensor.ndim},
        block_a=blocks["a"],
        block_b=blocks["b"],
        activation=operands.activation,
    )
    if operands.group_ends is not None:
        problem = replace(problem, group_ends=tuple(operands.group_ends.tolist()), groups_cut=call[GROUP_ENDS])
    for name, tensor in tensors.items():
        if tensor.ndim:
            problem = problem.with_extra(name, dtype=name_of(tensor.dtype))
    return problem.with_number("beta", 1.0) if problem.has_c and not problem.has("beta") else problem


def storage_in(call: Call, side: Side) -> Storage:
    layout, place = call[f"layout_{side}"], placement_of_matrix(call, side)
    if layout not in ("row", "column"):
        raise InputError(f"a case's matrices lie in rows or in columns, and this `{side}` is {layout}")
    length = call.shape_of(side)[-1 if layout == "row" else -2]
    return Storage(layout, place.line_stride if place.line_stride > length else None, place.offset)


def _has_tensors(operands: Operands, side: Side) -> bool:
    return any(tensor.ndim for name, tensor in operands.tensors().items() if name in companions(side))


def _require_dense_extras(call: Call) -> None:
    for name in LAID_OUT[len(SIDES) :]:
        is_moved = call.get(f"padding_{name}") or call.get(f"offset_{name}")
        if call.get(name) and (is_moved or call.get(f"layout_{name}", "row") != "row"):
            raise InputError(f"in a case only a and b can have a layout, a padding or an offset, and here {name} has")
