"""The names of the CUDA kernels that a call launches, from CUPTI, which PyTorch loads for its profiler."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gemmrepro.models.kernel_names import DRIVER_API, LAUNCHES, ON_ENTRY, CallbackData, demangle, mapped

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.POINTER(CallbackData))


class KernelLog:
    def __init__(self) -> None:
        self._symbols: dict[bytes, None] = {}
        self._enable: Callable[[bool, int], object] = lambda is_on, launch: None
        self.is_paused = False

    def begin(self) -> None:
        """It listens only from here until `names`, since each launch that it hears takes two calls of Python."""
        self._symbols.clear()
        for launch in LAUNCHES:
            self._enable(True, launch)

    def names(self) -> tuple[str, ...]:
        for launch in LAUNCHES:
            self._enable(False, launch)
        return tuple(map(demangle, list(self._symbols)))

    @contextmanager
    def listening(self) -> Iterator[None]:
        """CUPTI has one subscriber at a time. So this ends its subscription, and hears nothing beside a profiler."""
        path = mapped().get("cupti") if torch.cuda.is_available() else None
        callback, subscriber = _Callback(self._on_launch), ctypes.c_void_p()
        cupti = ctypes.CDLL(path) if path else None
        if cupti is None or cupti.cuptiSubscribe(ctypes.byref(subscriber), callback, None) != 0:
            yield
            return
        idle = self._enable
        self._enable = lambda is_on, launch: cupti.cuptiEnableCallback(is_on, subscriber, DRIVER_API, launch)
        try:
            yield
        finally:
            self._enable = idle
            cupti.cuptiUnsubscribe(subscriber)

    def _on_launch(self, user: int, domain: int, callback: int, data: Any) -> None:
        if not self.is_paused and domain == DRIVER_API and data.contents.site == ON_ENTRY and data.contents.symbol:
            self._symbols[data.contents.symbol] = None
