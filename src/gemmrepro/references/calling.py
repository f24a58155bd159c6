"""Calls a reference or a kernel on a user's arguments, with or without gradients, and leaves those as they were."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from operator import is_
from typing import Any

import torch

from gemmrepro.core.pytorch import unobserved
from gemmrepro.references.outputs import Named, named, with_gradients

Upstream = Callable[[torch.Tensor, int], torch.Tensor]

_ALIGNMENT = 256  # elements, which is more than any kernel looks at
_SEQUENCES = (list, tuple)
_PLAIN = {int, float, bool, type(None)}  # to ask whether one is a mapping takes longer than all else in `mapped`


class Invocation:
    def __init__(
        self, reference: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], upstream: Upstream | None
    ) -> None:
        """With `upstream`, a call also gives the gradients of its floating-point arguments."""
        self.reference, self.args, self.kwargs = reference, args, kwargs
        self._upstream = upstream
        self._upstreams: dict[int, torch.Tensor] = {}

    @cached_property
    def tensors(self) -> Named:
        """Those among the arguments, in their order, under the names of the reference's parameters."""
        arguments = {**dict(zip(_labels(self.reference, len(self.args)), self.args, strict=True)), **self.kwargs}
        return {
            label + place.removeprefix("out"): tensor
            for label, value in arguments.items()
            for place, tensor in named(value).items()
        }

    def name_of(self, tensor: torch.Tensor) -> str:
        """Of an argument or of a module's parameter, or of a detached one. Empty for any other tensor."""
        own = dict(self.reference.named_parameters()) if isinstance(self.reference, torch.nn.Module) else {}
        return next((label for label, each in (self.tensors | own).items() if each.is_set_to(tensor)), "")

    def of_reference(self) -> Callable[[], Named]:
        """For `record`, which never writes to a tensor that it was given, so that nothing need be copied."""
        return self._bound(self.reference, _detached, self._upstream_once)

    def of_kernel(self, kernel: Callable[..., Any]) -> Named:
        """It gets copies, also of the upstream gradients, which some kernels overwrite."""
        return self._bound(kernel, _copied, lambda output, place: _copied(self._upstream_once(output, place)))()

    def _bound(
        self, function: Callable[..., Any], stand_in: Callable[[torch.Tensor], torch.Tensor], upstream: Upstream
    ) -> Callable[[], Named]:
        """A tensor that is given twice stays one tensor, but has a gradient for each place."""
        made: dict[int, torch.Tensor] = {}
        inputs: list[torch.Tensor] = []

        def replaced(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in made:
                made[id(tensor)] = stand_in(tensor)
            inputs.append(made[id(tensor)].detach() if self._upstream else made[id(tensor)])
            return inputs[-1]

        args, kwargs = mapped(list(self.args), replaced), mapped(dict(self.kwargs), replaced)
        if not self._upstream:
            return lambda: named(function(*args, **kwargs))
        leaves = dict(zip(self.tensors, inputs, strict=True))
        return lambda: with_gradients(lambda: function(*args, **kwargs), leaves, upstream)

    def _upstream_once(self, output: torch.Tensor, place: int) -> torch.Tensor:
        """To a recording it is an input like any other, so the steps that make it are hidden."""
        assert self._upstream
        given = self._upstreams.get(place)
        if given is None or (given.shape, given.dtype, given.device) != (output.shape, output.dtype, output.device):
            with unobserved(), torch._C.DisableTorchFunction():
                like = torch.empty((), dtype=output.dtype, device=output.device).expand(output.shape)
                given = self._upstreams[place] = self._upstream(like, place)
        return given


def mapped(nest: Any, function: Callable[[Any], Any], kind: Any = torch.Tensor) -> Any:
    """With `function` applied to each leaf of that kind, in the order in which `named` finds them."""
    if isinstance(nest, kind):
        return function(nest)
    if isinstance(nest, _SEQUENCES):
        values = [mapped(value, function, kind) for value in nest]
        if all(map(is_, values, nest)):
            return nest
        return nest._make(values) if hasattr(nest, "_make") else type(nest)(values)
    if type(nest) in _PLAIN or not isinstance(nest, Mapping):
        return nest
    items = {key: mapped(value, function, kind) for key, value in nest.items()}
    return nest if all(map(is_, items.values(), nest.values())) else items


def _labels(reference: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(getattr(reference, "forward", reference)).parameters.values())
    except (TypeError, ValueError):  # PyTorch's built-in functions have no signature
        parameters = []
    labels = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [labels[place] if place < len(labels) else f"args[{place}]" for place in range(count)]


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    """It keeps `requires_grad`, for a reference that uses autograd itself. No gradient reaches the user's tensor."""
    return tensor.clone() if tensor.is_inference() else tensor.detach().requires_grad_(tensor.requires_grad)


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides and alignment, which may choose a kernel's path."""
    original, start = tensor.detach(), tensor.storage_offset() % _ALIGNMENT
    if tensor.numel() and (start or not tensor.is_contiguous()):
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        memory = original.as_strided((start + span,), (1,), tensor.storage_offset() - start).clone()
        copy = memory.as_strided(tensor.shape, tensor.stride(), start).detach()
    else:
        copy = original.clone()
    return copy.requires_grad_(tensor.requires_grad)
