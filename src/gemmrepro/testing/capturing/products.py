"""One captured product: its verdict, and its case if it is suspect."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gemmrepro.errors import InputError
from gemmrepro.judge.judgement import Judgement, Reason, Replay
from gemmrepro.judge.passing import decide
from gemmrepro.judge.screen import judge_briefly
from gemmrepro.judge.verdict import judge
from gemmrepro.operation.formats import Array, name_of
from gemmrepro.operation.groups import without_padding
from gemmrepro.operation.operands import SIDES, Operands
from gemmrepro.operation.pytorch import in_place, to_array, unless_device_is_full
from gemmrepro.operation.tensor_problem import problem_of
from gemmrepro.simulation.architectures import STEPS
from gemmrepro.simulation.plan import parse
from gemmrepro.simulation.steps import Narrow
from gemmrepro.testing.capturing.calls import Call
from gemmrepro.testing.capturing.drafts import CaseDraft, case_name, problem_as_called
from gemmrepro.testing.checking.advice import noted
from gemmrepro.testing.checking.given import DESCRIPTIONS
from gemmrepro.testing.checking.product import fit_output, operands_of
from gemmrepro.testing.promises import torch_permits

# Where no setting of PyTorch's says anything, as on a CPU or for sparse products, its own kernels take any of these.
_STEPS_OF_STOCK_KERNELS: tuple[Narrow, ...] = ("tf32", "fp8-accumulator", "accumulator", "dequantised", "subnormals")

_Answer = TypeVar("_Answer", Judgement, Judgement | None)


@dataclass(frozen=True)
class Captured:
    module: str  # its name in the outermost module that was called; empty outside any
    call: str  # the operator, or the class of a module that has a product of its own
    shape: tuple[int, ...]  # batches, if any, then m, n and k
    dtype: str
    settings: dict[str, Any]
    judgement: Judgement
    permitted: bool | None  # False if a narrow step was found that the settings forbade
    case: Path | None = None
    backward: bool = False  # it computes a gradient of that module

    @property
    def suspect(self) -> bool:
        return decide(self.judgement.verdict, self.permitted) != "pass"

    def __str__(self) -> str:
        verdict = "forbidden reduced precision" if self.permitted is False else self.judgement.verdict
        place = spell_place(self.module, self.backward)
        head = f"{place}, {self.call} {' x '.join(map(str, self.shape))} {self.dtype}: {verdict}"
        return f"{head}\n  {self.judgement.cause}" + (f"\n  Wrote {self.case}" if self.case else "")


def spell_place(module: str, backward: bool = False) -> str:
    name = module or "(no module)"
    return f"{name} (backward)" if backward else name


def captured(call: Call, judgement: Judgement, shape: tuple[int, ...], dtype: str) -> Captured:
    permitted = judgement.permitted if judgement.verdict in ("rounding", "reduced-precision") else None
    place = call.place
    return Captured(place.module, call.name, shape, dtype, call.settings, judgement, permitted, None, place.backward)


def judge_call(call: Call, save: Callable[[CaseDraft], Path] | None) -> Captured:
    """With `save`, a suspect is written as a case."""
    operands, out = arrays_of(call, in_place)
    judgement = _judge_as_far_as_needed(call, operands, out)
    if not call.declared:
        judgement = as_a_guess(judgement, call.name)
    found = captured(call, judgement, (*out.shape, operands.a.shape[-1]), name_of(operands.a.dtype))
    if save is None or not found.suspect:
        return found
    try:
        return replace(found, case=save(_draft(call)))
    except InputError as error:
        return replace(found, judgement=noted(judgement, [Reason("no-case", {"problem": str(error)})], "python"))


def _judge_as_far_as_needed(call: Call, operands: Operands, out: Array) -> Judgement:
    """Most outputs pass where they are. The search for a plan costs the most, and only a doubtful one needs it."""
    with unless_device_is_full():
        brief = _held_to_settings(call, judge_briefly, operands, out)
        if brief and decide(brief.verdict, brief.permitted) == "pass":
            return brief
    judgement = _held_to_settings(call, partial(judge, search=False), *arrays_of(call))
    return judgement if judgement.verdict == "rounding" else judge_fully(call)


def judge_fully(call: Call) -> Judgement:
    """On the CPU, and with the search for a plan."""
    return _held_to_settings(call, judge, *arrays_of(call))


def _held_to_settings(call: Call, judge_with: Callable[..., _Answer], operands: Operands, out: Array) -> _Answer:
    promised = allowed_steps(call, operands, out)
    operands, out = without_padding(operands, out)
    if promised is not None or not call.declared:
        return judge_with(operands, out, allow=promised)
    judgement = judge_with(operands, out, allow=_STEPS_OF_STOCK_KERNELS)
    if judgement is not None and judgement.permitted:  # but no promise was made, so none was kept
        return replace(judgement, permitted=None)
    return judgement


def credible_replay(judgement: Judgement, device: str) -> Replay | None:
    """A 16-bit output hides most of its sums' last bits, so a plan can fit by chance, as a GPU's may on a CPU."""
    replay = judgement.replay
    if replay is None or not replay.decisive or (device == "cpu" and parse(replay.plan).step in STEPS):
        return None
    return replay


def as_a_guess(judgement: Judgement, module_class: str) -> Judgement:
    """A module may be meant to compute something else, which explains any error but lost or repeated terms."""
    if judgement.verdict != "defect" or "k" in judgement.where:
        return judgement
    undecided = Judgement("inconclusive", "", judgement.errors, basis=judgement.basis)
    return noted(undecided, [Reason("not-linear", {"module": module_class})], "python")


def arrays_of(call: Call, convert: Callable[[Any], Array] = to_array) -> tuple[Operands, Array]:
    tensors = {role: convert(x) for role, x in call.given.items() if role not in DESCRIPTIONS}
    operands = operands_of(tensors, {name: x for name, x in call.given.items() if name in DESCRIPTIONS})
    return operands, fit_output(operands, convert(call.out))


def allowed_steps(call: Call, operands: Operands, out: Array) -> list[Narrow] | None:
    """A module that is declared to stand in for `F.linear` is held to its promises on any device."""
    if not call.declared:
        return None
    settings = call.settings | {"device": "cuda"} if call.own_kernel else call.settings
    # A problem looks at the values of its other terms, but only at the shapes of the two matrices.
    terms = {name: np.asarray(x) for name, x in operands.tensors().items() if name not in SIDES}
    allowed = torch_permits(problem_of(operands.having(terms), name_of(out.dtype)), settings)
    return None if allowed is None else sorted(allowed)


def _draft(call: Call) -> CaseDraft:
    operands, out = arrays_of(call)
    return CaseDraft(
        name=case_name(call),
        title=f"{call.name} in {call.place.module or 'a model'}, as captured",
        problem=problem_as_called(call, operands, out),
        operands=operands,
        outputs={"captured": out},
        torch_calls={"torch": call.settings},
        subject="captured" if call.own_kernel else "torch",
    )
