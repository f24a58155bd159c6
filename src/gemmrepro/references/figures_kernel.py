"""The figures of figures.py as one Triton kernel, in fp64. fused_figures.py launches it once for each stage.

A stage needs sums over whole rows or columns from the one before. So each tile adds its part to `sums`, which starts
as zeros, and holds the figures, then the sums of each row, and then those of each column.
"""

import triton
import triton.language as tl

from gemmrepro.judge import thresholds
from gemmrepro.references import fused_figures

_Stage = fused_figures.Stage
_NOISE_OF_ROWS, _USUAL_ROW = tl.constexpr(_Stage.NOISE_OF_ROWS.value), tl.constexpr(_Stage.USUAL_ROW.value)
_ROWS, _COLUMNS = tl.constexpr(_Stage.ROWS.value), tl.constexpr(_Stage.COLUMNS.value)
_ELEMENTS = tl.constexpr(_Stage.ELEMENTS.value)

_FOR_ALL, _FOR_ROW = tl.constexpr(fused_figures.SUMS_FOR_ALL), tl.constexpr(fused_figures.SUMS_FOR_ROW)
_FOR_COLUMN = tl.constexpr(fused_figures.SUMS_FOR_COLUMN)
_USUAL = tl.constexpr(fused_figures.FIGURES)  # the place of two sums over the rows, after the figures

_SCREENED_ROWS, _MOST_POOLING = tl.constexpr(thresholds.SCREENED_ROWS), tl.constexpr(thresholds.MOST_POOLING)
_EXPONENT_BITS = tl.constexpr(0x7F800000)  # of fp32
_TINY, _HUGE = tl.constexpr(2.0**-1022), tl.constexpr(2.0**1023)
_LEAST_NORMAL_FP32 = tl.constexpr(2.0**-126)


@triton.jit(
    do_not_specialize=("stage", "batches", "height", "width"), do_not_specialize_on_alignment=("out", "exact", "noisy")
)
def add_figures(
    stage: tl.int32, sums, out, exact, noisy, batches: tl.int64, height: tl.int64, width: tl.int64,
    least, column_luck, louder, slack, unit, tiny, largest, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """`unit`, `tiny` and `largest` are those of the output's format. With no `column_luck`, columns are not pooled."""
    row_tiles, column_tiles = tl.cdiv(height, HEIGHT), tl.cdiv(width, WIDTH)
    batch, tile = tl.program_id(0) // (row_tiles * column_tiles), tl.program_id(0) % (row_tiles * column_tiles)
    row_tile, column_tile = tile // column_tiles, tile % column_tiles
    rows, columns = row_tile * HEIGHT + tl.arange(0, HEIGHT), column_tile * WIDTH + tl.arange(0, WIDTH)
    has_row, has_column = rows < height, columns < width
    of_rows = sums + _FOR_ALL + (batch * height + rows) * _FOR_ROW
    of_columns = sums + _FOR_ALL + batches * height * _FOR_ROW + (batch * width + columns) * _FOR_COLUMN

    if stage == _USUAL_ROW:
        if column_tile == 0:
            ratio = tl.load(of_rows, has_row, 0) / tl.load(of_rows + 1, has_row, 1)
            counts = (ratio > 0) & (ratio < _HUGE)
            _add(sums + _USUAL, tl.sum(tl.log(tl.where(counts, ratio, 1))) / 2)
            _add(sums + _USUAL + 1, tl.sum(counts.to(tl.float64)))
        return
    if stage > _ELEMENTS:
        if column_tile == 0:
            _raise(sums + 6, _loudest(of_rows + 5, has_row, louder, slack))
        if row_tile == 0:
            _raise(sums + 7, _loudest(of_columns + 1, has_column, louder, slack))
        return

    is_element = has_row[:, None] & has_column[None, :]
    places = (batch * height + rows[:, None]) * width + columns[None, :]
    value = tl.load(exact + places, is_element, 0)
    noise = tl.abs(tl.load(noisy + places, is_element, 0) - value)
    if stage == _NOISE_OF_ROWS:
        _add_to_lines(of_rows, tl.sum(noise * noise, 1), has_row)
        _add_to_lines(of_rows + 1, tl.sum(value * value, 1), has_row)
        return

    usual_row = _geometric_mean(tl.load(sums + _USUAL), tl.load(sums + _USUAL + 1))
    own = tl.maximum(noise, tl.abs(value) * (usual_row * _SCREENED_ROWS + least), tl.PropagateNan.ALL)
    if stage == _ROWS:
        _add_to_lines(of_rows + 2, tl.sum(own * own, 1), has_row)
        _add_to_lines(of_rows + 3, tl.sum(tl.log(tl.where(own > 0, own, 1)), 1), has_row)
        _add_to_lines(of_rows + 4, tl.sum((own > 0).to(tl.float64), 1), has_row)
        return

    of_row = tl.sqrt(tl.load(of_rows + 2, has_row, 0) / width)
    if stage == _COLUMNS:
        share = own * tl.where(of_row > 0, 1 / of_row, 0)[:, None]
        _add_to_lines(of_columns, tl.sum(share * share, 0), has_column)
        return

    # As `pooled` in yardstick.py.
    of_column = tl.sqrt(tl.load(of_columns, has_column, 0) / height)
    of_column = tl.where(column_luck > 0, tl.maximum(tl.minimum(of_column * column_luck, 1), of_column), 1)
    typical = _geometric_mean(tl.load(of_rows + 3, has_row, 0), tl.load(of_rows + 4, has_row, 0))
    most = 2 * typical[:, None] + _MOST_POOLING * own
    deviation = tl.maximum(tl.maximum(tl.minimum(most, of_row[:, None] * of_column[None, :]), own), _TINY)

    stored = tl.load(out + places, is_element, 0)
    got = stored.to(tl.float32)
    binade = (got.to(tl.int32, bitcast=True) & _EXPONENT_BITS).to(tl.float32, bitcast=True)
    half_ulp = tl.maximum(tl.minimum(tl.maximum(binade, tiny), largest).to(tl.float64) * unit, _LEAST_NORMAL_FP32)
    # Triton's maximum drops a NaN. So noise that is not finite is made to show in the sums of the error.
    error = got.to(tl.float64) - value + own * 0
    excess = tl.maximum(tl.abs(error) - half_ulp, 0) / deviation
    squares = excess * excess
    expected = tl.where(is_element, 1 - tl.exp(-0.53 * (louder / 2) * deviation / half_ulp), 0)  # `share_in_excess`
    weight = 1 / (deviation * deviation + half_ulp * half_ulp / 3)

    _raise(sums, tl.max(tl.abs(error)))
    _add(sums + 1, tl.sum(tl.abs(error)))
    _add(sums + 2, tl.sum(error * error))
    _add(sums + 3, tl.sum(value * value))
    _add(sums + 4, tl.sum((got != value.to(tl.float32).to(stored.dtype).to(tl.float32)).to(tl.float64)))
    _raise(sums + 5, tl.max(squares))
    _add(sums + 8, tl.sum(squares))
    _add(sums + 9, tl.sum(expected))
    _add(sums + 10, tl.sum(error * value * weight))
    _add(sums + 11, tl.sum(value * value * weight))
    _add_to_lines(of_rows + 5, tl.sum(squares, 1), has_row)
    _add_to_lines(of_rows + 6, tl.sum(expected, 1), has_row)
    _add_to_lines(of_columns + 1, tl.sum(squares, 0), has_column)
    _add_to_lines(of_columns + 2, tl.sum(expected, 0), has_column)


@triton.jit
def _loudest(sums, has_line, louder, slack):
    """`sums` points at each line's squares, and what is expected of them follows."""
    return tl.max(tl.load(sums, has_line, 0) / (tl.load(sums + 1, has_line, 0) * louder * louder + slack))


@triton.jit
def _geometric_mean(sum_of_logarithms, count):
    return tl.where(count > 0, tl.exp(sum_of_logarithms / count), 0)


@triton.jit
def _add(pointer, value):
    tl.atomic_add(pointer, value, sem="relaxed")


@triton.jit
def _add_to_lines(pointers, values, has_line):
    tl.atomic_add(pointers, values, has_line, sem="relaxed")


@triton.jit
def _raise(pointer, value):
    tl.atomic_max(pointer, value, sem="relaxed")
