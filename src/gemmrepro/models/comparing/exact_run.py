"""Plays a trace in fp64, with no cast that rounds. Two runs that compute one function then agree to about 13 digits."""

import math
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch

from gemmrepro.models.comparing.constants import Constants
from gemmrepro.models.comparing.store import KeptTensor
from gemmrepro.models.comparing.trace import Block, Loss, Observation, Trace, TracedCall, TracedTensor
from gemmrepro.models.operators import tensors_in
from gemmrepro.models.seen import outside_the_model
from gemmrepro.models.separation import USUAL_ROUNDING
from gemmrepro.references.calling import mapped
from gemmrepro.references.outputs import named
from gemmrepro.references.playing import Unfollowed, play
from gemmrepro.references.recording import record

_LARGE = (
    1 << 16
)  # elements of an argument of attention or of a convolution, from which on it may need playing in pieces


class ExactMemory:
    """The exact values of a trace's blocks, as far as its calls have been played."""

    def __init__(self, trace: Trace, constants: Constants, disturbed: bool = False) -> None:
        """With `disturbed`, each derived constant is off by as much as a rounding usually is."""
        self._trace, self._constants, self._disturbed = trace, constants, disturbed
        self._blocks: dict[Block, torch.Tensor | Loss] = {}  # a constant is here only once it has been changed

    def loss_of(self, traced: TracedTensor) -> Loss | None:
        """Call it when the run read that tensor, since that is when a write that was not seen comes to light."""
        if loss := self._trace.overwritten.get(traced.check):
            self._blocks[traced.block] = loss
        held = self._blocks.get(traced.block, traced.block.loss)
        if held is None and traced.block.given is None:
            return Loss("", "a value from an earlier part of the run")
        return held if isinstance(held, Loss) else None

    def read(self, traced: TracedTensor) -> torch.Tensor | Loss:
        held = self._blocks.get(traced.block, traced.block.loss)
        return held if isinstance(held, Loss) else self._tensor(traced)

    def write(self, traced: TracedTensor, value: torch.Tensor) -> None:
        """A lost block is found again only if all of it is written."""
        if isinstance(self._blocks.get(traced.block, traced.block.loss), Loss):
            if value.numel() != traced.block.size:
                return
            self._blocks[traced.block] = _empty(traced.block)
        self._blocks[traced.block] = self._contents(traced.block)
        self._tensor(traced).copy_(value)

    def round(self, traced: TracedTensor, dtype: torch.dtype) -> None:
        if traced.block.dtype.is_floating_point and isinstance(values := self._blocks.get(traced.block), torch.Tensor):
            values.copy_(values.to(dtype))

    def free(self, block: Block) -> None:
        self._blocks.pop(block, None)

    def play(self, call: TracedCall) -> Any:
        """Returns the call's result, or the loss that kept it from being played."""
        losses = [loss for each in call.inputs if (loss := self.loss_of(each))]
        result = losses[0] if losses else call.function if isinstance(call.function, Loss) else self._result(call)
        if isinstance(result, Loss):
            self._blocks |= dict.fromkeys([*call.written, *(each.block for each in call.outputs.values())], result)
        return result

    def _result(self, call: TracedCall) -> Any:
        for block in call.written:
            self._blocks[block] = self._contents(block)
        args, kwargs = mapped((call.args, call.kwargs), self._argument, (TracedTensor, torch.dtype))
        if any(_wide(each.block.dtype) == torch.float64 for each in call.outputs.values()):
            args, kwargs = _giving_fp64(call, args, kwargs)
        try:
            result = _called(call, args, kwargs)
        except (RuntimeError, TypeError, IndexError, Unfollowed):
            return Loss(call.place.module, f"{call.name}, which cannot be computed in fp64")
        values = named(result)
        for label, traced in call.outputs.items():
            value = values.get(label)
            if value is None or value.shape != traced.shape:
                if torch.Tag.dynamic_output_shape in getattr(call.function, "tags", ()):
                    return Loss(call.place.module, f"{call.name}, where rounding changed a choice")
                self._blocks[traced.block] = _empty(traced.block)  # what a kernel keeps for its own backward pass
            elif traced.block not in self._blocks and _can_be_its_block(value, traced, tensors_in((args, kwargs))):
                self._blocks[traced.block] = value.as_strided([traced.block.size], [1], 0)
            else:
                self.write(traced, value)
        return result

    def _argument(self, traced: TracedTensor | torch.dtype) -> torch.Tensor | torch.dtype:
        return _wide(traced) if isinstance(traced, torch.dtype) else self._tensor(traced)

    def _tensor(self, traced: TracedTensor) -> torch.Tensor:
        return self._contents(traced.block).as_strided(traced.shape, traced.strides, traced.offset)

    def _contents(self, block: Block) -> torch.Tensor:
        if isinstance(held := self._blocks.get(block), torch.Tensor):
            return held
        if block.given is None:
            return _empty(block)
        source = self._constants.stand_ins.get(block, block)
        values = self._trace.store.load(source.given or block.given, block.device)
        values = values.to(self._constants.narrowed.get(block, source.dtype)).to(_wide(block.dtype), copy=True)
        if self._disturbed and block in self._constants.derived:
            generator = torch.Generator(block.device).manual_seed(self._trace.constants.index(block))
            level = USUAL_ROUNDING * torch.finfo(block.dtype).eps / 2
            values *= torch.empty_like(values).random_(2, generator=generator).mul_(2 * level).add_(1 - level)
        return values


class ExactRun:
    """It goes only as far as it is asked to, so that two can be compared as they go, and neither is kept."""

    def __init__(
        self,
        trace: Trace,
        constants: Constants,
        wanted: Collection[Observation] = (),
        disturbed: bool = False,
        rounds_to: torch.dtype | None = None,
    ) -> None:
        """Each of the `wanted` observations may be asked for once, in any order.

        With `rounds_to`, it stands for the same run in that format, which holds every module's input and output.
        """
        self.memory = ExactMemory(trace, constants, disturbed)
        self._trace, self._wanted = trace, set(wanted)
        self._passed: dict[Observation, KeptTensor | Loss] = {}
        self._present: Observation | None = None
        self.events = _events(trace, self.memory, rounds_to, is_exact=not disturbed and not rounds_to)

    def value_of(self, observation: Observation) -> torch.Tensor | Loss:
        """It holds until the next is asked for."""
        self._wanted.discard(observation)
        if kept := self._passed.pop(observation, None):
            return kept if isinstance(kept, Loss) else self._trace.store.load(kept, kept.device)
        for event in self.events:
            if event is observation:
                break
            if isinstance(event, Observation) and event in self._wanted:
                value = self.memory.read(event.tensor)
                self._passed[event] = value if isinstance(value, Loss) else self._trace.store.keep(value)
        self._present = observation
        return self.memory.read(observation.tensor)

    def skip(self, observation: Observation) -> None:
        self._wanted.discard(observation)
        self._passed.pop(observation, None)

    def go_on_from(self, observation: Observation, value: torch.Tensor) -> None:
        """Takes this for a value that was lost, unless the run is past it."""
        if self._present is observation:
            self.memory.write(observation.tensor, value)
            observation.stand_in = self._trace.store.keep(value)  # for when the run is played again


def _events(
    trace: Trace, memory: ExactMemory, rounds_to: torch.dtype | None, is_exact: bool
) -> Iterator[Observation | TracedCall]:
    """Each call comes just before it is played.

    As a method it would hold the run that holds it, and both would keep gigabytes until Python collects cycles.
    """
    numbered: list[tuple[int, Observation | TracedCall]] = [(each.position, each) for each in trace.observations]
    events = sorted([*numbered, *enumerate(trace.calls)], key=lambda pair: pair[0])
    blocks = [_blocks_of(event) for _, event in events]
    last_use = {block: number for number, used in enumerate(blocks) for block in used}
    for number, (position, event) in enumerate(events):
        if isinstance(event, Observation):
            memory.loss_of(event.tensor)
            if event.stand_in:
                memory.write(event.tensor, trace.store.load(event.stand_in, event.tensor.block.device))
            if rounds_to:
                memory.round(event.tensor, rounds_to)
        yield event
        if isinstance(event, TracedCall):
            result = memory.play(event)
            is_other = event.answer is not None and not isinstance(result, Loss) and event.answer != result
            if is_other and is_exact and not trace.steered:
                trace.steered, trace.steered_at = Loss(event.place.module, event.name), position
        for block in blocks[number]:
            if last_use[block] == number:
                memory.free(block)


def exact_module(
    trace: Trace, constants: Constants, output: Observation, x: torch.Tensor, rounds_to: torch.dtype | None = None
) -> torch.Tensor | None:
    """What that call of a module would give for another input. None if it needs more than that and its weights."""
    assert output.input
    memory = ExactMemory(trace, constants)
    memory.write(output.input.tensor, x)
    for call in trace.calls[output.input.position : output.position]:
        memory.play(call)
        if rounds_to:
            for each in call.outputs.values():
                memory.round(each, rounds_to)
    value = memory.loss_of(output.tensor) or memory.read(output.tensor)
    return None if isinstance(value, Loss) else value


def _called(call: TracedCall, args: Any, kwargs: Any) -> Any:
    """In fp64, attention would hold all its scores, and a CPU's convolution a copy of its input for every tap."""
    assert not isinstance(call.function, Loss)
    function = partial(call.function, *args, **kwargs)
    is_large = any(word in call.name for word in ("attention", "convolution")) and _has_large(args)
    if not is_large and not call.name.endswith("_backward"):
        return function()
    with outside_the_model():  # also since attention's gradients take autograd
        if not is_large:
            return function()
        nodes = record(lambda: named(function())).outputs
        values = dict(zip(nodes, play(list(nodes.values())), strict=True))
    return values.get("out", [values.get(f"out[{place}]") for place in range(3)])


def _has_large(args: Any) -> bool:
    return any(x.numel() > _LARGE for x in tensors_in(args))


def _can_be_its_block(value: torch.Tensor, traced: TracedTensor, arguments: list[torch.Tensor]) -> bool:
    """That spares a copy. It has to be laid out as the run's own result was, in memory of its own."""
    block = traced.block
    is_alike = (value.dtype, value.device, value.stride()) == (_wide(block.dtype), block.device, traced.strides)
    is_whole = math.prod(traced.shape) == block.size and not traced.offset and not value.storage_offset()
    address = value.untyped_storage().data_ptr()
    return is_alike and is_whole and all(x.untyped_storage().data_ptr() != address for x in arguments)


def _empty(block: Block) -> torch.Tensor:
    return torch.zeros(block.size, dtype=_wide(block.dtype), device=block.device)


def _blocks_of(event: Observation | TracedCall) -> list[Block]:
    if isinstance(event, Observation):
        return [event.tensor.block]
    return [each.block for each in (*event.inputs, *event.outputs.values())]


def _giving_fp64(call: TracedCall, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """`arange` and its like would give their result in the default format, and so would a division of integers."""
    if "dtype" in list(call.defaults)[len(args) :]:
        return args, kwargs | {"dtype": torch.float64}
    is_pointwise = torch.Tag.pointwise in getattr(call.function, "tags", ())
    if is_pointwise and not any(x.is_floating_point() for x in tensors_in(args)):
        return mapped(args, torch.Tensor.double), kwargs
    return args, kwargs


def _wide(dtype: torch.dtype) -> torch.dtype:
    """An 8-bit format stays, since a cast to it is quantisation, and a part of the function."""
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point and dtype.itemsize > 1 else dtype
