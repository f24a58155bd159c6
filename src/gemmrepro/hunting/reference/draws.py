"""Random calls of a reference, which between them cover combinations of rare conditions.

A real fault may need an odd number of tiles, a mask, and offsets in two inputs, all at once. Conditions that are drawn
each on its own seldom meet. So several calls are drawn, and the one is taken whose combinations have come up least.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import combinations, product
from random import Random
from typing import Any, NamedTuple

from gemmrepro.hunting.drawing import MOST_WORK, draw_size, draw_step, lightened
from gemmrepro.hunting.layouts import GAPS
from gemmrepro.hunting.operation import HuntedOperation
from gemmrepro.hunting.reference.arguments import Arguments
from gemmrepro.hunting.space import SearchPoint
from gemmrepro.references.inputs import ORDINARY, DataKind


class Care(NamedTuple):
    """How much goes into one draw. The tables give upper ends, and how often each is drawn."""

    rivals: int
    together: int  # the traits in a combination
    inner_ends: dict[int, float]  # of the sizes that are neither the long one nor lead
    work: dict[int, float]


QUICK = Care(5, 2, {8: 2, 80: 5, 300: 2}, {MOST_WORK // 4: 6, MOST_WORK: 3, 4 * MOST_WORK: 0.5})
# Where a library plans for a second for each new shape, a search has time for about a hundred. Beside that, choosing
# and judging cost little. So more calls compete, and they are large enough to have several tiles along several axes.
THOROUGH = Care(24, 3, {80: 2, 300: 5}, {MOST_WORK: 5, 4 * MOST_WORK: 4})

_LARGEST_WORK = 4 * MOST_WORK
_RIVAL_DATA = 5

# The upper ends of sizes, and how often each is drawn. One axis is long in each call, and those that lead are short.
_LONG_ENDS = {80: 3, 300: 5, 1100: 3, 8400: 1}
_LEADING_ENDS = {4: 6, 12: 2, 40: 0.5}
_OWN_STEP_SHARE = 0.3  # of sizes, which do not follow the call's step
_ONE_SHARE = 0.05
_FEW_LEADING_SHARE = 0.6  # of the calls that are too much work, which give up heads and batches before they do tiles
_EQUAL_SHARE = 0.4  # of the pairs of axes that have the same place in two tensors, as queries and keys have

_PLAIN_SHARE = 0.55  # of calls, in which all tensors lie as plainly as they can
_ALIKE_SHARE = 0.3  # of the others, in which all lie in the same way, as they do in a model
_NAN_SHARE = 0.5

_CHANGED_TENSORS = {1: 4, 2: 5, 3: 1}
_FAMILIES = {"offset": 4, "peak": 3, "small": 2, "large": 1.5}
_SAME_FAMILY_SHARE = 0.6  # since what one input has often matters only when it is multiplied with another
_FEWEST_REVISITS, _MOST_REVISITS = 3, 80
_OTHER_STRIDES_SHARE = 0.5


class Draws:
    def __init__(self, hunted: HuntedOperation, arguments: Arguments) -> None:
        self._hunted, self._space = hunted, hunted.space
        self._counts: Counter[Hashable] = Counter()
        shapes = arguments.shapes.values()
        inner = {axis for shape in shapes for each in shape[-2:] for axis in each.axes}
        self._leading = {axis for shape in shapes for each in shape[:-2] for axis in each.axes} - inner
        places = [
            pair
            for one, other in combinations(shapes, 2)
            if len(one) == len(other)
            for pair in zip(one, other, strict=True)
        ]
        self._twins = sorted(
            {(*x.axes, *y.axes) for x, y in places if len(x.axes) == len(y.axes) == 1 and x.axes != y.axes}
        )
        own = [name for name in self._space.varied if name not in self._space.options]
        self._memory = [name for name in own if name.partition("_")[0] in ("layout", *GAPS)]
        self._settings = [name for name in self._space.varied if name == "dtype" or name in self._space.options]
        self._kinds = {
            name: [kinds[each] for each in self._space.choices[f"data_{name}"] if each != ORDINARY]
            for name, kinds in arguments.kinds.items()
        }

    def draw(self, random: Random, care: Care = QUICK) -> SearchPoint:
        """With ordinary data, since the first failure should be a plain one."""
        is_plain = random.random() < _PLAIN_SHARE
        most_work = _weighted(random, care.work)
        rivals = [self._any_call(random, is_plain, most_work, care.inner_ends) for _ in range(care.rivals)]
        return rivals[self._rarest([list(combinations(self._traits(point), care.together)) for point in rivals])]

    def revisits(self, random: Random, point: SearchPoint, has_time: Callable[[], bool]) -> Iterator[SearchPoint]:
        """The same shape with many kinds of data, which costs no new plan or variant, and then with other strides."""
        fewest = _FEWEST_REVISITS if self._hunted.work(point) <= MOST_WORK else 1
        pairs: list[Hashable] = [(), *combinations(self._traits(point), 2)]
        for visit in range(_MOST_REVISITS if self._kinds else 0):
            if visit >= fewest and not has_time():
                break
            rivals = [self._any_data(random) for _ in range(_RIVAL_DATA)]
            chosen = rivals[self._rarest([list(product([_data_trait(each)], pairs)) for each in rivals])]
            data = {f"data_{name}": chosen[name].name if name in chosen else ORDINARY for name in self._kinds}
            yield point.having(**data, **self._surroundings(random))
        if self._memory and random.random() < _OTHER_STRIDES_SHARE:
            yield point.having(**self._any_memory(random), **self._surroundings(random))

    def _rarest(self, rivals: list[list[Any]]) -> int:
        """Which of these lists of combinations has come up least. It then counts as having come up."""
        novelty = [sum(1 / (1 + self._counts[each]) for each in rival) / max(len(rival), 1) for rival in rivals]
        best = novelty.index(max(novelty))
        self._counts.update(rivals[best])
        return best

    def _traits(self, point: SearchPoint) -> list[Hashable]:
        space = self._space
        traits: list[Hashable] = [
            (axis, trait)
            for axis in space.sizes
            if len(space.sizes[axis]) > 1
            for trait in ([min(point[axis], 2)] if axis in self._leading else _tiling(point[axis]))
        ]
        traits += [
            (one, other, (point[one] > point[other]) - (point[one] < point[other])) for one, other in self._twins
        ]
        traits += [(name, point[name]) for name in self._settings]
        moved = [name for name in self._memory if point[name] != space.plainest[name]]
        return traits + [(name, point[name] if name.startswith("layout") else point[name] % 8 == 0) for name in moved]

    def _any_call(self, random: Random, is_plain: bool, most_work: int, inner_ends: dict[int, float]) -> SearchPoint:
        space, step = self._space, draw_step(random)
        axes = list(space.sizes)
        room = [min(len(space.sizes[axis]) - 0.99, 8) * (0.15 if axis in self._leading else 1) for axis in axes]
        (long_axis,) = random.choices(axes, room)
        sizes = {}
        for axis in axes:
            is_short = axis in self._leading and axis != long_axis
            ends = _LONG_ENDS if axis == long_axis else _LEADING_ENDS if is_short else inner_ends
            own_step = 1 if is_short else draw_step(random) if random.random() < _OWN_STEP_SHARE else step
            size = draw_size(space, random, axis, _weighted(random, ends), own_step)
            if is_short and isinstance(space.sizes[axis], range):  # heads and batches are counted, and not tiled
                size = space.nearest(axis, random.randint(1, _weighted(random, ends)))
            sizes[axis] = space.nearest(axis, 1) if random.random() < _ONE_SHARE else size
        choices = {name: random.choice(space.choices[name]) for name in self._settings}
        choices |= self._surroundings(random) | ({} if is_plain else self._any_memory(random))
        point = space.smallest_point.having(**sizes, **choices)
        if self._hunted.work(point) > most_work and random.random() < _FEW_LEADING_SHARE:
            counted = [axis for axis in axes if axis in self._leading and axis != long_axis]
            point = point.having(**{axis: space.nearest(axis, min(point[axis], 2)) for axis in counted})
        for pair in self._twins:
            if random.random() < _EQUAL_SHARE:
                source, copy = pair if pair[1] != long_axis else pair[::-1]
                equal = space.resized(point, copy, point[source])
                point = equal if self._hunted.work(self._least_but(equal, pair)) <= _LARGEST_WORK else point
                kept = pair if point is equal else (long_axis,)
                point = lightened(self._hunted, random, point, kept, most_work=most_work)
        return lightened(self._hunted, random, point, self._kept(point, long_axis), most_work=most_work)

    def _least_but(self, point: SearchPoint, kept: tuple[str, ...]) -> SearchPoint:
        return point.having(**{axis: sizes[0] for axis, sizes in self._space.sizes.items() if axis not in kept})

    def _kept(self, point: SearchPoint, long_axis: str) -> tuple[str, ...]:
        """The axes that lightening leaves: the long one with its equals, unless they alone are too much."""
        kept = tuple(axis for axis in self._space.sizes if point[axis] == point[long_axis])
        return kept if self._hunted.work(self._least_but(point, kept)) <= _LARGEST_WORK else ()

    def _surroundings(self, random: Random) -> dict[str, Any]:
        nan_around = {"nan_around": random.random() < _NAN_SHARE} if "nan_around" in self._space.choices else {}
        return nan_around | {"seed": random.getrandbits(32)}

    def _any_memory(self, random: Random) -> dict[str, Any]:
        choices = self._space.choices
        memory = {name: choices[name][0] for name in self._memory}
        layouts = [name for name in self._memory if name.startswith("layout")]
        if layouts and random.random() < _ALIKE_SHARE:
            layout = random.choice(choices[random.choice(layouts)][1:])
            return memory | {name: layout for name in layouts if layout in choices[name]}
        changed = random.choices(self._memory + layouts, k=_weighted(random, _CHANGED_TENSORS)) if self._memory else []
        return memory | {name: random.choice(choices[name][1:]) for name in changed}

    def _any_data(self, random: Random) -> dict[str, DataKind]:
        count = min(_weighted(random, _CHANGED_TENSORS), len(self._kinds))
        family, chosen = _weighted(random, _FAMILIES), dict[str, DataKind]()
        for name in random.sample(list(self._kinds), count):
            kinds = [kind for kind in self._kinds[name] if not (kind.is_far and any(x.is_far for x in chosen.values()))]
            chosen[name] = random.choice([kind for kind in kinds if kind.family == family] or kinds)
            if random.random() >= _SAME_FAMILY_SHARE:
                family = _weighted(random, _FAMILIES)
        return chosen


def _weighted(random: Random, weights: Mapping[Any, float]) -> Any:
    return random.choices(list(weights), list(weights.values()))[0]


def _data_trait(chosen: Mapping[str, DataKind]) -> Hashable:
    """One tensor's kind, or else the families of several and whether their offsets have both signs."""
    if len(chosen) == 1:
        return tuple((name, kind.name) for name, kind in chosen.items())
    signs = {kind.offset > 0 for kind in chosen.values() if kind.offset}
    return frozenset((name, kind.family) for name, kind in chosen.items()), len(signs)


def _tiling(size: int) -> tuple[Hashable, Hashable]:
    """How an axis ends in its last tile, and about how many tiles it has."""
    if size % 32 in (1, 31):
        end = ("one past" if size % 32 == 1 else "one short", 32)
    else:
        end = ("fills", next(tile for tile in (128, 64, 32, 8, 1) if size % tile == 0))
    return end, bisect_left((1, 64, 128, 256, 1024), size)
