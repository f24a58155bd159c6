"""Runs a function once. It judges each operator, keeps the products' tensors, and writes the run down as a trace."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn.utils.stateless import _reparametrize_module

from gemmrepro.errors import InputError
from gemmrepro.models.cases import CaseWriter
from gemmrepro.models.comparing.graphs import root_of, run_by_modules
from gemmrepro.models.comparing.store import KeptTensor, TensorStore
from gemmrepro.models.comparing.trace import OUTSIDE_PYTORCH, Loss, Observation, Trace, disturb_new_memory
from gemmrepro.models.model_run import ModelRun
from gemmrepro.models.operator_references import dropout_scale, reference_of
from gemmrepro.models.operators import kind_of, named_arguments, tensors_in, written_by
from gemmrepro.models.product.judging import Captured
from gemmrepro.models.recorder import Recorder
from gemmrepro.models.seen import Arguments, ModulePlace, References, SeenProduct, is_plain
from gemmrepro.models.unseen import COMPILED, GRAPHS
from gemmrepro.models.watcher import RunningModule, obstacle_to
from gemmrepro.products.case_draft import WriteDraft
from gemmrepro.references.operators import ALLOCATIONS
from gemmrepro.references.outputs import named
from gemmrepro.references.widened import in_fp64

CaseWriters = dict[tuple[str, str], CaseWriter]  # for the first suspect of each module and operator
_MOST_CASES = 8  # whose tensors are kept


class Tape(Recorder):  # type: ignore[no-untyped-call]
    def __init__(
        self, store: TensorStore, linear: tuple[type, ...], references: References, write_draft: WriteDraft
    ) -> None:
        super().__init__(None, write_draft, linear, references, calls=None)
        self._store = store
        self.writers: CaseWriters = {}
        self.trace = Trace(store)
        self.calls: list[SeenProduct] = []  # one for each step, with a `KeptTensor` in the place of each tensor
        self.results: list[KeptTensor] = []  # the tensors that the function returned
        self.of_products: list[list[Observation | None]] = []  # the left matrix and the output of each step
        self._latest_of: dict[tuple[str, str | None], Observation | None] = {}
        self._is_aside = False
        self._in_graph: ModulePlace | None = None  # while the graph of compiled code is traced in its place
        self._products_before_compiled = 0

    def record(self, function: Callable[[], Any]) -> ModelRun:
        with self._kernels.listening(), self:
            result = function()
        with self._our_work():
            self.results = [self._store.keep(x) for x in named(result).values() if is_plain(x)]
            for name, tensor in named(result).items():
                self.trace.observe("result", name, tensor, self._place())
            self.trace.finish()
        return replace(self.as_run(), machine={})

    def _on_product(self, call: SeenProduct) -> None:
        super()._on_product(call)
        self._hashes.finish()
        hashes = self._steps[-1].hashes
        kept: Arguments = {
            role: self._store.keep(x, hashes[role]) if isinstance(x, torch.Tensor) else x
            for role, x in (call.given | {"out": call.out}).items()
        }
        self.calls.append(replace(call, out=kept.pop("out"), given=kept))
        # The operands of a module and of an operator that writes are our own copies, which the trace does not know.
        if call.is_module:
            observed = [self._latest_of.get((kind, call.place.path)) for kind in ("input", "output")]
        else:
            a = None if call.name.endswith("_") else self._observe("input", None, call.given["a"], call.place)
            observed = [a, self._observe("output", None, call.out, call.place)]
        self.of_products.append(observed)

    def _with_case(self, suspect: Captured, prepare: Callable[[], CaseWriter]) -> Captured:
        if len(self.writers) < _MOST_CASES and (suspect.module, suspect.call) not in self.writers:
            with suppress(InputError):
                self.writers[suspect.module, suspect.call] = prepare()
        return suspect

    def _on_new_module(self, module: torch.nn.Module) -> None:
        with self._our_work():
            for inner in module.modules():
                self.trace.note_weights(inner, self._places[inner].path)

    def _on_unseen(self, reason: str) -> None:
        super()._on_unseen(reason)
        if reason in (COMPILED, GRAPHS):  # these make tensors of their own, which would pass for constants
            self.trace.go_blind(self._place(), reason)

    def _run_call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        if self._is_aside:
            return self._traced(func, args, kwargs, partial(func, *args, **kwargs))
        return super()._run_call(func, args, kwargs)

    def _run_operator(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        return self._traced(func, args, kwargs, partial(super()._run_operator, func, args, kwargs))

    def _traced(self, func: Any, args: Any, kwargs: Arguments, run: Callable[[], Any]) -> Any:
        kind, place = kind_of(func), self._in_graph or self._outermost(self._place())
        is_hidden = self._is_vouched_for() or self._thread.in_compiled_code
        is_traced = not is_hidden and (kind.is_stock or kind.why_not_judged) and not kind.only_relabels
        written = written_by(func, args, kwargs)
        with self._our_work():
            if is_traced and (reason := obstacle_to(tensors_in((args, kwargs)))):
                self.trace.go_blind(place, reason)
                is_traced = reason != GRAPHS
            arguments = self.trace.reading((args, kwargs), place) if is_traced else None
            for tensor in written:
                self._store.before_write(tensor)
        out = run()
        self.trace.formats.update(x.dtype for x in tensors_in(out))
        if arguments:
            with self._our_work():
                if kind.name in ALLOCATIONS:
                    disturb_new_memory(out)
                function = self._function_of(func, args, kwargs, out, bool(written))
                why = kind.why_not_judged or f"{kind.name}, which may draw random numbers"
                defaults = named_arguments(func, (), {}) if function else {}
                self.trace.add(place, kind.name, function or Loss(place.module, why), arguments, out, written, defaults)
        return out

    def _function_of(self, func: Any, args: Any, kwargs: Arguments, out: Any, writes: bool) -> Any:
        """What plays the call again, with the random numbers that it drew. None if nothing can."""
        kind = kind_of(func)
        if kind.name == "native_dropout":
            return partial(_dropout, self._store, self._store.keep(out[1]))
        if kind.is_random and not kind.has_products:
            return partial(_as_drawn, self._store, [self._store.keep(x) for x in tensors_in(out)], writes)
        return reference_of(func, args, kwargs) if kind.is_stock else None

    def _on_lifted(self, tensor: torch.Tensor) -> None:
        """Memory that PyTorch cannot resize is NumPy's or another library's, which may have computed its values."""
        is_foreign = is_plain(tensor) and tensor.is_floating_point() and not tensor.untyped_storage().resizable()
        if is_foreign and self._thread.running and not self._is_vouched_for():
            self._note_unseen(OUTSIDE_PYTORCH)
            with self._our_work():
                place = self._place()
                self.trace.add(place, "from_numpy", Loss(place.module, OUTSIDE_PYTORCH), ((), {}), tensor)

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """They are traced, and neither judged nor counted as the run's."""
        self._is_aside = True
        try:
            with torch.no_grad():
                yield
        finally:
            self._is_aside, self._in_graph = False, None

    def _enter_compiled(self, at_risk: Sequence[torch.Tensor]) -> None:
        super()._enter_compiled(at_risk)
        self._products_before_compiled = len(self.of_products)
        with self._our_work():
            for tensor in at_risk:
                self._store.before_write(tensor)

    def _judge_compiled(self, reference: Callable[..., Any], args: tuple[Any, ...], out: list[Any]) -> bool:
        """The trace gets the graph's operators in the place of the compiled code, if they are safe to run again."""
        is_followed, place = super()._judge_compiled(reference, args, out), self._place()
        if not is_followed:
            with self._our_work():
                self.trace.add(place, "torch.compile", Loss(place.module, COMPILED), ((), {}), out)
            return False
        for observed in self.of_products[self._products_before_compiled :]:
            observed[:] = None, None
        with self._aside():
            results = reference(self._run_graph, *args)
        with self._our_work():
            for result, own in zip(results, out, strict=True):
                if isinstance(own, torch.Tensor):
                    self.trace.add(place, "clone", torch.clone, self.trace.reading(((result,), {}), place), own)
        return True

    def _run_graph(self, graph: torch.fx.GraphModule, *args: Any) -> Any:
        outer = self._place()
        with self._our_work():
            names = [self.trace.name_of(x) if isinstance(x, torch.Tensor) else "" for x in args]

        def enter(path: str) -> ModulePlace:
            self._in_graph = outer if path == outer.path else outer._replace(module=path, path=path)
            return self._in_graph

        def observe(kind: str, path: str, tensor: torch.Tensor) -> None:
            if path != outer.path and not outer.backward:
                with self._our_work():
                    if observation := self.trace.observe(kind, path, tensor, enter(path)):
                        observation.is_of_graph = True

        root = root_of(graph, names)
        return run_by_modules(graph, args, outer.path if root is None else root, enter, observe)

    def _on_enter(self, running: RunningModule, args: tuple[Any, ...]) -> None:
        self.trace.places.setdefault(running.place.path, running.place)
        with self._our_work():
            for tensor in tensors_in(args)[:1]:
                running.observed = self._observe("input", running.place.path, tensor, running.place)
            if self._reference_of_module(running):
                running.traced = self.trace.reading(args, running.place)

    def _on_leave(self, running: RunningModule, kwargs: Arguments, result: Any) -> None:
        super()._on_leave(running, kwargs, result)
        module, place = running.module, running.place
        with self._our_work():
            if reference := self._reference_of_module(running):
                state = dict(module.named_parameters()) | dict(module.named_buffers())
                state, kwargs = self.trace.reading((state, kwargs), place)
                function = partial(_with_state, module, reference)
                self.trace.add(place, type(module).__name__, function, ((state, *running.traced), kwargs), result)
            for tensor in list(named(result).values())[:1]:
                if observation := self._observe("output", place.path, tensor, place):
                    observation.input = running.observed

    def _reference_of_module(self, running: RunningModule) -> Callable[..., Any] | None:
        """For the outermost of those that the user has described."""
        if self._is_vouched_for():
            return None
        is_declared = isinstance(running.module, self._linear_classes)
        return running.reference or (partial(_linear, running.module) if is_declared else None)

    def _observe(self, kind: str, path: str | None, tensor: torch.Tensor, place: ModulePlace) -> Observation | None:
        """A wrapper stands for the module inside it, which has the same path."""
        is_wrapped = any(each.place.path == path for each in self._thread.running)
        is_hidden = is_wrapped or self._is_vouched_for() or obstacle_to([tensor])
        self._latest_of[kind, path] = (
            None if is_hidden else self.trace.observe(kind, path, tensor, self._outermost(place))
        )
        return self._latest_of[kind, path]

    def _outermost(self, place: ModulePlace) -> ModulePlace:
        """Of the running modules with its path, since the user knows no name for one that is made on the way."""
        return next((each.place for each in self._thread.running if each.place.path == place.path), place)


def _as_drawn(store: TensorStore, drawn: list[KeptTensor], is_in_place: bool, *args: Any, **kwargs: Any) -> Any:
    values = [store.load(kept, kept.device) for kept in drawn]
    if is_in_place:
        return kwargs.get("out", args[0]).copy_(values[0])
    return values[0] if len(values) == 1 else values


def _dropout(store: TensorStore, kept: KeptTensor, x: torch.Tensor, p: float, is_training: bool | None) -> Any:
    mask = store.load(kept, x.device)
    return x * mask * dropout_scale(p, is_training), mask


def _linear(module: Any, x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(x, module.weight, getattr(module, "bias", None))


def _with_state(module: torch.nn.Module, reference: Callable[..., Any], state: Any, *args: Any, **kwargs: Any) -> Any:
    with _reparametrize_module(module, state):
        return in_fp64(lambda: reference(*args, **kwargs))
