"""Whether a stored judgement stands. A later judge may word it otherwise or find another plan, and it still does."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from gemmrepro.core.formats import Array
from gemmrepro.core.hashing import bytes_sha256
from gemmrepro.errors import InputError
from gemmrepro.judge.judgement import HEALTHY, Judgement
from gemmrepro.pipeline.runner.inputs import Tensors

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
    failures += _wrong_figures(claim, found, _RELATIVE_FP64 if out.dtype == np.float64 else _RELATIVE)
    if claim.element and not tensors.operation.has_element(tensors.call(), out, claim.element):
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


def _wrong_figures(claim: Judgement, found: Judgement, within: float) -> Iterator[str]:
    """Of the whole, and of each output where there are several."""
    claims = {each.name: each for each in claim.outputs}
    for claimed, judged in [(claim, found), *((claims[x.name], x) for x in found.outputs if x.name in claims)]:
        whose = "" if claimed is claim else f" of {judged.name}"
        for name, value in asdict(judged.errors).items():
            if not same(given := getattr(claimed.errors, name), value, within):
                yield f"the error figure {name}{whose} is given as {given}, but it is {value}"


def has_its_values(claim: Judgement, outputs: dict[str, Array]) -> bool:
    """Whether each element that it names has the value that it says the kernel gave."""
    for judgement in (claim, *claim.outputs):
        if element := judgement.element:
            try:
                value = complex(outputs[judgement.name][tuple(element.index)].item())
            except (LookupError, ValueError):
                return False
            if not any(same(element.got, part) for part in (value.real, value.imag)[: 1 + bool(value.imag)]):
                return False
    return True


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
        return set(claim.narrow) == tensors.operation.steps_of_plan(tensors.call(), claim.replay.plan)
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
