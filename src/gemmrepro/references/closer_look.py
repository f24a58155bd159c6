"""The judgement of an output that the screen has not passed. A large one is looked at in windows, the worst first."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from gemmrepro.judge import thresholds
from gemmrepro.judge.judgement import HEALTHY, SEVERITY, Element, Judgement, Where, reason
from gemmrepro.judge.places import ranges
from gemmrepro.judge.steps import covered_by
from gemmrepro.judge.wording import worded
from gemmrepro.references.as_written import with_own_roundings
from gemmrepro.references.calling import Invocation
from gemmrepro.references.findings import Conclusion, conclude
from gemmrepro.references.graph import Node, steps_to
from gemmrepro.references.inquiry import OutputInquiry
from gemmrepro.references.one_kernel import ThoroughKernel
from gemmrepro.references.operators import PRODUCTS
from gemmrepro.references.precision import Precision
from gemmrepro.references.recording import Recording, in_detail, record
from gemmrepro.references.screen import Screened, screen
from gemmrepro.references.ties import OtherChoices
from gemmrepro.references.windows import Window, windows_of


class _Look(NamedTuple):
    found: Conclusion
    inquiry: OutputInquiry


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

    def screened_thoroughly(self, key: str, out: torch.Tensor, precision: Precision) -> Screened:
        return screen([self._outputs[key]], [out], precision, ThoroughKernel)[0]

    def judgement(self, key: str, out: torch.Tensor, screened: Screened) -> Judgement:
        """Of the kernel's `out`, which stands for the reference's output of that key."""
        if in_tf32 := self._passed_in_tf32(key, out):
            return in_tf32
        node, precision = self._outputs[key], self._precision
        worst: _Look | None = None
        # Most large outputs that come here are healthy, and round more than the screen's kernel did. A sample shows
        # how, and then the screen can try the whole again.
        sample = Window().sample_around(node, screened.most_doubted())
        if sample.spans:
            look = self._look(key, self._inquiry(key, out, sample, precision), explain=False)
            if look.found.verdict in HEALTHY:
                worst, precision = look, look.inquiry.precision
                screened = self.screened_thoroughly(key, out, _precision_shown(look, self._allow))

        for window in _doubted_windows(node, screened):
            inquiry = self._inquiry(key, out, window, precision)
            if worst is None or not _accounts_for(worst.found, inquiry):
                look = self._look(key, inquiry, self._explain)
                worst = max(filter(None, (worst, look)), key=_severity)
            if worst.found.verdict == "defect":
                break
        assert worst
        return _judgement(*worst, screened)

    def _passed_in_tf32(self, key: str, out: torch.Tensor) -> Judgement | None:
        """It is cuDNN's default, and there is no choice of where to round. So if it is allowed, it needs no sample."""
        if self._precision.inputs or "tf32" not in covered_by(self._allow):
            return None
        if not any(node.kind in PRODUCTS for node in steps_to([self._outputs[key]])):
            return None
        screened = self.screened_thoroughly(key, out, replace(self._precision, uses_tf32=True))
        # A far smaller error than TF32's comes from something else.
        if screened.doubt is not None or screened.share_of_usual < thresholds.QUIETER**-2:
            return None
        judgement = Judgement("reduced-precision", "", screened.errors, basis="statistics", explanations=[["tf32"]])
        return worded(judgement, [reason("like-legal", explanations=[["tf32"]], format="fp32")])

    def _inquiry(self, key: str, out: torch.Tensor, window: Window, precision: Precision) -> OutputInquiry:
        known = {} if window.spans else self._known
        inquiry = OutputInquiry(self._outputs[key], out, precision, window, known)
        return inquiry if inquiry.loudness.passes else with_own_roundings(inquiry, self._recording.outputs[key])

    def _look(self, key: str, inquiry: OutputInquiry, explain: bool) -> _Look:
        reads_unwritten = not set(self._recording.unwritten).isdisjoint(inquiry.steps)
        if reads_unwritten and inquiry.departure.exact.isnan().any():
            return _Look(Conclusion("inconclusive", [reason("unfollowed", operator="empty", why="unwritten")]), inquiry)
        others = []
        if self._recording.chooses and not inquiry.is_quiet:
            others = [each[key] for each in self._other_choices.outputs if each[key].shape == inquiry.node.shape]
        return _Look(conclude(inquiry, self._names, self._allow, others, explain), inquiry)


def _doubted_windows(node: Node, screened: Screened) -> list[Window]:
    """The worst first. An output may be doubted only as a whole, and then it is that one alone."""
    if screened.doubt is None:
        return []
    doubts = {window: screened.doubt_in(window) for window in windows_of(node)}
    first, *others = sorted(doubts, key=doubts.__getitem__, reverse=True)
    return [first, *(window for window in others if doubts[window] > 1)]


def _precision_shown(look: _Look, allow: Collection[str]) -> Precision:
    """Of the kinds of kernel that account for the error, one that would let it pass comes first."""
    narrowings = look.found.narrowings
    allowed = [each for each in narrowings if covered_by(allow) >= set(each.steps)]
    return next((each.precision for each in (*allowed, *narrowings)), look.inquiry.precision)


def _severity(look: _Look) -> tuple[int, int]:
    """Of two that have narrow steps, the one that fewer kinds of kernel account for is the worse."""
    return SEVERITY.index(look.found.verdict), -len(look.found.narrowings)


def _accounts_for(earlier: Conclusion, inquiry: OutputInquiry) -> bool:
    if inquiry.is_quiet or not earlier.narrowings or inquiry.stray.any():
        return inquiry.is_quiet
    return inquiry.is_as_quiet_as(earlier.narrowings[0].precision)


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
