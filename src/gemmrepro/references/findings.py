"""The verdict on one output, or on a window of it, that the screen has not passed."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from gemmrepro.judge import thresholds
from gemmrepro.judge.judgement import Reason, Verdict, reason
from gemmrepro.judge.steps import Narrow, covered_by
from gemmrepro.references.as_written import excuse_own_overflows
from gemmrepro.references.attempts import Attempt, attempts
from gemmrepro.references.causes import cause_of_excess, cause_under_noise, gives_output, suspected_cause
from gemmrepro.references.graph import Node
from gemmrepro.references.inquiry import OutputInquiry
from gemmrepro.references.lines import described, format_name
from gemmrepro.references.narrower import (
    Narrowing,
    has_size_of_narrow_sums,
    hidden_narrowing,
    is_nearly_tf32,
    narrowings,
)
from gemmrepro.references.patterns import pattern_of
from gemmrepro.references.running_sums import replayed_accumulator
from gemmrepro.references.seen_keys import keys_seen
from gemmrepro.references.special_values import about_special_values, only_blind_queries
from gemmrepro.references.ties import after_near_ties, is_in_doubt
from gemmrepro.references.windows import MOST_WORK

_FEWEST_FOR_A_FIT = 1024  # elements


@dataclass(frozen=True)
class Conclusion:
    verdict: Verdict
    reasons: list[Reason]
    narrowings: list[Narrowing] = field(default_factory=list)
    cause: Attempt | None = None  # the change of the reference that gives the output

    @property
    def explanations(self) -> list[list[Narrow]]:
        return _explanations(self.narrowings)


def conclude(
    inquiry: OutputInquiry, names: Mapping[Node, str], allow: Collection[str], others: list[Node], explain: bool
) -> Conclusion:
    """`others` are the output after other choices at near ties. Without `explain`, a plain defect gets no cause."""
    if inquiry.stray.any():
        excuse_own_overflows(inquiry)
    exact = inquiry.departure.exact
    doubted = after_near_ties(inquiry, others)
    if inquiry.yardstick.deviation.isinf().double().mean() > 1 / 2 and inquiry.loudness.passes:
        return Conclusion("inconclusive", [reason("unstable")])
    if inquiry.stray.any() and (special := Conclusion(*about_special_values(inquiry))).verdict == "defect":
        return special

    found = _about_numbers(inquiry, names, allow, explain)
    if found.verdict in ("defect", "inconclusive") and not found.cause and is_in_doubt(inquiry, exact, doubted):
        return Conclusion("inconclusive", [reason("near-tie")])
    return Conclusion(*about_special_values(inquiry)) if inquiry.stray.any() and found.verdict != "defect" else found


def _about_numbers(
    whole: OutputInquiry, names: Mapping[Node, str], allow: Collection[str], explain: bool
) -> Conclusion:
    if whole.loudness.times > thresholds.TOO_LOUD:
        window = whole.window.sample_around(whole.node, whole.worst_index())
    else:
        window = whole.window.around(whole.node, whole.worst_index(), MOST_WORK)
    inquiry = whole if window is whole.window else whole.within(window)
    if inquiry.loudness.passes and not whole.loudness.passes:  # it takes many elements to see this error
        inquiry = whole

    if inquiry.loudness.passes:
        narrow = hidden_narrowing(inquiry)
    else:
        narrow = narrowings(inquiry, allow)
        if inquiry is not whole:
            narrow = [each for each in narrow if whole.is_as_quiet_as(each.precision)]
        if not narrow and "accumulator" in allow:
            narrow = replayed_accumulator(whole)
    if inquiry.loudness.passes or narrow:
        return _about_quiet_error(inquiry, names, allow, narrow)
    if whole.loudness.times > thresholds.TOO_LOUD:
        return _about_loud_error(whole, inquiry, names, explain)
    plain = [each for each in attempts(inquiry, names, inquiry.yardstick) if each.is_plain]
    cause = cause_under_noise(inquiry, plain, None)
    return _caused_by(inquiry, cause) if cause else _undecided(whole)


def _about_quiet_error(
    inquiry: OutputInquiry, names: Mapping[Node, str], allow: Collection[str], narrow: list[Narrowing]
) -> Conclusion:
    """One that is no larger than rounding gives, with those narrow steps if there are any. A fault can hide in it."""
    if narrow and narrow[0].is_replayed:
        return Conclusion("reduced-precision", _narrow_reasons(narrow, allow), narrow)
    found = attempts(inquiry, names, narrow[0].yardstick if narrow else inquiry.yardstick)
    cause = cause_under_noise(inquiry, found, narrow[0] if narrow else None)
    # Any error that is a little too large has some share along a fitted constant, so a narrow step comes first.
    if cause and not cause.is_plain and not narrow and (narrow := narrowings(inquiry, allow)):
        cause = cause_under_noise(inquiry, found, narrow[0])
    if cause:
        return _caused_by(inquiry, cause)
    suspect = suspected_cause(inquiry, found, narrow[0] if narrow else None)
    if suspect and suspect.change.code != "rounds-constant":
        return Conclusion("inconclusive", [reason("suspected"), suspect.reason])
    if narrow:
        return Conclusion("reduced-precision", _narrow_reasons(narrow, allow), narrow)
    return Conclusion("rounding", [reason("within-noise")])


def _about_loud_error(
    whole: OutputInquiry, inquiry: OutputInquiry, names: Mapping[Node, str], explain: bool
) -> Conclusion:
    """One that no narrow step accounts for. Its cause is looked for in `inquiry`, which is a part of the whole."""
    if not whole.departure.out.any():
        return Conclusion("defect", [reason("zeros")])
    # Lines that are too loud, with no element that is, may come from equal values that round alike.
    needs_cause = whole.yardstick.worst_element(whole.departure) <= thresholds.TOO_LOUD
    may_be_narrow = not needs_cause and (has_size_of_narrow_sums(inquiry) or is_nearly_tf32(whole))
    if not (explain or needs_cause or may_be_narrow):
        return Conclusion("defect", [reason("too-large")])
    if blind := only_blind_queries(whole):
        return Conclusion("defect", [blind])

    causes = (cause_of_excess(whole, part, attempts(part, names, part.yardstick)) for part in _parts(whole, inquiry))
    cause = next(filter(None, causes), None)
    pattern = pattern_of(whole, names)
    # Many changes give zeros somewhere, or come near to an argument's values. One that does no more is no cause.
    is_plain = pattern is not None and pattern.code in ("zeros", "holds-argument", "rows-moved")
    if cause and (not is_plain or (cause.is_everywhere and gives_output(whole, cause))):
        return _caused_by(whole, cause)
    if needs_cause:
        return _undecided(whole)
    keys = None if is_plain else keys_seen(inquiry)
    if may_be_narrow and not (keys or is_plain):
        return _undecided(whole)
    return Conclusion("defect", [keys or pattern or reason("too-large")])


def _parts(whole: OutputInquiry, first: OutputInquiry) -> Iterator[OutputInquiry]:
    """A constant cannot be fitted where most rows are right, as when one head is wrong. So a few rows come next."""
    yield first
    window = whole.window.around(whole.node, whole.worst_index(), 0, _FEWEST_FOR_A_FIT)
    if 2 * window.of(whole.node).size <= first.departure.out.numel():
        yield whole.within(window)


def _undecided(inquiry: OutputInquiry) -> Conclusion:
    differences = {"element": "uneven", "gain": "structured", "offset": "structured"}
    return Conclusion(
        "inconclusive", [reason("unlike-legal", difference=differences.get(inquiry.loudness.test, "louder"))]
    )


def _caused_by(inquiry: OutputInquiry, cause: Attempt) -> Conclusion:
    if not cause.is_everywhere:
        return Conclusion("defect", [cause.reason, reason("in-some-rows")], cause=cause)
    # The changed reference may have other noise than the user's.
    changed = OutputInquiry(cause.node, inquiry.out, inquiry.precision, inquiry.window, dict(inquiry.known))
    reasons = [cause.reason]
    if not changed.is_quiet:
        reasons.append(reason("leaves-some" if cause.left_over <= thresholds.LEFT_OVER else "under-noise"))
    if cause.change.code != "rounds-constant":
        return Conclusion("defect", reasons, cause=cause)
    if cause.change.fields["format"] == "fp32":
        return Conclusion("rounding" if changed.is_quiet else "inconclusive", reasons)
    steps: list[Narrow] = ["scalars", "intermediates"] if changed.is_quiet else ["intermediates"]
    narrow = [Narrowing([step], changed.precision, changed.yardstick, []) for step in steps]
    return Conclusion("reduced-precision", reasons, narrow)


def _explanations(narrow: list[Narrowing]) -> list[list[Narrow]]:
    """Kernels that differ only in how often they round have the same steps."""
    return [list(steps) for steps in dict.fromkeys(tuple(each.steps) for each in narrow)]


def _narrow_reasons(narrow: list[Narrowing], allow: Collection[str]) -> list[Reason]:
    first = narrow[0]
    format = format_name(first.precision.inputs or torch.float32)
    # Narrow sums can be so loud that many a fault would look like them.
    is_rare = first.steps in (["partials"], ["accumulator"]) and not covered_by(allow) >= set(first.steps)
    reasons = [reason("rare-kernel" if is_rare else "like-legal", explanations=_explanations(narrow), format=format)]
    if first.sites:
        steps = [described(site.nodes[0]) for site in first.sites]
        reasons.append(reason("rounds-values", steps=steps, format=format, is_shown=first.is_shown))
    return reasons
