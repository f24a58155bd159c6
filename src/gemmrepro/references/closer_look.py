"""The judgement of an output that the screen has not passed. A large one is looked at in windows, the worst first."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from gemmrepro.judge.judgement import HEALTHY, SEVERITY, Element, Judgement, Where, reason
from gemmrepro.judge.places import ranges
from gemmrepro.judge.wording import worded
from gemmrepro.references.as_written import with_own_roundings
from gemmrepro.references.calling import Invocation
from gemmrepro.references.findings import Conclusion, conclude
from gemmrepro.references.graph import Node
from gemmrepro.references.inquiry import OutputInquiry
from gemmrepro.references.precision import Precision
from gemmrepro.references.recording import Recording, in_detail, record
from gemmrepro.references.screen import Screened
from gemmrepro.references.ties import OtherChoices
from gemmrepro.references.windows import Window, windows_of


class CloserLook:
    def __init__(
        self, invocation: Invocation, recording: Recording, precision: Precision, allow: Collection[str], explain: bool
    ) -> None:
        self._invocation, self._recording, self._precision = invocation, recording, precision
        self._allow, self._explain = allow, explain
        self._known: dict[Node, Any] = {}  # exact values, which the outputs share

    @cached_property
    def _outputs(self) -> dict[str, Node]:
        return in_detail(self._recording.outputs)

    @cached_property
    def _names(self) -> dict[Node, str]:
        names = {leaf: self._invocation.name_of(tensor) for leaf, tensor in self._recording.leaves.items()}
        return {leaf: name for leaf, name in names.items() if name}

    @cached_property
    def _other_choices(self) -> OtherChoices:
        return OtherChoices(lambda chooser: record(self._invocation.of_reference(), chooser), self._precision)

    def judgement(self, key: str, out: torch.Tensor, screened: Screened) -> Judgement:
        """Of the kernel's `out`, which stands for the reference's output of that key."""
        first, *others = sorted(windows_of(self._outputs[key]), key=screened.doubt_in, reverse=True)
        inquiry = self._inquiry(key, out, first)
        found = self._conclusion(key, inquiry)
        for window in others:
            if found.verdict == "defect" or screened.doubt_in(window) <= 1:
                break
            other = self._inquiry(key, out, window)
            if not _accounts_for(found, other):
                worse = self._conclusion(key, other)
                if _severity(worse) > _severity(found):
                    found, inquiry = worse, other
        return _judgement(found, inquiry, screened)

    def _inquiry(self, key: str, out: torch.Tensor, window: Window) -> OutputInquiry:
        known = {} if window.spans else self._known
        inquiry = OutputInquiry(self._outputs[key], out, self._precision, window, known)
        return inquiry if inquiry.loudness.passes else with_own_roundings(inquiry, self._recording.outputs[key])

    def _conclusion(self, key: str, inquiry: OutputInquiry) -> Conclusion:
        reads_unwritten = not set(self._recording.unwritten).isdisjoint(inquiry.steps)
        if reads_unwritten and inquiry.departure.exact.isnan().any():
            return Conclusion("inconclusive", [reason("unfollowed", operator="empty", why="unwritten")])
        others = []
        if self._recording.chooses and not inquiry.is_quiet:
            others = [each[key] for each in self._other_choices.outputs if each[key].shape == inquiry.node.shape]
        return conclude(inquiry, self._names, self._allow, others, self._explain)


def _severity(found: Conclusion) -> tuple[int, int]:
    """Of two that have narrow steps, the one that fewer kinds of kernel account for is the worse."""
    return SEVERITY.index(found.verdict), -len(found.narrowings)


def _accounts_for(earlier: Conclusion, inquiry: OutputInquiry) -> bool:
    if inquiry.is_quiet or not earlier.narrowings or inquiry.stray.any():
        return inquiry.is_quiet
    return inquiry.yardstick_of(earlier.narrowings[0].precision).loudness(inquiry.departure).passes


def _judgement(found: Conclusion, inquiry: OutputInquiry, screened: Screened) -> Judgement:
    departure, place = inquiry.departure, inquiry.worst_place()
    values = departure.out, departure.exact, inquiry.yardstick.allowed(departure)
    index = inquiry.window.index_in_whole(departure.index_of(place))
    element = Element(index, *(float(each.flatten()[place]) for each in values))
    judgement = Judgement(found.verdict, "", screened.errors, element=element, basis="statistics")
    if found.verdict in HEALTHY:
        return worded(replace(judgement, explanations=found.explanations), found.reasons)

    wrong, reasons = _wrong_elements(found, inquiry, screened), found.reasons
    where: Where = {}
    if wrong.any():
        where = {f"axis {axis}": _ranges_along(wrong, axis) for axis in range(wrong.ndim)}
        reasons = [*reasons, reason("elements", count=int(wrong.sum()), shape=list(wrong.shape), where=dict(where))]
    where |= {key: each.fields[key] for each in found.reasons for key in ("queries", "keys") if key in each.fields}
    return worded(replace(judgement, where=where), reasons)


def _ranges_along(wrong: torch.Tensor, axis: int) -> list[list[int]]:
    return ranges(wrong.movedim(axis, 0).reshape(wrong.shape[axis], -1).any(1).cpu().numpy())


def _wrong_elements(found: Conclusion, inquiry: OutputInquiry, screened: Screened) -> torch.Tensor:
    """In the output's shape. A change that gives the output says which they are, also where they are off by little."""
    departure, yardstick = inquiry.departure, inquiry.yardstick
    marks = yardstick.marks(departure)
    if found.cause and (len(found.reasons) == 1 or not marks.any()):
        changed = found.cause.departure.exact
        changed = changed if changed.shape == departure.exact.shape else inquiry.value_of(found.cause.node)
        marks |= ((changed - departure.exact).abs() > yardstick.least_deviation) & departure.misrounded
    if not inquiry.window.spans or screened.wrong is None:
        return departure.shaped(marks)
    wrong = screened.wrong.clone()
    inquiry.window.of_tensor(wrong).copy_(departure.shaped(marks))
    return wrong
