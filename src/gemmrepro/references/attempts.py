"""Makes each known change to the reference, with its parameter fitted, and sees how near that comes to an output."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from gemmrepro.judge import thresholds
from gemmrepro.judge.judgement import Reason
from gemmrepro.references.attention import attention_changes
from gemmrepro.references.changes import KnownChange, fixed, known_changes, other_gain
from gemmrepro.references.departure import Departure
from gemmrepro.references.graph import Node, edited
from gemmrepro.references.inquiry import OutputInquiry
from gemmrepro.references.misreadings import gross_misreadings, other_pairs, slight_misreadings
from gemmrepro.references.playing import Unfollowed
from gemmrepro.references.yardstick import Yardstick

_FITTING_STEPS = 6
_MOST_DIGITS = 10
_WORTH_SHORTENING = 0.99  # a fit that leaves more of the error is hardly ever named
_FEW_ULPS = 2.0**-22  # of fp32
_NUDGE = 1e-4  # of a parameter, to find which way it moves the output


@dataclass(frozen=True)
class Attempt:
    change: KnownChange
    used: float  # the value of its parameter
    node: Node  # the output of the changed graph
    departure: Departure  # of the kernel's output from that
    left_over: float  # the share of the error that stays
    is_plain: bool  # it has no parameter, or that has a usual value. Otherwise the fit took some of the credit
    is_everywhere: bool = True  # false if it is made only in the rows that it brings nearer

    @property
    def reason(self) -> Reason:
        used = {} if self.change.own is None else {"used": self.used}
        return Reason(self.change.code, self.change.fields | used)


def attempts(inquiry: OutputInquiry, names: Mapping[Node, str], noise: Yardstick) -> list[Attempt]:
    """Those that bring the exact value nearer to the output. A fit has to see through the `noise`."""
    trial = _ChangeTrial(inquiry, noise)
    found: list[Attempt] = []
    for change in _changes(inquiry, names):
        with suppress(Unfollowed):  # the changed graph has no value
            found += trial.of(change)
    return [each for each in found if each.left_over < 1]


def repeated(found: list[Attempt], inquiry: OutputInquiry) -> list[Attempt]:
    """On a larger part of the output, with the parameters that they have: everywhere, and in the rows that gain."""
    trial = _ChangeTrial(inquiry, inquiry.yardstick)
    again = [trial.attempt(each.change, each.used, each.is_plain) for each in found]
    return [*again, *(trial.in_nearer_rows(each, 1) for each in again)]


def _changes(inquiry: OutputInquiry, names: Mapping[Node, str]) -> Iterator[KnownChange]:
    steps, device = inquiry.steps, inquiry.out.device
    yield from attention_changes(inquiry)
    yield from known_changes(steps, [torch.float32, *filter(None, [inquiry.precision.inputs])], device)
    yield from slight_misreadings(steps, names, device)
    yield other_gain(inquiry.node)
    if inquiry.loudness.times > thresholds.TOO_LOUD:
        yield from gross_misreadings(steps, names)
        yield from other_pairs(inquiry.node, steps, names)


class _ChangeTrial:
    def __init__(self, inquiry: OutputInquiry, noise: Yardstick) -> None:
        self._inquiry, self._noise = inquiry, noise
        self._misfit = noise.misfit(inquiry.departure)

    def of(self, change: KnownChange) -> Iterator[Attempt]:
        for used in [0.0] if change.own is None else change.usual:
            attempt = self.attempt(change, used, is_plain=True)
            yield attempt
            yield from self._in_some_rows(attempt)
        if change.own is not None and (fitted := self._fitted(change, change.own)).used != change.own:
            yield _as_rounding(fitted) if math.isclose(fitted.used, change.own, rel_tol=_FEW_ULPS) else fitted

    def attempt(self, change: KnownChange, used: float, is_plain: bool = False) -> Attempt:
        inquiry, replacements = self._inquiry, change.replacements(used)
        node = edited([inquiry.node], lambda old, new: replacements[old](new) if old in replacements else new)[0]
        departure = inquiry.departure.beside(inquiry.value_of(node))
        return Attempt(change, used, node, departure, self._left_over(departure), is_plain)

    def _left_over(self, departure: Departure) -> float:
        return self._noise.misfit(departure) / self._misfit if self._misfit else math.inf

    def _in_some_rows(self, attempt: Attempt) -> Iterator[Attempt]:
        """A kernel may go wrong only in one tile or head. A short row, or a faint error, could come near by luck."""
        inquiry = self._inquiry
        is_telling = (
            inquiry.departure.out.shape[-1] >= thresholds.ENOUGH and inquiry.loudness.times > thresholds.TOO_LOUD
        )
        if is_telling and attempt.left_over > thresholds.LEFT_OVER:
            in_some = self.in_nearer_rows(attempt, 1 / 2)
            if in_some.left_over <= thresholds.LEFT_OVER:
                yield in_some

    def in_nearer_rows(self, attempt: Attempt, share: float) -> Attempt:
        """The change is made only in the rows of whose error it leaves less than that share."""
        before, after = self._inquiry.departure, attempt.departure
        was, now = ((each.error / self._noise.total_deviation).norm(dim=-1, keepdim=True) for each in (before, after))
        departure = before.beside(after.exact.where(now < share * was, before.exact))
        return replace(attempt, departure=departure, left_over=self._left_over(departure), is_everywhere=False)

    def _fitted(self, change: KnownChange, own: float) -> Attempt:
        """By Gauss and Newton's method."""
        best = start = self.attempt(change, own)
        for _ in range(_FITTING_STEPS):
            nudge = _NUDGE * (abs(best.used) or 1)
            effect = (self.attempt(change, best.used + nudge).departure.exact - best.departure.exact) / nudge
            used = best.used + self._noise.best_multiple(best.departure, effect)
            nearer = self.attempt(change, used)
            if not nearer.left_over < best.left_over and used * best.used < 0:
                nearer = self.attempt(change, best.used / 8)  # the step overshot, since the effect is far from linear
            is_settled = not nearer.left_over < 0.9 * best.left_over
            best = min(best, nearer, key=lambda each: each.left_over)
            if is_settled:
                break
        if change.is_count:
            return self.attempt(change, round(best.used)) if best.used >= 1 / 2 else start
        return best if best.left_over > _WORTH_SHORTENING else _with_fewest_digits(best, self.attempt)


def _as_rounding(attempt: Attempt) -> Attempt:
    """A kernel holds a constant in fp32, and may hold its inverse, or its product with another."""
    if attempt.change.code != "other-constant":
        return attempt
    change = fixed("rounds-constant", {}, step=attempt.change.fields["step"], format="fp32")
    return replace(attempt, change=change, is_plain=True)


def _with_fewest_digits(best: Attempt, attempt: Callable[[KnownChange, float], Attempt]) -> Attempt:
    """That fit about as well."""
    for used in dict.fromkeys(float(f"{best.used:.{digits}g}") for digits in range(1, _MOST_DIGITS)):
        if used != best.change.own and (shorter := attempt(best.change, used)).left_over <= 1.1 * best.left_over + 1e-6:
            return shorter
    return best
