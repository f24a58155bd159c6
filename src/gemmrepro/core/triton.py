"""Launches our Triton kernels on a GPU. Each only makes a result quicker, so its caller has another way to it."""

import importlib
import warnings
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

import torch

from gemmrepro.core.torch_array import selected

_failed: set[torch.device] = set()  # where Triton has not worked


def has_failed(device: torch.device) -> bool:
    return device in _failed


@cache
def capability(device: torch.device) -> float:
    """The compute capability of an NVIDIA GPU, or 0 for any other device."""
    if device.type != "cuda" or torch.version.cuda is None:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return major + minor / 10


class TritonKernel:
    """Its module, and with that Triton, is imported at the first launch."""

    def __init__(self, module: str, name: str) -> None:
        self._module, self._name = module, name
        self._variants: dict[Hashable, Any] = {}

    def launch(
        self, device: torch.device, blocks: int, arguments: Sequence[Any], variant: Hashable, **options: Any
    ) -> bool:
        """Whether it was launched. Calls with the same `variant` must compile to the same code.

        Triton would take longer to find that code than a small kernel runs, so it is kept here.
        """
        if device in _failed:
            return False
        try:
            with selected(device):
                if compiled := self._variants.get((device, variant)):
                    compiled[blocks, 1, 1](*arguments)
                else:
                    kernel = getattr(importlib.import_module(self._module), self._name)
                    self._variants[device, variant] = kernel[blocks, 1, 1](*arguments, **options)
        except Exception as error:  # Triton needs a C compiler and Python's headers, and its errors share no class
            _failed.add(device)
            message = f"gemmrepro screens without Triton, which is slower: {type(error).__name__}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return False
        return True
