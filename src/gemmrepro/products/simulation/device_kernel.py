"""The bridge to native/replay.cu, which is kernel.py's counterpart for tensors on a GPU. It imports torch."""

import ctypes
import warnings
from functools import cache
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from gemmrepro.core import triton
from gemmrepro.core.formats import Array, DType
from gemmrepro.core.nvrtc import CudaModule, NvrtcError
from gemmrepro.core.torch_array import HELD_AS, DeviceArray, broadcast_strides, tensor_on
from gemmrepro.products.blocks import count_blocks
from gemmrepro.products.simulation import tensor_cores
from gemmrepro.products.simulation.architectures import architecture_of
from gemmrepro.products.simulation.feeding import Feed
from gemmrepro.products.simulation.interface import STEP_FIELDS, Lines, depth_of, orders_of
from gemmrepro.products.simulation.plan import Plan

_SOURCE = Path(__file__).with_name("native") / "replay.cu"
# Replay is bit-exact, so nothing may fuse floating-point operations.
_OPTIONS = ("-default-device", "--fmad=false")
_REALS = {"float32": "float", "float64": "double"}

# The macros that replay.cu explains. The last bounds the registers of a thread.
_SHAPE = {"PANEL": 32, "BLOCKS_AT_ONCE": 6}
_LANES = 16  # as in replay.cu
_THREADS = 256  # in a block of the kernels that work on each element
_MOST_BLOCKS = 2**13  # far more than any GPU runs at once; each block goes on to further work
_MOST_SHARED = 2**26  # numbers that all threads together may keep, for orders in which several sharers add a slice


class _Strided(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("strides", ctypes.c_int64 * 3)]


class _Packed(ctypes.Structure):
    _fields_ = [("values", ctypes.c_void_p), ("exponents", ctypes.c_void_p), ("sizes", ctypes.c_int64 * 3)]


class _PackedOperand(ctypes.Structure):
    _fields_ = [("values", _Packed), ("scales", _Packed), ("least_scale", ctypes.c_int64)]


def can_run_beside(array: Array) -> bool:
    return _has_nvrtc(_device_of(array))


def has_tensor_cores_beside(array: Array) -> bool:
    return tensor_cores.are_usable(_device_of(array)) and can_run_beside(array)


def architecture_beside(array: Array) -> str | None:
    return architecture_of(triton.capability(_device_of(array)))


def multiply_at_once(plan: Plan, fed: Feed, a: Lines, b: Lines, gain: Array, start: Array) -> Array | None:
    """On real tensor cores, if they can follow the plan. They take infinities and NaNs too."""
    return tensor_cores.multiply(plan, fed, a, b, gain, start)


def multiply(plan: Plan, fed: Feed, a: Lines, b: Lines, gain: Array, start: Array) -> Array:
    run, order, depth = _Run(_device_of(a.values), start.dtype), orders_of([plan], fed)[0], depth_of(fed)
    batches, m, n = start.shape
    total = run.empty(batches, m, n)
    extreme = torch.zeros(1, dtype=torch.int32, device=run.device)
    scale_blocks = count_blocks(depth.k, depth.scale_block) if depth.scale_block else 0
    operands = []
    for lines, count in ((a, m), (b, n)):
        least = lines.least if fed.step else None  # a chain of FMAs needs no exponents
        values = run.pack(lines.values, count, depth.k * depth.passes, extreme, least)
        operands.append(_PackedOperand(values, run.pack(lines.scales, count, scale_blocks, extreme), lines.least_scale))

    panel = _SHAPE["PANEL"]
    kept_by_block = 2 * plan.lanes.parts * panel**2
    squares = batches * count_blocks(m, panel) * count_blocks(n, panel)
    blocks = max(1, min(squares, _MOST_BLOCKS, _MOST_SHARED // kept_by_block))
    shares = run.empty(blocks * kept_by_block)
    arrays = _address(extreme), run.strided(gain), run.strided(start), _address(total), _address(shares)
    arguments = np.ctypeslib.as_ctypes(order), *operands, depth, ctypes.c_int64(batches), *arrays
    module = _module(run.device, run.real.name, tuple(order[:STEP_FIELDS].tolist()), plan.scales == "step")
    module.launch("multiply", (blocks, 1), panel**2 // _LANES, *arguments)
    return cast(Array, DeviceArray(total, run.real))


def fma(x: Array, y: Array, z: Array) -> Array:
    """At least one of them is on a GPU. All have three dimensions."""
    run = _Run(next(_device_of(each) for each in (x, y, z) if isinstance(each, DeviceArray)), z.dtype)
    batches, m, n = shape = np.broadcast_shapes(x.shape, y.shape, z.shape)
    total = run.empty(*shape)
    run.launch("fuse", n, batches * m, *map(run.strided, (x, y, z)), *map(ctypes.c_int64, shape), _address(total))
    return cast(Array, DeviceArray(total, run.real))


class _Run:
    """The launches for one result. It keeps the tensors that they point to, until the last has been queued."""

    def __init__(self, device: torch.device, real: DType) -> None:
        self.device, self.real = device, real
        self._kept: list[torch.Tensor] = []

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        self._kept.append(torch.empty(shape, dtype=dtype or HELD_AS[self.real], device=self.device))
        return self._kept[-1]

    def strided(self, array: Array) -> _Strided:
        tensor = tensor_on(self.device, array, self.real)
        self._kept.append(tensor)
        return _Strided(tensor.data_ptr(), broadcast_strides(tensor))

    def pack(self, lines: Array, count: int, length: int, extreme: torch.Tensor, least: int | None = None) -> _Packed:
        """`count` lines, in panels. With their format's `least` exponent, the values' exponents are found too."""
        sizes = len(lines), count, length
        if length == 0:
            return _Packed(None, None, sizes)
        panels, size = len(lines) * count_blocks(count, _SHAPE["PANEL"]), length * _SHAPE["PANEL"]
        exponents = None if least is None else self.empty(panels, size, dtype=torch.int32).data_ptr()
        packed = _Packed(self.empty(panels, size).data_ptr(), exponents, sizes)
        self.launch("pack", size, panels, self.strided(lines), packed, ctypes.c_int64(least or 0), _address(extreme))
        return packed

    def launch(self, name: str, length: int, rows: int, *arguments: Any) -> None:
        """Of a kernel that works on each element of so many rows."""
        across = min(count_blocks(length, _THREADS), _MOST_BLOCKS)
        if across and rows:
            blocks = across, min(rows, _MOST_BLOCKS // across)
            _module(self.device, self.real.name).launch(name, blocks, _THREADS, *arguments)


def _device_of(array: Array) -> torch.device:
    return cast(DeviceArray, array).tensor.device


def _address(tensor: torch.Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


@cache
def _module(device: torch.device, real: str, step: tuple[int, ...] = (), is_scaled: bool = False) -> CudaModule:
    """With a step it has `multiply`, and with none the kernels that all steps share."""
    macros = [f"-DREAL={_REALS[real]}", *(f"-D{name}={value}" for name, value in _SHAPE.items())]
    if step:
        macros += [f"-DSTEP_FIELDS={','.join(map(str, step))}", f"-DIS_SCALED_STEP={is_scaled:d}"]
    return CudaModule(_SOURCE, device, [*_OPTIONS, *macros])


@cache
def _has_nvrtc(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    try:
        _module(device, "float32")
    except NvrtcError as error:
        warnings.warn(f"gemmrepro replays on the CPU, which is slower: {error}", RuntimeWarning, stacklevel=1)
        return False
    return True
