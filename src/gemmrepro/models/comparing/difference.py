"""What `gemmrepro.compare` returns, and its sentences."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gemmrepro import atomic
from gemmrepro.errors import InputError
from gemmrepro.judge.judgement import HEALTHY, Judgement
from gemmrepro.models.comparing.gaps import EXACTLY
from gemmrepro.models.comparing.page import page
from gemmrepro.models.model_run import OperatorCall
from gemmrepro.models.product.judging import spell_place

# One side is called more accurate only if the other's mean error is this many times larger, as in `gemmrepro check`.
_CLEARLY_LARGER = 1.05
# The search tries hundreds of plans, and a wrong one gives a differing element's last bit about every other time.
_ENOUGH_TO_TELL_PLANS = 8
SIDES = ("left", "right")
_MOST_LINES = 8  # of any one list
_MOST_OPERATORS = 5  # in the one sentence that says what differs
_LONGEST_KERNEL = 80
_INPUTS = {"a": "left matrix", "b": "right matrix or weight", "group": "groups"}
_DOUBTS = {
    "nothing-paired": "The runs have no module, product or result in common, so nothing was compared.",
    "results-unpaired": "The results cannot be lined up. Up to there, the runs differ by no more than rounding.",
    "all-nan": "Both runs are NaN from {module} on, so their agreement shows nothing.",
    "overflow": "Only one of the runs has NaN or infinite values, first in {module}. Its format may be too narrow.",
    "not-followed": "In {module}, neither run can be followed, because of {what}. "
    "If that module has a kernel of its own, describe it in `references`.",
    "steered": "In the {side} run, Python read a value in {module} that rounding had changed, and then the runs part.",
    "too-close": "In {module} the difference can be neither put down to rounding nor told from it.",
    "undecided": "In the {side} run, {module} ({what}) could not be shown to be right for its own inputs.",
    "only-hashes": "The runs first differ in {module}. A capture has only hashes, which cannot tell rounding from a "
    "change; give `compare` two functions for that.",
}


class OutputGap(NamedTuple):
    """How far apart the outputs of one pair of products are."""

    module: str
    relative: float | None  # the difference's norm over the output's; None if only their hashes are known to differ


@dataclass(frozen=True)
class FirstDifference:
    """The first product whose outputs differ. Each pair of values is the left run's and then the right run's."""

    module: str
    call: str
    backward: bool
    position: int  # among the pairs, from 0
    differing_inputs: list[str]
    left: Judgement | None  # None if a saved capture had not judged this call, or the judge cannot read it
    right: Judgement | None
    changes: dict[str, tuple[Any, Any]]
    last_agreed: str | None  # the module of the last product whose outputs were equal
    between: tuple[list[OperatorCall], list[OperatorCall]]  # what ran from there to here
    differing_elements: int | None = None  # None if only hashes are known
    # Python code for some settings, and whether both calls gave the same bits when they were made again under each.
    tried: dict[str, bool] = field(default_factory=dict)
    _write_case: Callable[[Path], Path] | None = field(default=None, repr=False, compare=False)

    @property
    def same_inputs(self) -> bool:
        return not self.differing_inputs

    @property
    def _has_few_differences(self) -> bool:
        return self.differing_elements is not None and self.differing_elements < _ENOUGH_TO_TELL_PLANS

    @property
    def setting(self) -> str | None:
        return next((code for code, helped in self.tried.items() if helped), None)

    @property
    def more_accurate(self) -> Literal["left", "right"] | None:
        if not self.same_inputs or self.left is None or self.right is None:
            return None
        left, right = self.left.errors, self.right.errors
        if left.non_finite != right.non_finite:
            return "left" if left.non_finite < right.non_finite else "right"
        if right.mean_abs > _CLEARLY_LARGER * left.mean_abs:
            return "left"
        return "right" if left.mean_abs > _CLEARLY_LARGER * right.mean_abs else None

    def save_case(self, folder: str | Path) -> Path:
        """Writes the inputs, both outputs and both calls as a case, and returns its path."""
        if not self.same_inputs:
            raise InputError("a case has one set of inputs, and these two products had different ones")
        if self._write_case is None:
            raise InputError("a case needs tensors, which a capture does not keep; give `compare` two functions")
        return self._write_case(Path(folder))


class LayerGap(NamedTuple):
    """How far apart two runs are at one module's output. Each figure is a norm, over that of the output."""

    module: str  # empty for what the functions returned
    relative: float
    normal: float | None  # what rounding alone gives here; None if neither run could be followed this far
    exact: float | None  # what is left without rounding; None unless both could


class DifferingArgument(NamedTuple):
    kind: Literal["weight", "constant", "mask", "input"]
    name: str  # a weight's or a buffer's in the model, or else that of the operator's parameter
    values: tuple[Any, Any] | None = None  # of one that is no tensor
    relative: float | None = None  # of a tensor


class Doubt(NamedTuple):
    """Why a comparison is inconclusive."""

    code: str  # a key of `_DOUBTS`
    module: str = ""
    what: str = ""
    side: str | None = None


@dataclass(frozen=True)
class Culprit:
    module: str
    operator: str
    side: str | None = None  # the run with a defect: "left", "right" or "both"
    backward: bool = False
    judgement: Judgement | None = None  # of a defect
    argument: DifferingArgument | None = None  # for `different`, what differs, unless that is the formula
    formulas: tuple[Sequence[str], Sequence[str]] = ((), ())  # the operators that only the left or the right run has
    relative: float | None = None  # how far that moves the module's output
    _write_case: Callable[[Path], Path] | None = field(default=None, repr=False, compare=False)

    def save_case(self, folder: str | Path) -> Path:
        """Writes the faulty call as a case, and returns its path."""
        if self.judgement is None:
            raise InputError("a case holds a call that is wrong for its own inputs, and only a defect has one")
        if self._write_case is None:
            raise InputError("a case needs tensors, which a capture does not keep; give `compare` two functions")
        return self._write_case(Path(folder))


@dataclass(frozen=True)
class Difference:
    first: FirstDifference | None  # None if every pair of products agrees
    growth: list[OutputGap]  # for every pair, in the left run's order
    unpaired: tuple[list[OperatorCall], list[OperatorCall]]  # each run's products that have no partner
    not_seen: tuple[dict[str, int], dict[str, int]]  # each run's calls that may hide a product, by reason
    same_results: bool | None  # of the tensors that the functions returned; None if those cannot be lined up
    machines: tuple[dict[str, str], dict[str, str]]  # of saved captures
    verdict: Literal["identical", "rounding", "different", "defect", "inconclusive"] = "inconclusive"
    culprit: Culprit | None = None
    doubt: Doubt | None = None
    layers: list[LayerGap] = field(default_factory=list)  # in the order in which the left run finished them
    is_exact: bool = False  # for `rounding`: the runs were shown to agree in fp64, and not only to be close

    def assert_harmless(self) -> None:
        """Raises an AssertionError unless the verdict is `identical` or `rounding`."""
        __tracebackhide__ = True
        if self.verdict not in ("identical", "rounding"):
            raise AssertionError(str(self))

    def save_page(self, path: str | Path) -> Path:
        """Writes an HTML page with one plot: the difference at each module, against what rounding gives there."""
        curves: dict[str, list[float | None]] = {
            "as they ran": [x.relative for x in self.layers],
            "what rounding alone gives": [x.normal if x.relative else None for x in self.layers],
            "when both are played without rounding": [
                x.exact if x.exact and x.exact > EXACTLY else None for x in self.layers
            ],
        }
        modules, culprit = [x.module for x in self.layers], self.culprit.module if self.culprit else None
        atomic.write_bytes(
            Path(path), page(self.verdict, _answer(self), _describe(self), modules, curves, culprit).encode()
        )
        return Path(path)

    def __str__(self) -> str:
        return f"{self.summary}\n\n{_describe(self)}"

    @property
    def summary(self) -> str:
        return f"{self.verdict}. {_answer(self)}"


def _answer(difference: Difference) -> str:
    culprit, doubt = difference.culprit, difference.doubt
    if doubt:
        return _DOUBTS[doubt.code].format(module=spell_place(doubt.module), what=doubt.what, side=doubt.side)
    if culprit is None:
        if difference.verdict == "identical":
            hidden = [spell_place(x.module) for x in difference.layers if x.exact and x.exact > EXACTLY]
            caveat = f" Without rounding they would differ, first in {hidden[0]}." if hidden else ""
            return f"Every value that both runs have is equal.{caveat}"
        if difference.is_exact:
            return f"Both runs compute the same function, and no operator is wrong. {_sizes(difference)}".strip()
        close = "The runs are as close as rounding lets them be, and no operator was found wrong."
        return f"{close} {_sizes(difference)}".strip()
    place = spell_place(culprit.module, culprit.backward)
    if culprit.judgement:
        runs = "both runs" if culprit.side == "both" else f"the {culprit.side} run"
        return f"{place} ({culprit.operator}) is wrong for its own inputs in {runs}. {culprit.judgement.cause}"
    return f"In {place}, {_reason(culprit)}. {_sizes(difference)}".strip()


def _reason(culprit: Culprit) -> str:
    argument = culprit.argument
    if argument is None:
        only = [
            f"only the {side} run has {', '.join(dict.fromkeys(names))}"
            for side, names in zip(SIDES, culprit.formulas, strict=True)
            if names
        ]
        size = f", by {culprit.relative:.2g}" if culprit.relative else ""
        # A long list is mostly of harmless differences, such as the parts of an operator that the other run has whole.
        is_telling = only and sum(len(set(names)) for names in culprit.formulas) <= _MOST_OPERATORS
        return ", and ".join(only) if is_telling else f"the runs compute different things{size}"
    if argument.values:
        left, right = ("its default" if x is None else x for x in argument.values)
        # PyTorch calls the operands of its arithmetic so.
        subject = "the constant" if argument.name in ("self", "other") else f"`{argument.name}`"
        return f"{subject} of {culprit.operator} is {left} on the left and {right} on the right"
    subjects = {
        "weight": f"`{argument.name}`",
        "mask": f"the mask that {culprit.operator} takes",
        "input": f"`{argument.name}` of {culprit.operator}" if culprit.operator else "its input",
    }
    size = f" by {argument.relative:.2g}" if argument.relative else ""
    if not size and culprit.relative and argument.kind != "input":
        size = f", which moves its output by {culprit.relative:.2g}"
    return f"{subjects[argument.kind]} differs" + size


def _sizes(difference: Difference) -> str:
    """At the end of the runs."""
    if not difference.layers:
        return ""
    last = difference.layers[-1]
    sentence = f"The outputs differ by {last.relative:.2g}"
    if difference.verdict == "different" and last.exact is not None:
        sentence += f" ({last.exact:.2g} without rounding)"
    return f"{sentence}." if last.normal is None else f"{sentence}, where rounding gives about {last.normal:.2g}."


def _describe(difference: Difference) -> str:
    first = difference.first
    if first is None:
        lines = [_agreement(difference)]
    else:
        place = spell_place(first.module, first.backward)
        lines = [f"The runs first differ in {place} ({first.call}), product {first.position + 1}"]
        lines[0] += f" of the {len(difference.growth)} that both have."
        lines += _inside(first) if first.same_inputs else _outside(first)
        lines += _changes(first.changes | _machine_changes(difference))
        if first.setting:
            lines += ["The two calls give the same bits with:", *(f"  {line}" for line in first.setting.splitlines())]
        elif first.tried:
            lines.append(f"No setting that was tried ({len(first.tried)} in all) gives the two calls the same bits.")
        lines += _growth(difference.growth[first.position :])
    return "\n".join([*lines, *_gaps_in_coverage(difference)])


def _agreement(difference: Difference) -> str:
    count = len(difference.growth)
    few = {0: "No product could be compared.", 1: "The one product that both runs have agrees."}
    sentence = few.get(count, f"All {count} products that both runs have agree.")
    if difference.same_results is None or (difference.doubt and difference.doubt.code == "all-nan"):
        return sentence
    if difference.same_results:
        return f"{sentence} The results are equal."
    return f"{sentence} The results differ, so the runs part outside these products."


def _inside(first: FirstDifference) -> list[str]:
    lines = [f"Its inputs were equal. {_blame(first)}"]
    plans = first.changes.get("plan", (None, None))
    for side, judgement, plan in zip(SIDES, (first.left, first.right), plans, strict=True):
        if judgement:
            lines.append(f"  {side}: {judgement.verdict}, mean error {judgement.errors.mean_abs:.3g}")
            replay = judgement.replay
            if replay and replay.plan == plan and judgement.verdict == "rounding":  # it changed, and has no rival
                lines.append(f"    {replay.description}")
            else:
                lines.append(f"    {judgement.cause}")
    if "plan" in first.changes and first._has_few_differences:
        lines.append(
            f"Too few elements differ ({first.differing_elements}) to be sure of these plans; others may fit too."
        )
    return lines


def _blame(first: FirstDifference) -> str:
    if first.left is None or first.right is None:
        return "It was not judged in both runs."
    verdicts = dict(zip(SIDES, (first.left.verdict, first.right.verdict), strict=True))
    wrong = [side for side in SIDES if verdicts[side] == "defect"]
    if wrong:
        return "Both sides are wrong." if len(wrong) == 2 else f"The {wrong[0]} side is wrong."
    if doubtful := [side for side in SIDES if verdicts[side] not in HEALTHY]:
        return f"The evidence cannot tell whether the {' or the '.join(doubtful)} side is wrong."
    if first.more_accurate:
        return f"Neither side is wrong, and the {first.more_accurate} one is the more accurate."
    return "Neither side is wrong, and they are about as accurate."


def _outside(first: FirstDifference) -> list[str]:
    inputs = ", ".join(_INPUTS.get(role, role) for role in first.differing_inputs)
    lines = [f"Its inputs already differed ({inputs}), so the runs part outside any product that was compared."]
    for side, judgement in zip(SIDES, (first.left, first.right), strict=True):
        if judgement and judgement.verdict not in HEALTHY:
            lines.append(f"On its own inputs, the {side} side is also {judgement.verdict}. {judgement.cause}")
    if first.last_agreed is None:
        lines.append("No earlier product agreed, so check that both runs get the same samples and weights.")
    else:
        lines.append(f"The last product that agreed is in {spell_place(first.last_agreed)}.")
    when = "Before it" if first.last_agreed is None else "Since then"
    left, right = map(_operators, first.between)
    if left == right:
        return [*lines, f"{when}, both had these operators:", *left] if left else lines
    for side, ran in zip(SIDES, (left, right), strict=True):
        lines += [f"{when}, the {side} run had these operators:", *(ran or ["  none that could be seen"])]
    return lines


def _operators(ran: Sequence[OperatorCall]) -> list[str]:
    """A line for each module in turn, with each of its operators once."""
    lines = [
        f"  {spell_place(module)}: {', '.join(dict.fromkeys(x.operator for x in group))}"
        for module, group in groupby(ran, key=lambda x: x.module)
    ]
    if len(lines) > _MOST_LINES:
        return [f"  ... and {len(lines) - _MOST_LINES} earlier lines", *lines[-_MOST_LINES:]]
    return lines


def _machine_changes(difference: Difference) -> dict[str, tuple[Any, Any]]:
    left, right = difference.machines
    return {name: (left.get(name), right.get(name)) for name in left | right if left.get(name) != right.get(name)}


def _changes(changes: dict[str, tuple[Any, Any]]) -> list[str]:
    lines = [f"  {name}: {_value(name, left)} -> {_value(name, right)}" for name, (left, right) in changes.items()]
    return ["What changed from left to right:", *lines] if lines else []


def _value(name: str, value: Any) -> str:
    if name == "shape":
        return " x ".join(map(str, value))
    if name == "kernels":
        return spell_kernels(value)
    if isinstance(value, list):
        return ", ".join(value) or "none"
    return "not given" if value is None else str(value)


def spell_kernels(kernels: Sequence[str]) -> str:
    """Without the template arguments and parameters, which run to hundreds of characters."""
    return " + ".join(name.removeprefix("void ").partition("(")[0][:_LONGEST_KERNEL] for name in kernels)


def _growth(gaps: Sequence[OutputGap]) -> list[str]:
    if any(gap.relative is None for gap in gaps):
        return [f"From there on, {sum(gap.relative != 0 for gap in gaps)} of {len(gaps)} products differ."]
    layers = [(layer, max(x.relative or 0 for x in group)) for layer, group in groupby(gaps[1:], key=_layer)]
    if len(layers) > _MOST_LINES:
        layers = [layers[i * (len(layers) - 1) // (_MOST_LINES - 1)] for i in range(_MOST_LINES)]
    rows = [(gaps[0].module, gaps[0].relative), *layers]
    lines = [f"  {relative:9.2e}  {spell_place(layer)}" for layer, relative in rows]
    return ["The difference relative to the output, there and at its largest in later layers:", *lines]


def _layer(gap: OutputGap) -> str:
    """A module's name up to its first number, such as `model.layers.3`."""
    parts = gap.module.split(".")
    end = next((i + 1 for i, part in enumerate(parts) if part.isdigit()), len(parts))
    return ".".join(parts[:end])


def _gaps_in_coverage(difference: Difference) -> list[str]:
    lines = []
    for side, unpaired in zip(SIDES, difference.unpaired, strict=True):
        if unpaired:
            counts = Counter(x.operator for x in unpaired)
            calls = ", ".join(f"{count} {name}" for name, count in counts.items())
            start = spell_place(unpaired[0].module)
            lines.append(f"Not compared: products that only the {side} run has ({calls}), the first in {start}")
    left, right = difference.not_seen
    for reason in left | right:
        lines.append(f"Not compared: {reason} (calls: {left.get(reason, 0)} left, {right.get(reason, 0)} right)")
    return lines
