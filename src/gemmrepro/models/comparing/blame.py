"""The operator at which two runs begin to compute different things, and the argument of it that differs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from gemmrepro.models.comparing.constants import Constants, module_of
from gemmrepro.models.comparing.difference import Culprit, DifferingArgument
from gemmrepro.models.comparing.exact_run import ExactRun
from gemmrepro.models.comparing.gaps import EXACTLY, PairGap
from gemmrepro.models.comparing.lining_up import line_up, mean_gap
from gemmrepro.models.comparing.overlap import CLOSE
from gemmrepro.models.comparing.trace import Observation, Trace, TracedCall, TracedTensor, traced_in
from gemmrepro.models.operators import tensors_in
from gemmrepro.models.seen import ModulePlace
from gemmrepro.models.separation import distance
from gemmrepro.references.calling import mapped

_MOST_CALLS = 200  # that are looked at in each run, counted back from the difference
_MOST_GROWTH = 100  # of a difference, from an operator's argument to the output of its module
_MASKED = -1e4  # an additive mask has values as low as this
_COPIES = ("_to_copy", "clone")
# Most of these say how a result is stored, and not what it is. Masks are compared by the keys that they show.
_NOT_COMPARED = ("dtype", "layout", "device", "pin_memory", "memory_format", "half_to_float", "is_causal")
_SIZES = ("size", "end", "start", "stride")


class _Played(NamedTuple):
    call: TracedCall
    arguments: dict[str, Any]  # as they were traced
    values: dict[str, Any]


def find_culprit(
    gap: PairGap, gaps: Sequence[PairGap], traces: Sequence[Trace], constants: Constants, samples: Sequence[int] | None
) -> Culprit:
    agreeing = [each for each in gaps if each.outcome in ("same", "close")]
    left_loss, right_loss = gap.losses
    left = [] if left_loss else _calls_behind(gap.left, [each.left for each in agreeing], traces[0], constants)
    right = [] if right_loss else _calls_behind(gap.right, [each.right for each in agreeing], traces[1], constants)
    # A run that was lost on the way here may not know the module, and one that only hands a value on has no say.
    places = [each.place for each, calls in ((gap.left, left), (gap.right, right)) if calls]
    place = _around(places or [gap.right.place if left_loss and not right_loss else gap.left.place], traces)
    last = [each.call.name for each in (*left[-1:], *right[-1:])]
    culprit = Culprit(place.module, last[-1] if last else "", backward=place.backward)

    if argument := _changed_weight([*left, *right], place.path, traces, constants):
        return replace(culprit, argument=argument)
    if operator := _with_other_mask(left, right, samples):
        return replace(culprit, operator=operator, argument=DifferingArgument("mask", "mask"))
    if left_loss or right_loss:
        return culprit
    scales = [_scale_of_attention(side) for side in (left, right)]
    if scales[0] and scales[1] and not math.isclose(scales[0], scales[1]):
        argument = DifferingArgument("constant", "scale", (scales[0], scales[1]))
        return replace(culprit, operator="attention", argument=argument)
    if not last:
        return replace(culprit, argument=DifferingArgument("input", "input", relative=gap.exact))

    left, right = ([each for each in side if each.call.name not in _COPIES] for side in (left, right))
    names = [[each.call.name for each in side] for side in (left, right)]
    # Constants that one run has rounded move every later value a little, which is not what is looked for.
    least = (gap.exact or 0) / _MOST_GROWTH if constants.derived else 0
    only_left, only_right = list[str](), list[str]()
    for tag, i, i_end, j, j_end in SequenceMatcher(None, names[0], names[1], autojunk=False).get_opcodes():
        if tag != "equal":
            only_left, only_right = only_left + names[0][i:i_end], only_right + names[1][j:j_end]
            continue
        for ours, theirs in zip(left[i:i_end], right[j:j_end], strict=True):
            # Once the formulas have parted, a computed argument differs for that reason.
            if argument := _differing(ours, theirs, constants, samples, math.inf if only_left + only_right else least):
                where = _around([ours.call.place, theirs.call.place], traces) if ours.call.place.module else place
                return Culprit(where.module, ours.call.name, backward=where.backward, argument=argument)
    merged = [
        {x.block.name for each in side for x in each.call.inputs if x.block in constants.derived}
        for side in (left, right)
    ]
    if weights := sorted(merged[0] & merged[1] - {""}):
        return replace(culprit, argument=DifferingArgument("weight", weights[-1]))
    is_of_indices = gap.left.kind == "input" and not gap.left.actual.like.is_floating_point()
    if is_of_indices and not (only_left and only_right):  # such as positions, which one run was given
        taker = traces[0].places.get(gap.left.name or "", place)
        return Culprit(taker.module, "", argument=DifferingArgument("input", "input"))
    return replace(culprit, operator=[*only_right, *only_left, culprit.operator][0], formulas=(only_left, only_right))


def _around(places: Sequence[ModulePlace], traces: Sequence[Trace]) -> ModulePlace:
    """The innermost module that holds both, and that was called, as a list of layers is not."""
    named = [place for place in places if place.module] or places
    parts = zip(*(place.path.split(".") for place in named), strict=False)
    common = [each[0] for each in takewhile(lambda each: len(set(each)) == 1, parts)]
    known = traces[0].places | {place.path: place for place in reversed(named)}
    around = next(filter(None, (known.get(".".join(common[:end])) for end in range(len(common), -1, -1))), None)
    return (around or named[0])._replace(backward=named[0].backward)


def _changed_weight(
    calls: Sequence[_Played], path: str, traces: Sequence[Trace], constants: Constants
) -> DifferingArgument | None:
    """One that those calls read, or that the module holds."""
    read = {each.block for played in calls for each in traced_in(played.arguments)}
    names = [
        block.name for block in constants.changed if block in read or (not calls and module_of(block.name) == path)
    ]
    if not names:
        return None
    name = min(sorted(names), key=len)
    blocks = [next((block for block in trace.constants if block.name == name), None) for trace in traces]
    values = [traces[0].store.load(block.given) for block in blocks if block and block.given]
    # The blocks hold the values in the order of memory, which is that of the weights only if both are laid out alike.
    relative = distance(*values) if len(values) == 2 else None
    return DifferingArgument("weight", name, relative=relative if relative and relative < CLOSE else None)


def _with_other_mask(left: Sequence[_Played], right: Sequence[_Played], samples: Sequence[int] | None) -> str:
    """The operator that attends to other keys, whether attention is fused or not. Empty if there is none."""
    sides = [
        [(each.call.name, seen) for each in side if (seen := _keys_seen(each)) is not None] for side in (left, right)
    ]
    for (_, ours), (name, theirs) in zip(*sides, strict=False):
        # A query sees as many keys with padding as without it, wherever those lie.
        counts = [x.sum(-1, keepdim=True) for x in (ours, theirs)]
        if _distance(counts[0], counts[1], samples) or (
            ours.shape == theirs.shape and _distance(ours, theirs, samples)
        ):
            return str(name)
    return ""


def _scale_of_attention(calls: Sequence[_Played]) -> float | None:
    """That of a fused operator, or else the number that multiplies a batched product at once."""
    for earlier, (call, _, given) in zip([None, *calls], calls, strict=False):
        if {"query", "scale"} <= given.keys():
            return float(given["scale"] or given["query"].shape[-1] ** -0.5)
        is_scaling = call.name in ("mul", "div") and isinstance(given["other"], int | float) and given["other"]
        if is_scaling and earlier and earlier.call.name == "bmm":
            return float(given["other"] ** (1 if call.name == "mul" else -1))
    return None


def _keys_seen(played: _Played) -> torch.Tensor | None:
    given = played.values
    if "softmax" in played.call.name and "self" in given:
        return given["self"] > _MASKED  # type: ignore[no-any-return]
    if not {"query", "key", "is_causal"} <= given.keys():
        return None
    seen = given["query"].new_ones((*given["query"].shape[:-1], given["key"].shape[-2]), dtype=torch.bool)
    mask = given.get("attn_mask", given.get("attn_bias"))
    seen = seen if mask is None else seen & _visible(mask)
    return seen.tril() if given["is_causal"] else seen  # type: ignore[no-any-return]


def _calls_behind(
    observation: Observation, agreeing: list[Observation], trace: Trace, constants: Constants
) -> list[_Played]:
    """The calls that computed it from values that both runs agree on, with their exact arguments."""
    settled = {each.tensor.block: each.position for each in agreeing if each.bit < observation.bit}
    wanted, positions = {observation.tensor.block}, list[int]()
    for position in reversed(range(observation.position)):
        call = trace.calls[position]
        made = wanted.intersection([*call.written, *(each.block for each in call.outputs.values())])
        if any(position >= settled.get(block, 0) for block in made):
            # A mask is named where it is used, and not followed back to the comparisons that made it.
            wanted.update(each.block for each in call.inputs if each.block.dtype != torch.bool)
            positions.append(position)
    chosen = {trace.calls[position] for position in positions[:_MOST_CALLS]}
    run, played = ExactRun(trace, constants), list[_Played]()
    for event in takewhile(lambda _: chosen, run.events):
        if isinstance(event, TracedCall) and event in chosen:
            chosen.remove(call := event)
            arguments = call.defaults | dict(zip(call.defaults, call.args, strict=False)) | call.kwargs
            values = mapped(mapped(arguments, run.memory.read, TracedTensor), torch.Tensor.clone)
            is_lost = any(run.memory.loss_of(each) for each in call.inputs)
            played += [] if is_lost else [_Played(call, arguments, values)]
    return played


def _differing(
    left: _Played, right: _Played, constants: Constants, samples: Sequence[int] | None, least: float
) -> DifferingArgument | None:
    """A tensor counts only if it differs by more than `least`."""
    shapes = [[x.shape for x in each.call.outputs.values()] for each in (left, right)]
    has_other_size = not traced_in(left.arguments) and shapes[0] != shapes[1]
    numbers, tensors = [], []
    for name in left.values | right.values:
        ours, theirs = left.values.get(name), right.values.get(name)
        if name in _NOT_COMPARED or (name in _SIZES and has_other_size):
            continue
        if not tensors_in([ours, theirs]):
            if ours != theirs and not (_is_mask(ours) and _is_mask(theirs)):
                numbers.append(DifferingArgument("constant", name, (ours, theirs)))
        elif _is_mask(ours) and _is_mask(theirs):
            if _distance(_visible(ours), _visible(theirs), samples):
                tensors.append(DifferingArgument("mask", name))
        elif least < math.inf and (relative := _distance(ours, theirs, samples) or 0) > least:
            blocks = [x.block for each in (left, right) for x in traced_in(each.arguments.get(name))]
            if not any(block.name and block in constants.derived for block in blocks):
                weight = next((block.name for block in blocks if block.name), None)
                tensors.append(DifferingArgument("weight" if weight else "input", weight or name, relative=relative))
    # A tensor may differ because of a constant, and not the other way round.
    return next(iter(numbers + tensors), None)


def _distance(left: Any, right: Any, samples: Sequence[int] | None) -> float | None:
    """0 if they agree where both have values, and None if they cannot be lined up."""
    if not isinstance(left, torch.Tensor) or not isinstance(right, torch.Tensor):
        return None
    small, large = sorted([left, right.to(left.device)], key=torch.Tensor.numel)
    cut = line_up(small, [large], 0, samples, EXACTLY)
    if cut is None:
        return None
    return distance(small, cut([large])) if mean_gap(small, cut([large])) > EXACTLY else 0.0


def _is_mask(value: Any) -> bool:
    if isinstance(value, torch.Tensor) and value.numel():
        return value.dtype == torch.bool or (value.is_floating_point() and bool(value.double().min() <= _MASKED))
    return isinstance(value, float) and value <= _MASKED


def _visible(mask: Any) -> Any:
    return mask if mask.dtype == torch.bool else mask > _MASKED
