"""A run written down operator by operator, so that it can be played again without rounding.

A tensor is noted as a window on a numbered block of memory. So views need no steps, and a write in place shows in every
view of what it changes, as it does in the run. A value is *lost* if it comes from work that cannot be played again.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from gemmrepro.models.comparing.store import KeptTensor, TensorStore, address_of
from gemmrepro.models.hashes import WORDS
from gemmrepro.models.operators import leaves_in
from gemmrepro.models.seen import Arguments, ModulePlace, is_plain
from gemmrepro.references.calling import mapped
from gemmrepro.references.outputs import named

OUTSIDE_PYTORCH = "values that were written outside PyTorch's operators"


class Loss(NamedTuple):
    """Where a run could not be followed, and what was in the way."""

    module: str
    reason: str


@dataclass(eq=False)
class Block:
    """The memory of one or more tensors."""

    dtype: torch.dtype
    size: int
    device: torch.device
    given: KeptTensor | None = None  # its first values, unless an operator of the run made them
    loss: Loss | None = None  # if something made them that was not seen
    name: str = ""  # of a weight or a buffer
    checksum: torch.Tensor | None = None  # when it was last read or written
    writer: ModulePlace | None = None  # where it was last written
    sources: int = 0  # a bit for each observation that its values were computed from


@dataclass(unsafe_hash=True, slots=True)
class TracedTensor:
    block: Block
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    check: int = field(default=-1, compare=False)  # the number of the check that was made when it was read


@dataclass(eq=False, slots=True)
class TracedCall:
    place: ModulePlace
    name: str
    function: Callable[..., Any] | Loss
    args: tuple[Any, ...]  # with a `TracedTensor` in the place of each tensor
    kwargs: Arguments
    inputs: list[TracedTensor]  # all of those
    outputs: dict[str, TracedTensor]  # those that it made
    written: list[Block]  # those that it changed
    defaults: Arguments  # every parameter of an operator, in order
    answer: float | None  # a number that it gave to Python, on which the run's later calls may rest


@dataclass(eq=False)
class Observation:
    """A value that the other run may have too: a module's input or output, a product's, or a result."""

    kind: str  # "input", "output" or "result"
    name: str | None  # the module's path, or the result's name. None for a product's
    place: ModulePlace  # what computed it
    actual: KeptTensor
    position: int  # how many calls came before it
    tensor: TracedTensor
    bit: int
    sources: int
    input: "Observation | None" = None  # for a module's output, its input in that call
    stand_in: KeptTensor | None = None  # if it is lost: the other run's exact value, from which this one goes on
    is_of_graph: bool = False  # the run has no such value; the graph of its compiled code gave it


@dataclass
class Trace:
    store: TensorStore
    calls: list[TracedCall] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)
    constants: list[Block] = field(default_factory=list)  # what the run read and did not make
    places: dict[str, ModulePlace] = field(default_factory=dict)  # of the modules that it called, by their paths
    overwritten: dict[int, Loss] = field(default_factory=dict)  # the checks that found a write that was not seen
    steered: Loss | None = None  # where Python first read a number that is another one without rounding
    steered_at: int = 0
    formats: set[torch.dtype] = field(default_factory=set)  # of all that it computed
    _blocks: dict[StorageWeakRef, Block] = field(default_factory=dict)
    _names: dict[int, str] = field(default_factory=dict)  # by address
    _checks: list[tuple[torch.Tensor, torch.Tensor, str]] = field(default_factory=list)  # two checksums, and the module
    _blindness: Loss | None = None

    @property
    def narrowest(self) -> torch.dtype:
        """8-bit formats are left out, since a cast to one is quantisation, and a part of the function."""
        rounding = [dtype for dtype in self.formats if dtype.is_floating_point and dtype.itemsize > 1]
        return max(rounding, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)

    @property
    def has_losses(self) -> bool:
        return bool(self.overwritten or self._blindness) or any(isinstance(x.function, Loss) for x in self.calls)

    def note_weights(self, module: torch.nn.Module, path: str) -> None:
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, tensor in (part for each in own for part in _parts(*each)):
            self.store.note_weight(tensor)
            self._names.setdefault(address_of(tensor), f"{path}.{name}".lstrip("."))

    def name_of(self, tensor: torch.Tensor) -> str:
        """Of a weight or a buffer. Empty for any other tensor."""
        return self._names.get(address_of(tensor), "") if tensor.numel() else ""

    def go_blind(self, place: ModulePlace, reason: str) -> None:
        """For work that makes tensors unseen. From here on, those of unknown origin cannot be taken for constants."""
        self._blindness = self._blindness or Loss(place.module, reason)

    def reading(self, nest: Any, place: ModulePlace) -> Any:
        """With a `TracedTensor` in the place of each tensor."""
        return mapped(nest, lambda tensor: self._read(tensor, place))

    def add(
        self,
        place: ModulePlace,
        name: str,
        function: Callable[..., Any] | Loss,
        arguments: tuple[Any, Arguments],
        out: Any,
        written: Sequence[torch.Tensor] = (),
        defaults: Arguments | None = None,
    ) -> None:
        """`arguments` are what `reading` gave before the call."""
        made = {label: x for label, x in named(out).items() if not any(x is y for y in written)}
        if not all(map(_is_traceable, made.values())):
            self.go_blind(place, f"the result of {name}")
        inputs, sources = traced_in(arguments), 0
        for each in inputs:
            sources |= each.block.sources
        outputs = {label: self._write(x, place, sources) for label, x in made.items() if _has_values(x)}
        changed = [self._write(x, place, sources).block for x in written if _has_values(x)]
        answer = out if isinstance(out, int | float) else None
        call = TracedCall(place, name, function, *arguments, inputs, outputs, changed, defaults or {}, answer)
        self.calls.append(call)

    def observe(self, kind: str, name: str | None, tensor: torch.Tensor, place: ModulePlace) -> Observation | None:
        if not _has_values(tensor):
            return None
        traced, bit = self._read(tensor, place), 1 << len(self.observations)
        sources = traced.block.sources
        if tensor.is_floating_point():
            traced.block.sources |= bit
        if kind == "input":
            place = traced.block.writer or place
        kept = self.store.keep(tensor)
        self.observations.append(Observation(kind, name, place, kept, len(self.calls), traced, bit, sources))
        return self.observations[-1]

    def finish(self) -> None:
        """Reading a number from a GPU waits for all its work, so the checks are looked at only now."""
        for device in {check[0].device for check in self._checks}:
            checks = {number: check for number, check in enumerate(self._checks) if check[0].device == device}
            before, after, modules = zip(*checks.values(), strict=True)
            failed = zip(checks, modules, (torch.stack(before) != torch.stack(after)).tolist(), strict=True)
            self.overwritten |= {number: Loss(module, OUTSIDE_PYTORCH) for number, module, fails in failed if fails}
        self._checks.clear()

    def _read(self, tensor: torch.Tensor, place: ModulePlace) -> TracedTensor:
        if not _is_traceable(tensor):
            return _lost(tensor, Loss(place.module, "not plain tensors"))
        block = self._blocks.get(_identity(tensor))
        if block is None or not block.size:
            return _window(self._new_constant(tensor), tensor)
        if block.dtype != tensor.dtype:
            return _lost(tensor, Loss(place.module, "a tensor's bits, read in another format"))
        assert block.checksum is not None
        self._checks.append((block.checksum, _checksum(tensor), place.module))
        block.checksum = self._checks[-1][1]
        return _window(block, tensor, len(self._checks) - 1)

    def _write(self, tensor: torch.Tensor, place: ModulePlace, sources: int) -> TracedTensor:
        block = self._blocks.get(_identity(tensor))
        if block is None or not block.size:
            block = self._new_block(tensor)
        block.checksum, block.writer = _checksum(tensor), place
        # An integer may stay as it was although what it was chosen from has changed.
        block.sources |= sources if tensor.is_floating_point() else 0
        return _window(block, tensor)

    def _new_constant(self, tensor: torch.Tensor) -> Block:
        block = self._new_block(tensor)
        block.name, block.checksum = self.name_of(tensor), _checksum(tensor)
        if self._blindness and tensor.is_floating_point() and not block.name:
            block.loss = self._blindness
        else:
            block.given = self.store.keep(_whole(tensor, tensor.dtype))
            self.constants.append(block)
        return block

    def _new_block(self, tensor: torch.Tensor) -> Block:
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        self._blocks[_identity(tensor)] = block = Block(tensor.dtype, size, tensor.device)
        return block


def traced_in(nest: Any) -> list[TracedTensor]:
    return leaves_in(nest, TracedTensor)


def disturb_new_memory(unwritten: torch.Tensor) -> None:
    """Changes what new memory happens to hold, in the last bits.

    An allocator may hand a kernel the buffer that it filled in an earlier run. If it then wrote the same values again,
    no checksum would show that. Zeros would serve too, but would hide a kernel that reads what it never wrote.
    """
    if _has_values(unwritten):
        _whole_as_words(unwritten).add_(1)


def _parts(name: str, tensor: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """A quantised weight holds its codes and its scales as tensors of their own."""
    if not is_traceable_wrapper_subclass(tensor):
        yield name, tensor
        return
    for part in tensor.__tensor_flatten__()[0]:
        yield from _parts(f"{name}.{part}", getattr(tensor, part))


def _is_traceable(tensor: torch.Tensor) -> bool:
    is_direct = not (tensor.is_conj() or tensor.is_neg())
    return is_direct and (bool(address_of(tensor)) or (is_plain(tensor) and not tensor.numel()))


def _has_values(tensor: torch.Tensor) -> bool:
    return _is_traceable(tensor) and tensor.numel() > 0


def _identity(tensor: torch.Tensor) -> StorageWeakRef:
    """It keeps no values alive, and yet no later tensor can take its place."""
    return StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]


def _whole(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """All of its block of memory."""
    whole: torch.Tensor = tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage())
    return whole


def _whole_as_words(tensor: torch.Tensor) -> torch.Tensor:
    """Its block of memory, as the widest integers that fill it."""
    return _whole(tensor, WORDS[math.gcd(tensor.untyped_storage().nbytes(), 8)])


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    return _whole_as_words(tensor).sum()


def _window(block: Block, tensor: torch.Tensor, check: int = -1) -> TracedTensor:
    return TracedTensor(block, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), check)


def _lost(tensor: torch.Tensor, loss: Loss) -> TracedTensor:
    return TracedTensor(Block(tensor.dtype, 0, tensor.device, loss=loss), (0,), (1,), 0)
