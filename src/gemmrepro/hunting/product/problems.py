"""From a call to the problem that it stands for: its shapes, its formats, its numbers and its groups."""

from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from random import Random

import numpy as np

from gemmrepro.errors import InputError
from gemmrepro.hunting.calls import HuntCall
from gemmrepro.hunting.layouts import GAPS, Placement, placement
from gemmrepro.operation.formats import FORMATS, is_integer
from gemmrepro.operation.operands import SIDES, Side
from gemmrepro.operation.problem import Problem, Storage

AXES = ("m", "n", "k")
LAID_OUT = ("a", "b", "c", "bias", "out", "scale_a", "scale_b")  # the tensors whose place in memory can be chosen

_SCALES = ("scale_a", "scale_b", "scale_out")
_EXACT_NUMBERS = {"alpha": (2, -2, -1), "beta": (2, -2, -1), "scale_out": (0.5, 2)}
_EXACT_SCALES = (1, 2)
INTEGER_SCALE = 1 / 64  # keeps sums of large integers inside fp16


def format_of(call: HuntCall, tensor: str) -> str:
    """Of a or b. The bias, c and an `out` that the kernel is given have one format between them."""
    a: str = call["dtype"]
    if tensor in SIDES:
        return a if tensor == "a" else call.get("dtype_b") or a
    return call.get("out_dtype") or usual_output(a, [scale for scale in _SCALES if call.get(scale)])


def usual_output(dtype: str, operands: Collection[str]) -> str:
    """The output's format where none is given, from that of `a` and the names of the other operands."""
    is_narrow = FORMATS[dtype].itemsize == 1
    if not is_integer(FORMATS[dtype]):
        return "bf16" if is_narrow else dtype
    if any(scale in operands for scale in _SCALES):
        return "fp32"
    return "int32" if is_narrow else dtype


@lru_cache(maxsize=8)  # a call is asked about several times in a row
def problem_of(call: HuntCall) -> Problem:
    """Its matrices are dense. `as_laid_out` adds how they lie in memory."""
    random = Random(call.seed)
    dtype, b_dtype, cut = call["dtype"], format_of(call, "b"), call.get("group_ends") or None
    problem = Problem(
        m=call["m"],
        n=call["n"],
        k=call["k"],
        dtype=dtype,
        b_dtype=None if b_dtype == dtype else b_dtype,
        out_dtype=format_of(call, "out"),
        batch=None if cut else call.get("batches") or None,
        two_of_four=call.get("sparsity") == "2:4",
        group_ends=_group_ends(call, call[cut], random) if cut else None,
        groups_cut=cut,
        activation=call.get("activation"),
    )
    for side in SIDES:
        problem = _with_companions(problem, call, side, random)
    for name in ("c", "bias"):
        if call.get(name):
            problem = problem.with_extra(name)
    for name, exact_values in _EXACT_NUMBERS.items():
        if call.get(name) and (name != "beta" or call.get("c")):
            drawn = random.choice(exact_values) if call.exact else _near_one(random)
            special = call.get(f"{name}_is")
            problem = problem.with_number(name, float(drawn if special is None else special))
    return problem


def placement_of(call: HuntCall, problem: Problem, side: Side) -> Placement:
    return placement(call, side, problem.shape_of(side), FORMATS[problem.format_of(side)].itemsize)


def as_laid_out(call: HuntCall, problem: Problem) -> Problem:
    """As a worker or a case takes it. They know fewer layouts than a hunt in the caller's process does."""
    for name in LAID_OUT[len(SIDES) :]:
        is_moved = any(call.get(f"{gap}_{name}") for gap in GAPS) or call.get(f"layout_{name}", "row") != "row"
        if call.get(name) and is_moved:
            raise InputError(f"in a case only a and b can have a layout, a padding or an offset, and here {name} has")
    problem = replace(problem, a=_storage(call, problem, "a"), b=_storage(call, problem, "b"))
    return problem.with_number("beta", 1.0) if problem.has_c and not problem.has("beta") else problem


def _group_ends(call: HuntCall, size: int, random: Random) -> tuple[int, ...]:
    """The last group ends at the last line. A group is empty only if the call asks for it, or has too few lines."""
    step, cuts = call["multiple_of"], call["groups"] - 1
    places = range(step, size, step)
    empty = random.randint(1, (cuts + 1) // 2) if cuts and call["empty_groups"] else 0
    ends = random.sample(places, min(cuts - empty, len(places)))
    ends += random.choices([0, *ends, size], k=cuts - len(ends))  # an end that is repeated gives an empty group
    return (*sorted(ends), size)


def _with_companions(problem: Problem, call: HuntCall, side: Side, random: Random) -> Problem:
    """The scale, zero point and shift of a or b. All have one value for each line, for each block, or for all."""
    formats = {f"scale_{side}": "fp32", f"zero_{side}": problem.format_of(side), f"shift_{side}": "fp32"}
    given = [name for name in formats if call.get(name)]
    if call.get(f"scale_{side}") == "tensor":
        typical = INTEGER_SCALE if is_integer(FORMATS[problem.format_of(side)]) else 1
        scale = random.choice(_EXACT_SCALES) if call.exact else typical * _near_one(random)
        problem = problem.with_number(given.pop(0), float(scale))
        for name in given:
            problem = problem.with_extra(name, dtype=formats[name], per="tensor", stacked=False)
        return problem
    if given:
        problem = replace(problem, **{f"block_{side}": call.get(f"block_{side}")})
    for name in given:
        problem = problem.with_extra(name, dtype=formats[name])
    return problem


def _near_one(random: Random) -> float:
    """In fp32, as a kernel gets it."""
    return float(np.float32(random.uniform(0.5, 1.5)))


def _storage(call: HuntCall, problem: Problem, side: Side) -> Storage:
    layout, place = call[f"layout_{side}"], placement_of(call, problem, side)
    if layout not in ("row", "column"):
        raise InputError(f"a case's matrices lie in rows or in columns, and this `{side}` is {layout}")
    length = place.shape[-1 if layout == "row" else -2]
    return Storage(layout, place.line_stride if place.line_stride > length else None, place.offset)
