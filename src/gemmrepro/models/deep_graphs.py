"""A whole compiled model, held to the error that its graph has when PyTorch runs that as it is written.

The judge sees finer faults. But it would take many minutes over each output of such a graph that it doubts.
"""

import math

import torch

from gemmrepro.errors import InputError
from gemmrepro.judge import thresholds
from gemmrepro.judge.judgement import SEVERITY, Judgement, Verdict, reason
from gemmrepro.judge.wording import worded
from gemmrepro.models.seen import SeenOperator
from gemmrepro.models.separation import USUAL_ROUNDING, Separation, separation
from gemmrepro.references.calling import Invocation
from gemmrepro.references.graph import steps_to
from gemmrepro.references.operators import PRODUCTS
from gemmrepro.references.playing import play
from gemmrepro.references.recording import record

_DEEP = 16  # products, which is about two layers of a transformer
# Times the largest error as written. Among a real model's gradients, healthy compiled code was measured to reach 3.
_HIGHER = 6
# No smaller relative error is held against it, since a compiler may choose TF32 or approximate functions for fp32.
_LEAST_FAULT = 2.0**-10
# The same where luck has a say: in an output of a few elements, or where a near tie, as of a ReLU, may go either way.
_LEAST_FAULT_WITH_LUCK = 2.0**-4

_REASONS = {
    "rounding": reason("within-noise"),
    "inconclusive": reason("unlike-legal", difference="louder"),
    "defect": reason("too-large"),
}


def judge_if_deep(call: SeenOperator) -> Judgement | None:
    """Raises an InputError if the error is neither as small as it should be, nor large enough to suspect a fault."""
    invocation = Invocation(call.expected, call.args, call.kwargs, None)
    recording = record(invocation.of_reference())
    nodes = list(recording.outputs.values())
    steps = steps_to(nodes)
    is_comparable = [node.shape for node in nodes] == [tuple(out.shape) for out in call.outputs.values()]
    if sum(node.kind in PRODUCTS for node in steps) < _DEEP or not is_comparable:
        return None
    unit = max(torch.finfo(node.dtype).eps / 2 for node in steps if node.is_float and node.dtype.itemsize > 1)
    as_written, judgements = invocation.of_kernel(call.expected).values(), []
    for (name, out), exact, usual in zip(call.outputs.items(), play(nodes), as_written, strict=True):
        found = separation(out, exact)
        if verdict := _verdict(found, separation(usual, exact), unit, recording.chooses):
            passes = verdict == "rounding"
            judgement = Judgement(verdict, "", found.errors(), basis="statistics", permitted=passes, name=name)
            judgements.append(worded(judgement, [_REASONS[verdict]]))
    worst = max(judgements, key=lambda each: (SEVERITY.index(each.verdict), each.errors.relative), default=None)
    if worst is None or (worst.verdict == "rounding" and len(judgements) < len(nodes)):
        raise InputError("its error is somewhat larger than that of its graph, which may be luck")
    return worst


def _verdict(found: Separation, usual: Separation, unit: float, chooses: bool) -> Verdict | None:
    """`unit` is the unit roundoff of the graph's narrowest format."""
    if found.unlike > usual.unlike:
        return "inconclusive" if chooses else "defect"
    if not found.absolute:
        return "rounding"
    size = found.other_absolute / found.finite
    # The run as written may be right by luck, and on a CPU its fp32 operators add in fp64.
    least = max(USUAL_ROUNDING * unit, thresholds.LOUDEST_OPERATOR) * size or math.ulp(0)
    on_average = found.absolute / found.finite / max(usual.absolute / found.finite, least) / thresholds.LOUDER
    at_worst = found.largest / max(usual.largest, least) / _HIGHER
    loudness = max(on_average, at_worst)
    if loudness <= 1:
        return "rounding"
    has_luck = chooses or found.finite < thresholds.MANY
    if loudness <= thresholds.TOO_LOUD or found.relative <= (_LEAST_FAULT_WITH_LUCK if has_luck else _LEAST_FAULT):
        return None
    return "defect" if loudness > thresholds.BEYOND_ALL_STEPS and not chooses else "inconclusive"
