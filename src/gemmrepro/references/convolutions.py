"""Convolutions in a graph. On a CPU, those in fp64 copy each input once for every tap, for the whole batch at once."""

import math
from typing import Any

import torch

from gemmrepro.references.graph import Node

_MOST_COPIES = 1 << 25  # elements, which are 256 MiB


def is_gradient_of_filters(node: Node) -> bool:
    """Of a weight with several taps, which Winograd's algorithm or the FFT may compute."""
    is_gradient = node.kind == "getitem" and node.inputs[0].kind == "convolution_backward"
    is_of_weight = is_gradient and node.args[1] == 1  # the results are for the input, the weight and the bias
    return is_of_weight and math.prod(node.shape[2:]) > 1


def footprint(node: Node) -> int:
    """The elements that playing it holds at once."""
    if node.kind not in ("convolution", "convolution_backward"):
        return node.size
    *data, weight = node.inputs[: 2 if node.kind == "convolution" else 3]
    return max(node.size, *(each.size for each in data)) * math.prod(weight.shape[2:])


def needs_slices(node: Node, args: list[Any]) -> bool:
    return (
        node.kind.startswith("convolution") and args[0].is_cpu and len(args[0]) > 1 and footprint(node) > _MOST_COPIES
    )


def in_slices(node: Node, args: list[Any]) -> Any:
    """A few samples of the batch at a time."""
    samples = max(len(args[0]) * _MOST_COPIES // footprint(node), 1)
    if node.kind == "convolution":
        return torch.cat([node.op(x, *args[1:]) for x in args[0].split(samples)])
    parts = [node.op(*pair, *args[2:]) for pair in zip(args[0].split(samples), args[1].split(samples), strict=True)]
    of_input, *summed = zip(*parts, strict=True)
    joined = None if of_input[0] is None else torch.cat(of_input)
    return joined, *(None if each[0] is None else sum(each) for each in summed)
