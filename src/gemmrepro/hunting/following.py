"""Follows the changes of kernel, where a runner can tell what ran.

A library picks one of many kernels, and a way to split the work, from the sizes. Most random calls meet the same few,
and a fault in a rare one needs luck. So this starts from a kernel that has had few calls, and changes one size. If
another kernel then runs, it bisects to the two sizes between which the choice changes, and tries those beside them.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable
from random import Random

from gemmrepro.hunting.drawing import MOST_WORK, other_size
from gemmrepro.hunting.operation import HuntedOperation
from gemmrepro.hunting.space import SearchPoint
from gemmrepro.hunting.trials import TriedCall

_KEPT_CALLS = 8  # of each kernel
_RIVALS = 4  # kernels that are drawn, of which the least tried is followed
_BISECTED_SHARE = 0.2  # a bisection takes about ten calls
_ALIGNMENT = 8


class Follower:
    def __init__(
        self, hunted: HuntedOperation, random: Random, attempt: Callable[[SearchPoint], TriedCall | None]
    ) -> None:
        self._hunted, self._space, self._random, self._attempt = hunted, hunted.space, random, attempt
        self._calls: dict[Hashable, deque[SearchPoint]] = defaultdict(lambda: deque(maxlen=_KEPT_CALLS))
        self._counts: Counter[Hashable] = Counter()

    @property
    def has_seen_a_change(self) -> bool:
        return len(self._calls) > 1

    def note(self, tried: TriedCall) -> None:
        if tried.point.exact and tried.signature is not None:
            self._calls[tried.signature].append(tried.point)
            self._counts[tried.signature] += 1

    def follow(self) -> None:
        random = self._random
        signature = min(random.choices(list(self._calls), k=_RIVALS), key=self._counts.__getitem__)
        start = random.choice(self._calls[signature])
        axes = list(self._space.sizes)
        (axis,) = random.choices(axes, [start[axis].bit_length() ** 2 for axis in axes])  # a long one has more room
        size = other_size(self._space, random, axis, start[axis])
        if self._hunted.work(start.having(**{axis: size})) > MOST_WORK:
            return
        tried = self._try_size(start, axis, size)
        if tried and tried.signature != signature and random.random() < _BISECTED_SHARE:
            self._bisect(start, signature, axis, size)

    def _bisect(self, start: SearchPoint, signature: Hashable, axis: str, outside: int) -> None:
        inside = start[axis]
        # Alignment picks kernels too, so it is kept where both ends have it.
        step = math.lcm(self._space.step(axis), math.gcd(inside, outside, _ALIGNMENT))
        while (steps := abs(outside - inside) // step) > 1:
            middle = min(inside, outside) + steps // 2 * step
            tried = self._try_size(start, axis, middle)
            if tried and tried.signature == signature:
                inside = middle
            else:
                outside = middle
        for size in (min(inside, outside) - step, max(inside, outside) + step):
            self._try_size(start, axis, size)

    def _try_size(self, point: SearchPoint, axis: str, size: int) -> TriedCall | None:
        return self._attempt(self._space.resized(point, axis, size).having(seed=self._random.getrandbits(32)))
