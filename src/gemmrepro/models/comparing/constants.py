"""The weights, buffers and inputs of two runs: which are the same, and which may be another's values rounded."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from gemmrepro.models.comparing.store import TensorStore
from gemmrepro.models.comparing.trace import Block

_PIECE = 1 << 20  # elements at a time


@dataclass
class Constants:
    # Where one run has the other's values in a narrower format, both are played with the narrower ones.
    narrowed: dict[Block, torch.dtype] = field(default_factory=dict)
    # Two formats, such as fp16 and bf16, may each hold a rounding of the same values. The coarser then stands for both.
    stand_ins: dict[Block, Block] = field(default_factory=dict)
    # These may have been computed from the other run's and then rounded, as a merged weight or a filled cache was.
    derived: set[Block] = field(default_factory=set)
    changed: set[Block] = field(default_factory=set)  # weights that rounding does not excuse
    # Where one run has a module folded into the one before it, the value between the two: its kind, and the module.
    folded_away: set[tuple[str, str]] = field(default_factory=set)


def match_constants(store: TensorStore, left: Sequence[Block], right: Sequence[Block]) -> Constants:
    found, prints = Constants(), _Fingerprints(store)
    contents = [{block.given.content.hash for block in side if block.given} for side in (left, right)]
    common = contents[0] & contents[1]
    matched = {block for block in (*left, *right) if block.given and block.given.content.hash in common}
    for ours, theirs in (left, right), (right, left):
        others: dict[tuple[int, torch.dtype], list[Block]] = {}
        for block in theirs:
            others.setdefault((block.size, block.dtype), []).append(block)
        formats = [dtype for dtype in {block.dtype for block in theirs} if _is_rounding_format(dtype)]
        for block in (block for block in ours if block.given and block.given.content.hash not in common):
            may_round_to = [
                x for x in formats if _is_rounding_format(block.dtype) and x.itemsize <= block.dtype.itemsize
            ]
            for dtype in dict.fromkeys([block.dtype, *may_round_to]):
                alike = others.get((block.size, dtype), [])
                if partners := [x for x in alike if prints.of(x, dtype) == prints.of(block, dtype)]:
                    matched.update([block, *partners])
                    found.narrowed |= {block: dtype} if dtype != block.dtype else {}
                    break
    for pair in itertools.product(*([block for block in side if block not in matched] for side in (left, right))):
        if matched.isdisjoint(pair) and _may_have_one_source(store, *pair):
            fine, coarse = sorted(pair, key=lambda block: torch.finfo(block.dtype).eps)
            found.stand_ins[fine] = coarse
            matched.update(pair)
    unmatched = [[block for block in side if block not in matched] for side in (left, right)]
    for layer, absorbed in (*_folds(left, right, unmatched[1]), *_folds(right, left, unmatched[0])):
        found.folded_away |= {("output", layer), ("input", absorbed)}
    _sort_unmatched(found, [*unmatched[0], *unmatched[1]], (left, right))
    return found


def _may_have_one_source(store: TensorStore, left: Block, right: Block) -> bool:
    if (left.name, left.size) != (right.name, right.size) or left.dtype == right.dtype:
        return False
    if not (left.given and right.given and _is_rounding_format(left.dtype) and _is_rounding_format(right.dtype)):
        return False
    formats = torch.finfo(left.dtype), torch.finfo(right.dtype)
    ours, theirs = (store.load(kept, left.device).double() for kept in (left.given, right.given))
    # Each is within half a step of the source, which may itself be a little larger than either.
    relative, absolute = sum(x.eps / (2 - x.eps) for x in formats), sum(x.tiny * x.eps for x in formats)
    return bool(((ours - theirs).abs() <= torch.maximum(ours.abs(), theirs.abs()) * relative + absolute).all())


def _folds(ours: Sequence[Block], theirs: Sequence[Block], unmatched: Sequence[Block]) -> Iterator[tuple[str, str]]:
    """Each layer that has other weights in their run, with the next one, if that has weights only in ours."""
    layers, their_layers, changed = (
        dict.fromkeys(module_of(block.name) for block in blocks if block.name) for blocks in (ours, theirs, unmatched)
    )
    for layer, following in itertools.pairwise(layers):
        if layer in changed and following not in their_layers and not _is_within(following, layer):
            yield layer, following


def _sort_unmatched(found: Constants, unmatched: list[Block], sides: Sequence[Sequence[Block]]) -> None:
    """A weight that differs from its namesake was changed, unless its layer has others that may be merged into it."""
    names = [{block.name for block in side} for side in sides]
    alone = [block for block in unmatched if block.name and block.name not in names[0] & names[1]]
    quantised = [module_of(block.name) for block in unmatched if _is_quantised(block)]
    for block in unmatched:
        layer = module_of(block.name)
        has_namesake = bool(block.name) and block not in alone
        is_merged = ("output", layer) in found.folded_away or any(
            _is_within(other.name, layer) and other.dtype.is_floating_point for other in alone
        )
        if block.name and (layer in quantised or (has_namesake and not is_merged)):
            found.changed.add(block)
        elif _is_rounding_format(block.dtype):
            found.derived.add(block)


def module_of(name: str) -> str:
    """The parts of a quantised weight are named after it, as `fc.weight.scale` is."""
    return f".{name}".partition(".weight.")[0].lstrip(".") if ".weight." in f".{name}" else name.rpartition(".")[0]


def _is_within(name: str, module: str) -> bool:
    return not module or f"{name}.".startswith(f"{module}.")


def _is_quantised(block: Block) -> bool:
    is_codes = not block.dtype.is_floating_point and block.dtype not in (torch.bool, torch.int64)
    return bool(block.name) and (is_codes or (block.dtype.is_floating_point and block.dtype.itemsize == 1))


def _is_rounding_format(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


class _Fingerprints:
    """They do not depend on the order of the values, so a weight keeps its own when it is stored channels last."""

    def __init__(self, store: TensorStore) -> None:
        self._store = store
        self._known: dict[tuple[str, torch.dtype], int] = {}

    def of(self, block: Block, dtype: torch.dtype) -> int:
        assert block.given
        key = block.given.content.hash, dtype
        if key not in self._known:
            values = self._store.load(block.given, block.device)
            self._known[key] = sum(_mixed(piece.to(dtype)) for piece in torch.split(values, _PIECE)) % 2**64
        return self._known[key]


def _mixed(values: torch.Tensor) -> int:
    words = values.view({1: torch.int8, 2: torch.int16, 4: torch.int32}.get(values.element_size(), torch.int64)).long()
    words = words * 0x2545F4914F6CDD1D
    return int((words ^ words >> 29).square_().sum())
