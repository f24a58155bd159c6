"""Runs of a simulated kernel, which differ only in their luck. Small ones are played all at once."""

from collections.abc import Callable, Hashable, Sequence
from random import Random
from typing import Any

import torch

from gemmrepro.references.convolutions import footprint
from gemmrepro.references.graph import Node, steps_to
from gemmrepro.references.playing import Unfollowed, play
from gemmrepro.references.roundings import UNIFORM, jittered

_MOST_AT_ONCE = 1 << 21  # elements of a value, over all the runs that are played together


def errors_of_runs(
    outputs: Sequence[Node],
    kernel: Callable[["Luck"], list[Node]],
    runs: int,
    known: dict[Node, Any],
    device: torch.device,
) -> list[torch.Tensor]:
    """Of each output before its last rounding, with the runs as the first axis. `kernel` makes a run's graph.

    `known` gains the exact outputs. They are computed in the same pass, so that what both need is computed once.
    """
    at_once = min(max(_MOST_AT_ONCE // max(map(footprint, steps_to(outputs))), 1), runs) if runs > 1 else 1
    batches: list[list[torch.Tensor]] = []
    for first in range(0, runs, at_once):
        luck = Luck(min(at_once, runs - first), first, device)
        errors = [_error(*pair) for pair in zip(kernel(luck), outputs, strict=True)]
        if luck.runs == 1:
            values = play([*outputs, *errors], known)
            known.update(zip(outputs, values, strict=False))
            batches.append([each[None] for each in values[len(outputs) :]])
        else:
            batches.append(luck.play_all(errors, known))
    return [(torch.cat(each) if len(each) > 1 else each[0]).to(device) for each in zip(*batches, strict=True)]


def _error(noisy: Node, exact: Node) -> Node:
    return Node(subtracted, (noisy, exact), {}, exact.shape, torch.float64, noisy)


def subtracted(noisy: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    return noisy - exact if exact.is_floating_point() or exact.is_complex() else noisy.double() - exact.double()


class Luck:
    """The random numbers of some runs. They are the same every time, and touch none of the user's random state."""

    def __init__(self, runs: int, seed: int, device: torch.device) -> None:
        self.runs, self.device = runs, device
        self._seed, self._random = seed, Random(seed)
        self._numbers: dict[Hashable, float | Node] = {}
        self._run = Node(int, (), {}, (), torch.int64)
        self._run.order = (-1, -1)
        self._generator: torch.Generator | None = None

    @property
    def generator(self) -> torch.Generator:
        self._generator = self._generator or torch.Generator(self.device).manual_seed(self._seed)
        return self._generator

    def scale(self, key: Hashable) -> float | Node:
        """Between 1/2 and 1, so that it covers a binade and nothing overflows. Near either end it would round just
        as the kernel does, and a run would then be no independent sample."""
        return self._number(("scale", key), lambda share: 2 ** -(0.05 + 0.9 * share))

    def common(self, key: Hashable) -> float | Node:
        """With a deviation of 1."""
        return self._number(("common", key), lambda share: (share - 0.5) * UNIFORM)

    def jittered(self, node: Node, own: float, common: float, key: Hashable) -> Node:
        """Steps with the same `key` share their common error, as the turns of a loop do."""
        return node.then(jittered, own, common, self.common(key), self._random.uniform(4, 8))

    def _number(self, key: Hashable, of_share: Callable[[float], float]) -> float | Node:
        """One for each run. They are spread evenly, since there are few."""
        if key not in self._numbers:
            places = self._random.sample(range(self.runs), self.runs)
            numbers = [of_share((place + self._random.random()) / self.runs) for place in places]
            self._numbers[key] = numbers[0]
            if self.runs > 1:
                node = self._numbers[key] = Node(_of_run, (self._run, tuple(numbers)), {}, (), torch.float64)
                node.order = (0, node.order[1] - 2**62)
        return self._numbers[key]

    def play_all(self, outputs: list[Node], known: dict[Node, Any]) -> list[torch.Tensor]:
        def one_run(run: torch.Tensor) -> list[torch.Tensor]:
            return play(outputs, known | {self._run: run})

        runs = torch.arange(self.runs, device=self.device)
        # Its warning about an operator that it has to loop over is printed from C++, where no filter reaches.
        torch._C._functorch._set_vmap_fallback_warning_enabled(False)  # type: ignore[attr-defined]
        try:
            return list(torch.vmap(one_run, randomness="different")(runs))
        except Unfollowed:  # it cannot even loop over some
            return [torch.stack(each) for each in zip(*map(one_run, runs), strict=True)]
        finally:
            torch._C._functorch._set_vmap_fallback_warning_enabled(True)  # type: ignore[attr-defined]


def _of_run(run: torch.Tensor, numbers: tuple[float, ...]) -> torch.Tensor:
    return torch.tensor(numbers, dtype=torch.float64, device=run.device).gather(0, run[None])[0]
