"""The verdict once plans have been tried: one that fits explains the output, and one that nearly fits exposes faults.

Among thousands of plans, one gives any few numbers. So a plan is evidence only where the output could have refuted it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from gemmrepro.core.formats import Array, differ, limits, widen
from gemmrepro.judge.judgement import Replay, reason
from gemmrepro.judge.places import hull
from gemmrepro.judge.steps import ONLY_IF_ALLOWED, Narrow, covered_by
from gemmrepro.judge.thresholds import NEARLY_ALL_MISSED, RARE, TELLING_BITS
from gemmrepro.judge.wording import sentence
from gemmrepro.products.judging.bounds import narrow_output
from gemmrepro.products.judging.by_size import explained
from gemmrepro.products.judging.causes.near_miss import fault_beside
from gemmrepro.products.judging.effects import has_subnormal_inputs
from gemmrepro.products.judging.finding import Finding
from gemmrepro.products.judging.inspection import Inspection
from gemmrepro.products.judging.residual import Residual
from gemmrepro.products.product import Product
from gemmrepro.products.simulation.architectures import STEPS
from gemmrepro.products.simulation.description import describe, narrow_steps
from gemmrepro.products.simulation.feeding import step_of
from gemmrepro.products.simulation.plan import MOST_SLICES, UNCUT, Fields, Plan
from gemmrepro.products.simulation.replay import objection, replay_piece
from gemmrepro.products.simulation.search.arithmetic import Hints, read_hints
from gemmrepro.products.simulation.search.candidates import families
from gemmrepro.products.simulation.search.witnesses import EFFORT, LONGEST_SEARCHED, MOST_REPLAYED, Fit, Search

_ALTERNATIVES = 3


def try_plans(seen: Inspection, finding: Finding, hints: Sequence[str], made_by: Plan | None) -> Finding:
    """`finding` is the verdict by size, which stands if no plan adds to it."""
    window = seen.window
    if window.k > LONGEST_SEARCHED:
        return replace(finding, coverage=reason("not-searched", longest=LONGEST_SEARCHED))
    misrounded = int((window.misrounded & window.distinct).sum())
    looks_narrow = narrow_output(window.piece) is not None and misrounded > RARE * window.distinct.sum()
    is_telling = tells_from(window, window.rounded)
    may_be_narrow = finding.verdict != "rounding" or is_telling

    # Terms that are proven wrong, and that are all of the error, leave little for a plan to overturn or to add.
    is_settled = finding.verdict == "defect" and bool(finding.k) and finding.reasons[0].code == "terms"
    is_settled = is_settled and all(each.code == "throughout" for each in finding.reasons[1:])
    if not finding.is_final:
        effort = EFFORT // 4 if is_settled else EFFORT
        search = _search(seen, window.excess > seen.legal_limit(seen.bounds), effort, made_by)
        kinds = [looks_narrow, not looks_narrow] if may_be_narrow else [False]
    elif looks_narrow and finding.is_wrong and not finding.k:
        # A plan would show more of where the fault sits, or that a narrow accumulator has stalled.
        search, kinds = _search(seen, hull(finding.is_wrong(window)), EFFORT // 4, None), [True]
    else:
        return finding

    for fit in _fits(seen, search, read_hints(hints), kinds):
        fit = without_idle_steps(search, fit)
        steps = steps_taken(fit.plan, window.piece, seen.bounds.on_tensor_cores)
        is_forbidden = any(step in ONLY_IF_ALLOWED and step not in seen.allow for step in steps)
        if is_forbidden or (steps and not may_be_narrow):
            continue
        if not search.confirms_all:
            if steps and is_telling:
                finding = explained(seen, "reduced-precision", "like-legal", [steps])
            return replace(finding, coverage=reason("partly-replayed", most=MOST_REPLAYED, plan=str(fit.plan)))
        alternatives = list(islice(_alternatives(search, fit), _ALTERNATIVES)) if search.is_whole else []
        is_decisive = is_telling and _shows_its_cuts(window, fit.plan)
        description = sentence(reason("order-not-shown"))
        if is_decisive:
            description = f"{describe(fit.plan, window.k, _shows_its_hardware(window, fit.plan))}."
        replay = Replay(str(fit.plan), description, alternatives, is_decisive)
        if steps and not is_telling:
            return _with_lucky_plan(finding, replay, steps)
        return _replayed(seen, finding, fit.plan, replay, steps)
    is_plain = is_settled or (finding.is_final and seen.bounds.is_far_off)
    nearest = search.nearest() if may_be_narrow and not is_plain else None
    return _near_miss(seen, finding, nearest) if nearest else finding


def _replayed(seen: Inspection, finding: Finding, plan: Plan, replay: Replay, steps: list[Narrow]) -> Finding:
    window = seen.window
    reasons = [reason("replayed", steps=steps, format=window.format)]
    if not steps:
        return Finding("rounding", "replay", reasons, replay=replay)
    explanations = [steps]
    # Rounded products are also partial sums of one term each, where K is short enough for so many slices.
    if steps == ["products"] and window.k <= MOST_SLICES:
        explanations += [other for other in finding.explanations if other != steps]
    if len(explanations) > 1:
        replay = replace(replay, decisive=False)
    if addend := swallowed_addend(window, plan):
        reasons = [
            reason("rare-kernel", explanations=explanations, format=window.format),
            reason("swallowed", name=addend),
        ]
        return Finding("inconclusive", "replay", reasons, explanations, replay=replace(replay, decisive=False))
    if not seen.outside.any():
        reasons.append(reason("inside-bound", accumulator=window.piece.accumulator))
    return Finding("reduced-precision", "replay", reasons, explanations, replay=replay)


def swallowed_addend(part: Residual, plan: Plan) -> str | None:
    """The bias or C, if the plan rounds before it adds that, and so gives the same bits as if it had left it out."""
    for name, when in (("bias", plan.bias), ("c", plan.fuse)):
        if when == "late" and name in part.piece.tensors:
            without = part.piece.having(**{name: np.zeros_like(part.piece.tensors[name])})
            should_show = differ(Residual(without).rounded, part.rounded).any()
            if should_show and not differ(widen(replay_piece(without, plan)), part.out).any():
                return name
    return None


def _with_lucky_plan(finding: Finding, replay: Replay, steps: list[Narrow]) -> Finding:
    """A narrow plan that may fit by luck excuses nothing. But an output that a legal kernel gives is not accused."""
    if finding.verdict == "reduced-precision":
        is_expected = any(covered_by(explanation) >= set(steps) for explanation in finding.explanations)
        return replace(finding, replay=replay) if is_expected else finding
    if finding.explanations:
        return finding
    return Finding("inconclusive", "statistics", [reason("few-values"), reason("other-data")])


def _shows_its_cuts(window: Residual, plan: Plan) -> bool:
    """Whether the output also tells the plan from one that adds all of K in one pass."""
    uncut = replace(plan, split=UNCUT, slice=0, deal=0, last="short", lanes=UNCUT, fold="serial", buffers=0)
    return _is_told_from(uncut, plan, window)


def _shows_its_hardware(window: Residual, plan: Plan) -> bool:
    """Whether the output also tells tensor cores from fused multiply-adds. Narrow sums can hide that difference."""
    other = replace(plan, step="hopper" if plan.step == "fma" else "fma", block=0)
    return _is_told_from(other, plan, window)


def _is_told_from(rival: Plan, plan: Plan, window: Residual) -> bool:
    if rival == plan or objection(rival, window.piece):
        return True
    return tells_from(window, widen(replay_piece(window.piece, rival)))


def _near_miss(seen: Inspection, finding: Finding, plan: Plan) -> Finding:
    """What the nearest plan adds, where none gives every bit."""
    if fault := fault_beside(plan, seen):
        return finding if finding.verdict == "defect" and fault.verdict != "defect" else fault
    # The kernel may cut K as the plan does, and add each part in another order. That changes few bits of 16.
    window = seen.window
    steps = steps_taken(plan, window.piece, seen.bounds.on_tensor_cores)
    if finding.verdict != "inconclusive" or steps not in finding.explanations or set(steps) & set(ONLY_IF_ALLOWED):
        return finding
    misses = window.count_misses(widen(replay_piece(window.piece, plan)), window.out)
    is_near = misses <= NEARLY_ALL_MISSED * window.count_misses(window.exact, window.out)
    if is_near and tells_from(window, window.rounded):
        return explained(seen, "reduced-precision", "like-legal", [steps])
    return finding


def steps_taken(plan: Plan, piece: Product, inputs_fit_tf32: bool) -> list[Narrow]:
    """Rounding or splitting inputs that lose nothing by it is no narrow step."""
    lossless = ("tf32", "split-inputs") if inputs_fit_tf32 else ()
    steps = [step for step in narrow_steps(plan, piece) if step not in lossless]
    flushes = plan.step in STEPS and step_of(piece, plan).flushes_inputs
    return [*steps, "subnormals"] if flushes and has_subnormal_inputs(piece) else steps


def _search(seen: Inspection, suspect: Array, effort: int, made_by: Plan | None) -> Search:
    """Witnesses are misrounded elements where possible, and not `suspect` ones, which a fault may have hit."""
    window = seen.window
    preferred = (2 * window.misrounded + 4 * ~suspect) * window.finite
    return Search(seen.survey.product, window.piece, preferred, effort, made_by)


def _fits(seen: Inspection, search: Search, hints: Hints, kinds: list[bool]) -> Iterator[Fit]:
    yield from search.fits([plan] for plan in hints.plans if _is_legitimate(plan, seen.window.piece))
    for narrow_sums in kinds:
        yield from search.fits(families(seen.window.piece, hints, _shown(seen), narrow_sums))


def _shown(seen: Inspection) -> Fields:
    if seen.is_full_precision:
        return {}
    shown = seen.kernels.shown.fields if seen.kernels.shown else {}
    return shown | {"store": "cut"} if "truncation" in seen.kernels.common else shown


def _is_legitimate(plan: Plan, piece: Product) -> bool:
    """A hint must not excuse a format that the call does not have."""
    out = piece.format("out")
    sums_fit = {plan.accumulator, plan.partials, plan.join} <= {"fp32", out}
    return plan.out == out and sums_fit and plan.products in ("", "fp32", piece.format("a"), out)


def without_idle_steps(search: Search, fit: Fit) -> Fit:
    """If the narrow sums changed nothing, then nothing shows that the kernel had them."""
    wide = with_wide_sums(fit.plan)
    is_idle = wide != fit.plan and not objection(wide, search.piece) and search.confirms(wide)
    return Fit(wide, []) if is_idle else fit


def with_wide_sums(plan: Plan) -> Plan:
    wide = replace(plan, accumulator="fp32", partials="fp32", join="fp32", activate="fp32", products="")
    return replace(wide, fuse=plan.fuse.replace("late", "alpha"), bias=plan.bias.replace("late", "fp32"))


def _alternatives(search: Search, fit: Fit) -> Iterator[str]:
    elsewhere = [replace(fit.plan, step=name) for name in ("hopper", "ada") if name != fit.plan.step]
    for plan in elsewhere + fit.others[:_ALTERNATIVES]:
        if not objection(plan, search.piece) and search.confirms(plan):
            yield str(plan)


def tells_from(part: Residual, rival: Array) -> bool:
    """Whether the output differs from a rival's in so many distinct sums that no plan gives them all by luck."""
    return _bits_against(part, rival) >= TELLING_BITS


def _bits_against(part: Residual, rival: Array) -> float:
    """An element that is d ulps from the rival's is one of 2d + 1 values as near, so it tells log2(2d + 1) bits."""
    used = part.distinct & np.isfinite(rival)
    rivals, rival_numbers = np.unique(np.asarray(rival[used]), return_inverse=True)
    outputs, output_numbers = np.unique(np.asarray(part.out[used]), return_inverse=True)
    pairs, counts = np.unique(rival_numbers * len(outputs) + output_numbers, return_counts=True)
    same_expected, same_got = np.divmod(pairs, max(len(outputs), 1))
    expected, got = rivals[same_expected], outputs[same_got]
    ulps = np.abs(got - expected) / (2 * limits(part.format).half_ulp(np.maximum(np.abs(got), np.abs(expected))))
    bits = np.log2(2 * np.ceil(ulps) + 1)

    # On nearly constant data, distinct sums still round alike. So one value of the output counts once. It counts again
    # for each element with the same rival's value that came out otherwise, since a plan had to say which was which.
    sharing = np.bincount(same_got)
    otherwise = np.bincount(same_expected, counts)[same_expected] - counts
    return float(np.sum(bits * (1 / sharing[same_got] + np.minimum(counts - 1, otherwise))))
