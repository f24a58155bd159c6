"""The search: draw calls, and look into each failure that no known fault explains.

Later failures that a fault's rule covers are counted towards that fault, and cost nothing more.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from random import Random

from gemmrepro.hunting import coverage
from gemmrepro.hunting.following import Follower
from gemmrepro.hunting.found import Found, faults_of, found_in
from gemmrepro.hunting.investigation import Investigator
from gemmrepro.hunting.operation import HuntedOperation
from gemmrepro.hunting.running import Runner
from gemmrepro.hunting.space import SearchPoint
from gemmrepro.hunting.suspects import WRONG_DATA, Suspect, Suspects
from gemmrepro.hunting.trials import FATAL, SearchSettings, Trials, TriedCall

# Of every 20 turns, these are of each sort. The rest are plain draws, as is any turn that has nothing to do.
_TURNS = 20
_ORDINARY = (1, 6, 11, 16)  # on ordinary data, which shows lost precision
_SAME_SHAPE = (4, 14)  # with new data, which shows state that was kept
_FOLLOWING = (3, 7, 9, 13, 17)  # a library's changes of kernel
_NEAR_A_FAULT = (8, 18)  # which puts its rule to the test
_FAR = (12,)  # with one long axis
_FAR_UNTIL_REACHED = (5, 8, 10, 12, 15, 18)  # the same, until each axis has had a call past 2^16

_COMPILING_SHARE = 0.5  # of the time
_FINISHING_SHARE = 0.2  # at its end, which goes to faults that were left half shrunk
_DRAWS_A_TURN = 200  # to find a call that can be made
_VOID_DRAWS = 10  # that a turn passes over, since a reference may take only some of the sizes
_IDLE_TURNS = 40  # in a row without a call, after which nothing is left to try
_CALLS_THAT_ONLY_RAISE = 30  # after which the kernel is taken to work for none
_KEPT_FAILURES = 32  # that wait, with their outputs, to be looked into
_UNDECIDED_LOOKED_INTO = 5  # whatever that costs. Further ones wait for the judge to have time
# A rule that is too wide hides other faults, so rules are fitted anew whenever the record has grown by this factor.
_REFIT_GROWTH = 1.5
_TRIES_OF_ONE_CALL = 30


def search(
    run: Runner,
    hunted: HuntedOperation,
    settings: SearchSettings,
    seed: int = 0,
    only: SearchPoint | None = None,
    keep: Callable[[Found], None] | None = None,
) -> Found:
    """`keep` is given what has been found so far, after each new fault and now and then, in case this never returns."""
    searching = _Searching(Trials(run, hunted, settings), Random(seed), keep)
    return searching.whole_space() if only is None else searching.one_call(only)


class _Searching:
    def __init__(self, trials: Trials, random: Random, keep: Callable[[Found], None] | None) -> None:
        self._trials, self._hunted, self._random, self._keep = trials, trials.hunted, random, keep
        self._suspects = Suspects(trials)
        self._follower = Follower(trials.hunted, random, self._attempt_if_cheap)
        self._reach = coverage.Reach(trials, random, self._attempt)
        self._investigator = Investigator(trials, self._suspects, random, self._attempt)
        self._unexplained: deque[TriedCall] = deque()
        self._undecided_seen = 0  # of the trials' list
        self._undecided_looked_into = 0
        self._ordinary_turns = count()
        self._is_finishing = False
        self._last_drawn: SearchPoint | None = None

    def whole_space(self) -> Found:
        trials = self._trials
        self._take_turns()
        self._look_into_failures()
        self._suspects.refit()

        faults = faults_of(trials, self._suspects, is_one_call=False)
        if refusing := coverage.refusing_gap(trials):
            return found_in(trials, faults, [refusing])
        gaps = [] if faults else coverage.gaps(trials, self._reach, self._investigator.doubts)
        return found_in(trials, faults, gaps, coverage.left_out(trials, self._reach))

    def one_call(self, point: SearchPoint) -> Found:
        """With new data while it is right, since a race or kept state need not show in the first call."""
        trials = self._trials
        for step in range(_TRIES_OF_ONE_CALL if point.exact else 1):
            trials.prepare_for(point)
            tried = trials.attempt(point.with_next_data(step))
            if tried is None or tried is trials.last_crash:
                break
            if (kind := tried.wrong) and (failure := self._investigator.confirmed(tried)):
                self._suspects.all.append(Suspect(kind, failure, failure, [tried], {failure.symptom}, clauses=[()]))
                break

        faults = faults_of(trials, self._suspects, is_one_call=True)
        if faults or (trials.record and not trials.undecided):
            return found_in(trials, faults, [])
        gap = (
            coverage.undecided_gap(trials, trials.undecided[-1]) if trials.undecided else coverage.refusing_gap(trials)
        )
        return found_in(trials, [], [gap or ", since ".join(["the call was not made", *list(trials.void)[:1]]) + "."])

    def _take_turns(self) -> None:
        trials, fitted_at, idle_turns = self._trials, 0, 0
        for turn in count():
            if trials.is_over or idle_turns >= _IDLE_TURNS:
                return
            tried_before, recorded, running = trials.tried, len(trials.record), trials.running_seconds
            self._take_turn(turn % _TURNS)
            if len(trials.record) > recorded:
                self._revisit(trials.record[-1], trials.running_seconds - running)
            self._try_what_was_compiled()
            idle_turns = idle_turns + 1 if trials.tried == tried_before else 0
            if trials.record and all(each.wrong == "raises" for each in trials.record):
                # A rule needs calls that work. If there are none, the rest of the budget would show nothing more.
                if len(trials.record) >= _CALLS_THAT_ONLY_RAISE and not trials.outputs:
                    return
                continue
            if self._unexplained or trials.tried > _REFIT_GROWTH * fitted_at:
                self._suspects.refit()
                self._keep_what_is_found()
                fitted_at = trials.tried
            if trials.seconds > (1 - _FINISHING_SHARE) * trials.settings.seconds:
                self._is_finishing = True
                self._investigator.finish_those_cut_short()
                self._is_finishing = False
            self._look_into_undecided()
            self._look_into_failures()

    def _take_turn(self, turn: int) -> None:
        trials, hunted, random = self._trials, self._hunted, self._random
        cheap_suspects = [each for each in self._suspects.all if each.kind not in (*FATAL, "precision")]
        if turn in _FAR_UNTIL_REACHED and self._reach.wanted_axes and trials.outputs:
            self._reach.try_a_wanted_axis()
        elif turn in _FAR and self._reach.has_time:
            self._reach.try_any_axis()
        elif turn in _ORDINARY and trials.can_judge:
            ordinary_turn = next(self._ordinary_turns)
            is_small = trials.needs_the_judge or ordinary_turn == 0
            self._attempt_drawn(lambda: hunted.draw_ordinary(random, ordinary_turn, is_small))
        elif turn in _SAME_SHAPE and self._last_drawn:
            self._attempt(self._last_drawn.with_next_data())
        elif turn in _FOLLOWING and self._follower.has_seen_a_change and not trials.has_slow_planner:
            self._follower.follow()
        elif turn in _NEAR_A_FAULT and cheap_suspects:
            self._investigator.experiment_once(random.choice(cheap_suspects), _COMPILING_SHARE)
        else:
            draw = hunted.draw_thoroughly if trials.has_slow_planner else hunted.draw
            self._last_drawn = self._attempt_drawn(lambda: draw(random))

    def _revisit(self, tried: TriedCall, seconds: float) -> None:
        """A shape that took long to prepare for is made the most of."""
        trials = self._trials
        until = trials.seconds + seconds
        for point in self._hunted.revisits(
            self._random, tried.point, lambda: trials.is_timed and trials.seconds < until
        ):
            if tried.wrong or self._unexplained or trials.is_over:
                return
            if not self._suspects.predict_failure(point, (*WRONG_DATA, "precision")):
                self._attempt_if_cheap(point)

    def _try_what_was_compiled(self) -> None:
        """Starting a compiler and loading what it made take time too, which counts as that of compiling."""
        trials, autotuners = self._trials, self._trials.settings.autotuners
        autotuners.has_spare_time = trials.can_compile(_COMPILING_SHARE / 2)
        for point in autotuners.compiled_ahead():
            trials.variants.adopt(point)
            before = trials.running_seconds
            self._attempt(point.having(seed=self._random.getrandbits(32)))
            trials.variants.seconds += trials.running_seconds - before

    def _look_into_failures(self) -> None:
        """Once the budget is spent, a failure can still be reported, but no longer be told from a known fault."""
        while self._unexplained:
            failure = self._unexplained.popleft()
            is_too_late = self._trials.is_over and bool(self._suspects.all)
            if failure.wrong and not is_too_late and not self._suspects.explain(failure):
                self._investigator.look_into(failure)
                self._keep_what_is_found()
            failure.result = None

    def _keep_what_is_found(self) -> None:
        if self._keep:
            faults = faults_of(self._trials, self._suspects, is_one_call=False)
            self._keep(found_in(self._trials, faults, ["the search was cut short."]))

    def _look_into_undecided(self) -> None:
        """Only while the kernel can still pass."""
        trials = self._trials
        can_pass = not self._investigator.doubts and not self._suspects.all and not self._unexplained
        has_time = self._undecided_looked_into < _UNDECIDED_LOOKED_INTO or trials.can_judge
        if len(trials.undecided) > self._undecided_seen and can_pass and has_time:
            self._investigator.look_into_undecided(trials.undecided[-1])
            self._undecided_seen = len(trials.undecided)
            self._undecided_looked_into += 1

    def _attempt_drawn(self, draw: Callable[[], SearchPoint]) -> SearchPoint | None:
        autotuners = self._trials.settings.autotuners
        for _ in range(_VOID_DRAWS):
            point = self._chosen_among(lambda: autotuners.with_a_rare_configuration(self._random, draw()))
            if point is None or not self._hunted.why_void(point):
                break
        # A known fault would hide what ordinary data has to show, and the judge is slow to find it again.
        if point is None or (not point.exact and self._suspects.predict_failure(point, (*WRONG_DATA, "precision"))):
            return None
        self._attempt(point)
        return point

    def _chosen_among(self, draw: Callable[[], SearchPoint]) -> SearchPoint | None:
        """The first draw that can be made, unless the kernel compiles slowly. See variants.py for that."""
        trials, variants = self._trials, self._trials.variants
        if not trials.has_slow_compiler:
            return next(self._admitted(draw), None)
        if not trials.can_compile(_COMPILING_SHARE):
            for point in self._admitted(lambda: variants.fitted(self._random, draw())):
                if not variants.is_new(point):
                    return point
        # There is time for a new variant, or those that it has met are so rare that compiling is better than waiting.
        return variants.choose(self._admitted(draw))

    def _admitted(self, draw: Callable[[], SearchPoint]) -> Iterator[SearchPoint]:
        calls = (self._hunted.normalised(draw()) for _ in range(_DRAWS_A_TURN))
        return filter(self._hunted.admits, calls)

    def _attempt_if_cheap(self, point: SearchPoint) -> TriedCall | None:
        return self._attempt(point) if self._trials.can_afford(point, _COMPILING_SHARE) else None

    def _attempt(self, point: SearchPoint) -> TriedCall | None:
        """Every call comes through here. A failure that is explained, or one too many, loses its output."""
        point = self._hunted.normalised(point)
        if self._suspects.predict_failure(point, FATAL):
            return None
        tried = self._trials.attempt(point)
        if tried is None or tried is self._trials.last_crash:
            return None
        self._follower.note(tried)
        self._reach.note(tried)
        if tried.wrong and self._suspects.explain(tried):
            tried.result = tried.result if self._is_finishing else None  # shrinking may end at this call
        elif tried.wrong:
            self._unexplained.append(tried)
            if len(self._unexplained) > _KEPT_FAILURES:
                self._unexplained.popleft().result = None
        return tried
