"""The ways in which a kernel misreads an argument, each as a change of the reference's graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations
from operator import methodcaller
from typing import Any

import torch

from gemmrepro.references.changes import KnownChange, fixed, is_among
from gemmrepro.references.graph import Node, widened
from gemmrepro.references.operators import significant_bits

aten = torch.ops.aten
Tensor = torch.Tensor

_MOST_ARGUMENTS = 8  # of a whole model's hundreds of weights, only the last few are tried


def slight_misreadings(steps: list[Node], names: Mapping[Node, str], device: torch.device) -> Iterator[KnownChange]:
    """Those that can hide under rounding."""
    for argument in _arguments(steps, names):
        for axis, size in enumerate(argument.shape):
            if size > 1 and argument.is_float:
                last = is_among((size - 1, size - 1), argument.shape, axis, device)
                fields = {"name": names[argument], "axis": axis, "index": size - 1}
                yield _read_through("read-as-zero", argument, (aten.masked_fill.Scalar, last, 0), **fields)


def gross_misreadings(steps: list[Node], names: Mapping[Node, str]) -> Iterator[KnownChange]:
    """An integer argument only ever gets its own values in other places, so that no index leaves its range."""
    arguments = _arguments(steps, names)
    for argument in arguments:
        yield from _at_other_indices([argument], [names[argument]])
        yield from _in_another_order(argument, names[argument])
        if argument.is_float:
            yield from _as_other_values(argument, names[argument])
    for first, second in combinations(arguments, 2):
        # Keys and values share their offsets, and so do a rotation's cosines and sines.
        if first.is_float and (first.shape, first.dtype) == (second.shape, second.dtype):
            both = [names[first], names[second]]
            yield from _at_other_indices([first, second], both)
            exchanged = {first: lambda _, other=second: other, second: lambda _, other=first: other}
            yield fixed("arguments-exchanged", exchanged, names=both)


def other_pairs(output: Node, steps: list[Node], names: Mapping[Node, str]) -> Iterator[KnownChange]:
    """A rotary embedding, or a gated unit, pairs an element with its neighbour or with its like in the other half."""
    for argument in _arguments(steps, names):
        if argument.is_float and argument.shape and argument.shape[-1] % 2 == 0 and argument.shape[-1] > 2:
            for how, (there, back) in {"neighbours": (_apart, _together), "halves": (_together, _apart)}.items():
                replacements: dict[Node, Callable[[Node], Node]] = {argument: methodcaller("then", there)}
                if output.shape == argument.shape:
                    replacements[output] = methodcaller("then", back)
                yield fixed("other-pairs", replacements, name=names[argument], how=how)


def _arguments(steps: list[Node], names: Mapping[Node, str]) -> list[Node]:
    return [node for node in steps if node in names][-_MOST_ARGUMENTS:]


def _read_through(code: str, argument: Node, call: tuple[Any, ...], **fields: Any) -> KnownChange:
    """`call` is an operator, and what it takes after the argument."""
    return fixed(code, {argument: lambda node: node.then(*call)}, **fields)


def _at_other_indices(arguments: Sequence[Node], names: list[str]) -> Iterator[KnownChange]:
    """They have one shape."""

    def through(code: str, call: tuple[Any, ...], **fields: Any) -> KnownChange:
        return fixed(code, dict.fromkeys(arguments, lambda node: node.then(*call)), names=names, **fields)

    for axis, size in enumerate(arguments[0].shape):
        if size > 1:
            yield through("read-first", (_first_for_all, axis), axis=axis)
            yield through("read-reversed", (aten.flip.default, [axis]), axis=axis)
        for by in (1, -1) if size > 2 else ():
            yield through("read-shifted", (aten.roll.default, [-by], [axis]), axis=axis, by=by)


def _in_another_order(argument: Node, name: str) -> Iterator[KnownChange]:
    shape = argument.shape
    if len(shape) > 1 and shape[-1] == shape[-2] > 1:
        yield _read_through("read-transposed", argument, (aten.transpose.int, -1, -2), name=name)
    if shape and shape[-1] > 2 and shape[-1] % 2 == 0:
        yield _read_through("halves-exchanged", argument, (aten.roll.default, [shape[-1] // 2], [-1]), name=name)


def _as_other_values(argument: Node, name: str) -> Iterator[KnownChange]:
    yield _read_through("read-negated", argument, (aten.neg.default,), name=name)
    tensor = argument.inputs[0].args[0]  # the user's own, before it is widened
    fits_memory = (tensor.storage_offset() + tensor.numel()) * tensor.element_size() <= tensor.untyped_storage().size()
    if not tensor.is_contiguous() and fits_memory:
        strides = list(tensor.stride())
        yield _read_through("strides-ignored", argument, (_as_if_dense, tensor), name=name, strides=strides)
    if argument.dtype in (torch.float16, torch.bfloat16):
        for other in {torch.float16, torch.bfloat16, torch.float32} - {argument.dtype}:
            fields = {"name": name, "bits": significant_bits(other), "held": significant_bits(argument.dtype)}
            yield _read_through("read-as", argument, (_read_as, argument.dtype, other), **fields)


# ---- The operators that those need


def _first_for_all(values: Tensor, axis: int) -> Tensor:
    return values.narrow(axis, 0, 1).expand_as(values)


def _as_if_dense(values: Tensor, tensor: Tensor) -> Tensor:
    return widened(tensor.detach().as_strided((tensor.numel(),), (1,))).view(values.shape)


def _read_as(values: Tensor, held_as: torch.dtype, read_as: torch.dtype) -> Tensor:
    """What lies past the end of the tensor is taken to be zeros."""
    memory = torch.nn.functional.pad(values.to(held_as).flatten(), (0, values.numel()))
    return widened(memory.view(read_as)[: values.numel()]).view(values.shape)


def _apart(values: Tensor) -> Tensor:
    """The even places along the last axis, and then the odd ones."""
    return torch.unflatten(values, -1, (-1, 2)).mT.flatten(-2)


def _together(values: Tensor) -> Tensor:
    return torch.unflatten(values, -1, (2, -1)).mT.flatten(-2)
