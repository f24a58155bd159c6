"""From a point of the search to the product that it stands for: its shapes, its formats, its numbers and its groups."""

from dataclasses import replace
from functools import lru_cache
from random import Random

import numpy as np

from gemmrepro.core.call import Storage
from gemmrepro.core.formats import FORMATS, is_integer
from gemmrepro.errors import InputError
from gemmrepro.hunting.layouts import GAPS, Placement, placement
from gemmrepro.hunting.space import SearchPoint
from gemmrepro.products.call import SCALES, Problem, usual_output
from gemmrepro.products.inputs import INTEGER_SCALE
from gemmrepro.products.operands import SIDES, Side

SHAPE_AXES = ("m", "n", "k")
LAID_OUT = ("a", "b", "c", "bias", "out", "scale_a", "scale_b")  # the tensors whose place in memory can be chosen

_EXACT_NUMBERS = {"alpha": (2, -2, -1), "beta": (2, -2, -1), "scale_out": (0.5, 2)}
_EXACT_SCALES = (1, 2)


def format_of(point: SearchPoint, tensor: str) -> str:
    """Of a or b. The bias, c and an `out` that the kernel is given have one format between them."""
    a: str = point["dtype"]
    if tensor in SIDES:
        return a if tensor == "a" else point.get("dtype_b") or a
    return point.get("out_dtype") or usual_output(a, [scale for scale in SCALES if point.get(scale)])


@lru_cache(maxsize=8)  # a point is asked about several times in a row
def problem_of(point: SearchPoint) -> Problem:
    """Its matrices are dense. `as_laid_out` adds how they lie in memory."""
    random = Random(point.seed)
    dtype, b_dtype, cut = point["dtype"], format_of(point, "b"), point.get("group_ends") or None
    problem = Problem(
        m=point["m"],
        n=point["n"],
        k=point["k"],
        dtype=dtype,
        b_dtype=None if b_dtype == dtype else b_dtype,
        out_dtype=format_of(point, "out"),
        batch=None if cut else point.get("batches") or None,
        two_of_four=point.get("sparsity") == "2:4",
        group_ends=_group_ends(point, point[cut], random) if cut else None,
        groups_cut=cut,
        activation=point.get("activation"),
    )
    for side in SIDES:
        problem = _with_companions(problem, point, side, random)
    for name in ("c", "bias"):
        if point.get(name):
            problem = problem.with_extra(name)
    for name, exact_values in _EXACT_NUMBERS.items():
        if point.get(name) and (name != "beta" or point.get("c")):
            drawn = random.choice(exact_values) if point.exact else _near_one(random)
            special = point.get(f"{name}_is")
            problem = problem.with_number(name, float(drawn if special is None else special))
    return problem


def placement_of(point: SearchPoint, problem: Problem, side: Side) -> Placement:
    return placement(point, side, problem.shape_of(side), FORMATS[problem.format_of(side)].itemsize)


def as_laid_out(point: SearchPoint, problem: Problem) -> Problem:
    """As a worker or a case takes it. They know fewer layouts than a hunt in the caller's process does."""
    for name in LAID_OUT[len(SIDES) :]:
        is_moved = any(point.get(f"{gap}_{name}") for gap in GAPS) or point.get(f"layout_{name}", "row") != "row"
        if point.get(name) and is_moved:
            raise InputError(f"in a case only a and b can have a layout, a padding or an offset, and here {name} has")
    problem = replace(problem, a=_storage(point, problem, "a"), b=_storage(point, problem, "b"))
    return problem.with_number("beta", 1.0) if problem.has_c and not problem.has("beta") else problem


def _group_ends(point: SearchPoint, size: int, random: Random) -> tuple[int, ...]:
    """The last group ends at the last line. A group is empty only if the call asks for it, or has too few lines."""
    step, cuts = point["multiple_of"], point["groups"] - 1
    places = range(step, size, step)
    empty = random.randint(1, (cuts + 1) // 2) if cuts and point["empty_groups"] else 0
    ends = random.sample(places, min(cuts - empty, len(places)))
    ends += random.choices([0, *ends, size], k=cuts - len(ends))  # an end that is repeated gives an empty group
    return (*sorted(ends), size)


def _with_companions(problem: Problem, point: SearchPoint, side: Side, random: Random) -> Problem:
    """The scale, zero point and shift of a or b. All have one value for each line, for each block, or for all."""
    formats = {f"scale_{side}": "fp32", f"zero_{side}": problem.format_of(side), f"shift_{side}": "fp32"}
    given = [name for name in formats if point.get(name)]
    if point.get(f"scale_{side}") == "tensor":
        typical = INTEGER_SCALE if is_integer(FORMATS[problem.format_of(side)]) else 1
        scale = random.choice(_EXACT_SCALES) if point.exact else typical * _near_one(random)
        problem = problem.with_number(given.pop(0), float(scale))
        for name in given:
            problem = problem.with_extra(name, dtype=formats[name], per="tensor", stacked=False)
        return problem
    if given:
        problem = replace(problem, **{f"block_{side}": point.get(f"block_{side}")})
    for name in given:
        problem = problem.with_extra(name, dtype=formats[name])
    return problem


def _near_one(random: Random) -> float:
    """In fp32, as a kernel gets it."""
    return float(np.float32(random.uniform(0.5, 1.5)))


def _storage(point: SearchPoint, problem: Problem, side: Side) -> Storage:
    layout, place = point[f"layout_{side}"], placement_of(point, problem, side)
    if layout not in ("row", "column"):
        raise InputError(f"a case's matrices lie in rows or in columns, and this `{side}` is {layout}")
    length = place.shape[-1 if layout == "row" else -2]
    return Storage(layout, place.line_stride if place.line_stride > length else None, place.offset)
