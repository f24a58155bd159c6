"""The verdict on tensors as a user has them.

An output passes only as the user has described it. If it would pass under another reading of the tensors, or if one
that may belong to the call went unused, the verdict is inconclusive, and it says what to give.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gemmrepro.checking.advice import Spelling, noted, option
from gemmrepro.checking.given import Given
from gemmrepro.checking.omissions import (
    UNRELATED,
    UnusedTensors,
    doubts,
    follows_quantised_input,
    forgotten,
    has_no_known_cause,
    may_explain,
    unused_tensors,
)
from gemmrepro.checking.product import declared, fit_output, narrowed_inputs, operands_of, read_operands
from gemmrepro.checking.readings import other_reading, possible_origin
from gemmrepro.core.formats import FORMATS, Array, is_integer, name_of, widen
from gemmrepro.errors import InputError
from gemmrepro.judge.judgement import Judgement, Reason
from gemmrepro.judge.passing import Decision, decide
from gemmrepro.judge.steps import Narrow, covered_by
from gemmrepro.products.groups import leaves_lines_out
from gemmrepro.products.judging.deferred import judge_lazily, judge_now
from gemmrepro.products.judging.verdict import passes_by
from gemmrepro.products.operands import SIDES, Operands
from gemmrepro.products.packing.scales import is_quantised
from gemmrepro.products.product import on_host

# A kernel can take these steps only on inputs of certain formats.
_STEPS_OF_AN_INPUT_FORMAT = {"products", "tf32", "split-inputs"}
_FEW_COLUMNS = 1 / 4


@dataclass(frozen=True)
class Examined:
    """A product as it was understood."""

    operands: Operands
    out: Array
    judgement: Judgement
    spelling: Spelling  # of the options that its advice names
    strict: bool = False
    is_as_held: bool = True  # false if the operands were unpacked or rearranged, so that the user has no such tensors
    left_out: tuple[str, ...] = ()  # the unused tensors that keep the verdict from being decided

    @property
    def decision(self) -> Decision:
        return decide(self.judgement.verdict, self.judgement.permitted)

    def require_whole_call(self) -> None:
        """For writing a case, which would be judged as if the call had no other tensors."""
        if self.left_out:
            ignore = option("ignore", "", self.spelling)
            raise InputError(f"a case would lack `{self.left_out[0]}`; give it its role, or name it with {ignore}")

    def on_host(self) -> "Examined":
        return replace(self, operands=on_host(self.operands), out=np.asarray(self.out))


@dataclass(frozen=True)
class _Judged:
    operands: Operands
    out: Array
    judgement: Judgement
    notes: tuple[Reason, ...] = ()

    @property
    def passes(self) -> bool:
        return _passes(self.judgement)

    def noting(self, *notes: Reason) -> "_Judged":
        return replace(self, notes=(*self.notes, *notes)) if notes else self

    def undecided(self, *why: Reason) -> "_Judged":
        """What the judge found rests on a reading that is in doubt, so only the size of the error is kept."""
        permitted = None if self.judgement.permitted is None else False
        judgement = Judgement("inconclusive", "", self.judgement.errors, basis=self.judgement.basis)
        return _Judged(self.operands, self.out, replace(judgement, permitted=permitted), why)


class _Standard(NamedTuple):
    """What the output is held to."""

    allow: Sequence[Narrow] | None
    strict: bool
    lazily: bool

    def judged(self, operands: Operands, out: Array, search: bool = True) -> _Judged:
        judge_it = judge_lazily if self.lazily else judge_now
        allow = ["split-inputs"] if self.strict and self.allow is None else self.allow
        judgement = judge_it(operands, out, allow=allow, search=search)
        if self.strict and judgement.verdict == "reduced-precision" and not _is_as_good_as_fp32(judgement):
            judgement = replace(judgement, permitted=False)
        return _Judged(operands, out, judgement)

    def passes(self, operands: Operands, out: Array) -> bool:
        return self.judged(operands, out, search=False).passes

    def advice(self, found: _Judged) -> list[Reason]:
        """The steps that would have to be allowed. They are never any but those which the judge has found."""
        if found.passes or any(note.code == "quantised-input" for note in found.notes):
            return []
        judgement, allowed = found.judgement, [] if self.strict else list(self.allow or ())
        if any(each.code == "few-sums" for each in judgement.reasons):  # any step would excuse lost terms there
            return []
        lacking = [[step for step in steps if step not in covered_by(allowed)] for steps in judgement.explanations]
        if not (lacking := sorted(filter(None, lacking), key=len)):
            return []
        code = "not-strict" if self.strict else "may-allow" if self.allow is None else "not-allowed"
        return [Reason(code, {"allowed": allowed, "explanations": lacking[:3], "format": name_of(found.out.dtype)})]


def _passes(judgement: Judgement) -> bool:
    return decide(judgement.verdict, judgement.permitted) == "pass"


def _is_replayed(judgement: Judgement) -> bool:
    return judgement.replay is not None and judgement.replay.decisive


def _is_as_good_as_fp32(judgement: Judgement) -> bool:
    """Splitting fp32 inputs is meant to give their full accuracy, so it is strict enough inside that bound."""
    return judgement.narrow == ["split-inputs"] and any(each.code == "inside-bound" for each in judgement.reasons)


def examine(
    given: Given,
    *,
    dtype: str | None = None,
    out_dtype: str | None = None,
    as_given: bool = False,
    allow: Sequence[Narrow] | None = None,
    strict: bool = False,
    spelling: Spelling = "python",
    lazily: bool = False,
) -> Examined:
    """With `as_given` or `allow`, the tensors are taken to be exactly the call's, so a slip in them is a defect.

    The tensors may be on a GPU. `lazily` is for callers who may read no more than the verdict of a healthy output.
    """
    stored, standard = given, _Standard(allow, strict, lazily)
    if dtype is not None or out_dtype is not None:
        given = replace(stored, roles=declared(stored.roles, dtype, out_dtype, stored.packing))
    operands, unread = read_operands(given.roles, given.settings)
    out = fit_output(operands, given.roles["out"])

    may_have_slips = not as_given and allow is None and out.size > 0
    with np.errstate(all="ignore"):
        found = _as_saved(operands, out, standard) if may_have_slips else standard.judged(operands, out)
        if found.judgement.verdict != "rounding":
            found = _best_of_equivalents(found, _equivalents(stored, operands, dtype), standard)
            if may_have_slips:
                found = _with_slips(given, found, standard, out_may_be_widened=out_dtype is None)
            elif not as_given and not found.passes and out.size:
                found = _with_slips_mentioned(given, found, standard, out_may_be_widened=out_dtype is None)
        left_out: tuple[str, ...] = ()
        if unread or given.unused or given.unrelated:
            unused = unused_tensors(given, unread, operands)
            found = _with_unused(found, unused, allow)
            left_out = tuple(unused.parts) if found.judgement.verdict == "inconclusive" else ()

    found = found.noting(*standard.advice(found), *_short_groups(given, operands))
    if out_dtype is None and is_integer(stored.roles["out"].dtype) and not is_integer(out.dtype):
        formats = {"stored": str(stored.roles["out"].dtype), "format": name_of(out.dtype)}
        found = found.noting(Reason("assumed-bits", formats))
    judgement = noted(found.judgement, list(found.notes), spelling)
    return Examined(found.operands, found.out, judgement, spelling, strict, _is_as_held(given, operands), left_out)


def _as_saved(operands: Operands, out: Array, standard: _Standard) -> _Judged:
    """Inputs that hold only values of the output's format are judged in it, which is the same product.

    That lets a plan be found. It may not let an output pass by a step that the saved format does not have.
    """
    narrow = operands if standard.strict else narrowed_inputs(operands, out.dtype)
    found = standard.judged(narrow, out)
    if narrow is not operands and found.passes and _STEPS_OF_AN_INPUT_FORMAT.intersection(found.judgement.narrow):
        return found.undecided(Reason("widened-inputs", {"format": name_of(out.dtype)}), Reason("as-given"))
    return found


def _equivalents(stored: Given, operands: Operands, dtype: str | None) -> Iterator[Operands]:
    """Other forms of the very call that the user has described, which kernels round differently."""
    if operands.a.dtype == np.float16 and stored.roles["a"].dtype == np.float64:
        yield operands_of(declared(stored.roles, dtype, None, stored.packing, directly=True), stored.settings)

    # NVFP4's two global scales are read as one alpha. A kernel that dequantises both sides gives each side its own.
    of_a = stored.roles.get("input_scale", stored.roles.get("input_global_scale"))
    if operands.a.dtype != FORMATS["e2m1"] or of_a is None or of_a.size > 1 or "alpha" in stored.roles:
        return
    if operands.alpha is not None and operands.scale_a is not None and operands.scale_b is not None:
        factor = float(of_a.item()) if "input_scale" in stored.roles else np.reciprocal(float(of_a.item()))
        scales = (
            widen(np.asarray(operands.scale_a)) * factor,
            widen(np.asarray(operands.scale_b)) * operands.alpha / factor,
        )
        yield replace(operands, alpha=None, scale_a=scales[0].astype(np.float32), scale_b=scales[1].astype(np.float32))


def _best_of_equivalents(found: _Judged, equivalents: Iterator[Operands], standard: _Standard) -> _Judged:
    def merit(each: _Judged) -> tuple[bool, bool]:
        return each.passes, each.judgement.verdict == "reduced-precision" and each.judgement.basis == "replay"

    for operands in equivalents:
        other = standard.judged(operands, found.out)
        if merit(other) > merit(found):
            # Its plan is for those operands, and would give other bits from the user's own.
            found = replace(other, judgement=replace(other.judgement, replay=None))
    return found


def _with_slips(given: Given, found: _Judged, standard: _Standard, out_may_be_widened: bool) -> _Judged:
    """For tensors that were saved, and so may not be quite the call's."""
    if found.judgement.verdict == "rounding" or found.notes:
        return found
    origin = possible_origin(found.operands, found.out) if out_may_be_widened else None
    # The noise of a narrow step can be as large as a rounding to 16 bits, so it takes a plan to explain lost bits.
    if found.passes and (origin is None or origin.strength == "possible" or _is_replayed(found.judgement)):
        # Casting the inputs to 16 bits is about as loud as partial sums, and the judge looks for it only in fp32.
        may_be_cast = _maybe_cast(found) and found.out.itemsize == 2
        found = _with_cause_in_tensors(given, found, standard) if may_be_cast else found
        return found.noting(*_maybe_cast(found)) if found.passes else found
    if origin is None:
        return _with_cause_in_tensors(given, found, standard)

    formats = {"stored": name_of(found.out.dtype), "narrow": name_of(origin.out.dtype)}
    if origin.strength == "possible":
        return _with_cause_in_tensors(given, found, standard).noting(Reason("maybe-widened", formats))
    narrow = standard.judged(narrowed_inputs(found.operands, origin.out.dtype), origin.out)
    if narrow.passes:
        return found.undecided(Reason("widened-output", formats), Reason("as-given"))
    # It fails in either format, and a fault is easier to name without the noise of that rounding.
    narrow = _with_cause_in_tensors(given, narrow, standard)
    if narrow.judgement.verdict == "inconclusive":
        return narrow.noting(Reason("maybe-widened", formats))
    return narrow.noting(Reason("assumed-widened", formats))


def _with_cause_in_tensors(given: Given, found: _Judged, standard: _Standard) -> _Judged:
    """For an output that the judge found wrong, or less than exact."""
    operands, out, judgement = found.operands, found.out, found.judgement
    if slips := other_reading(given, operands, out, standard.passes):
        return found.undecided(*slips, Reason("as-given"))
    if judgement.verdict == "reduced-precision":  # the error is understood
        return found
    if _may_quantise_input(found):
        # That step would pass any noise of its size, so it is suggested only if the error is that very rounding.
        if not follows_quantised_input(operands, out):
            return found.undecided(Reason("maybe-quantised"), Reason("as-given"))
        undecided = found.undecided(Reason("quantised-input"), Reason("as-given"))
        return replace(undecided, judgement=replace(undecided.judgement, explanations=[["quantised-inputs"]]))
    if omissions := forgotten(given, operands, out, judgement):
        return found.undecided(*omissions, Reason("as-given"))
    return found.noting(*doubts(given, operands, out, judgement), *_maybe_cast(found))


def _with_slips_mentioned(given: Given, found: _Judged, standard: _Standard, out_may_be_widened: bool) -> _Judged:
    """A promise is made about a kernel, so the failure stands. The user still learns if a slip would explain it."""
    if out_may_be_widened and (origin := possible_origin(found.operands, found.out)):
        formats = {"stored": name_of(found.out.dtype), "narrow": name_of(origin.out.dtype)}
        return found.noting(Reason("maybe-widened", formats), *_maybe_cast(found))
    slips = other_reading(given, found.operands, found.out, standard.passes)
    return found.noting(*(slips or _maybe_cast(found)))


def _maybe_cast(found: _Judged) -> list[Reason]:
    """Few kernels take fp64 and return less, but NumPy's generators make fp64."""
    are_fp64 = all(getattr(found.operands, side).dtype == np.float64 for side in SIDES)
    return [Reason("maybe-cast")] if are_fp64 and found.out.dtype != np.float64 else []


def _may_quantise_input(found: _Judged) -> bool:
    """Kernels for quantised weights, such as llama.cpp's, often quantise `a` too. The judge has to be told so."""
    operands, judgement = found.operands, found.judgement
    has_codes = is_quantised(operands.b) or operands.scale_b is not None
    if is_quantised(operands.a) or not has_codes or judgement.errors.relative > UNRELATED or "k" in judgement.where:
        return False
    # To quantise `a` touches every column alike, so it is not what a named fault in a few of them comes from.
    columns = sum(last - first + 1 for first, last in judgement.where.get("columns", []))
    if 0 < columns < _FEW_COLUMNS * found.out.shape[-1] and not has_no_known_cause(judgement):
        return False
    return passes_by(operands, found.out, "quantised-inputs")


def _with_unused(found: _Judged, unused: UnusedTensors, allow: Sequence[Narrow] | None) -> _Judged:
    """Neither a pass nor a failure may rest on leaving out a tensor that the call may have used."""
    reasons = unused.reasons()
    if not reasons or found.judgement.verdict == "inconclusive":
        return replace(found, notes=(*reasons, *found.notes))
    if found.passes:
        return found.undecided(Reason("right-without"), *reasons) if unused.parts else found.noting(*reasons)
    if "quantised-inputs" in (allow or ()):  # the judge has allowed for what such scales do
        unused = unused._replace(quantising=[])
    if may_explain(unused, found.operands, found.out, found.judgement):
        return found.undecided(Reason("wrong-without"), *reasons)
    return found.noting(*reasons)


def _short_groups(given: Given, operands: Operands) -> list[Reason]:
    """The judge speaks of where groups end, which someone who gave their sizes has not seen."""
    if "group_sizes" in given.roles and leaves_lines_out(operands):
        return [Reason("short-sizes", {"total": int(given.roles["group_sizes"].sum())})]
    return []


def _is_as_held(given: Given, operands: Operands) -> bool:
    if given.packing or given.settings.get("swizzled"):
        return False
    if given.roles.keys() <= {"a", "b", "weight", "bias", "out"}:
        return True
    others = {name: x for name, x in operands.tensors().items() if name not in ("a", "b", "bias")}
    return all(name in given.roles and given.roles[name].shape == x.shape for name, x in others.items())
