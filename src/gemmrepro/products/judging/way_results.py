"""What a way of ways.py gives on one piece: from the exact sums, from a range of sums, and from one chain of them."""

from dataclasses import replace

import numpy as np

from gemmrepro.core.formats import FORMATS, Array, differ, limits, round_to, widen
from gemmrepro.core.lazy import lazy
from gemmrepro.judge.thresholds import ACTIVATION_ERROR, ACTIVATION_ERROR_IN_FP64, ENOUGH, TELLING_PER_TERM, TF32_CUTS
from gemmrepro.products.activations import ACTIVATIONS
from gemmrepro.products.judging.bounds import fp8_fraction
from gemmrepro.products.judging.sums import Sums
from gemmrepro.products.judging.ways import FULL_PRECISION, Way
from gemmrepro.products.product import DEVICE_TILE, Product, Region, is_piece_on_device
from gemmrepro.products.simulation.architectures import STEPS
from gemmrepro.products.simulation.plan import HALF_FORMATS, Plan
from gemmrepro.products.simulation.replay import objection, own_step, replay_sums
from gemmrepro.products.simulation.search.candidates import usual_plan

# The elements that tell two ways apart, and the values of a factor that a CPU takes for them.
_TELLING_OUTPUTS, _TELLING_INPUTS = 2**11, 2**20


class WayOnPiece(Sums):
    def __init__(self, fed: Product, way: Way, step: str = "") -> None:
        """`step` is the architecture whose chain is measured, if not that of the device that holds the piece."""
        super().__init__(fed)
        self.step = step or own_step(fed)
        self.way, self.form = way, limits(fed.format("out"))
        self.has_short_sums = way.step == "fp8-accumulator"

    @lazy
    def has_room(self) -> bool:
        """For a fault, under a limit that any order of sums can meet."""
        return self.piece.format("out") not in HALF_FORMATS and not fp8_fraction(self.piece)

    @lazy
    def plan(self) -> Plan:
        """Of a kernel that adds all of K in one chain, on tensor cores if they can take these inputs."""
        out = self.piece.format("out")
        if self.way.step == "tf32":
            return Plan(step=self.step, inputs="tf32-cut", out=out)  # which leaves them as they are
        if self.has_short_sums:
            return Plan(step=self.step, **self.way.words, out=out)
        plan = usual_plan(self.piece)
        assert plan is not None  # every floating-point output has one
        return replace(plan, step=self.step) if plan.step in STEPS else plan

    @lazy
    def chain(self) -> Array | None:
        """That kernel's sums. None for integers, which are exact, and for FMAs on a GPU, which it has to compile."""
        is_wanted = self.plan.step in STEPS or (self.plan.step == "fma" and not is_piece_on_device(self.piece))
        can_run = is_wanted and not objection(self.plan, self.piece)
        return widen(replay_sums(self.piece, self.plan)) if can_run else None

    @lazy
    def own_sums(self) -> Array:
        return self.chain if self.has_short_sums and self.chain is not None else self.exact

    def part(self, region: Region) -> "WayOnPiece":
        part = WayOnPiece(self.piece.take(region), self.way, self.step)
        if self.has_short_sums and not self.piece.is_gated:  # to cut them out takes far fewer steps than a replay
            vars(part)["own_sums"] = self.own_sums[region]
        return part

    def with_same_sums(self, piece: Product, way: Way) -> "WayOnPiece":
        """For another epilogue."""
        other = WayOnPiece(piece, way, self.step)
        vars(other)["own_sums"] = self.own_sums
        return other

    def gives(self, sums: Array, limit: Array) -> Array:
        """The elements that the way gives from some sum within the limit, which is on the finished sums."""
        low, high = self._outputs(sums, limit)
        if self.way.rounded:  # values that were rounded before often make ties, and those must go to even
            return self._is_between(self.stored(low), self.stored(high))
        if self.piece.tensors["out"].itemsize == 1:  # conversions to these formats may saturate
            low, high = np.minimum(low, self.form.largest), np.maximum(high, -self.form.largest)
        return self._is_between(low - self._half_ulp, high + self._half_ulp)

    def _is_between(self, low: Array, high: Array) -> Array:
        """An infinity is not, since taking one from another gives NaN."""
        is_between: Array = np.minimum(self.out - low, high - self.out) >= 0
        return is_between

    @lazy
    def _half_ulp(self) -> Array:
        return self.form.half_ulp(self.out)

    def result(self, change: Array | None = None) -> Array:
        """Before its last rounding, with any change to the finished sums."""
        scaled = self.scaled(self.own_sums)
        finished = self._finished(scaled if change is None else scaled + change)
        return self._activated(finished, finished) if self.piece.activation else finished

    def _outputs(self, sums: Array, limit: Array) -> tuple[Array, Array]:
        """The least and the greatest that the epilogue makes of sums within the limit."""
        scaled = self.scaled(sums)
        if not self.piece.activation and not self.way.rounded:
            finished = self.with_addends(scaled)
            return finished - limit, finished + limit
        ends = self._finished(np.stack([scaled - limit, scaled + limit]))
        if not self.piece.activation:
            return ends[0], ends[1]
        values = self._activated(ends[:, None], ends[None], self._function_error)
        values = values.reshape(-1, *values.shape[-3:])
        return values.min(0), values.max(0)

    def _finished(self, scaled: Array) -> Array:
        finished = self.with_addends(self.stored(scaled) if "sum" in self.way.rounded else scaled)
        return self.stored(finished) if "finished" in self.way.rounded else finished

    def _activated(self, finished: Array, beside: Array, function_error: float = 0) -> Array:
        """A gate is taken from `finished`, and what it multiplies from `beside`. An error adds a first axis."""
        columns = self.piece.shape[2]
        argument = finished[..., :columns] if self.piece.is_gated else finished
        values = ACTIVATIONS[self.piece.activation].function(argument)
        if function_error:
            own = np.abs(argument) * function_error
            values = np.stack([values - own, values + own])
        if self.piece.is_gated:
            values = (self.stored(values) if "gate" in self.way.rounded else values) * beside[..., columns:]
        return values * self.piece.value("scale_out") if "scale_out" in self.piece.tensors else values

    @property
    def _function_error(self) -> float:
        share = ACTIVATION_ERROR[self.piece.activation]
        if self.has_room:  # a gain of that size could be proven there, so only precise functions pass
            share = min(share, ACTIVATION_ERROR["gelu"])
        return min(share, ACTIVATION_ERROR_IN_FP64) if self.piece.accumulator == "fp64" else share

    def stored(self, values: Array) -> Array:
        """By way of the accumulator, as in a kernel."""
        return widen(values.astype(FORMATS[self.piece.accumulator]).astype(self.piece.tensors["out"].dtype))


def is_told_apart(piece: Product, tile: WayOnPiece) -> bool:
    """Whether each of the way's steps changes many values by more than fp32 sums could, and swallows no addend.

    `piece` is the tile's, before it was fed.
    """
    way = tile.way
    inputs = DEVICE_TILE[1] if is_piece_on_device(piece) else _TELLING_INPUTS
    region = next(piece.tiles_within(_TELLING_OUTPUTS, inputs))
    corner = tile.part(region)
    rivals = [WayOnPiece(piece.take(region), FULL_PRECISION._replace(rounded=way.rounded))] if way.step else []
    rivals += [corner.with_same_sums(corner.piece, way._replace(rounded=()))] if way.rounded else []
    if "sum" in way.rounded:
        addends = piece.tensors.keys() & {"c", "bias"}
        rivals += [corner.with_same_sums(corner.piece.without(name), way) for name in addends]
    own, *others = np.asarray(np.stack([each.result() for each in (corner, *rivals)]))
    cut_per_term = TELLING_PER_TERM * (TF32_CUTS if way.step == "tf32" else 1)
    noise = cut_per_term * piece.k * np.sqrt(np.mean(np.square(own)))
    stored = widen(round_to(own, piece.tensors["out"].dtype))

    def tells(rival: Array) -> bool:
        changed = differ(stored, widen(round_to(rival, piece.tensors["out"].dtype))) & (np.abs(own - rival) > noise)
        return np.unique(stored[changed]).size >= ENOUGH

    return all(map(tells, others))
