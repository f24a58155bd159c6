"""The verdict from the error's size and structure, before any plan is tried."""

from dataclasses import replace
from functools import partial

import numpy as np

from gemmrepro.core.formats import Array, widen
from gemmrepro.judge.comparison import every_kernel
from gemmrepro.judge.judgement import Basis, Reason, Verdict, reason
from gemmrepro.judge.places import TILE, bands, has_neighbour
from gemmrepro.judge.steps import Narrow
from gemmrepro.judge.thresholds import LOUDER, RARE, SOME_TILES, STANDS_OUT
from gemmrepro.products.judging.bounds import Bounds
from gemmrepro.products.judging.causes.by_place import lone_errors
from gemmrepro.products.judging.causes.faults import find_fault, name_fault
from gemmrepro.products.judging.causes.inquiry import Inquiry
from gemmrepro.products.judging.explanations import explanations_among, is_constant, is_like_usual_kernel
from gemmrepro.products.judging.finding import Finding
from gemmrepro.products.judging.inspection import Inspection
from gemmrepro.products.judging.residual import Residual
from gemmrepro.products.simulation.replay import replay_piece


def weigh(seen: Inspection) -> Finding:
    window = seen.window
    if seen.survey.errors.misrounded == 0:
        return Finding("rounding", "bound", [reason("exact")])

    shown = seen.kernels.shown
    if shown and shown.step == "cast-inputs" and shown.step not in seen.allow:
        return Finding("defect", "statistics", [reason("cast", format=shown.fields["inputs"])], is_final=True)

    inquiry = _inquiry(seen)
    if seen.beyond_any_kernel.any():
        return _sized(seen, name_fault(inquiry, seen.beyond_any_kernel, reason("too-large")))
    if fault := find_fault(inquiry, by_place=True):
        return _located(seen, fault)
    # A quiet output can still follow a change that only a narrow step makes, such as a bias that was swallowed.
    if seen.is_full_precision and not inquiry.unproven:
        return Finding("rounding", "bound", [reason("within-bound", accumulator=window.piece.accumulator)])
    if suspected := inquiry.giving_the_bits(window.exact) or inquiry.suspected:
        return Finding("inconclusive", "statistics", [reason("suspected"), suspected, reason("probe")])

    explanations = explanations_among(seen.kernels.common, seen)
    if explanations and is_like_usual_kernel(seen):
        return explained(seen, "reduced-precision", "like-legal", explanations)
    if part := _part_with_partial_sums(seen):
        explanations = [["partials"], *(steps for steps in explanations if "partials" not in steps)]
        if is_like_usual_kernel(part):
            return explained(seen, "reduced-precision", "like-legal", explanations)
    if explanations := explanations or explanations_among(seen.kernels.with_rare, seen):
        return explained(seen, "inconclusive", "few-sums" if is_constant(seen) else "rare-kernel", explanations)
    if (lone := lone_errors(seen.bounds, seen.survey)).any():
        return _located(seen, name_fault(inquiry, lone, reason("lone-errors")))
    mismatch = seen.comparison.mismatch(every_kernel(seen.kernels.common)) or "uneven"
    unlike = reason("unlike-legal", difference=mismatch)
    return Finding("inconclusive", "statistics", [unlike, reason("probe")])


def explained(seen: Inspection, verdict: Verdict, code: str, explanations: list[list[Narrow]]) -> Finding:
    reasons: list[Reason] = [reason(code, explanations=explanations, format=seen.window.format)]
    if (shown := seen.kernels.shown) and "inputs" in shown.fields:
        reasons.append(reason("follows-rounding", inputs=shown.fields["inputs"]))
    if not seen.outside.any():
        reasons.append(reason("inside-bound", accumulator=seen.window.piece.accumulator))
    return Finding(verdict, "statistics", reasons, explanations)


def _part_with_partial_sums(seen: Inspection) -> Inspection | None:
    """A kernel may round partial sums in some tiles only, as stream-K does, or in some rows, as CSR kernels do."""
    tiles = seen.survey.tile_numbers
    in_rows = np.broadcast_to(seen.outside.any(-1, keepdims=True), tiles.shape)
    for touched in (np.isin(tiles, tiles[seen.outside]), in_rows):
        # Fewer elements than a whole tile has cannot tell noise from a fault.
        if RARE <= touched.mean() <= SOME_TILES and np.count_nonzero(touched & seen.window.distinct) >= TILE**2:
            part = Inspection(seen.survey, seen.bounds, seen.allow, among=touched)
            ladder = part.kernels.common.get("partials")
            if ladder and ["partials"] in explanations_among({"partials": ladder}, part):
                return part
    return None


def _sized(seen: Inspection, fault: Finding) -> Finding:
    """Where the formats permit no narrow step, the limit that the error broke is a proof."""
    basis: Basis = "statistics" if every_kernel(seen.kernels.with_rare) else "bound"
    return replace(_located(seen, fault), basis=basis, is_final=True)


def _located(seen: Inspection, fault: Finding) -> Finding:
    """The survey's bound ignores exactness, so where that holds any excess at all may be a mark."""
    is_exact = seen.bounds.exact_in(seen.bounds.accumulator.fraction).any()
    fault = replace(fault, above=0 if is_exact else 1)
    if fault.is_wrong is None or seen.beyond_any_kernel.mean() >= 1 / 2 or not _noise(seen):
        return fault
    is_marked, noise = fault.is_wrong, LOUDER * seen.comparison.peak(seen.as_quiet)

    def is_wrong(part: Residual) -> Array:
        """A noisy kernel's loudest healthy elements are marked too. Unlike a fault's, they stand alone."""
        marked = is_marked(part)
        return marked & (has_neighbour(marked) | (part.excess > noise * Bounds(part).size))

    return replace(fault, is_wrong=is_wrong)


def _inquiry(seen: Inspection) -> Inquiry:
    """A rounding that the error follows belongs to the healthy result, so that a fault stands out from less noise."""
    window, shown = seen.window, seen.kernels.shown
    healthy = widen(replay_piece(window.piece, shown.plan)) if shown else window.rounded
    marks = partial(_marks, seen=seen, noise=_noise(seen))
    return Inquiry(seen, healthy, marks(window), marks)


def _noise(seen: Inspection) -> float:
    """The output's own noise, as its quieter bands of rows, columns or batches show it, over the resolution."""
    if seen.is_full_precision:
        return 0
    levels = seen.window.excess / seen.bounds.resolution
    noise = STANDS_OUT * float(min(np.quantile(peaks, 0.25, method="lower") for peaks in bands(np.maximum, levels)))
    is_even = np.mean(levels > noise) < RARE
    if is_even and seen.comparison.is_louder_throughout(every_kernel(seen.kernels.common)):
        return 0  # that noise is itself the fault
    return noise


def _marks(part: Residual, seen: Inspection, noise: float) -> Array:
    """The elements that stray more than the rest of the output, or more than legal kernels do."""
    bounds = seen.bounds if part is seen.window else Bounds(part)
    marks: Array = part.excess > np.clip(noise * bounds.resolution, bounds.expected, seen.legal_limit(bounds))
    return marks
