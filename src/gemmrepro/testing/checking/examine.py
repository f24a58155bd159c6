"""The verdict on tensors as a user has them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gemmrepro.judge.deferred import judge_lazily, judge_now
from gemmrepro.judge.judgement import HEALTHY, Judgement, Reason
from gemmrepro.operation.device import on_host
from gemmrepro.operation.formats import Array, is_integer, name_of
from gemmrepro.operation.groups import leaves_lines_out
from gemmrepro.operation.operands import Operands
from gemmrepro.simulation.steps import Narrow, covered_by
from gemmrepro.testing.checking.advice import Spelling, noted, sentence
from gemmrepro.testing.checking.given import Given
from gemmrepro.testing.checking.mixups import doubts, misunderstanding, unused_parts
from gemmrepro.testing.checking.origin import possible_origin
from gemmrepro.testing.checking.product import fit_output, operands_of
from gemmrepro.testing.checking.widening import declared, narrowed_inputs

Judge = Callable[..., Judgement]


@dataclass(frozen=True)
class Examined:
    """A product as it was understood."""

    operands: Operands
    out: Array
    judgement: Judgement
    spelling: Spelling  # of the options that its advice names
    assumed: str = ""  # where that differs from how it was stored
    is_as_held: bool = True  # false if the operands were unpacked or rearranged, so that the user has no such tensors

    def passes(self, strict: bool) -> bool:
        verdicts: tuple[str, ...] = ("rounding",) if strict else HEALTHY
        # Splitting fp32 inputs is meant to give their full accuracy, so it is strict enough inside that bound.
        if self.judgement.narrow == ["split-inputs"] and any(x.code == "inside-bound" for x in self.judgement.reasons):
            verdicts = HEALTHY
        return self.judgement.verdict in verdicts and self.judgement.permitted is not False

    def on_host(self) -> "Examined":
        return replace(self, operands=on_host(self.operands), out=np.asarray(self.out))


@dataclass(frozen=True)
class _Outcome:
    operands: Operands
    out: Array
    judgement: Judgement
    notes: list[Reason] = field(default_factory=list)
    assumed: list[Reason] = field(default_factory=list)


def examine(
    given: Given | Mapping[str, Array],
    *,
    dtype: str | None = None,
    out_dtype: str | None = None,
    as_given: bool = False,
    allow: Sequence[Narrow] | None = None,
    spelling: Spelling = "python",
    lazily: bool = False,
) -> Examined:
    """With `as_given` or `allow`, the tensors are taken to be exactly the call's, and no other interpretation is tried.

    The tensors may be on a GPU. `lazily` is for callers who may read no more than the verdict of a healthy output.
    """
    judge = judge_lazily if lazily else judge_now
    stored = given if isinstance(given, Given) else Given(dict(given))
    given = replace(stored, roles=declared(stored.roles, dtype, out_dtype, stored.packing))
    operands = operands_of(given.roles, given.settings)
    out = fit_output(operands, given.roles["out"])

    if as_given or allow is not None or not out.size:
        found = _as_given(given, operands, out, allow, judge)
    elif out_dtype is None:
        found = _in_likely_format(given, operands, out, judge)
    else:
        found = _weighed(given, operands, out, judge)
    assumed = found.assumed
    if out_dtype is None and is_integer(stored.roles["out"].dtype) and not is_integer(out.dtype):
        assumed = [Reason("assumed-bits", {"stored": str(stored.roles["out"].dtype), "format": name_of(out.dtype)})]
    judgement = noted(found.judgement, found.notes + _short_groups(given, operands) + assumed, spelling)
    assumption = " ".join(sentence(reason, spelling) for reason in assumed)
    return Examined(found.operands, found.out, judgement, spelling, assumption, _is_as_held(given, operands))


def _as_given(given: Given, operands: Operands, out: Array, allow: Sequence[Narrow] | None, judge: Judge) -> _Outcome:
    judgement = judge(operands, out, allow=allow)
    if judgement.verdict not in HEALTHY:
        given, operands, out = given.on_host(), on_host(operands), np.asarray(out)
        return _Outcome(operands, out, judgement, unused_parts(given, operands))
    if allow is None or judgement.permitted:
        return _Outcome(operands, out, judgement)
    lacking = [[step for step in steps if step not in covered_by(allow)] for steps in judgement.explanations]
    lacking = sorted(filter(None, lacking), key=len)
    broken = [Reason("not-allowed", {"allowed": list(allow), "explanations": lacking[:3]})] if lacking else []
    return _Outcome(operands, out, judgement, broken)


def _in_likely_format(given: Given, operands: Operands, out: Array, judge: Judge) -> _Outcome:
    origin = possible_origin(operands, out)
    if origin is None:
        return _weighed(given, operands, out, judge)
    formats = {"stored": name_of(out.dtype), "narrow": name_of(origin.out.dtype)}
    as_stored = None if origin.strength == "certain" else _weighed(given, operands, out, judge)
    if as_stored and as_stored.judgement.verdict == "rounding":
        return as_stored
    if as_stored and origin.strength == "possible":
        notes = [] if as_stored.judgement.verdict in HEALTHY else [Reason("maybe-widened", formats)]
        return replace(as_stored, notes=as_stored.notes + notes)
    widened = replace(_weighed(given, operands, origin.out, judge), assumed=[Reason("assumed-widened", formats)])
    if as_stored and as_stored.judgement.verdict in HEALTHY and widened.judgement.verdict != "rounding":
        return as_stored
    return widened


def _weighed(given: Given, operands: Operands, out: Array, judge: Judge) -> _Outcome:
    operands = narrowed_inputs(operands, out.dtype)
    judgement = judge(operands, out)
    if judgement.verdict in HEALTHY:
        return _Outcome(operands, out, judgement)
    given, operands, out = given.on_host(), on_host(operands), np.asarray(out)
    if reasons := misunderstanding(given, operands, out, judgement):
        undecided = Judgement("inconclusive", "", judgement.errors, basis=judgement.basis)
        return _Outcome(operands, out, undecided, [*reasons, Reason("as-given")])
    return _Outcome(operands, out, judgement, doubts(given, operands, out, judgement))


def _short_groups(given: Given, operands: Operands) -> list[Reason]:
    """The judge speaks of where groups end, which someone who gave their sizes has not seen."""
    if "group_sizes" in given.roles and leaves_lines_out(operands):
        return [Reason("short-sizes", {"total": int(given.roles["group_sizes"].sum())})]
    return []


def _is_as_held(given: Given, operands: Operands) -> bool:
    if given.packing or given.settings.get("swizzled"):
        return False
    others = {name: x for name, x in operands.tensors().items() if name not in ("a", "b", "bias")}
    return all(name in given.roles and given.roles[name].shape == x.shape for name, x in others.items())
