"""Where the wrong elements sit: as ranges of batches, rows and columns, and as a pattern."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gemmrepro.core.formats import Array
from gemmrepro.judge.judgement import Reason, Where, reason
from gemmrepro.judge.thresholds import LOG_CHANCE_OF_PLACE

AXES = ("batches", "rows", "columns")
Lines = tuple[Array, Array, Array]  # one array for each of those
OTHER_AXES = ((1, 2), (0, 2), (0, 1))  # for each of them, the other two
TILE = 16  # no kernel's tile has fewer rows or columns

_MOST_RANGES = 256
_FEW_RANGES = 3
_NEARLY_ALL = 7 / 8  # gaps among so many lines are those where the fault happens to be small


def hull(elements: Array) -> Array:
    """Every element whose batch, row and column each hold one of these."""
    batches, rows, columns = (elements.any(others, keepdims=True) for others in OTHER_AXES)
    return np.asarray(batches & rows & columns)


def has_neighbour(elements: Array) -> Array:
    """Whether one of these lies just above, below, left or right."""
    padded = np.pad(elements, ((0, 0), (1, 1), (1, 1)))
    return np.asarray(padded[:, :-2, 1:-1] | padded[:, 2:, 1:-1] | padded[:, 1:-1, :-2] | padded[:, 1:-1, 2:])


def bands(combine: np.ufunc, values: Array) -> Iterator[Array]:
    """The values combined over each batch, over each band of a tile's rows, and over each of a tile's columns."""
    for others, width in zip(OTHER_AXES, (1, TILE, TILE), strict=True):
        lines = combine.reduce(values, axis=others)
        yield combine.reduceat(lines, np.arange(0, len(lines), width))


def ranges(hit: Array) -> list[list[int]]:
    """If there are too many, those closest together are merged."""
    index = np.flatnonzero(hit)
    gaps = np.diff(index)
    widest = np.argsort(-gaps, kind="stable")[: _MOST_RANGES - 1]
    breaks = np.sort(widest[gaps[widest] > 1])
    return [
        [int(first), int(last)]
        for first, last in zip(index[np.r_[0, breaks + 1]], index[np.r_[breaks, -1]], strict=True)
    ]


def where(hit: Lines, batched: bool) -> Where:
    return {
        name: ranges(lines)
        for name, lines in zip(AXES, hit, strict=True)
        if lines.any() and (batched or name != "batches")
    }


def describe(count: int, hit: Lines) -> Reason:
    places = [place for axis, lines in zip(AXES, hit, strict=True) if (place := _place(axis, lines))]
    return reason("place", count=count, size=math.prod(map(len, hit)), places=places)


def describe_part(hit: Lines) -> Reason:
    """A part that was judged on its own."""
    parts = [{"axis": axis, "ranges": ranges(lines)} for axis, lines in zip(AXES, hit, strict=True) if not lines.all()]
    return reason("in-part", places=parts)


def _place(axis: str, hit: Array) -> dict[str, Any] | None:
    """The shortest true description of some lines: their ranges, their period, or else their number."""
    spans = ranges(hit) if hit.any() else []
    if not spans or hit.all() or (len(spans) > 1 and hit.mean() > _NEARLY_ALL):
        return None
    if len(spans) <= _FEW_RANGES:
        return {"axis": axis, "ranges": spans}
    if pattern := _periodic(np.flatnonzero(hit), len(hit)):
        return {"axis": axis, **pattern}
    if hit.mean() >= 1 / 2:
        return None
    counted = {"axis": axis, "count": int(hit.sum()), "extent": len(hit)}
    most = _mostly_periodic(np.flatnonzero(hit), len(hit))
    return counted | {"most": most} if most else counted


def _mostly_periodic(index: Array, extent: int) -> dict[str, int] | None:
    """A pattern of nearly all the lines, with their count. Beside a fault, a few noisy but healthy lines get marked."""
    # An aligned part of a power-of-two period fixes some bit of the index, so each bit is tried as the divider.
    for bit in range((extent // _FEW_RANGES).bit_length() - 1):
        is_set = (index >> bit) % 2 == 1
        inside = index[is_set] if is_set.mean() > 1 / 2 else index[~is_set]
        # The lines that are left out could have been any, which makes a chance pattern that much likelier.
        log_chance = math.log(math.comb(len(index), len(inside))) + len(inside) * math.log(1 / 2)
        if len(inside) >= _NEARLY_ALL * len(index) and log_chance < LOG_CHANCE_OF_PLACE / 2:
            pattern = _periodic(inside, extent)
            return pattern and pattern | {"count": len(inside)}
    return None


def _periodic(index: Array, extent: int) -> dict[str, int] | None:
    """The smallest aligned part of a power-of-two period that holds every index, if chance would not give it."""
    best, pattern = 1.0, None
    for period in (2**bits for bits in range(1, (extent // _FEW_RANGES).bit_length())):
        residues = index % period
        width = 1 << int(residues.min() ^ residues.max()).bit_length()
        first, repeats = int(residues.min()) // width * width, len(np.unique(index // period))
        # This only describes a fault that is already proven, so it asks for less than a proof does.
        is_unlikely = len(index) * math.log(width / period) < LOG_CHANCE_OF_PLACE / 2
        if width / period < best and repeats >= _FEW_RANGES and is_unlikely:
            best, pattern = width / period, {"period": period, "start": first, "end": first + width}
    return pattern
