"""Find a fault, and name its cause. A cause that does not fit the error is never named."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from gemmrepro.core.formats import Array
from gemmrepro.judge import places
from gemmrepro.judge.judgement import Reason, reason
from gemmrepro.judge.thresholds import AS_GOOD, ENOUGH, LEFT_OVER, LEFT_OVER_BY_A_FIT, NOTHING_LEFT_OVER
from gemmrepro.products.judging.causes import factors, signatures, terms
from gemmrepro.products.judging.causes.hypothesis import Hypothesis
from gemmrepro.products.judging.causes.inquiry import Inquiry
from gemmrepro.products.judging.causes.misreadings import meets_end_of_scales
from gemmrepro.products.judging.evidence import Evidence
from gemmrepro.products.judging.finding import Finding

# A range of k has three unknowns, and there are millions of ranges.
_LEAST_FOR_A_RANGE = 6
_FROM_WRONG_SCALES = ("not-finite", "zeros", "terms", "block-scale", "line-factors")


def find_fault(inquiry: Inquiry, by_place: bool) -> Finding | None:
    """One that is no larger than legal noise. `by_place` says that where the marks sit may count as proof."""
    if by_place and inquiry.keeps_to_lines():
        return name_fault(inquiry, inquiry.marked, reason("keeps-to-lines"))
    proof = inquiry.proof()
    if proof is None:
        return None

    # The proof shows that there is a fault. Its pattern may still be only a part of that fault.
    proven, evidence = proof
    if cause := _best_cause(inquiry, evidence):
        found = _caused_by(inquiry, cause)
    elif proven.is_fitted and proven.k:
        only_the_place = reason("terms-wrong", ranges=[list(span) for span in proven.k])
        found = _caused_by(inquiry, proven._replace(reason=only_the_place))
    else:
        found = _caused_by(inquiry, proven, reason("under-noise"))

    # A fault that is smaller than the noise marks few elements or none, though it may be in all.
    is_everywhere = evidence.region.all() or any(each.reason == proven.reason for _, each in inquiry.unproven)
    if is_everywhere and found.is_wrong and inquiry.marked.mean() < 1 / 2:
        return replace(found, reasons=[*found.reasons, reason("throughout")], is_wrong=None)
    return found


def name_fault(inquiry: Inquiry, wrong: Array, otherwise: Reason) -> Finding:
    """For elements that are known to be wrong. `otherwise` says how that is known, for when no cause fits."""
    found = None
    if wrong.any():
        found = _by_signature(inquiry, wrong) or _by_fit(inquiry, wrong) or _by_part(inquiry)
    found = found or _defect(inquiry, otherwise)
    if _may_be_wrong_scales(found.reasons[0], otherwise, inquiry) and (
        past_the_end := meets_end_of_scales(inquiry.seen.survey, wrong)
    ):
        return replace(found, reasons=[*found.reasons, past_the_end])
    return found


def _may_be_wrong_scales(cause: Reason, otherwise: Reason, inquiry: Inquiry) -> bool:
    """Values from past the end of the scales are any factors at all. So they are not round, nor alike in all blocks."""
    if cause.code != "gain":
        return cause.code in (otherwise.code, *_FROM_WRONG_SCALES)
    is_round = any(math.isclose(cause.fields["factor"], each, rel_tol=0.01) for each in (2, 0.5, -1))
    return not is_round and not inquiry.seen.window.piece.scaled_along_k


def _by_signature(inquiry: Inquiry, wrong: Array) -> Finding | None:
    window = inquiry.seen.window
    if why := signatures.not_finite(window, wrong):
        return _defect(inquiry, why)
    for signature in (signatures.constant, signatures.doubled, signatures.equal_terms):
        if why := signature(window, wrong):
            # Scales that are read from beyond their end give zeros too.
            evidence = inquiry.evidence_on(places.hull(wrong | inquiry.marked))
            padded = (each for each in inquiry.misreadings if each.reason.fields.get("how") == "padded")
            fitting = (each.reason for each in padded if evidence.left_over(each.change) <= NOTHING_LEFT_OVER)
            return _defect(inquiry, next(fitting, why) if why.code == "zeros" else why)
    return None


def _by_fit(inquiry: Inquiry, wrong: Array) -> Finding | None:
    seen = inquiry.seen
    for evidence in dict.fromkeys(inquiry.evidence_on(places.hull(each)) for each in (wrong | inquiry.marked, wrong)):
        if cause := _best_cause(inquiry, evidence):
            return _caused_by(inquiry, cause)
    noise = seen.legal_limit(seen.bounds) if inquiry.is_noisy else seen.bounds.expected
    why = signatures.misplaced(seen.window, wrong, seen.window.slack + noise, seen.survey.lines)
    return _defect(inquiry, why) if why else None


def _by_part(inquiry: Inquiry) -> Finding | None:
    """A cause that is proven, though it is not all of the error."""
    whole = inquiry.regions()[0]
    for each in inquiry.misreadings:
        if abs(whole.fit(each.change) - 1) < LEFT_OVER and inquiry.proves(each, whole):
            return _caused_by(inquiry, each, reason("under-noise"))
    # Terms that were replaced by other values are missing too.
    for evidence in inquiry.regions():
        if (missing := inquiry.proven_terms(evidence)) and not missing.is_fitted:
            return _caused_by(inquiry, missing, reason("terms-replaced"))
    return None


def _best_cause(inquiry: Inquiry, evidence: Evidence) -> Hypothesis | None:
    """The simplest cause that leaves about as little of the error as any does."""
    causes = []
    for cause in _causes(inquiry, evidence):
        left = evidence.left_over(cause.change)
        if left <= (LEFT_OVER_BY_A_FIT if cause.is_fitted and cause.k else LEFT_OVER):
            causes.append((left, cause))
        if left <= NOTHING_LEFT_OVER:
            break
    best = min((left for left, _ in causes), default=np.inf)
    return next((cause for left, cause in causes if left <= AS_GOOD * best + NOTHING_LEFT_OVER), None)


def _causes(inquiry: Inquiry, evidence: Evidence) -> Iterator[Hypothesis]:
    """The simplest first. Proven terms come before a gain, which on data of one sign has nearly their effect."""
    yield from inquiry.simple_faults(evidence)
    yield from factors.narrower_format(evidence)
    if proven := inquiry.proven_terms(evidence):
        yield proven
    yield from factors.trends(evidence)
    yield from _unproven_terms(inquiry, evidence)
    # So many unknowns could bring small errors just inside what rounding excuses, so here nothing is excused.
    for fit in chain(factors.block_scales(evidence), factors.per_line(evidence)):
        if evidence.misfit(fit.change) <= LEFT_OVER**2 * evidence.misfit(np.zeros(1)):
            yield fit


def _unproven_terms(inquiry: Inquiry, evidence: Evidence) -> Iterator[Hypothesis]:
    """Those that the error tells from as many other terms."""
    count = evidence.used.sum()
    for each in inquiry.likely_terms(evidence) if count >= _LEAST_FOR_A_RANGE else []:
        if each.factor in (terms.LOST, terms.REPEATED) or count >= ENOUGH:
            rival = terms.hypothesis(evidence, terms.elsewhere(each))
            if evidence.left_over(rival.change) > LEFT_OVER:
                yield terms.hypothesis(evidence, each)


def _caused_by(inquiry: Inquiry, cause: Hypothesis, *notes: Reason) -> Finding:
    found = replace(_defect(inquiry, cause.reason, *notes), k=[list(span) for span in cause.k])
    if cause.reason.code == "through-format":  # every element has been through it, however little that changed it
        return replace(found, reasons=[*found.reasons, reason("throughout")], is_wrong=None)
    if not inquiry.seen.survey.is_whole or inquiry.marked.mean() <= 1 / 2:
        return found
    # The cause also marks the elements where it happens to be small.
    window = inquiry.seen.window
    follows = np.abs(window.error - cause.change) + 2 * window.slack < np.abs(cause.change) / 2
    return replace(found, is_wrong=lambda _: inquiry.marked | follows)


def _defect(inquiry: Inquiry, *reasons: Reason) -> Finding:
    return Finding("defect", "statistics", list(reasons), is_wrong=inquiry.mark)
