"""One pair of hooks on every module, which all watchers share.

torch.compile compiles a model anew whenever the global hooks or their keys have changed, and after a few times it gives
up and runs the eager code. PyTorch's functions for registering a hook take a new key each time, so they are not used.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch.nn.modules import module as modules

_KEY = -1  # PyTorch's own count up from 0


class Listener(Protocol):
    def _enter_module(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None: ...

    def _leave_module(self, module: torch.nn.Module, args: tuple[Any, ...], result: Any) -> None: ...


_listeners: list[Listener] = []


@contextmanager
def listening_to_modules(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    modules._global_forward_pre_hooks[_KEY] = _enter
    modules._global_forward_hooks[_KEY] = _leave
    modules._global_forward_hooks_always_called[_KEY] = True  # also when the module raises
    try:
        yield
    finally:
        _listeners.remove(listener)
        if not _listeners:
            del modules._global_forward_pre_hooks[_KEY], modules._global_forward_hooks[_KEY]
            del modules._global_forward_hooks_always_called[_KEY]


def _enter(module: torch.nn.Module, args: tuple[Any, ...]) -> None:
    if not torch.compiler.is_compiling():  # tracing the listeners would change what is compiled
        for listener in _listeners:
            listener._enter_module(module, args)


def _leave(module: torch.nn.Module, args: tuple[Any, ...], result: Any) -> None:
    if not torch.compiler.is_compiling():
        for listener in _listeners:
            listener._leave_module(module, args, result)
