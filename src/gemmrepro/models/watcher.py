"""Watches PyTorch's dispatcher for operators, and its modules for their names."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch._compile import _disable_dynamo
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from gemmrepro.errors import InputError
from gemmrepro.judge.judgement import Judgement
from gemmrepro.models.hashes import HashQueue
from gemmrepro.models.kernels import KernelLog
from gemmrepro.models.model_run import HashedProduct, OperatorCall
from gemmrepro.models.modules import Places, is_tracing, listening_to_modules
from gemmrepro.models.operators import is_composite, kind_of, named_arguments, tensors_in
from gemmrepro.models.product import linear
from gemmrepro.models.product.flags import cublas_variables, settings
from gemmrepro.models.product.operators import OPERATORS
from gemmrepro.models.seen import (
    Arguments,
    ModulePlace,
    References,
    SeenProduct,
    is_plain,
    shape_of,
    under_present_autocast,
    unobserved,
)
from gemmrepro.models.unseen import GRAPHS, THREADS, noticing_unseen_work
from gemmrepro.references.calling import mapped

_MOST_OPERATORS = 1000  # that are remembered between two products


@dataclass
class RunningModule:
    module: torch.nn.Module
    place: ModulePlace
    visit: int
    sightings: int  # the watcher's count when it began
    is_linear: bool = False  # it counts as one product
    x: torch.Tensor | None = None  # the input of a linear module with its own `forward`, which may write into it
    x_before: torch.Tensor | None = None
    draws: int = 0  # the watcher's count of random operators when it began
    reference: Callable[..., Any] | None = None  # what the user says that it computes, given its arguments
    args_before: tuple[Any, ...] = ()  # only with a reference
    traced: Any = ()  # its arguments, for a watcher that writes the run down
    observed: Any = None  # and what that watcher noted of its first one


class _Thread(threading.local):
    def __init__(self) -> None:
        self.running: list[RunningModule] = []
        self.linear_depth = 0  # how many of those count as one product
        self.in_compiled_code = False
        self.stream: Any = None  # the GPU's, when that code was entered


class Watcher(TorchDispatchMode):
    """Subclasses say what becomes of the calls."""

    supports_higher_order_operators = True  # or else flex_attention and torch.cond would raise

    def __init__(self, linear_classes: tuple[type, ...], references: References) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._linear_classes = linear_classes
        self._references = references
        self._draws = 0
        self._kernels = KernelLog()
        self._hashes = HashQueue()
        self._places = Places()
        self._visits = Counter[str]()  # by a module's path
        self._thread = _Thread()
        # For each thread that is doing our own work, the threads that there were when it began.
        self._threads_before_our_work: dict[int, list[threading.Thread]] = {}
        self._since_product = deque[OperatorCall](maxlen=_MOST_OPERATORS)
        self._unseen = Counter[str]()
        self._sightings = 0  # products, and calls that may hold one
        self._has_run_compiled_code = False
        self._hooks = ExitStack()

    def _on_call(self, call: SeenProduct) -> None:
        """For each product operator, and each linear module with a kernel of its own."""

    def _on_product(self, call: SeenProduct) -> None:
        """For each linear module, and each product operator outside one."""

    def _on_unseen(self, reason: str) -> None:
        """For each call that has or may have a product that cannot be judged."""

    def _on_new_module(self, module: torch.nn.Module) -> None:
        """For each outermost module, when it is first called."""

    def _on_enter(self, running: RunningModule, args: tuple[Any, ...]) -> None:
        """For each call of a module, before it runs."""

    def _on_leave(self, running: RunningModule, kwargs: Arguments, result: Any) -> None:
        """For each call of a module that returned something."""

    def _on_lifted(self, tensor: torch.Tensor) -> None:
        """For each tensor that is made from Python's or NumPy's numbers."""

    def _run_operator(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        """Every operator but a view is run through this."""
        return func(*args, **kwargs)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise PyTorch would run a compiled model's eager code, and a fault in the compiled one would vanish."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """`__torch_dispatch__` is already hidden from the compiler, which only newer releases would see to."""
        return False

    def __enter__(self) -> Self:
        self._variables = cublas_variables()  # only once, since that takes longer than a small product
        self._own_thread = threading.get_ident()
        self._hooks.enter_context(listening_to_modules(self))
        self._hooks.enter_context(noticing_unseen_work(self._notice))
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *exception: Any) -> None:
        self._hooks.close()
        super().__exit__(*exception)  # type: ignore[no-untyped-call]

    @_disable_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = kind_of(func), kwargs or {}
        if is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)
        if self._thread.in_compiled_code and self._thread.stream != current_stream():
            return func(*args, **kwargs)  # it is preparing a CUDA graph, whose memory may hold no tensor of ours
        if kind.has_products and _are_subclasses(types):
            self._notice("products of tensor subclasses, apart from their calls of PyTorch's own")
            return NotImplemented  # the subclass then takes the call, and what it calls comes back here
        if is_composite(func) and not _any_nested(args) and not _are_subclasses(types):
            # In inference mode it arrives whole, and the operators inside it would pass unseen.
            with ExitStack() as watching:
                watching.callback(TorchDispatchMode.__exit__, TorchDispatchMode.__enter__(self), None, None, None)  # type: ignore[no-untyped-call]
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if kind.name == "lift_fresh":
            self._on_lifted(args[0])
        return func(*args, **kwargs) if kind.is_view else self._run_call(func, args, kwargs)

    def _run_call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        kind = kind_of(func)
        self._places.note_forward(self._place())
        self._draws += kind.is_random
        if kind.is_product:
            return self._run_product(func, args, kwargs)
        self._sightings += kind.has_products
        self._note_operator(kind.name)
        return self._run_operator(func, args, kwargs)

    def _run_product(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        name = kind_of(func).name
        with self._our_work():
            operands = self._operands(func, named_arguments(func, args, kwargs))
        if not self._is_in_linear():
            self._kernels.begin()
        out = self._run_operator(func, args, kwargs)
        if operands is None:
            self._note_operator(name)
            return out
        given, chosen = operands
        visit = self._thread.running[-1].visit if self._thread.running else 0
        call = SeenProduct(self._place(), name, given, out, chosen, visit)
        self._sightings += 1
        with self._our_work():
            self._on_call(call)
            if not self._is_in_linear():
                self._on_product(call)
        return out

    def _operands(self, func: Any, arguments: Arguments) -> tuple[Arguments, dict[str, Any]] | None:
        """With the call's settings. None if it cannot be judged."""
        kind = kind_of(func)
        operator = OPERATORS[kind.name]
        given = dict(zip(operator.roles, arguments.values(), strict=False))
        if reason := obstacle_to(tensors_in(given)):
            self._note_unseen(reason)
            return None
        chosen = settings(given["a"], self._variables, arguments.get("use_fast_accum", False))
        if operator.backend_call:
            chosen["call"] = operator.backend_call
        try:
            given = {role: x for role, x in operator.complete(given, arguments).items() if x is not None}
        except InputError as error:
            self._note_unseen(f"{kind.name}: {error}")
            return None
        if kind.writes:
            given = {role: x.clone() if isinstance(x, torch.Tensor) else x for role, x in given.items()}
        return given, chosen

    def _enter_module(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        if threading.get_ident() in self._threads_before_our_work:  # a reference may call modules
            return
        if not self._is_watching():
            if threading.get_ident() != self._own_thread:
                self._notice(THREADS)
            return
        if module not in self._places:
            self._places.add(module, self._place())
            self._on_new_module(module)
        place = self._places[module]
        running = RunningModule(module, place, self._visits[place.path], self._sightings, draws=self._draws)
        self._visits[place.path] += 1
        if reference := next(
            (self._references[each] for each in type(module).__mro__ if each in self._references), None
        ):
            with self._our_work():
                running.args_before = mapped(args, torch.Tensor.clone)
            running.reference = under_present_autocast(partial(reference, module))
        self._on_enter(running, args)
        if (
            not reference
            and args
            and isinstance(args[0], torch.Tensor)
            and (linear.is_stock(module) or self._has_own_kernel(module))
        ):
            self._begin_linear(running, args[0])
        self._thread.running.append(running)
        self._thread.linear_depth += running.is_linear

    def _begin_linear(self, running: RunningModule, x: torch.Tensor) -> None:
        weight = getattr(running.module, "weight", None)
        if not isinstance(weight, torch.Tensor):
            raise InputError(f"{type(running.module).__name__} is listed in `linear`, but has no matrix `weight`")
        own_kernel = self._has_own_kernel(running.module)
        if reason := obstacle_to(tensors_in([x, weight, getattr(running.module, "bias", None)])):
            if own_kernel:
                self._note_unseen(reason)
            return
        running.is_linear = True
        if own_kernel:
            with self._our_work():
                running.x, running.x_before = x, x.clone()
        if not self._is_in_linear():
            self._kernels.begin()

    def _leave_module(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: Any, result: Any) -> None:
        if threading.get_ident() in self._threads_before_our_work:
            return
        if not self._thread.running or self._thread.running[-1].module is not module:
            return
        running = self._thread.running.pop()
        self._thread.linear_depth -= running.is_linear
        if result is None:  # it raised
            return
        self._on_leave(running, kwargs, result)
        if running.reference:
            self._sightings += 1
        elif running.is_linear and args:
            self._finish_linear(running, args[0], result)
        elif running.sightings == self._sightings and linear.holds_weights(module):
            self._note_unseen(f"{type(module).__name__} holds a matrix, but no product was seen in it")

    def _finish_linear(self, running: RunningModule, x: torch.Tensor, out: Any) -> None:
        """The operands are read only now, since the module's own hooks may have replaced them after ours ran."""
        name, own_kernel = type(running.module).__name__, running.x is not None
        if running.draws != self._draws:
            self._note_unseen(f"{name} draws random numbers, so it is not held to a product as a whole")
            return
        autocast = linear.autocast_format(x)
        if running.x_before is not None and x is running.x:
            x = running.x_before
        with self._our_work():
            given = linear.operands_of(running.module, x)
            if not isinstance(out, torch.Tensor) or not is_plain(out) or not linear.fits(given, out):
                self._note_unseen(f"{name} does not return one row for each row of its input")
                return
            if own_kernel:
                given, out = linear.in_one_place(given, out)
            if autocast:
                given = linear.as_multiplied(given, out, autocast, own_kernel)
            call = SeenProduct(
                running.place,
                name,
                given,
                out,
                settings(given["a"], self._variables),
                running.visit,
                is_module=True,
                own_kernel=own_kernel,
                declared=not own_kernel or isinstance(running.module, self._linear_classes),
            )
            self._sightings += 1
            if own_kernel:
                self._on_call(call)
            if not self._is_in_linear():
                self._on_product(call)

    def _step(self, call: SeenProduct, judgement: Judgement | None) -> HashedProduct:
        """Its hashes are whole once `self._hashes` has been finished."""
        kernels = self._kernels.names()
        hashes: dict[str, str] = {}
        for role, x in (call.given | {"out": call.out}).items():
            if isinstance(x, torch.Tensor):
                self._hashes.add(hashes, role, x)
            else:
                hashes[role] = repr(x)
        before = tuple(self._since_product)
        self._since_product.clear()
        return HashedProduct(
            call.place,
            call.name,
            shape_of(call),
            str(call.given["a"].dtype).removeprefix("torch."),
            call.settings,
            hashes,
            before,
            visit=call.visit,
            is_module=call.is_module,
            compiled=self._has_run_compiled_code and not call.is_module,
            kernels=kernels,
            judgement=judgement,
        )

    def _is_watching(self) -> bool:
        """In this thread."""
        return self in _get_current_dispatch_mode_stack()

    def _has_own_kernel(self, module: torch.nn.Module) -> bool:
        return isinstance(module, self._linear_classes) or linear.replaces_stock(module)

    def _is_vouched_for(self) -> bool:
        """Whether a module is running that is judged as a whole, so that nothing inside it goes unjudged."""
        return any(
            x.reference or (x.is_linear and isinstance(x.module, self._linear_classes)) for x in self._thread.running
        )

    def _is_in_linear(self) -> bool:
        return self._thread.linear_depth > 0

    def _place(self) -> ModulePlace:
        return self._thread.running[-1].place if self._thread.running else self._places.outside_modules()

    def _note_operator(self, name: str) -> None:
        if not self._is_in_linear():
            self._since_product.append(OperatorCall(self._place().module, name))

    def _notice(self, reason: str) -> None:
        """The judge starts threads too."""
        thread, at_work = threading.current_thread(), self._threads_before_our_work.copy()
        was_started_by_us = any(thread not in before for before in at_work.values())
        if thread.ident not in at_work and not was_started_by_us:
            self._note_unseen(reason)

    def _note_unseen(self, reason: str) -> None:
        self._sightings += 1
        if not self._is_vouched_for() and not self._thread.in_compiled_code:
            self._unseen[reason] += 1
            self._on_unseen(reason)

    @contextmanager
    def _our_work(self) -> Iterator[None]:
        self._threads_before_our_work[threading.get_ident()] = threading.enumerate()
        self._kernels.is_paused = True
        try:
            with unobserved():
                yield
        finally:
            self._kernels.is_paused = False
            self._threads_before_our_work.pop(threading.get_ident(), None)


def current_stream() -> Any:
    return torch.cuda.current_stream() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]


def _are_subclasses(types: Any) -> bool:
    return any(each is not torch.Tensor for each in types)


def _any_nested(args: Any) -> bool:
    """Nested tensors have kernels of their own for some composite operators."""
    return any(isinstance(x, torch.Tensor) and x.is_nested for x in args)


def obstacle_to(tensors: list[torch.Tensor]) -> str:
    """Why this call cannot be judged, if it cannot."""
    if not all(map(is_plain, tensors)):
        return "not plain tensors"
    if any(x.is_cuda for x in tensors) and torch.cuda.is_current_stream_capturing():
        return GRAPHS
    return ""
