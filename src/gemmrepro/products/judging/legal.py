"""Legal kernels, simulated on the very inputs that are being judged.

A bound on a narrow step is too wide to be of use: for fp8 at K = 14336 it exceeds the result. Real kernels err far
less, by an amount that depends on the data. So each step stands here for a ladder of kernels that take it, from the
quietest to the loudest that libraries have.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from gemmrepro.core.formats import FORMATS, Array, finite_part, limits, widen
from gemmrepro.core.lazy import lazy
from gemmrepro.judge.comparison import Kernel, Ladders, all_steady, unusual
from gemmrepro.judge.slopes import slope
from gemmrepro.judge.steps import Narrow
from gemmrepro.judge.thresholds import (
    ENOUGH,
    FULL_SIZE,
    LEAST_SLOPE,
    LONGEST_USUAL_FP8_SUM,
    MISSED,
    MOST_USUAL_SLICES,
    RARE,
    TOO_LOUD,
)
from gemmrepro.products.judging import effects
from gemmrepro.products.judging.bounds import fp8_fraction, narrow_output
from gemmrepro.products.judging.evidence import Evidence
from gemmrepro.products.judging.roundings import Rounding, best_shown, find_roundings
from gemmrepro.products.judging.survey import Sample
from gemmrepro.products.operands import SIDES, companions
from gemmrepro.products.product import K_AXIS, Product
from gemmrepro.products.simulation import epilogue
from gemmrepro.products.simulation.description import narrow_steps
from gemmrepro.products.simulation.feeding import is_quantised
from gemmrepro.products.simulation.plan import HALF_FORMATS, MOST_SLICES, Cut, Fields, Plan
from gemmrepro.products.simulation.replay import objection, replay_unstored
from gemmrepro.products.simulation.search.candidates import usual_plan

# One of each size of block and number of bits kept, among the GPUs that people run.
_ARCHITECTURES = ("hopper", "ada", "volta")
# Each rung has at most twice the roundings of the one before.
_SLICES = (2, 3, 4, 8, 16, 32, 66, MOST_SLICES)
# Slices that take tiles in turn, as Triton's do.
_DEALT_SLICES = (2, 4, 8, 16, 32, 64)
# What tensor cores cut off grows with the length of a chain. Halving it stands for splitting K in two.
_CHAIN_SHARES = tuple(2.0**-halvings for halvings in range(10))
_STEP = 16  # the k in one tensor-core step
_MOST_GPUS = 8  # in one machine, each of which may add a part of K
_TILE = 32  # the k in one tile of a typical kernel


def most_usual_slices(k: int) -> int:
    return min(MOST_USUAL_SLICES, max(math.ceil(k / _TILE), _MOST_GPUS))


class LegalKernels:
    """Nothing is simulated until it is asked for, and an output at full precision asks only for `full`."""

    def __init__(self, sample: Sample, allow: Collection[str]) -> None:
        self.bounds, self.residual, self.piece = sample.bounds, sample.residual, sample.residual.piece
        self.allow, self.out = allow, sample.residual.format

    @lazy
    def roundings(self) -> list[Rounding]:
        found = find_roundings(self.residual)
        for kernel in self.followed.get("subnormals", []):  # cutting a subnormal input is a part of flushing it
            evidence = Evidence.of(self.residual)
            misfit = np.abs(evidence.beyond_trend(evidence.shift - kernel.error)).sum()
            found = [each for each in found if each.misfit < misfit]
        if self.piece.k == 1 and not self.piece.activation and not self.residual.addend.any():
            return [each for each in found if not each.plan.products]  # to round that product is the last rounding
        return found

    @lazy
    def shown(self) -> Rounding | None:
        """The rounding of inputs or products that the error follows, if there is one."""
        return best_shown(self.roundings)

    @lazy
    def followed(self) -> Ladders:
        """Other changes to the inputs that the error follows."""
        evidence = Evidence.of(self.residual)

        def is_followed(kernel: Kernel) -> bool:
            if evidence.freedom < ENOUGH:
                return False
            fitted = slope(evidence.weighted(evidence.shift), evidence.weighted(kernel.error))
            return fitted.exceeds(FULL_SIZE[0]) and fitted.value < FULL_SIZE[1]

        changes: Ladders = {
            "subnormals": effects.flushing_inputs(self.residual),
            "cast-inputs": effects.casting_fp16(self.residual),
        }
        followed = {step: list(filter(is_followed, kernels)) for step, kernels in changes.items()}
        # A rounded alpha is a gain, which other errors have too, so only the very bits show it.
        followed["scalars"] = list(filter(self.nearly_gives, self._rounded_scalars))
        return {step: kernels for step, kernels in followed.items() if kernels}

    @lazy
    def _rounded_scalars(self) -> list[Kernel]:
        return effects.rounding_scalars(self.residual) if self.out in HALF_FORMATS else []

    @lazy
    def full(self) -> list[Kernel]:
        """At full precision, with one chain along K, which is the loudest order."""
        usual = self._usual(self.piece)
        plans = [usual, *(replace(usual, step=name) for name in (*_ARCHITECTURES, "fma"))]
        plans = [plan for plan in plans if not objection(plan, self.piece) and not narrow_steps(plan, self.piece)]
        plans += self._dequantising_exactly(usual)
        if self.piece.has_fp32_inputs and self.bounds.on_tensor_cores:
            plans += [replace(usual, step=name, inputs="tf32") for name in _ARCHITECTURES]
        return all_steady(self._simulate(plans, self.bounds.accumulator.unit, self.piece))

    def _dequantising_exactly(self, usual: Plan) -> list[Plan]:
        """MX and NVFP4 values fit in 16 bits, so a kernel may dequantise them and add all blocks in one chain."""
        if not self.piece.scaled_along_k:
            return []
        chains = (replace(usual, step="ada", inputs="", dequantise=name) for name in HALF_FORMATS)
        exact = (plan for plan in chains if not objection(plan, self.piece) and not narrow_steps(plan, self.piece))
        return list(islice(exact, 1))

    @lazy
    def common(self) -> Ladders:
        """The steps that a kernel may take unasked, and those that the caller has allowed."""
        ladders: Ladders = {
            "fp8-accumulator": self._short_fp8_sums(),
            "partials": self._partial_sums(),
            "accumulator": self._narrow_accumulators(),
            "scalars": self._rounded_scalars,
            "bias": self._late_epilogues(),
            "truncation": [kernel for kernel in self._truncating if self.nearly_gives(kernel)],
            "subnormals": self.followed.get("subnormals", []) + effects.flushing_sums(self.residual),
            "cast-inputs": unusual(self.followed.get("cast-inputs", [])),
        }
        if "quantised-inputs" in self.allow:
            ladders["quantised-inputs"] = list(effects.quantising_inputs(self.residual))
        for rounding in self.roundings:
            rivals_shown = self.shown is not None and self.shown.step != rounding.step
            if not rivals_shown and (rounding.step != "cast-inputs" or rounding.step in self.allow):
                ladders.setdefault(rounding.step, []).extend(self._kernels_that_round(rounding))
        return {step: kernels for step, kernels in ladders.items() if kernels}

    @lazy
    def with_rare(self) -> Ladders:
        """The common kernels, and those that are so loud that a fault is better told from the others without them."""
        plans = []
        if self.out in HALF_FORMATS:
            plans += [self._in_place(slice=width) for width in (_TILE, 2 * _TILE, 4 * _TILE)]
        if self.out == "fp16":  # only this format has an instruction that rounds after each term
            plans.append(replace(self._base, step="fma", accumulator="fp16"))
        rare: Ladders = {"accumulator": self._simulate(plans, self._unit), "truncation": self._truncating}
        merged = self.common | {step: self.common.get(step, []) + unusual(rare[step]) for step in rare}
        return {step: kernels for step, kernels in merged.items() if kernels}

    @lazy
    def equal_slices(self) -> list[Kernel]:
        """Many slices of nearly equal sums, of a width at which they all round the same way. No ladder has every width.

        Each addition then loses up to half an ulp. A slice's sum that varies by s ulps spreads those losses evenly, by
        the factor exp(-2 pi^2 s^2), which is the first term of their Fourier series. These kernels excuse nothing,
        since they would excuse any gain. They only keep such an error from being called a defect.
        """
        residual, ladder = self.residual, self.common.get("partials")
        if not ladder:
            return []
        slices = min(MOST_SLICES, max(residual.k / _STEP, 1))
        drift = np.maximum(residual.reach - residual.norm - residual.addend, 0)
        variance = np.maximum(np.square(residual.norm) - np.square(drift) / max(residual.k, 1), 0) / slices
        half_ulp = limits(self.out).half_ulp(drift)
        # The sum grows from zero, so the average addition has two thirds of the last one's ulp at most.
        worst = 2 / 3 * slices * half_ulp * np.exp(-2 * np.pi**2 * variance / np.square(2 * half_ulp))
        noisiest = max(ladder, key=lambda kernel: np.abs(kernel.error / self.bounds.size).sum())
        return [Kernel(noisiest.error + sign * worst / TOO_LOUD) for sign in (-1, 1)]

    @lazy
    def like_shown(self) -> set[Narrow]:
        """The steps that have the effect of the rounding that is shown.

        Where a sum or a slice has only one term, rounding the sum is the same as rounding the product.
        """
        if self.shown is None or self.shown.step != "products":
            return {self.shown.step} if self.shown else set()
        if self.piece.k <= MOST_SLICES:
            return {"products", "partials"}
        evidence = Evidence.of(self.residual)
        effect = evidence.beyond_trend(self.shown.effect)
        return {self.shown.step} | {
            step
            for step, kernels in self.common.items()
            if any(slope(evidence.beyond_trend(each.error), effect).exceeds(LEAST_SLOPE) for each in kernels)
        }

    def nearly_gives(self, kernel: Kernel) -> bool:
        """Whether a kernel gives the output's very bits, about as often as full precision gives the rounded result.

        That is the test for a step that is taken once, after the sum.
        """
        residual = self.residual

        def misses(each: Kernel, target: Array) -> int:
            return residual.count_misses(residual.exact + each.error, target)

        usual = max(misses(each, residual.rounded) for each in self.full)
        misrounded = residual.count_misses(residual.exact, residual.out)
        most = min(usual / MISSED + RARE * residual.out.size, MISSED * misrounded)
        return bool(misses(kernel, residual.out) <= most)

    def _kernels_that_round(self, rounding: Rounding) -> list[Kernel]:
        """The rounding's own effect, with as much of the loudest chain's error as shorter chains would have."""
        if rounding.plan.products:
            return all_steady([Kernel(rounding.effect)])
        plan = replace(rounding.plan, tile=_TILE) if rounding.step == "split-inputs" else rounding.plan
        # Ada cuts most often. It cannot run every plan, and then the rounding's own plan has to do.
        on_ada = self._simulate([replace(plan, step="ada")], piece=self.piece)
        chains = on_ada or self._simulate([plan], piece=self.piece)
        cuts = [share * (chain.error - rounding.effect) for chain in chains for share in _CHAIN_SHARES]
        return all_steady([Kernel(rounding.effect + cut) for cut in cuts or [np.zeros(1)]])

    def _simulate(self, plans: Iterable[Plan], rounding: float = 0, piece: Product | None = None) -> list[Kernel]:
        piece = piece or self._plain
        runnable = [plan for plan in dict.fromkeys(plans) if not objection(plan, piece)]
        return [Kernel(finite_part(replay_unstored(piece, plan) - self.residual.exact), rounding) for plan in runnable]

    @staticmethod
    def _usual(piece: Product) -> Plan:
        plan = usual_plan(piece)
        assert plan is not None  # every floating-point output has one
        return plan

    @lazy
    def _plain(self) -> Product:
        """The piece with its operands dequantised, once for all the kernels that differ only in their sums."""
        piece = self.piece
        if not any(is_quantised(piece, side) for side in SIDES):
            return piece
        values = {side: piece.dequantised(side).astype(FORMATS[piece.accumulator]) for side in SIDES}
        return piece.without(*companions("a"), *companions("b")).having(**values)

    @lazy
    def _base(self) -> Plan:
        return self._usual(self._plain)

    @lazy
    def _unit(self) -> float:
        """Of one rounding to the output's format, or zero if that format holds every partial sum exactly."""
        form = narrow_output(self.piece)
        if form is None:
            return 0
        is_exact = self.bounds.exact_in(form.fraction) & (self.residual.total >= form.tiny)
        return 0 if is_exact.all() and not self.piece.has_epilogue else form.unit

    def _in_place(self, **cut: Any) -> Plan:
        """Slices that are rounded, and added straight to an output that already holds C and the bias."""
        return replace(self._base, partials=self.out, join=self.out, bias="first", **cut)

    def _partial_sums(self) -> list[Kernel]:
        k = self.piece.k
        if self.out not in HALF_FORMATS:
            return []
        # A kernel's slice is at least one tensor-core step, but a few GPUs may share even a short K.
        counts = [count for count in _SLICES if count <= max(k / _STEP, min(k, _MOST_GPUS))]
        cuts = [Cut(count, _TILE if count * _TILE <= k else 1) for count in counts]
        plans = [self._in_place(split=cut) for cut in cuts]
        plans += [self._in_place(split=Cut(count), deal=_TILE) for count in _DEALT_SLICES if count * _TILE <= 2 * k]
        plans += [self._in_place(slice=_TILE)] if _TILE < k <= _TILE * MOST_SLICES else []
        # With the partial sums added in fp32, or only the running total rounded.
        plans += [replace(self._base, split=cut, partials=self.out) for cut in cuts[::2]]
        plans += [replace(self._base, split=cut, join=self.out) for cut in cuts[:2]]
        # Atomics land in any order, and where terms grow along K the last ones first is the loudest.
        a, b = (np.flip(self._plain.tensors[side], K_AXIS[side]).copy() for side in SIDES)
        backwards = [self._in_place(split=cut) for cut in cuts[1::2] + cuts[-1:]]

        most_usual = most_usual_slices(k)
        kernels = []
        for piece, ladder in ((self._plain, plans), (self._plain.having(a=a, b=b), backwards)):
            few = [plan for plan in ladder if plan.slices(k) <= most_usual]
            many = [plan for plan in ladder if plan not in few]
            kernels += self._simulate(few, self._unit, piece) + unusual(self._simulate(many, self._unit, piece))
        return kernels

    def _narrow_accumulators(self) -> list[Kernel]:
        """In 16 bits, no library has one unless it is asked to."""
        if self.piece.accumulator == "fp64":
            return self._in_fp32() if narrow_output(self.piece) else []
        if self.out not in HALF_FORMATS or self.piece.k == 0:
            return []
        if self.out == "bf16":  # no tensor core has one, so a kernel rounds after each tile
            widths = [width for width in (_STEP, _TILE, 4 * _TILE) if self.piece.k <= width * MOST_SLICES]
            return unusual(self._simulate([self._in_place(slice=width) for width in widths], self._unit))
        base = replace(self._base, accumulator="fp16")
        if self._plain.has_fp32_inputs:
            base = replace(base, step="hopper", inputs="fp16")
        plans = [replace(base, step=name) for name in _ARCHITECTURES]
        plans += [replace(base, split=Cut(count, _TILE)) for count in (3, 9, 27, 81) if count * _TILE <= self.piece.k]
        plans += [replace(base, step="fma", lanes=Cut(_TILE), fold="tree", products=self.out)]
        return unusual(self._simulate(plans, self._unit))

    def _in_fp32(self) -> list[Kernel]:
        """For fp64 inputs and a narrower output."""
        single = self.piece.having(**{side: self.piece.tensors[side].astype(np.float32) for side in SIDES})
        plans = [replace(self._usual(single), split=Cut(count)) for count in (1, 4, 16, 64)]
        return self._simulate(plans, limits("fp32").unit, single)

    def _short_fp8_sums(self) -> list[Kernel]:
        fraction = fp8_fraction(self.piece)
        if fraction is None:
            return []
        chunks = [chunk for chunk in (32, 128, 512, 2048) if chunk < self.piece.k]
        base = replace(self._usual(self.piece), inputs="")
        plans = [replace(base, step="hopper", chunk=chunk) for chunk in (*chunks, 0)]
        plans += [replace(base, step="ada", chunk=chunk) for chunk in (128, 0)]
        rounding = 0 if self.bounds.exact_in(fraction).all() else 2.0**-fraction
        # Block scales end the short sum with each block.
        is_always_short = self.piece.k <= LONGEST_USUAL_FP8_SUM or self.piece.scaled_along_k
        short = [plan for plan in plans if is_always_short or 0 < plan.chunk <= LONGEST_USUAL_FP8_SUM]
        long = [plan for plan in plans if plan not in short]
        kernels = self._simulate(short, rounding, self.piece) + unusual(self._simulate(long, rounding, self.piece))
        return all_steady(kernels)

    def _late_epilogues(self) -> list[Kernel]:
        if self.out not in HALF_FORMATS:
            return []
        given = self.piece.tensors
        late = {"bias": "bias" in given, "fuse": "c" in given, "activate": bool(self.piece.activation)}
        words = [word for word, applies in late.items() if applies]
        each_alone: list[Fields] = [{word: "late"} for word in words]
        all_together: list[Fields] = [dict.fromkeys(words, "late")] if words else []
        kernels = self._simulate([replace(self._base, **fields) for fields in each_alone + all_together], self._unit)
        return kernels + effects.rounding_the_gate(self.residual)

    @lazy
    def _truncating(self) -> list[Kernel]:
        if self.residual.piece.tensors["out"].itemsize >= FORMATS[self.piece.accumulator].itemsize:
            return []
        cut = epilogue.store(self.residual.exact, replace(self._base, store="cut"))
        return all_steady([Kernel(finite_part(widen(cut) - self.residual.exact))])
