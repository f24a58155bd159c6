"""Under narrow arithmetic a small fault hides in the noise, until a plan that fits the rest takes the noise away."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gemmrepro.core.formats import Array, differ, widen
from gemmrepro.judge.judgement import reason
from gemmrepro.judge.places import bands, hull
from gemmrepro.judge.thresholds import ENOUGH, ESTABLISHED, MISSED, STRUCTURE
from gemmrepro.products.judging.bounds import narrow_output
from gemmrepro.products.judging.causes.by_place import cuts_through_tiles
from gemmrepro.products.judging.causes.faults import find_fault, name_fault
from gemmrepro.products.judging.causes.inquiry import Inquiry
from gemmrepro.products.judging.finding import Finding
from gemmrepro.products.judging.inspection import Inspection
from gemmrepro.products.judging.residual import Residual
from gemmrepro.products.simulation.description import narrow_steps
from gemmrepro.products.simulation.plan import HALF_FORMATS, Plan
from gemmrepro.products.simulation.replay import replay_piece, replay_unstored


def fault_beside(plan: Plan, seen: Inspection) -> Finding | None:
    def replayed(part: Residual) -> Array:
        return widen(replay_piece(part.piece, plan))

    def misses(part: Residual) -> Array:
        return differ(replayed(part), part.out)

    healthy = replayed(seen.window)
    missed = differ(healthy, seen.window.out)
    predicted = seen.bounds.sensitive & differ(healthy, seen.window.rounded)
    counts = zip(bands(np.add, predicted), bands(np.add, missed), strict=True)
    if max(hits[misses == 0].sum() for hits, misses in counts) < ESTABLISHED:
        return _fault_throughout(Inquiry(seen, healthy, missed, misses), plan)
    fault = _fault_among(missed, healthy, misses, plan, seen)
    if fault is None and not seen.survey.is_whole:
        # The window was chosen for large errors, and a fault that is smaller than the noise may lie anywhere else.
        seen = Inspection.of(seen.survey.toward(misses), seen.allow)
        healthy = replayed(seen.window)
        fault = _fault_among(differ(healthy, seen.window.out), healthy, misses, plan, seen)
    return fault and replace(fault, basis="replay", reasons=[*fault.reasons, reason("rest-replays", plan=str(plan))])


def _fault_throughout(inquiry: Inquiry, plan: Plan) -> Finding | None:
    """A plan that comes far nearer than plain rounding may be the kernel's, with a small fault in every element."""
    window = inquiry.seen.window
    if inquiry.marked.sum() > MISSED * window.misrounded.sum():
        return None
    fault = inquiry.giving_the_bits(widen(replay_unstored(window.piece, plan)))
    return Finding("inconclusive", "replay", [reason("suspected"), fault, reason("probe")]) if fault else None


def _fault_among(
    missed: Array, healthy: Array, misses: Callable[[Residual], Array], plan: Plan, seen: Inspection
) -> Finding | None:
    window = seen.window
    # Atomics join the same slices in another order in each place, which is no fault.
    is_atomic = plan.partials != "fp32" and plan.join != "fp32"
    beyond = seen.beyond_any_kernel
    if (form := narrow_output(window.piece)) and narrow_steps(plan, window.piece) == ["partials"]:
        roundings = plan.slices(window.k) * (2 if is_atomic else 1)
        beyond = beyond | window.finite & (
            window.excess > seen.bounds.generous + roundings * form.half_ulp(window.reach)
        )

    inquiry = Inquiry(seen, healthy, missed, misses, is_noisy=is_atomic)
    if (wrong := missed & beyond).any():
        return name_fault(inquiry, wrong, reason("too-large"))
    if fault := find_fault(inquiry, by_place=not is_atomic):
        return fault
    if not is_atomic and _misses_fill_lines(inquiry):
        return Finding("inconclusive", "replay", [reason("keeps-to-lines"), reason("probe")], is_wrong=misses)
    if _misses_lean(inquiry, plan):
        return Finding("inconclusive", "replay", [reason("misses-lean"), reason("probe")], is_wrong=misses)
    return None


def _misses_fill_lines(inquiry: Inquiry) -> bool:
    """Whether most elements of a few rows or columns are missed. Another order of fp32 sums changes few of 16 bits."""
    seen, missed = inquiry.seen, inquiry.marked
    if seen.window.format not in HALF_FORMATS or np.count_nonzero(missed & seen.window.distinct) < ENOUGH:
        return False
    return missed[hull(missed)].mean() > 1 / 2 and cuts_through_tiles(missed, seen.bounds.sensitive, seen.survey)


def _misses_lean(inquiry: Inquiry, plan: Plan) -> bool:
    """Whether the output is steadily larger or smaller than the plan's, by more than another cut of K could make it."""
    seen, window = inquiry.seen, inquiry.seen.window
    steps = narrow_steps(plan, window.piece)
    is_long_fp8_sum = "fp8-accumulator" in steps and not (plan.chunk or window.piece.scaled_along_k)
    if not steps or is_long_fp8_sum or {"partials", "accumulator"} & set(steps):
        return False  # there the cut changes the error itself
    used = hull(inquiry.marked) & window.distinct & np.isfinite(inquiry.healthy)
    growth = np.where(used, (window.out - inquiry.healthy) * np.sign(window.exact) / seen.bounds.size, 0)
    is_beyond_chance = abs(growth.sum()) > STRUCTURE * np.sqrt(np.square(growth).sum())
    return bool(is_beyond_chance and abs(growth.sum()) > used.sum() * seen.comparison.peak(seen.kernels.full))
