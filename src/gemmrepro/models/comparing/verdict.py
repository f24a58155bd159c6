"""The answer for the whole of two runs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

from gemmrepro.judge.passing import decide
from gemmrepro.models.comparing.blame import find_culprit
from gemmrepro.models.comparing.constants import Constants, match_constants
from gemmrepro.models.comparing.difference import (
    SIDES,
    Culprit,
    Difference,
    DifferingArgument,
    Doubt,
    LayerGap,
    OutputGap,
)
from gemmrepro.models.comparing.gaps import GapMeter, PairGap, lasting
from gemmrepro.models.comparing.pairing import Pair
from gemmrepro.models.comparing.tape import CaseWriters, Tape
from gemmrepro.models.comparing.trace import Trace, TracedTensor
from gemmrepro.models.model_run import HashedProduct, ModelRun
from gemmrepro.models.product.judging import Captured
from gemmrepro.references.calling import mapped


def with_verdict_of_tapes(
    difference: Difference,
    tapes: Sequence[Tape],
    runs: Sequence[ModelRun],
    pairs: Sequence[Pair],
    samples: Sequence[int] | None,
) -> Difference:
    traces = [tape.trace for tape in tapes]
    constants = match_constants(traces[0].store, traces[0].constants, traces[1].constants)
    # Modules stand for their products. Those of compiled code and of a backward pass have none.
    outside = [(i, j) for i, j in pairs if any(_has_no_module(step) for step in (runs[0].steps[i], runs[1].steps[j]))]
    products = [pair for i, j in outside for pair in zip(tapes[0].of_products[i], tapes[1].of_products[j], strict=True)]
    gaps = GapMeter(traces, constants, samples).gaps(
        ((left, right) for left, right in products if left and right), not _is_one_run_twice(traces, constants)
    )
    last = [gap for gap in gaps if gap.left.kind == "result"] or gaps[-1:]
    difference = replace(
        difference, layers=_layers(gaps), growth=_by_modules(difference.growth, gaps, tapes, runs, pairs)
    )

    suspects = [tape.suspects for tape in tapes]
    if culprit := _defect(difference, suspects, [tape.writers for tape in tapes]):
        return replace(difference, verdict="defect", culprit=culprit)
    if not gaps:
        return _undecided(difference, Doubt("nothing-paired"))
    if any(gap.is_all_nan for gap in last):
        return _undecided(difference, Doubt("all-nan", next(x for x in gaps if x.is_all_nan).left.place.module))
    is_whole = _reaches_the_end(gaps, tapes)
    if is_whole and not any(gap.actual for gap in gaps):
        return replace(difference, verdict="identical")

    steered = [Doubt("steered", *x.steered, side) for side, x in zip(SIDES, traces, strict=True) if x.steered]
    doubtful = lasting(gaps)
    if changed := next((gap for gap in doubtful if gap.outcome == "changed"), None):
        if any(
            x.steered and x.steered_at < y.position for x, y in zip(traces, (changed.left, changed.right), strict=True)
        ):
            return _undecided(difference, steered[0])
        culprit = find_culprit(changed, gaps, traces, constants, samples)
        culprit = replace(culprit, relative=changed.actual if changed.exact is None else changed.exact)
        return replace(difference, verdict="different", culprit=culprit)
    if doubtful:
        loss, other_loss = doubtful[0].losses
        if loss and other_loss:
            return _undecided(difference, Doubt("not-followed", *loss, "left"))
        return _undecided(difference, Doubt("too-close", doubtful[0].left.place.module))
    if any(math.isinf(gap.actual) for gap in last):
        return _undecided(
            difference, Doubt("overflow", next(x for x in gaps if math.isinf(x.actual)).left.place.module)
        )
    for side, found in zip(SIDES, suspects, strict=True):
        if undecided := [each for each in found if not _is_only_a_guess(each)]:
            return _undecided(difference, Doubt("undecided", undecided[0].module, undecided[0].call, side))
    if not is_whole:
        return _undecided(difference, Doubt("results-unpaired"))
    is_exact = not any(any(gap.losses) for gap in gaps) and all(gap.outcome == "same" for gap in last)
    return replace(difference, verdict="rounding", is_exact=is_exact)


def _is_one_run_twice(traces: Sequence[Trace], constants: Constants) -> bool:
    """With the same calls, constants and bits, playing both could show nothing."""

    def outline(trace: Trace) -> list[Any]:
        return [(x.name, mapped((x.args, x.kwargs), attrgetter("shape"), TracedTensor)) for x in trace.calls]

    hashes = [[each.actual.content.hash for each in trace.observations] for trace in traces]
    return constants == Constants() and hashes[0] == hashes[1] and outline(traces[0]) == outline(traces[1])


def with_verdict_of_hashes(difference: Difference, runs: Sequence[ModelRun]) -> Difference:
    """Hashes tell only whether bits are equal, so no difference can be put down to rounding."""
    first, suspects = difference.first, []
    for run in runs:
        judged = [
            Captured(x.place.module, x.call, x.shape, x.dtype, x.settings, x.judgement, x.place.backward)
            for x in run.steps
            if x.judgement
        ]
        suspects.append([*judged, *run.suspects])
    if culprit := _defect(difference, suspects, [{}, {}]):
        return replace(difference, verdict="defect", culprit=culprit)
    if not difference.growth:
        return _undecided(difference, Doubt("nothing-paired"))
    if first is None:
        last = [[step.judgement for step in run.steps[-1:] if step.judgement] for run in runs]
        if all(any(x.errors.non_finite for x in judgements) for judgements in last):
            return _undecided(difference, Doubt("all-nan", difference.growth[-1].module))
        return replace(difference, verdict="identical")
    is_weight = any(step.is_module and step.place.module == first.module for step in runs[0].steps)
    if is_weight and "a" not in first.differing_inputs and not first.same_inputs and "dtype" not in first.changes:
        name = f"{first.module}.{'weight' if 'b' in first.differing_inputs else 'bias'}"
        culprit = Culprit(first.module, first.call, argument=DifferingArgument("weight", name))
        return replace(difference, verdict="different", culprit=culprit)
    return _undecided(difference, Doubt("only-hashes", first.module))


def _by_modules(
    growth: Sequence[OutputGap],
    gaps: Sequence[PairGap],
    tapes: Sequence[Tape],
    runs: Sequence[ModelRun],
    pairs: Sequence[Pair],
) -> list[OutputGap]:
    """Where a linear layer's partner is only a part of its module, as before a scale, the modules' outputs count."""
    sizes = {each: gap.actual for gap in gaps for each in (gap.left, gap.right)}
    found = list(growth)
    for position, pair in enumerate(pairs):
        whole = [side for side, index in enumerate(pair) if runs[side].steps[index].is_module]
        if len(whole) == 1 and (output := tapes[whole[0]].of_products[pair[whole[0]]][1]) and output in sizes:
            found[position] = found[position]._replace(relative=sizes[output])
    return found


def _has_no_module(step: HashedProduct) -> bool:
    return step.compiled or step.place.backward or not step.place.module


def _undecided(difference: Difference, doubt: Doubt) -> Difference:
    culprit = Culprit(doubt.module, doubt.what if doubt.code in ("undecided", "steered") else "", doubt.side)
    return replace(difference, verdict="inconclusive", culprit=culprit, doubt=doubt)


def _defect(
    difference: Difference, suspects: Sequence[Sequence[Captured]], writers: Sequence[CaseWriters]
) -> Culprit | None:
    """A fault that only one run has comes first, since that is why they differ."""
    found = [
        Culprit(
            each.module,
            each.call,
            side,
            each.backward,
            each.judgement,
            _write_case=writing.get((each.module, each.call)),
        )
        for side, own, writing in zip(SIDES, suspects, writers, strict=True)
        for each in own
        if decide(each.judgement.verdict, each.permitted) == "fail"
    ]
    # A layer of unknown meaning is also held to the product that its partner computes.
    if (first := difference.first) and first.same_inputs:
        for side, judgement in zip(SIDES, (first.left, first.right), strict=True):
            if judgement and judgement.verdict == "defect":
                found.append(
                    Culprit(first.module, first.call, side, first.backward, judgement, _write_case=first.save_case)
                )
    places = [{(x.module, x.backward) for x in found if x.side == side} for side in SIDES]
    alone = [x for x in found if (x.module, x.backward) not in places[0] & places[1]]
    if alone:
        return alone[0]
    return replace(found[0], side="both") if found else None


def _is_only_a_guess(suspect: Captured) -> bool:
    """A subclass of `nn.Linear` that computes something else has been followed operator by operator."""
    return any(each.code == "not-linear" for each in suspect.judgement.reasons)


def _reaches_the_end(gaps: Sequence[PairGap], tapes: Sequence[Tape]) -> bool:
    """Values that agree early in a run say nothing of what it returns."""
    results = [[x for x in tape.trace.observations if x.kind == "result"] for tape in tapes]
    return not all(results) or any(gap.left.kind == "result" for gap in gaps)


def _layers(gaps: Sequence[PairGap]) -> list[LayerGap]:
    shown = [gap for gap in gaps if gap.left.kind != "input" and gap.left.actual.like.is_floating_point()]
    shown = [gap for gap in shown if not gap.left.is_of_graph and not gap.right.is_of_graph]
    # The last speaks for all. Of several results that is the one that is most changed, or else the largest.
    results = [gap for gap in shown if gap.left.kind == "result"]
    results.sort(key=lambda gap: ((gap.exact or gap.actual) * (gap.outcome == "changed"), gap.left.actual.like.numel()))
    shown = [*(gap for gap in shown if gap.left.kind != "result"), *results]
    return [LayerGap(x.left.place.module or x.right.place.module, x.actual, x.normal, x.exact) for x in shown]
