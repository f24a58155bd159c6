"""The screen's third test: a plan of the kind that libraries use gives every bit.

On a GPU the plan is held to the whole output, which costs less there than a survey. Otherwise it is held to the
survey's window, and to the rest too if it takes a narrow step.
"""

import math
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from gemmrepro.core.lazy import lazy
from gemmrepro.judge.steps import Narrow
from gemmrepro.products.exact import Terms
from gemmrepro.products.judging.bounds import fit_tf32
from gemmrepro.products.judging.by_replay import (
    steps_taken,
    swallowed_addend,
    tells_from,
    with_wide_sums,
    without_idle_steps,
)
from gemmrepro.products.judging.residual import Residual
from gemmrepro.products.judging.survey import WINDOW_OUTPUTS
from gemmrepro.products.product import Product, piece_on_host
from gemmrepro.products.simulation.plan import Plan
from gemmrepro.products.simulation.replay import first_miss, objection
from gemmrepro.products.simulation.search.usual import usual_fit
from gemmrepro.products.simulation.search.witnesses import EFFORT, Search

# Kernels with any other step are rare, or loud enough to hide a fault, so the judge looks at them.
_USUAL_STEPS = {"tf32", "fp8-accumulator", "dequantised", "partials", "bias"}
_EFFORT = EFFORT // 8
_AT_ONCE = 2**30  # terms that a GPU replays in about the time that it takes to start
# The three orders of multiplying by two scales differ in so few elements that the window may not tell them apart.
_MOST_PLANS = 3
_CORNER = 2**12  # elements, enough to rule out most wrong plans
_MOST_RECENT = 2  # plans that are remembered for each kind of product

# A suite of tests calls one kernel again and again, and the search takes several times as long as the replay.
_recent: dict[tuple[Any, ...], list[Plan]] = {}


class Replayed(NamedTuple):
    plan: Plan
    steps: list[Narrow]


def replay_whole(product: Product, glance: Product) -> Replayed | None:
    """On a GPU. `glance` is a few of its elements, on the CPU."""
    if not np.isfinite(product.tensors["out"]).all():
        return None
    # Where the product is large, a plan has to give a part of it before it runs on the rest.
    window = product if math.prod(product.shape) * product.k <= _AT_ONCE else product.corner(WINDOW_OUTPUTS)
    test = _PlanTest(product, window, Residual(glance), is_surveyed=False, most_terms=math.inf)
    recent = _recent.get(product.kind, [])
    found = next(filter(None, map(test.remembered, recent)), None) or test.searched()
    if found:
        _recent[product.kind] = list(dict.fromkeys([found.plan, *recent]))[:_MOST_RECENT]
    return found


def replay_window(product: Product, window: Product, most_terms: int) -> Replayed | None:
    """`window` has the output's worst elements. Beyond `most_terms`, the rest is replayed on a net."""
    sieve = Residual(piece_on_host(window.corner(_CORNER)))
    return _PlanTest(product, window, sieve, is_surveyed=True, most_terms=most_terms).searched()


class _PlanTest:
    def __init__(
        self, product: Product, window: Product, sieve: Residual, is_surveyed: bool, most_terms: float
    ) -> None:
        """Plans are sifted on `sieve`, which is on the CPU, and one that is left must give all of the window."""
        self.product, self.window, self.sieve, self.is_surveyed = product, window, sieve, is_surveyed
        self.most_terms = most_terms
        self.examined = window if is_surveyed else product  # what a step must change, if it is to count

    def remembered(self, plan: Plan) -> Replayed | None:
        if not self._gives_window(plan):
            return None
        wide = with_wide_sums(plan)
        found = self._accepted(wide if wide != plan and self._gives_window(wide) else plan)
        return found if found and self._miss_elsewhere(found) is None else None

    def searched(self) -> Replayed | None:
        search = Search(self.window, self.sieve.piece, 2 * self.sieve.misrounded, _EFFORT)
        for _ in range(_MOST_PLANS if search.confirms_all else 0):
            fit = usual_fit(search)
            found = fit and self._accepted(without_idle_steps(search, fit).plan)
            if found is None or (miss := self._miss_elsewhere(found)) is None:
                return found
            search.learn(*miss)
        return None

    def _gives_window(self, plan: Plan) -> bool:
        return not objection(plan, self.window) and first_miss(self.window, plan, math.inf) is None

    def _accepted(self, plan: Plan) -> Replayed | None:
        """A narrow step counts only if it is usual, if the output could have refuted it, and if it hides nothing."""
        steps = steps_taken(plan, self.examined, self._inputs_fit_tf32)
        if steps and not (_USUAL_STEPS.issuperset(steps) and self._is_telling):
            return None
        return None if "bias" in steps and swallowed_addend(self._corner, plan) else Replayed(plan, steps)

    def _miss_elsewhere(self, found: Replayed) -> tuple[Product, Any] | None:
        # At full precision any fault would be among the worst elements. Under a narrow step's noise it may be anywhere.
        if self.window.shape == self.product.shape or (self.is_surveyed and not found.steps):
            return None
        return first_miss(self.product, found.plan, self.most_terms)

    @lazy
    def _corner(self) -> Residual:
        return self.sieve if self.is_surveyed else Residual(self.window.corner(_CORNER))

    @lazy
    def _is_telling(self) -> bool:
        return tells_from(self.sieve, self.sieve.rounded) or tells_from(self._corner, self._corner.rounded)

    @lazy
    def _inputs_fit_tf32(self) -> bool:
        parts = chain([self.sieve.terms], (Terms.of(self.examined.take(tile)) for tile in self.examined.tiles()))
        return self.product.has_fp32_inputs and all(map(fit_tf32, parts))
