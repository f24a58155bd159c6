"""Judges a kernel's outputs against a reference function. Start here, and read docs/references.md first."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from gemmrepro.errors import InputError
from gemmrepro.judge.judgement import HEALTHY, SEVERITY, Errors, Judgement, Reason, Verdict, reason
from gemmrepro.judge.steps import joint_explanations
from gemmrepro.judge.wording import worded
from gemmrepro.references.calling import Invocation, Upstream
from gemmrepro.references.closer_look import CloserLook
from gemmrepro.references.graph import Node
from gemmrepro.references.lines import format_name
from gemmrepro.references.operators import significant_bits
from gemmrepro.references.outputs import Named, upstream_gradient
from gemmrepro.references.playing import Unfollowed
from gemmrepro.references.precision import Precision, permitted_precision
from gemmrepro.references.product import having, judge_as_product
from gemmrepro.references.recording import record
from gemmrepro.references.screen import Screened, screen

_UNKNOWN_ERRORS = Errors(math.nan, math.nan, math.nan, 0, 0)


def judge(
    actual: Named,
    reference: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    gradients: bool = False,
    allow: Collection[str] | None = None,
    explain: bool = True,
    upstream: Upstream = upstream_gradient,
) -> Judgement:
    """`actual` has the kernel's outputs in the order of the reference's, and gives them their names.

    Without `explain` it is quicker, and a plain defect gets no cause.
    """
    invocation = Invocation(reference, args, kwargs, upstream if gradients else None)
    return judge_invocation(actual, invocation, allow, explain)


def judge_invocation(
    actual: Named, invocation: Invocation, allow: Collection[str] | None, explain: bool = True
) -> Judgement:
    try:
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            outputs = _judge_each(actual, invocation, list(allow or ()), explain)
    except Unfollowed as error:
        why = reason("unfollowed", operator=error.operator, why=error.why)
        outputs = [_bare("inconclusive", why, label) for label in actual or ["out"]]
    return _together(outputs)


def _judge_each(actual: Named, invocation: Invocation, allow: list[str], explain: bool) -> list[Judgement]:
    recording = record(invocation.of_reference())
    expected = recording.outputs
    if not expected:
        raise InputError("the reference returned no tensor; it must return one, or a tuple or a dictionary of them")
    if len(expected) != len(actual):
        return [_bare("defect", reason("other-outputs", got=len(actual), expected=len(expected)), "out")]
    # Two dictionaries may have the same keys in another order.
    keys = dict(zip(actual, actual if actual.keys() == expected.keys() else expected, strict=True))
    outs = {label: tensor.detach() for label, tensor in actual.items()}
    nodes = {label: expected[key] for label, key in keys.items()}

    found = {label: _without_comparing(nodes[label], outs[label], label) for label in outs}
    if len(outs) == 1:
        found = {label: found[label] or judge_as_product(nodes[label], outs[label], label, allow) for label in outs}
    left = [label for label in outs if found[label] is None]
    precision = permitted_precision(recording, outs)
    closer_look = CloserLook(invocation, recording, precision, allow, explain)
    screened = screen([nodes[label] for label in left], [outs[label] for label in left], precision)
    for label, first_look in zip(left, screened, strict=True):
        # Where nothing is rounded to 16 bits, the noise of fp32 is all that there is, and the first look has only some.
        if first_look.doubt is not None and not precision.inputs:
            first_look = closer_look.screened_thoroughly(keys[label], outs[label], precision)
        if first_look.doubt is None:
            judgement = _passed(first_look)
        else:
            judgement = closer_look.judgement(keys[label], outs[label], first_look)
        judgement = _with_format(judgement, nodes[label], outs[label], precision)
        found[label] = having(judgement, name=label, permitted=bool(judgement.permitted_by(allow)))
    return [judgement for judgement in found.values() if judgement]


def _without_comparing(node: Node, out: torch.Tensor, label: str) -> Judgement | None:
    """For an output whose shape alone decides."""
    if tuple(out.shape) != node.shape or out.is_complex() != node.dtype.is_complex:
        got, wanted = [*out.shape, format_name(out.dtype)], [*node.shape, format_name(node.dtype)]
        return _bare("defect", reason("other-shape", got=got, expected=wanted), label)
    return None if out.numel() else replace(_bare("rounding", reason("empty"), label), errors=Errors(0, 0, 0, 0, 0))


def _bare(verdict: Verdict, why: Reason, label: str) -> Judgement:
    return worded(Judgement(verdict, "", _UNKNOWN_ERRORS, permitted=verdict in HEALTHY, name=label), [why])


def _passed(screened: Screened) -> Judgement:
    why = reason("within-noise" if screened.errors.misrounded else "exact")
    return worded(Judgement("rounding", "", screened.errors, basis="statistics"), [why])


def _with_format(judgement: Judgement, node: Node, out: torch.Tensor, precision: Precision) -> Judgement:
    """An output whose format is narrower than both the reference's and the inputs' keeps less than was promised."""
    if judgement.verdict not in HEALTHY or not (node.is_float and out.is_floating_point()):
        return judgement
    working = torch.float64 if precision.unit < torch.finfo(torch.float32).eps / 2 else torch.float32
    if significant_bits(out.dtype) >= min(map(significant_bits, (node.dtype, precision.inputs or working))):
        return judgement
    explanations = joint_explanations([judgement.explanations or [[]], [["intermediates"]]])
    why = reason("narrow-output", got=format_name(out.dtype), expected=format_name(node.dtype))
    return worded(replace(judgement, verdict="reduced-precision", explanations=explanations), [why])


def _together(outputs: list[Judgement]) -> Judgement:
    """The worst output speaks for all."""
    if len(outputs) == 1:
        return having(outputs[0], outputs=outputs)
    worst = max(outputs, key=lambda each: (SEVERITY.index(each.verdict), not each.permitted, each.errors.relative))
    whole = having(worst, outputs=outputs, permitted=all(each.permitted for each in outputs))
    if worst.verdict == "rounding":
        return worded(whole, [reason("within-noise")])
    if worst.verdict == "reduced-precision":
        explanations = joint_explanations(each.explanations for each in outputs if each.verdict != "rounding")
        whole = replace(whole, explanations=explanations)
    others = [each.name for each in outputs if each.verdict == worst.verdict and each is not worst]
    return worded(whole, [reason("in-output", name=worst.name, others=others), *worst.reasons])
