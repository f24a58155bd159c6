"""Why the outputs of two products differ: the verdict on each, what changed, and what makes them agree."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gemmrepro.errors import InputError
from gemmrepro.judge.judgement import HEALTHY, Judgement
from gemmrepro.models.comparing.difference import FirstDifference
from gemmrepro.models.comparing.overlap import Aligner, ComparedSide, Overlap, side_of
from gemmrepro.models.comparing.store import KeptTensor, TensorStore, as_it_lay
from gemmrepro.models.model_run import HashedProduct
from gemmrepro.models.product.flags import remedies_for
from gemmrepro.models.product.judging import as_a_guess, call_of, case_name, credible_replay, judge_fully, with_storage
from gemmrepro.models.seen import Arguments, SeenProduct
from gemmrepro.models.separation import distance
from gemmrepro.products.case_draft import CaseDraft, WriteDraft
from gemmrepro.products.operands import SIDES
from gemmrepro.products.simulation.plan import parse

# With only these terms, some rows and columns of a product are a product too. Blocks and packings cannot be cut so.
_PLAIN_TERMS = {"a", "b", "out", "bias", "c", "alpha", "beta", "activation"}


class LoadedPair:
    def __init__(
        self, store: TensorStore, left: SeenProduct, right: SeenProduct, aligner: Aligner, enough: float
    ) -> None:
        self._kept = left, right
        device = left.out.device if left.out.device == right.out.device else "cpu"
        self._loaded: list[Arguments] = [
            {
                role: store.load(x, device) if isinstance(x, KeptTensor) else x
                for role, x in (call.given | {"out": call.out}).items()
            }
            for call in self._kept
        ]
        sides = [side_of(_with_broadcast_b(*each)) for each in zip(self._loaded, self._kept, strict=True)]
        self.overlap = aligner.overlap(sides[0], sides[1], enough)

    def explained(
        self, first: FirstDifference, left: HashedProduct, right: HashedProduct, write_draft: WriteDraft
    ) -> FirstDifference:
        first = replace(
            first,
            differing_inputs=self.overlap.differing_inputs(),
            differing_elements=self.overlap.differing_elements(),
        )
        calls = self._common_calls()
        # The search for each side's plan is slow, and explains nothing if the inputs differed.
        if first.same_inputs or not (left.judgement and right.judgement):
            judgements = _judgements(calls)
            left, right = replace(left, judgement=judgements[0]), replace(right, judgement=judgements[1])
        changes = changes_of(left, right, first.same_inputs)
        if first._has_few_differences:
            changes.pop("parts of K", None)
        first = replace(first, left=left.judgement, right=right.judgement, changes=changes)
        if not first.same_inputs:
            return first
        write_case = partial(_write_case, write_draft, calls, (left, right))
        return replace(first, tried=self._try_settings(), _write_case=write_case)

    def _common_calls(self) -> list[SeenProduct]:
        """Without the further rows where they can be left out."""
        calls = []
        for kept, loaded, common in zip(self._kept, self._loaded, self.overlap.common(), strict=True):
            if common.terms.keys() <= _PLAIN_TERMS:
                terms = dict(common.with_rank(2).terms if common.has_rows_only else common.terms)
            else:
                terms = dict(loaded)
            # A weight may still be the model's own, which can change before a case is written.
            terms = {role: x.clone() if isinstance(x, torch.Tensor) else x for role, x in terms.items()}
            for role in terms.keys() & kept.given.keys() & {"a", "b"}:
                terms[role] = _in_its_order(terms[role], kept.given[role])
            calls.append(replace(kept, out=terms.pop("out"), given=terms))
        return calls

    def _try_settings(self) -> dict[str, bool]:
        """Both calls are made again, and the trial counts only if that first gives each run's own bits."""
        left, right = self._kept
        is_stock = all(call.given.keys() <= {"a", "b", "bias"} and not call.own_kernel for call in self._kept)
        if not is_stock or left.settings != right.settings or left.given["a"].like.dtype != right.given["a"].like.dtype:
            return {}
        operands = [
            {role: as_it_lay(loaded[role], kept, kept.device) for role, kept in call.given.items()}
            for call, loaded in zip(self._kept, self._loaded, strict=True)
        ]
        if any(distance(_multiply(**x), loaded["out"]) for x, loaded in zip(operands, self._loaded, strict=True)):
            return {}
        tried = {}
        for remedy in remedies_for(operands[0]["a"]):
            with remedy.applied():
                outputs = [_multiply(**x) for x in operands]
            tried[remedy.code] = _with_outputs(self.overlap, outputs).distance("out") == 0
            if tried[remedy.code]:
                break
        return tried


def _with_broadcast_b(loaded: Arguments, call: SeenProduct) -> Arguments:
    """The store gives back a broadcast tensor in full."""
    b = call.given.get("b")
    if b is not None and b.like.dim() == 3 and b.like.stride(0) == 0 and "group_ends" not in loaded:
        return loaded | {"b": loaded["b"][0]}
    return loaded


def _in_its_order(matrix: torch.Tensor, kept: KeptTensor) -> torch.Tensor:
    is_by_columns = min(matrix.dim(), kept.like.dim()) > 1 and kept.like.stride(-2) < kept.like.stride(-1)
    return matrix.mT.contiguous().mT if is_by_columns else matrix.contiguous()


def _multiply(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if b.dim() == 2:
        return torch.nn.functional.linear(a, b.mT, bias)
    return a @ b if bias is None else a @ b + bias


def _with_outputs(overlap: Overlap, outputs: Sequence[torch.Tensor]) -> Overlap:
    left, right = (
        ComparedSide(side.terms | {"out": out.reshape(side.terms["out"].shape).to(side.terms["out"].device)})
        for side, out in zip((overlap.left, overlap.right), outputs, strict=True)
    )
    return replace(overlap, left=left, right=right)


def _judgements(calls: Sequence[SeenProduct]) -> list[Judgement | None]:
    """A module is evidently meant to be linear if the one that stands in its place in the other run is."""
    judgements: list[Judgement | None] = []
    for call in calls:
        try:
            judgements.append(judge_fully(call))
        except InputError:
            judgements.append(None)
    is_linear = any(x and x.verdict in HEALTHY for x in judgements)
    return [
        x if x is None or call.declared or is_linear else as_a_guess(x, call.name)
        for call, x in zip(calls, judgements, strict=True)
    ]


def changes_of(left: HashedProduct, right: HashedProduct, same_inputs: bool) -> dict[str, tuple[Any, Any]]:
    """What is known of both sides, and differs."""
    ours, theirs = (_facts(step, same_inputs) for step in (left, right))
    changes = {name: (x, theirs[name]) for name, x in ours.items() if theirs.get(name, x) != x}
    for name in left.settings | right.settings:
        if left.settings.get(name) != right.settings.get(name):
            changes[name] = left.settings.get(name), right.settings.get(name)
    return changes


def _facts(step: HashedProduct, with_plan: bool) -> dict[str, Any]:
    """Several plans can fit one output, so two that were found on other inputs may differ for no reason."""
    facts: dict[str, Any] = {"shape": step.shape, "dtype": step.dtype, "call": step.call}
    if step.kernels:
        facts["kernels"] = step.kernels
    if step.judgement and step.judgement.verdict in HEALTHY:
        facts["narrow steps"] = list(step.judgement.narrow)
    if with_plan and step.judgement and (replay := credible_replay(step.judgement, step.settings["device"])):
        # Few differing elements may not tell a split of K from another order of additions. Each is then named.
        by_parts: dict[int, str] = {}
        for plan in (replay.plan, *replay.alternatives):
            by_parts.setdefault(max(1, parse(plan).slices(step.shape[-1])), plan)
        facts["plan"] = " or ".join(by_parts.values())
        if len(by_parts) == 1:
            (facts["parts of K"],) = by_parts
    return facts


def _write_case(
    write_draft: WriteDraft, calls: Sequence[SeenProduct], steps: Sequence[HashedProduct], folder: Path
) -> Path:
    (ours, left), (theirs, right) = map(call_of, calls)
    if left.dtype != right.dtype or any(ours.format_of(side) != theirs.format_of(side) for side in SIDES):
        raise InputError("a case has one set of formats, and these two products had different ones")
    if left.shape != right.shape or ours.sizes != theirs.sizes:
        raise InputError("a case has one shape, and these two products cannot be cut to one")
    again = {
        f"{side}-again": _repeating(call, step, left.shape)
        for side, call, step in zip(("left", "right"), calls, steps, strict=True)
        if not call.own_kernel
    }
    title = f"{calls[0].name} in {calls[0].place.module or 'a model'} differs between two runs"
    outputs = {"left": left, "right": right}
    draft = CaseDraft(
        f"{case_name(calls[0].place.module, calls[0].name)}.yaml", title, with_storage(calls[0], ours), outputs, again
    )
    return write_draft(folder, draft)


def _repeating(call: SeenProduct, step: HashedProduct, common_shape: tuple[int, ...]) -> dict[str, Any]:
    """A case pads an implementation's operands with zeros to its own m and n, so the library meets the run's shape."""
    implementation = {"backend": "torch", **call.settings}
    if call.is_module:
        implementation["call"] = "linear"
    *rows, n, _ = step.shape
    m = math.prod(rows) if len(common_shape) == 2 else rows[-1]
    for name, size, common in zip("mn", (m, n), common_shape[-2:], strict=True):
        if size != common:
            implementation[name] = size
    return implementation
