"""Noticing work that passes PyTorch's dispatcher by, so that a capture can say that it did not see it."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo import convert_frame, eval_frame
from torch.utils._python_dispatch import TorchDispatchMode

COMPILED = "the kernels that torch.compile generated; only its calls of PyTorch's products are judged"
_EAGER_INSTEAD = "all that torch.compile made; before 2.9, PyTorch runs the eager code instead under a capture"
THREADS = "whatever other threads ran"
GRAPHS = "inside a CUDA graph"

# How torch.compile names its pointwise, reduction, persistent, template and for-each kernels.
_GENERATED = ("triton_poi_", "triton_red_", "triton_per_", "triton_tem_", "triton_for_")

Notice = Callable[[str], None]


@contextmanager
def noticing_unseen_work(notice: Notice) -> Iterator[None]:
    with _compiled_code(notice), _triton_launches(notice), _graph_replays(notice), _new_threads(notice):
        yield


@contextmanager
def _compiled_code(notice: Notice) -> Iterator[None]:
    """When a function is compiled, and when one that was compiled earlier is run. PyTorch has no public way to tell."""
    earlier_hook: Any = None

    def when_compiled(code: CodeType, new_code: CodeType) -> None:
        notice(COMPILED)

    def when_looked_up(is_compiled: bool) -> bool:
        if is_compiled:
            notice(COMPILED)
        return bool(earlier_hook(is_compiled)) if earlier_hook else is_compiled

    if not hasattr(TorchDispatchMode, "ignore_compile_internals"):
        with _compiled_code_in_older_releases(notice):
            yield
        return
    set_hook: Any = torch._C._dynamo.eval_frame.set_guard_complete_hook
    with convert_frame.register_bytecode_hook(when_compiled):
        earlier_hook = set_hook(when_looked_up)
        try:
            yield
        finally:
            set_hook(earlier_hook)


@contextmanager
def _compiled_code_in_older_releases(notice: Notice) -> Iterator[None]:
    """PyTorch 2.6 to 2.8 cannot run compiled code under a dispatch mode, and would say nothing of it."""
    set_callback = eval_frame._maybe_set_eval_frame
    has_noticed = False

    def noticed_set_callback(callback: Any) -> Any:
        nonlocal has_noticed
        if callback and not has_noticed:  # it is set again after every operator, so only the first time counts
            has_noticed = True
            notice(_EAGER_INSTEAD)
        return set_callback(callback)

    eval_frame.skip_code(noticed_set_callback.__code__)  # or it would be compiled itself
    with patch.object(eval_frame, "_maybe_set_eval_frame", noticed_set_callback):
        yield


@contextmanager
def _triton_launches(notice: Notice) -> Iterator[None]:
    def when_launched(metadata: Any) -> None:
        name = metadata.get()["name"]
        if name.startswith(_GENERATED):
            notice(COMPILED)
        else:
            notice(f"the Triton kernel {name}, except as a part of a linear module")

    with ExitStack() as hooks:
        # Dynamo has imported Triton, if it is installed. It keeps a list of hooks from release 3.5 on.
        knobs: Any = sys.modules.get("triton.knobs")
        if hasattr(knobs, "HookChain"):
            knobs.runtime.launch_enter_hook.add(when_launched)
            hooks.callback(knobs.runtime.launch_enter_hook.remove, when_launched)
        yield


@contextmanager
def _graph_replays(notice: Notice) -> Iterator[None]:
    replay: Any = torch.cuda.CUDAGraph.replay

    def noticed_replay(graph: torch.cuda.CUDAGraph) -> None:
        notice(GRAPHS)
        replay(graph)

    with patch.object(torch.cuda.CUDAGraph, "replay", noticed_replay):
        yield


@contextmanager
def _new_threads(notice: Notice) -> Iterator[None]:
    """A dispatch mode holds only in the thread that entered it, and in autograd's."""
    start = threading.Thread.start

    def noticed_start(thread: threading.Thread) -> None:
        notice(THREADS)
        start(thread)

    with patch.object(threading.Thread, "start", noticed_start):
        yield
