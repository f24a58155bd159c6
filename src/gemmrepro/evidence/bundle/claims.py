"""Whether a stored judgement stands. A later judge may word it otherwise or find another plan, and it still does."""

import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from gemmrepro.core.formats import Array, interleaved
from gemmrepro.core.hashing import bytes_sha256
from gemmrepro.errors import InputError
from gemmrepro.judge.judgement import HEALTHY, Element, Judgement
from gemmrepro.pipeline.runner.inputs import Tensors
from gemmrepro.products.complex import as_real, is_complex
from gemmrepro.products.exact import exact_piece
from gemmrepro.products.groups import cut_axis, split_groups
from gemmrepro.products.operands import Operands
from gemmrepro.products.product import Product, Region
from gemmrepro.products.simulation.description import narrow_steps
from gemmrepro.products.simulation.plan import parse

# Another CPU's BLAS adds the exact product in another order, which moves the last digits of its errors.
_RELATIVE = 1e-6
_RELATIVE_FP64 = 0.02
_STEPS_OF_VERSION_1 = {"tf32", "fp8-accumulator", "partials", "accumulator", "bias"}


def same(claimed: Any, found: Any, within: float = _RELATIVE) -> bool:
    """Of JSON values."""
    if isinstance(claimed, dict) and isinstance(found, dict):
        return claimed.keys() == found.keys() and all(same(claimed[key], found[key]) for key in found)
    if isinstance(claimed, list | tuple) and isinstance(found, list | tuple):
        return len(claimed) == len(found) and all(map(same, claimed, found))
    if isinstance(claimed, int | float) and isinstance(found, int | float):
        return math.isclose(claimed, found, rel_tol=within) or (math.isnan(claimed) and math.isnan(found))
    return bool(claimed == found)


def agree(one: Judgement, other: Judgement) -> bool:
    """Two screens of the same bytes, which judges of two releases may have made."""
    verdicts = {one.verdict, other.verdict} - {"inconclusive"}
    is_one_answer = len(verdicts) < 2 or verdicts <= set(HEALTHY)
    return one == other or (is_one_answer and same(asdict(one.errors), asdict(other.errors)))


def disputed(
    claim: Judgement, found: Judgement, tensors: Tensors, out: Array, strictly: bool
) -> tuple[list[str], list[str]]:
    """What is wrong with `claim`, and what merely differs. `strictly` is for a claim that this very code made."""
    failures, remarks = list[str](), list[str]()
    if claim.verdict != found.verdict and not strictly and _may_be_revised(claim, found):
        remarks.append(f"an output that was judged as {claim.verdict} is now judged as {found.verdict}")
    elif claim.verdict != found.verdict:
        failures.append(f"the verdict is given as {claim.verdict}, but it is {found.verdict}")
    within = _RELATIVE_FP64 if out.dtype == np.float64 else _RELATIVE
    for name, value in asdict(found.errors).items():
        if not same(getattr(claim.errors, name), value, within):
            failures.append(f"the error figure {name} is given as {getattr(claim.errors, name)}, but it is {value}")
    if claim.element and not _is_there(claim.element, tensors.operands(), out):
        failures.append("the element to check by hand does not have those values")
    if not _overlap(claim, found):
        failures.append("the defect is not where it is claimed to be")
    plan, new_plan = (each.replay.plan if each.replay else None for each in (claim, found))
    if plan and plan != new_plan and not _replays(plan, tensors, out):
        failures.append(f"the plan {plan!r:.200} does not give its bits")
    elif claim.verdict == "reduced-precision" and not _has_its_narrow_steps(claim, found, tensors, strictly):
        failures.append("it does not take the narrow steps that are claimed")
    if new_plan and plan != new_plan:
        remarks.append("the judge now finds another plan for some outputs; each plan that is claimed was replayed")
    elif strictly and not failures:
        ours, theirs = (each.to_json() | {"replay": each.replay and each.replay.description} for each in (claim, found))
        worded = ("basis", "cause", "reasons", "where", "narrow", "explanations", "replay", "tolerance", "coverage")
        failures += [f"its `{key}` is not what the judge says" for key in worded if not same(ours[key], theirs[key])]
    return failures, remarks


def is_left_open(claim: Judgement, found: Judgement) -> bool:
    """Whether today's judge neither refutes the claim nor finds the grounds that an earlier one had.

    A replay, or an unusual kernel that errs as much, were grounds for a healthy verdict. They are still there.
    """
    has_its_grounds = claim.verdict in HEALTHY and bool(claim.replay or found.explanations)
    return found.verdict == "inconclusive" != claim.verdict and not has_its_grounds


def _may_be_revised(claim: Judgement, found: Judgement) -> bool:
    """A later judge may settle an output, ask more of one, or name a narrow step that an earlier one did not know."""
    verdicts = (claim.verdict, found.verdict)
    return "inconclusive" in verdicts or verdicts == ("rounding", "reduced-precision")


def _has_its_narrow_steps(claim: Judgement, found: Judgement, tensors: Tensors, strictly: bool) -> bool:
    """They decide whether a call broke its promise. With no plan, a judgement lists all that would explain it."""
    if claim.narrow == found.narrow:
        return True
    if claim.replay:
        return set(claim.narrow) == _steps_of_plan(claim.replay.plan, tensors.operands())
    steps = set(found.narrow)
    if claim.basis is None:  # of version 1, which could not name the steps that came later
        steps &= _STEPS_OF_VERSION_1
    return set(claim.narrow) >= steps or (not strictly and bool(steps & set(claim.narrow)))


def _replays(plan: str, tensors: Tensors, out: Array) -> bool:
    try:
        return bytes_sha256(tensors.replay(plan)) == bytes_sha256(out)
    except InputError:
        return False


def _overlap(claim: Judgement, found: Judgement) -> bool:
    """A later judge may narrow a defect down, but not move it."""
    axes = (axis for axis in claim.where if claim.where[axis] and found.where.get(axis))
    return all(
        any(ours[0] <= theirs[-1] and theirs[0] <= ours[-1] for ours in claim.where[x] for theirs in found.where[x])
        for x in axes
    )


# The rest is particular to a matrix product. Its whole exact value would take too long for the sake of one element.


def _steps_of_plan(plan: str, operands: Operands) -> set[str]:
    plain = operands if operands.group_ends is None else split_groups(operands)[0].operands
    return set(narrow_steps(parse(plan), Product.of(plain)))


def _is_there(element: Element, operands: Operands, out: Array) -> bool:
    index = tuple(element.index)
    if len(index) != out.ndim or not all(0 <= i < size for i, size in zip(index, out.shape, strict=True)):
        return False
    if operands.group_ends is not None:
        return _is_in_its_group(element, operands, out)
    if is_complex(operands):  # the element is the real or the imaginary part
        parts = (replace(element, index=[*index[:-1], 2 * index[-1] + part]) for part in (0, 1))
        return any(_is_there(part, as_real(operands), interleaved(out)) for part in parts)
    region = Region(*(slice(i, i + 1) for i in (0, *index)[-3:]))
    value = float(exact_piece(Product.of(operands).take(region)).item())
    return bool(np.isclose([element.got, element.exact], [float(out[index]), value], 1e-8, 0, equal_nan=True).all())


def _is_in_its_group(element: Element, operands: Operands, out: Array) -> bool:
    groups, axis, index = split_groups(operands), cut_axis(operands), list(element.index)
    if axis == "k":
        group = groups[index.pop(0)]
    else:
        cut = "mn".index(axis)
        if index[cut] >= groups[-1].end:
            return False
        group = next(each for each in groups if index[cut] < each.end)
        index[cut] -= group.start
    return _is_there(replace(element, index=index), group.operands, out[group.place])
