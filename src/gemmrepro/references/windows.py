"""A part of an output, as a graph that computes little else. A large output is looked at closely only in such parts."""

import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import product
from typing import Any, NamedTuple

import torch

from gemmrepro.references.axes import arguments_for, cuts, shortened
from gemmrepro.references.graph import Node, steps_to, substituted
from gemmrepro.references.operators import computes

aten = torch.ops.aten

Span = tuple[int, int, int]  # an axis, the first index along it, and a length
_Share = tuple[Node, int, Fraction, Fraction]  # a node, its axis, and where a part of that starts and ends

_MOST_IN_A_WINDOW = 1 << 20  # elements of an output
_MOST_COMPUTED = 1 << 23  # elements of a value on the way to them
MOST_WORK = 1 << 24  # in a window on which some hundred mistakes are tried
_WORK_OF_A_SAMPLE, _FEWEST_IN_A_SAMPLE = 1 << 21, 1 << 14
_WORK_OF_AN_ELEMENT = 48  # of the output, for its statistics


class Window:
    def __init__(self, spans: tuple[Span, ...] = ()) -> None:
        """With no spans it is the whole."""
        self.spans = spans
        self._parts: dict[_Share, Node] = {}  # so that graphs which share nodes also share the parts of those

    def of_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        for span in self.spans:
            tensor = tensor.narrow(*span)
        return tensor

    def of(self, node: Node) -> Node:
        for axis, start, length in self.spans:
            size = node.shape[axis]
            node = self._part((node, axis, Fraction(start, size), Fraction(start + length, size)))
        return node

    def index_in_whole(self, index: list[int]) -> list[int]:
        index = list(index)
        for axis, start, _ in self.spans:
            index[axis] += start
        return index

    def index_of(self, index_in_whole: list[int]) -> list[int]:
        index = list(index_in_whole)
        for axis, start, _ in self.spans:
            index[axis] -= start
        return index

    def around(self, node: Node, index: list[int], most_work: int, fewest: int = 1) -> "Window":
        """A smaller window that holds this element of it, and takes about so much work if cutting can spare the rest.

        It keeps the `fewest` elements, and whole rows. The axis that spares the most is cut first, which for a batch
        norm is that of the channels.
        """
        window, part = self, self.of(node)
        if _work(part) <= most_work or part.size <= fewest:
            return self
        axes = [axis for axis, size in enumerate(part.shape[:-1]) if size > 1]
        while axes:
            # One cut may make another possible. Heads can be cut only within one batch, since the two are merged.
            (fixed, for_each), axis = min((_work_along(part, axis), axis) for axis in axes)
            axes.remove(axis)
            size = part.shape[axis]
            # Once most of the work is that which no cut spares, a shorter window would only lose evidence.
            affordable = max(most_work - fixed, fixed) // max(for_each, 1)
            length = max(affordable, math.ceil(fewest * size / part.size), 1)
            if length < size:
                window = Window((*window.spans, (axis, min(index[axis] // length * length, size - length), length)))
                part = window.of(node)
        return window

    def sample_around(self, node: Node, index: list[int]) -> "Window":
        """One that is quick to question, and yet has enough elements to show how a kernel rounds, or a plain fault."""
        window = self.around(node, index, _WORK_OF_A_SAMPLE, _FEWEST_IN_A_SAMPLE)
        return window.around(node, window.index_of(self.index_in_whole(index)), MOST_WORK)

    def row_of(self, index: list[int]) -> "Window":
        """The row that holds this element of it."""
        return Window((*self.spans, *((axis, place, 1) for axis, place in enumerate(index[:-1]))))

    def _part(self, wanted: _Share) -> Node:
        """This is a loop and not a recursion, since a scan has thousands of steps."""
        waiting = [wanted]
        while waiting:
            share = waiting[-1]
            needs = _needs(share)
            if missing := [each for each in needs or () if each and each not in self._parts]:
                waiting += missing
                continue
            if waiting.pop() not in self._parts:
                self._parts[share] = _sliced(share) if needs is None else self._from_parts(share, needs)
        return self._parts[wanted]

    def _from_parts(self, share: _Share, needs: list[_Share | None]) -> Node:
        node, axis, start, end = share
        inputs = iter([self._parts[need] if need else each for each, need in zip(node.inputs, needs, strict=True)])
        shape = shortened(node.shape, axis, int((end - start) * node.shape[axis]))
        args = arguments_for(node, substituted(node.args, lambda _: next(inputs)), shape)
        return node.with_args(args, shape=shape)


def _needs(share: _Share) -> list[_Share | None] | None:
    """The part of each input, or None if the node has to be computed whole."""
    node, axis, start, end = share
    cut = next((each for each in cuts(node) if each.result == axis), None)
    if cut is None:
        return None
    needs: list[_Share | None] = []
    for each, its_axis in zip(node.inputs, cut.inputs, strict=True):
        if its_axis is not None and any((edge * each.shape[its_axis]).denominator != 1 for edge in (start, end)):
            return None
        needs.append(None if its_axis is None else (each, its_axis, start, end))
    return needs


def _sliced(share: _Share) -> Node:
    node, axis, start, end = share
    first, last = int(start * node.shape[axis]), int(end * node.shape[axis])
    args: tuple[Any, ...] = (node, axis, first, last)
    return Node(aten.slice.Tensor, args, {}, shortened(node.shape, axis, last - first), node.dtype, node)


def _work(node: Node) -> int:
    """In elements that a simulated kernel gives some noise, which are those that its arithmetic reads."""
    read = sum(each.size for step in steps_to([node]) if computes(step) for each in step.inputs)
    return read + _WORK_OF_AN_ELEMENT * node.size


class _Work(NamedTuple):
    fixed: int  # however short a window is along some axis
    for_each: int  # index along it


def _work_along(node: Node, axis: int) -> _Work:
    of_one = _work(Window(((axis, 0, 1),)).of(node))
    for_each = (_work(node) - of_one) // (node.shape[axis] - 1)
    return _Work(of_one - for_each, for_each)


def _largest_computed(node: Node) -> int:
    return max(each.size for each in steps_to([node]) if each.inputs or each is node)


def windows_of(output: Node) -> list[Window]:
    """They are smaller where an element stands on many values, as with attention's scores, if that spares the work."""
    usual = list(tiling(output.shape, _MOST_IN_A_WINDOW))
    part = usual[0].of(output)
    largest = _largest_computed(part)
    if largest <= _MOST_COMPUTED:
        return usual
    smaller = list(tiling(output.shape, max(part.size * _MOST_COMPUTED // largest, 1)))
    return smaller if _largest_computed(smaller[0].of(output)) <= _MOST_COMPUTED else usual


def tiling(shape: tuple[int, ...], most: int) -> Iterator[Window]:
    """Windows of at most so many elements, or of one row, that together are the whole."""
    spans: list[list[Span]] = []
    inside = torch.Size(shape).numel()
    for axis, size in enumerate(shape[: max(len(shape) - 1, 1)]):
        if inside > most and size > 1:
            length = max(most // (inside // size), 1)
            spans.append([(axis, start, min(length, size - start)) for start in range(0, size, length)])
            inside = inside // size * length
    return (Window(each) for each in product(*spans))
