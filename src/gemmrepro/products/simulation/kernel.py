"""The bridge to the C in native/, which adds products in a plan's order. Nothing is loaded until first use."""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from gemmrepro.core.formats import Array, finite_part, widen
from gemmrepro.machine import cores
from gemmrepro.products.blocks import count_blocks, per_line
from gemmrepro.products.product import is_on_device
from gemmrepro.products.simulation.feeding import Feed
from gemmrepro.products.simulation.interface import Lines, depth_of, lines_of, orders_of
from gemmrepro.products.simulation.plan import Plan

LANES = 16  # the most dot products that `try_plans` takes

_INTERFACE = 2  # as in native/replay.c
_LEAST_TERMS_OF_A_THREAD = 2**24  # a few milliseconds of work, which pays for starting it


class _Lines(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("strides", ctypes.c_int64 * 3)]


class _Operand(ctypes.Structure):
    _fields_ = [("values", _Lines), ("scales", _Lines), ("least", ctypes.c_int32), ("least_scale", ctypes.c_int32)]


def can_run_beside(array: Array) -> bool:
    """Whether the products of an array that is on a GPU can be added there."""
    return is_on_device(array) and bool(_on_device().can_run_beside(array))


def has_tensor_cores_beside(array: Array) -> bool:
    return is_on_device(array) and bool(_on_device().has_tensor_cores_beside(array))


def architecture_beside(array: Array) -> str | None:
    return cast(str | None, _on_device().architecture_beside(array)) if is_on_device(array) else None


def multiply(plan: Plan, fed: Feed, gain: Array, start: Array, threads: int = 1) -> Array:
    """`start + gain * (a @ b)`, not yet rounded to the output, where the factors are. `start` has its shape."""
    a, b = lines_of(plan, fed)
    if is_on_device(a.values) and (sums := _on_device().multiply_at_once(plan, fed, a, b, gain, start)) is not None:
        return cast(Array, sums)
    add: Callable[..., Array] = _on_device().multiply if is_on_device(a.values) else partial(_multiply, threads=threads)
    if np.isfinite(a.values).all() and np.isfinite(b.values).all():
        return add(plan, fed, a, b, gain, start)

    total = add(plan, fed, _finite(a), _finite(b), gain, start)
    # What an infinity or a NaN does to a sum is the same in every order. Split inputs have it in their largest piece.
    scaled_a = widen(fed.a.passes[-1]) * per_line(fed.a.scales, -1, fed.scale_block, fed.rest.k)
    scaled_b = widen(fed.b.passes[-1]) * per_line(fed.b.scales, -2, fed.scale_block, fed.rest.k)
    special = gain * (scaled_a @ scaled_b) + start
    return np.where(np.isfinite(special), total, special.astype(total.dtype))


def _multiply(plan: Plan, fed: Feed, a: Lines, b: Lines, gain: Array, start: Array, threads: int) -> Array:
    total, order, columns = np.array(start, order="C"), orders_of([plan], fed), _operand(b)

    def add_rows(span: slice) -> None:
        scales = a.scales[:, span] if a.scales.shape[1] > 1 else a.scales
        rows = _operand(a._replace(values=a.values[:, span], scales=scales))
        part = np.ascontiguousarray(total[:, span])
        gains = np.broadcast_to(gain, total.shape)[:, span]
        _call("multiply", order.ctypes, rows, columns, *part.shape, depth_of(fed), gain=gains, total=part)
        total[:, span] = part

    _share(add_rows, total.shape[1], total.size * fed.rest.k, threads)
    return total


def _share(work: Callable[[slice], None], count: int, terms: int, threads: int) -> None:
    """Among as many of these threads as so many terms pay for."""
    threads = min(threads, terms // _LEAST_TERMS_OF_A_THREAD)
    if threads <= 1:
        return work(slice(None))
    each = count_blocks(count, threads)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, (slice(first, first + each) for first in range(0, count, each))))


def try_plans(plans: Sequence[Plan], fed: Feed, gain: Array, start: Array) -> Array:
    """The same for a piece of at most `LANES` sums, under plans that are fed alike. Plans are the first axis."""
    batches, _, columns = fed.rest.sum_shape
    count = batches * columns

    def one_line_per_sum(lines: Lines) -> _Operand:
        values, scales = (
            np.broadcast_to(x, (batches, columns, x.shape[-1])).reshape(1, count, x.shape[-1]) for x in lines[:2]
        )
        return _operand(_finite(lines._replace(values=values, scales=scales)))

    a, b = map(one_line_per_sum, lines_of(plans[0], fed))
    orders = orders_of(plans, fed)
    total = np.array(np.broadcast_to(start, (len(plans), batches, 1, columns)), order="C")

    def try_some(span: slice) -> None:
        some = orders[span]
        _call("try_orders", some.ctypes, len(some), a, b, count, depth_of(fed), gain=gain, total=total[span])

    _share(try_some, len(plans), len(plans) * LANES * fed.rest.k, cores())
    return total


def fma(x: Array, y: Array, z: Array) -> Array:
    """`x * y + z`, rounded once."""
    if any(map(is_on_device, (x, y, z))):
        return cast(Array, _on_device().fma(x, y, z))
    x, y, total = (np.array(each, order="C") for each in np.broadcast_arrays(x, y, z))
    _library(total.dtype.name).fuse(x.ctypes, y.ctypes, ctypes.c_int64(total.size), total.ctypes)
    return total


def _on_device() -> Any:
    from gemmrepro.products.simulation import device_kernel  # imports torch

    return device_kernel


def _finite(lines: Lines) -> Lines:
    return lines._replace(values=finite_part(lines.values))


def _operand(lines: Lines) -> _Operand:
    arrays = [np.require(x, requirements=["ALIGNED"]) for x in (lines.values, lines.scales)]
    operand = _Operand(*map(_lines, arrays), lines.least, lines.least_scale)
    operand.arrays = arrays  # they must live as long as the pointers to them
    return operand


def _lines(array: Array) -> _Lines:
    strides = [step // array.itemsize if size > 1 else 0 for step, size in zip(array.strides, array.shape, strict=True)]
    return _Lines(array.ctypes.data, tuple(strides))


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
