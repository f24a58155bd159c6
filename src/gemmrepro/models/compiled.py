"""Gets hold of the graph that `torch.compile` was given, which is the reference for the code that it makes of it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo import eval_frame
from torch._dynamo.output_graph import OutputGraph
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from gemmrepro.models.operators import tensors_in
from gemmrepro.models.seen import replacing


class SourceGraph:
    """A copy, since a backend may change the graph that it is given."""

    def __init__(self, traced: fx.GraphModule) -> None:
        self.module = fx.GraphModule(traced, copy.deepcopy(traced.graph))
        examples = [node.meta.get("example_value") for node in traced.graph.find_nodes(op="placeholder")]
        self._was_written = [isinstance(x, torch.Tensor) and not x.is_inference() and x._version > 0 for x in examples]

    def may_write(self, args: Sequence[Any]) -> list[int]:
        """The places of those arguments. A batch normalisation's writes to its buffers leave no mark in a graph."""
        is_safe = [isinstance(x, torch.nn.Parameter) or not isinstance(x, torch.Tensor) for x in args]
        return [place for place, was_written in enumerate(self._was_written) if was_written or not is_safe[place]]


# Runs a graph's module on its arguments.
RunGraph = Callable[..., Sequence[Any]]


def forward(graph: SourceGraph, changed: Sequence[int], run: RunGraph, *args: Any) -> list[Any]:
    """The graph's results, and then the arguments that it changes."""
    return [*run(graph.module, *args), *(args[place] for place in changed)]


def backward(
    graph: SourceGraph, of: Sequence[int], to: Sequence[int], run: RunGraph, upstream: Any, *args: Any
) -> Sequence[torch.Tensor]:
    """The gradients of the results at the places `of`, with respect to the arguments at the places `to`."""
    leaves = [x.detach().requires_grad_() if place in to else x for place, x in enumerate(args)]
    with torch.enable_grad():
        results = run(graph.module, *leaves)
    wanted = [leaves[place] for place in to]
    return torch.autograd.grad([results[place] for place in of], wanted, upstream, materialize_grads=True)


def backward_node(args: Sequence[Any], results: Sequence[Any]) -> Any:
    """The one node of autograd's that computes all the gradients of a compiled call, if it has one."""
    nodes = [x.grad_fn for x in tensors_in(results) if type(x.grad_fn).__name__ == "CompiledFunctionBackward"]
    earlier = [x.grad_fn for x in tensors_in(args)]
    return next((node for node in nodes if node not in earlier), None)


class GradientPlaces:
    """Which of that node's gradients belongs to which argument or result."""

    def __init__(self, node: Any, args: Sequence[Any], results: Sequence[Any]) -> None:
        self._results = {x.output_nr: place for place, x in enumerate(results) if getattr(x, "grad_fn", None) is node}
        edges = {_edge(x): place for place, x in enumerate(args) if getattr(x, "requires_grad", False)}
        self._args = {number: edges[edge] for number, edge in enumerate(node.next_functions) if edge in edges}

    def of(self, gradients: Sequence[Any], upstream: Sequence[Any]) -> list[dict[int, torch.Tensor]] | None:
        """For the arguments and for the results. None if a gradient came in by way of a value that is no result."""
        if any(x is not None and number not in self._results for number, x in enumerate(upstream)):
            return None
        sides = (gradients, self._args), (upstream, self._results)
        return [{place: each[n] for n, place in places.items() if each[n] is not None} for each, places in sides]


def _edge(tensor: torch.Tensor) -> tuple[Any, int]:
    return torch.autograd.graph.get_gradient_edge(tensor)[:2]


@dataclass(frozen=True)
class _WatchedCompiler:
    """Compiled code is kept by its backend. This counts as another, so what we have not seen is compiled again."""

    backend: Any = field(hash=False)
    compile_frame: Callable[..., Any] = field(compare=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.compile_frame(*args, **kwargs)


@contextmanager
def watching_compiled_code(when_unwatched: Callable[[], None]) -> Iterator[None]:
    """Each call of compiled code then goes through the watchers' `run_compiled`. PyTorch has no public hook for it."""
    choose_callback, compile_graph = eval_frame._callback_from_stance, OutputGraph.call_user_compiler

    def watched_callback(callback: Any) -> Any:
        chosen: Any = choose_callback(callback)
        if chosen is False:  # PyTorch then runs whatever it has compiled before
            when_unwatched()
        backend = chosen
        while hasattr(backend, "_torchdynamo_orig_backend"):
            backend = backend._torchdynamo_orig_backend
        return _WatchedCompiler(backend, chosen) if chosen and not isinstance(chosen, _WatchedCompiler) else chosen

    def watched_compile(output: OutputGraph, traced: fx.GraphModule, *others: Any) -> Callable[..., Any]:
        graph = SourceGraph(traced)
        function = compile_graph(output, traced, *others)

        def run_watched(*args: Any) -> Any:
            run: Any = function
            for mode in _get_current_dispatch_mode_stack():
                run = partial(mode.run_compiled, graph, run) if hasattr(mode, "run_compiled") else run
            return run(*args)

        return run_watched

    eval_frame.skip_code(watched_callback.__code__)  # or it would be compiled itself
    with (
        replacing(eval_frame, "_callback_from_stance", watched_callback),
        replacing(OutputGraph, "call_user_compiler", watched_compile),
    ):
        yield
