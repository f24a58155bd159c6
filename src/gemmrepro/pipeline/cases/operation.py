"""From a case's `problem` and data to the `Problem` that workers get."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gemmrepro.core.formats import FORMATS
from gemmrepro.pipeline.cases.problem import NUMBERS, Sweeps
from gemmrepro.products.call import Problem, usual_output
from gemmrepro.products.complex import as_real, is_complex
from gemmrepro.products.operands import SIDES, Operands, companions


def plain_problem(sweeps: Sweeps, sources: Mapping[str, Any], version: int) -> Problem:
    """At the first point, and as yet with no tensor but `a` and `b`."""
    numbers = sweeps.model_dump(include=set(NUMBERS), exclude_none=True)
    if twice := sorted(numbers.keys() & sources.keys()):
        raise ValueError(f"`{twice[0]}` is given both here, as a number, and beside `problem`, as a tensor")
    if "c" not in sources and (numbers.pop("beta", 0) or "beta" in sources):
        raise ValueError("`beta` needs a `c`")
    if "c" in sources and "beta" not in sources:
        numbers.setdefault("beta", 1.0)
    if numbers.get("alpha") == 1:
        del numbers["alpha"]
    # Before version 3, scales did not change the default format of the output.
    operands = {*numbers, *sources} if version >= 3 else set()
    return Problem(
        m=sweeps.m[0],
        n=sweeps.n[0],
        k=sweeps.k[0],
        batch=sweeps.batch[0] if sweeps.batch else None,
        shared_b=sweeps.shared_b,
        dtype=sweeps.dtype,
        b_dtype=None if sweeps.b_dtype == sweeps.dtype else sweeps.b_dtype,
        out_dtype=sweeps.out_dtype or usual_output(sweeps.dtype, operands),
        a=sources["a"].storage,
        b=sources["b"].storage,
        two_of_four=sweeps.sparsity == ["2:4"],
        numbers=numbers,
        group_ends=tuple(sweeps.group_ends) if sweeps.group_ends else None,
        groups_cut=sweeps.groups_cut if sweeps.group_ends else None,
        **sweeps.settings(),
    )


def require_whole_operation(problem: Problem) -> None:
    """Refuses here what the judge would refuse only after the GPU had run."""
    for side in SIDES:
        if f"block_{side}" in problem.settings() and not problem.extras.keys() & companions(side):
            raise ValueError(f"`block_{side}` needs a tensor with one value per block, such as `scale_{side}`")
    if problem.is_gated and problem.groups_cut == "n":
        raise ValueError(f"{problem.activation} pairs columns, so groups cannot cut them")
    names = [*SIDES, *problem.extras, *problem.numbers]
    small = {name: np.ones((1, 1), FORMATS[problem.format_of(name)]) for name in names}
    operands = Operands.of(small | problem.settings())
    if is_complex(operands) != problem.is_complex:
        raise ValueError("`out_dtype` must be complex if an operand is, and only then")
    if problem.is_complex:
        if "alpha" in problem.extras and problem.shape_of("alpha"):
            raise ValueError("the alpha of a complex product must be one number")
        as_real(operands)
