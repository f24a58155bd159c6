"""The screen's test of partial sums in 16 bits, in any order: the error is plain noise, as loud as a usual kernel's.

Atomics land in another order every time, so no plan gives their bits, and the judge passes them by their noise. This
makes a stricter test of the same, on every element and on the device that holds it:

- The noise is no louder than that of the most slices that are usual, and it misrounds many elements.
- It is even. No element, piece of a line, line or tile is louder than the rest, or leans to one side.
- It is well below a usual term, so that no lost term can hide in it, and it follows no faint one.

Other narrow steps make such noise too, so this shows only that the output passes with nothing promised.
"""

import math

import numpy as np

from gemmrepro.core.formats import Array, limits, widen
from gemmrepro.judge.thresholds import (
    EVEN_NOISE,
    FAR_TAIL_OF_NOISE,
    LEAST_MISROUNDED,
    LEAST_TERM_OVER_NOISE,
    MOST_CUT_LEAN,
    MOST_LEAN,
    MOST_UNEVEN_LEVEL,
    RARE,
    SCREENED_MISROUNDED,
    SCREENED_NOISE,
    SCREENED_PEAK,
    SUSPECT,
    SUSPECT_TREND,
    TAIL_OF_NOISE,
    TELLING_PER_TERM,
)
from gemmrepro.products.judging.faint_faults import Agreements
from gemmrepro.products.judging.legal import most_usual_slices
from gemmrepro.products.judging.sums import Sums, sums_of_slices
from gemmrepro.products.judging.survey import SAMPLE_OUTPUTS
from gemmrepro.products.operands import SIDES
from gemmrepro.products.product import Product
from gemmrepro.products.simulation.plan import HALF_FORMATS

_TAKEN = {"a", "b", "out", "c", "bias", "alpha", "beta"}
_LONGEST_PART = 64
_PARTS = ((1, 32), (32, 1), (16, 16), (_LONGEST_PART, _LONGEST_PART), (1, math.inf), (math.inf, 1))
_SIMULATED = SAMPLE_OUTPUTS // 2


def can_be_noise(product: Product) -> bool:
    name = product.format("out")
    are_halves = name in HALF_FORMATS and all(product.format(side) == name for side in SIDES)
    has_one_alpha = "alpha" not in product.tensors or product.tensors["alpha"].size == 1
    is_plain = not product.activation and _TAKEN.issuperset(product.tensors) and has_one_alpha
    return are_halves and is_plain and math.prod(product.shape) >= SAMPLE_OUTPUTS and product.k > 1


def is_usual_noise(piece: Product) -> bool:
    sums = Sums(piece)
    reach = sums.finished(sums.spread)
    exact = sums.with_addends(sums.scaled(sums.exact))
    error, weight = sums.out - exact, 1 / reach
    in_half_ulps = np.abs(error) / limits(piece.format("out")).half_ulp(sums.out)
    error, result = error * weight, exact * weight
    size = np.abs(error)

    of_sizes = [size, np.square(error), widen(in_half_ulps > 1), widen(in_half_ulps > 4)]
    measures = np.stack([*of_sizes, error, error * result, np.square(result)]).reshape(-1, error.size)
    totals = np.asarray(np.concatenate([measures.sum(1), measures[:1].max(1)]))
    (level, square, misrounded, far_off, offset, agreement, of_result), worst = totals[:-1] / error.size, totals[-1]
    deviation = math.sqrt(square)
    # Stochastic rounding and truncation misround many elements too, but leave none more than an ulp off.
    is_of_sums = misrounded >= SCREENED_MISROUNDED * LEAST_MISROUNDED and far_off >= RARE
    is_even = level >= EVEN_NOISE * deviation and worst <= _most_deviations(error.size) * deviation
    # Tensor cores cut, so a long sum comes out a little too small.
    gain, most_cut = agreement / math.sqrt(of_result), TELLING_PER_TERM * piece.k * math.sqrt(of_result)
    trend = max(abs(offset), gain, -gain - min(most_cut, MOST_CUT_LEAN * deviation))
    is_centred = trend <= max(SUSPECT_TREND / math.sqrt(error.size), MOST_LEAN) * deviation
    if not (is_of_sums and is_even and is_centred):
        return False
    loudest = _loudest_usual_level(sums, weight)
    if level > SCREENED_NOISE * loudest or worst > SCREENED_PEAK * loudest:
        return False

    signed = error * (1 / deviation)
    louder = (size - level) * (1 / math.sqrt(square - level**2))
    if not _are_parts_alike(np.stack([louder, signed, signed * np.sign(exact), np.full_like(size, 1)])):
        return False
    agreements = Agreements(sums, error, weight)
    return agreements.faintest >= LEAST_TERM_OVER_NOISE and not agreements.suggest_a_fault


def _most_deviations(count: int) -> float:
    """Of the worst among so many elements."""
    largest_normal = math.sqrt(2 * math.log(count))
    return max(TAIL_OF_NOISE * largest_normal, FAR_TAIL_OF_NOISE * math.log(count))


def _loudest_usual_level(sums: Sums, weight: Array) -> float:
    """The mean error, on a corner, of the most slices that are usual, rounded and added in the output's format."""
    piece = sums.piece
    batches, rows, columns = next(piece.tiles_within(_SIMULATED, _SIMULATED * piece.k))
    a, b = sums.terms.a[batches, rows], sums.terms.b[batches, :, columns]
    slices = np.asarray(sums_of_slices(a, b, most_usual_slices(piece.k))) * sums.gain
    total = np.cumsum(slices.astype(np.float32).astype(piece.tensors["out"].dtype), axis=0)[-1]
    return float(np.mean(np.abs(widen(total) - slices.sum(0)) * np.asarray(weight[batches, rows, columns])))


def _are_parts_alike(scores: Array) -> bool:
    """For each element, in deviations: how loud it is, its error, that with a gain's sign, and a one to count it."""
    extents = scores.shape[2:]
    padding = [-extent % min(_LONGEST_PART, 1 << (extent - 1).bit_length()) for extent in extents]
    scores = np.pad(scores, [(0, 0), (0, 0), *((0, count) for count in padding)]) if any(padding) else scores
    kinds, batches, m, n = scores.shape
    totals = []
    for rows, columns in dict.fromkeys((int(min(rows, m)), int(min(columns, n))) for rows, columns in _PARTS):
        by_part = scores.reshape(kinds, batches * m // rows, rows, n // columns, columns).sum((2, 4))
        totals.append(by_part.reshape(kinds, -1))
    parts = np.concatenate(totals, 1)
    count = parts[-1]
    chance = (np.sqrt(count) + 1) * SUSPECT  # the one is for parts of a few elements, whose tails are not normal
    # Sums differ a little in their noise, and large parts would show any difference.
    is_louder = parts[0] > chance + count * MOST_UNEVEN_LEVEL
    leans = np.abs(parts[1:3]) > chance + count * MOST_LEAN
    return not (leans | is_louder).any()
