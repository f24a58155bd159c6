"""One captured product: the call that it is, its verdict, and its case if it is suspect."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gemmrepro.checking.advice import noted
from gemmrepro.checking.given import DESCRIPTIONS
from gemmrepro.checking.product import fit_output, operands_of
from gemmrepro.core.formats import Array, name_of
from gemmrepro.core.pytorch import in_place, to_array, unless_device_is_full
from gemmrepro.judge.judgement import HEALTHY, Judgement, Reason, Replay
from gemmrepro.judge.passing import decide
from gemmrepro.judge.steps import Narrow
from gemmrepro.models.product.blas_threads import blas_threads_for
from gemmrepro.models.seen import SeenProduct, right_matrix
from gemmrepro.products.call import Problem, problem_of, storage_of
from gemmrepro.products.case_draft import CaseDraft
from gemmrepro.products.groups import without_padding
from gemmrepro.products.operands import SIDES, Operands
from gemmrepro.products.operation import PRODUCT
from gemmrepro.products.promises import torch_permits
from gemmrepro.products.simulation.architectures import STEPS
from gemmrepro.products.simulation.plan import parse

# Where no setting of PyTorch's says anything, as on a CPU or for sparse products, its own kernels take any of these.
_STEPS_OF_STOCK_KERNELS: tuple[Narrow, ...] = ("tf32", "fp8-accumulator", "accumulator", "dequantised", "subnormals")
_LONGEST_NAME = 100  # characters of a case's name. The end of a module's name says the most, so that is kept.

_Answer = TypeVar("_Answer", Judgement, Judgement | None)


@dataclass(frozen=True)
class Captured:
    module: str  # its name in the outermost module that was called; empty outside any
    call: str  # the operator, or the class of a module that has a product of its own
    shape: tuple[int, ...]  # of a product: batches, if any, then m, n and k. Of any other call: its output's
    dtype: str
    settings: dict[str, Any]
    judgement: Judgement
    backward: bool  # it computes a gradient of that module
    case: Path | None = None

    @classmethod
    def of(cls, seen: SeenProduct, judgement: Judgement, shape: tuple[int, ...], dtype: str) -> "Captured":
        return cls(seen.place.module, seen.name, shape, dtype, seen.settings, judgement, seen.place.backward)

    @property
    def permitted(self) -> bool | None:
        """False if a narrow step was found that the settings forbade."""
        return self.judgement.permitted if self.judgement.verdict in HEALTHY else None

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


def call_of(seen: SeenProduct, convert: Callable[[Any], Array] = to_array) -> tuple[Problem, Array]:
    """The call with its values, and its output."""
    tensors = {role: convert(x) for role, x in seen.given.items() if role not in DESCRIPTIONS}
    operands = operands_of(tensors, {name: x for name, x in seen.given.items() if name in DESCRIPTIONS})
    return _described(operands, fit_output(operands, convert(seen.out)))


def _described(operands: Operands, out: Array) -> tuple[Problem, Array]:
    # The description depends on the values of the other terms, but only on the shapes of the two matrices.
    terms = {name: np.asarray(x) for name, x in operands.tensors().items() if name not in SIDES}
    return problem_of(operands.having(terms), name_of(out.dtype)).with_values(operands.tensors()), out


def judge_call(seen: SeenProduct) -> Captured:
    call, out = call_of(seen, in_place)
    with blas_threads_for(seen):
        judgement = _judge_as_far_as_needed(seen, call, out)
    if not seen.declared:
        judgement = as_a_guess(judgement, seen.name)
    return Captured.of(seen, judgement, (*out.shape, call.k), call.dtype)


def _judge_as_far_as_needed(seen: SeenProduct, call: Problem, out: Array) -> Judgement:
    """Most outputs pass where they are. The search for a plan costs the most, and only a doubtful one needs it."""
    with unless_device_is_full():
        brief = _held_to_settings(PRODUCT.screen, seen, call, out)
        if brief and decide(brief.verdict, brief.permitted) == "pass":
            return brief
    judgement = _held_to_settings(partial(PRODUCT.judge, search=False), seen, *call_of(seen))
    return judgement if judgement.verdict == "rounding" else judge_fully(seen)


def judge_fully(seen: SeenProduct) -> Judgement:
    """On the CPU, and with the search for a plan."""
    return _held_to_settings(PRODUCT.judge, seen, *call_of(seen))


def _held_to_settings(judge: Callable[..., _Answer], seen: SeenProduct, call: Problem, out: Array) -> _Answer:
    promised = allowed_steps(seen, call)
    if call.group_ends is not None:
        call, out = _described(*without_padding(call.operands(), out))
    if promised is not None or not seen.declared:
        return judge(call, out, allow=promised)
    judgement = judge(call, out, allow=_STEPS_OF_STOCK_KERNELS)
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


def allowed_steps(seen: SeenProduct, call: Problem) -> list[Narrow] | None:
    """A module that is declared to stand in for `F.linear` is held to its promises on any device."""
    if not seen.declared:
        return None
    settings = seen.settings | {"device": "cuda"} if seen.own_kernel else seen.settings
    allowed = torch_permits(call, settings)
    if allowed is not None and seen.name.startswith("addmv"):  # it takes alpha and beta in the tensors' format
        allowed |= {"scalars"}
    return None if allowed is None else sorted(allowed)


def case_name(module: str, call: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "-", f"{module} {call}")
    return name[-_LONGEST_NAME:].strip("-")


def with_storage(seen: SeenProduct, call: Problem) -> Problem:
    """With its matrices lying in memory as they did, since libraries choose a kernel by that."""
    # How packed tensors lay says nothing of the unpacked ones that a case holds.
    is_packed = "packing" in seen.given or call.format_of("b") == "e2m1"
    a, b = (call.values["a"], call.values["b"]) if is_packed else (seen.given["a"], right_matrix(seen.given))
    return replace(call, a=storage_of(a), b=storage_of(b)).with_values(call.values)


def draft_of(seen: SeenProduct) -> CaseDraft:
    call, out = call_of(seen)
    return CaseDraft(
        file_name=f"{case_name(seen.place.module, seen.name)}.yaml",
        title=f"{seen.name} in {seen.place.module or 'a model'}, as captured",
        call=with_storage(seen, call),
        outputs={"captured": out},
        implementations={"torch": {"backend": "torch", **seen.settings}},
        fields={"symptom": {"of": "captured" if seen.own_kernel else "torch"}},
    )
