"""Plans loops in which a graph's large values exist only a piece at a time, as attention's scores must."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gemmrepro.references.axes import AxisCut, cuts
from gemmrepro.references.graph import Node, users_of

LARGE = 1 << 25  # elements, which are 256 MiB in fp64
_PIECE = 1 << 24  # elements of the largest value in one turn of a loop. A backward pass holds about ten such
_WORTH_CUTTING = 16  # an input of a loop is made a piece at a time too, unless it is so many times smaller than large


@dataclass
class Loop:
    cuts: dict[Node, AxisCut]  # its steps, in order
    results: list[Node]  # those that are needed afterwards
    units: int  # the axes that are cut may differ in length, and each is a whole multiple of this
    units_in_piece: int

    @property
    def inputs(self) -> list[Node]:
        return [each for node in self.cuts for each in node.inputs if each not in self.cuts]

    @property
    def most_held(self) -> int:
        """The elements of its largest piece, input or result."""
        piece = max(node.size for node in self.cuts) * self.units_in_piece // self.units
        return max([piece, *(node.size for node in (*self.results, *self.inputs) if node.kind != "given")])


def schedule(steps: list[Node], outputs: Sequence[Node]) -> list[Node | Loop]:
    """The steps, with as many of the large ones in loops as can be. Any other is played whole."""
    order: list[Node | Loop] = []
    users = users_of(steps)
    waiting, whole = steps, set[Node]()
    while first := next((node for node in waiting if _is_large(node) and node not in whole), None):
        loop = _cheapest(
            _loop_from(first, cut, waiting, users, outputs) for cut in cuts(first) if cut.result is not None
        )
        if loop is None or loop.most_held >= first.size:
            whole.add(first)
            continue
        later = set(loop.cuts)
        for node in waiting:
            if not later.isdisjoint(node.inputs):
                later.add(node)
        order += [*(node for node in waiting if node not in later), loop]
        waiting = [node for node in waiting if node in later and node not in loop.cuts]
    return [*order, *waiting]


def _is_large(node: Node) -> bool:
    return node.size > LARGE and node.kind != "given"


def _cheapest(loops: Iterable[Loop]) -> Loop | None:
    planned = []
    for loop in loops:
        if _cost(loop) == (_PIECE, 0):  # none can cost less
            return loop
        planned.append(loop)
    return min(planned, key=_cost, default=None)


def _cost(loop: Loop) -> tuple[int, int]:
    """Memory comes first. After that, adding up a result in every turn is what takes time."""
    return max(loop.most_held, _PIECE), sum(loop.cuts[node].result is None for node in loop.results)


def _loop_from(
    first: Node, its_cut: AxisCut, steps: list[Node], users: dict[Node, list[Node]], outputs: Sequence[Node]
) -> Loop:
    chosen = _grown({first: its_cut}, steps)
    results = [node for node in chosen if node in outputs or any(user not in chosen for user in users[node])]
    lengths = [node.shape[cut.result] for node, cut in chosen.items() if cut.result is not None]
    for node, cut in chosen.items():
        lengths += [each.shape[axis] for each, axis in zip(node.inputs, cut.inputs, strict=True) if axis is not None]
    units = math.gcd(*lengths)
    return Loop(chosen, results, units, max(_PIECE * units // max(node.size for node in chosen), 1))


def _grown(start: dict[Node, AxisCut], steps: list[Node]) -> dict[Node, AxisCut]:
    """With every step that can go on from a piece, and with the large inputs that those need a piece of."""
    chosen, available = dict(start), set(steps)

    def fits(node: Node, cut: AxisCut) -> bool:
        pairs = zip(node.inputs, cut.inputs, strict=True)
        return all(axis is not None and axis == chosen[each].result for each, axis in pairs if each in chosen)

    def take(node: Node, options: Iterable[AxisCut]) -> None:
        if cut := next((each for each in options if fits(node, each)), None):
            chosen[node] = cut
            for each, axis in zip(node.inputs, cut.inputs, strict=True):
                if (
                    axis is not None
                    and each in available
                    and each not in chosen
                    and each.size > LARGE // _WORTH_CUTTING
                ):
                    take(each, [option for option in cuts(each) if option.result == axis])

    # An input that is taken in may have other users, which come earlier. So this goes round until nothing is added.
    size = 0
    while size < len(chosen):
        size = len(chosen)
        after: set[Node] = set()  # these need the loop to have ended
        for node in steps:
            follows_loop = any(each in chosen for each in node.inputs)
            if node not in chosen and follows_loop and after.isdisjoint(node.inputs):
                take(node, cuts(node))
            if node not in chosen and (follows_loop or not after.isdisjoint(node.inputs)):
                after.add(node)
    is_sound = all(fits(node, cut) and after.isdisjoint(node.inputs) for node, cut in chosen.items())
    return {node: chosen[node] for node in steps if node in chosen} if is_sound else start
