"""The exact product as C++ expressions, over the vectors of doubles in which a reproducer makes its inputs."""

import math
from typing import NamedTuple

from gemmrepro.pipeline.runner.inputs import is_drawn_transposed
from gemmrepro.products.call import Per, Problem
from gemmrepro.products.operands import SIDES, Side, shaped_like

# Of `x`, as products/activations.py defines them.
ACTIVATIONS = {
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


class ExactElement(NamedTuple):
    term: str  # one of the k that make `sum`
    x: str  # from `sum`: what the activation gets
    out: str  # from `x`


def exact_element(problem: Problem) -> ExactElement:
    x = _times("sum", problem, "alpha")
    if problem.has("c"):
        x += " + " + _times(_value(problem, "c"), problem, "beta")
    if problem.has("bias"):
        x += " + " + _value(problem, "bias")
    out = ACTIVATIONS[problem.activation] if problem.activation else "x"
    return ExactElement(" * ".join(_factor(problem, side) for side in SIDES), x, _times(out, problem, "scale_out"))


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
    if is_drawn_transposed(name, shape):
        axes.reverse()
    if len(shape) == 3:
        axes.insert(0, ("p", str(batches)))
    terms = [" * ".join([place, *(length for _, length in axes[at + 1 :])]) for at, (place, _) in enumerate(axes)]
    return " + ".join(terms) or "0"
