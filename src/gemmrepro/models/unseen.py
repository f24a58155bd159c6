"""Noticing work that passes PyTorch's dispatcher by, so that a capture can say that it did not see it."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch.utils._python_dispatch import TorchDispatchMode

from gemmrepro.models.compiled import watching_compiled_code
from gemmrepro.models.seen import replacing

COMPILED = "the kernels that torch.compile generated; only its calls of PyTorch's operators are judged"
_EAGER_INSTEAD = "all that torch.compile made; before 2.9, PyTorch runs the eager code instead under a capture"
THREADS = "whatever other threads ran"
GRAPHS = "inside a CUDA graph"

# How torch.compile names its pointwise, reduction, persistent, template and for-each kernels.
_GENERATED = ("triton_poi_", "triton_red_", "triton_per_", "triton_tem_", "triton_for_")

Notice = Callable[[str], None]


# The hooks are the whole process's, and captures in two threads need not end in the order in which they began. So the
# first capture installs them, all share them, and the last removes them.
_listeners: list[Notice] = []
_hooks = ExitStack()
_lock = threading.Lock()


@contextmanager
def noticing_unseen_work(listener: Notice) -> Iterator[None]:
    with _lock:
        if not _listeners:
            with ExitStack() as installed:
                for hook in _compiled_code, _triton_launches, _graph_replays, _new_threads:
                    installed.enter_context(hook())
                _hooks.push(installed.pop_all())
        _listeners.append(listener)
    try:
        yield
    finally:
        with _lock:
            _listeners.remove(listener)
            if not _listeners:
                _hooks.close()


def _notice(reason: str) -> None:
    for listener in list(_listeners):
        listener(reason)


def _compiled_code() -> AbstractContextManager[None]:
    if hasattr(TorchDispatchMode, "ignore_compile_internals"):
        return watching_compiled_code(partial(_notice, COMPILED))
    return _compiled_code_in_older_releases()


@contextmanager
def _compiled_code_in_older_releases() -> Iterator[None]:
    """PyTorch 2.6 to 2.8 cannot run compiled code under a dispatch mode, and would say nothing of it."""
    set_callback = eval_frame._maybe_set_eval_frame
    told: list[Notice] = []

    def noticed_set_callback(callback: Any) -> Any:
        # It is set again after every operator, so only the first time counts.
        for listener in [each for each in _listeners if callback and each not in told]:
            told.append(listener)
            listener(_EAGER_INSTEAD)
        return set_callback(callback)

    eval_frame.skip_code(noticed_set_callback.__code__)  # or it would be compiled itself
    with replacing(eval_frame, "_maybe_set_eval_frame", noticed_set_callback):
        yield


@contextmanager
def _triton_launches() -> Iterator[None]:
    def when_launched(metadata: Any) -> None:
        name = metadata.get()["name"]
        if name.startswith(_GENERATED):
            _notice(COMPILED)
        else:
            _notice(f"the Triton kernel {name}, except as a part of a module in `linear` or `references`")

    with ExitStack() as hooks:
        # Dynamo has imported Triton, if it is installed. It keeps a list of hooks from release 3.5 on.
        knobs: Any = sys.modules.get("triton.knobs")
        if hasattr(knobs, "HookChain"):
            knobs.runtime.launch_enter_hook.add(when_launched)
            hooks.callback(knobs.runtime.launch_enter_hook.remove, when_launched)
        yield


@contextmanager
def _graph_replays() -> Iterator[None]:
    replay: Any = torch.cuda.CUDAGraph.replay

    def noticed_replay(graph: torch.cuda.CUDAGraph) -> None:
        _notice(GRAPHS)
        replay(graph)

    with replacing(torch.cuda.CUDAGraph, "replay", noticed_replay):
        yield


@contextmanager
def _new_threads() -> Iterator[None]:
    """A dispatch mode holds only in the thread that entered it, and in autograd's."""
    profiler = threading.getprofile()

    def when_started(frame: FrameType, event: Any, argument: Any) -> None:
        """Python calls it in each new thread. It then makes way for whatever profiler the user has."""
        sys.setprofile(profiler)
        _notice(THREADS)
        if profiler:
            profiler(frame, event, argument)

    threading.setprofile(when_started)
    try:
        yield
    finally:
        threading.setprofile(profiler)
