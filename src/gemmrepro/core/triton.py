"""Launches our Triton kernels on a GPU. Each only makes a result quicker, so its caller has another way to it."""

import importlib
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import torch


class TritonKernel:
    """Its module, and with that Triton, is imported at the first launch."""

    def __init__(self, module: str, name: str) -> None:
        self._module, self._name = module, name
        self._variants: dict[Hashable, Any] = {}
        self._failed: set[torch.device] = set()

    def launch(
        self, device: torch.device, blocks: int, arguments: Sequence[Any], variant: Hashable, **options: Any
    ) -> bool:
        """Whether it was launched. Calls with the same `variant` must compile to the same code.

        Triton would take longer to find that code than a small kernel runs, so it is kept here.
        """
        if device in self._failed:
            return False
        try:
            with torch.cuda.device(device if device.type == "cuda" else -1):
                if compiled := self._variants.get((device, variant)):
                    compiled[blocks, 1, 1](*arguments)
                else:
                    kernel = getattr(importlib.import_module(self._module), self._name)
                    self._variants[device, variant] = kernel[blocks, 1, 1](*arguments, **options)
        except Exception as error:  # Triton needs a C compiler and Python's headers, and its errors share no class
            self._failed.add(device)
            message = f"gemmrepro screens without Triton, which is slower: {type(error).__name__}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return False
        return True
