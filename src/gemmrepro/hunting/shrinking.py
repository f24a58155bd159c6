"""Makes a failing call plainer and smaller for as long as it still fails."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from gemmrepro.hunting.space import SearchPoint, Space, is_whole_number


class HasPoint(Protocol):
    @property
    def point(self) -> SearchPoint: ...


Failing = TypeVar("Failing", bound=HasPoint)
Attempt = Callable[[SearchPoint], Failing | None]  # None unless the call failed in the same way

_TILE = 64
_ROOM = (64, 128, 32)  # that enlarging adds to a size. These are whole tiles, so that a remainder is kept
_SCANNED = 24  # about this many smaller sizes with the same remainder are tried


def shrink(space: Space, failure: Failing, attempt: Attempt[Failing]) -> Failing:
    failure = _first_failing(failure, [space.plainest], attempt)
    failure = _simplify(space, failure, attempt)
    while True:
        before = failure
        failure = _shrink_together(space, failure, attempt)
        for axis in reversed(space.sizes):
            failure = _shrink_size(space, failure, axis, attempt)
        failure = _simplify(space, failure, attempt)
        if failure is before:
            return failure


def enlarge(space: Space, axes: Sequence[str], failure: Failing, attempt: Attempt[Failing]) -> Failing:
    """A shrunk output may be one element, in which the judge can see no cause. This one has room for a pattern."""
    short = [axis for axis in axes if failure.point[axis] < _TILE]
    for together in (short, *([axis] for axis in short)):
        point = failure.point
        if all(point[axis] < _TILE for axis in together):
            larger = [{axis: point[axis] + room for axis in together} for room in _ROOM]
            failure = _first_failing(failure, _allowed(space, larger), attempt)
    return failure


def _simplify(space: Space, failure: Failing, attempt: Attempt[Failing]) -> Failing:
    """Takes away each layout, operand and option that the failure does not need, and lowers each count."""
    for name in space.varied:
        values = space.choices[name]
        plainer = values[: values.index(failure.point[name])]
        is_count = all(map(is_whole_number, values)) and name not in space.options
        changes = [{name: value} for value in (plainer if is_count else plainer[:1])]
        failure = _first_failing(failure, changes, attempt)
    return failure


def _shrink_together(space: Space, failure: Failing, attempt: Attempt[Failing]) -> Failing:
    """Sizes that are equal may have to stay so."""
    point = failure.point
    sizes = [point[axis] for axis in space.sizes]
    equal = [axis for axis in space.sizes if point[axis] == max(sizes, key=sizes.count)]
    if len(equal) < 2:
        return failure
    smaller = [dict.fromkeys(equal, size) for size in _likely_ends(space, equal[0], point[equal[0]])]
    return _first_failing(failure, _allowed(space, smaller), attempt)


def _shrink_size(space: Space, failure: Failing, axis: str, attempt: Attempt[Failing]) -> Failing:
    """Failing sizes are seldom one interval, so bisecting is not enough.

    First come the likely ends. Then powers of two are taken off, the largest first. That bisects a threshold, and also
    keeps the remainder that a tile leaves. A fault at scattered sizes may still have smaller ones with that remainder.
    """

    def first_of(failure: Failing, sizes: Sequence[int]) -> Failing:
        return _first_failing(failure, _allowed(space, [{axis: size} for size in sizes]), attempt)

    failure = first_of(failure, _likely_ends(space, axis, failure.point[axis]))
    for bits in reversed(range(failure.point[axis].bit_length())):
        failure = first_of(failure, [failure.point[axis] - 2**bits * space.step(axis)])
    size = failure.point[axis]
    stride = _TILE * max(size // _TILE // _SCANNED, 1)
    return first_of(failure, range(size % _TILE, size, stride))


def _likely_ends(space: Space, axis: str, size: int) -> list[int]:
    """Of the sizes below this one, the least, and those at and just past a power of two."""
    wanted = [0, *(2**bits + past for bits in range(size.bit_length()) for past in (0, 1))]
    return sorted(each for each in {space.nearest(axis, each) for each in wanted} if each < size)


def _allowed(space: Space, changes: list[dict[str, int]]) -> list[dict[str, int]]:
    return [change for change in changes if all(size in space.sizes[axis] for axis, size in change.items())]


def _first_failing(failure: Failing, changes: Sequence[dict[str, Any]], attempt: Attempt[Failing]) -> Failing:
    """After the first of these changes with which it still fails, or else as it was."""
    for change in changes:
        point = failure.point.having(**change)
        if point != failure.point and (changed := attempt(point)):
            return changed
    return failure
