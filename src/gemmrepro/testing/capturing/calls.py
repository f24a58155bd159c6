"""A product as PyTorch made it, and what is kept of it so that two runs can be compared."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from gemmrepro.judge.judgement import Judgement
from gemmrepro.testing.capturing.operators import Arguments


class Place(NamedTuple):
    """Where in a model something ran."""

    module: str = ""  # its name in the outermost module that was called; empty outside any
    path: str = ""  # that name without wrappers such as torch.compile's, and empty for the outermost module itself
    backward: bool = False


class Ran(NamedTuple):
    module: str
    operator: str


@dataclass(frozen=True)
class Call:
    """The tensors are the model's own, so they hold these values only until it goes on."""

    place: Place
    name: str  # the operator, or the class of a linear module
    given: Arguments
    out: torch.Tensor
    settings: dict[str, Any]
    visit: int = 0  # how often its module had been called before
    is_module: bool = False
    own_kernel: bool = False  # the module does not have nn.Linear's `forward`
    declared: bool = True  # False: it is only a guess that the module computes this product


@dataclass(frozen=True)
class Step:
    """One product of a run. A linear module is one, however many calls it makes."""

    place: Place
    call: str
    shape: tuple[int, ...]  # batches, if any, then m, n and k
    dtype: str
    settings: dict[str, Any]
    hashes: dict[str, str]  # of each input under its role, and of `out`
    before: tuple[Ran, ...]  # the operators that ran since the last product
    visit: int = 0
    is_module: bool = False
    compiled: bool = False  # it may have run in compiled code, where modules cannot be seen
    kernels: tuple[str, ...] = ()
    judgement: Judgement | None = None

    @property
    def size(self) -> tuple[int, int]:
        """The rows, over all batches, and the columns of its output."""
        return math.prod(self.shape[:-2]), self.shape[-2]


@dataclass(frozen=True)
class Run:
    steps: list[Step]
    unseen: dict[str, int]  # calls that have or may have products, but are no steps, by reason
    machine: dict[str, str] = field(default_factory=dict)


def right_matrix(given: Arguments) -> torch.Tensor:
    """As k x n, although a packed one has fewer than k rows."""
    matrix: torch.Tensor = given["b"] if "b" in given else given["weight"].transpose(0, -1)
    return matrix


def shape_of(call: Call) -> tuple[int, ...]:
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
def unobserved() -> Iterator[None]:
    """For our own tensor arithmetic, which no mode should see or change, and which needs no gradient."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield
