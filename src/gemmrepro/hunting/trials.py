"""Makes calls within a budget, has the oracle decide their outputs, and keeps the record."""

import math
import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gemmrepro.core.formats import Array
from gemmrepro.core.hashing import bytes_sha256
from gemmrepro.hunting.autotuners import Autotuners
from gemmrepro.hunting.operation import HuntedOperation
from gemmrepro.hunting.oracle import Assessment
from gemmrepro.hunting.quantities import CallHistory, Quantity, tuned_quantity
from gemmrepro.hunting.running import CallResult, Runner
from gemmrepro.hunting.space import SearchPoint
from gemmrepro.hunting.variants import CompiledVariants

# How a call went wrong. `precision` is a narrow step that was not allowed, or an error that exact inputs do not show.
# `values` is any other wrong output. The others are statuses of `CallResult`.
Kind = Literal["values", "precision", "overrun", "misshapen", "raises", "crash", "hang"]
FATAL: tuple[Kind, ...] = ("crash", "hang")  # each costs a process

_SECONDS_BETWEEN_LINES = 5
_HARMLESS_SHARE = 0.3  # of the time, for slow first calls
_SLOW_SHAPE = 0.3  # seconds that the kernel takes for each shape. Small calls take a hundredth, and cuDNN's plans one
# The judge takes as long as a hundred calls. This is its share of the time, or where that has no limit, of the calls.
_JUDGING_SHARE = 0.15
_CALLS_FOR_EACH_JUDGED = 100
_JUDGED_AT_FIRST = 6


@dataclass(frozen=True)
class SearchSettings:
    seconds: float = math.inf
    calls: float = math.inf
    survives_crashes: bool = False
    compiles: bool = True  # false where a slow first call cannot mean that a variant was compiled
    progress: Callable[[str], None] | None = None
    autotuners: Autotuners = field(default_factory=Autotuners)  # that the runner has met


@dataclass(eq=False)
class TriedCall:
    """A call that was made and decided."""

    point: SearchPoint
    wrong: Kind | None
    row: dict[str, Any]  # the value of each quantity that a rule can name
    signature: Hashable  # of the code that ran; None if the runner cannot tell
    is_weak: bool  # a fault could well have gone unseen
    result: CallResult | None = field(repr=False)  # of a wrong call, until the search has no more use for its output
    is_duplicate: bool = False  # the same call on other data has had the same outcome


class UndecidedCall(NamedTuple):
    point: SearchPoint
    cause: str


class Trials:
    def __init__(self, run: Runner, hunted: HuntedOperation, settings: SearchSettings) -> None:
        self.hunted, self.space, self.settings = hunted, hunted.space, settings
        self.tried = 0
        self.outputs = 0  # calls that gave one
        self.record: list[TriedCall] = []
        self.refused: list[SearchPoint] = []
        self.refusals: Counter[str] = Counter()  # how often each message came
        self.undecided: list[UndecidedCall] = []
        self.void: Counter[str] = Counter()  # points that could tell nothing, by the reason
        self.running_seconds = 0.0  # that the kernel itself has taken
        self.last_crash: TriedCall | None = None  # if it ended the search
        self.variants = CompiledVariants(hunted)
        shapes = {" and ".join(hunted.quantity(axis).label for axis in axes): axes for axes in hunted.tensor_axes}
        self.history = CallHistory(self.space.sizes, shapes, hunted.stride_choices)
        self._run = run
        self._outcomes: set[int] = set()  # as hashes
        self._shapes: set[tuple[int, ...]] = set()  # that were tried
        self._last_failure: tuple[SearchPoint, str, Assessment] | None = None
        self._judged_outputs = 0
        self._judging_seconds = 0.0
        self._started = time.monotonic()
        self._last_shown = 0.0

    def quantity(self, name: str) -> Quantity:
        return self.history.quantities.get(name) or tuned_quantity(name) or self.hunted.quantity(name)

    # ---- The budget

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def is_timed(self) -> bool:
        """A search with no limit on its time never looks at the clock, so its seed alone fixes it."""
        return self.settings.seconds < math.inf

    @property
    def is_over(self) -> bool:
        return self.last_crash is not None or self.tried >= self.settings.calls or self.seconds >= self.settings.seconds

    @property
    def has_slow_compiler(self) -> bool:
        """See variants.py."""
        return self.settings.compiles and self.is_timed and not self.can_compile(_HARMLESS_SHARE)

    @property
    def has_slow_planner(self) -> bool:
        """Whether much of the time goes to new shapes though nothing is compiled, as where a library plans each."""
        is_slow = self.running_seconds > max(_SLOW_SHAPE * len(self._shapes), _HARMLESS_SHARE * self.seconds)
        return not self.settings.compiles and self.is_timed and is_slow

    def can_compile(self, share: float) -> bool:
        """Whether compiling has had less than this share of the time."""
        return self.variants.seconds <= share * self.seconds

    def can_afford(self, point: SearchPoint, share: float) -> bool:
        return not self.has_slow_compiler or self.can_compile(share) or not self.variants.is_new(point)

    @property
    def needs_the_judge(self) -> bool:
        """Whether outputs on ordinary data have been other than plainly right."""
        return self._judged_outputs > 0

    @property
    def can_judge(self) -> bool:
        if self.is_timed and self._judged_outputs >= _JUDGED_AT_FIRST:
            return self._judging_seconds <= _JUDGING_SHARE * self.seconds
        return self._judged_outputs < _JUDGED_AT_FIRST + self.tried / _CALLS_FOR_EACH_JUDGED

    # ---- Calls

    def attempt(self, point: SearchPoint, *, is_repeat: bool = False) -> TriedCall | None:
        """None unless the call was made and decided. A repeat is no new evidence, and is left out of the record."""
        if self.is_over or not self.hunted.admits(point):
            return None
        if obstacle := self.hunted.why_void(point):
            self.void[obstacle] += 1
            return None
        result = self._made(point)
        if result.status == "refused":
            self.refused.append(point)
            self.refusals[result.message] += 1
            return None
        history = self.history.add(point)

        wrong: Kind | None = None
        if result.status != "ran":
            wrong = result.status
        elif result.output is not None:
            assessment = self._assessed(point, result.output)
            if assessment.is_void:
                self.void[assessment.cause] += 1
                return None
            if assessment.decision == "undecided":
                self.undecided.append(UndecidedCall(point, assessment.cause))
                return None
            if assessment.decision == "fail":
                is_narrow = assessment.judgement is not None and assessment.judgement.verdict == "reduced-precision"
                wrong = "values" if point.exact and not is_narrow else "precision"

        row = self.hunted.quantities_of(point, result.facts) | dict(result.tuned) | history
        signature = (result.kernel, *sorted(result.facts.items())) if result.kernel or result.facts else None
        tried = TriedCall(point, wrong, row, signature, self.hunted.is_weak(point), result if wrong else None)
        if wrong in FATAL and not self.settings.survives_crashes:
            self.last_crash = tried
        elif not is_repeat:
            outcome = hash((point.having(seed=0), wrong, *row.values()))
            tried.is_duplicate = outcome in self._outcomes
            self._outcomes.add(outcome)
            self.record.append(tried)
        return tried

    def prepare_for(self, point: SearchPoint) -> None:
        """A kernel may keep a plan from the first call of each shape. This makes the plain call that first one."""
        plain = point.having(**{name: self.space.plainest[name] for name in self.hunted.stride_choices})
        if plain != point and self.history.first_of_its_shape(point) is None:
            self.attempt(plain, is_repeat=True)

    def set_aside(self, tried: TriedCall, cause: str) -> None:
        """Counts a call that looked wrong as undecided."""
        self.record.remove(tried)
        self.undecided.append(UndecidedCall(tried.point, cause))
        tried.wrong = None

    def _made(self, point: SearchPoint) -> CallResult:
        started = time.monotonic()
        result = self._run(point)
        # The very first call also loads libraries, and a crash costs a new process.
        time_counts = self.tried > 0 and result.status not in FATAL
        seconds = time.monotonic() - started if time_counts else 0
        self.variants.note(point, seconds)
        self.running_seconds += seconds
        self._shapes.add(self.hunted.shape(point))
        self.tried += 1
        self.outputs += result.output is not None
        self._show_progress()
        return result

    def _assessed(self, point: SearchPoint, out: Array) -> Assessment:
        """A failure is made again to see whether it repeats. The same bits need no second judgement."""
        if self._last_failure and self._last_failure[:2] == (point, bytes_sha256(out)):
            return self._last_failure[2]
        started = time.monotonic()
        assessment = self.hunted.assess(point, out)
        if assessment.decision == "fail":
            self._last_failure = point, bytes_sha256(out), assessment
        if assessment.needed_judge and not point.exact:
            self._judged_outputs += 1
            self._judging_seconds += time.monotonic() - started
        return assessment

    def _show_progress(self) -> None:
        if self.settings.progress and self.seconds - self._last_shown >= _SECONDS_BETWEEN_LINES:
            self._last_shown = self.seconds
            wrong = sum(each.wrong is not None for each in self.record)
            counts = f"{wrong:,} wrong, {len(self.refused):,} refused"
            self.settings.progress(f"{self.tried:,} calls in {self.seconds:.0f} s, {counts}")
