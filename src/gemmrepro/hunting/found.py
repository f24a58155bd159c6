"""What a search found, and its wording."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

from gemmrepro.core.formats import Array
from gemmrepro.errors import InputError
from gemmrepro.hunting.coverage import largest_sizes
from gemmrepro.hunting.rules import Rule
from gemmrepro.hunting.space import SearchPoint
from gemmrepro.hunting.suspects import NO_OUTPUT, WRONG_DATA, ConfirmedFailure, Suspect, Suspects
from gemmrepro.hunting.trials import FATAL, Trials, TriedCall
from gemmrepro.judge.judgement import Judgement
from gemmrepro.products.operands import spell_shape

_FEWEST_FOR_A_RULE = 60  # calls
_FEWEST_ON_A_SIDE = 12
_SHOWN_CLAUSES = 4
_SHOWN_SHAPES = 4
_VERBS = {
    "values": "wrong",
    "precision": "wrong on ordinary data",
    "overrun": "writes outside its output",
    "misshapen": "wrong",
    "crash": "crashes",
    "hang": "hangs",
}


@dataclass(frozen=True)
class FoundFault:
    kind: str  # one of `trials.Kind`, or "intermittent"
    rule: str
    shape: tuple[int, ...] | dict[str, int]  # the smallest that was seen to fail. A reference's is by axis
    judgement: Judgement | None  # of that call; None if it gave no output to judge, or one that is right
    cause: str
    call: dict[str, Any]  # that call, as `only` takes it
    axes: tuple[str, ...] = field(repr=False)  # of `shape`
    smallest: SearchPoint = field(repr=False)
    symptom: str = field(repr=False)
    kernel: str = field(repr=False)
    needs_repeats: bool = field(repr=False)  # that call may be right the first time
    output: Array | None = field(repr=False, compare=False)
    repeat: str = ""  # makes the smallest call again
    case: str = ""  # where it was written as a case, or why it was not
    writer: Callable[[Path, "FoundFault"], Path] | None = field(default=None, repr=False, compare=False)

    def save_case(self, folder: str | Path) -> Path:
        """Write the smallest call as a case in this folder, and return the case's file."""
        if self.writer is None:
            raise InputError("only the faults of gemmrepro.hunt can write their own cases")
        return self.writer(Path(folder), self)

    def __str__(self) -> str:
        others = [f"{name}={value!r}" for name, value in self.call.items() if name not in (*self.axes, "exact", "seed")]
        sizes = spell_shape(tuple(self.call[axis] for axis in self.axes))
        smallest = ", ".join([f"{sizes} ({' x '.join(self.axes)})", *others])
        lines = {"rule": self.rule, "smallest": smallest, "cause": self.cause, "repeat": self.repeat, "case": self.case}
        return "\n".join(f"  {label:<9} {text}" for label, text in lines.items() if text)


@dataclass(frozen=True)
class Found:
    tried: int
    refusals: Counter[str]  # how often each message came
    undecided: int  # outputs that were inconclusive, or failed on one set of data alone where that is no proof
    seconds: float
    compiling: float  # of those seconds, what slow first calls took
    faults: list[FoundFault]
    gaps: list[str]  # why finding no fault would not be a pass
    left_out: list[str]  # what the kernel refused altogether, or was too large to try
    largest: dict[str, int]  # size that was checked, by axis
    configurations: dict[str, tuple[int, int]]  # for each autotuned kernel, how many were tried and how many there are

    @property
    def refused(self) -> int:
        return self.refusals.total()

    def assert_none(self) -> None:
        """Raise AssertionError if there is a fault, or if too little was checked to say that there is none."""
        __tracebackhide__ = True  # pytest then shows the caller's line
        # pytest's summary has only the start of the first line, so that says what is wrong.
        if self.faults:
            raise AssertionError(f"{self.faults[0].rule}. {self.faults[0].cause}\n{self}")
        if self.gaps:
            raise AssertionError(f"{self.gaps[0]}\n{self}")

    def __str__(self) -> str:
        faults = {0: "No fault", 1: "1 fault"}.get(len(self.faults), f"{len(self.faults)} faults")
        counts = f"{self.refused:,} refused, {self.undecided:,} undecided"
        time = f"{self.seconds:.1f} s"
        if self.compiling > self.seconds / 4:
            time += f", of which {self.compiling:.1f} s in slow first calls"
        lines = [f"{faults} in {self.tried:,} calls ({counts}; {time})."]
        lines += [f"Not a pass: {gap}" for gap in self.gaps]
        if not self.faults and any(self.largest.values()):
            sizes = ", ".join(f"{axis} = {size:,}" for axis, size in self.largest.items())
            lines.append(f"The largest sizes that were checked: {sizes}.")
        lines += [f"Not covered: {part}" for part in self.left_out]
        lines += [f"Fault {number}\n{fault}" for number, fault in enumerate(self.faults, 1)]
        return "\n".join(lines)


def found_in(trials: Trials, faults: list[FoundFault], gaps: list[str], left_out: Sequence[str] = ()) -> Found:
    return Found(
        tried=trials.tried,
        refusals=trials.refusals,
        undecided=len(trials.undecided),
        seconds=trials.seconds,
        compiling=trials.variants.seconds,
        faults=faults,
        gaps=gaps,
        left_out=list(left_out),
        largest=largest_sizes(trials),
        configurations=trials.settings.autotuners.counts(),
    )


def faults_of(trials: Trials, suspects: Suspects, *, is_one_call: bool) -> list[FoundFault]:
    crash, faults = trials.last_crash, []
    # A read or a store in the wrong place gives wrong values at some shapes, and crashes at others.
    culprit = next((each for each in suspects.all if crash and _may_cause(each, crash)), None)
    for each in suspects.all:
        rule = f"{_verb(each)} in the one call that was asked for" if is_one_call else _rule(trials, suspects, each)
        if crash and each is culprit:
            rule += f"; {_ending(trials, crash)}"
        kind = "intermittent" if each.is_intermittent and each.kind != "raises" else each.kind
        needs_repeats = each.is_intermittent or suspects.needs_an_earlier_call(each)
        faults.append(_fault(trials, kind, rule, each.smallest, each.example, needs_repeats))
    if crash and crash.result and not culprit:
        failure = ConfirmedFailure(crash, crash.result, None)
        faults.append(_fault(trials, str(crash.wrong), _ending(trials, crash), failure, failure, needs_repeats=False))
    return faults


def _may_cause(suspect: Suspect, crash: TriedCall) -> bool:
    return suspect.kind in WRONG_DATA and (suspect.has_crashed or suspect.covers(crash.row))


def _ending(trials: Trials, crash: TriedCall) -> str:
    return f"the device failed in call {trials.tried:,}, which ended the search: {trials.space.brief(crash.point)}"


def _fault(
    trials: Trials, kind: str, rule: str, smallest: ConfirmedFailure, example: ConfirmedFailure, needs_repeats: bool
) -> FoundFault:
    hunted = trials.hunted
    causes = [example.result.message, example.assessment.cause if example.assessment else ""]
    return FoundFault(
        kind=kind,
        rule=rule,
        shape=hunted.fault_shape(smallest.point),
        judgement=smallest.assessment.judgement if smallest.assessment else None,
        cause=f"At {spell_shape(hunted.shape(example.point))}: {' '.join(filter(None, causes))}",
        call=trials.space.brief(smallest.point),
        axes=hunted.shape_axes,
        smallest=smallest.point,
        symptom=example.symptom,
        kernel=smallest.result.kernel,
        needs_repeats=needs_repeats,
        output=smallest.result.output,
    )


def _verb(suspect: Suspect) -> str:
    if suspect.kind == "precision" and suspect.smallest.point.exact:
        return "loses precision"
    return f"raises {suspect.example.result.code}".rstrip() if suspect.kind == "raises" else _VERBS[suspect.kind]


def _rule(trials: Trials, suspects: Suspects, suspect: Suspect) -> str:
    table, calls = suspects.table_for(suspect)
    rule, is_scattered = Rule.of(table, suspect.clauses), table.is_scattered(suspect.clauses)
    clauses = rule.conditions(trials.quantity)
    where = ", or where ".join(clauses[:_SHOWN_CLAUSES])
    if len(clauses) > _SHOWN_CLAUSES:
        where += f", or under {len(clauses) - _SHOWN_CLAUSES} more sets of conditions"

    what = _verb(suspect) + (" in some calls" if is_scattered or suspect.is_intermittent else "")
    text = f"{what} where {where}" if all(clauses) else f"{what}, and no shape or layout was seen to matter"
    text += f" ({rule.wrong_inside:,} of {rule.inside:,} calls)"
    if suspect.is_intermittent:
        text += ", and not every time that the same call is repeated"
    elif is_scattered:
        failing_shapes = [trials.hunted.shape(each.point) for each in compress(calls, table.wrong)]
        text += f", such as {_some_shapes(failing_shapes)}"
    if rule.wrong_outside:
        text += f"; also in {rule.wrong_outside:,} of {rule.outside:,} other calls"
    elif rule.outside:
        text += f"; {'in none of' if suspect.kind in NO_OUTPUT else 'right in all'} {rule.outside:,} other calls"
    has_other_sizes = any(len(sizes) > 1 for sizes in trials.space.sizes.values())  # or more time would add little
    if has_other_sizes and _is_a_guess(suspect, rule):
        text += ". That is too few calls to trust the rule; give the search more time"
    return text


def _is_a_guess(suspect: Suspect, rule: Rule) -> bool:
    """A crash, and a failure on ordinary data, get few experiments however long the search is."""
    if suspect.kind in FATAL:
        return False
    if suspect.kind == "precision" or (suspect.kind == "raises" and not all(suspect.clauses)):
        return rule.inside < _FEWEST_ON_A_SIDE
    sides = (rule.inside, rule.outside) if all(suspect.clauses) else (rule.inside,)
    return min(sides) < _FEWEST_ON_A_SIDE or sum(sides) < _FEWEST_FOR_A_RULE


def _some_shapes(shapes: Iterable[tuple[int, ...]]) -> str:
    """The smallest for each of the first few sizes of the last axis, since many differ only in the other axes."""
    smallest = {shape[-1]: shape for shape in sorted(shapes, reverse=True)}
    return ", ".join(spell_shape(smallest[last]) for last in sorted(smallest)[:_SHOWN_SHAPES])
