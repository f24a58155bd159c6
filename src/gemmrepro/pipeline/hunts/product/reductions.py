"""A case's product under reduction.

The hunt's shrinker does the reducing. It knows only sizes, and choices whose first value is the plainest. So each way
to make a product plainer is a choice between taking it and not, and a `SearchPoint` says which are taken.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from gemmrepro.core.formats import FORMATS, is_integer
from gemmrepro.hunting.space import AllowedSizes, SearchPoint, Space
from gemmrepro.judge.judgement import Judgement
from gemmrepro.products.call import Problem
from gemmrepro.products.case_draft import Document
from gemmrepro.products.operands import OPERANDS, SIDES, Side, companions

# Where terms are lost or repeated. Where all terms are equal, the judge can count them but cannot say which.
WrongTerms = Literal["", "tail", "inner", "anywhere"]


@dataclass(frozen=True)
class Reduced:
    problem: Problem
    data: dict[str, Document | None]  # as in a case; None stands for a corner of the tensor that first failed
    sparsity: int | str = 0

    def having(self, **changes: Any) -> "Reduced":
        return replace(self, problem=replace(self.problem, **changes))

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.problem.out_shape, self.problem.k

    def wrong_terms(self, judgement: Judgement) -> WrongTerms:
        if spans := judgement.where.get("k"):
            return "tail" if spans[-1][1] == self.problem.k - 1 else "inner"
        return "anywhere" if any(reason.code == "equal-terms" for reason in judgement.reasons) else ""


Reduction = Callable[[Reduced], Reduced]


class Reductions:
    def __init__(self, start: Reduced) -> None:
        problem, self._start = start.problem, start
        self._steps = _plainer_data(start) | _plainer_call(start)
        choices: dict[str, tuple[Any, ...]] = {}
        if problem.group_ends:
            choices["groups"] = _counts(len(problem.group_ends))
        if problem.batch:
            choices["batches"] = (0, *_counts(problem.batch))
        choices |= dict.fromkeys(self._steps, (True, False))
        n_step, k_step = 2 if problem.is_gated else 1, 4 if problem.two_of_four else 1
        sizes: dict[str, AllowedSizes] = {
            "m": range(1, problem.m + 1),
            "n": range(n_step, problem.n + 1, n_step),
            "k": range(min(k_step, problem.k), problem.k + 1, k_step),
        }
        self.space = Space(sizes, choices)
        # Rows and columns go first, since they make every later trial cheap.
        self.first_space = replace(self.space, sizes=sizes | {"k": sizes["k"][-1:]}, choices={})
        self.unreduced = SearchPoint({name: values[-1] for name, values in (*sizes.items(), *choices.items())})

    def apply(self, point: SearchPoint) -> Reduced:
        reduced = self._start.having(m=point["m"], n=point["n"], k=point["k"])
        problem = reduced.problem
        if problem.group_ends and problem.groups_cut:
            ends = problem.group_ends[: point["groups"]]  # the lines of the others are left in no group
            reduced = reduced.having(group_ends=tuple(min(end, point[problem.groups_cut]) for end in ends))
        if point.get("batches"):
            reduced = reduced.having(batch=point["batches"])
        elif problem.batch:
            extras = {name: replace(extra, stacked=False) for name, extra in problem.extras.items()}
            reduced = reduced.having(batch=None, shared_b=False, extras=extras)
        # Of steps that change the same thing, the plainest is listed first. It must have the last word.
        for name, step in reversed(self._steps.items()):
            if point[name]:
                reduced = step(reduced)
        return reduced


def _counts(most: int) -> tuple[int, ...]:
    near_powers = {2**bits + past for bits in range(most.bit_length()) for past in (0, 1)}
    return tuple(sorted(count for count in near_powers | {most - 1, most} if 0 < count <= most))


def _plainer_data(start: Reduced) -> dict[str, Reduction]:
    """For all that is multiplied and added: ones, small whole numbers, then anything that needs no file."""
    names = [name for name in start.data if not OPERANDS[name].is_number]
    formats = [FORMATS[start.problem.format_of(name)] for name in names]
    lowest = 0 if any(dtype.name.startswith("uint") for dtype in formats) else -3
    sources: list[Document] = [{"constant": 1}, {"integers": [1, 3]}, {"integers": [lowest, 3]}]
    if any(start.data[name] is None for name in names) and not is_integer(formats[0]):
        sources.append({"uniform": [-1, 1]})
    steps: dict[str, Reduction] = {f"all {source}": partial(_with_data, names, source) for source in sources}
    for name, own in start.data.items():
        # Where the fault needs the values of one operand, another can still be ones. A scale may need just to vary.
        sources = [{"constant": 1}] if own is None or OPERANDS[name].is_number else []
        if OPERANDS[name].is_number:
            sources += [{"choice": [1, 2]}, {"choice": [1, 2, 4]}]
        steps |= {f"{name} {source}": partial(_with_data, [name], source) for source in sources}
    return steps


def _plainer_call(start: Reduced) -> dict[str, Reduction]:
    problem = start.problem
    operands = [name for name in (*problem.extras, *problem.numbers) if name != "beta"]
    steps: dict[str, Reduction] = {f"no {name}": partial(_without, name) for name in operands}
    if problem.activation and not problem.is_gated:
        steps["no activation"] = lambda reduced: reduced.having(activation=None)
    if start.sparsity:
        steps["no sparsity"] = lambda reduced: replace(reduced.having(two_of_four=False), sparsity=0)
    for side in SIDES:
        if problem.storage_of(side).offset:
            steps[f"no offset of {side}"] = partial(_without_offset, side)
        if problem.storage_of(side).stride:
            steps |= {f"{gap} after a line of {side}": partial(_with_gap, side, gap) for gap in (0, 1, 8)}
    return steps


def _with_data(names: list[str], source: Document, reduced: Reduced) -> Reduced:
    return replace(reduced, data=reduced.data | {name: source for name in names if name in reduced.data})


def _without(name: str, reduced: Reduced) -> Reduced:
    names = ("c", "beta") if name == "c" else (name,)
    problem = reduced.problem.without(*names)
    reduced = Reduced(problem, {key: x for key, x in reduced.data.items() if key not in names}, reduced.sparsity)
    return reduced.having(**{f"block_{side}": None for side in SIDES if not problem.extras.keys() & companions(side)})


def _without_offset(side: Side, reduced: Reduced) -> Reduced:
    return reduced.having(**{side: replace(reduced.problem.storage_of(side), offset=0)})


def _with_gap(side: Side, gap: int, reduced: Reduced) -> Reduced:
    storage = reduced.problem.storage_of(side)
    line = reduced.problem.shape_of(side)[-1 if storage.layout == "row" else -2]
    return reduced.having(**{side: replace(storage, stride=line + gap if gap else None)})
