"""What a plan feeds to its step: the operands after dequantising, rounding or splitting, and their block scales."""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from gemmrepro.core.formats import FORMATS, Array, is_integer, limits, name_of, round_inputs, widen
from gemmrepro.products.operands import SIDES, Side, companions
from gemmrepro.products.product import K_AXIS, Product, is_on_device
from gemmrepro.products.simulation.architectures import ARCHITECTURES, STEPS, Step
from gemmrepro.products.simulation.inputs import SPLIT_FORMS, TF32_MODES, format_after, split_pieces
from gemmrepro.products.simulation.plan import HALF_FORMATS, Fields, Plan

_IN_CACHE, _FEWEST_LINES = 2**16, 32  # values that are dequantised together, and the lines that they are at least


class Factor(NamedTuple):
    """One operand, as the step gets it."""

    passes: list[Array]  # one array, unless the inputs are split; then the last has the largest pieces
    format: str
    scales: Array  # one for each block along k, or just 1 if no scale is applied between steps
    scale_format: str


class Feed(NamedTuple):
    a: Factor
    b: Factor
    step: Step | None  # None for the fma step
    scale_block: int  # the k that share both scales, or 0 if no scale is applied along k
    rest: Product  # the piece without the scales that have been dealt with; the epilogue applies the others


def feed(piece: Product, plan: Plan) -> Feed:
    """On the device that holds the piece."""
    real = np.float64 if piece.accumulator == "fp64" else np.float32
    block = scale_block(piece, plan)
    step = step_of(piece, plan) if plan.step in STEPS else None
    factors = []
    for side in SIDES:
        scales = _block_scales(piece, side, block) if _has_block_scales(piece, plan, side) else np.ones((1, 1, 1))
        passes = [widen(values, real) for values in _passes(piece, plan, side)]
        name = fed_format(piece, plan, side)
        if step and step.flushes_inputs:
            passes = [np.where(np.abs(values) < limits(name).tiny, 0, values) for values in passes]
        factors.append(Factor(passes, name, widen(scales, real), name_of(scales.dtype)))
    dealt_with = [f"scale_{side}" for side in SIDES if not scales_in_epilogue(piece, plan, side)]
    if plan.alpha == "scale":
        dealt_with.append("alpha")
    return Feed(factors[0], factors[1], step, block, piece.without(*dealt_with))


def fed_pairs(piece: Product, plan: Plan) -> list[tuple[Array, Array]]:
    """Factors in fp64 whose products add up to the sum that the plan's rounding of the inputs leaves.

    A scale is in the factors only if it varies along k or its operand has a shift. Any other is left for the caller,
    and so is alpha.
    """
    sides = []
    for side in SIDES:
        with np.errstate(all="ignore"):
            passes = [widen(values) for values in _passes(piece, plan, side)]
            scale = piece.value(f"scale_{side}")
            belongs_inside = piece.varies_along_k(f"scale_{side}") or f"shift_{side}" in piece.tensors
            if _is_dequantised(piece, plan, side):
                if not belongs_inside:
                    passes = _without_factor(passes, scale)
                if side == "b" and plan.alpha == "scale":
                    passes = _without_factor(passes, piece.value("alpha"))
            elif belongs_inside:
                passes = [values * scale for values in passes]
                passes[-1] = passes[-1] + piece.value(f"shift_{side}")
        sides.append(passes)
    return list(zip(*sides, strict=True))


def _without_factor(passes: list[Array], factor: Array) -> list[Array]:
    return [values / np.where(factor == 0, 1, factor) for values in passes]


def input_roundings(piece: Product) -> list[Fields]:
    """Each rounding of the inputs that real kernels apply to a piece of these formats, the commonest first."""
    if piece.accumulator == "fp64":
        return []
    roundings: list[Fields] = []
    if quantised := [side for side in SIDES if is_quantised(piece, side)]:
        roundings += _dequantisings(piece, quantised)
    if piece.has_fp32_inputs:
        # Nine passes lose nothing of the inputs, so they are no rounding.
        splits = [name for name in SPLIT_FORMS if "x9" not in name]
        roundings += [{"inputs": mode} for mode in (*TF32_MODES, *HALF_FORMATS, *splits)]
    return roundings


def _dequantisings(piece: Product, quantised: list[Side]) -> list[Fields]:
    given = [name for side in quantised for name in companions(side) if name in piece.tensors]
    if not given:
        return []
    # Weights are dequantised to the activations' format. Where both operands are quantised, the output's is a clue.
    plain = [piece.format(side) for side in SIDES if side not in quantised]
    stored = [piece.format("out")] if "out" in piece.tensors else []
    formats = [name for name in plain or stored if name in HALF_FORMATS] or ["bf16", "fp16"]
    if not plain:
        formats = list(dict.fromkeys([*formats, "bf16"]))
    kinds = {name.partition("_")[0] for name in given}
    factors = [piece.format(name) for name in given if not name.startswith("zero")]
    # Such codes are entries of a table, as NF4's are.
    has_wide_codes = any(piece.format(side) == "fp32" for side in quantised)

    variants: list[Fields] = []
    for target in formats:
        roundings = ["once"]
        if "shift" in kinds:
            roundings += ["product"]
        if any(name not in (target, "e4m3", "e8m0") for name in factors):
            roundings += ["scale"]
        if "zero" in kinds:
            roundings += ["zero", "terms"]
        if has_wide_codes:
            roundings += ["code", "factors"]
        variants.append({"dequantise": target})
        variants += [{"dequantise": target, "rounding": rounding} for rounding in roundings[1:]]
        if has_global_scale(piece):
            variants.append({"dequantise": target, "alpha": "scale"})
            variants.append({"dequantise": target, "alpha": "scale", "rounding": "scale"})
    if all(is_integer(piece.tensors[side].dtype) for side in SIDES):
        # Dequantised integers are no longer for the integer step.
        return [variant | {"step": "hopper"} for variant in variants]
    return variants


def is_quantised(piece: Product, side: Side) -> bool:
    """Whether the stored numbers are codes. A wide operand with one scale for each line is not."""
    dtype = piece.tensors[side].dtype
    has_offset = f"zero_{side}" in piece.tensors or f"shift_{side}" in piece.tensors
    return dtype.itemsize == 1 or is_integer(dtype) or has_offset or piece.varies_along_k(f"scale_{side}")


def has_global_scale(piece: Product) -> bool:
    """Whether alpha can be a second scale of the weights, as it is in NVFP4."""
    if not {"alpha", "scale_b"} <= piece.tensors.keys() or "shift_b" in piece.tensors:
        return False
    return is_quantised(piece, "b") and piece.tensors["alpha"].shape[-2] == 1


def scales_in_epilogue(piece: Product, plan: Plan, side: Side) -> bool:
    return not _is_dequantised(piece, plan, side) and not _has_block_scales(piece, plan, side)


def scale_block(piece: Product, plan: Plan) -> int:
    """How many k in a row share their scales, or 0 if the plan applies no scale along k."""
    sizes = []
    for side in SIDES:
        if _has_block_scales(piece, plan, side):
            sizes.append(_own_block(piece, side))
    return math.gcd(*sizes)


def fed_format(piece: Product, plan: Plan, side: Side) -> str:
    """The format in which the step gets an operand."""
    own = _format_before_widening(piece, plan, side)
    if plan.step not in STEPS or plan.inputs or _is_dequantised(piece, plan, side):
        return own
    formats = [_format_before_widening(piece, plan, each) for each in SIDES]
    steps = {STEPS[plan.step].get(name) for name in formats}
    has_zero = "zero_a" in piece.tensors or "zero_b" in piece.tensors
    if len(steps) == 1 and None not in steps and not has_zero:
        return own
    wide = next((name for name in formats if name in HALF_FORMATS), "fp16")
    return wide if holds_exactly(wide, piece, side) else own


def step_of(piece: Product, plan: Plan) -> Step:
    """Of a tensor-core plan that can run on the piece."""
    row = ARCHITECTURES[plan.step]
    formats = [fed_format(piece, plan, side) for side in SIDES]
    if plan.scales == "step" and row.scaled_fp4 and formats == ["e2m1", "e2m1"]:
        return row.scaled_fp4
    return row.steps[formats[0]]


def holds_exactly(wide: str, piece: Product, side: Side) -> bool:
    """Whether a floating-point format holds every code of an operand, less its zero point."""
    dtype, room = piece.tensors[side].dtype, limits(wide)
    if not is_integer(dtype):
        own = limits(piece.format(side))
        fits = own.fraction <= room.fraction and own.greatest <= room.greatest
        least_fits = own.least - own.fraction >= room.least - room.fraction
        return fits and least_fits and f"zero_{side}" not in piece.tensors
    codes: Any = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    zeros = widen(piece.tensors.get(f"zero_{side}", np.zeros(1)))
    furthest = max(codes.max - zeros.min(), zeros.max() - codes.min) if zeros.size else 0
    return has_whole_zero(piece, side) and bool(furthest <= 2 ** (room.fraction + 1))


def has_whole_zero(piece: Product, side: Side) -> bool:
    zeros = widen(piece.tensors.get(f"zero_{side}", np.zeros(1)))
    return bool((zeros == np.rint(zeros)).all())


def _is_dequantised(piece: Product, plan: Plan, side: Side) -> bool:
    return bool(plan.dequantise) and is_quantised(piece, side)


def _has_block_scales(piece: Product, plan: Plan, side: Side) -> bool:
    if plan.scales == "step":
        return True
    return piece.varies_along_k(f"scale_{side}") and not _is_dequantised(piece, plan, side)


def _own_block(piece: Product, side: Side) -> int:
    if not piece.varies_along_k(f"scale_{side}"):
        return max(piece.k, 1)
    has_one_per_k = piece.tensors[f"scale_{side}"].shape[K_AXIS[side]] == piece.k
    return 1 if has_one_per_k else piece.k_blocks[side]


def _block_scales(piece: Product, side: Side, block: int) -> Array:
    own_blocks = np.arange(0, piece.k, block) // _own_block(piece, side)
    return np.take(piece.tensors[f"scale_{side}"], own_blocks, K_AXIS[side])


def _format_before_widening(piece: Product, plan: Plan, side: Side) -> str:
    own = plan.dequantise if _is_dequantised(piece, plan, side) else piece.format(side)
    return format_after(plan.inputs) if _takes_inputs_word(piece, plan, side) else own


def _takes_inputs_word(piece: Product, plan: Plan, side: Side) -> bool:
    """An operand that has been dequantised to 16 bits is not rounded again."""
    already_narrow = _is_dequantised(piece, plan, side) and plan.dequantise in HALF_FORMATS
    return bool(plan.inputs) and (plan.inputs in SPLIT_FORMS or not already_narrow)


def _passes(piece: Product, plan: Plan, side: Side) -> list[Array]:
    if _is_dequantised(piece, plan, side):
        values = _dequantised(piece, plan, side)
    elif f"zero_{side}" in piece.tensors:
        values = piece.centred(side)
    else:
        values = piece.tensors[side]

    if not _takes_inputs_word(piece, plan, side):
        return [values]
    if plan.inputs not in SPLIT_FORMS:
        return [round_inputs(values, plan.inputs)]
    form = SPLIT_FORMS[plan.inputs]
    pieces = split_pieces(widen(values, np.float32), form)
    leads = side == "b" if plan.passes == "b-first" else side == "a"
    return [pieces[leading if leads else other] for leading, other in form.passes]


def dequantised(piece: Product, plan: Plan) -> Product:
    """The piece with its quantised operands in the format to which the plan dequantises them."""
    sides = [side for side in SIDES if _is_dequantised(piece, plan, side)]
    used = [name for side in sides for name in companions(side)] + ["alpha"] * (plan.alpha == "scale")
    return piece.without(*used).having(**{side: _dequantised(piece, plan, side) for side in sides})


def _dequantised(piece: Product, plan: Plan, side: Side) -> Array:
    """A CPU takes a few lines at a time, since each step would otherwise fill megabytes of fresh memory."""
    codes, across = piece.tensors[side], -3 - K_AXIS[side]
    count = max(_IN_CACHE * codes.shape[across] // max(codes.size, 1), _FEWEST_LINES)
    if is_on_device(codes) or codes.shape[across] <= count:
        return _dequantised_lines(piece, plan, side)
    names = piece.tensors.keys() & {side, *companions(side), "alpha"}
    by_line = {name: piece.tensors[name] for name in names if piece.tensors[name].shape[across] > 1}
    parts = []
    for first in range(0, codes.shape[across], count):
        some = slice(first, first + count)
        lines: Any = (..., some, slice(None)) if side == "a" else (..., some)
        parts.append(_dequantised_lines(piece.having(**{name: x[lines] for name, x in by_line.items()}), plan, side))
    return np.concatenate(parts, across)


def _dequantised_lines(piece: Product, plan: Plan, side: Side) -> Array:
    def stored(values: Array) -> Array:
        """By way of fp32, as a kernel with an fp32 scale does. With a 16-bit scale that step is as good as exact."""
        return values if plan.dequantise == "fp64" else values.astype(np.float32).astype(FORMATS[plan.dequantise])

    def rounded(values: Array) -> Array:
        return widen(stored(values))

    zero, scale, shift = (piece.value(f"{kind}_{side}") for kind in ("zero", "scale", "shift"))
    if side == "b" and plan.alpha == "scale":
        scale = (scale * piece.value("alpha")).astype(FORMATS[piece.accumulator]).astype(np.float64)
    match plan.rounding:
        case "product":
            return stored(rounded(piece.centred(side) * scale) + shift)
        case "scale":
            return stored(piece.centred(side) * rounded(scale) + rounded(shift))
        case "zero":
            return stored(piece.value(side) * scale + rounded(shift - zero * scale))
        case "terms":
            return stored(rounded(piece.value(side) * scale) + rounded(shift - zero * scale))
        case "code":
            return stored(rounded(piece.centred(side)) * scale + shift)
        case "factors":
            return stored(rounded(piece.centred(side)) * rounded(scale) + rounded(shift))
    values = piece.centred(side) * scale
    return stored(values + shift if f"shift_{side}" in piece.tensors else values)
