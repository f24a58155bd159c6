"""Compute a product as a plan would, bit for bit."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np

from gemmrepro.core.formats import FORMATS, Array, bits_differ
from gemmrepro.errors import InputError
from gemmrepro.machine import cores
from gemmrepro.products.complex import is_complex
from gemmrepro.products.groups import output_shape, split_groups
from gemmrepro.products.operands import OPERANDS, SIDES, Operands
from gemmrepro.products.product import Product, Region, is_on_device, is_piece_on_device, piece_on_host
from gemmrepro.products.simulation import epilogue, kernel
from gemmrepro.products.simulation.feeding import feed
from gemmrepro.products.simulation.objections import is_all_integer
from gemmrepro.products.simulation.objections import objection as objection
from gemmrepro.products.simulation.plan import Plan, parse

# Each thread holds one tile, so this also bounds the memory.
THREADS = min(cores(), 8)
TILE_OUTPUTS = 2**17
_DEVICE_TILE = 2**24, 2**25  # elements of the output and of each factor; these need about 1 GiB
_PANEL = 32  # lines that a GPU keeps room for, however few a batch has
_NET = 16
_MISSED_LINES = 64  # that come to the CPU


def replay(operands: Operands, plan: str | Plan) -> Array:
    """One plan serves all groups. Elements that are in no group are zero."""
    plan = parse(plan) if isinstance(plan, str) else plan
    if is_complex(operands):
        raise InputError("a complex product cannot be replayed: no plan says in which order its parts are added")
    if operands.group_ends is not None:
        groups = split_groups(operands)
        out = np.zeros(output_shape(operands), FORMATS[plan.out])
        for group in groups:
            out[group.place] = replay(group.operands, plan)
        return out

    product = Product.of(operands)
    if reason := objection(plan, product):
        raise InputError(f"plan '{plan}' cannot run on these tensors: {reason}")
    out = np.empty(product.shape, FORMATS[plan.out])
    for region, values in replay_tiles(product, plan):
        out[region] = np.asarray(values)
    return out.reshape(product.out_shape)


def replays_in_place(product: Product) -> bool:
    """Whether its factors are on a GPU that can replay them."""
    return all(kernel.can_run_beside(product.tensors[side]) for side in SIDES)


def own_step(piece: Product) -> str:
    """The architecture of the GPU that holds the piece, or else the commonest."""
    return kernel.architecture_beside(piece.tensors["a"]) or "hopper"


def replays_at_once(piece: Product) -> bool:
    """Whether that GPU's tensor cores replay its own plans, which then cost less than the exact product."""
    return all(kernel.has_tensor_cores_beside(piece.tensors[side]) for side in SIDES)


def _where_it_runs(piece: Product, plan: Plan) -> Product:
    """Integer sums are exact in any order, so they need no kernel."""
    return piece if plan.step == "integer" or replays_in_place(piece) else piece_on_host(piece)


def replay_tiles(product: Product, plan: Plan) -> Iterator[tuple[Region, Array]]:
    product = _where_it_runs(product, plan)
    if is_piece_on_device(product):  # threads would not share the caller's CUDA stream
        outputs, inputs = _DEVICE_TILE
        spans = product.tiles_within(outputs, inputs * min(max(product.shape[1:]), _PANEL) // _PANEL)
        yield from ((region, replay_piece(product.take(region), plan)) for region in spans)
        return
    tiles = product.tiles(TILE_OUTPUTS)
    first = list(islice(tiles, 2))
    if len(first) == 1:  # then the threads share the one tile's sums, which takes them no memory
        yield first[0], replay_piece(product.take(first[0]), plan, threads=cores())
        return
    tiles = chain(first, tiles)
    with ThreadPoolExecutor(THREADS) as pool:
        while regions := list(islice(tiles, THREADS)):
            results = pool.map(lambda region: replay_piece(product.take(region), plan), regions)
            yield from zip(regions, results, strict=True)


def first_miss(product: Product, plan: Plan, most_terms: float) -> tuple[Product, Array] | None:
    """A piece of the output that the plan does not give, and the elements that it gets wrong there.

    A product of more than `most_terms` is replayed on a net of elements that meets every row, column and tile.
    """
    is_small = math.prod(product.shape) * product.k <= most_terms
    parts = [product] if is_small else map(product.take, _net(product))
    for part in parts:
        part = _where_it_runs(part, plan)
        for region, values in replay_tiles(part, plan):
            piece = part.take(region)
            wrong = bits_differ(values, piece.tensors["out"])
            if wrong.any():
                return _missed(piece, wrong)
    return None


def _missed(piece: Product, wrong: Array) -> tuple[Product, Array]:
    """On the CPU. From a GPU only a few lines come, which all have a wrong element."""
    if not is_on_device(wrong):
        return piece, wrong
    batch = np.flatnonzero(np.asarray(wrong.any((1, 2))))[:1]
    rows = np.flatnonzero(np.asarray(wrong[batch[0]].any(1)))[:_MISSED_LINES]
    in_rows = np.asarray(wrong[batch[0]][rows])
    columns = np.flatnonzero(in_rows.any(0))[:_MISSED_LINES]
    return piece_on_host(piece.take(Region(batch, rows, columns))), in_rows[None, :, columns]


def _net(product: Product) -> Iterator[Region]:
    """One element in each row of every 16 x 16 tile, in the column whose number is the row's with its bits reversed.

    So any aligned block of 16 elements holds one, whatever its shape (a Hammersley set).
    """
    _, m, n = product.shape
    row_step, column_step = min(m, _NET), min(n, _NET)
    for row in range(_NET):
        column = int(f"{row:04b}"[::-1], 2)
        yield Region(slice(None), slice(row % row_step, m, row_step), slice(column % column_step, n, column_step))


def replay_piece(piece: Product, plan: Plan, threads: int = 1) -> Array:
    return epilogue.store(replay_unstored(piece, plan, threads), plan)


def replay_unstored(piece: Product, plan: Plan, threads: int = 1) -> Array:
    """The result just before its last rounding to the output's format."""
    piece = _where_it_runs(piece, plan)
    with np.errstate(all="ignore"):
        if plan.step != "integer":
            fed = feed(piece, plan)
            return epilogue.unstored(plan, fed.rest, partial(kernel.multiply, plan, fed, threads=threads))
        if is_all_integer(piece, plan):
            return integer_product(piece)
        codes = {name: x for name, x in piece.tensors.items() if name in ("a", "b", "zero_a", "zero_b")}
        sums = integer_product(replace(piece, tensors=codes, activation=""))
        return epilogue.unstored(plan, piece, lambda gain, start: kernel.fma(gain, sums.astype(start.dtype), start))


def replay_sums(piece: Product, plan: Plan) -> Array:
    """The sums before the epilogue, with only the scales that vary along k."""
    fed = feed(_where_it_runs(piece, plan), plan)
    one, zero = (np.full((1, 1, 1), value, FORMATS[piece.accumulator]) for value in (1, 0))
    return kernel.multiply(plan, fed, one, np.broadcast_to(zero, piece.sum_shape), threads=cores())


def integer_product(piece: Product) -> Array:
    """Of a piece whose operands are all integers, as int64. Beyond that range it wraps."""

    def whole(name: str) -> Array:
        return piece.tensors[name].astype(np.int64) if name in piece.tensors else np.array(OPERANDS[name].neutral)

    if piece.tensors.keys() & {"zero_a", "zero_b", "shift_a", "shift_b"} or piece.scaled_along_k:
        a, b = piece.dequantised("a").astype(np.int64), piece.dequantised("b").astype(np.int64)
    else:
        a, b = whole("a") * whole("scale_a"), whole("b") * whole("scale_b")
    wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
    fits_fp64 = not (a.size and b.size) or piece.k * np.abs(wide_a).max() * np.abs(wide_b).max() < 2**53
    sums = (wide_a @ wide_b).astype(np.int64) if fits_fp64 else np.asarray(a) @ np.asarray(b)  # no GPU has that
    result = whole("alpha") * sums + whole("beta") * whole("c") + whole("bias")
    scaled: Array = whole("scale_out") * (np.maximum(result, 0) if piece.activation == "relu" else result)
    return scaled
