"""What really ran, asked of the NVIDIA libraries that the process has loaded. The twin of provenance.cuh.

torch.profiler would give the kernels too, but only for torch, and at a cost that a sweep cannot pay for each job.
"""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from kernel_names import DRIVER_API, LAUNCHES, ON_ENTRY, CallbackData, demangle

SCHEMES = {"": "none", "INPLACE": "in-place", "COMPUTE_TYPE": "compute-type", "OUTPUT_TYPE": "output-type"}

symbols: dict[bytes, None] = {}
traces: list[str] = []


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.POINTER(CallbackData))  # type: ignore[untyped-decorator]
def on_launch(user: int, domain: int, callback: int, data: Any) -> None:
    if domain == DRIVER_API and data.contents.site == ON_ENTRY and data.contents.symbol:
        symbols[data.contents.symbol] = None


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p)  # type: ignore[untyped-decorator]
def on_log(level: int, function: bytes, message: bytes) -> None:
    traces.append(message.decode())


@cache
def describe(name: str, path: str) -> dict[str, str]:
    def part(index: int) -> str:
        value = ctypes.c_int()
        ctypes.CDLL(path)[f"{name}GetProperty"](index, ctypes.byref(value))
        return str(value.value)

    return {"version": ".".join(map(part, range(3))), "path": path}


def libraries(paths: dict[str, str]) -> dict[str, dict[str, str]]:
    return {name: describe(name, path) for name, path in paths.items() if name != "cupti"}


@cache
def subscribe(path: str) -> tuple[ctypes.CDLL, ctypes.c_void_p] | None:
    cupti, subscriber = ctypes.CDLL(path), ctypes.c_void_p()
    return None if cupti.cuptiSubscribe(ctypes.byref(subscriber), on_launch, None) else (cupti, subscriber)


@cache
def logger(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    library.cublasLtLoggerOpenFile(os.devnull.encode())
    library.cublasLtLoggerSetCallback(on_log)
    return library


def listen(paths: dict[str, str], on: bool) -> None:
    if "cupti" in paths and (subscription := subscribe(paths["cupti"])):
        for callback in LAUNCHES:
            subscription[0].cuptiEnableCallback(on, subscription[1], DRIVER_API, callback)
    if "cublasLt" in paths:
        logger(paths["cublasLt"]).cublasLtLoggerSetLevel(2 if on else 0)


def parse_trace(trace: str) -> dict[str, Any]:
    """A trace reads `... algo=[algoId=21 tile=MATMUL_TILE_64x64 ... numSplitsK=4] ...`, and leaves defaults out."""
    found = dict(re.findall(r"(\w+)=(?:MATMUL_TILE_|MATMUL_STAGES_|REDUCTION_SCHEME_)?(-?\w+)", trace))
    slices = int(found.get("numSplitsK", 1))  # -1 for stream-K kernels
    algorithm = {
        "id": int(found["algoId"]),
        "tile": found.get("tile"),
        "stages": found.get("stages"),
        "split_k": slices if slices >= 0 else None,
        "reduction": SCHEMES.get(found.get("reductionScheme", "")),
        "workspace": int(found["workSpaceSizeInBytes"]) if "workSpaceSizeInBytes" in found else None,
    }
    return {key: value for key, value in algorithm.items() if value is not None}


@contextmanager
def watch(paths: dict[str, str], reply: dict[str, Any]) -> Iterator[None]:
    """Adds to the reply the kernels launched meanwhile, and cuBLASLt's algorithm if there was just one."""
    symbols.clear()
    traces.clear()
    listen(paths, True)
    try:
        yield
    finally:
        listen(paths, False)
        reply["kernels"] = [demangle(symbol) for symbol in symbols]
        algorithms = [parse_trace(trace) for trace in traces if "algoId=" in trace]
        if algorithms and all(each == algorithms[0] for each in algorithms):
            reply["algorithm"] = algorithms[0]
