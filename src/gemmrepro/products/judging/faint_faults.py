"""Whether an error that is small in every element may still hold lost terms, or a lost addend.

The judge proves such a fault where the error follows it by `SIGNIFICANT` standard errors. The screens ask here first,
with a lower threshold and on at least as many elements, and leave any output that might have one to the judge.
"""

from typing import Any

import numpy as np

from gemmrepro.core.formats import Array, limits
from gemmrepro.core.lazy import lazy
from gemmrepro.judge.thresholds import (
    COHERENT,
    DRIFTING,
    ENOUGH,
    FAINT_FACTORS,
    LEAST_CUT_GAIN,
    NEAREST_ACTIVATIONS,
    OF_ONE_SIGN,
    SUSPECT,
    SUSPECT_TREND,
    UNCUT,
    UNCUT_PIECES,
)
from gemmrepro.products.activations import ACTIVATIONS
from gemmrepro.products.judging.sums import Sums
from gemmrepro.products.judging.survey import WINDOW_OUTPUTS
from gemmrepro.products.judging.way_results import WayOnPiece
from gemmrepro.products.operands import SIDES, companions

_OUTPUTS = 4 * WINDOW_OUTPUTS  # so that a fault stands out twice as far as it does in the judge's window
_STEP = 2.0**-20  # of the reach, over which a slope is taken
_FACTORS = np.array([sign * factor for factor in FAINT_FACTORS for sign in (-1, 1)])[:, None]


class Agreements:
    """How an error agrees with the terms of each k, and with each addend. All is in units of the error's variance."""

    def __init__(self, sums: Sums, error: Array, weight: Array) -> None:
        """`error` has been weighted. `weight` does the same to a change of the finished sums."""
        spans = next(sums.piece.tiles_within(_OUTPUTS, _OUTPUTS * max(sums.piece.k, 1)))
        batches, rows, columns = spans
        whole = slice(None)

        def corner(values: Array, *index: Any) -> Array:
            return values if values.size == 1 or error.size <= _OUTPUTS else values[index or spans]

        a, a_squared = (corner(x, batches, rows, whole) for x in (sums.terms.a, sums.squares[0]))
        b, b_squared = (corner(x, batches, whole, columns) for x in (sums.terms.b, sums.squares[1]))
        own_error, own_weight, of_terms = corner(error), corner(weight), corner(sums.scaled(weight))
        agreements = [_along_k(a, own_error * of_terms, b)]
        squares = [_along_k(a_squared, np.square(of_terms), b_squared)]
        for addend in sums.addends:
            pattern = corner(addend) * own_weight
            agreements.append(_total(pattern * own_error))
            squares.append(_total(np.square(pattern)))
        totals = np.asarray(np.concatenate([*agreements, *squares, _total(np.square(own_error))]))
        noise = totals[-1]
        self.agreement, self.square = totals[:-1].reshape(2, -1) / (noise / own_error.size)
        self.count, self.k, self.has_noise = own_error.size, sums.piece.k, noise != 0

    @lazy
    def suggest_a_fault(self) -> bool:
        """Whether the error is far likelier with some range of k, or an addend, changed by one of a few factors."""
        running = np.cumsum(2 * _FACTORS * self.agreement - _FACTORS**2 * self.square, axis=1)
        gains = running - np.minimum(np.minimum.accumulate(running, axis=1), 0)
        return bool(self.has_noise and not gains.max(initial=0) < SUSPECT**2)

    @property
    def faintest(self) -> float:
        """How many times the noise a usual term is, or an addend if that is less. Zeros cannot be lost."""
        terms, addends = (x[x > 0] for x in np.split(self.square / self.count, [self.k]))
        return float(np.sqrt(min([np.median(terms) if terms.size else 0, *addends])))


def is_plain_noise(tile: WayOnPiece, limit: Array) -> bool:
    """For a wide output, every element of which is within this limit of the way's result."""
    piece, activation = tile.piece, tile.piece.activation
    # A scale that was misread can change a sum by any amount.
    companions_given = piece.tensors.keys() & {name for side in SIDES for name in companions(side)}
    if piece.is_gated or any(piece.tensors[name].size > 1 for name in companions_given):
        return False
    if activation and not ACTIVATIONS[activation].exact and not limit.max() < NEAREST_ACTIVATIONS:
        return False

    # Where terms have one sign, TF32's own error averages out, and the judge can see structure beside it.
    if tile.way.step == "tf32" and np.abs(tile.exact).sum() > DRIFTING * tile.size.sum():
        return False

    reach, result = tile.finished(tile.size), tile.result()
    weight = by_size = np.where(reach > 0, 1 / reach, 0)
    saturates = piece.tensors["out"].itemsize == 1
    healthy = tile.stored(np.clip(result, -tile.form.largest, tile.form.largest) if saturates else result)
    error = (tile.out - healthy) * by_size
    if activation:  # a change of the sums goes through its slope
        weight = np.nan_to_num((tile.result(reach * _STEP) - result) / (reach * _STEP)) * by_size
    if Agreements(tile, error, weight).suggest_a_fault:
        return False
    may_be_split = piece.has_fp32_inputs and tile.way.step is None
    return not may_be_split or _is_uncut(tile, error, tile.scaled(tile.exact) * weight, result * by_size)


def _is_uncut(tile: Sums, error: Array, sums: Array, result: Array) -> bool:
    """Whether the sums cannot be those of split inputs. All three arrays have been weighted.

    Those run on tensor cores, and so come out too small, unless they are so short that they hardly err at all.
    """
    if not tile.piece.tensors.keys().isdisjoint(("scale_a", "scale_b", "scale_out")) or tile.gain.size > 1:
        return False  # to round their product makes a gain of its own
    agreements = error * sums
    # Noise may be shared along rows or along columns, as in slopes.py.
    shared = [np.square(agreements.sum(axis)) for axis in (1, 2)]
    of_sums = np.abs(tile.exact), tile.size, np.square(tile.stretches), np.square(tile.norm)
    totals = [agreements, *map(np.square, (error, sums, result)), *shared, *of_sums]
    agreement, noise, square, of_result, *others = np.asarray(np.concatenate(list(map(_total, totals))))
    by_column, by_row, ends, reaches, of_stretches, of_terms = others
    if noise == 0:
        return True
    # Sums that swing smoothly are cut both ways, which leaves no gain.
    if of_stretches > COHERENT * of_terms and ends < OF_ONE_SIGN * reaches:
        return False
    alpha, unit = np.float64(np.asarray(tile.gain).item()), limits("fp32").unit
    gain = agreement / square - (np.float32(alpha) / alpha - 1)
    standard_error = np.sqrt(max(noise / error.size * square, by_row, by_column)) / square
    is_above_cut = gain - UNCUT * standard_error > -LEAST_CUT_GAIN * unit
    has_no_gain = (
        min(error.size, tile.piece.k) >= ENOUGH and is_above_cut and abs(gain) <= SUSPECT_TREND * standard_error
    )
    return bool(has_no_gain and noise >= (UNCUT_PIECES * unit) ** 2 * max(square, of_result))


def _along_k(a: Array, weights: Array, b: Array) -> Array:
    """diag(A' W B'), by way of the smaller factor."""
    has_few_rows = a.shape[-2] < b.shape[-1]
    along: Array = (a * (weights @ b.mT)).sum((0, 1)) if has_few_rows else ((a.mT @ weights) * b).sum((0, 2))
    return along


def _total(values: Array) -> Array:
    """As an array of one, which stays on its device."""
    total: Array = values.reshape(1, -1).sum(1)
    return total
