"""Makes calls within a budget, decides which were wrong, and keeps the record."""

import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from gemmrepro.hunting.calls import Call, Result, Runner
from gemmrepro.hunting.inputs import cannot_round, operands_of
from gemmrepro.hunting.quantities import HISTORY, row_of, what_ran
from gemmrepro.hunting.space import Space
from gemmrepro.hunting.variants import Variants
from gemmrepro.judge.judgement import Judgement
from gemmrepro.judge.verdict import judge
from gemmrepro.operation.formats import FORMATS, Array
from gemmrepro.operation.operands import Operands

# How a call went wrong. `precision` is a wrong output on ordinary data.
Kind = Literal["values", "precision", "overrun", "misshapen", "crash", "hang"]
Allow = Sequence[str] | None

_KINDS: dict[str, Kind] = {"overran": "overrun", "misshapen": "misshapen", "crashed": "crash", "hung": "hang"}
_SECONDS_BETWEEN_LINES = 5
_HARMLESS_SHARE = 0.3  # of the time, for slow first calls
# The judge takes as long as a hundred calls. This is its share of the time, or where that has no limit, of the calls.
_JUDGING_SHARE = 0.15
_CALLS_FOR_EACH_JUDGED = 100
_JUDGED_AT_FIRST = 6
_SHORTEST_TO_TELL_STEPS = 32  # K; a shorter sum has too few roundings to tell one narrow step from another


@dataclass(frozen=True)
class Settings:
    seconds: float = math.inf
    calls: float = math.inf
    allow: Allow | Callable[[Call], Allow] = None
    takes: Callable[[Call], bool] | None = None  # a call for which it is false is never made
    operands: Callable[[Call], Operands] = operands_of  # those that the runner uses
    survives_crashes: bool = False
    compiles: bool = True  # false where a slow first call cannot mean that a variant was compiled
    progress: Callable[[str], None] | None = None


@dataclass(eq=False)
class Trial:
    """A call that was made and decided."""

    call: Call
    wrong: Kind | None
    kernel: str
    facts: Mapping[str, int]
    history: tuple[bool, ...]  # whether each of `HISTORY` holds
    result: Result | None = field(repr=False)  # of a wrong call, until the search has no more use for its output
    is_news: bool = True  # false if it was set aside, or if the same call on other data has had the same outcome

    @property
    def signature(self) -> Hashable:
        return self.kernel, *sorted(self.facts.items())


class Trials:
    def __init__(self, run: Runner, space: Space, settings: Settings) -> None:
        self.space, self.settings = space, settings
        self.tried = 0
        self.record: list[Trial] = []
        self.refusals: Counter[str] = Counter()
        self.undecided = 0
        self.variants = Variants()
        self.last_crash: Trial | None = None  # if it ended the search
        self._run = run
        self._shapes: set[tuple[int, ...]] = set()  # of whole calls, and of b
        self._outcomes: set[int] = set()
        self._last_shape: tuple[int, ...] = ()
        self._wrong = 0
        self._judged_outputs, self._judging_seconds = 0, 0.0  # on ordinary data
        self._started = time.monotonic()
        self._shown = 0.0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def is_over(self) -> bool:
        return self.last_crash is not None or self.tried >= self.settings.calls or self.seconds >= self.settings.seconds

    def may_make(self, call: Call) -> bool:
        return self.space.admits(call) and (self.settings.takes is None or self.settings.takes(call))

    @property
    def has_slow_compiler(self) -> bool:
        """See variants.py. A search with no limit on its time goes by its seed alone."""
        return self.settings.compiles and self.settings.seconds < math.inf and not self.can_compile(_HARMLESS_SHARE)

    @property
    def needs_the_judge(self) -> bool:
        """Whether outputs on ordinary data have been other than plainly right."""
        return self._judged_outputs > 0

    @property
    def can_judge(self) -> bool:
        if self.settings.seconds < math.inf and self._judged_outputs >= _JUDGED_AT_FIRST:
            return self._judging_seconds <= _JUDGING_SHARE * self.seconds
        return self._judged_outputs < _JUDGED_AT_FIRST + self.tried / _CALLS_FOR_EACH_JUDGED

    def can_compile(self, share: float) -> bool:
        """Whether compiling has had less than this share of the time."""
        return self.variants.seconds <= share * self.seconds

    def can_afford(self, call: Call, share: float) -> bool:
        return not self.has_slow_compiler or self.can_compile(share) or not self.variants.is_new(call)

    def attempt(self, call: Call, *, is_repeat: bool = False) -> Trial | None:
        """None unless the call was made and decided. A repeat is no new evidence, and is left out of the record."""
        if self.is_over or not self.may_make(call):
            return None
        started = time.monotonic()
        result = self._run(call)
        # The very first call also loads libraries, and a crash costs a new process.
        time_counts = self.tried > 0 and result.status not in ("crashed", "hung")
        self.variants.note(call, time.monotonic() - started if time_counts else 0)
        self.tried += 1
        self._show_progress()
        if result.status == "refused":
            self.refusals[result.message] += 1
            return None
        history = self._note_shape(call)
        is_wrong = result.status in _KINDS or self._is_wrong(call, result)
        if is_wrong is None:
            self.undecided += 1
            return None
        wrong = _KINDS.get(result.status, "values" if call.exact else "precision") if is_wrong else None
        trial = Trial(call, wrong, result.kernel, result.facts, history, result if is_wrong else None)
        if wrong in ("crash", "hang") and not self.settings.survives_crashes:
            self.last_crash = trial
        elif not is_repeat:
            outcome = hash((call.having(seed=0), wrong, history))
            trial.is_news = outcome not in self._outcomes
            self._outcomes.add(outcome)
            self.record.append(trial)
            self._wrong += is_wrong
        return trial

    def row(self, trial: Trial) -> dict[str, Any]:
        ran = what_ran(trial.call, trial.facts)
        return row_of(self.space, trial.call) | ran | dict(zip(HISTORY, map(str, trial.history), strict=True))

    def confirm(self, trial: Trial, result: Result) -> tuple[bool, Judgement | None]:
        """Whether the CPU finds it wrong too. If not, the device's reference erred, and the record is mended."""
        if result.output is None:
            return True, None
        is_wrong, judgement = self._judged(trial.call, result.output, search=not trial.call.exact)
        if trial.wrong == "overrun":
            return True, judgement if is_wrong else None
        if not is_wrong:
            trial.wrong = None
        return bool(is_wrong), judgement

    def set_aside(self, trial: Trial) -> None:
        """Counts a call that looked wrong as undecided."""
        trial.wrong, trial.is_news = None, False
        self.undecided += 1

    def is_proof(self, call: Call, out: Array) -> bool:
        """Whether one wrong element proves a fault."""
        has_fractions = call.get("scale_out") and out.dtype.kind in "iu"
        is_quantised = out.itemsize == 1 or "quantised-inputs" in (self._allow(call) or ())
        is_too_narrow = call.get("large_values") and out.dtype == FORMATS["bf16"]
        return cannot_round(call) and not (has_fractions or is_quantised or is_too_narrow)

    def _note_shape(self, call: Call) -> tuple[bool, ...]:
        history = call.shape == self._last_shape, call.shape in self._shapes, (call.k, call.n) in self._shapes
        self._shapes |= {call.shape, (call.k, call.n)}
        self._last_shape = call.shape
        return history

    def _is_wrong(self, call: Call, result: Result) -> bool | None:
        if result.status == "equal" or result.output is None:
            return False
        if result.status == "differs" and self.is_proof(call, result.output):
            return True
        is_wrong, _ = self._judged(call, result.output, search=False)
        if is_wrong is None:  # a plan that gives every bit may settle it
            is_wrong, _ = self._judged(call, result.output, search=True)
        return is_wrong

    def _judged(self, call: Call, out: Array, *, search: bool) -> tuple[bool | None, Judgement]:
        operands, allow = self.settings.operands(call), self._allow(call)
        if self.is_proof(call, out):
            judgement = judge(operands, out, search=False, allow=[])
            return judgement.errors.misrounded > 0 or judgement.errors.non_finite > 0, judgement
        started = time.monotonic()
        judgement = judge(operands, out, search=search, allow=allow)
        if not call.exact:
            self._judged_outputs += 1
            self._judging_seconds += time.monotonic() - started
        if judgement.verdict == "inconclusive":
            return None, judgement
        # Small whole numbers are poor evidence of a narrow step, and in a short sum one step looks like another.
        tells_steps = not call.exact and (not allow or call.k >= _SHORTEST_TO_TELL_STEPS)
        return judgement.verdict == "defect" or (judgement.permitted is False and tells_steps), judgement

    def _allow(self, call: Call) -> Allow:
        allow = self.settings.allow
        return allow(call) if callable(allow) else allow

    def _show_progress(self) -> None:
        if self.settings.progress and self.seconds - self._shown >= _SECONDS_BETWEEN_LINES:
            self._shown = self.seconds
            counts = f"{self._wrong:,} wrong, {self.refusals.total():,} refused"
            self.settings.progress(f"{self.tried:,} calls in {self.seconds:.0f} s, {counts}")
