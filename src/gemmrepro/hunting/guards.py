"""Tensors between guard bands, which show a read or a write outside them.

Around an input lies a number that spoils the output if it is used. After the call, that memory and the input itself
must be as they were.
"""

from collections.abc import Callable, Iterator

import torch

from gemmrepro.errors import InputError
from gemmrepro.hunting.allocations import GUARD_STEP, Damage, guard_length
from gemmrepro.hunting.calls import Call
from gemmrepro.hunting.layouts import placement

_FILLER = 3
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Guarded:
    """A tensor that the kernel is given, laid out as the call says."""

    def __init__(self, values: torch.Tensor, call: Call, name: str, huge_memory: Callable[[], torch.Tensor]) -> None:
        self._name, shape = name, tuple(values.shape)
        place = placement(call, name, shape, values.element_size())
        span = place.offset + place.span(shape)
        self._is_huge = bool(call.get(f"huge_{name}"))
        if self._is_huge:
            # At the far end, since an index that overflows points backwards. Only its lines are ever touched.
            memory = huge_memory().view(values.dtype)
            start = max(len(memory) - span - GUARD_STEP, 0) // GUARD_STEP * GUARD_STEP
        else:
            start = guard_length(place.line_stride)
            filler = torch.nan if call.get("nan_around") and values.is_floating_point() else _FILLER
            memory = torch.full((start + span + start,), filler, dtype=values.dtype, device=values.device)
        self._place = shape, place.strides, start + place.offset
        self.tensor = memory.as_strided(*self._place)
        if 0 in place.strides:
            self.tensor[..., :1, :].copy_(values[..., :1, :])
        else:
            self.tensor.copy_(values)
        self._watched = _bits(self.tensor if self._is_huge else memory)
        self._before = self._watched.clone()

    def damage(self) -> Iterator[Damage]:
        """The kernel may write into c and out, but not around them."""
        is_changed = self._watched != self._before
        if self._is_huge:
            yield Damage(is_changed.sum(), f"It wrote into {self._name}.")
            return
        own = is_changed.as_strided(*self._place)
        if self._name in ("c", "out"):
            own.fill_(False)
        else:
            yield Damage(own.sum(), f"It wrote into {self._name}.")
        yield Damage(is_changed.sum(), f"It wrote into the memory around {self._name}.")


def huge_memory(size: int, device: torch.device) -> torch.Tensor:
    try:
        return torch.empty(size // GUARD_STEP * GUARD_STEP + 2**20, dtype=torch.uint8, device=device)
    except RuntimeError:
        raise InputError(f"huge strides need {size / 2**30:.1f} GiB on {device}; give less as `memory`") from None


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """NaN equals nothing, so floats are compared as integers."""
    return tensor.view(_INTEGERS[tensor.element_size()])
