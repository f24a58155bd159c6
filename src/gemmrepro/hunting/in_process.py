"""Runs calls on a function of torch tensors, in the caller's process."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from itertools import compress
from typing import Any

import numpy as np
import torch

from gemmrepro.errors import InputError
from gemmrepro.hunting.allocations import Allocations
from gemmrepro.hunting.calls import Call, Result
from gemmrepro.hunting.guards import Guarded, huge_memory
from gemmrepro.hunting.inputs import operands_of
from gemmrepro.hunting.layouts import LAID_OUT
from gemmrepro.hunting.reference import Reference
from gemmrepro.hunting.space import DEFAULT_MEMORY
from gemmrepro.operation.formats import FORMATS, Array, DType
from gemmrepro.operation.pytorch import to_array

_AS_BYTES = {"int4": "int8", "uint4": "uint8"}  # torch computes with neither


class InProcess:
    """`function(call, a, b, **operands)` returns the output."""

    def __init__(
        self, function: Callable[..., Any], device: Any, *, memory: int = DEFAULT_MEMORY, watch: bool = True
    ) -> None:
        self._function, self._watch = function, watch
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            self.device = torch.zeros(1, dtype=torch.float64, device=device).device
        except (RuntimeError, AssertionError, TypeError) as error:  # torch asserts that it was built for the device
            raise InputError(f"the search cannot keep fp64 tensors on device {device!r}: {_brief(error)}") from None
        if self.device.type == "meta":
            raise InputError("the meta device holds no values to compare")
        self._huge_memory = cache(partial(huge_memory, memory, self.device))

    def __call__(self, call: Call) -> Result:
        operands = operands_of(call)
        tensors = {
            name: _tensor(array).to(self.device, non_blocking=True) for name, array in operands.tensors().items()
        }
        reference = Reference(call, operands, tensors)
        if call.get("out"):
            tensors["out"] = self._unwritten(call)
        guarded = {name: Guarded(tensors[name], call, name, self._huge_memory) for name in LAID_OUT if name in tensors}
        arguments: dict[str, Any] = tensors | {name: each.tensor for name, each in guarded.items()}
        arguments |= {name: float(getattr(operands, name)) for name in ("alpha", "beta") if name in tensors}
        allocations = Allocations(self.device)
        try:
            with allocations if self._watch else nullcontext():
                out = self._function(call, arguments.pop("a"), arguments.pop("b"), **arguments)
            self._wait()
        except Exception as error:
            return Result("refused" if self._still_works() else "crashed", message=_brief(error))

        out = arguments.get("out") if out is None else out
        if not isinstance(out, torch.Tensor):
            raise InputError(f"the kernel must return its output as a torch tensor, and returned {type(out).__name__}")
        result = partial(Result, kernel=_named(allocations.functions))
        if tuple(out.shape) != call.shape_of("out"):
            return result("misshapen", message=f"The output's shape is {tuple(out.shape)}, not {call.shape_of('out')}.")
        checks = [*(check for each in guarded.values() for check in each.damage()), *allocations.damage()]
        flags = [reference.passes(out.detach().to(self.device)), *(flag for flag, _ in checks)]
        passes, *are_damaged = torch.stack(flags).tolist()
        damage = next(compress((message for _, message in checks), are_damaged), "")
        if passes and not damage:
            return result("equal")
        # A copy, since the kernel may use the same memory for its next output.
        return result("overran" if damage else "differs" if call.exact else "ran", to_array(out).copy(), damage)

    def _unwritten(self, call: Call) -> torch.Tensor:
        dtype = torch_dtype(FORMATS[call.format_of("out")])
        value = torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max
        return torch.full(call.shape_of("out"), value, dtype=dtype, device=self.device)

    def _wait(self) -> None:
        torch.get_device_module(self.device.type).synchronize(self.device)

    def _still_works(self) -> bool:
        """After an illegal access or a device-side assertion, CUDA fails every later call of the process."""
        try:
            self._wait()
        except RuntimeError:
            return False
        return True


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, _AS_BYTES.get(dtype.name, dtype.name))
    return found


def _named(functions: set[Callable[..., Any]]) -> str:
    """The only cheap sign of which path a Python function took. What a library picks inside one call is not seen."""
    return ", ".join(sorted({getattr(each, "__name__", "?") for each in functions} - {"__get__"}))


def _brief(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.200}"


def _tensor(array: Array) -> torch.Tensor:
    """torch reads no ml_dtypes array, so the bits are passed as integers."""
    array = np.asarray(array, _AS_BYTES.get(array.dtype.name))
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(torch_dtype(array.dtype))
