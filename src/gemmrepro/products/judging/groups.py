"""A grouped output is judged group by group, and one plan must replay them all."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from gemmrepro.core.formats import Array, bits_differ, interleaved, is_integer, name_of
from gemmrepro.errors import InputError
from gemmrepro.judge.deviation import Tally
from gemmrepro.judge.judgement import HEALTHY, SEVERITY, Errors, Judgement, Reason, Tolerance, Where, reason
from gemmrepro.judge.places import ranges
from gemmrepro.judge.steps import joint_explanations
from gemmrepro.judge.thresholds import LEAST_IN_GROUPS
from gemmrepro.judge.wording import worded
from gemmrepro.products.complex import as_real, is_complex
from gemmrepro.products.groups import Group, cut_axis, split_groups
from gemmrepro.products.judging.bounds import Bounds
from gemmrepro.products.judging.survey import Survey, survey
from gemmrepro.products.judging.tolerance import tolerance
from gemmrepro.products.operands import Operands
from gemmrepro.products.product import Product
from gemmrepro.products.simulation.replay import replay


class JudgePart(Protocol):
    def __call__(
        self, operands: Operands, out: Array, search: bool, hints: Sequence[str], *, surveyed: Survey | None = None
    ) -> Judgement: ...


_AXES = {"m": "rows", "n": "columns", "k": "k"}
# Each of these tries judges a group again, and a model may have hundreds of groups.
_MOST_SEARCHES = 8
_MOST_NEIGHBOURS = 3


def judge_groups(
    operands: Operands, out: Array, search: bool, hints: Sequence[str], judge_part: JudgePart
) -> Judgement:
    axis, groups = _AXES[cut_axis(operands)], split_groups(operands)
    judged = [_judged(group.operands, out[group.place], search, judge_part) for group in groups]
    parts, tallies = [part for part, _ in judged], [tally for _, tally in judged]
    tolerances = [part.tolerance for part in parts if part.tolerance]
    for_all = None
    if search and all(part.verdict != "defect" for part in parts):
        parts, for_all = _searched(parts, groups, out, hints, judge_part)

    worst = max(range(len(parts)), key=lambda i: _severity(parts[i]))
    merged = replace(
        _moved(parts[worst], groups[worst], axis),
        errors=_errors(parts, tallies),
        tolerance=None if parts[worst].verdict == "defect" else _widest(tolerances),
        where=_where([_moved(part, group, axis) for part, group in zip(parts, groups, strict=True)]),
        explanations=joint_explanations(part.explanations for part in parts if part.verdict != "rounding"),
        replay=None,
    )
    reasons = merged.reasons
    if for_all and for_all.replay:
        if for_all.basis == "replay" and not is_integer(out.dtype):  # the verdict on integers is exact as it is
            merged = replace(merged, verdict=for_all.verdict, explanations=for_all.explanations, where={})
            reasons = [each for each in for_all.reasons if each.code != "inside-bound"]
        if merged.verdict in HEALTHY:
            merged = replace(merged, basis=for_all.basis, replay=replace(for_all.replay, alternatives=[]))
    elif reasons[0].code == "replayed":  # that plan gives only one group
        like = reason("like-legal", explanations=merged.explanations, format=name_of(out.dtype))
        within = reason("within-bound", accumulator=Product.of(groups[worst].operands).accumulator)
        merged, reasons = replace(merged, basis="statistics"), [like if merged.explanations else within]

    if merged.verdict in ("defect", "inconclusive") and not merged.explanations:
        failing = [group.number for group, part in zip(groups, parts, strict=True) if part.verdict == merged.verdict]
        reasons = [reason("in-group", group=worst, axis=axis, start=groups[worst].start, others=len(failing) - 1)]
        reasons += parts[worst].reasons
        if all(groups[number].start == groups[number].end for number in failing):
            reasons = [reason("empty-groups", groups=ranges(np.isin(np.arange(len(groups)), failing)))]
        elif boundary := _moved_boundary(operands, out, groups[worst], merged.where.get(axis, []), judge_part):
            merged, reasons = replace(merged, verdict="defect", explanations=[]), [boundary]

    extent = {"rows": out.shape[-2], "columns": out.shape[-1], "k": operands.a.shape[-1]}[axis]
    if groups[-1].end == extent:
        return worded(merged, reasons)
    left_out = reason("in-no-group", axis=axis, first=groups[-1].end, last=extent - 1)
    would_pass = merged.verdict == "rounding" or merged.explanations
    if would_pass and is_mostly_in_no_group(operands, out):
        unjudged = reason("mostly-in-no-group", axis=axis, held=groups[-1].end, extent=extent)
        undecided = Judgement("inconclusive", "", merged.errors, basis=merged.basis)
        return worded(undecided, [unjudged], Reason("only-groups", left_out.fields))
    return worded(merged, [*reasons, left_out], Reason("only-groups", left_out.fields))


def is_mostly_in_no_group(operands: Operands, out: Array) -> bool:
    assert operands.group_ends is not None
    axis = cut_axis(operands)
    extent = out.shape[-2 if axis == "m" else -1]
    return axis != "k" and out.size > 0 and int(operands.group_ends[-1]) < LEAST_IN_GROUPS * extent


def _severity(part: Judgement) -> tuple[int, bool, float]:
    return SEVERITY.index(part.verdict), not part.explanations, part.errors.max_abs


def _judged(operands: Operands, out: Array, with_tolerance: bool, judge_part: JudgePart) -> tuple[Judgement, Tally]:
    """One group, with no search for a plan."""
    if out.size == 0:
        return judge_part(operands, out, False, ()), Tally()
    if is_complex(operands) or out.dtype.kind == "c":
        part = judge_part(operands, out, False, ())
        return part, survey(as_real(operands), interleaved(out)).tally
    surveyed = survey(operands, out)
    part = judge_part(operands, out, False, (), surveyed=surveyed)
    if with_tolerance and not is_integer(out.dtype):
        part = replace(part, tolerance=tolerance(Bounds(surveyed.window)))
    return part, surveyed.tally


def _errors(parts: list[Judgement], tallies: list[Tally]) -> Errors:
    """A tally counts both parts of a complex element as misrounded, and a judgement does not."""
    return replace(Tally.total(tallies).errors(), misrounded=sum(part.errors.misrounded for part in parts))


def _searched(
    parts: list[Judgement], groups: list[Group], out: Array, hints: Sequence[str], judge_part: JudgePart
) -> tuple[list[Judgement], Judgement | None]:
    """The groups' judgements once plans have been tried, and that of a group whose plan gives them all, if one does.

    The largest group is searched first. A group that refutes its plan either tells plans apart or has a fault, so it
    is searched next. So is one that cannot pass without a plan.
    """
    parts = list(parts)
    waiting = [max(groups, key=lambda each: out[each.place].size * each.operands.a.shape[-1])]
    waiting += [group for group in groups if parts[group.number].verdict not in HEALTHY]
    searched: set[int] = set()
    while waiting and len(searched) < _MOST_SEARCHES:
        group, *waiting = waiting
        searched.add(group.number)
        parts[group.number] = found = judge_part(group.operands, out[group.place], True, hints)
        if found.verdict != "rounding" and not found.explanations:
            break
        if found.replay:
            refuting = [each for each in groups if not _gives(found.replay.plan, each, out)]
            if not refuting:
                return parts, found
            waiting = refuting + waiting
            hints = [found.replay.plan, *hints]
        waiting = [each for each in waiting if each.number not in searched]
    return parts, None


def _gives(plan: str, group: Group, out: Array) -> bool:
    try:
        return not bits_differ(replay(group.operands, plan), out[group.place]).any()
    except InputError:
        return False


def _widest(tolerances: list[Tolerance]) -> Tolerance | None:
    """One that every group meets."""
    if not tolerances:
        return None
    return replace(max(tolerances, key=lambda each: each.atol), rtol=max(each.rtol for each in tolerances))


def _moved_boundary(
    operands: Operands, out: Array, group: Group, wrong: list[list[int]], judge_part: JudgePart
) -> Reason | None:
    """If wrong lines touch the group's edge, they may have gone to its neighbour."""
    edges = {edge for first, last in wrong for edge in (first, last + 1)}
    for given in (group.end, group.start):
        if not any(first <= given <= last + 1 for first, last in wrong):
            continue
        for used in sorted(edges - {given}, key=lambda edge: abs(edge - given))[:2]:
            for number, changed in _with_boundary_moved(operands, given, used):
                verdicts = {judge_part(each.operands, out[each.place], False, ()).verdict for each in changed}
                if verdicts.issubset(HEALTHY):
                    return reason("group-boundary", group=number, given=given, used=used)
    return None


def _with_boundary_moved(operands: Operands, given: int, used: int) -> Iterator[tuple[int, list[Group]]]:
    """For each group that ends at `given`, of which all but one are empty: the groups that ending at `used` changes."""
    assert operands.group_ends is not None
    given_ends = operands.group_ends.astype(np.int64)
    numbers = np.arange(len(given_ends))
    for number in np.flatnonzero(given_ends[:-1] == given)[:_MOST_NEIGHBOURS].tolist():
        if cut_axis(operands) == "k":  # both neighbours' sums change
            ends, changed = np.where(numbers == number, used, given_ends), [number, number + 1]
        else:  # only the lines between the two ends change, so they are tried as a group of their own
            changed = [number if used > given else number + 1]
            ends = np.where(numbers < changed[0], min(given, used), max(given, used))
        if np.all(np.diff(ends) >= 0):
            moved = split_groups(replace(operands, group_ends=ends))
            yield number, [moved[each] for each in changed]


def _moved(part: Judgement, group: Group, axis: str) -> Judgement:
    """With its places counted in the whole product."""
    where = dict(part.where)
    if part.verdict == "defect" and axis != "k":
        where.setdefault(axis, [[0, group.end - group.start - 1]])
    if axis in where:
        where[axis] = [[first + group.start, last + group.start] for first, last in where[axis]]
    if axis == "k" and part.verdict == "defect":
        where["batches"] = [[group.number, group.number]]
    if part.element is None:
        return replace(part, where=where)
    row, column = part.element.index
    index = {
        "rows": [row + group.start, column],
        "columns": [row, column + group.start],
        "k": [group.number, row, column],
    }
    return replace(part, where=where, element=replace(part.element, index=index[axis]))


def _where(parts: list[Judgement]) -> Where:
    where: Where = {}
    for axis in dict.fromkeys(axis for part in parts for axis in part.where):
        spans = [span for part in parts for span in part.where.get(axis, [])]
        hit = np.zeros(max(last for _, last in spans) + 1, bool)
        for first, last in spans:
            hit[first : last + 1] = True
        where[axis] = ranges(hit)
    return where
