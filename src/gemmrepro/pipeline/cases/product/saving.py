"""A product as a case gives it."""

from collections.abc import Mapping
from dataclasses import asdict

import numpy as np

from gemmrepro.core.call import Storage
from gemmrepro.core.formats import FORMATS, Array
from gemmrepro.errors import InputError
from gemmrepro.products.call import GROUP_ENDS, Problem, usual_output
from gemmrepro.products.case_draft import Document
from gemmrepro.products.groups import output_shape
from gemmrepro.products.operands import OPERANDS, SIDES


def describe_problem(problem: Problem, sources: Mapping[str, Document]) -> Document:
    """A case's `problem` and data, without what is the default."""
    fields: Document = {name: getattr(problem, name) for name in ("m", "n", "k", "batch", "dtype", "b_dtype")}
    usual_format = usual_output(problem.dtype, {*problem.numbers, *problem.extras})
    fields["out_dtype"] = None if problem.out_dtype == usual_format else problem.out_dtype
    fields["shared_b"] = problem.shared_b or None
    fields["sparsity"] = "2:4" if problem.two_of_four else None
    fields |= {GROUP_ENDS: problem.group_ends, "groups_cut": problem.groups_cut} | problem.numbers | problem.settings()
    document: Document = {"problem": {name: value for name, value in fields.items() if value is not None}}
    for name, source in sources.items():
        form, usual = (
            (problem.storage_of(name), Storage())
            if name in SIDES
            else (problem.extras[name], problem.usual_extra(name))
        )
        document[name] = source | {key: value for key, value in asdict(form).items() if value != getattr(usual, key)}
    return document


def fitted(problem: Problem, name: str) -> Array:
    """An operand in the shape and the format that the problem gives it."""
    operands = problem.operands()
    tensor, shape = operands.tensors()[name], problem.shape_of(name)
    if tensor.size == 1:
        tensor = tensor.reshape(())
    elif name not in SIDES and problem.extras[name].per == "block":
        # Along one axis it may have a value for each line, where another tensor of that side has one for each block.
        block = getattr(problem, f"block_{OPERANDS[name].shaped_like}")
        tensor = np.atleast_2d(tensor)
        for axis in (-2, -1):
            if tensor.shape[axis] not in (1, shape[axis]):
                raise InputError(f"a case takes a `{name}` with one value per block of {block[0]} x {block[1]}")
    leading = shape[:-2] if problem.groups_cut else output_shape(operands)[:-2]
    spread = np.broadcast_to(tensor, (*leading, *shape[-2:]) if len(shape) == 3 else shape)
    return spread.reshape(shape).astype(FORMATS[problem.format_of(name)], copy=False)
