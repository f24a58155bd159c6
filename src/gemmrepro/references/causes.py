"""Which of the changes that come near an output may be named as its cause. Where the evidence is thin, none is."""

import torch

from gemmrepro.judge import thresholds
from gemmrepro.references.attempts import Attempt, repeated
from gemmrepro.references.inquiry import OutputInquiry
from gemmrepro.references.narrower import Narrowing
from gemmrepro.references.yardstick import Yardstick

_MOST_REPEATED = 8
# A change that leaves more of the error does next to nothing, even if that brings a marginal output within its limit.
_IDLE = 0.95


def cause_of_excess(whole: OutputInquiry, part: OutputInquiry, found: list[Attempt]) -> Attempt | None:
    """For an output that no legal kernel gives. The changes were `found` on a part, and have to hold for the whole."""
    near = _near(part, found)
    if part is not whole:
        again = repeated(sorted(near, key=lambda each: each.left_over)[:_MOST_REPEATED], whole)
        # The right rows' rounding may be most of the whole's error, so it is enough that no more than that is left.
        near = [each for each in again if each.left_over <= thresholds.LEFT_OVER or gives_output(whole, each)]
    return _simplest([each for each in near if each.is_everywhere] or near)


def _near(inquiry: OutputInquiry, found: list[Attempt]) -> list[Attempt]:
    def is_near(attempt: Attempt) -> bool:
        return attempt.left_over <= thresholds.LEFT_OVER or (
            attempt.left_over <= 1 / 2 and gives_output(inquiry, attempt)
        )

    return list(filter(is_near, _testable(inquiry, found)))


def cause_under_noise(inquiry: OutputInquiry, found: list[Attempt], narrow: Narrowing | None) -> Attempt | None:
    """For an output that is no louder than rounding, with that narrow step. A good fit alone accuses no such output."""

    def is_shown(attempt: Attempt) -> bool:
        if not narrow:
            return _stands_out(inquiry, attempt, inquiry.yardstick, thresholds.SIGNIFICANT)
        # The kernel's own intermediate values may be others than the reference's, and lean in ways that no run does.
        if attempt.left_over <= thresholds.LEFT_UNDER_NOISE and _stands_out(
            inquiry, attempt, narrow.yardstick, thresholds.SIGNIFICANT
        ):
            return True
        return _is_uncanny(inquiry, attempt, narrow)

    return _simplest(list(filter(is_shown, _testable(inquiry, found))))


def suspected_cause(inquiry: OutputInquiry, found: list[Attempt], narrow: Narrowing | None) -> Attempt | None:
    """One that shows too clearly for the output to pass, and not clearly enough to accuse it."""
    # A narrow step leaves room for faults that we do not know, and one that we do may only resemble those.
    noise, most = (narrow.yardstick, thresholds.LEFT_OVER) if narrow else (inquiry.yardstick, 1)
    fitting = [each for each in found if each.change.own is None and each.left_over <= most]
    return _simplest([each for each in fitting if _stands_out(inquiry, each, noise, thresholds.UNLIKE_THE_REST)])


def gives_output(inquiry: OutputInquiry, attempt: Attempt) -> bool:
    return inquiry.yardstick.loudness(attempt.departure).passes and not attempt.departure.special.any()


def _testable(inquiry: OutputInquiry, found: list[Attempt]) -> list[Attempt]:
    """Any small change gives an element or two that are one step off. A fitted one gives any few elements."""
    departure = inquiry.departure
    steps_off = (departure.error.abs() / departure.half_ulp.clamp_min(1e-300))[departure.misrounded]
    if torch.log2(1 + steps_off).sum() < thresholds.BITS_FOR_A_CAUSE:
        return []
    has_few = len(steps_off) <= thresholds.LEAST_FREEDOM
    return [each for each in found if not has_few or (each.is_plain and gives_output(inquiry, each))]


def _stands_out(inquiry: OutputInquiry, attempt: Attempt, noise: Yardstick, standard_errors: float) -> bool:
    lean = noise.lean(inquiry.departure, attempt.departure.exact - inquiry.departure.exact)
    lowest, highest = thresholds.FULL_SIZE
    is_clear = lean.times > standard_errors / thresholds.SIGNIFICANT
    return attempt.is_everywhere and bool(is_clear and lowest < lean.slope < highest)


def _is_uncanny(inquiry: OutputInquiry, attempt: Attempt, narrow: Narrowing) -> bool:
    """Whether the change leaves so little that no one rounding would have come as near to it by luck.

    Rounding a row's sum gives each row a gain of its own. A wrong divisor gives every row the same, to many digits.
    """
    yardstick = inquiry.yardstick
    if inquiry.loudness.passes or attempt.left_over > _IDLE or not gives_output(inquiry, attempt):
        return False
    effect = (attempt.departure.exact - inquiry.departure.exact).nan_to_num(0, 0, 0)
    now, was = ((each.error / yardstick.total_deviation).norm() for each in (attempt.departure, inquiry.departure))
    # The last rounding blurs the first of these, and only the second sees through that.
    left_over = min(float(now / was), yardstick.resolution(attempt.departure, effect))
    return all(
        yardstick.follows_more(inquiry.departure, errors, effect)
        or yardstick.chance_of_fit(errors, effect, left_over, attempt.is_plain) < thresholds.CHANCE_OF_A_FIT
        for errors in narrow.errors
    )


def _simplest(found: list[Attempt]) -> Attempt | None:
    least = min((each.left_over for each in found), default=0)
    as_good = [each for each in found if each.left_over <= max(thresholds.AS_GOOD_A_FIT * least, least + 1e-4)]
    return min(as_good, key=_complexity, default=None)


def _complexity(attempt: Attempt) -> int:
    """A fitted constant is named only if it has few digits, or does better than a plain gain, which claims less."""
    if attempt.is_plain:
        return 0 if attempt.change.own is None else 1
    if attempt.change.code == "output-scaled":
        return 3
    return 2 if attempt.used == float(f"{attempt.used:.2g}") else 4
