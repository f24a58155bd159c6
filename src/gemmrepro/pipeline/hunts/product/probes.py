"""Probes: a hunt's exact inputs at a case's own shape, with one thing varied at a time.

A hunt keeps a random few of each sum's terms. A probe keeps those in a window of k, and moves the window to cover them
all. Halving a window then finds the k of a term that is lost.
"""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import ml_dtypes
import numpy as np

from gemmrepro.checking.wording import places
from gemmrepro.core.formats import FORMATS, Array, is_integer, limits
from gemmrepro.hunting.product import oracle
from gemmrepro.judge.judgement import Where
from gemmrepro.pipeline.hunts.subjects import Subject, Workers
from gemmrepro.products.activations import ACTIVATIONS
from gemmrepro.products.call import Problem, as_problem
from gemmrepro.products.inputs import ExactPattern, Inexact, Window, cannot_round, most_terms, with_exact_values
from gemmrepro.products.operands import OPERANDS, SIDES

_MOST_WINDOWS = 1024
_MOST_LOCATING_CALLS = 120
_BF16_WHOLE_NUMBERS = 256  # exact inputs are made for a format that holds so many
_ACTIVATION_SHORTENING = 16  # of a window, so that one lost term lies well outside the rounding of an activation
_SPARSE_BACKENDS = ("cusparse", "tiled-sparse")
_ONES = ExactPattern(signs=False, addends=False, scales=False)


@dataclass(frozen=True)
class ProbeOutcome:
    verdict: Literal["exact", "defect", "inconclusive", "failed", "unsupported", "not-run"]
    cause: str
    where: Where = field(default_factory=dict)


class _Stopped(Exception):
    """A call gave no output, or wrote outside it."""

    def __init__(self, outcome: ProbeOutcome) -> None:
        self.outcome = outcome


class _WrongElement(NamedTuple):
    window: Window
    place: tuple[int, ...]
    got: float
    expected: float


class _WrongOutput(NamedTuple):
    out: Array
    expected: Array
    missed: Array

    def element(self, window: Window, place: tuple[int, ...] | None = None) -> _WrongElement:
        """The one at this place, or else the first of those that are furthest off."""
        got = self.out.astype(self.expected.dtype)
        if place is None:
            distance = np.where(self.missed, np.abs(got - self.expected), 0)
            place = tuple(map(int, np.unravel_index(distance.argmax(), distance.shape)))
        return _WrongElement(window, place, got[place].item(), self.expected[place].item())


@dataclass
class _Mismatches:
    """Of one pattern, over all windows."""

    is_wrong: Array  # in any window
    elements: list[_WrongElement] = field(default_factory=list)  # one for each window that has any

    @property
    def text(self) -> str:
        (first, end), place, got, expected = self.elements[0]
        over = f" over k = {first} to {end - 1}" if end else ""
        count = f"{self.is_wrong.sum():,} of {self.is_wrong.size:,} elements are wrong"
        return f"{count} (out{list(place)}{over} is {got:.9g}, not {expected:.9g})"

    @property
    def where(self) -> Where:
        where, axes = {}, range(self.is_wrong.ndim)
        for axis, name in zip(axes, ("batches", "rows", "columns")[-len(axes) :], strict=True):
            lines = self.is_wrong.any(axis=tuple(other for other in axes if other != axis))
            starts_and_ends = np.flatnonzero(np.diff(lines, prepend=False, append=False)).reshape(-1, 2)
            where[name] = [[start, end - 1] for start, end in starts_and_ends.tolist()]
        return where


def probe(workers: Workers, subject: Subject) -> ProbeOutcome:
    try:
        return _Prober(workers, subject).outcome()
    except _Stopped as stopped:
        return stopped.outcome
    except Inexact as obstacle:
        return ProbeOutcome("unsupported", str(obstacle))


class _Prober:
    def __init__(self, workers: Workers, subject: Subject) -> None:
        """The subject's shape, layout and sparsity are kept, since those choose the kernel and its path."""
        self._workers, self._subject = workers, subject
        self._problem = _with_exact_numbers(as_problem(subject.problem))
        self._windows = _windows(self._problem)
        self._zeros_of_a = None
        if subject.point.axes.get("sparsity") or subject.job.backend in _SPARSE_BACKENDS:
            self._zeros_of_a = workers.inputs.of(subject.series, subject.point, subject.job)["a"].array == 0
        self._undecided = ""  # the judge's cause, for an output that it could not decide

    def outcome(self) -> ProbeOutcome:
        before = self._workers.calls
        if found := self._sweep(replace(_ONES, addends=True), [(0, 0)]):
            cause = f"With `b` all zero, {found.text}. The fault is not in the sum."
            return ProbeOutcome("defect", cause, found.where)
        if found := self._sweep(_ONES, self._windows):
            return self._located(found)
        if found := self._sweep(replace(_ONES, signs=True), self._windows):
            cause = f"Ones are summed rightly, but with random signs {found.text}, as when elements are misplaced."
            return ProbeOutcome("defect", cause, found.where)
        scales = [name for name in self._problem.extras if OPERANDS[name].is_number]
        if scales and (found := self._sweep(replace(_ONES, scales=True), self._windows)):
            cause = f"The terms are summed rightly, but where {' and '.join(scales)} vary, {found.text}"
            return ProbeOutcome("defect", f"{cause}, as when the wrong entries are read.", found.where)
        if self._undecided:
            cause = "An output differs from the exact value, but this call has a step that may round."
            return ProbeOutcome("inconclusive", f"{cause} {self._undecided}")
        covered, k = sum(end - first for first, end in self._windows), self._problem.k
        part = "" if covered == k else f" in the {covered:,} of {k:,} k that were probed"
        cause = f"No term is lost, repeated or misplaced{part}: all {self._workers.calls - before} calls were exact."
        return ProbeOutcome("exact", cause)

    def _sweep(self, pattern: ExactPattern, windows: list[Window]) -> _Mismatches | None:
        found = _Mismatches(np.zeros(self._problem.out_shape, bool))
        for window in windows:
            if wrong := self._wrong_output(replace(pattern, window=window)):
                found.elements.append(wrong.element(window))
                found.is_wrong |= wrong.missed
        return found if found.elements else None

    def _wrong_output(self, pattern: ExactPattern) -> _WrongOutput | None:
        """From the first repeat that the hunt's oracle fails."""
        call = with_exact_values(self._problem, 0, pattern, self._zeros_of_a)
        expected, allow = oracle.expected_output(call), self._subject.job.permitted
        for _ in range(self._workers.repeats):
            result = self._workers.run(self._subject, call)
            if result.status == "refused":
                raise _Stopped(ProbeOutcome("not-run" if result.code == "not-run" else "unsupported", result.message))
            if result.output is None or result.status == "overrun":
                raise _Stopped(ProbeOutcome("defect" if result.status == "overrun" else "failed", result.message))
            out = result.output
            assessment = oracle.assess_exact(call, out, expected, allow, cannot_round=cannot_round(call))
            if assessment.decision == "fail":
                return _WrongOutput(out, expected, oracle.misses(call, out, expected))
            if assessment.decision == "undecided":
                self._undecided = assessment.cause
        return None

    def _located(self, found: _Mismatches) -> ProbeOutcome:
        """Follows one wrong element of each window. With ones, its value counts the terms that were added."""
        spans: dict[str, list[list[int]]] = {"lost": [], "added twice": []}
        waiting = list(reversed(found.elements))  # a stack, with the lowest k on top
        last_call = self._workers.calls + _MOST_LOCATING_CALLS
        while waiting and self._workers.calls < last_call:
            (first, end), place, got, expected = waiting.pop()
            if expected and got in (0, 2 * expected):
                _extend(spans["added twice" if got else "lost"], first, end - 1)
            elif np.isfinite(got) and end - first > 1:
                middle = (first + end) // 2
                for half in (middle, end), (first, middle):
                    wrong = self._wrong_output(replace(_ONES, window=half))
                    if wrong and wrong.missed[place]:
                        waiting.append(wrong.element(half, place))
        said = [f"{places({'k': ranges})} {what}" for what, ranges in spans.items() if ranges]
        cause = f"On ones, {found.text}"
        if said:
            cause += f": {'; '.join(said)}"
        if said and waiting:
            cause += ", and perhaps more"
        ks = sorted(spans["lost"] + spans["added twice"])
        return ProbeOutcome("defect", f"{cause}.", ({"k": ks} if ks else {}) | found.where)


def _extend(spans: list[list[int]], first: int, last: int) -> None:
    if spans and spans[-1][1] == first - 1:
        spans[-1][1] = last
    else:
        spans.append([first, last])


def _windows(problem: Problem) -> list[Window]:
    """They cover all of k, unless that takes too many. Then they are spread evenly from its start to its end."""
    length = _window_length(problem)
    starts = range(0, problem.k, length)
    chosen = np.linspace(0, len(starts) - 1, min(len(starts), _MOST_WINDOWS)).round().astype(int)
    return [(starts[number], min(starts[number] + length, problem.k)) for number in chosen]


def _window_length(problem: Problem) -> int:
    """A sum of ones is as large as it can be, so a narrow output needs shorter ones than a hunt's random signs do."""
    length, out = most_terms(problem), FORMATS[problem.out_dtype]
    if out.itemsize == 1:
        held = ml_dtypes.iinfo(out).max if is_integer(out) else 1 / limits(problem.out_dtype).unit  # type: ignore[no-untyped-call]
        length = int(length * held / _BF16_WHOLE_NUMBERS / 2)  # `scale_out` may double the sum
    if problem.activation and not ACTIVATIONS[problem.activation].exact:
        length //= _ACTIVATION_SHORTENING
    return max(length, 1)


def _with_exact_numbers(problem: Problem) -> Problem:
    """Each number stays in the call, but as one that cannot make it round."""
    numbers = {}
    for name, value in problem.numbers.items():
        if OPERANDS[name].neutral == 1:
            has_own_path = value == 1 or (value == 0 and OPERANDS[name].shaped_like not in SIDES)
            numbers[name] = value if has_own_path else 2.0
        elif name.startswith("shift"):
            numbers[name] = -2.0
        else:
            numbers[name] = value if value % 1 == 0 else 1.0  # a kernel may take only its usual zero point, such as 8
    return replace(problem, numbers=numbers)
