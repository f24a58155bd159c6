"""Rules: the conditions under which calls fail, fitted to the calls that were made.

A clause is a few conditions that all hold. The best one gives the shortest description of which calls were wrong. That
description names the conditions, says which of the calls inside them were wrong, and lists the wrong calls outside.
The second part is free where all inside were wrong. So an exact rule wins where there is one, a few flukes do not earn
a condition of their own, and a fault at scattered sizes still gets the region where it is most dense. Lengths are
natural logarithms of numbers of possibilities.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_

import numpy as np

from gemmrepro.core.formats import Array
from gemmrepro.hunting.conditions import Columns, Condition, Row, candidates
from gemmrepro.hunting.quantities import Quantity

Clause = tuple[Condition, ...]

# The cost of a failure that a clause leaves out.
COVER_ALL = 8.0
_LEAVE_FEW = 1.2  # once a fault's other clauses have taken theirs
_LEAVE_OTHERS = 0.35  # a clause then takes in further calls only if about nine in ten of them are wrong
_ALL_FAILURES = 25.0  # the cost of leaving out every one, which is shared among them while they are few

_WEAK_WEIGHT = 0.2  # of a right call in which a fault could have gone unseen
_SCATTERED_BELOW = 0.8  # of the calls inside a rule, that were wrong
_NEARLY_ALL = 0.97
_MOST_CLAUSES = 6
_WORTH_A_CLAUSE = 3  # failures
_MOST_CONDITIONS = 4
_STARTS = 12  # conditions from which the search for a clause sets out


@dataclass(frozen=True)
class CallTable:
    """The calls that a rule is fitted to, with a column for each quantity."""

    quantities: Mapping[str, Quantity]
    columns: Columns
    wrong: Array
    weak: Array  # calls in which a fault could well have gone unseen

    def only(self, kept: Array) -> "CallTable":
        columns = {name: column[kept] for name, column in self.columns.items()}
        return CallTable(self.quantities, columns, self.wrong[kept], self.weak[kept])

    def row(self, index: int) -> Row:
        return {name: column[index].item() for name, column in self.columns.items()}

    def inside(self, clauses: Sequence[Clause]) -> Array:
        inside = np.zeros(len(self.wrong), bool)
        for clause in clauses:
            inside |= reduce(and_, (each.holds(self.columns) for each in clause), True)
        return inside

    def without(self, clauses: Sequence[Clause]) -> "CallTable":
        return self.only(~self.inside(clauses))

    def is_scattered(self, clauses: Sequence[Clause], below: float = _SCATTERED_BELOW) -> bool:
        """Whether many of the calls inside were right."""
        wrong_inside = self.wrong[self.inside(clauses) & (self.wrong | ~self.weak)]
        return bool(wrong_inside.sum() < below * len(wrong_inside))


@dataclass(frozen=True)
class Rule:
    """Clauses of which any one may hold, and the calls that bear them out."""

    clauses: list[Clause]
    wrong_inside: int
    inside: int
    wrong_outside: int
    outside: int

    @classmethod
    def of(cls, table: CallTable, clauses: list[Clause]) -> "Rule":
        is_inside = table.inside(clauses)
        inside, outside = table.wrong[is_inside], table.wrong[~is_inside]
        return cls(clauses, int(inside.sum()), len(inside), int(outside.sum()), len(outside))

    def conditions(self, quantity_named: Callable[[str], Quantity]) -> list[str]:
        """The words of each clause."""
        return [" and ".join(each.words(quantity_named) for each in clause) for clause in self.clauses]


def covers(clause: Clause, row: Row) -> bool:
    """A call that has not run has no facts of what ran, and is then outside any clause that names one."""
    return all(row.keys() >= set(each.names) and each.holds(row) for each in clause)


def leaving_others(failures: int) -> float:
    """The cost of leaving out a failure that may have another cause. While there are few, each counts for more."""
    return min(max(_ALL_FAILURES / max(failures, 1), _LEAVE_OTHERS), COVER_ALL)


def fit_rule(table: CallTable, anchors: Sequence[Row], left_out_cost: float) -> list[Clause]:
    """A clause around each anchor that needs one, or else one clause for all if that is shorter.

    Where one clause covers every anchor, the failures outside it are left for other faults. Otherwise the fault has
    several faces, and a few more clauses may take in what is left. If those still tell little, the fault is scattered.
    """
    clauses: list[Clause] = []
    owners: list[Row] = []

    def add_clause(anchor: Row) -> None:
        clauses.append(fit(table.without(clauses), [anchor], left_out_cost)[0])
        owners.append(anchor)

    for anchor in anchors:
        if not any(covers(clause, anchor) for clause in clauses):
            add_clause(anchor)
    if len(clauses) < 2:
        return clauses
    single, _ = fit(table, anchors, COVER_ALL)
    if not table.is_scattered([single], below=_NEARLY_ALL):
        return [single]
    # Some count of tiles always fits a few scattered sizes by chance, and would tell a reader nothing.
    single, single_length = fit(table, anchors, COVER_ALL, counts_tiles=False)
    single_length += COVER_ALL * table.without([single]).wrong.sum()

    while len(clauses) < _MOST_CLAUSES and (rest := table.without(clauses)).wrong.sum() >= _WORTH_A_CLAUSE:
        add_clause(rest.row(int(np.flatnonzero(rest.wrong)[0])))
    # A clause that came early has strained to take in failures that a later one explains better.
    length = 0.0
    for anchor, clause in zip(owners, list(clauses), strict=True):
        clauses.remove(clause)
        rest = table.without(clauses)
        is_needed = rest.wrong[rest.inside([clause])].sum() >= _WORTH_A_CLAUSE
        if is_needed or not any(covers(other, anchor) for other in clauses):
            clause, clause_length = fit(rest, [anchor], max(left_out_cost, _LEAVE_FEW))
            clauses.append(clause)
            length += clause_length
    length += COVER_ALL * table.without(clauses).wrong.sum()
    return [single] if single_length < length else clauses


def fit(
    table: CallTable, anchors: Sequence[Row], left_out_cost: float, *, counts_tiles: bool = True
) -> tuple[Clause, float]:
    """The best clause that holds for the failing calls `anchors`, and its length without the failures left out.

    From no condition, and from each of the most promising ones, it adds, drops or swaps one condition at a time for as
    long as that helps. A set of calls is an integer with one bit for each.
    """
    wrong, right = _bits(table.wrong), _bits(~table.wrong)
    weak, everything = right & _bits(table.weak), wrong | right
    # Of conditions that hold for the same calls, only the cheapest is kept.
    cheapest: dict[int, tuple[Condition, float]] = {}
    for condition, cost in candidates(table.quantities, table.columns, table.wrong, anchors):
        if condition.tile > 1 and not (counts_tiles or condition.is_whole):
            continue
        calls = _bits(condition.holds(table.columns))
        if calls != everything and (calls not in cheapest or cost < cheapest[calls][1]):
            cheapest[calls] = condition, cost
    # From here on, a condition is its place in these two lists.
    sets = list(cheapest)
    prices = [cost for _, cost in cheapest.values()]
    all_wrong = wrong.bit_count()

    def length(inside: int) -> float:
        failures = (inside & wrong).bit_count()
        weak_passes = (inside & weak).bit_count()
        strong_passes = inside.bit_count() - failures - weak_passes
        passes = strong_passes + _WEAK_WEIGHT * weak_passes
        return _choice_length(failures, passes) + left_out_cost * (all_wrong - failures)

    def inside_of(chosen: list[int]) -> int:
        return reduce(and_, (sets[each] for each in chosen), everything)

    def total(chosen: list[int]) -> float:
        return length(inside_of(chosen)) + sum(prices[each] for each in chosen)

    additions: dict[int, int] = {}

    def with_best_added(chosen: list[int]) -> list[int]:
        inside = inside_of(chosen)
        if inside not in additions:
            additions[inside] = min(range(len(sets)), key=lambda each: length(inside & sets[each]) + prices[each])
        return [*chosen, additions[inside]]

    def improved(chosen: list[int]) -> list[int]:
        while True:
            fewer = [[each for each in chosen if each != dropped] for dropped in chosen]
            options = fewer + [with_best_added(each) for each in (*fewer, chosen) if len(each) < _MOST_CONDITIONS]
            best: list[int] = min(options, key=total)
            if total(best) >= total(chosen) - 1e-9:
                return chosen
            chosen = best

    def rank(each: int) -> float:
        """A condition that belongs to the rule keeps the failures, however many right calls it keeps too."""
        kept_wrong, kept_right = (sets[each] & wrong).bit_count(), (sets[each] & right).bit_count()
        return kept_right / max(right.bit_count(), 1) - kept_wrong / max(all_wrong, 1)

    starts = [[each] for each in sorted(range(len(sets)), key=rank)[:_STARTS]]
    winner = min(map(improved, [[], *starts]), key=total) if sets else []
    left_out = all_wrong - (inside_of(winner) & wrong).bit_count()
    return tuple(cheapest[sets[each]][0] for each in sorted(winner)), total(winner) - left_out_cost * left_out


def _choice_length(failures: float, passes: float) -> float:
    """Of saying how many calls were right, and which. None is the likeliest number, and costs nothing."""
    which = math.lgamma(failures + passes + 1) - math.lgamma(failures + 1) - math.lgamma(passes + 1)
    return which + 2 * math.log(1 + passes)


def _bits(mask: Array) -> int:
    return int.from_bytes(np.packbits(mask).tobytes())
