"""The lines of a CUDA reproducer that define `exact`: one element in C++, from the inputs as vectors of doubles."""

import math

from gemmrepro.errors import InputError
from gemmrepro.products.call import Per, Problem
from gemmrepro.products.operands import SIDES, Side, shaped_like

# Of `x`, as activations.py defines them.
_ACTIVATIONS = {
    "relu": "(x <= 0 ? 0 : x)",
    "gelu": "x / 2 * std::erfc(-x / std::sqrt(2.0))",
    "gelu-tanh": "x / (1 + std::exp(-2 * std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)))",
    "silu": "x / (1 + std::exp(-x))",
}
# The variables that number an operand's rows and columns. `l` runs along k, and `p` numbers the batch.
_INDICES = {"a": "il", "b": "lj", "sum": "ij", "out": "ij"}
_SIZES = {"i": "m", "j": "n", "l": "k"}
# Whether an operand varies from row to row, and from column to column.
_VARIES: dict[Per, tuple[bool, bool]] = {
    "tensor": (False, False),
    "row": (True, False),
    "column": (False, True),
    "block": (True, True),
    "element": (True, True),
}


def cuda_lines(problem: Problem) -> list[str]:
    if problem.group_ends is not None:
        raise InputError("none is written in CUDA for grouped products")
    if problem.activation and problem.activation not in _ACTIVATIONS:
        raise InputError(f"none is written in CUDA for {problem.activation}")
    term = " * ".join(_factor(problem, side) for side in SIDES)
    body = ["double sum = 0;", f"for (long l = 0; l < k; ++l) sum += {term};", *_epilogue(problem)]
    batch = "" if problem.batch is None else "long p, "
    return [f"auto exact = [&]({batch}long i, long j) {{", *(f"    {line}" for line in body), "};"]


def _epilogue(problem: Problem) -> list[str]:
    """The lines that return the result, from `sum`."""
    x = _times("sum", problem, "alpha")
    if problem.has("c"):
        x += " + " + _times(_value(problem, "c"), problem, "beta")
    if problem.has("bias"):
        x += " + " + _value(problem, "bias")
    out = _times(_ACTIVATIONS[problem.activation] if problem.activation else "x", problem, "scale_out")
    return [f"return {x};"] if out == "x" else [f"const double x = {x};", f"return {out};"]


def _factor(problem: Problem, side: Side) -> str:
    value = _value(problem, side)
    if problem.has(f"zero_{side}"):
        value = f"({value} - {_value(problem, f'zero_{side}')})"
    value = _times(value, problem, f"scale_{side}")
    if problem.has(f"shift_{side}"):
        value = f"({value} + {_value(problem, f'shift_{side}')})"
    return value


def _times(value: str, problem: Problem, factor: str) -> str:
    return f"{value} * {_value(problem, factor)}" if problem.has(factor) else value


def _value(problem: Problem, name: str) -> str:
    if name not in problem.numbers:
        return f"{name}[{_index(problem, name)}]"
    number = problem.numbers[name]
    literal = repr(float(number)) if math.isfinite(number) else str(number).upper().replace("INF", "INFINITY")
    return f"float({literal})" if problem.format_of(name) == "fp32" else literal


def _index(problem: Problem, name: str) -> str:
    """In terms of m, n and k where it can be, so that a reader may change those."""
    shape, like = problem.shape_of(name), shaped_like(name)
    batches, *counts = (1, 1, 1, *shape)[-3:]
    per = problem.extras[name].per if name in problem.extras else "element"
    block = problem.settings()[f"block_{like}"] if per == "block" else (1, 1)
    axes = []  # the place along each, and its length
    for variable, count, size, varies in zip(_INDICES[like], counts, block, _VARIES[per], strict=True):
        if varies:
            axes.append((variable, _SIZES[variable]) if size == 1 else (f"{variable} / {size}", str(count)))
    if problem.is_drawn_transposed(name):
        axes.reverse()
    if len(shape) == 3:
        axes.insert(0, ("p", str(batches)))
    terms = [" * ".join([place, *(length for _, length in axes[at + 1 :])]) for at, (place, _) in enumerate(axes)]
    return " + ".join(terms) or "0"
