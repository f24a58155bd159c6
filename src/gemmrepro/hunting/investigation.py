"""Looks into a failure that no known fault explains: repeats it, confirms it, shrinks it and experiments around it.

A few conditions can fit any handful of failures, so a rule is put to the test. An experiment takes a size that the rule
names, and gives it a value that has not been seen to fail, on either side of the rule. Or it changes any one other
thing.
"""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from random import Random
from typing import NamedTuple

import numpy as np

from gemmrepro.hunting.drawing import MOST_WORK, is_affordable, neighbour, other_size
from gemmrepro.hunting.shrinking import Attempt, enlarge, shrink
from gemmrepro.hunting.space import SearchPoint
from gemmrepro.hunting.suspects import WRONG_DATA, ConfirmedFailure, Suspect, Suspects, family
from gemmrepro.hunting.trials import FATAL, Kind, Trials, TriedCall, UndecidedCall


class Effort(NamedTuple):
    """What a kind of failure is worth. A wrong exact output is cheap, but the judge is slow and a crash slower."""

    repeats: int
    tries: int  # sets of data for each call while shrinking, since a wrong sum may come out right by chance
    shrinking: int  # failing calls
    experiments: int  # calls in each round
    failing_experiments: int


_CHEAP = Effort(repeats=4, tries=2, shrinking=100, experiments=30, failing_experiments=1000)
_EFFORTS: dict[Kind, Effort] = {
    "precision": Effort(repeats=2, tries=1, shrinking=8, experiments=8, failing_experiments=16),
    "crash": Effort(repeats=1, tries=1, shrinking=9, experiments=20, failing_experiments=5),
    "hang": Effort(repeats=1, tries=1, shrinking=2, experiments=5, failing_experiments=1),
}
_INTERMITTENT_TRIES = 8
_OTHER_DATA = 3  # sets, of which most must agree with an outcome that is no proof
# A first look at a fault ends after this share of the time, or these seconds if longer, so that others are found.
_FIRST_LOOK_SHARE, _FIRST_LOOK_SECONDS = 0.15, 20
_ROUNDS = 4  # of experiments, with the rule fitted anew after each
_COMPILING_SHARE = 0.8
_FREE_EXPERIMENTS = 200  # that are drawn; about a third need no compiling
_AIMED_SHARE = 0.5  # of experiments, which change a size that the rule names
_CONFIGURATION_SHARE = 0.25  # of experiments, which run another of an autotuner's configurations
_DRAWS_OF_A_SIZE = 30  # to find one on the wanted side of the rule
_RECENT = 200  # failures, from which experiments start
_SMALL_WORK = MOST_WORK // 32


class Investigator:
    def __init__(
        self, trials: Trials, suspects: Suspects, random: Random, attempt: Callable[[SearchPoint], TriedCall | None]
    ) -> None:
        self._trials, self._suspects, self._random, self._attempt = trials, suspects, random, attempt
        self._hunted, self._space = trials.hunted, trials.space
        self.doubts: list[UndecidedCall] = []  # calls that are no fault, but stand in the way of a pass
        self._deadline = math.inf  # of the look that is being taken, in the search's seconds
        self._cut_short: list[Suspect] = []

    def look_into(self, failure: TriedCall) -> None:
        failure = self._on_exact_data(failure) or failure
        first = self.confirmed(failure)
        if first is None or failure.wrong is None:
            return
        kind, effort = failure.wrong, _EFFORTS.get(failure.wrong, _CHEAP)
        is_intermittent = not self._repeats(failure, effort.repeats)
        if not self._is_certain(first, is_intermittent):
            if not self._trials.is_over:  # otherwise it stays in the record as a failure that nothing has settled
                self._set_aside(first)
            return

        self._deadline = self._trials.seconds + max(
            _FIRST_LOOK_SHARE * self._trials.settings.seconds, _FIRST_LOOK_SECONDS
        )
        if kind in WRONG_DATA and self._trials.has_slow_compiler:
            self._gather_without_compiling(failure.point)
        tries = _INTERMITTENT_TRIES if is_intermittent and effort is _CHEAP else effort.tries
        attempt = self._failing_like(kind, tries, most_failures=effort.shrinking)
        if failure.point.triton_config:
            failure = attempt(failure.point.having(triton_config=0)) or failure
        shrunk = shrink(self._space, failure, attempt)
        smallest = self.confirmed(shrunk, known=first) or first
        example = self._example(kind, first, smallest, self._failing_like(kind, tries))
        suspect = Suspect(kind, smallest, example, [smallest.tried], {example.symptom}, is_intermittent)
        suspect.failing += [smallest.point, example.point, first.point]
        self._suspects.all.append(suspect)
        if self._trials.outputs or kind != "raises":  # a kernel that has only ever raised has no rule to find
            self._test_the_rule(suspect, effort)
        suspect.has_crashed = self._trials.last_crash is not None
        if self._is_past_the_deadline:
            self._cut_short.append(suspect)
        self._deadline = math.inf
        self._suspects.merge(suspect)

    def finish_those_cut_short(self) -> None:
        """They share the time that is left."""
        trials = self._trials
        waiting, self._cut_short = [each for each in self._cut_short if each in self._suspects.all], []
        for place, suspect in enumerate(waiting):
            self._deadline = trials.seconds + (trials.settings.seconds - trials.seconds) / (len(waiting) - place)
            effort, known = _EFFORTS.get(suspect.kind, _CHEAP), suspect.smallest
            attempt = self._failing_like(suspect.kind, effort.tries, effort.shrinking, apart_from=suspect)
            suspect.smallest = self.confirmed(shrink(self._space, known.tried, attempt), known=known) or known
            suspect.anchors = [suspect.smallest.tried if each is known.tried else each for each in suspect.anchors]
            self._test_the_rule(suspect, effort)
        self._deadline = math.inf

    @property
    def _is_past_the_deadline(self) -> bool:
        return self._trials.seconds > self._deadline

    def look_into_undecided(self, undecided: UndecidedCall) -> None:
        """The judge may be undecided by chance. If it is so on other data too, the kernel cannot pass."""
        before = len(self._trials.undecided)
        twin = self._hunted.on_ordinary_data(undecided.point)
        others = [self._attempt(twin.with_next_data(step)) for step in range(1, _OTHER_DATA + 1)]
        also_undecided = self._trials.undecided[before:]
        if len(also_undecided) == _OTHER_DATA:
            self.doubts.append(also_undecided[-1])
        elif self._trials.is_over and not any(others):
            self.doubts.append(undecided)

    def confirmed(self, failure: TriedCall, known: ConfirmedFailure | None = None) -> ConfirmedFailure | None:
        """The oracle now takes its time. If it then finds the output right, or cannot say, the record is mended."""
        if known and failure is known.tried:
            return known
        result = failure.result
        if result is None:
            return None
        if result.output is None:
            return ConfirmedFailure(failure, result, None)
        assessment = self._hunted.assess(failure.point, result.output, explain=True)
        if assessment.decision == "fail" and assessment.judgement:
            return ConfirmedFailure(failure, result, assessment, self._hunted.symptom(assessment.judgement))
        if failure.wrong == "overrun":
            return ConfirmedFailure(failure, result, None)
        if assessment.decision == "undecided" and failure.wrong:
            self._trials.set_aside(failure, assessment.cause)
        failure.wrong = None
        return None

    # ---- Is it a fault?

    def _on_exact_data(self, failure: TriedCall) -> TriedCall | None:
        """Exact data makes a better case, if it shows the fault."""
        if failure.point.exact or failure.wrong is None or failure.wrong in FATAL:
            return None
        attempt = self._failing_like("values" if failure.wrong == "precision" else failure.wrong, _INTERMITTENT_TRIES)
        return next(filter(None, map(attempt, self._hunted.on_exact_data(failure.point))), None)

    def _repeats(self, failure: TriedCall, times: int) -> bool:
        """The end of the budget is no sign that a failure comes and goes."""
        if failure.wrong not in FATAL and self._trials.history.followed_a_like_call(failure.row):
            self._trials.attempt(failure.point, is_repeat=True)  # it may fail only then
        again = (self._trials.attempt(failure.point, is_repeat=True) for _ in range(times))
        return all(tried is None or tried.wrong for tried in again)

    def _is_certain(self, failure: ConfirmedFailure, is_intermittent: bool) -> bool:
        """A verdict from statistics can be a chance, and a search makes many. So other data must fail too."""
        assessment = failure.assessment
        if failure.tried.wrong in FATAL:  # a worker may also die of something that came before, or from outside
            return not is_intermittent and not self._trials.is_over
        if assessment is None or assessment.is_proof or failure.tried.wrong == "overrun":
            return True
        if is_intermittent and _is_gross(failure):
            return True
        others = (self._attempt(failure.point.with_next_data(step)) for step in range(1, _OTHER_DATA + 1))
        majority = _OTHER_DATA // 2 + 1
        return len(list(islice((tried for tried in others if tried and tried.wrong), majority))) == majority

    def _set_aside(self, failure: ConfirmedFailure) -> None:
        """A crash that did not come again accuses nobody, but a kernel that may crash at times has not passed."""
        if failure.assessment:
            self._trials.set_aside(failure.tried, failure.assessment.cause)
        else:
            self._trials.set_aside(failure.tried, f"The call failed once, and not again: {failure.result.message}")
            self.doubts.append(self._trials.undecided[-1])

    # ---- Its smallest call, and an example

    def _failing_like(
        self, kind: Kind, tries: int, most_failures: int = _CHEAP.shrinking, apart_from: Suspect | None = None
    ) -> Attempt[TriedCall]:
        """An attempt that keeps clear of known faults, since shrinking would otherwise slip into them."""
        failures = 0
        right: set[SearchPoint] = set()  # shrinking comes back to many calls

        def attempt(point: SearchPoint) -> TriedCall | None:
            nonlocal failures
            point = self._hunted.normalised(point)
            if failures >= most_failures or point.having(seed=0) in right or self._is_past_the_deadline:
                return None
            if self._suspects.predict_failure(point, self._hiding(kind), apart_from=apart_from):
                return None
            self._trials.prepare_for(point)
            needs_more_tries = tries > 1 and self._hunted.is_weak(point)
            for step in range(2 * tries if needs_more_tries else tries):
                tried = self._attempt(point.with_next_data(step))
                if tried is None:
                    return None
                if tried.wrong:
                    is_alike = tried.wrong in family(kind) and not self._suspects.explain(tried, apart_from)
                    failures += is_alike
                    return tried if is_alike else None
            right.add(point.having(seed=0))
            return None

        return attempt

    def _hiding(self, kind: Kind) -> tuple[Kind, ...]:
        """The kinds of fault inside whose rules a fault of this kind cannot be seen."""
        return (kind,) if kind == "raises" else (*WRONG_DATA, kind)

    def _example(
        self, kind: Kind, first: ConfirmedFailure, smallest: ConfirmedFailure, attempt: Attempt[TriedCall]
    ) -> ConfirmedFailure:
        """A failure that is plain, but large enough for the judge to see a cause."""

        def if_affordable(point: SearchPoint) -> TriedCall | None:
            return attempt(point) if is_affordable(self._hunted, point, smallest.point) else None

        if kind in WRONG_DATA:
            enlarged = enlarge(self._space, self._hunted.pattern_axes, smallest.tried, if_affordable)
            return self.confirmed(enlarged, known=smallest) or smallest
        if kind == "precision" and (plain := attempt(first.point.having(**self._space.plainest))):
            return self.confirmed(plain) or first
        return first

    # ---- Experiments

    def experiment_once(self, suspect: Suspect, compiling_share: float) -> None:
        self._try_for(suspect, self._draw_experiment(suspect), compiling_share)

    def _test_the_rule(self, suspect: Suspect, effort: Effort) -> None:
        most_failing = len(suspect.failing) + effort.failing_experiments
        if suspect.kind not in FATAL:
            for point in self._below_the_smallest(suspect):
                self._try_for(suspect, point)
        if suspect.kind in WRONG_DATA and self._trials.has_slow_compiler:
            for point in self._trials.variants.realigned(suspect.example.point):
                self._attempt(point)
                self._gather_without_compiling(point)
        for _ in range(_ROUNDS):
            drawn = [self._draw_experiment(suspect) for _ in range(effort.experiments)]
            for point in (*self._at_the_limits(suspect), *drawn):
                if len(suspect.failing) < most_failing:
                    self._try_for(suspect, point)
            self._suspects.refit_one(suspect)

    def _try_for(self, suspect: Suspect, point: SearchPoint, compiling_share: float = _COMPILING_SHARE) -> None:
        """Makes an experiment, unless another fault would spoil it."""
        is_spoiled = self._suspects.predict_failure(point, self._hiding(suspect.kind), apart_from=suspect)
        if is_spoiled or self._is_past_the_deadline or not self._trials.can_afford(point, compiling_share):
            return
        tried = self._attempt(point)
        if tried and not tried.wrong and self._suspects.needs_an_earlier_call(suspect):
            tried = self._attempt(point.with_next_data())
        suspect.has_crashed = self._trials.last_crash is not None
        if tried and tried.wrong in family(suspect.kind):
            suspect.failing.append(tried.point)

    def _gather_without_compiling(self, start: SearchPoint) -> None:
        """Shrinking and experiments compile a variant at nearly every step. These calls cost next to nothing."""
        for _ in range(_FREE_EXPERIMENTS):
            point = neighbour(self._hunted, self._random, start)
            if not self._trials.variants.is_new(point):
                self._attempt(point)

    def _draw_experiment(self, suspect: Suspect) -> SearchPoint:
        random, work = self._random, self._hunted.work
        anchors = [anchor.point for anchor in suspect.anchors]
        # Failures lead to further ones, which would grow without end if large ones were not passed over.
        most_work = max(_SMALL_WORK, *(2 * work(point) for point in (*anchors, suspect.example.point)))
        recent = [point for point in suspect.failing[-_RECENT:] if work(point) <= most_work] or anchors
        start = random.choice(random.choice((anchors, [suspect.example.point], recent, recent)))
        autotuners = self._trials.settings.autotuners
        if autotuners.has_met_one and random.random() < _CONFIGURATION_SHARE:
            return start.having(triton_config=autotuners.any_place(random), seed=random.getrandbits(32))
        topics = self._suspects.topics(suspect, only_specific=True)
        named_axes = [axis for axis in self._space.sizes if axis in topics]
        if not named_axes or random.random() >= _AIMED_SHARE:
            return neighbour(self._hunted, random, start)

        axis = random.choice(named_axes)
        failing_sizes = {point[axis] for point in recent}
        wants_inside = random.random() < 0.5
        on_sizes = [each for each in random.choice(suspect.clauses) if self._space.sizes.keys() >= set(each.names)]
        for _ in range(_DRAWS_OF_A_SIZE):
            point = start.having(**{axis: other_size(self._space, random, axis, start[axis])})
            is_inside = all(each.holds(point.values) for each in on_sizes)
            if point[axis] not in failing_sizes and (is_inside or not wants_inside):
                break
        return point.having(seed=random.getrandbits(32)) if is_affordable(self._hunted, point, start) else start

    def _below_the_smallest(self, suspect: Suspect) -> Iterator[SearchPoint]:
        """Where shrinking stopped there may be a limit, but a tiny call that is right says little. These are larger."""
        for axis, sizes in self._space.sizes.items():
            size = suspect.smallest.point[axis]
            for smaller in sorted({size - self._space.step(axis), size * 3 // 4, size // 2, sizes[0]}):
                if sizes[0] <= smaller < size:
                    yield self._space.resized(suspect.example.point, axis, smaller)

    def _at_the_limits(self, suspect: Suspect) -> Iterator[SearchPoint]:
        """For each plain condition on a size, the sizes that tell it from those that are most like it."""
        for condition in suspect.conditions:
            is_plain = not (condition.other or condition.period or condition.tile > 1)
            if not is_plain or condition.name not in self._space.sizes:
                continue
            value = condition.value
            if condition.test in ("multiple", "no-multiple"):  # a multiple of just this, and one of just half of it
                odd = self._random.choice((1, 3, 5))
                sizes = [odd * value, odd * value // 2]
            else:  # both sides of the limit, and somewhere past it
                sizes = [value, value + 1, value + self._random.randint(1, max(value, 1))]
            for size in sizes:
                start = self._random.choice((suspect.smallest, suspect.example)).point
                yield self._space.resized(start, condition.name, size)


def _is_gross(failure: ConfirmedFailure) -> bool:
    """Whether it is a defect that no chance of the statistics could give: an error of half a typical element."""
    judgement = failure.assessment.judgement if failure.assessment else None
    out = failure.result.output
    if judgement is None or out is None or judgement.verdict != "defect":
        return False
    typical = np.abs(out.astype(np.float64)).mean()
    return bool(judgement.errors.non_finite or judgement.errors.max_abs > typical / 2)
