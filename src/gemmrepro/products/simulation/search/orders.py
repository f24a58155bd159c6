"""The ways in which real kernels cut K, ranked by how often they are met. docs/replay.md says who uses which."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product as combinations

from gemmrepro.products.simulation.plan import MOST_LANES, MOST_SLICES, UNCUT, Cut, Fields, Stage

# Orders that are tried together. They are made only if the search gets that far.
Group = Callable[[], list[Fields]]

_POWERS = (2, 4, 8, 16, 32, 64, 128)
_WARP = 32
# The widths of libraries' tiles along k, the commonest first. A slice is usually a whole number of them.
_TILES = (64, 128, 32)


def tensor_core_orders(k: int, block: int, hinted_counts: Sequence[int]) -> list[Group]:
    """For a step of `block` k. A group's place in the list is its rank."""
    # Slices of fp32 inputs may be aligned to 4 k, which is 16 bytes. The steps that take them are the short ones.
    fine_multiples = (8, 16, 256, 4) if block <= 8 else (8, 16, 256)

    def splits(fine: bool) -> list[Cut]:
        return _fine_splits(k, hinted_counts, fine_multiples) if fine else _coarse_splits(k, hinted_counts)

    return [
        lambda: [*_leftovers(k, block, [UNCUT])],
        lambda: [*_leftovers(k, block, splits(fine=False))],
        lambda: [*_leftovers(k, block, splits(fine=True)), *tinygemm(), *_xla(k)],
        lambda: [*_warps(k), *_dealt(k), *_fixed_widths(), *_long_last(k, (32, 64))],
    ]


def fma_orders(k: int, hinted_counts: Sequence[int]) -> list[Group]:
    return [
        lambda: [{}],
        lambda: [{"split": split} for split in _coarse_splits(k, hinted_counts)],
        lambda: [*_threads(k), *reductions(k)],
        lambda: [{"split": split} for split in _fine_splits(k, hinted_counts, (8, 16, 256, 4, 1))],
        lambda: [*_interleaved(k), *_dealt(k), *_long_last(k, (8, 16))],
    ]


def rounded_product_orders(k: int) -> list[Group]:
    """Code that rounds its products multiplies two tensors, and then sums along k."""
    return [lambda: [{}], lambda: [*reductions(k)], lambda: [*_threads(k)]]


def split_input_orders(k: int, block: int, hinted_counts: Sequence[int]) -> list[Group]:
    """Triton, and XLA through it, runs the passes on each tile from zero, and adds the result to a total.

    CUTLASS runs them on each instruction's k. Others make one whole product of each pass.
    """
    by_tile: list[Fields] = [{"tile": tile, "chunk": tile} for tile in (32, 64, 16, 128)]
    by_instruction: list[Fields] = [{"tile": block}, {"tile": block, "chunk": 16}, {"tile": block, "chunk": 32}]

    def xla() -> list[Fields]:
        orders: list[Fields] = []
        for turns in by_tile:
            # A tile that is twice as wide as a slice gives the same sums as the next narrower one.
            orders += [order | turns for order in _xla(k) if turns["tile"] < max(2 * order["lanes"].multiple, 32)]
        return orders

    def sliced() -> list[Fields]:
        splits = _coarse_splits(k, hinted_counts)
        return [{"split": split} | turns for turns in ({}, by_tile[0], by_instruction[0]) for split in splits]

    return [lambda: [*by_tile, *by_instruction, {}], xla, sliced]


def _widths(k: int, counts: Sequence[int], multiples: Sequence[int]) -> dict[int, Cut]:
    """One cut for each width below K that these counts and multiples give."""
    cuts: dict[int, Cut] = {}
    for multiple, count in combinations(multiples, counts):
        cut = Cut(count, multiple)
        if cut.width(k) < k:
            cuts.setdefault(cut.width(k), cut)
    return cuts


def _coarse_splits(k: int, hinted_counts: Sequence[int]) -> list[Cut]:
    tiled = _widths(k, (*hinted_counts, *range(2, MOST_SLICES + 1)), _TILES)
    # Tensor parallelism gives each GPU an equal share, whatever the tiles.
    equal = _widths(k, [count for count in (2, 4, 8, 16) if k % count == 0], (1,))
    return [*tiled.values(), *(cut for width, cut in equal.items() if width not in tiled)]


def _fine_splits(k: int, hinted_counts: Sequence[int], multiples: Sequence[int]) -> list[Cut]:
    coarse = {cut.width(k) for cut in _coarse_splits(k, hinted_counts)}
    fine = _widths(k, (*hinted_counts, *range(2, MOST_SLICES + 1)), multiples)
    return [cut for width, cut in fine.items() if width not in coarse]


def _leftovers(k: int, block: int, splits: list[Cut]) -> Iterator[Fields]:
    """CUTLASS starts a slice with its odd k. That moves the steps' edges, unless the slices are whole steps."""
    for split in splits:
        yield {"split": split}
        width = max(split.width(k), 1)
        tiles = {(width % tile, k % width % tile): tile for tile in (128, 64, 32, 16)}
        for odd in sorted(tiles):
            if any(count % block for count in odd):
                yield {"split": split, "leftover": tiles[odd]}


def _warps(k: int) -> Iterator[Fields]:
    """Warps that share a tile's K."""
    for count, stripe in combinations((2, 3, 4, 8, 16), (16, 32, 64, 128)):
        yield {"lanes": Cut(count, stripe)}
    for split, count, stripe in combinations(_widths(k, range(2, 17), (64,)).values(), (2, 4), (16, 32)):
        yield {"split": split, "lanes": Cut(count, stripe)}


def _dealt(k: int) -> Iterator[Fields]:
    """Triton's split-K, whose slices take tiles in turn."""
    for count, tile in combinations((2, 3, 4, 8, 16, 32), (16, 32, 64, 128, 256)):
        if tile < k:
            yield {"split": Cut(count), "deal": tile}


def tinygemm() -> Iterator[Fields]:
    """PyTorch's kernel for 4-bit weights. Eight warps take runs of k, and each instruction starts from zero."""
    for run in (128, 64, 32):
        yield {"lanes": Cut(8, run), "chunk": 16}


def _xla(k: int) -> Iterator[Fields]:
    """XLA cuts K into a power of two of slices, aligned to 16 bytes, and sums them with a kernel of its own."""
    for count in _POWERS:
        for width in sorted({Cut(count, multiple).width(k) for multiple in (4, 8)}):
            if width < k:
                for fold in _compiled_folds(count, pairs=True):
                    yield {"lanes": Cut(count, width), "fold": fold}


def _compiled_folds(count: int, pairs: bool) -> Iterator[str]:
    """How Triton sums an axis: within each thread, then across a warp's threads, then across the warps.

    Within a thread, newer versions add neighbours in pairs and older ones add in order.
    """
    for threads, warps in combinations((1, 2, 4, 8, 16, _WARP), (1, 2, 4, 8)):
        apart = threads * warps
        # One thread in each of several warps adds as several threads of one warp do.
        if apart <= count and (threads > 1 or warps == 1):
            own = Stage(count // apart, apart, "p" if pairs else "s")
            yield _fold(own, Stage(threads, 1, "t"), Stage(warps, 1, "t"))


def _fold(*stages: Stage) -> str:
    return ",".join(str(stage) for stage in stages if stage.size > 1) or "serial"


def _fixed_widths() -> Iterator[Fields]:
    """Kernels that add each tile's product to a total, or whose slices have a set width."""
    return ({"slice": 2**bits} for bits in range(4, 13))


def _long_last(k: int, tiles: Sequence[int]) -> Iterator[Fields]:
    """CUTLASS's GemmSplitKParallel gives each slice a whole number of tiles, and the last one what remains."""
    for count, tile in combinations(range(2, min(16, k // max(tiles)) + 1), tiles):
        for leftover in (0, tile) if k % tile else (0,):
            yield {"split": Cut(count, tile), "last": "long", "leftover": leftover}


def _threads(k: int) -> Iterator[Fields]:
    """cuBLAS's gemv and gemmSN kernels, and CPU BLAS, which works through K in panels."""
    for count, stripe, fold in combinations(_POWERS, (1, 2, 4, 8), ("tree", "serial")):
        yield {"lanes": Cut(count, stripe), "fold": fold}
    for count, chunk in combinations((4, 8, 16, 32), (4, 8, 16, 32, 64)):
        yield {"lanes": Cut(count), "chunk": chunk}
        yield {"lanes": Cut(count), "slice": count * chunk}
    for count in _POWERS[:5]:
        yield {"lanes": Cut(count, min(max(Cut(count).width(k), 1), 64)), "fold": "tree"}
        yield from ({"split": Cut(count), "chunk": chunk} for chunk in (16, 128, 256) if count * chunk < k)
    yield from ({"slice": width} for width in range(32, 513, 32))


def reductions(k: int) -> Iterator[Fields]:
    """Kernels that sum products along an axis, with no tensor cores."""
    yield from _torch_sums(k)
    yield from _triton_sums(k)


def _torch_sums(k: int) -> Iterator[Fields]:
    """`torch.sum`, as ATen's Reduce.cuh arranges it. A thread has 4 accumulators, or one per value of a load."""
    # Where k is not the contiguous axis, the rows of a thread block share it. If that leaves each 256 values or more,
    # several blocks share it too, until each thread has 16 values, and the rows then sum the blocks' results.
    for rows in (1, *_POWERS):
        per_thread = -(-k // rows)
        for blocks in (1, -(-per_thread // 16)) if rows > 1 and per_thread >= 256 else (1,):
            own, across_rows = Stage(4, rows * blocks, "s"), Stage(rows, 1, "t")
            across_blocks = (Stage(-(-blocks // rows), rows, "s"), across_rows) if blocks > 1 else ()
            if 4 * rows * blocks <= MOST_LANES:
                yield {"lanes": Cut(4 * rows * blocks), "fold": _fold(own, across_rows, *across_blocks)}
    # Where it is, the threads of a row share it, and then the rows.
    for load, (width, rows) in combinations((4, 8), ((32, 1), (32, 16), (64, 8), (128, 4), (256, 2), (512, 1))):
        fold = _fold(Stage(load, 1, "s"), Stage(width, 1, "t"), Stage(rows, 1, "t"))
        yield {"lanes": Cut(load * width * rows), "fold": fold}


def _triton_sums(k: int) -> Iterator[Fields]:
    """`tl.sum` of a tile that has gathered all K, or of all K at once, as XLA does for a matrix and a vector."""
    whole = 1 << max(k - 1, 1).bit_length()
    for count in dict.fromkeys((128, 64, 256, 32, 512, 1024, min(whole, MOST_LANES))):
        if count <= whole or count <= 128:
            for fold in dict.fromkeys((*_compiled_folds(count, pairs=False), *_compiled_folds(count, pairs=True))):
                yield {"lanes": Cut(count), "fold": fold}


def _interleaved(k: int) -> Iterator[Fields]:
    """cuBLAS's xmma kernels deal tiles of 8 k out to at most 128 slices in turn."""
    for count in range(2, min(k // 8, 128) + 1):
        for buffers in dict.fromkeys((0, (count + 1) // 2, count - 1, 1)):
            yield {"lanes": Cut(count, 8), "buffers": buffers}
