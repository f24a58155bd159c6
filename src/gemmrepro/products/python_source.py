"""The lines of a Python reproducer that compute `exact`: the operation in fp64, with NumPy alone."""

from pathlib import Path

import numpy as np

from gemmrepro.core.formats import FORMATS
from gemmrepro.excerpt import excerpt
from gemmrepro.products import activations
from gemmrepro.products.call import Problem
from gemmrepro.products.operands import OPERANDS, SIDES, Side

# By the size that groups cut: where a group's sums lie, and the parts of its two factors.
_CUTS = {
    "m": ("[start:end]", "[start:end]", ""),
    "n": ("[:, start:end]", "", "[:, start:end]"),
    "k": ("[...]", "[:, start:end]", "[start:end]"),
}


def python_lines(problem: Problem) -> list[str]:
    lines = []
    if problem.activation:
        function = activations.ACTIVATIONS[problem.activation].function.__name__
        lines += ["Array = np.ndarray", excerpt(Path(activations.__file__), function), ""]
    if problem.groups_cut is None:
        product = f"exact = {_factor(problem, 'a')} @ {_factor(problem, 'b')}"
        return [*lines, product, *_epilogue(problem, "exact")]
    place, of_a, of_b = _CUTS[problem.groups_cut]
    kind, ends = "complex" if problem.is_complex else "float", list(problem.group_ends or ())
    body = [
        f"sums = np.zeros((m, n), {kind})",
        f"sums{place} = {_factor(problem, 'a')}{of_a} @ {_factor(problem, 'b')}{of_b}",
        *_epilogue(problem, "sums"),
        "exact[group] = sums" if problem.groups_cut == "k" else f"exact{place} = sums{place}",
    ]
    lines += [f"exact, ends = np.zeros({problem.out_shape}, {kind}), {ends}"]
    lines += ["for group, (start, end) in enumerate(zip([0, *ends], ends)):"]
    return lines + [f"    {line}" for line in body]


def _factor(problem: Problem, side: Side) -> str:
    text = _value(problem, side)
    for kind, sign in (("zero", "-"), ("scale", "*"), ("shift", "+")):
        if problem.has(f"{kind}_{side}"):
            text = f"({text} {sign} {_value(problem, f'{kind}_{side}')})"
    return text


def _epilogue(problem: Problem, sums: str) -> list[str]:
    """The lines that turn that variable from `A @ B` into the result."""
    steps = []
    if problem.has("alpha"):
        steps.append(f"{_value(problem, 'alpha')} * {sums}")
    if problem.has_c:
        steps.append(f"{sums} + {_value(problem, 'beta')} * {_value(problem, 'c')}")
    if problem.has_bias:
        steps.append(f"{sums} + {_value(problem, 'bias')}")
    if problem.activation:
        function = activations.ACTIVATIONS[problem.activation].function.__name__
        gated = f"{function}({sums}[..., : n // 2]) * {sums}[..., n // 2 :]"
        steps.append(gated if problem.is_gated else f"{function}({sums})")
    if problem.has("scale_out"):
        steps.append(f"{_value(problem, 'scale_out')} * {sums}")
    return [f"{sums} = {step}" for step in steps]


def _value(problem: Problem, name: str) -> str:
    """An operand as an expression that broadcasts to the matrix that it is shaped like."""
    if name in problem.numbers:
        return repr(float(np.array(problem.numbers[name], FORMATS[problem.format_of(name)])))
    text, shape, like = name, problem.shape_of(name), OPERANDS[name].shaped_like
    if problem.groups_cut and len(shape) == 3:
        text += "[group]"
    if problem.is_drawn_transposed(name):
        text += ".swapaxes(-1, -2)"
    if name not in SIDES and problem.extras[name].per == "block":
        rows, columns = problem.settings()[f"block_{like}"]
        text += f".repeat({rows}, -2).repeat({columns}, -1)[..., {':m, :k' if like == 'a' else ':k, :n'}]"
    return text
