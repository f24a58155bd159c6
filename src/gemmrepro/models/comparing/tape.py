"""A run with its tensors, which are kept where they take the least memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import IO, Any

import torch
from torch.utils._pytree import tree_leaves

from gemmrepro.errors import InputError
from gemmrepro.models.hashes import hash_of, plain
from gemmrepro.models.model_run import HashedProduct, ModelRun
from gemmrepro.models.operators import named_arguments
from gemmrepro.models.seen import Arguments, SeenProduct, is_plain
from gemmrepro.models.watcher import Watcher


@dataclass
class _Content:
    """Values, however many products share them."""

    hash: str
    held: torch.Tensor | None = None  # the model's own tensor, or else ...
    offset: int = 0  # ... where the file has its elements, row by row


@dataclass(frozen=True)
class KeptTensor:
    content: _Content
    like: torch.Tensor  # a meta tensor with its shape, strides and format
    device: torch.device


class TensorStore:
    """Weights stay where they are until something is about to change them. All else goes to a temporary file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._contents: dict[str, _Content] = {}
        self._weights: dict[int, list[_Content]] = {}  # by the address of a parameter's or a buffer's storage

    def note_weights(self, module: torch.nn.Module) -> None:
        for weight in (*module.parameters(), *module.buffers()):
            if address := _address(weight):
                self._weights.setdefault(address, [])

    def keep(self, tensor: torch.Tensor, its_hash: str) -> KeptTensor:
        tensor = plain(tensor.detach())
        if its_hash not in self._contents:
            content = self._contents[its_hash] = _Content(its_hash, tensor)
            if _address(tensor) in self._weights:
                self._weights[_address(tensor)].append(content)
            else:
                self._write(content)
        like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return KeptTensor(self._contents[its_hash], like, tensor.device)

    def before_write(self, tensor: torch.Tensor) -> None:
        at_risk = self._weights.get(_address(tensor), [])
        while at_risk:
            self._write(at_risk.pop())

    def load(self, kept: KeptTensor) -> torch.Tensor:
        """On the CPU."""
        like, held = kept.like, kept.content.held
        if held is not None:
            if hash_of(held) != kept.content.hash:
                raise InputError("a weight was changed outside PyTorch's operators; give each run a model of its own")
            return held.cpu().reshape(like.shape)
        tensor = torch.empty(like.shape, dtype=like.dtype, device="cpu")
        self._file.seek(kept.content.offset)
        self._file.readinto(_bytes(tensor))  # type: ignore[attr-defined]
        return tensor

    def _write(self, content: _Content) -> None:
        assert content.held is not None
        content.offset = self._file.seek(0, 2)
        try:
            self._file.write(_bytes(content.held.contiguous().cpu()))
        except OSError as error:
            raise InputError(f"the runs' tensors could not be kept ({error.strerror}); set TMPDIR") from None
        content.held = None


def as_it_lay(tensor: torch.Tensor, kept: KeptTensor, device: torch.device | str) -> torch.Tensor:
    """With its first strides, since libraries choose a kernel by them."""
    laid_out = torch.empty_strided(kept.like.shape, kept.like.stride(), dtype=tensor.dtype, device=device)
    once = tuple(slice(1 if stride == 0 else None) for stride in kept.like.stride())  # a broadcast repeats its values
    laid_out[once] = tensor[once].to(device)
    return laid_out


def _bytes(contiguous: torch.Tensor) -> Any:
    return contiguous.as_strided([contiguous.numel()], [1]).view(torch.uint8).numpy()


def _address(tensor: torch.Tensor) -> int:
    """Zero for a tensor that has no memory of its own."""
    return tensor.untyped_storage().data_ptr() if is_plain(tensor) and tensor.layout == torch.strided else 0


class Tape(Watcher):  # type: ignore[no-untyped-call]
    def __init__(self, store: TensorStore, linear: tuple[type, ...]) -> None:
        super().__init__(linear)
        self._store = store
        self._steps: list[HashedProduct] = []
        self.calls: list[SeenProduct] = []  # one for each step, with a `KeptTensor` in the place of each tensor
        self.results: list[KeptTensor] = []  # the tensors that the function returned

    def record(self, function: Callable[[], Any]) -> ModelRun:
        with self._kernels.listening(), self:
            result = function()
        with self._our_work():
            tensors = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and is_plain(x)]
            self.results = [self._store.keep(x, hash_of(x)) for x in tensors]
        return ModelRun(self._steps, dict(self._unseen))

    def _on_product(self, call: SeenProduct) -> None:
        step = self._step(call)
        self._hashes.finish()
        kept: Arguments = {
            role: self._store.keep(x, step.hashes[role]) if isinstance(x, torch.Tensor) else x
            for role, x in (call.given | {"out": call.out}).items()
        }
        self._steps.append(step)
        self.calls.append(replace(call, out=kept.pop("out"), given=kept))

    def _on_new_module(self, module: torch.nn.Module) -> None:
        self._store.note_weights(module)

    def _before_write(self, func: Any, args: Any, kwargs: Arguments) -> None:
        arguments = named_arguments(func, args, kwargs)
        written = [arguments[x.name] for x in func._schema.arguments if x.alias_info and x.alias_info.is_write]
        for tensor in tree_leaves(written):
            if isinstance(tensor, torch.Tensor):
                self._store.before_write(tensor)
