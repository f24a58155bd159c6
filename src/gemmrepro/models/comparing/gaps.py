"""Pairs the observations of two runs, and tells for each pair whether rounding accounts for its difference."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import torch

from gemmrepro.models.comparing.constants import Constants, module_of
from gemmrepro.models.comparing.exact_run import ExactRun, exact_module
from gemmrepro.models.comparing.lining_up import Cut, in_chunks, line_up, mean_gap
from gemmrepro.models.comparing.trace import Loss, Observation, Trace
from gemmrepro.models.separation import USUAL_ROUNDING, Separation, distance, separation

# Rounding in fp64 stays far below this at any depth, and what fp32 can show lies far above it.
EXACTLY = 1e-10
# A value may cancel altogether, as the gradient of a bias before a norm does. All that fp64 then gives is its own
# error, which is 2^-29 of fp32's. So a difference below this share of the runs' errors is none.
_OF_FP64 = 2.0**-24
# Where exact values cannot decide, up to so many times the normal difference passes, and twice that is a change.
# Healthy kernels, merged adapters and folded norms in real models were measured to reach 1.5.
_TIMES_NORMAL = 3
_NO_EVIDENCE = 0.5  # a limit of this size would pass unrelated values
# A kernel of unknown make may use TF32 or approximate functions for fp32, so no smaller difference is held against it.
_LEAST_CHANGE_OF_A_KERNEL = 2.0**-10

Outcome = Literal["same", "close", "changed", "unknown"]  # "close": within rounding, where no exact values tell more
Calls = tuple[list[Observation], list[Observation]]  # of one value, in the left run and in the right


@dataclass(frozen=True)
class PairGap:
    left: Observation
    right: Observation
    outcome: Outcome
    actual: float  # the norm of the difference between the runs, over the value's
    exact: float | None  # the same without rounding
    normal: float | None  # what rounding alone gives here
    is_all_nan: bool
    losses: tuple[Loss | None, Loss | None]  # why either run has no exact value here


class _Values(NamedTuple):
    observation: Observation
    loss: Loss | None  # why it has only the actual value
    actual: torch.Tensor
    exact: torch.Tensor | None = None
    disturbed: torch.Tensor | None = None  # the exact value, if the constants that only this run has are rounded
    narrower: torch.Tensor | None = None  # what it would be in the other run's format, if that is narrower

    def cut_from(self, calls: Sequence["_Values"], cut: Cut) -> "_Values":
        """With each kind of value that all those calls have, cut down to what the other run has."""
        kinds = {name: [getattr(each, name) for each in calls] for name in ("actual", "exact", "disturbed", "narrower")}
        parts = {name: cut(values) for name, values in kinds.items() if all(x is not None for x in values)}
        return _Values(self.observation, next((each.loss for each in calls if each.loss), None), **parts)


class GapMeter:
    def __init__(self, traces: Sequence[Trace], constants: Constants, samples: Sequence[int] | None) -> None:
        self._traces, self._constants, self._samples = traces, constants, samples
        self._store = traces[0].store
        self._changed = {module_of(block.name) for block in constants.changed}
        self._formats = [trace.narrowest for trace in traces]
        self._unit = max(torch.finfo(dtype).eps / 2 for dtype in self._formats)
        self._runs: list[dict[str, ExactRun]] = [{}, {}]  # for each side, by the field of `_Values` that it gives
        self._doubted = [0, 0]  # the bits of each side's observations that rounding has not accounted for

    def gaps(self, products: Iterable[tuple[Observation, Observation]], with_exact_values: bool) -> list[PairGap]:
        """In the order of the left run. `products` are further pairs, from code that has no modules."""
        pairs = sorted([*self._by_name(), *(([x], [y]) for x, y in products)], key=lambda pair: pair[0][-1].bit)
        if with_exact_values:
            self._runs = [self._runs_of(side, [each for pair in pairs for each in pair[side]]) for side in (0, 1)]
        found: list[PairGap] = []
        known: dict[Hashable, PairGap] = {}  # one module's output is as a rule the next one's input
        for left, right in pairs:
            key = tuple((each.tensor, each.actual.content.hash) for each in (*left, *right))
            if key in known:
                new = [self._repeated(known[key], *left, *right)]
            else:
                new = list(self._of_calls((left, right)))
                known |= {key: new[0]} if len(left) == len(right) == len(new) == 1 else {}
            for gap in (gap for gap in new if gap.outcome in ("changed", "unknown") and not all(gap.losses)):
                self._doubted = [self._doubted[0] | gap.left.bit, self._doubted[1] | gap.right.bit]
            found += new
        return sorted(found, key=lambda gap: (gap.left.bit, gap.right.bit))

    def _runs_of(self, side: int, wanted: list[Observation]) -> dict[str, ExactRun]:
        trace, other_format = self._traces[side], self._formats[1 - side]
        runs = {"exact": ExactRun(trace, self._constants, wanted)}
        if not self._constants.derived.isdisjoint(trace.constants):
            runs["disturbed"] = ExactRun(trace, self._constants, wanted, disturbed=True)
        if self._traces[1 - side].has_losses and torch.finfo(self._formats[side]).eps / 2 < self._unit:
            runs["narrower"] = ExactRun(trace, self._constants, wanted, rounds_to=other_format)
        return runs

    def _by_name(self) -> Iterator[Calls]:
        """Call by call if both runs have the same calls. Otherwise a value may lie in any call of the other run."""
        groups: dict[tuple[str, str], Calls] = defaultdict(lambda: ([], []))
        for side, trace in enumerate(self._traces):
            for each in trace.observations:
                if each.name is not None and (each.kind, each.name) not in self._constants.folded_away:
                    groups[each.kind, each.name][side].append(each)
        for left, right in groups.values():
            if [x.tensor.shape for x in left] == [x.tensor.shape for x in right]:
                yield from (([x], [y]) for x, y in zip(left, right, strict=True))
            elif left and right:
                yield left, right

    def _repeated(self, gap: PairGap, *observations: Observation) -> PairGap:
        for runs, observation in zip(self._runs, observations, strict=True):
            for run in runs.values():
                run.skip(observation)
        return replace(gap, left=observations[0], right=observations[1])

    def _of_calls(self, calls: Calls) -> Iterator[PairGap]:
        """Each value of the run that has fewer is looked for in the other."""
        sizes = [(sum(each.actual.like.numel() for each in side), -len(side)) for side in calls]
        small = int(sizes[1] < sizes[0])
        ours, theirs = calls[small], calls[1 - small]
        device = next((x.actual.device for x in (ours[0], theirs[0]) if x.actual.device.type != "cpu"), "cpu")
        others = [self._values(1 - small, each, device, must_last=len(theirs) > 1) for each in theirs]
        cuts = in_chunks(*([each.tensor.shape for each in side] for side in (ours, theirs)))
        for index, observation in enumerate(ours):
            own, partner = self._values(small, observation, device, must_last=False), min(index, len(theirs) - 1)
            basis = attrgetter("exact" if all(each.exact is not None for each in (own, *others)) else "actual")
            cut = cuts[index] if cuts else line_up(basis(own), [*map(basis, others)], partner, self._samples, EXACTLY)
            if cut:
                other = others[partner].cut_from(others, cut)
                yield self._measured([other, own] if small else [own, other])

    def _values(self, side: int, observation: Observation, device: torch.device | str, must_last: bool) -> _Values:
        actual = self._store.load(observation.actual, device)
        played: dict[str, Any] = {name: run.value_of(observation) for name, run in self._runs[side].items()}
        if loss := next((each for each in played.values() if isinstance(each, Loss)), None):
            return _Values(observation, loss, actual)
        return _Values(observation, None, actual, **{name: x.to(device, copy=must_last) for name, x in played.items()})

    def _measured(self, values: Sequence[_Values]) -> PairGap:
        ours, theirs = values
        left, right, losses = ours.observation, theirs.observation, (ours.loss, theirs.loss)
        between, exact = separation(ours.actual, theirs.actual), None
        errors = {side: separation(x.actual, x.exact) for side, x in enumerate(values) if x.exact is not None}
        normal = math.hypot(*(each.relative for each in errors.values())) if errors else None
        outcome: Outcome = "unknown" if between.relative else "close"
        if ours.exact is not None and theirs.exact is not None:
            found = separation(ours.exact, theirs.exact)
            exact, outcome = found.relative, _by_exact_values(found.mean_relative, values)
            if not found.unlike and found.absolute < _OF_FP64 * min(each.absolute for each in errors.values()):
                exact, outcome = 0.0, "same"
        elif between.relative and left.kind == "output" and left.name in self._changed:
            outcome = "changed"
        elif errors:
            (side,) = errors
            error, narrower, own = errors[side].relative, values[side].narrower, values[side].exact
            normal = math.hypot(error, error if narrower is None or own is None else distance(narrower, own))
            outcome = self._with_one_lost(side, values)
        elif all(losses):  # from equal values on, whatever else differs is a change
            self._go_on(values, ours.actual, sides=(0, 1))
        is_all_nan = not between.finite and not between.unlike
        return PairGap(left, right, outcome, between.relative, exact, normal, is_all_nan, losses)

    def _with_one_lost(self, side: int, values: Sequence[_Values]) -> Outcome:
        """The run on that side was followed, and shows what rounding does here.

        If the other run is within that, it goes on from the same exact value, so that what follows is compared exactly.
        """
        known, lost, actual = values[side], values[1 - side].observation, values[1 - side].actual
        assert known.exact is not None
        if not actual.is_floating_point():  # a choice, which rounding may have changed
            outcome: Outcome = "unknown" if mean_gap(actual, known.actual) else "close"
        else:
            usual = known.actual if known.narrower is None else known.narrower
            on_equal_inputs = self._on_equal_inputs(side, known, lost)
            own, target = on_equal_inputs or (separation(usual, known.exact), known.exact)
            other, peak = separation(actual, target), float(target.abs().nan_to_num(0, 0).max()) or math.inf
            on_average = other.mean_relative, max(USUAL_ROUNDING * self._unit, own.mean_relative)
            at_worst = other.largest / peak, max(self._unit, own.largest / peak)  # for a few wrong elements
            outcomes = [_within(*each, _LEAST_CHANGE_OF_A_KERNEL) for each in (on_average, at_worst)]
            outcome = max(outcomes, key=("close", "unknown", "changed").index)
        if outcome == "close":
            self._go_on(values, known.exact, sides=[1 - side])
        return outcome

    def _go_on(self, values: Sequence[_Values], value: torch.Tensor, sides: Sequence[int]) -> None:
        """Not after a doubt, which would then seem to have been undone."""
        observed = [each.observation for each in values]
        is_doubted = any(each.sources & bits for each, bits in zip(observed, self._doubted, strict=True))
        if not is_doubted and all(observed[side].tensor.shape == value.shape for side in sides):
            for side in sides:
                for run in self._runs[side].values():
                    run.go_on_from(observed[side], value)

    def _on_equal_inputs(self, side: int, known: _Values, lost: Observation) -> tuple[Separation, torch.Tensor] | None:
        """The followed module's error on its own input, and its exact output for the other run's input.

        So no earlier rounding hides a mistake. None unless the module takes one tensor, of one shape in both runs.
        """
        followed = known.observation
        if not followed.input or not lost.input or followed.input.tensor.shape != lost.input.tensor.shape:
            return None
        if not known.actual.shape == followed.tensor.shape == lost.tensor.shape or self._samples:
            return None
        module = partial(exact_module, self._traces[side], self._constants, followed)
        ours, theirs = (self._store.load(each.actual, followed.actual.device) for each in (followed.input, lost.input))
        usual = known.actual if known.narrower is None else module(ours, self._formats[1 - side])
        exact, target = module(ours), module(theirs)
        if usual is None or exact is None or target is None:
            return None
        return separation(usual, exact), target


def _by_exact_values(gap: float, values: Sequence[_Values]) -> Outcome:
    if gap <= EXACTLY:
        return "same"
    leeway = sum(mean_gap(x.exact, x.disturbed) for x in values if x.exact is not None and x.disturbed is not None)
    return _within(gap, leeway)


def _within(gap: float, normal: float, least_change: float = 0) -> Outcome:
    limit = _TIMES_NORMAL * normal
    if gap > max(2 * limit, least_change):
        return "changed"
    return "close" if gap <= limit < _NO_EVIDENCE else "unknown"


def lasting(gaps: Sequence[PairGap]) -> list[PairGap]:
    """Those that rounding does not account for, and that matter.

    A difference does not matter if something that was computed from it is the same again. The rotary tables of a
    sequence that is padded on the left differ so, and the attention that uses them does not.
    """
    doubtful = [gap for gap in gaps if gap.outcome in ("changed", "unknown")]
    to_same, to_close = (_sources([gap for gap in gaps if gap.outcome == outcome]) for outcome in ("same", "close"))

    def is_undone(gap: PairGap) -> bool:
        # Two products are paired by their order, and may be other things altogether.
        is_unrelated = None in (gap.left.name, gap.right.name) and gap.actual > _NO_EVIDENCE
        followed = [(side, each) for side, each in enumerate((gap.left, gap.right)) if not gap.losses[side]]
        masks = [same | close * is_unrelated for same, close in zip(to_same, to_close, strict=True)]
        return bool(followed) and all(each.bit & masks[side] for side, each in followed)

    return [gap for gap in doubtful if not is_undone(gap)]


def _sources(gaps: Sequence[PairGap]) -> tuple[int, int]:
    left = right = 0
    for gap in gaps:
        left, right = left | gap.left.sources, right | gap.right.sources
    return left, right
