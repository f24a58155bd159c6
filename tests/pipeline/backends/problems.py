"""Problems that between them use every part of the operation."""

from dataclasses import replace

from gemmrepro.core.call import Storage
from gemmrepro.products.call import Problem
from gemmrepro.products.operands import OPERANDS

ROW, COLUMN = Storage(), Storage("column")


def plain(dtype="fp32", out_dtype=None, **changes):
    """An operand is given as a number, or as the fields of its `Extra`; `has_c=True` is short for `c={}`."""
    operands = {
        name: changes.pop(name) for name in OPERANDS if name in changes and name not in ("a", "b", "group_ends")
    }
    operands |= {name: {} for name in ("c", "bias") if changes.pop(f"has_{name}", False)}
    problem = replace(Problem(48, 32, 64, dtype, out_dtype or dtype, b=COLUMN), **changes)
    for name, value in operands.items():
        problem = problem.with_extra(name, **value) if isinstance(value, dict) else problem.with_number(name, value)
    return problem.with_number("beta", problem.beta) if problem.has_c else problem


SHAPES = {
    "plain": {},
    "odd": {"m": 37, "n": 19, "k": 45},
    "k1": {"k": 1},
    "k0": {"k": 0},
    "strided": {"a": Storage("row", 80, 16), "b": Storage("column", 96, 32)},
    "misaligned": {"a": Storage("row", 67, 3), "b": Storage("column", 65, 1)},
}
LAYOUTS = {
    "row-row": {"b": ROW},
    "column-row": {"a": Storage("column", 56), "b": Storage("row", 40)},
    "column-column": {"a": COLUMN},
}
BATCHES = {"batch": {"batch": 3}, "shared-b": {"batch": 3, "shared_b": True}}
SCALED = {
    "alpha": {"alpha": 2.0},
    "c": {"alpha": -1.0, "beta": 2.0, "has_c": True},
    "batch-c": {"batch": 3, "beta": 2.0, "has_c": True},
}
BIASED = {"bias": {"has_bias": True}, "batch-bias": {"has_bias": True, "batch": 3, "shared_b": True}}
