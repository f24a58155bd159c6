"""The mistakes that are particular to a softmax and to attention: which keys a query sees, and whose keys they are."""

import math
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

from gemmrepro.judge.places import ranges
from gemmrepro.references.changes import HIDES, TILES, KnownChange, Replacements, ends, fixed, is_among, paddings
from gemmrepro.references.graph import Node
from gemmrepro.references.inquiry import OutputInquiry
from gemmrepro.references.lines import described
from gemmrepro.references.memory import leaf
from gemmrepro.references.operators import REARRANGING, SOFTMAXES, is_pointwise, source

aten = torch.ops.aten
Tensor = torch.Tensor


class Mask(NamedTuple):
    step: Node  # that applies it
    given: Node  # the input of that step which is the mask
    visible: Tensor


class Softmax(NamedTuple):
    node: Node  # the operator, or the exponential of one that is written out
    scores: Node
    axis: int
    is_attention: bool  # its scores come from a product, and it runs along their last axis
    masks: list[Mask]

    @property
    def visible(self) -> Tensor | None:
        """Queries x keys, after any leading axes."""
        if not self.masks:
            return None
        visible = reduce(torch.logical_and, (mask.visible for mask in self.masks))
        return visible.expand(*visible.shape[:-2], *self.scores.shape[-2:])


def softmaxes_in(inquiry: OutputInquiry) -> list[Softmax]:
    found: list[Softmax] = []
    for node in inquiry.steps:
        if node.kind in SOFTMAXES | {"_log_softmax"} and node.shape:
            scores, axis = node.args[0], node.args[1] % len(node.shape)
        elif node.kind == "exp" and node.inputs[0].kind == "sub" and node.inputs[0].inputs[0].shape == node.shape:
            scores, axis = node.inputs[0].inputs[0], len(node.shape) - 1
        else:
            continue
        chain = _chain_to_product(scores)
        is_attention = bool(chain) and axis == len(node.shape) - 1 >= 1 and node.kind != "_log_softmax"
        masks = [mask for step in chain if is_attention and (mask := _mask_of(step, inquiry))]
        if all(scores is not each.scores for each in found) and (is_attention or node.kind != "exp"):
            found.append(Softmax(node, scores, axis, is_attention, masks))
    return found


def _chain_to_product(node: Node) -> list[Node]:
    """The elementwise steps from a product to this node, and that product. Empty if there is none."""
    if source(node).kind in ("mm", "bmm", "mv"):
        return [node]
    if is_pointwise(node.op) or node.kind in REARRANGING:
        for each in node.inputs:
            if each.is_float and each.size == node.size and (chain := _chain_to_product(each)):
                return [node, *chain]
    return []


def _mask_of(step: Node, inquiry: OutputInquiry) -> Mask | None:
    def hides(value: Any) -> bool:
        is_constant = not isinstance(value, Node) or value.size == 1 or source(value).kind == "full"
        if isinstance(value, Node) and is_constant:
            value = source(value).args[1] if source(value).kind == "full" else inquiry.whole(value).item()
        return is_constant and value <= HIDES

    kind, args = step.kind, step.args
    if kind == "masked_fill" and hides(args[2]):
        return Mask(step, args[1], ~inquiry.whole(args[1]))
    if kind == "where" and (hides(args[1]) or hides(args[2])):
        return Mask(step, args[0], inquiry.whole(args[0]) ^ hides(args[1]))
    if kind == "add" and len(step.inputs) == 2:
        added = next((each for each in step.inputs if not _chain_to_product(each)), None)
        if added and not (visible := inquiry.whole(added) > HIDES).all():
            return Mask(step, added, visible)
    return None


def attention_changes(inquiry: OutputInquiry) -> Iterator[KnownChange]:
    device, softmaxes = inquiry.out.device, softmaxes_in(inquiry)
    # A reference that loops over heads or sequences has many, and one kernel makes its mistake in all of them.
    by_line: dict[Any, list[Softmax]] = {}
    for softmax in softmaxes:
        by_line.setdefault(softmax.node.line, []).append(softmax)
    for alike in by_line.values():
        if alike[0].is_attention:
            yield from _other_keys(alike, device)
        if alike[0].node.kind != "exp":
            yield from _other_total(alike, device)
    if any(each.is_attention for each in softmaxes):
        yield from _other_heads(inquiry.steps)
        yield from _stale_values(inquiry.steps, softmaxes, device)


# ---- Which keys a query sees


class _Variant(NamedTuple):
    how: str  # what it does to the keys of every query
    seen: Tensor
    number: int = 0  # among those of its kind: which mask is left out, or which keys are lost


def _shifted(visible: Tensor, by: int) -> Tensor:
    """Each query sees the keys that lie so many places later. What comes in at the start repeats the first key."""
    keys = visible.shape[-1]
    index = torch.arange(keys, device=visible.device) - by
    return visible[..., index.clamp(0, keys - 1)] & (index < keys)


def _ends_at(visible: Tensor, diagonal: Tensor) -> bool:
    """Whether it is a causal mask, in which each query's last key is that of the diagonal. Some may be padding too."""
    past = torch.arange(visible.shape[-1], device=visible.device) - diagonal
    # Padding alone can touch the diagonal too, but at only one query.
    on_diagonal = int((visible & (past == 0)).any(-1).sum(-1).max())
    return on_diagonal >= min(2, visible.shape[-2]) and not (visible & (past > 0)).any()


def _variants(visible: Tensor, masks: list[Mask]) -> Iterator[_Variant]:
    queries, keys = visible.shape[-2:]
    index = torch.arange(keys, device=visible.device)
    query = torch.arange(queries, device=visible.device)[:, None]
    later, earlier = _shifted(visible, 1), _shifted(visible, -1)
    yield _Variant("one-later", visible | later)
    yield _Variant("one-earlier", visible | earlier)
    yield _Variant("not-latest", visible & (earlier | (index == keys - 1) & (query < queries - 1)))
    yield _Variant("not-earliest", visible & later)
    if masks and _ends_at(visible, query):
        yield _Variant("last-key", _shifted(visible, keys - queries))
    elif masks and _ends_at(visible, query + keys - queries):
        yield _Variant("first-key", _shifted(visible, queries - keys))
    yield _Variant("no-mask", torch.ones_like(visible))
    yield _Variant("no-window", visible.flip(-1).cummax(-1).values.flip(-1))
    yield _Variant("not-causal", visible.cummax(-1).values)
    yield _Variant("causal", visible & (index <= query + max(keys - queries, 0)))
    for mask in masks if len(masks) > 1 else ():
        others = (each.visible for each in masks if each is not mask)
        yield _Variant("mask", reduce(torch.logical_and, others).expand(visible.shape), masks.index(mask))
    for number, (first, last) in enumerate(ends(keys)):
        yield _Variant("lost", visible & ((index < first) | (index > last)), number)


def _other_keys(alike: list[Softmax], device: torch.device) -> Iterator[KnownChange]:
    changes: dict[tuple[str, int], tuple[dict[Node, Any], dict[str, Any]]] = {}
    for softmax in alike:
        visible = softmax.visible
        if visible is None:
            visible = torch.ones(softmax.scores.shape[-2:], dtype=torch.bool, device=device)
        for variant in _variants(visible, softmax.masks):
            if not torch.equal(variant.seen, visible):
                if (variant.how, variant.number) not in changes:
                    changes[variant.how, variant.number] = {}, _keys_described(softmax, variant, visible)
                changes[variant.how, variant.number][0].update(_seeing(softmax, variant.seen))
    for replacements, fields in changes.values():
        yield fixed("other-keys", replacements, **fields)


def _seeing(softmax: Softmax, seen: Tensor) -> Replacements:
    """The masks themselves change, since a backward pass uses them too."""
    replacements: dict[Node, Any] = {}
    for mask in softmax.masks:
        opened = seen & ~mask.visible
        shape = tuple(torch.broadcast_shapes(opened.shape, mask.given.shape))  # type: ignore[no-untyped-call]
        replacements[mask.given] = partial(_opened, leaf(opened), shape)
    hidden = leaf(~seen)
    replacements[softmax.scores] = lambda node: node.then(aten.masked_fill.Scalar, hidden, -math.inf)
    if softmax.node.kind in SOFTMAXES:  # kernels give zeros for a query that sees no key
        replacements[softmax.node] = lambda node: node.args[0].then(aten._safe_softmax.default, softmax.axis)
    return replacements


def _opened(where: Node, shape: tuple[int, ...], mask: Node) -> Node:
    if not mask.is_float:
        return Node(aten.logical_xor.default, (mask, where), {}, shape, mask.dtype, mask)
    spread = Node(aten.expand.default, (mask, list(shape)), {}, shape, mask.dtype, mask)
    return spread.then(aten.masked_fill.Scalar, where, 0)


def _keys_described(softmax: Softmax, variant: _Variant, visible: Tensor) -> dict[str, Any]:
    queries, keys = visible.shape[-2:]
    visible, seen = visible.reshape(-1, queries, keys), variant.seen.reshape(-1, queries, keys)
    differs = seen != visible
    affected = differs.any(2)
    sequence, query = affected.nonzero()[0].tolist()
    step = softmax.masks[variant.number if variant.how == "mask" else 0].step if softmax.masks else softmax.node
    return {
        "how": variant.how,
        "step": described(step),
        "queries": ranges_of(affected.any(0)),
        "keys": ranges_of(differs.any(1).any(0)),
        "query": query,
        "extra": ranges_of((seen & ~visible)[sequence, query]),
        "missed": ranges_of((visible & ~seen)[sequence, query]),
        "window": int(visible.sum(2).max()),
        "lengths": [queries, keys],
    }


def ranges_of(hit: Tensor) -> list[list[int]]:
    return ranges(hit.cpu().numpy()) if hit.any() else []


# ---- What a softmax's sum holds


def _other_total(alike: list[Softmax], device: torch.device) -> Iterator[KnownChange]:
    """A softmax that is written out has a sum of its own, which changes.py tries."""
    first = alike[0]
    length = first.scores.shape[first.axis]
    alike = [each for each in alike if each.scores.shape[each.axis] == length]
    fields = {"step": described(first.node), "terms": length, "is_attention": first.is_attention}

    def with_total(lost: Node | None, phantoms: float) -> Replacements:
        return {each.node: partial(_renormalised, each.axis, lost, phantoms) for each in alike}

    yield KnownChange("phantom-terms", fields, partial(with_total, None), 0.0, True, paddings(length))
    for lost in ends(length):
        mask = is_among(lost, first.scores.shape, first.axis, device)
        yield fixed("terms-lost", with_total(mask, 0), step=fields["step"], lost=list(lost), terms=length)


def _renormalised(axis: int, lost: Node | None, phantoms: float, node: Node) -> Node:
    """A softmax whose sum lacks the `lost` terms, and has so many more that each score 0."""
    scores: Node = node.args[0]
    shape = (*scores.shape[:axis], 1, *scores.shape[axis + 1 :])
    kept = scores.then(aten.masked_fill.Scalar, lost, -math.inf) if lost else scores
    total = Node(aten.logsumexp.default, (kept, [axis], True), {}, shape, node.dtype, node)
    if phantoms:
        more = total.then(aten.neg.default).then(aten.exp.default).then(aten.mul.Tensor, phantoms)
        total = total.then(aten.add.Tensor, more.then(aten.log1p.default))
    logarithm = scores.then(aten.sub.Tensor, total)
    return logarithm if node.kind == "_log_softmax" else logarithm.then(aten.exp.default)


# ---- Whose keys and values they are


def _other_heads(steps: list[Node]) -> Iterator[KnownChange]:
    """Heads are shared by spreading an axis and joining it to its neighbour. The usual slip joins the other way."""
    replacements, fields = {}, {}
    for node in steps:
        spread = node.inputs[0] if node.kind == "reshape" else node
        spread = spread.inputs[0] if spread.kind == "clone" else spread
        if node.kind == "reshape" and spread.kind == "expand" and len(spread.shape) == len(node.shape) + 1:
            before = spread.inputs[0].shape
            grown = [axis for axis in range(1, len(before)) if before[axis] != spread.shape[axis]]
            if len(before) == len(spread.shape) and len(grown) == 1 and spread.shape[grown[0] - 1] > 1:
                replacements[node] = partial(_joined_the_other_way, grown[0])
                fields = {"step": described(node), "group": spread.shape[grown[0]], "count": spread.shape[grown[0] - 1]}
    if replacements:
        yield fixed("other-heads", replacements, **fields)


def _joined_the_other_way(axis: int, node: Node) -> Node:
    spread, shape = node.args[0], list(node.args[0].shape)
    shape[axis - 1], shape[axis] = shape[axis], shape[axis - 1]
    turned = Node(aten.transpose.int, (spread, axis - 1, axis), {}, shape, spread.dtype, node)
    return node.with_args([turned, *node.args[1:]])


def _stale_values(steps: list[Node], softmaxes: list[Softmax], device: torch.device) -> Iterator[KnownChange]:
    """A pipeline that waits too briefly multiplies the last tile's weights by the values of the tile before."""
    weights = {each.node for each in softmaxes}
    node = next((each for each in steps if each.kind in ("mm", "bmm") and source(each.args[0]) in weights), None)
    keys = node.args[0].shape[-1] if node else 0
    for tile in TILES[1:]:
        if node and keys > tile:
            first = (keys - 1) // tile * tile
            index = torch.arange(keys, device=device)
            stale = partial(_with_values_at, leaf(index - tile * (index >= first)))
            yield fixed("stale-values", {node: stale}, step=described(node), keys=[[first, keys - 1]], tile=tile)


def _with_values_at(index: Node, node: Node) -> Node:
    return node.with_args([node.args[0], node.args[1].then(aten.index_select.default, -2, index)])


def blind_queries(inquiry: OutputInquiry) -> tuple[list[list[int]], int]:
    """Those that see no key, and how many queries there are in all."""
    for softmax in softmaxes_in(inquiry):
        if (visible := softmax.visible) is not None and (blind := ~visible.any(-1)).any():
            return ranges_of(blind.reshape(-1, blind.shape[-1]).any(0)), blind.shape[-1]
    return [], 0
