"""Pass the outputs that are plainly healthy, at a small part of the judge's cost. The screen never fails an output.

An output passes if one of these holds. None of them leaves an error large enough to hide a fault in.

1. Every element is the exact value, rounded once.
2. Every element is quiet, as quiet.py defines it.
3. A usual plan gives every bit, as usual_plans.py tests it.

The same code runs on NumPy's arrays and on a GPU's. A GPU first tries fused.py, which is the second test in one launch.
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
from gemmrepro.products.judging.groups import is_mostly_in_no_group
from gemmrepro.products.judging.quiet import is_quiet
from gemmrepro.products.judging.residual import Residual
from gemmrepro.products.judging.survey import Survey, survey
from gemmrepro.products.judging.usual_plans import Replayed, replay_whole, replay_window
from gemmrepro.products.operands import SIDES, Operands
from gemmrepro.products.product import Product, Region, is_on_device, piece_on_host, require_output_shape
from gemmrepro.products.simulation.replay import replays_in_place
from gemmrepro.products.simulation.search.witnesses import LONGEST_SEARCHED

_MOST_REPLAYED = 2**32  # terms that are replayed whole after a survey, which takes one core most of a second
# A glance takes in so many rows and columns, or twice as many where K is short. That rules out most outputs that are
# not quiet.
_GLANCE, _SHORT_K = 16, 2**10
_FEW_TERMS = 2**22  # a CPU tests so many in a few times the time of a glance


@dataclass(frozen=True)
class Passed:
    steps: tuple[Narrow, ...]  # the narrow ones that the kernel took
    basis: Basis
    reason: Reason
    permitted: bool | None = None

    @property
    def verdict(self) -> Verdict:
        return "reduced-precision" if self.steps else "rounding"

    @property
    def explanations(self) -> list[list[Narrow]]:
        return [list(self.steps)] if self.steps else []


_QUIET = Passed((), "bound", reason("within-bound", accumulator="fp32"))
_EXACT = Passed((), "bound", reason("exact"))


def screen(operands: Operands, out: Array, allow: Collection[str] | None = None) -> Passed | None:
    """None means that the output needs the judge, and not that it is wrong."""
    return Screening(operands, out).passed(allow)


def judge_briefly(operands: Operands, out: Array, allow: Collection[str] | None = None) -> Judgement | None:
    """The screen's answer as a judgement, which has the errors and a cause, but no replay, element or tolerance."""
    screening = Screening(operands, out)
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

    def __init__(self, operands: Operands, out: Array) -> None:
        require_output_shape(operands, out)
        self.operands, self.out = operands, out
        self.survey: Survey | None = None  # once it has been needed
        self._is_started = False
        self._launched: Any = None

    def passed(self, allow: Collection[str] | None) -> Passed | None:
        has_groups = self.operands.group_ends is not None
        if has_groups and is_mostly_in_no_group(self.operands, self.out):
            return None
        found: Passed | None = _QUIET
        if not self._is_plainly_quiet():
            with np.errstate(all="ignore"), unobserved():
                found = self._passed_groups() if has_groups else self._passed_plain()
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
        return [Screening(group.operands, self.out[group.place]) for group in split_groups(self.operands)]

    @lazy
    def _product(self) -> Product:
        return Product.of(self.operands, self.out)

    def _passed_groups(self) -> Passed | None:
        parts = []
        for group in self._groups:
            part = group.passed(None)
            group.survey = None  # a model may have hundreds of groups, and each window takes megabytes
            if part is None:
                return None
            parts.append(part)
        taken = {step for part in parts for step in part.steps}
        loudest = max(parts, key=lambda part: len(part.steps))
        return replace(loudest, steps=tuple(step for step in NARROW_STEPS if step in taken))

    def _passed_plain(self) -> Passed | None:
        if self._is_complex:
            return None
        product = self._product
        if self.out.size == 0:
            return Passed((), "bound", reason("empty"))
        if is_integer(self.out.dtype):
            return _EXACT if _is_exact_in_fp64(product) and _is_exact(product) else None
        is_cheap = self.out.size * product.k <= _FEW_TERMS and not is_on_device(self.out)
        if (is_cheap or is_quiet(self._glance)) and is_quiet(product):
            return _QUIET
        can_search = product.k <= LONGEST_SEARCHED
        if can_search and replays_in_place(product) and (found := replay_whole(product, self._glance)):
            return _by_plan(found)

        self.survey = surveyed = self.survey or survey(self.operands, self.out)
        if surveyed.errors.misrounded == 0:
            return _EXACT
        if not can_search or surveyed.errors.non_finite:
            return None
        return _by_plan(replay_window(product, product.take(Region(*surveyed.lines)), _MOST_REPLAYED))

    def start(self) -> bool:
        """Whether a GPU is now at work on the output, so that the caller may as well do something else."""
        if not self._is_started and is_on_device(self.out):
            with unobserved():
                self._launched = _fused().launch(self.operands, self.out)
        self._is_started = True
        return self._launched is not None

    def _is_plainly_quiet(self) -> bool:
        if not self.start():
            return False
        launched, self._launched = self._launched, None
        with unobserved():
            return bool(launched.passes())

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
