"""The tensors of two runs, which are kept where they take the least memory."""

import math
from dataclasses import dataclass
from typing import IO, Any

import torch

from gemmrepro.errors import InputError
from gemmrepro.models.hashes import hash_of, plain
from gemmrepro.models.seen import is_plain

_SHARE_OF_A_GPU = 1 / 4  # of its free memory
_ROW = 1024


@dataclass
class _Content:
    """Values, however many calls share them."""

    hash: str
    held: torch.Tensor | None = None  # the tensor, or else ...
    offset: int = 0  # ... where the file has its elements, row by row
    is_shared: bool = True  # `held` is the model's own tensor


@dataclass(frozen=True)
class KeptTensor:
    content: _Content
    like: torch.Tensor  # a meta tensor with its shape, strides and format
    device: torch.device


class TensorStore:
    """Weights stay where they are until something is about to change them. All else is copied.

    A GPU keeps the copies while it has much room, since it makes them a thousand times as fast as a file takes them.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._contents: dict[str, _Content] = {}
        self._weights: dict[int, list[_Content]] = {}  # by the address of a parameter's or a buffer's storage
        self._room: dict[torch.device, float] = {}  # in bytes

    def note_weight(self, weight: torch.Tensor) -> None:
        if address := address_of(weight):
            self._weights.setdefault(address, [])

    def keep(self, tensor: torch.Tensor, its_hash: str = "") -> KeptTensor:
        tensor = plain(tensor.detach())
        its_hash = its_hash or _hash_of(tensor)
        if its_hash not in self._contents:
            content = self._contents[its_hash] = _Content(its_hash, tensor)
            if address_of(tensor) in self._weights:
                self._weights[address_of(tensor)].append(content)
            else:
                self._copy(content)
        like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return KeptTensor(self._contents[its_hash], like, tensor.device)

    def before_write(self, tensor: torch.Tensor) -> None:
        at_risk = self._weights.get(address_of(tensor), [])
        while at_risk:
            self._copy(at_risk.pop())

    def load(self, kept: KeptTensor, device: torch.device | str = "cpu") -> torch.Tensor:
        like, held = kept.like, kept.content.held
        if held is not None:
            if kept.content.is_shared and _hash_of(held) != kept.content.hash:
                raise InputError("a weight was changed outside PyTorch's operators; give each run a model of its own")
            return held.to(device).reshape(like.shape)
        tensor = torch.empty(like.shape, dtype=like.dtype, device="cpu")
        self._file.seek(kept.content.offset)
        self._file.readinto(_bytes(tensor))  # type: ignore[attr-defined]
        return tensor.to(device)

    def _copy(self, content: _Content) -> None:
        assert content.held is not None
        device, content.is_shared = content.held.device, False
        if device not in self._room:
            self._room[device] = torch.cuda.mem_get_info(device)[0] * _SHARE_OF_A_GPU if device.type == "cuda" else 0
        if content.held.nbytes < self._room[device]:
            self._room[device] -= content.held.nbytes
            content.held = content.held.clone()
            return
        content.offset = self._file.seek(0, 2)
        try:
            self._file.write(_bytes(content.held.contiguous().cpu()))
        except OSError as error:
            raise InputError(f"the runs' tensors could not be kept ({error.strerror}); set TMPDIR") from None
        content.held = None


def _hash_of(tensor: torch.Tensor) -> str:
    """A hash takes a factor for each column, so a whole block of memory is first folded into rows."""
    is_long = tensor.dim() == 1 and len(tensor) > _ROW**2
    return hash_of(tensor.reshape(-1, math.gcd(len(tensor), _ROW)) if is_long else tensor)


def as_it_lay(tensor: torch.Tensor, kept: KeptTensor, device: torch.device | str) -> torch.Tensor:
    """With its first strides, since libraries choose a kernel by them."""
    laid_out = torch.empty_strided(kept.like.shape, kept.like.stride(), dtype=tensor.dtype, device=device)
    once = tuple(slice(1 if stride == 0 else None) for stride in kept.like.stride())  # a broadcast repeats its values
    laid_out[once] = tensor[once].to(device)
    return laid_out


def _bytes(contiguous: torch.Tensor) -> Any:
    return contiguous.as_strided([contiguous.numel()], [1]).view(torch.uint8).numpy()


def address_of(tensor: torch.Tensor) -> int:
    """Zero for a tensor that has no memory of its own."""
    return tensor.untyped_storage().data_ptr() if is_plain(tensor) and tensor.layout == torch.strided else 0
