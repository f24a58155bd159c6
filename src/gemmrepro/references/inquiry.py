"""One output of a kernel, or a window of it, with all that is needed to ask what could have made it."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from gemmrepro.judge import thresholds
from gemmrepro.references.departure import Departure, as_matrices
from gemmrepro.references.graph import Node, steps_to
from gemmrepro.references.luck import Luck, errors_of_runs
from gemmrepro.references.playing import play
from gemmrepro.references.precision import Precision
from gemmrepro.references.simulation import last_roundings, simulated
from gemmrepro.references.windows import Window
from gemmrepro.references.yardstick import Loudness, Yardstick

# Each run sharpens the estimate of the noise. A large output needs few, since its elements help each other out.
_FEWEST_RUNS, _MOST_RUNS = 8, 24
_ELEMENTS_OF_ALL_RUNS = 1 << 21


class OutputInquiry:
    def __init__(
        self, node: Node, out: torch.Tensor, precision: Precision, window: Window, known: dict[Node, Any]
    ) -> None:
        """`node` and `out` are whole. `precision` is what a kernel may use unasked, and `known` has exact values."""
        self.node, self.out, self.precision, self.window, self.known = node, out, precision, window, known
        exact = play([window.of(node)], known, keep=True)[0]
        self.departure = Departure.of(window.of_tensor(out), exact, node.dtype, precision.unit)

    def within(self, window: Window) -> "OutputInquiry":
        return OutputInquiry(self.node, self.out, self.precision, window, dict(self.known))

    def permitting(self, precision: Precision) -> "OutputInquiry":
        return OutputInquiry(self.node, self.out, precision, self.window, self.known)

    def of_other_output(self, values: torch.Tensor) -> "OutputInquiry":
        """With the same yardstick. The `values` are matrices, as `value_of` gives them."""
        other, own = copy.copy(self), self.departure
        other.departure = Departure(own.stored(values), own.exact, own.dtype, own.unit, own.shape)
        other.__dict__.pop("loudness", None)
        return other

    @cached_property
    def steps(self) -> list[Node]:
        return steps_to([self.node])

    @cached_property
    def yardstick(self) -> Yardstick:
        return self.yardstick_of(self.precision)

    @cached_property
    def loudness(self) -> Loudness:
        return self.yardstick.loudness(self.departure)

    @cached_property
    def runs(self) -> int:
        largest = max(node.size for node in steps_to([self.window.of(self.node)]))
        return min(max(_ELEMENTS_OF_ALL_RUNS // largest, _FEWEST_RUNS), _MOST_RUNS)

    def is_as_quiet_as(self, precision: Precision) -> bool:
        """A few runs understate the noise of one in a million elements, so a narrow miss is tried again with more."""
        loudness = self.yardstick_of(precision).loudness(self.departure)
        if loudness.test == "element" and 1 < loudness.times <= thresholds.TOO_LOUD and self.runs < _MOST_RUNS:
            loudness = self.yardstick_of(precision, _MOST_RUNS).loudness(self.departure)
        return loudness.passes

    def yardstick_of(self, precision: Precision, runs: int | None = None) -> Yardstick:
        errors = self.errors_of(lambda luck: simulated([self.node], precision, luck)[0], runs or self.runs)
        last = last_roundings([self.node])
        rounds_twice = precision.further or any(node.rounds and node not in last for node in self.steps)
        return Yardstick(
            self.departure, errors, thresholds.LEAST_EFFECT * (thresholds.ON_A_GRID if rounds_twice else 1)
        )

    def errors_of(self, kernel: Callable[[Luck], Node], runs: int) -> torch.Tensor:
        """`kernel` makes the graph of a simulated kernel from its `Luck`."""

        def in_window(luck: Luck) -> list[Node]:
            return [self.window.of(kernel(luck))]

        errors = errors_of_runs([self.window.of(self.node)], in_window, runs, self.known, self.out.device)[0]
        return as_matrices(errors, leading=1)

    def value_of(self, changed: Node) -> torch.Tensor:
        """Of another graph for the same output."""
        return as_matrices(play([self.window.of(changed)], self.known)[0].to(self.out.device)).double()

    def whole(self, node: Node) -> torch.Tensor:
        """The exact value of any node."""
        return play([node], self.known)[0]

    def worst_place(self) -> int:
        """Of the element that is furthest beyond what is allowed, among the window's in their order."""
        return int((self.departure.excess / self.yardstick.deviation).masked_fill(self.stray, torch.inf).argmax())

    def worst_index(self) -> list[int]:
        return self.departure.index_of(self.worst_place())

    @property
    def stray(self) -> torch.Tensor:
        """The NaNs and infinities that are out of place, and the numbers that stand in the place of one."""
        return self.departure.special & ~self.yardstick.is_free

    @property
    def is_quiet(self) -> bool:
        """Whether the rounding that is permitted could have given the output, as far as its size goes."""
        return self.loudness.passes and not self.stray.any() and bool(self.yardstick.deviation.isfinite().all())

    def hold_to(self, exact: torch.Tensor) -> None:
        """From now on this counts as the exact value."""
        self.departure = self.departure.beside(exact)
        self.__dict__.pop("loudness", None)
