"""The bridge to the C in native/, which adds products in a plan's order. Nothing is loaded until first use."""

import ctypes
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from gemmrepro.core.formats import Array, finite_part, limits, widen
from gemmrepro.products.blocks import count_blocks, per_line
from gemmrepro.products.simulation.architectures import STEPS
from gemmrepro.products.simulation.feeding import Factor, Feed
from gemmrepro.products.simulation.plan import FOLD_WAYS, MOST_STAGES, SCALE_ORDERS, Plan, stages_of

LANES = 16  # the most dot products that `try_plans` takes

_INTERFACE = 2  # as in native/replay.c
_LEAST_TERMS_OF_A_THREAD = 2**24  # a few milliseconds of work, which pays for starting it
_NEVER = 2**31 - 1
# As `Format` in step.h. Zeros mean that nothing is rounded.
_UNROUNDED = (0, 0, 0)
_FORMATS = {"fp32": _UNROUNDED} | {name: limits(name)[:3] for name in ("fp16", "bf16")}


class _Lines(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("strides", ctypes.c_int64 * 3)]


class _Operand(ctypes.Structure):
    _fields_ = [("values", _Lines), ("scales", _Lines), ("least", ctypes.c_int32), ("least_scale", ctypes.c_int32)]


class _Depth(ctypes.Structure):
    _fields_ = [("k", ctypes.c_int64), ("passes", ctypes.c_int64), ("scale_block", ctypes.c_int64)]


def multiply(plan: Plan, fed: Feed, gain: Array, start: Array, threads: int = 1) -> Array:
    """`start + gain * (a @ b)`, not yet rounded to the output. `start` has the result's shape."""
    total = np.array(start, order="C")
    rows, columns = _finite_passes(fed.a.passes), _finite_passes([x.mT for x in fed.b.passes])
    b = _operand(plan, fed.b, columns, fed.b.scales.mT)
    order = _orders([plan], fed)

    def add_rows(span: slice) -> None:
        scales = fed.a.scales
        a = _operand(plan, fed.a, rows[:, span], scales[:, span] if scales.shape[1] > 1 else scales)
        part = np.ascontiguousarray(total[:, span])
        gains = np.broadcast_to(gain, total.shape)[:, span]
        _call("multiply", order.ctypes, a, b, *part.shape, _depth(fed), gain=gains, total=part)
        total[:, span] = part

    threads = min(threads, total.size * fed.rest.k // _LEAST_TERMS_OF_A_THREAD)
    if threads > 1:
        height = count_blocks(total.shape[1], threads)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(add_rows, (slice(first, first + height) for first in range(0, total.shape[1], height))))
    else:
        add_rows(slice(None))

    largest_a, largest_b = fed.a.passes[-1], fed.b.passes[-1]
    if np.isfinite(largest_a).all() and np.isfinite(largest_b).all():
        return total
    # What an infinity or a NaN does to a sum is the same in every order.
    scaled_a = widen(largest_a) * per_line(fed.a.scales, -1, fed.scale_block, fed.rest.k)
    scaled_b = widen(largest_b) * per_line(fed.b.scales, -2, fed.scale_block, fed.rest.k)
    special = gain * (scaled_a @ scaled_b) + start
    return np.where(np.isfinite(special), total, special.astype(total.dtype))


def try_plans(plans: Sequence[Plan], fed: Feed, gain: Array, start: Array) -> Array:
    """The same for a piece of at most `LANES` sums, under plans that are fed alike. Plans are the first axis."""
    batches, _, columns = fed.rest.sum_shape
    count = batches * columns

    def one_line_per_sum(lines: Array) -> Array:
        length = lines.shape[-1]
        return np.broadcast_to(lines, (batches, columns, length)).reshape(1, count, length)

    values_a = _finite_passes(fed.a.passes)
    values_b = _finite_passes([x.mT for x in fed.b.passes])
    a = _operand(plans[0], fed.a, one_line_per_sum(values_a), one_line_per_sum(fed.a.scales))
    b = _operand(plans[0], fed.b, one_line_per_sum(values_b), one_line_per_sum(fed.b.scales.mT))
    orders = _orders(plans, fed)
    total = np.array(np.broadcast_to(start, (len(plans), batches, 1, columns)), order="C")
    _call("try_orders", orders.ctypes, len(plans), a, b, count, _depth(fed), gain=gain, total=total)
    return total


def fma(x: Array, y: Array, z: Array) -> Array:
    """`x * y + z`, rounded once."""
    x, y, total = (np.array(each, order="C") for each in np.broadcast_arrays(x, y, z))
    _library(total.dtype.name).fuse(x.ctypes, y.ctypes, ctypes.c_int64(total.size), total.ctypes)
    return total


def _finite_passes(passes: list[Array]) -> Array:
    """The passes one after another along k, which is the last axis."""
    return finite_part(passes[0] if len(passes) == 1 else np.concatenate(passes, axis=-1))


def _operand(plan: Plan, factor: Factor, values: Array, scales: Array) -> _Operand:
    arrays = [np.require(x, requirements=["ALIGNED"]) for x in (values, scales)]
    least = limits(factor.format.replace("tf32", "fp32")).least if plan.step in STEPS else 0
    least_scale = limits(factor.scale_format).least if plan.scales == "step" else 0
    operand = _Operand(*map(_lines, arrays), least, least_scale)
    operand.arrays = arrays  # they must live as long as the pointers to them
    return operand


def _lines(array: Array) -> _Lines:
    strides = [step // array.itemsize if size > 1 else 0 for step, size in zip(array.strides, array.shape, strict=True)]
    return _Lines(array.ctypes.data, tuple(strides))


def _depth(fed: Feed) -> _Depth:
    return _Depth(fed.rest.k, len(fed.a.passes), fed.scale_block)


def _orders(plans: Sequence[Plan], fed: Feed) -> Array:
    """For each plan, the fields of `Order` in order.h. The plans differ only in how they cut K."""
    k = fed.rest.k
    arithmetic = _arithmetic(plans[0], fed)
    orders = []
    for plan in plans:
        slicing = (plan.slices(k), plan.width(k), plan.deal, plan.leftover or 1)
        sharing = (plan.lanes.parts, plan.lanes.multiple if plan.lanes.parts > 1 else _NEVER)
        chunking = (plan.chunk or _NEVER, plan.tile)
        orders.append((*arithmetic, *slicing, *sharing, *chunking, plan.buffers, *_fold(plan.fold)))
    return np.array(orders, np.int32)


def _arithmetic(plan: Plan, fed: Feed) -> tuple[int, ...]:
    # Where scales are applied between steps, each block is summed in fp32, and the accumulator is their total.
    scales_between = fed.scale_block and plan.scales != "step"
    in_step, of_blocks = ("fp32", plan.accumulator) if scales_between else (plan.accumulator, "fp32")
    step = (0, 0, 0, 0, 0)
    if own := fed.step:
        floor = own.floor_fp16 if in_step == "fp16" else own.floor
        step = (plan.block or own.block, own.fraction, own.kept, floor, own.method)
    products = limits(plan.products)[:3] if plan.products else _UNROUNDED
    formats = (*_FORMATS[of_blocks], *_FORMATS[plan.partials], *_FORMATS[plan.join])
    return *step, *_FORMATS[in_step], *products, *formats, SCALE_ORDERS.index(plan.scales), plan.fuse == "start"


@lru_cache(maxsize=4096)
def _fold(fold: str) -> tuple[int, ...]:
    stages = [(stage.size, stage.stride, FOLD_WAYS.index(stage.way)) for stage in stages_of(fold)]
    stages += [(0, 0, 0)] * (MOST_STAGES - len(stages))
    return fold == "tree", *chain(*stages)


def _call(function: str, *arguments: Any, gain: Array, total: Array) -> None:
    gains = np.array(np.broadcast_to(gain, total.shape), total.dtype, order="C")
    typed = (ctypes.c_int64(x) if isinstance(x, int) else x for x in arguments)
    if not getattr(_library(total.dtype.name), function)(*typed, gains.ctypes, total.ctypes):
        raise MemoryError("not enough memory to replay")


@cache
def _library(real: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(Path(__file__).with_name("native") / f"replay-{real}.so"))
    # An editable install keeps its library when the source moves on, and a stale one would give wrong bits silently.
    if not hasattr(library, "interface") or library.interface() != _INTERFACE:
        raise RuntimeError("gemmrepro's replay library was built from older source; install gemmrepro again")
    return library
