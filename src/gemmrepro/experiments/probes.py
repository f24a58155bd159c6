"""Probes: on inputs that cannot round, any difference at all is a defect, and halving a window finds its k."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from gemmrepro.experiments.probe_inputs import Inexact, ProbeInputs, Window
from gemmrepro.experiments.subjects import Subject, Workers
from gemmrepro.judge.judgement import Where
from gemmrepro.operation.formats import Array
from gemmrepro.operation.operands import OPERANDS
from gemmrepro.testing.checking.wording import places

MOST_LOCATING_CALLS = 120

Index = tuple[int, ...]


@dataclass(frozen=True)
class Outcome:
    verdict: Literal["exact", "defect", "failed", "unsupported", "not-run"]
    cause: str
    where: Where = field(default_factory=dict)


class _Stopped(Exception):
    """A call gave no output, or wrote outside it. The argument is the Outcome."""


def probe(workers: Workers, subject: Subject) -> Outcome:
    try:
        return _Prober(workers, subject).outcome()
    except _Stopped as stopped:
        outcome: Outcome = stopped.args[0]
        return outcome
    except Inexact as obstacle:
        return Outcome("unsupported", str(obstacle))


class _Prober:
    def __init__(self, workers: Workers, subject: Subject) -> None:
        self._workers, self._subject = workers, subject

    def outcome(self) -> Outcome:
        before = self._workers.calls
        if found := self._sweep(ProbeInputs(self._workers, self._subject, addends=True), [(0, 0)]):
            return Outcome("defect", f"With `b` all zero, {found.text}. The fault is not in the sum.", found.where)
        ones = ProbeInputs(self._workers, self._subject)
        if found := self._sweep(ones, windows := ones.windows()):
            return self._locate(ones, found)
        if found := self._sweep(ProbeInputs(self._workers, self._subject, signs=True)):
            cause = f"Ones are summed rightly, but with random signs {found.text}, as when elements are misplaced."
            return Outcome("defect", cause, found.where)
        tensors = [name for name in ones.problem.extras if OPERANDS[name].is_number]
        if tensors and (found := self._sweep(ProbeInputs(self._workers, self._subject, scales=True))):
            cause = f"The terms are summed rightly, but where {' and '.join(tensors)} vary, {found.text}"
            return Outcome("defect", f"{cause}, as when the wrong entries are read.", found.where)
        covered, k = sum(end - first for first, end in windows), ones.problem.k
        part = "" if covered == k else f" in the {covered:,} of {k:,} k that were probed"
        cause = f"No term is lost, repeated or misplaced{part}: all {self._workers.calls - before} calls were exact."
        return Outcome("exact", cause)

    def _ask(self, inputs: ProbeInputs, window: Window) -> tuple[Array, Array]:
        """What came out and what should have, from the first repeat where they differ."""
        tensors, expected = inputs.within(window)
        for _ in range(self._workers.repeats):
            reply, out = self._workers.run(self._subject, inputs.problem, tensors)
            if out is None:
                raise _Stopped(Outcome(reply["status"], reply.get("reason", "")))
            if reply.get("guard_bytes"):
                raise _Stopped(Outcome("defect", f"It wrote {reply['guard_bytes']} bytes outside its output."))
            if ((got := inputs.read(out, expected)) != expected).any():
                break
        return got, expected

    def _sweep(self, inputs: ProbeInputs, windows: list[Window] | None = None) -> "_Mismatches | None":
        found = _Mismatches(np.zeros(inputs.problem.out_shape, bool))
        for window in windows or inputs.windows():
            found.add(window, *self._ask(inputs, window))
        return found if found.first else None

    def _locate(self, ones: ProbeInputs, found: "_Mismatches") -> Outcome:
        """Follows one wrong element of each window. With ones, its value counts the terms that were added."""
        spans: dict[str, list[list[int]]] = {"lost": [], "added twice": []}
        waiting, stop = list(reversed(found.first)), self._workers.calls + MOST_LOCATING_CALLS
        while waiting and self._workers.calls < stop:
            (first, end), index, got, expected = waiting.pop()
            if expected and got in (0, 2 * expected):
                known = spans["added twice" if got else "lost"]
                known.append([known.pop()[0] if known and known[-1][1] == first - 1 else first, end - 1])
            elif np.isfinite(got) and end - first > 1:
                for half in ((first + end) // 2, end), (first, (first + end) // 2):
                    values = [x[index].item() for x in self._ask(ones, half)]
                    waiting += [(half, index, values[0], values[1])] if values[0] != values[1] else []
        said = [f"{places({'k': ranges})} {what}" for what, ranges in spans.items() if ranges]
        cause = f"On ones, {found.text}"
        if said:
            cause += f": {'; '.join(said)}"
        if said and waiting:
            cause += ", and perhaps more"
        ks = sorted(spans["lost"] + spans["added twice"])
        return Outcome("defect", f"{cause}.", ({"k": ks} if ks else {}) | found.where)


@dataclass
class _Mismatches:
    wrong: Array  # in any window
    first: list[tuple[Window, Index, float, float]] = field(default_factory=list)  # per window: got and expected

    def add(self, window: Window, got: Array, expected: Array) -> None:
        if (wrong := got != expected).any():
            index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
            self.first.append((window, index, got[index].item(), expected[index].item()))
            self.wrong |= wrong

    @property
    def text(self) -> str:
        (first, end), index, got, expected = self.first[0]
        over = f" over k = {first} to {end - 1}" if end else ""
        count = f"{self.wrong.sum():,} of {self.wrong.size:,} elements are wrong"
        return f"{count} (out{list(index)}{over} is {got:.9g}, not {expected:.9g})"

    @property
    def where(self) -> Where:
        axes = range(self.wrong.ndim)
        hit = [self.wrong.any(axis=tuple(other for other in axes if other != axis)) for axis in axes]
        edges = [np.flatnonzero(np.diff(line, prepend=False, append=False)).reshape(-1, 2) - [0, 1] for line in hit]
        return dict(zip(("batches", "rows", "columns")[-len(hit) :], (x.tolist() for x in edges), strict=True))
