"""The screen's test of a way to compute a product: every element is what that way gives, in some order of fp32 sums.

An element is quiet if it is the way's result, rounded, for some sum that is at most this far from the exact one:

    u * sqrt(K) * reach  +  1.5 * |chain - exact|

u is the accumulator's unit roundoff. The first term is what K roundings to nearest add up to, which the judge allows
whatever its simulated kernels do. The second is what tensor cores cut. It depends on the data, so it is measured on one
chain, which is one of those kernels. A sum that may be exact in every order is allowed neither.

In a 16-bit output the limit is also kept below an eighth of the resolution, which leaves no room for a fault that could
be proven. A wider output has that room, so faint_faults.py looks into its error too.

Cheaper limits that are below this one are tried first. They run on the device that holds the tensors, and only a few
elements that they leave in doubt come to the CPU.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gemmrepro.core.formats import FORMATS, Array, limits, widen
from gemmrepro.core.lazy import lazy
from gemmrepro.judge.thresholds import (
    CUTTING,
    FAR_OFF,
    LEAST_FAULT,
    ORDERS_OF_EPILOGUES,
)
from gemmrepro.products.judging.bounds import epilogue_roundings, fp8_fraction, narrow_output
from gemmrepro.products.judging.faint_faults import is_plain_noise
from gemmrepro.products.judging.way_results import WayOnPiece
from gemmrepro.products.judging.ways import FULL_PRECISION, Way
from gemmrepro.products.product import Product, is_piece_on_device, piece_on_host
from gemmrepro.products.simulation.architectures import STEPS
from gemmrepro.products.simulation.replay import replays_at_once

_SOME_TERMS = 128  # from which the quantum of all is bounded
# Beyond so many terms, a CPU takes such a share of the elements one by one in less time than all together. A GPU hands
# it no more terms than that.
_FEW_TERMS, _FEW_IN_DOUBT = 2**20, 2**-7


class Allowance(NamedTuple):
    """The factors of the limit, as shares of the reach. fused_kernel.py takes them too."""

    luck: float
    most: float  # that leaves no room for a fault
    if_exact: float  # where the sum may be exact, and only the epilogue rounds


def allowance_for(k: int, accumulator: str, resolution: float, has_epilogue: bool) -> Allowance:
    unit = limits(accumulator).unit
    if_exact = epilogue_roundings(k) * unit / 2 if has_epilogue else 0.0
    return Allowance(unit * math.sqrt(k), LEAST_FAULT * resolution, if_exact)


def _least_resolution(piece: Product) -> float:
    """`Bounds.resolution` is at least this share of the reach."""
    form, fraction = narrow_output(piece), fp8_fraction(piece)
    return max(2.0**-fraction if fraction else 2 * limits(piece.accumulator).unit, form.unit / 2 if form else 0)


def is_near(piece: Product, way: Way) -> bool:
    """Whether every element is quiet. Then so is every element of any part."""
    return QuietTest(way.fed(piece), way).quiet_within() is not None


def is_far_off(piece: Product) -> bool:
    """Whether some element is beyond every usual kernel, or is not finite."""
    tile = WayOnPiece(piece, FULL_PRECISION)
    limit = tile.finished(tile.size) * FAR_OFF
    return not tile.gives(tile.exact, limit).all()


class _Limit(NamedTuple):
    sums: Array  # the bare sums that it lies around
    limit: Array  # on the finished sums
    leaves_no_room: bool
    is_of_one_order: bool = False


class QuietTest(WayOnPiece):
    def passes(self) -> bool:
        """Whether every element is quiet, and the error can hide no fault."""
        found = self.quiet_within()
        return found is not None and (found.leaves_no_room or is_plain_noise(self, found.limit))

    @lazy
    def allowance(self) -> Allowance:
        piece = self.piece
        return allowance_for(piece.k, piece.accumulator, _least_resolution(piece), piece.has_epilogue)

    def quiet_within(self) -> _Limit | None:
        """The first limit that all elements meet, or else all but a few that meet a later one."""
        piece = self.piece
        if self.way == FULL_PRECISION and piece.has_fp32_inputs and not self.has_room:
            return None  # too few of its sums' bits are left to tell split inputs by
        most_in_doubt = math.prod(piece.shape) * _FEW_IN_DOUBT if math.prod(piece.shape) * piece.k > _FEW_TERMS else 0
        if is_piece_on_device(piece):
            most_in_doubt = min(most_in_doubt, _FEW_TERMS // max(piece.k, 1))
        for each in self._limits():
            in_doubt = ~self.gives(each.sums, each.limit)
            count = np.count_nonzero(in_doubt)
            if count == 0:
                return each
            if count <= most_in_doubt and not each.is_of_one_order:
                few = QuietTest(piece_on_host(piece.elements(np.nonzero(in_doubt))), self.way, self.step)
                return each if any(few.gives(later.sums, later.limit).all() for later in few._limits()) else None
        return None

    def _limits(self) -> Iterator[_Limit]:
        """The cheapest first."""
        piece = self.piece
        is_chain_cheap = replays_at_once(piece) and self.plan.step in STEPS
        if (self.has_short_sums or is_chain_cheap) and self.chain is not None:
            yield self._beside_chain(self.chain)
        if self.has_short_sums:
            # Short sums are added in fp32, in any order. One long sum has only its own.
            if self.chain is not None and (self.way.words["chunk"] or piece.scaled_along_k):
                yield self._around(self.chain, self.size, True)
            return
        if not self.has_room and not is_piece_on_device(piece):
            yield self._around(self.exact, self.first_size, self._has_rounded)
        size = self.size
        can_round = self._has_rounded
        if piece.accumulator == "fp64" or not (self.has_room or is_chain_cheap):
            can_round = can_round | (size >= self._exact_below)
        elif self.has_room and (self.way.step or not piece.has_fp32_inputs):
            # Sums of short products often fit in fp32 by chance, and a wide output shows every rounding on their way.
            can_round = can_round | (widen(self.stretches.astype(np.float32)) != self.stretches).any(0)
        if not is_chain_cheap:
            yield self._around(self.exact, size, can_round)
        cut = None if self.chain is None else np.abs(self.scaled(self.chain - self.exact)) * CUTTING
        if is_chain_cheap:
            yield self._around(self.exact, size, can_round, cut)
        yield self._around(self.exact, self.full_size, can_round | (self.full_size >= self._exact_below), cut)

    @lazy
    def _has_rounded(self) -> Array:
        """On inputs where no order can round, the accumulator holds the sum."""
        rounded: Array = widen(self.exact.astype(FORMATS[self.piece.accumulator])) != self.exact
        return rounded

    @lazy
    def _exact_below(self) -> Array:
        """No sum is exact in every order if it reaches this. A few terms from all along K bound their quantum."""
        step = max(self.piece.k // _SOME_TERMS, 1) | 1
        a, b = _lowest_bit(self.terms.a[..., ::step], -1), _lowest_bit(self.terms.b[..., ::step, :], -2)
        below: Array = a * (1 / limits(self.piece.accumulator).unit) * b
        return below

    def _beside_chain(self, chain: Array) -> _Limit:
        """The very sums of a legal kernel, which leave only the order of the epilogue open."""
        unit, (luck, most, if_exact) = limits("fp32").unit, self.allowance
        share = min(ORDERS_OF_EPILOGUES * unit, luck, if_exact, max(most, 2 * unit))
        limit = self.finished(np.abs(chain)) * share if share else np.zeros((1, 1, 1))
        return _Limit(chain, limit, leaves_no_room=True, is_of_one_order=True)

    def _around(self, sums: Array, size: Array, can_round: Array | bool, cut: Array | None = None) -> _Limit:
        luck, most, if_exact = self.allowance
        reach = self.finished(size)
        limit = reach * luck if cut is None else reach * luck + cut
        if can_round is not True:
            limit = np.where(can_round, limit, reach * min(if_exact, luck))
        if not self.has_room:
            limit = np.minimum(limit, np.minimum(reach, self.form.largest) * most)
        return _Limit(sums, limit, not self.has_room)


def _lowest_bit(values: Array, axis: int) -> Array:
    """Along the axis. It is `quantum` in a third of the steps, for finite fp64 values that are not subnormal."""
    bits, fraction = values.view(np.int64), limits("fp64").fraction
    significand = bits | (1 << fraction)
    lowest = widen(significand & -significand) * limits("fp64").half_ulp(values) * 2
    least: Array = np.where(values == 0, np.inf, lowest).min(axis, keepdims=True, initial=np.inf)
    return least
