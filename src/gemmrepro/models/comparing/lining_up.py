"""Finds one run's value in the other's, which may have more samples, padding, or all its tokens in one call."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter

import torch

from gemmrepro.models.separation import separation

# Cuts a value of the larger run, given with all its calls' values, down to what the smaller run has.
Cut = Callable[[Sequence[torch.Tensor]], torch.Tensor]

_COLUMNS_TO_MATCH, _ROWS_AT_A_TIME = 256, 1024


def mean_gap(left: torch.Tensor, right: torch.Tensor) -> float:
    return separation(left, right).mean_relative


def in_chunks(small: Sequence[tuple[int, ...]], large: Sequence[tuple[int, ...]]) -> list[Cut]:
    """For calls of these shapes, if one run takes a sequence whole and the other takes it part by part.

    The place of each part is then known. To look for it would find a stale position among the earlier ones.
    """
    whole = large[0]
    for axis in range(1, len(whole) - 1) if len(large) == 1 < len(small) else ():
        if all((*shape[:axis], *whole[axis : axis + 1], *shape[axis + 1 :]) == whole for shape in small):
            edges = [0, *itertools.accumulate(shape[axis] for shape in small)]
            if edges[-1] == whole[axis]:
                return [partial(_taken, 0, [*[slice(None)] * axis, slice(*each)]) for each in itertools.pairwise(edges)]
    return []


def line_up(
    small: torch.Tensor, large: Sequence[torch.Tensor], partner: int, samples: Sequence[int] | None, enough: float
) -> Cut | None:
    """`large` has the values of every call in the larger run, and `partner` is the likeliest of them."""
    if [x.shape for x in large] == [small.shape] and not samples:
        return itemgetter(0)
    best, gap = None, math.inf
    for cut in _by_position(small.shape, large[partner].shape, partner, samples):
        if (tried := mean_gap(small, cut(large))) < gap or best is None:
            best, gap = cut, tried
        if gap <= enough:
            return best
    rows = [x.numel() for x in large if x.shape[-1:] == small.shape[-1:]]
    # Rows of one number would be found anywhere. And if there are no more rows than it has, their order matters.
    if small.dim() > 1 and small.shape[-1] > 1 and small.is_floating_point() and sum(rows) > small.numel():
        cut = _by_content(small, large)
        # Where the runs have parted altogether, some row is always a little closer than the right one.
        if mean_gap(small, cut(large)) < gap / 2:
            return cut
    return best


def _by_position(small: torch.Size, large: torch.Size, partner: int, samples: Sequence[int] | None) -> Iterator[Cut]:
    if len(small) != len(large) or any(ours > theirs for ours, theirs in zip(small, large, strict=True)):
        if small.numel() == large.numel():
            yield lambda values: values[partner].reshape(small)
        return
    choices = [_places(ours, theirs, samples) for ours, theirs in zip(small, large, strict=True)]
    for places in itertools.product(*choices):
        yield partial(_taken, partner, places)


def _places(small: int, large: int, samples: Sequence[int] | None) -> list[Sequence[int] | slice]:
    """Along one axis: the samples that the user named, the first places, or the last."""
    named = [samples] if samples and len(samples) == small and max(samples) < large else []
    return [slice(None), *named] if small == large else [*named, slice(small), slice(large - small, None)]


def _taken(partner: int, places: Sequence[Sequence[int] | slice], values: Sequence[torch.Tensor]) -> torch.Tensor:
    value = values[partner]
    for axis, place in enumerate(places):
        value = value[(*[slice(None)] * axis, place)]
    return value


def _by_content(small: torch.Tensor, large: Sequence[torch.Tensor]) -> Cut:
    def rows(values: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat([x.reshape(-1, small.shape[-1]) for x in values if x.shape[-1:] == small.shape[-1:]])

    stride = math.ceil(small.shape[-1] / _COLUMNS_TO_MATCH)
    ours, theirs = (rows(x)[:, ::stride].double().nan_to_num(0, 0, 0) for x in ([small], large))
    nearest = torch.cat([torch.cdist(part, theirs).argmin(1) for part in torch.split(ours, _ROWS_AT_A_TIME)])
    return lambda values: rows(values)[nearest].reshape(small.shape)
