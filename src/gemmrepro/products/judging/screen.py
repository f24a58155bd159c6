"""Pass the outputs that are plainly healthy, at a small part of the judge's cost. The screen never fails an output.

An output passes if one of these holds. docs/verdicts.md says why each is enough.

1. Every element is quiet, as quiet.py defines it, in one of the usual ways of ways.py.
2. Nothing was promised, and the error is the noise of usual partial sums, as usual_noise.py tests it. Their
   order must not be a fixed one, under which a plan would show more.
3. A usual plan gives every bit, as usual_plans.py tests it.
4. Every element is the exact value, rounded once.

The same code runs on NumPy's arrays and on a GPU's. A GPU first tries fused.py, which is the first test in one launch.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from gemmrepro.core.formats import Array, is_integer, widen
from gemmrepro.core.lazy import lazy
from gemmrepro.core.pytorch import unobserved
from gemmrepro.judge.deviation import Tally
from gemmrepro.judge.judgement import Basis, Judgement, Reason, Verdict, reason
from gemmrepro.judge.steps import NARROW_STEPS, Narrow, covered_by
from gemmrepro.judge.wording import worded
from gemmrepro.products.complex import is_complex
from gemmrepro.products.exact import quick_exact
from gemmrepro.products.groups import split_groups
from gemmrepro.products.judging.fixed_cuts import has_fixed_cut
from gemmrepro.products.judging.groups import is_mostly_in_no_group
from gemmrepro.products.judging.quiet import QuietTest, is_far_off, is_near
from gemmrepro.products.judging.residual import Residual
from gemmrepro.products.judging.survey import Survey, survey
from gemmrepro.products.judging.usual_noise import can_be_noise, is_usual_noise
from gemmrepro.products.judging.usual_plans import Replayed, replay_whole, replay_window
from gemmrepro.products.judging.way_results import is_told_apart
from gemmrepro.products.judging.ways import FULL_PRECISION, Way, usual_ways
from gemmrepro.products.operands import SIDES, Operands
from gemmrepro.products.product import (
    Product,
    Region,
    is_on_device,
    is_piece_on_device,
    piece_on_host,
    require_output_shape,
)
from gemmrepro.products.simulation.replay import replays_in_place
from gemmrepro.products.simulation.search.witnesses import LONGEST_SEARCHED

_MOST_REPLAYED = 2**32  # terms that are replayed whole after a survey, which takes one core most of a second
# A glance takes in so many rows and columns, or twice as many where K is short. That rules out most outputs that are
# not quiet.
_GLANCE, _SHORT_K = 16, 2**10
_FEW_TERMS = 2**22  # a CPU tests so many in a few times the time of a glance
# A GPU's tile: elements of the output and of each factor. Each costs a hundred launches, and takes up to 2 GiB.
_DEVICE_TILE = 2**22, 3 * 2**24

_NOISE = Way("partials", {})  # which stands for the second test
# A suite of tests calls one kernel again and again. So a GPU first tries what passed the last product of its kind,
# which spares it the glance. That changes no answer, since no output passes in two ways.
_last_ways: dict[tuple[Any, ...], Way] = {}


@dataclass(frozen=True)
class Passed:
    steps: tuple[Narrow, ...]  # the narrow ones that the kernel took
    basis: Basis
    reason: Reason
    permitted: bool | None = None
    may_be_other_steps: bool = False  # that make the same noise, and that only the judge can tell apart

    @property
    def verdict(self) -> Verdict:
        return "reduced-precision" if self.steps else "rounding"

    @property
    def explanations(self) -> list[list[Narrow]]:
        return [list(self.steps)] if self.steps else []


def _quiet(accumulator: str) -> Passed:
    return Passed((), "bound", reason("within-bound", accumulator=accumulator))


_QUIET = _quiet("fp32")
_EXACT = Passed((), "bound", reason("exact"))


def screen(operands: Operands, out: Array, allow: Collection[str] | None = None) -> Passed | None:
    """None means that the output needs the judge, and not that it is wrong."""
    return Screening(operands, out).passed(allow)


def judge_briefly(operands: Operands, out: Array, allow: Collection[str] | None = None) -> Judgement | None:
    """The screen's answer as a judgement, which has the errors and a cause, but no replay, element or tolerance."""
    screening = Screening(operands, out, with_tally=True)
    passed = screening.passed(allow)
    if passed is None:
        return None
    errors = screening.tally().errors()
    judgement = Judgement(
        passed.verdict, "", errors, basis=passed.basis, permitted=passed.permitted, explanations=passed.explanations
    )
    return worded(judgement, [passed.reason])


class Screening:
    """One output on its way through the screen. If it does not pass, the judge can go on from its survey."""

    def __init__(self, operands: Operands, out: Array, with_tally: bool = False, by_noise: bool = False) -> None:
        """`by_noise` is for a caller who can ask the judge later which steps the kernel took."""
        require_output_shape(operands, out)
        self.operands, self.out, self._by_noise = operands, out, by_noise
        self._with_tally = with_tally and not operands.activation  # the fused kernel's activations are only fp32
        self.survey: Survey | None = None  # once it has been needed
        self._is_started = False
        self._launched: Any = None
        self._fused_tally: Tally | None = None

    def passed(self, allow: Collection[str] | None) -> Passed | None:
        has_groups = self.operands.group_ends is not None
        if has_groups and is_mostly_in_no_group(self.operands, self.out):
            return None
        found: Passed | None = _QUIET
        if not self._is_plainly_quiet():
            with np.errstate(all="ignore"), unobserved():
                found = self._passed_groups(allow) if has_groups else self._passed_plain(allow)
        if found is None or allow is None:
            return found
        return Passed(found.steps, found.basis, found.reason, covered_by(allow) >= set(found.steps))

    def surveyed_ahead(self) -> Survey | None:
        """For a caller who needs the survey in any case. None if the product has none as a whole."""
        if self.operands.group_ends is None and not self._is_complex and self.out.size:
            with np.errstate(all="ignore"), unobserved():
                self.survey = survey(self.operands, self.out)
        return self.survey

    def tally(self) -> Tally:
        if self._fused_tally:
            return self._fused_tally
        if self.operands.group_ends is not None:
            return Tally.total([group.tally() for group in self._groups])
        if self.survey:
            return self.survey.tally
        tiles = self._product.tiles() if self.out.size else ()
        with np.errstate(all="ignore"), unobserved():
            return Tally.total([Tally.of(Residual(self._product.take(region))) for region in tiles])

    @property
    def _is_complex(self) -> bool:
        return is_complex(self.operands) or self.out.dtype.kind == "c"

    @lazy
    def _groups(self) -> list["Screening"]:
        groups = split_groups(self.operands)
        return [Screening(group.operands, self.out[group.place], self._with_tally) for group in groups]

    @lazy
    def _product(self) -> Product:
        return Product.of(self.operands, self.out)

    def _passed_groups(self, allow: Collection[str] | None) -> Passed | None:
        parts = []
        for group in self._groups:
            part = group.passed(allow)
            group.survey = None  # a model may have hundreds of groups, and each window takes megabytes
            if part is None:
                return None
            parts.append(part)
        taken = {step for part in parts for step in part.steps}
        loudest = max(parts, key=lambda part: len(part.steps))
        return replace(loudest, steps=tuple(step for step in NARROW_STEPS if step in taken))

    def _passed_plain(self, allow: Collection[str] | None) -> Passed | None:
        if self._is_complex:
            return None
        product = self._product
        if self.out.size == 0:
            return Passed((), "bound", reason("empty"))
        if is_integer(self.out.dtype):
            return _EXACT if _is_exact_in_fp64(product) and _is_exact(product) else None
        if way := self._passing_way(allow):
            return _in_way(way, product)
        can_search = product.k <= LONGEST_SEARCHED and not is_far_off(self._glance)
        if can_search and replays_in_place(product):
            can_search = not any(is_far_off(product.take(region)) for region in product.tiles())
            if can_search and (found := replay_whole(product, self._glance)):
                return _by_plan(found)

        self.survey = surveyed = self.survey or survey(self.operands, self.out)
        if surveyed.errors.misrounded == 0:
            return _EXACT
        if not can_search or surveyed.errors.non_finite or surveyed.is_far_off:
            return None
        return _by_plan(replay_window(product, product.take(Region(*surveyed.lines)), _MOST_REPLAYED))

    def _passing_way(self, allow: Collection[str] | None) -> Way | None:
        """Only a plan can show that a promise was broken, so a way that would break it is not tried."""
        product, on_device = self._product, is_on_device(self.out)
        ways = [way for way in usual_ways(product) if allow is None or covered_by(allow) >= set(way.steps)]
        ways += [_NOISE] if self._by_noise and allow is None and can_be_noise(product) else []
        is_cheap = self.out.size * product.k <= _FEW_TERMS
        first = _last_ways.get(product.kind, FULL_PRECISION) if on_device else FULL_PRECISION if is_cheap else None
        for way in sorted(ways, key=lambda way: way != first):
            if (way in (first, _NOISE) or is_near(self._glance, way)) and _passes_in(way, product):
                _last_ways[product.kind] = way
                return way
        return None

    def start(self) -> bool:
        """Whether a GPU is now at work on the output, so that the caller may as well do something else."""
        if not self._is_started and is_on_device(self.out):
            with unobserved():
                self._launched = _fused().launch(self.operands, self.out, self._with_tally)
        self._is_started = True
        return self._launched is not None

    def _is_plainly_quiet(self) -> bool:
        if not self.start():
            return False
        launched, self._launched = self._launched, None
        with unobserved():
            if not self._with_tally:
                return bool(launched.passes())
            self._fused_tally = launched.tally_if_it_passes()
        return self._fused_tally is not None

    @lazy
    def _glance(self) -> Product:
        """A few elements, on the CPU."""
        lines = slice(0, _GLANCE * (2 if self._product.k <= _SHORT_K else 1))
        corner = Region(slice(0, 1), lines, lines if self._product.shape[1] > 1 else slice(0, 4 * lines.stop))
        return piece_on_host(self._product.take(corner))


@cache
def _fused() -> Any:
    from gemmrepro.products.judging import fused  # imports torch

    return fused


def _passes_in(way: Way, product: Product) -> bool:
    tiles = product.tiles_within(*_DEVICE_TILE) if is_piece_on_device(product) else product.tiles()
    pieces = map(product.take, tiles)
    if way == _NOISE:
        return all(map(is_usual_noise, pieces)) and not has_fixed_cut(product)
    for number, piece in enumerate(pieces):
        test = QuietTest(way.fed(piece), way)
        if number == 0 and way.steps and not is_told_apart(piece, test):
            return False
        if not (_is_fused_quiet(test.piece, way) or test.passes()):
            return False
    return True


def _is_fused_quiet(fed: Product, way: Way) -> bool:
    """Weights that have been dequantised to 16 bits make a plain product."""
    out = fed.tensors["out"]
    if way.steps != ("dequantised",) or not is_on_device(out):
        return False
    operands = Operands.of(fed.without("out").tensors | {"activation": fed.activation or None})
    launched = _fused().launch(operands, out)
    return launched is not None and bool(launched.passes())


def _in_way(way: Way, product: Product) -> Passed:
    if not way.steps:
        return _quiet(product.accumulator)
    like = reason("like-legal", explanations=[list(way.steps)], format=product.format("out"))
    return Passed(way.steps, "statistics", like, may_be_other_steps=way == _NOISE)


def _is_exact_in_fp64(product: Product) -> bool:
    """Whether fp64 holds every sum of an integer product, as it does for inputs of one byte."""
    has_small_inputs = all(product.tensors[side].itemsize == 1 for side in SIDES)
    return product.is_integral and has_small_inputs and not product.has_epilogue


def _is_exact(product: Product) -> bool:
    pieces = map(product.take, product.tiles())
    return all(np.array_equal(quick_exact(piece), widen(piece.tensors["out"])) for piece in pieces)


def _by_plan(found: Replayed | None) -> Passed | None:
    if found is None:
        return None
    plan, steps = found
    return Passed(tuple(steps), "replay", reason("window-replayed", plan=str(plan), steps=steps, format=plan.out))
