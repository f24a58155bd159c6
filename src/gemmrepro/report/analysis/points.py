"""Some of a sweep's points, summed up along the axis that the sweep varies."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

from gemmrepro.pipeline.runner.jobs import Axes, Series

Value = int | str  # a size, or a sparsity

MOST_LISTED = 8  # ranges; past so many, a sentence counts the points
_SHORTEST_RANGE = 3  # two neighbouring values read better as a list


@dataclass(frozen=True)
class Points:
    variant: str
    names: frozenset[str]
    total: int  # how many points the whole sweep has
    first: Axes = field(compare=False)
    axis: str  # empty if the sweep varies no axis, or several
    values: tuple[Value, ...]  # along that axis, in order

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def ranges(self) -> list[tuple[Value, Value]]:
        """The first and last of each run of consecutive whole numbers. Any other value is a range of its own."""
        ranges: list[tuple[Value, Value]] = []
        for _, run in groupby(enumerate(self.values), _run_key):
            values = [value for _, value in run]
            if len(values) >= _SHORTEST_RANGE:
                ranges.append((values[0], values[-1]))
            else:
                ranges += [(value, value) for value in values]
        return ranges


def points_named(series: Series, names: Iterable[str]) -> Points:
    wanted = frozenset(names)
    chosen = [point for point in series.points if point.name in wanted]
    first_axes = series.points[0].axes
    swept = [axis for axis, value in first_axes.items() if any(each.axes[axis] != value for each in series.points)]
    axis = swept[0] if len(swept) == 1 else ""
    values = [point.axes[axis] for point in chosen] if axis else []
    values.sort(key=lambda value: (isinstance(value, str), value))
    return Points(series.variant, wanted, len(series.points), chosen[0].axes, axis, tuple(values))


def _run_key(numbered: tuple[int, Value]) -> Value:
    """Consecutive numbers keep the same distance from their places in the list."""
    place, value = numbered
    return value if isinstance(value, str) else value - place
