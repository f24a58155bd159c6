"""While a reference is recorded it must get tensors of the right shape and format. Large ones are never computed."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree

from gemmrepro.references.graph import Node, name_of_op
from gemmrepro.references.playing import play

# From this many elements on, finding a result's shape is quicker than computing it.
_MANY_ELEMENTS = 1 << 24


class Placeholder(torch.Tensor):
    """A tensor with no memory. If the reference keeps one, as in a cache, its values are computed when it is used."""

    node: Node
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def computed(tensor: Placeholder) -> torch.Tensor:
            return play([tensor.node])[0].to(tensor.dtype)

        args, kwargs = _pytree.tree_map_only(Placeholder, computed, (args, kwargs or {}))
        return op(*args, **kwargs)


def placeholder(
    shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype, device: torch.device
) -> Placeholder:
    made: Placeholder = torch.Tensor._make_wrapper_subclass(Placeholder, shape, strides, dtype=dtype, device=device)
    return made


def result_of(op: Any, args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> Any:
    """What the operator returns. If it has large tensors, only the shapes, strides and formats are right."""
    if not _is_large(op, tensors):
        return op._op(*args, **kwargs)
    device = kwargs.get("device") or max(tensors, key=torch.Tensor.dim).device
    shaped = _shaped(op, _outline(args), tuple(kwargs), _outline(list(kwargs.values())))
    if isinstance(shaped, torch.Tensor):
        return _like(shaped, device)
    return type(shaped)(each if each is None else _like(each, device) for each in shaped)


class _Outline(NamedTuple):
    """All of an argument that its result's shape can depend on."""

    kind: Any  # a tensor's format, or the argument's type, since 1, 1.0 and True are equal but give other formats
    content: Any  # a tensor's shape and strides, the outlines of a list's items, or the argument itself


def _outline(argument: Any) -> _Outline:
    if isinstance(argument, torch.Tensor):
        return _Outline(argument.dtype, (argument.shape, argument.stride()))
    if type(argument) in (list, tuple):
        return _Outline(list, tuple(map(_outline, argument)))
    return _Outline(type(argument), argument)


def _on_meta(outline: _Outline) -> Any:
    if isinstance(outline.kind, torch.dtype):
        return torch.empty_strided(*outline.content, dtype=outline.kind, device="meta")
    if outline.kind is list:
        return list(map(_on_meta, outline.content))
    return torch.device("meta") if outline.kind is torch.device else outline.content


@lru_cache(maxsize=4096)
def _shaped(op: Any, args: _Outline, keywords: tuple[str, ...], values: _Outline) -> Any:
    """The result, on the meta device. PyTorch works many of those out in Python, in longer than a GPU computes them."""
    return op(*_on_meta(args), **dict(zip(keywords, _on_meta(values), strict=True)))


def _is_large(op: Any, tensors: list[torch.Tensor]) -> bool:
    if Placeholder in map(type, tensors):
        return True
    if op.is_view or not tensors or math.prod(map(torch.Tensor.numel, tensors)) < _MANY_ELEMENTS:
        return False
    if name_of_op(op) in ("mm", "bmm"):  # these are slow long before they are large
        return (
            tensors[0].numel() * tensors[1].shape[-1] >= 256 * _MANY_ELEMENTS or _broadcast(tensors) >= _MANY_ELEMENTS
        )
    return _broadcast(tensors) >= _MANY_ELEMENTS


def _broadcast(tensors: list[torch.Tensor]) -> int:
    """The elements of a tensor that is as long along each axis as the longest of these."""
    if len(tensors) == 1:
        return tensors[0].numel()
    return math.prod(map(max, zip_longest(*(each.shape[::-1] for each in tensors), fillvalue=1)))


def _like(shaped: torch.Tensor, device: torch.device) -> torch.Tensor:
    return placeholder(shaped.shape, shaped.stride(), shaped.dtype, device)
