"""Find a plan that reproduces an output, from the output alone.

Random elements cannot tell plans apart: in a 16-bit output nearly all plans give nearly all of them. So candidates
run first on witnesses, elements that are not the exact value rounded. One that gives them all then runs on every
element, and those that it gets wrong are the next witnesses.
"""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from gemmrepro.core.formats import Array, bits_differ
from gemmrepro.products.product import Product
from gemmrepro.products.simulation import epilogue, kernel
from gemmrepro.products.simulation.feeding import feed
from gemmrepro.products.simulation.objections import objection
from gemmrepro.products.simulation.plan import Plan
from gemmrepro.products.simulation.replay import first_miss, replay_piece
from gemmrepro.products.simulation.search.effort import EFFORT as EFFORT
from gemmrepro.products.simulation.search.effort import affordable, cost

# The largest product that is replayed whole, in multiply-adds.
MOST_REPLAYED = 2**36
# The longest K. The search holds sixteen rows and columns at a time, and tries thousands of plans on them.
LONGEST_SEARCHED = 2**20
# Each refutation costs one replay of the piece, so a small piece may have more. It needs them: where few elements
# tell plans apart, many wrong plans give all the first witnesses.
_FEWEST_REFUTATIONS = 12
_MOST_REFUTATIONS = 48
# Fewer witnesses are drawn where they would have more terms than this in all, which bounds their memory.
_MOST_WITNESS_TERMS = 2**23
# The plans of each family, and the families, that are looked at again once no plan has fitted.
_LEADERS, _LEADING_FAMILIES = 8, 24


class Fit(NamedTuple):
    plan: Plan
    others: list[Plan]  # candidates of its family that no witness has told from it


class Search:
    def __init__(
        self, product: Product, piece: Product, preferred: Array, effort: int, made_by: Plan | None = None
    ) -> None:
        """Witnesses are drawn from `piece`, a part of the product, where `preferred` is highest."""
        self.product, self.piece, self.preferred = product, piece, preferred
        self.random = np.random.default_rng(0)
        self.is_whole = piece.shape == product.shape
        self.confirms_all = self.is_whole or math.prod(product.shape) * piece.k <= MOST_REPLAYED
        self.witnesses = [self._draw(self.piece, self.preferred)]
        self.effort, self.made_by = effort, made_by
        replays = effort // 4 // max(math.prod(piece.sum_shape) * piece.k, 1)
        self.most_refutations = min(max(replays, _FEWEST_REFUTATIONS), _MOST_REFUTATIONS)
        self.leaders: list[tuple[int, list[Plan]]] = []

    def fits(self, families: Iterable[list[Plan]]) -> Iterator[Fit]:
        spent = 0
        for family in families:
            if spent > self.effort:
                return
            if not objection(family[0], self.piece):
                plans = affordable(family, self.piece.k, self.effort - spent)
                spent += cost(plans, self.piece.k)
                if fit := self._fit(plans):
                    yield fit

    def nearest(self) -> Plan | None:
        """After a search that failed: of the candidates that came close, the one that gives most fresh witnesses."""
        # A plan that leans as the output does gives most misrounded elements, so half of these are any elements.
        fresh = [self._draw(self.piece, self.preferred * (count % 2)) for count in range(8)]
        scores: dict[Plan, int] = {}
        for _, plans in sorted(self.leaders, key=lambda entry: -entry[0])[:_LEADING_FAMILIES]:
            scores.update(zip(plans, np.sum([_score(plans, each) for each in fresh], axis=0), strict=True))
        return max(scores, key=scores.__getitem__, default=None)

    def confirms(self, plan: Plan) -> bool:
        return all(_survivors([plan], witnesses) for witnesses in self.witnesses) and not self._refutation(plan)

    def learn(self, piece: Product, wrong: Array) -> None:
        """Elements that a plan got wrong elsewhere in the output. Every plan that is found later gives them."""
        self.witnesses.append(self._draw(piece, wrong))

    def _refutation(self, plan: Plan) -> Product | None:
        """Elements that the plan gets wrong, if there are any."""
        if plan == self.made_by:
            return None
        wrong = bits_differ(replay_piece(self.piece, plan), self.piece.tensors["out"])
        if wrong.any():
            return self._draw(self.piece, wrong)
        miss = None if self.is_whole else first_miss(self.product, plan, MOST_REPLAYED)
        return miss and self._draw(*miss)

    def _fit(self, plans: list[Plan]) -> Fit | None:
        scores = _score(plans, self.witnesses[0])
        self.leaders.append((scores.max(), [plans[i] for i in np.argsort(-scores, kind="stable")[:_LEADERS]]))
        plans = [plans[i] for i in np.flatnonzero(scores == self.witnesses[0].shape[0])]
        for witnesses in self.witnesses[1:]:
            plans = _survivors(plans, witnesses)
        while plans and len(self.witnesses) <= self.most_refutations:
            refutation = self._refutation(plans[0])
            if refutation is None:
                return Fit(plans[0], plans[1:])
            self.witnesses.append(refutation)
            plans = _survivors(plans[1:], refutation)
        return None

    def _draw(self, piece: Product, preference: Array) -> Product:
        priority = preference + self.random.random(preference.shape)
        room = kernel.LANES // 2 if piece.is_gated else kernel.LANES  # a gated element takes two sums
        count = min(room, priority.size, max(_MOST_WITNESS_TERMS // max(piece.k, 1), 1))
        best = np.argpartition(-priority, count - 1, axis=None)[:count]
        return piece.elements(np.unravel_index(best, priority.shape))


def _survivors(plans: list[Plan], witnesses: Product) -> list[Plan]:
    if not plans:
        return []
    return [plans[i] for i in np.flatnonzero(_score(plans, witnesses) == witnesses.shape[0])]


def _score(plans: list[Plan], witnesses: Product) -> Array:
    """How many witnesses each plan of a family gives."""
    first = plans[0]
    if first.step == "integer":
        values = replay_piece(witnesses, first)[None]
    else:
        with np.errstate(all="ignore"):
            fed = feed(witnesses, first)
            unstored = epilogue.unstored(first, fed.rest, partial(kernel.try_plans, plans, fed))
        values = epilogue.store(unstored, first)
    matches: Array = (~bits_differ(values, witnesses.tensors["out"])).sum(axis=(1, 2, 3))
    return matches
