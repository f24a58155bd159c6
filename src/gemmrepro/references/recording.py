"""Runs a reference once, and writes it down as a graph."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from gemmrepro.references import rewrites
from gemmrepro.references.graph import Node, edited
from gemmrepro.references.outputs import Named
from gemmrepro.references.placeholders import Placeholder, placeholder
from gemmrepro.references.playing import Unfollowed
from gemmrepro.references.tracing import Chooser, Tracer

# These hand a tensor's memory to code that we cannot see.
_LEAVING = {torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__dlpack__, torch.Tensor.data_ptr}
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}


@dataclass
class Recording:
    outputs: dict[str, Node]
    leaves: dict[Node, torch.Tensor]  # the arguments, and any other tensors that the reference did not make
    chooses: bool = False  # whether a near tie could change it
    unwritten: list[Node] = field(default_factory=list)  # memory that the reference asked for and did not fill


def record(run: Callable[[], Named], chooser: Chooser | None = None) -> Recording:
    """Choices are made on exact values, or on the `chooser`'s."""
    tracer = Tracer(rewrites.ALWAYS, chooser)
    try:
        with _not_compiled(), _Functions(tracer), tracer:
            results = run()
        outputs = {label: tracer.memory.read(tensor) for label, tensor in results.items()}
    finally:
        tracer.memory.restore_gradients()
    return Recording(outputs, tracer.memory.leaves, tracer.chooses, tracer.unwritten)


def in_detail(outputs: dict[str, Node]) -> dict[str, Node]:
    """With fused operators as their parts. Those take longer to play, so they are only for a closer look."""
    tracer = Tracer(rewrites.in_detail(), None)
    parts: dict[Node, Any] = {}

    def stand_in(node: Node) -> torch.Tensor:
        tensor = placeholder(node.shape, None, node.dtype, torch.device("cpu"))
        tracer.memory.hold(tensor, node)
        return tensor

    def split(old: Node, node: Node) -> Node:
        if old.kind == "getitem" and old.inputs[0] in parts:
            part = parts[old.inputs[0]][old.args[1]]
            return tracer.memory.read(part) if part is not None and tuple(part.shape) == old.shape else node
        if old.op not in tracer.rewrites:
            return node
        tracer.line = old.line
        args, kwargs = node.arguments(stand_in)
        with tracer:
            result = tracer.rewrites[old.op](
                *[old.dtype if type(each) is torch.dtype else each for each in args], **kwargs
            )
        if isinstance(result, torch.Tensor):
            return tracer.memory.read(result)
        if result is not NotImplemented:
            parts[old] = result
        return node

    return dict(zip(outputs, edited(list(outputs.values()), split), strict=True))


def _not_compiled() -> AbstractContextManager[Any]:
    """A compiled reference is run as it is written. Importing the compiler only to say so would take seconds."""
    may_compile = "torch._dynamo" in sys.modules or "torch.nn.attention.flex_attention" in sys.modules
    return torch.compiler.set_stance("force_eager") if may_compile else nullcontext()


@contextmanager
def _without_libraries() -> Iterator[None]:
    """cuDNN and oneDNN would run a whole recurrent layer as one operator."""
    before = torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()
    torch._C._set_cudnn_enabled(False)
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(before[0])
        torch._C._set_mkldnn_enabled(before[1])


class _Functions(TorchFunctionMode):
    """Sees the few calls that must be caught before they become operators."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:
            return rewrites.attention(*args, **kwargs)
        if isinstance(func, HigherOrderOperator) and func.__name__ == "flex_attention":
            return rewrites.flex_attention(*args, **kwargs)
        if func is torch.Tensor.tolist:
            with torch._C._DisableTorchDispatch():
                return self._tracer.values([self._tracer.memory.read(args[0])])[0].tolist()
        if func in _LEAVING and (args[0].is_floating_point() or type(args[0]) is Placeholder):
            raise Unfollowed(f"Tensor.{func.__name__}", "leaves-pytorch")
        if func in _RECURRENT:
            with _without_libraries():
                return func(*args, **kwargs)
        if func is torch.nn.functional.multi_head_attention_forward:  # we do not see the calls inside it
            with sdpa_kernel(SDPBackend.MATH):
                return func(*args, **kwargs)
        return func(*args, **kwargs)
