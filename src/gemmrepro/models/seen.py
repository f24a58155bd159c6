"""A call as it was seen in PyTorch's dispatcher, before any of its tensors is read."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from gemmrepro.references.outputs import Named, named

# A call's arguments by name, or the keywords that `gemmrepro.check` would take for it.
Arguments = dict[str, Any]
# For a module's class, what its `forward` is meant to compute. Each takes the module and then the module's arguments.
References = Mapping[type, Callable[..., Any]]


class ModulePlace(NamedTuple):
    """Where in a model something ran."""

    module: str = ""  # its name in the outermost module that was called; empty outside any
    path: str = ""  # that name without wrappers such as torch.compile's, and empty for the outermost module itself
    backward: bool = False


@dataclass(frozen=True)
class SeenProduct:
    """The tensors are the model's own, so they hold these values only until it goes on.

    Making a `Call` of one may unpack or copy them, so product/judging.py does that only for those that it judges.
    """

    place: ModulePlace
    name: str  # the operator, or the class of a linear module
    given: Arguments
    out: torch.Tensor
    settings: dict[str, Any]
    visit: int = 0  # how often its module had been called before
    is_module: bool = False
    own_kernel: bool = False  # the module does not have nn.Linear's `forward`
    declared: bool = True  # False: it is only a guess that the module computes this product


@dataclass(frozen=True)
class SeenOperator:
    """Any other call: of an operator, of a module with a kernel of its own, or of compiled code."""

    place: ModulePlace
    name: str  # the operator, or the class of a module
    reference: Callable[..., Any]
    args: tuple[Any, ...]  # as they were before the call
    kwargs: Arguments
    outputs: Named
    func: Any = None  # only for an operator
    allowed: tuple[str, ...] = ()  # the narrow steps that it may take

    def expected(self, *args: Any, **kwargs: Any) -> Named:
        """Those of the reference's results that are judged."""
        results = named(self.reference(*args, **kwargs))
        return {name: results[name] for name in self.outputs if name in results} or results


def right_matrix(given: Arguments) -> torch.Tensor:
    """As k x n, although a packed one has fewer than k rows."""
    matrix: torch.Tensor = given["b"] if "b" in given else given["weight"].transpose(0, -1)
    return matrix


def shape_of(call: SeenProduct) -> tuple[int, ...]:
    """A vector counts as a matrix with one row or one column."""
    a, sizes = call.given["a"], list(call.out.shape)
    if right_matrix(call.given).dim() == 1:
        sizes.append(1)
    if a.dim() == 1:
        sizes.insert(-1, 1)
    return (*sizes, a.shape[-1])


def is_plain(x: torch.Tensor) -> bool:
    """Whether it simply holds its values. A subclass does, unless it takes over its own operators."""
    if torch.nn.parameter.is_lazy(x) or torch._C._functorch.is_functorch_wrapped_tensor(x):
        return False
    has_own_operators = torch._C._dispatch_keys(x).has(torch._C.DispatchKey.Python)
    return not (has_own_operators or x.is_meta or x.is_nested or x.is_quantized)


@contextmanager
def replacing(owner: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """For what PyTorch has no hook for."""
    original = getattr(owner, name)
    setattr(owner, name, function)
    try:
        yield
    finally:
        setattr(owner, name, original)


def under_present_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a reference, which is called later, and with autocast off."""
    for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
        function = torch.autocast(device, torch.get_autocast_dtype(device), cache_enabled=False)(function)
    return function


class unobserved:
    """For our own tensor arithmetic, which no mode should see or change, and which needs no gradient.

    It is entered several times for each operator of a model, and a generator would take three times as long.
    """

    def __enter__(self) -> None:
        self._had_gradients = torch.is_grad_enabled()
        self._guards = torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast()
        for guard in self._guards:
            guard.__enter__()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *exception: Any) -> None:
        torch._C._set_grad_enabled(self._had_gradients)
        for guard in reversed(self._guards):
            guard.__exit__(*exception)


@contextmanager
def outside_the_model() -> Iterator[None]:
    """For a reference, which needs autograd and modes of its own. PyTorch turns both off inside an operator's call."""
    keys: Any = torch._C.DispatchKeySet
    key: Any = torch._C.DispatchKey
    usual = keys(key.BackendSelect) | keys(key.ADInplaceOrView)
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch._C._ForceDispatchKeyGuard(usual, keys(key.Undefined)),
        torch._C._DisableAutocast(),
        torch._C._EnableTorchFunction(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x),  # in place of a checkpoint's
        torch.no_grad(),
    ):
        yield
