"""The mistakes that kernels are known to make, each as a change of the reference's graph.

None of them knows what the reference computes. attention.py and misreadings.py have the others.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from gemmrepro.references.graph import Node, name_of_op, steps_to
from gemmrepro.references.lines import described, format_name
from gemmrepro.references.memory import leaf
from gemmrepro.references.operators import (
    REDUCTIONS,
    computes,
    is_pointwise,
    source,
    terms,
)
from gemmrepro.references.roundings import held_in

aten = torch.ops.aten


def _relu_backward(upstream: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return upstream * (x > 0)


TILES = (8, 16, 32, 64, 128)  # the lengths in which kernels take a long axis
_TILES_OF_SCANS = [2**bits for bits in range(4, 14)]
HIDES = -1e4  # a score that is set to this, or has it added, is masked
_MOST_USES = 8  # of a constant, that are tried one by one
_NEUTRAL = {"mul": 1, "div": 1, "add": 0, "sub": 0, "pow": 1}
_ACTIVATIONS: dict[str, tuple[Any, Any, dict[str, str]]] = {  # the operator, its backward one, and their keywords
    "GELU": (aten.gelu.default, aten.gelu_backward.default, {}),
    "GELU's tanh approximation": (aten.gelu.default, aten.gelu_backward.default, {"approximate": "tanh"}),
    "SiLU": (aten.silu.default, aten.silu_backward.default, {}),
    "ReLU": (aten.relu.default, _relu_backward, {}),
}

# For some nodes, what to make of the same call on its changed inputs.
Replacements = Mapping[Node, Callable[[Node], Node]]


class KnownChange(NamedTuple):
    code: str  # of the reason that describes it
    fields: dict[str, Any]
    replacements: Callable[[float], Replacements]  # given the value of its parameter, if it has one
    own: float | None = None  # that parameter's value in the reference. It is fitted, and reported as `used`
    is_count: bool = False  # the parameter is a whole number
    usual: tuple[float, ...] = ()  # values of the parameter that a kernel is likely to have


def fixed(code: str, replacements: Replacements, **fields: Any) -> KnownChange:
    return KnownChange(code, fields, lambda _: replacements)


def known_changes(steps: list[Node], formats: list[torch.dtype], device: torch.device) -> Iterator[KnownChange]:
    """A kernel may hold a constant in any of the `formats`."""
    sites: dict[Any, list[Node]] = {}
    for node in steps:
        if node.is_float:
            sites.setdefault((node.line, node.op, tuple(each.kind for each in node.inputs)), []).append(node)
    yield from _constants(steps, formats)
    for nodes in sites.values():
        yield from _left_out(nodes)
        yield from _lost_terms(nodes, device)
        yield from _other_divisor(nodes)
        yield from _phantom_terms(nodes)
        yield from _lost_carry(nodes)
    yield from _other_activations(steps)
    for node in steps:
        if node.kind == "convolution" and any(node.args[4]) and not node.args[6]:
            yield from _other_padding(node)
    for nodes in sites.values():
        yield from _scaled_addends(nodes)


def other_gain(output: Node) -> KnownChange:
    def times(factor: float) -> Replacements:
        return {output: lambda node: node.then(aten.mul.Tensor, factor)}

    return KnownChange("output-scaled", {}, times, 1.0, usual=(2, 1 / 2, -1, 1 / math.log(2)))


def _constants(steps: list[Node], formats: list[torch.dtype]) -> Iterator[KnownChange]:
    """A constant that the reference uses twice, as a backward pass does, changes in both places."""
    uses: dict[float, dict[Node, int]] = {}
    for node in filter(computes, steps):
        for place, value in enumerate(node.args):
            is_number = type(value) is float or (type(value) is int and node.kind in _NEUTRAL)
            is_exponent = node.kind == "pow" and place == 1
            if is_number and not is_exponent and math.isfinite(value) and value:
                uses.setdefault(value, {})[node] = place
    # Layers that are alike have the same constant, and the kernel may have another in only one of them.
    groups = list(uses.items())
    for value, places in uses.items():
        if 1 < len(places) <= _MOST_USES and not any(node.line and node.line.is_backward for node in places):
            groups += [(value, {node: place}) for node, place in places.items()]
    for value, places in groups:
        first = next(iter(places))
        neutral = _NEUTRAL.get(first.kind)
        usual = (*([neutral] if neutral is not None else []), value * 10, value / 10, value * 2, value / 2)
        for dtype in formats:
            if (held := held_in(value, dtype)) != value:
                yield fixed(
                    "rounds-constant", _with_constant(places, held), step=described(first), format=format_name(dtype)
                )
        fields = {"step": described(first), "value": value, "neutral": neutral}
        yield KnownChange("other-constant", fields, partial(_with_constant, places), float(value), usual=usual)
    for node in steps:
        if node.kind in ("rsqrt", "sqrt") and (added := node.inputs[0]).kind == "add" and len(added.inputs) == 1:
            yield fixed("outside-root", {node: partial(_outside_root, added.args[1])}, step=described(added))


def _with_constant(places: dict[Node, int], value: float) -> Replacements:
    def replaced(place: int, node: Node) -> Node:
        return node.with_args([*node.args[:place], value, *node.args[place + 1 :]])

    return {node: partial(replaced, place) for node, place in places.items()}


def _outside_root(epsilon: float, node: Node) -> Node:
    root = node.inputs[0].inputs[0].then(aten.sqrt.default).then(aten.add.Tensor, epsilon)
    return root.then(aten.reciprocal.default) if node.kind == "rsqrt" else root


def _left_out(nodes: list[Node]) -> Iterator[KnownChange]:
    first = nodes[0]
    if first.kind in ("index_add", "scatter_add", "index_put"):  # as one turn of a loop over experts is
        yield from (
            fixed("step-left-out", {node: partial(_input, 0)}, step=described(node)) for node in {first, nodes[-1]}
        )
    is_step = is_pointwise(first.op) and (computes(first) or first.kind in ("relu", "clamp", "clamp_min", "hardtanh"))
    has_constant = first.kind in _NEUTRAL and len(first.inputs) == 1  # which is fitted, and may come out neutral
    for place, kept in enumerate(first.inputs if is_step and not has_constant else ()):
        is_alike = all(node.inputs[place].shape == node.shape for node in nodes)
        if is_alike and kept.is_float and (place == 0 or first.kind in ("add", "mul")):
            yield fixed("step-left-out", dict.fromkeys(nodes, partial(_input, place)), step=described(first))


def _input(place: int, node: Node) -> Node:
    return node.inputs[place]


def _other_activations(steps: list[Node]) -> Iterator[KnownChange]:
    nodes = [node for node in steps if node.kind.removesuffix("_backward") in ("gelu", "silu", "relu")]
    for used, (forward, backward, keywords) in _ACTIVATIONS.items():
        if nodes and (nodes[0].kind.removesuffix("_backward"), nodes[0].kwargs) != (name_of_op(forward), keywords):
            ops = {node: backward if "backward" in node.kind else forward for node in nodes}
            replacements = {node: partial(_as_other, op, keywords) for node, op in ops.items()}
            yield fixed("other-function", replacements, step=described(nodes[0]), used=used)


def _as_other(op: Any, keywords: dict[str, str], node: Node) -> Node:
    return Node(op, node.args, keywords, node.shape, node.dtype, node)


def ends(length: int) -> list[tuple[int, int]]:
    """The ranges [first, last] that a kernel loses if it mishandles the start or the end of a loop over so many."""
    counts = {1, TILES[0], *(length % tile or tile for tile in TILES)}
    return [(length - count, length - 1) for count in sorted(counts) if count < length] + [(0, 0)] * (length > 1)


def paddings(length: int) -> tuple[int, ...]:
    """The lanes past the end that a kernel has, if it pads so many to whole tiles or to a power of two."""
    padded = [1 << (length - 1).bit_length(), *(-(-length // tile) * tile for tile in (*TILES, 256))]
    return tuple(dict.fromkeys(each - length for each in padded if each > length))


def is_among(lost: tuple[int, int], shape: tuple[int, ...], axis: int, device: torch.device) -> Node:
    """A mask for a tensor of that shape."""
    index = torch.arange(shape[axis], device=device).view(-1, *[1] * (len(shape) - axis % len(shape) - 1))
    return leaf((index >= lost[0]) & (index <= lost[1]))


def _summed(node: Node) -> tuple[int, int] | None:
    """The argument whose elements a sum or a product adds up, and the axis along which it does."""
    kind = node.kind
    if kind in ("mm", "bmm", "mv", "dot"):
        return 0, -1
    if kind == "convolution" and not node.args[6]:
        return 1, 1
    if kind in ("sum", "mean", "logsumexp") and len(node.args) > 1 and node.args[1]:
        return 0, max(node.args[1], key=lambda axis: node.args[0].shape[axis])
    return None


def _lost_terms(nodes: list[Node], device: torch.device) -> Iterator[KnownChange]:
    """In a loop, only the last turn loses them, and then every turn does."""
    for some in [nodes[-1:], nodes] if len(nodes) > 1 else [nodes]:
        if summed := _summed(some[-1]):
            place, axis = summed
            length = some[-1].args[place].shape[axis]
            alike = [node for node in some if node.args[place].shape[axis] == length]
            for lost in ends(length):
                replacements = dict.fromkeys(alike, partial(_without_terms, place, axis, lost, device))
                yield fixed("terms-lost", replacements, step=described(some[-1]), lost=list(lost), terms=length)


def _without_terms(place: int, axis: int, lost: tuple[int, int], device: torch.device, node: Node) -> Node:
    args = list(node.args)
    nothing = -math.inf if node.kind == "logsumexp" else 0
    args[place] = args[place].then(aten.masked_fill.Scalar, is_among(lost, args[place].shape, axis, device), nothing)
    return node.with_args(args)


def _lost_carry(nodes: list[Node]) -> Iterator[KnownChange]:
    def restarted(tile: int, node: Node) -> Node:
        return node.inputs[0].then(_sums_in_tiles, node.args[1], tile)

    first = nodes[0]
    for tile in _TILES_OF_SCANS if first.kind == "cumsum" and first.shape else ():
        if tile < first.shape[first.args[1]]:
            yield fixed("lost-carry", dict.fromkeys(nodes, partial(restarted, tile)), step=described(first), tile=tile)


def _sums_in_tiles(x: torch.Tensor, axis: int, tile: int) -> torch.Tensor:
    return torch.cat([part.cumsum(axis) for part in torch.split(x, tile, axis)], axis)


def _other_divisor(nodes: list[Node]) -> Iterator[KnownChange]:
    if nodes[0].kind in ("mean", "var"):
        count = terms(nodes[0])
        if nodes[0].kind == "var":
            count -= 1 if nodes[0].kwargs.get("correction") is None else nodes[0].kwargs["correction"]
        usual = tuple(count + more for more in (-1, 1, *paddings(count)) if count + more)

        def divided_by(used: float) -> Replacements:
            return dict.fromkeys(nodes, lambda node: node.then(aten.mul.Tensor, count / used if used else math.inf))

        yield KnownChange(
            "other-divisor", {"step": described(nodes[0]), "value": count}, divided_by, count, True, usual
        )


def _phantom_terms(nodes: list[Node]) -> Iterator[KnownChange]:
    """Lanes past the end are loaded as zeros, which is harmless unless a step such as x - mean comes before the sum."""
    first = nodes[0]
    if first.kind not in ("sum", "mean") or not is_pointwise(first.args[0].op) or not first.args[0].shape:
        return
    length = terms(first)

    def at_zero(node: Node, shape: tuple[int, ...]) -> Node:
        if node.shape != shape or not node.is_float:
            return node
        if node.kind in ("masked_fill", "where", "widened") or not is_pointwise(node.op):
            return node.then(torch.zeros_like)
        return node.with_inputs(lambda each: at_zero(each, shape))

    def with_more(count: float, node: Node) -> Node:
        padding = node.with_args([at_zero(node.args[0], node.args[0].shape), *node.args[1:]])
        return node.then(aten.add.Tensor, padding.then(aten.mul.Tensor, count / length))

    is_attention = first.args[0].kind == "exp" and any(each.kind == "bmm" for each in steps_to([first]))
    fields = {"step": described(first), "terms": length, "is_attention": is_attention}
    if any(each.kind in ("sub", "exp") for each in (first.args[0], *first.args[0].inputs)):
        yield KnownChange(
            "phantom-terms",
            fields,
            lambda count: dict.fromkeys(nodes, partial(with_more, count)),
            0.0,
            True,
            paddings(length),
        )


def _scaled_addends(nodes: list[Node]) -> Iterator[KnownChange]:
    def scaled(place: int, factor: float) -> Replacements:
        def replaced(node: Node) -> Node:
            args = list(node.args)
            args[place] = args[place].then(scaled_unless_masked, factor)
            return node.with_args(args)

        return dict.fromkeys(nodes, replaced)

    if nodes[0].kind in ("add", "sub") and len(nodes[0].inputs) == 2:
        for place, addend in enumerate(nodes[0].inputs):
            if source(addend).line and source(addend).kind not in REDUCTIONS:
                yield KnownChange(
                    "result-scaled", {"step": described(source(addend))}, partial(scaled, place), 1.0, usual=(0, 2, -1)
                )


def scaled_unless_masked(x: torch.Tensor, factor: float) -> torch.Tensor:
    """A bias and a mask are often one tensor."""
    return x.where(x <= HIDES, x * factor)


def _other_padding(convolution: Node) -> Iterator[KnownChange]:
    def padded(mode: str, node: Node) -> Node:
        x, padding = node.args[0], node.args[4] * (len(node.shape) - 2 if len(node.args[4]) == 1 else 1)
        shape = (*x.shape[:2], *(size + 2 * each for size, each in zip(x.shape[2:], padding, strict=True)))
        sides = tuple(each for each in reversed(padding) for _ in "ab")
        wider = Node(torch.nn.functional.pad, (x, sides, mode), {}, shape, x.dtype, node)
        return node.with_args([wider, *node.args[1:4], [0] * len(padding), *node.args[5:]])

    if max(convolution.args[4]) < min(convolution.args[0].shape[2:]):
        for mode in ("circular", "reflect", "replicate"):
            yield fixed("other-padding", {convolution: partial(padded, mode)}, step=described(convolution), mode=mode)
