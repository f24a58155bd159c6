"""Other things that the user may have meant by the same tensors."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gemmrepro.errors import InputError
from gemmrepro.judge.judgement import Reason
from gemmrepro.operation.activations import ACTIVATIONS
from gemmrepro.operation.formats import FORMATS, Array, is_integer, name_of, round_to
from gemmrepro.operation.operands import SIDES, Operands, companions
from gemmrepro.operation.packing.scales import is_quantised
from gemmrepro.operation.product import K_AXIS
from gemmrepro.testing.checking.given import Given
from gemmrepro.testing.checking.product import operands_of
from gemmrepro.testing.checking.widening import narrowed

# The formats whose bits people save as integers, by their size in bytes.
_SAVED_AS_BITS = {1: ("e4m3", "e5m2"), 2: ("bf16", "fp16"), 4: ("fp32",)}


class Interpretation(NamedTuple):
    operands: Operands  # its shapes need not fit
    out: Array
    reason: Reason


def interpretations(given: Given, operands: Operands, out: Array) -> Iterator[Interpretation]:
    yield from _transposed(given, operands, out)
    if out.dtype.kind == "c":
        return
    for other, reason in (*_other_scales(given, operands), *_other_storage(given, operands)):
        yield Interpretation(other, out, reason)
    for other, reason in activated(operands):
        if other.activation == "relu" or not is_integer(out.dtype):
            yield Interpretation(other, out, reason)
    yield from _bits(operands, out)
    if not given.packing:
        yield from _cast(operands, out)


def activated(operands: Operands) -> Iterator[tuple[Operands, Reason]]:
    """A call that names an activation may still mean the other form of GELU."""
    others = [name for name, row in ACTIVATIONS.items() if not row.gated]
    if operands.activation is not None:
        others = {"gelu": ["gelu-tanh"], "gelu-tanh": ["gelu"]}.get(operands.activation, [])
    for name in others:
        yield replace(operands, activation=name), Reason("activation", {"activation": name})


def has_ambiguous_scale(given: Given, operands: Operands) -> bool:
    """`scale_b` beside `weight` may lie as either does, and one that runs along k of a square `b` is likely turned."""
    scale = operands.scale_b
    if scale is None or scale.size == 1 or scale.ndim < 2 or "scale_b" not in given.roles:
        return False
    if given.packing or scale.shape != given.roles["scale_b"].shape:
        return False
    k, n = operands.b.shape[-2:]
    is_column = scale.shape[-2:] == (n, 1)
    return (is_column and k == n) or ("weight" in given.roles and (is_column or 1 not in scale.shape[-2:]))


def _transposed(given: Given, operands: Operands, out: Array) -> Iterator[Interpretation]:
    a, b = operands.a, operands.b
    if 1 < b.shape[-2] == b.shape[-1] and not given.packing:
        yield Interpretation(replace(operands, b=b.mT), out, Reason("square-b"))
        if operands.scale_b is not None and operands.scale_b.ndim > 1:
            yield Interpretation(_turned(replace(operands, b=b.mT)), out, Reason("square-b"))
    if 1 < a.shape[-2] == a.shape[-1]:
        yield Interpretation(replace(operands, a=a.mT), out, Reason("square-a"))
    if 1 < out.shape[-2] == out.shape[-1]:
        yield Interpretation(operands, out.mT, Reason("square-out"))


def _turned(operands: Operands) -> Operands:
    tensors = operands.tensors()
    return operands.having({x: tensors[x].mT for x in companions("b") if x in tensors and tensors[x].ndim > 1})


def _other_scales(given: Given, operands: Operands) -> Iterator[tuple[Operands, Reason]]:
    if has_ambiguous_scale(given, operands):
        yield _turned(operands), Reason("scale-axis-b")
    if operands.scale_a is not None and operands.scale_a.shape == operands.a.shape[-2:-1]:
        yield replace(operands, scale_a=operands.scale_a[:, None]), Reason("scale-axis-a")
    if "weight_scale" in given.roles and not given.packing and not is_quantised(operands.b):
        yield replace(operands, scale_b=None, zero_b=None), Reason("scale-applied")
    for side in SIDES:
        matrix, scale, option = getattr(operands, side), getattr(operands, f"scale_{side}"), f"block_{side}"
        if scale is None or scale.ndim < 2 or getattr(operands, option) is not None:
            continue
        # Blocks of powers of two were assumed, with a short one at the end. Equal blocks may fit as well.
        length, rest = divmod(matrix.shape[K_AXIS[side]], scale.shape[K_AXIS[side]])
        if not rest and length.bit_count() > 1 and scale.shape[K_AXIS[side]] > 1:
            block = (matrix.shape[-2] // scale.shape[-2], matrix.shape[-1] // scale.shape[-1])
            yield (
                operands.having({option: block}),
                Reason("even-blocks", {"side": side, "role": option, "block": block}),
            )


def _other_storage(given: Given, operands: Operands) -> Iterator[tuple[Operands, Reason]]:
    changes: list[tuple[Mapping[str, Array], dict[str, Any], Reason]] = []
    if any(x is not None and x.size > 1 for x in (operands.scale_a, operands.scale_b)):
        changes.append(({}, {"swizzled": True}, Reason("swizzled-scales")))
    if other := {"gptq": "gptq-v2", "gptq-v2": "gptq"}.get(given.packing or ""):
        changes.append(({}, {"packing": other}, Reason("gptq-version", {"packing": other})))
    matrices = [role for role in given.guessed if role in (*SIDES, "weight")]
    scales = [role for role in given.guessed if role not in (*matrices, "out")]
    for names, format_name in (matrices, "e4m3fnuz"), (matrices, "e5m2fnuz"), (scales, "e8m0"):
        if names:
            viewed = {role: given.roles[role].view(FORMATS[format_name]) for role in names}
            changes.append((viewed, {}, Reason("other-format", {"names": names, "format": format_name})))
    for roles, settings, reason in changes:
        with suppress(InputError):
            yield operands_of({**given.roles, **roles}, given.settings | settings), reason

    if given.packing == "gptq" and operands.zero_b is not None:
        levels = 2 ** int(operands.b.astype(np.uint8).max()).bit_length()
        if (operands.zero_b == levels).any():
            yield replace(operands, zero_b=operands.zero_b % levels), Reason("gptq-wrap", {"stored": levels - 1})


def _bits(operands: Operands, out: Array) -> Iterator[Interpretation]:
    if not is_integer(out.dtype):
        return
    for name in _SAVED_AS_BITS.get(out.itemsize, ()):
        viewed = out.view(FORMATS[name])
        if not is_integer(operands.a.dtype):
            yield Interpretation(operands, viewed, Reason("output-bits", {"format": name}))
        elif operands.a.dtype == operands.b.dtype == out.dtype:
            alike = {role: x.view(viewed.dtype) for role, x in operands.tensors().items() if x.dtype == out.dtype}
            yield Interpretation(operands.having(alike), viewed, Reason("input-bits", {"format": name}))


def _cast(operands: Operands, out: Array) -> Iterator[Interpretation]:
    a, b = operands.a, operands.b
    if is_integer(out.dtype) or is_integer(a.dtype) or is_integer(b.dtype):
        return
    if out.itemsize == 2 < max(a.itemsize, b.itemsize):
        tensors = operands.tensors()
        cast = {x: round_to(tensors[x].astype(np.float64), out.dtype) for x in ("a", "b", "c", "bias") if x in tensors}
        if all(np.isfinite(x).all() for x in cast.values()):
            yield Interpretation(operands.having(cast), out, Reason("autocast", {"format": name_of(out.dtype)}))
    # Constants and small whole numbers fit fp8 by chance.
    values = np.unique(a[..., :8, :512].astype(np.float64))
    if a.itemsize > 1 and values.size > 4 and (values % 1).any():
        fp8_a, fp8_b = narrowed(a, FORMATS["e4m3"]), narrowed(b, FORMATS["e4m3"])
        if fp8_a is not None and fp8_b is not None:
            yield Interpretation(replace(operands, a=fp8_a, b=fp8_b), out, Reason("widened-fp8"))
