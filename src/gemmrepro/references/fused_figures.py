"""The screen's figures on a GPU, from at most six launches of figures_kernel.py. PyTorch's operators take ninety."""

import math
from enum import IntEnum
from functools import lru_cache

import torch

from gemmrepro.core.triton import TritonKernel
from gemmrepro.judge import thresholds
from gemmrepro.references.figures import Figures, Limits

FIGURES = len(Figures._fields)
SUMS_FOR_ALL, SUMS_FOR_ROW, SUMS_FOR_COLUMN = FIGURES + 2, 7, 3

_FORMATS = {dtype: torch.finfo(dtype) for dtype in (torch.float16, torch.bfloat16, torch.float32)}
# The usual tile, one for long vectors, and one for small images. Each is compiled on its own.
_TILES = ((16, 64), (1, 2048), (8, 8))
_LITTLE_WORK = 1 << 24  # elements, with the padding of tiles. It takes no longer than the launches do
_ELEMENTS_OF_A_WARP = 256

_KERNEL = TritonKernel("gemmrepro.references.figures_kernel", "add_figures")


class Stage(IntEnum):
    NOISE_OF_ROWS = 0
    USUAL_ROW = 1  # how noisy a row is for its size
    ROWS = 2  # the deviations along each
    COLUMNS = 3
    ELEMENTS = 4
    LOUDEST_LINES = 5


def fused_figures(out: torch.Tensor, exact: torch.Tensor, noisy: torch.Tensor, limits: Limits) -> torch.Tensor | None:
    """None if the kernel does not take such an output, which must have been last rounded to its own format."""
    form = _FORMATS.get(out.dtype)
    if form is None or not exact.dtype == noisy.dtype == torch.float64:
        return None
    batches, height, width = limits.shape
    pools_columns = limits.is_noisy and height > 1
    stages = [Stage.NOISE_OF_ROWS, Stage.USUAL_ROW] if limits.may_cancel else []
    stages += [Stage.ROWS, Stage.COLUMNS, Stage.ELEMENTS] if pools_columns else [Stage.ROWS, Stage.ELEMENTS]
    stages += [Stage.LOUDEST_LINES] if limits.is_noisy else []

    sums = exact.new_zeros(SUMS_FOR_ALL + batches * (height * SUMS_FOR_ROW + width * SUMS_FOR_COLUMN))
    column_luck = 1 + thresholds.LUCK_OF_COLUMNS / math.sqrt(height) if pools_columns else 0.0
    tile, blocks = _tiling(limits.shape)
    arguments = (
        *(sums, out.contiguous(), exact.contiguous(), noisy.contiguous(), *limits.shape),
        *(thresholds.LEAST_NOISE * limits.unit, column_luck, limits.louder, limits.slack),
        *(form.eps / 2, form.tiny, form.max, *tile),
    )
    warps = math.ceil(math.prod(tile) / _ELEMENTS_OF_A_WARP)
    for stage in stages:
        if not _KERNEL.launch(out.device, blocks, (stage.value, *arguments), (out.dtype, tile), num_warps=warps):
            return None
    return sums[: FIGURES if limits.is_noisy else Figures._fields.index("worst_row")]


@lru_cache(maxsize=256)
def _tiling(shape: tuple[int, int, int]) -> tuple[tuple[int, int], int]:
    """The tile that needs the least padding, unless the usual one will do, and the number of blocks."""
    batches, height, width = shape
    blocks = {tile: batches * math.ceil(height / tile[0]) * math.ceil(width / tile[1]) for tile in _TILES}
    work = {tile: count * math.prod(tile) for tile, count in blocks.items()}
    usual = _TILES[0]
    tile = usual if work[usual] <= max(_LITTLE_WORK, 2 * math.prod(shape)) else min(work, key=work.__getitem__)
    return tile, blocks[tile]
