"""Screen an output, and judge it in full only if it is doubtful or if somebody reads more than its verdict.

The caller may overwrite its tensors meanwhile, so the judgement holds copies, which go when it does. Those that are
kept are bounded: when a GPU holds too many, the oldest move to the CPU, and when the CPU does, the oldest are judged.
"""

import itertools
import threading
from collections.abc import Callable, Collection
from dataclasses import fields, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from gemmrepro.core.formats import Array
from gemmrepro.core.pytorch import unless_device_is_full
from gemmrepro.judge.judgement import Judgement
from gemmrepro.judge.wording import worded
from gemmrepro.products.judging.screen import Passed, Screening
from gemmrepro.products.judging.survey import Survey
from gemmrepro.products.judging.verdict import judge
from gemmrepro.products.operands import Operands
from gemmrepro.products.product import is_on_device

MOST_ON_DEVICE = 2**30  # bytes
MOST_ON_HOST = 2**32

_kept: WeakValueDictionary[int, "Snapshot"] = WeakValueDictionary()  # the oldest first
_numbers = itertools.count()
_lock = threading.Lock()


def private_copy(array: Array, stays_in_place: bool) -> Array:
    if stays_in_place or not is_on_device(array):
        return array.copy(order="K")
    return np.asarray(array)


class Snapshot:
    def __init__(self, tensors: dict[str, Array], size: int) -> None:
        """`tensors` are the operands' and `out`, which have so many bytes in all."""
        self.size = size
        self._lock = threading.Lock()
        self._number = next(_numbers)
        self._judgement: Judgement | None = None

        self.is_on_device = any(map(is_on_device, tensors.values())) and self.size <= MOST_ON_DEVICE
        _make_room(self.size, self.is_on_device)
        self._tensors: dict[str, Any] = {name: private_copy(x, self.is_on_device) for name, x in tensors.items()}

    def keep(self, settings: dict[str, Any], judge: Callable[[Operands, Array], Judgement]) -> None:
        self._settings, self._judge = settings, judge
        with _lock:
            _kept[self._number] = self

    def judgement(self) -> Judgement:
        with unless_device_is_full():
            return self._judged()
        self.move_to_host()
        return self._judged()

    def _judged(self) -> Judgement:
        with self._lock:
            if self._judgement is None:
                self._wait()
                operands = {name: x for name, x in self._tensors.items() if name != "out"}
                self._judgement = self._judge(Operands.of(operands | self._settings), self._tensors["out"])
                self._tensors = {}
                with _lock:
                    del _kept[self._number]
            return self._judgement

    def move_to_host(self) -> None:
        with self._lock:
            self._wait()
            self._tensors = {name: np.asarray(x) for name, x in self._tensors.items()}
            self.is_on_device = False

    def _wait(self) -> None:
        """The copies may have been made on another stream than the present one."""
        for copy in filter(is_on_device, self._tensors.values()):
            copy.wait()


def _make_room(size: int, on_device: bool) -> None:
    with _lock:
        if not _kept:
            return
        kept = list(_kept.values())
    for snapshot in _oldest([each for each in kept if each.is_on_device], MOST_ON_DEVICE - (size if on_device else 0)):
        snapshot.move_to_host()
    for snapshot in _oldest(
        [each for each in kept if not each.is_on_device], MOST_ON_HOST - (0 if on_device else size)
    ):
        snapshot.judgement()


def _oldest(snapshots: list[Snapshot], room: int) -> list[Snapshot]:
    """Those that have to go, so that the rest fit."""
    surplus = sum(each.size for each in snapshots) - room
    leaving = []
    for snapshot in snapshots:
        if surplus <= 0:
            break
        leaving.append(snapshot)
        surplus -= snapshot.size
    return leaving


def judge_lazily(
    operands: Operands, out: Array, *, allow: Collection[str] | None = None, search: bool = True
) -> Judgement:
    """As `judge_now`. If the screen passes the output, all but the verdict is worked out when it is first read."""
    screening = Screening(operands, out, by_noise=True)
    allow = None if allow is None else tuple(allow)
    tensors = {**operands.tensors(), "out": out}
    size = sum([x.nbytes for x in tensors.values()])
    # While a GPU screens the output, the copies that a pass will need are queued behind it.
    snapshot = Snapshot(tensors, size) if size <= MOST_ON_DEVICE and screening.start() else None
    passed = screening.passed(allow)
    finish = partial(_finished, passed=passed, allow=allow, search=search)
    if passed is None or size > MOST_ON_HOST:
        del snapshot
        return finish(operands, out, surveyed=screening.survey)
    snapshot = snapshot or Snapshot(tensors, size)
    snapshot.keep(operands.settings(), finish)
    return DeferredJudgement.of(passed, snapshot)


def judge_now(
    operands: Operands, out: Array, *, allow: Collection[str] | None = None, search: bool = True
) -> Judgement:
    """The tensors may be on any device. The arguments are those of `judge`."""
    screening = Screening(operands, out)
    judgement = judge(operands, out, search=search, allow=allow, surveyed=screening.surveyed_ahead())
    if judgement.verdict == "rounding" and judgement.basis == "replay":  # the screen could only agree
        return judgement
    return _as_screened(judgement, screening.passed(allow))


def _finished(
    operands: Operands,
    out: Array,
    *,
    passed: Passed | None,
    allow: Collection[str] | None,
    search: bool,
    surveyed: Survey | None = None,
) -> Judgement:
    return _as_screened(judge(operands, out, search=search, allow=allow, surveyed=surveyed), passed)


def _as_screened(judgement: Judgement, passed: Passed | None) -> Judgement:
    """The judge's whole account. What the screen has said stands, since the caller may have acted on it."""
    if passed is None or (passed.may_be_other_steps and judgement.verdict == passed.verdict):
        return judgement

    screened = replace(judgement, explanations=passed.explanations, permitted=passed.permitted)
    steps_agree = [set(steps) for steps in judgement.explanations] == [set(steps) for steps in passed.explanations]
    if judgement.verdict == passed.verdict and steps_agree:
        return screened
    screened = replace(screened, verdict=passed.verdict, basis=passed.basis, replay=None, where={})
    left_out = [each for each in judgement.reasons if each.code == "in-no-group"]
    return replace(worded(screened, [passed.reason, *left_out]), coverage=judgement.coverage)


class _Later:
    """A field that is taken from the finished judgement. One that the instance has itself hides it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: "DeferredJudgement | None", owner: type | None = None) -> Any:
        return self if instance is None else getattr(instance.__dict__["_snapshot"].judgement(), self.name)


class DeferredJudgement(Judgement):
    """It prints, compares, copies and pickles as the finished judgement does."""

    cause: Any = _Later()
    errors: Any = _Later()
    where: Any = _Later()
    replay: Any = _Later()
    element: Any = _Later()
    tolerance: Any = _Later()
    coverage: Any = _Later()
    basis: Any = _Later()
    reasons: Any = _Later()
    narrow: Any = _Later()
    explanations: Any = _Later()

    @classmethod
    def of(cls, passed: Passed, snapshot: Snapshot) -> "DeferredJudgement":
        judgement = object.__new__(cls)
        judgement.__dict__.update(verdict=passed.verdict, permitted=passed.permitted, outputs=[], _snapshot=snapshot)
        if not passed.may_be_other_steps:
            judgement.__dict__.update(narrow=list(passed.steps), explanations=passed.explanations)
        return judgement

    def __eq__(self, other: object) -> bool:
        return _values(self) == _values(other) if isinstance(other, Judgement) else NotImplemented

    def __repr__(self) -> str:
        return repr(Judgement(*_values(self)))

    def __reduce__(self) -> tuple[type[Judgement], tuple[Any, ...]]:
        return Judgement, _values(self)


def _values(judgement: Judgement) -> tuple[Any, ...]:
    return tuple(getattr(judgement, each.name) for each in fields(Judgement))
