"""Launches the kernels of reductions.cu. PyTorch's own operators would take a dozen passes over a tensor for each."""

import ctypes
from functools import cache
from pathlib import Path

import torch

from gemmrepro.core.nvrtc import CudaModule

SOURCE = Path(__file__).with_suffix(".cu")
_THREADS, _ELEMENTS_OF_A_BLOCK, _MOST_BLOCKS = 256, 4096, 1024


def can_reduce(tensor: torch.Tensor) -> bool:
    """AMD's GPUs are called `cuda` too."""
    return tensor.is_cuda and torch.version.cuda is not None


def reduce(kernel: str, elements: int, totals: torch.Tensor, *arguments: torch.Tensor | float) -> torch.Tensor:
    """The kernel adds to `totals`. Each of its parameters has 64 bits."""
    words = [
        ctypes.c_double(x) if isinstance(x, float) else ctypes.c_int64(x if isinstance(x, int) else x.data_ptr())
        for x in (totals, *arguments)
    ]
    blocks = min(elements // _ELEMENTS_OF_A_BLOCK + 1, _MOST_BLOCKS)
    _module(totals.device).launch(kernel, (blocks, 1), _THREADS, *words)
    return totals


@cache
def _module(device: torch.device) -> CudaModule:
    return CudaModule(SOURCE, device, ["-std=c++17"])
