"""Arrays as the judge holds them on a GPU. Without one, torch's CPU tensors take the same path."""

import numpy as np
import pytest
import torch
from cuda_on_cpu import ModuleOnCpu

from gemmrepro.core import triton
from gemmrepro.core.formats import FORMATS
from gemmrepro.core.torch_array import HELD_AS, DeviceArray
from gemmrepro.products.operands import Operands
from gemmrepro.products.simulation import device_kernel
from gemmrepro.products.simulation.replay import replay

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def on_device(array):
    if array.size <= 1:
        return array
    bits = torch.from_numpy(np.array(array).view(f"i{array.itemsize}"))
    return DeviceArray(bits.to(DEVICE).view(HELD_AS[array.dtype]), array.dtype)


def moved(operands):
    return operands.having({name: on_device(x) for name, x in operands.tensors().items()})


@pytest.fixture
def replay_on_device(monkeypatch):
    """Without a GPU, its source is built for the CPU."""
    if DEVICE == "cpu":
        monkeypatch.setattr(device_kernel, "CudaModule", ModuleOnCpu)
        monkeypatch.setattr(device_kernel, "_has_nvrtc", lambda device: True)


@pytest.fixture
def triton_on_device(monkeypatch):
    """Without a GPU, Triton's interpreter stands in for a Hopper."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    held_as_bits = {"bf16": FORMATS["bf16"], "fp8e4nv": FORMATS["e4m3"], "fp8e5": FORMATS["e5m2"]}

    def dot_on_hopper(self, a, b, start, *options):
        """The interpreter's own would round to nearest, and would multiply the bits of bf16."""
        a, b = (x.data.view(held_as_bits.get(x.dtype.scalar.name, x.data.dtype)) for x in (a, b))
        plan = f"hopper {'inputs=tf32-cut' * (a.dtype == np.float32)} fuse=start out=fp32"
        return interpreter.TensorHandle(replay(Operands(a, b, c=start.data), plan), start.dtype)

    monkeypatch.setattr(triton, "_failed", set())
    if DEVICE == "cpu":
        monkeypatch.setattr(triton, "capability", lambda device: 9.0)
        monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot_on_hopper)
