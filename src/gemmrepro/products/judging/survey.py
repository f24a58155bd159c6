"""Where to look: one pass over an output of any size picks a window, and kernels are simulated on a sample of that.

The pass runs in bounded memory, on the device that holds the tensors. Only the window comes to the CPU.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gemmrepro.core.formats import Array, finite_part
from gemmrepro.core.lazy import lazy
from gemmrepro.judge.deviation import Tally
from gemmrepro.judge.judgement import Errors
from gemmrepro.judge.places import OTHER_AXES, TILE, Lines
from gemmrepro.judge.thresholds import FAR_OFF
from gemmrepro.products.judging.bounds import Bounds, sum_error
from gemmrepro.products.judging.residual import Residual
from gemmrepro.products.operands import Operands
from gemmrepro.products.product import Product, Region, piece_on_host

WINDOW_OUTPUTS = 2**16
WINDOW_INPUTS = 2**22
_FAR_OFF_WINDOW_INPUTS = 3 * 2**19  # a fault of that size shows in fewer elements


@dataclass(frozen=True)
class Survey:
    """The window is the whole of a small output. Of a large one, it is the worst places and a sample of the rest."""

    operands: Operands
    product: Product
    tally: Tally
    piece: Product  # the window's part of the tensors, on the CPU
    lines: Lines  # the window's place in the output
    worst: Sequence[Array] = ()  # for each batch, row and column of a large output, the largest share of the bound
    whole: Residual | None = None  # of a small output, which the survey has already worked out

    @lazy
    def errors(self) -> Errors:
        return self.tally.errors()

    @lazy
    def window(self) -> Residual:
        return self.whole or Residual(self.piece)

    @property
    def is_whole(self) -> bool:
        return self.piece.shape == self.product.shape

    @property
    def is_far_off(self) -> bool:
        return Bounds(self.whole).is_far_off if self.whole else _is_far_off(self.product, self.worst)

    @property
    def tile_numbers(self) -> Array:
        """For each element of the window, a number that it shares with the rest of its tile."""
        bands = (np.unique(lines // TILE, return_inverse=True)[1] for lines in self.lines[1:])
        return np.ravel_multi_index(np.ix_(np.arange(len(self.lines[0])), *bands), self.window.out.shape)

    def at(self, lines: Lines) -> "Survey":
        """The same survey, with these lines as its window."""
        return replace(self, piece=piece_on_host(self.product.take(Region(*lines))), lines=lines, whole=None)

    def toward(self, is_wrong: Callable[[Residual], Array]) -> "Survey":
        """The same survey, with a window on the lines that have most such elements."""
        counts, fullest = [np.zeros(extent) for extent in self.product.shape], _Peak()
        for region in self.product.tiles():
            wrong = is_wrong(Residual(self.product.take(region)))
            fullest = fullest.raised_by(wrong * wrong.sum(1, keepdims=True) * wrong.sum(2, keepdims=True), region)
            for lines, span, others in zip(counts, region, OTHER_AXES, strict=True):
                lines[span] += np.asarray(wrong.sum(others))
        return self.at(_window_lines(self.product, counts, [fullest], WINDOW_INPUTS))

    def lines_of(self, region: Region) -> Lines:
        batches, rows, columns = map(np.arange, self.product.shape)
        return batches[region.batches], rows[region.rows], columns[region.columns]

    def as_masks(self, lines: Lines) -> Lines:
        batches, rows, columns = map(np.isin, map(np.arange, self.product.shape), lines)
        return batches, rows, columns

    def locate(self, is_wrong: Callable[[Residual], Array], above: float = -1) -> tuple[int, Lines]:
        """How many elements are wrong, and which batches, rows and columns have one, in tiles with a share `above`."""
        count, hit = 0, [np.zeros(extent, bool) for extent in self.product.shape]
        tiles = (tile for tile in self.product.tiles() if self._largest_share(tile) > above)
        for region in [Region(*[slice(None)] * 3)] if self.is_whole else tiles:
            wrong = is_wrong(self.window if self.is_whole else Residual(self.product.take(region)))
            count += int(wrong.sum())
            for lines, span, others in zip(hit, region, OTHER_AXES, strict=True):
                lines[span] |= np.asarray(wrong.any(others))
        return count, (hit[0], hit[1], hit[2])

    def _largest_share(self, tile: Region) -> float:
        """No element of the tile uses more of the bound than this."""
        return min(float(lines[span].max()) for lines, span in zip(self.worst, tile, strict=True))


def survey(operands: Operands, out: Array) -> Survey:
    product = Product.of(operands, out)
    shape = _window_shape(product, WINDOW_INPUTS)
    if shape == product.shape:
        whole = Residual(piece_on_host(product.whole()))
        every_line = (np.arange(shape[0]), np.arange(shape[1]), np.arange(shape[2]))
        return Survey(operands, product, Tally.of(whole), whole.piece, every_line, whole=whole)

    # glibc gives each tile's arrays back to the system, at great cost, until it has once freed a larger block.
    np.empty(2**24, np.uint8)
    measures = _measure(product)
    inputs = _FAR_OFF_WINDOW_INPUTS if _is_far_off(product, measures.worst) else WINDOW_INPUTS
    lines = _window_lines(product, measures.worst, [measures.worst_element, measures.largest_element], inputs)
    window = piece_on_host(product.take(Region(*lines)))
    return Survey(operands, product, Tally.total(measures.tallies), window, lines, measures.worst)


def _is_far_off(product: Product, worst: Sequence[Array]) -> bool:
    """A share above 1 is one of the true bound, which is about the sums' error times the reach."""
    return bool(worst[0].max() > max(FAR_OFF / max(_sum_error(product), np.finfo(float).tiny), 1))


class _Peak(NamedTuple):
    value: float = -np.inf
    place: tuple[int, ...] = (0, 0, 0)

    def raised_by(self, values: Array, tile: Region) -> "_Peak":
        """Of equal values the first in the output stands, however that was cut into tiles."""
        at = np.unravel_index(np.argmax(values), values.shape)
        corner = (span.start for span in tile if isinstance(span, slice))
        found = _Peak(float(values[at]), tuple(int(start + offset) for start, offset in zip(corner, at, strict=True)))
        is_first_of_equals = found.value == self.value and found.place < self.place
        return found if found.value > self.value or is_first_of_equals else self


class _Measures:
    def __init__(self, product: Product) -> None:
        self.tallies: list[Tally] = []
        self.worst = [np.zeros(extent) for extent in product.shape]
        self.worst_element = self.largest_element = _Peak()

    def add(self, tile: Region, residual: Residual, bound: Array) -> None:
        excess = residual.excess
        share = np.divide(excess, bound, out=np.zeros_like(excess), where=(excess > 0) & (bound < np.inf))
        self.tallies.append(Tally.of(residual))
        self.worst_element = self.worst_element.raised_by(share, tile)
        self.largest_element = self.largest_element.raised_by(np.abs(finite_part(residual.exact)), tile)
        for lines, span, others in zip(self.worst, tile, OTHER_AXES, strict=True):
            lines[span] = np.maximum(lines[span], np.asarray(share.max(others)))


def _measure(product: Product) -> _Measures:
    """Each element's share of the cheapest bound that all elements meet, or else of the true one.

    One bound serves the whole output, so the window is the same whether tiles suit a CPU's cache or a GPU.
    """
    tiles = list(product.tiles())
    bounds = [_bound_by_result, _bound_by_first_terms, _true_bound]
    measures, done = _Measures(product), 0
    while done < len(tiles):
        residual = Residual(product.take(tiles[done]))
        bound, tried = bounds[0](residual), len(bounds)
        while len(bounds) > 1 and not np.all(residual.excess <= bound):
            del bounds[0]
            bound = bounds[0](residual)
        if done and len(bounds) < tried:  # the earlier tiles were measured by another bound
            measures, done = _Measures(product), 0
        else:
            measures.add(tiles[done], residual, bound)
            done += 1
    return measures


def _bound_by_result(residual: Residual) -> Array:
    """This and the next are below the true bound. They cost at most a sixteenth of a product, and it costs three."""
    if residual.piece.activation:  # the sum may be far smaller or larger than what comes out
        return np.zeros((1, 1, 1))
    return _sum_error(residual.piece) * np.abs(finite_part(residual.exact))


def _bound_by_first_terms(residual: Residual) -> Array:
    if residual.piece.activation:
        return np.zeros((1, 1, 1))
    a, b, gain = residual.terms[:3]
    head = max(residual.k // 16, 128)
    norm = np.sqrt(np.square(a[..., :head]) @ np.square(b[..., :head, :]))
    bound: Array = np.fmax(_bound_by_result(residual), _sum_error(residual.piece) * np.abs(gain) * norm)
    return bound


def _true_bound(residual: Residual) -> Array:
    return Bounds(residual, seek_exactness=False).expected


def _sum_error(piece: Product) -> float:
    return sum_error(piece, tensor_cores=not piece.has_fp32_inputs)


def _window_shape(product: Product, inputs: int) -> tuple[int, int, int]:
    batches, m, n = product.shape
    lines = max(1, inputs // max(product.k, 1))
    side = int(WINDOW_OUTPUTS**0.5)
    rows = min(m, lines, max(side, WINDOW_OUTPUTS // max(n, 1)))
    columns = min(n, lines, WINDOW_OUTPUTS // max(rows, 1))
    group = min(WINDOW_OUTPUTS // max(rows * columns, 1), lines // max(rows, columns, 1))
    return min(batches, max(group, 1)), rows, columns


def _window_lines(product: Product, worst: Sequence[Array], needed: list[_Peak], inputs: int) -> Lines:
    places = zip(*(peak.place for peak in needed), strict=True)
    batches, rows, columns = map(_choose, worst, places, _window_shape(product, inputs), (1, TILE, TILE))
    return batches, rows, columns


def _choose(worst: Array, needed: tuple[int, ...], count: int, group: int) -> Array:
    """`count` lines in aligned groups: those needed, the worst quarter, and others at random."""
    group = group if count >= 4 * group else 1
    ranked = np.argsort(-np.maximum.reduceat(worst, np.arange(0, len(worst), group)), kind="stable")
    wanted = -(-count // group)
    sample = np.random.default_rng(0).permutation(len(ranked))[:wanted]
    chosen = list(dict.fromkeys([*(line // group for line in needed), *ranked[: wanted // 4], *sample]))[:wanted]
    lines = (np.sort(chosen)[:, None] * group + np.arange(group)).ravel()
    return np.extract(lines < len(worst), lines)


# A thousand elements give the size of the noise to 2%.
SAMPLE_OUTPUTS = 2**10
SAMPLE_TERMS = 2**24  # fewer elements where K is long, since some thirty kernels add them all
_LEAST_OUTPUTS = 2**6
# The values of a factor that are simulated for an output that is far off. One row would otherwise take 1,024 columns.
_FAR_OFF_SAMPLE_INPUTS = 2**19
_WORST = 4


@dataclass(frozen=True)
class Sample:
    bounds: Bounds
    lines: Lines  # its place in the window
    counted: Array  # the elements that go into averages: distinct ones, and none that was chosen for being bad

    @property
    def residual(self) -> Residual:
        return self.bounds.residual

    def of(self, values: Array) -> Array:
        """From values for the whole window."""
        return np.asarray(values[np.ix_(*self.lines)])


def draw_sample(bounds: Bounds, among: Array) -> Sample:
    """`among` are the elements of the window that the sample is to stand for."""
    window = bounds.residual
    candidates = [np.flatnonzero(among.any(others)) for others in OTHER_AXES]
    most_lines = (
        max(_FAR_OFF_SAMPLE_INPUTS // max(window.k, 1), _LEAST_OUTPUTS) if bounds.is_far_off else SAMPLE_OUTPUTS
    )
    counts = _shape([min(len(lines), most_lines) for lines in candidates], window.k)
    if tuple(counts) == window.out.shape:
        return Sample(bounds, (candidates[0], candidates[1], candidates[2]), window.distinct & among)

    badness = np.where(window.finite, window.excess / bounds.size, 0)
    worst = np.unravel_index(np.argsort(-badness, axis=None, kind="stable")[:_WORST], badness.shape)
    random = np.random.default_rng(0)
    batches, rows, columns = (
        np.sort(list(dict.fromkeys([*needed, *random.permutation(lines)]))[:count])
        for needed, lines, count in zip(worst, candidates, counts, strict=True)
    )
    unbiased = among.copy()
    unbiased[worst] = False
    part = Residual(window.piece.take(Region(batches, rows, columns)))
    return Sample(Bounds(part), (batches, rows, columns), part.distinct & unbiased[np.ix_(batches, rows, columns)])


def _shape(extents: list[int], k: int) -> list[int]:
    """As square as it can be, with further batches only where one is too small."""
    outputs = int(np.clip(SAMPLE_TERMS // max(k, 1), _LEAST_OUTPUTS, SAMPLE_OUTPUTS))
    batches, m, n = extents
    rows = min(m, max(int(outputs**0.5), outputs // n))
    columns = min(n, outputs // rows)
    return [min(batches, max(outputs // (rows * columns), 1)), rows, columns]
