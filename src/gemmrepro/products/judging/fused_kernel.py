"""The screen's test of quiet outputs as one Triton kernel, on the 16-bit tensor cores. fused.py launches it.

A tile takes up to three passes along K, and stops after the first that passes it:

1. One chain, as most kernels add. An output that is this sum, rounded, is that of a legal kernel in every bit.
2. Sums that stand in for the exact ones. They start afresh every `DEPTH` terms and are added in fp32, so they err far
   less than a chain does. The limit is u * sqrt(K) * max(peak, norm), less what they may err, and then what cutting
   loses, which is measured by how far the chain is from these sums.
3. The norm, which only raises the limit.

No size or stride is specialised on, so a new shape compiles nothing. `a` and `b` are dense along one axis and padded to
whole runs of `RUN` there. Their strides are counted in runs, which tells the compiler that they are aligned.
"""

import triton
import triton.language as tl

RUN = tl.constexpr(16)
DEPTH = tl.constexpr(128)

_EXPONENT_BITS = tl.constexpr(0x7F800000)  # of fp32
_HUGE = tl.constexpr(2.0**120)
_ROWS_TOGETHER = tl.constexpr(8)  # of tiles that run at the same time, and so share their columns of b in the cache

_EPILOGUE = ("out", "c", "bias", "scale_a", "scale_b")
_COUNTS = (
    *("m", "n", "k", "row_tiles", "a_batch", "a_line", "b_batch", "b_line"),
    *(f"{name}_{axis}" for name in _EPILOGUE for axis in ("batch", "row", "column")),
)


@triton.jit(do_not_specialize=_COUNTS, do_not_specialize_on_alignment=(*_EPILOGUE, "ends"))
def find_doubt(
    doubted, tallies, ends, m: tl.int32, n: tl.int32, k: tl.int32, row_tiles: tl.int32,
    a, a_batch: tl.int64, a_line: tl.int64,
    b, b_batch: tl.int64, b_line: tl.int64,
    out, out_batch: tl.int64, out_row: tl.int64, out_column: tl.int64,
    c, c_batch: tl.int64, c_row: tl.int64, c_column: tl.int64,
    bias, bias_batch: tl.int64, bias_row: tl.int64, bias_column: tl.int64,
    scale_a, scale_a_batch: tl.int64, scale_a_row: tl.int64, scale_a_column: tl.int64,
    scale_b, scale_b_batch: tl.int64, scale_b_row: tl.int64, scale_b_column: tl.int64,
    alpha, beta, scale_out,
    luck, cutting, most, if_exact, function_error, unit, tiny, largest,
    ACTIVATION: tl.constexpr, B_BY_COLUMN: tl.constexpr, STRETCHES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Sets `doubted` unless every element is quiet. With `ends`, each batch has only its own group of the rows.

    `tallies` has a column for each tile, for the sizes of its errors. Those take the second pass.
    """
    column_tiles = tl.cdiv(n, COLUMNS)
    batch, tile = tl.program_id(0) // (row_tiles * column_tiles), tl.program_id(0) % (row_tiles * column_tiles)
    band, place = tile // (column_tiles * _ROWS_TOGETHER), tile % (column_tiles * _ROWS_TOGETHER)
    height = tl.minimum(row_tiles - band * _ROWS_TOGETHER, _ROWS_TOGETHER)
    first_row = (band * _ROWS_TOGETHER + place % height) * ROWS
    if ends is not None:
        first_row += tl.load(ends + batch - 1, batch > 0, 0)
        m = tl.load(ends + batch)
        if first_row >= m:
            return
    rows = (first_row + tl.arange(0, ROWS))[:, None]
    columns = (place // height * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    has_row, has_column = rows < m, columns < n

    a += (batch * a_batch + rows * a_line) * RUN + tl.arange(0, DEPTH)[None, :]
    if B_BY_COLUMN:
        b += (batch * b_batch + columns * b_line) * RUN + tl.arange(0, DEPTH)[:, None]
        b_step, b_columns = DEPTH, has_column
    else:
        b += (batch * b_batch + tl.arange(0, DEPTH)[:, None] * b_line) * RUN + columns
        b_step, b_columns = b_line * RUN * DEPTH, columns < tl.cdiv(n, RUN) * RUN

    steps = tl.cdiv(k, DEPTH)
    chain = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(steps):
        left, right = _factors(a, b, b_step, has_row, b_columns, k, step, B_BY_COLUMN)
        chain = tl.dot(left, right, chain)

    is_element = has_row & has_column
    gain, added, addend = alpha, 0.0, 0.0
    if scale_a is not None:
        gain *= _load(scale_a + batch * scale_a_batch + rows * scale_a_row, has_row)
    if scale_b is not None:
        gain *= _load(scale_b + batch * scale_b_batch + columns * scale_b_column, has_column)
    if c is not None:
        added = beta * _load(c + batch * c_batch + rows * c_row + columns * c_column, is_element)
        addend = tl.abs(added)
    if bias is not None:
        own = _load(bias + batch * bias_batch + columns * bias_column, has_column)
        added, addend = added + own, addend + tl.abs(own)
    got = _load(out + batch * out_batch + rows * out_row + columns * out_column, is_element)
    finished = chain * gain + added
    excess = _excess(got, finished, is_element, scale_out, function_error, unit, tiny, largest, ACTIVATION)
    is_chain = _all(excess <= 0)
    if tallies is None:  # noqa: SIM102, since Triton decides this one when it compiles
        if is_chain:
            return
    if tl.atomic_add(doubted, 0, sem="relaxed") != 0:  # unlike a load, this gives all threads the same answer
        return

    sums, peak = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(steps):
        left, right = _factors(a, b, b_step, has_row, b_columns, k, step, B_BY_COLUMN)
        sums = tl.fma(tl.dot(left, right), 1.0, sums)  # a plain sum would be folded into the dot's own chain
        ends_a_stretch = (step + 1) * STRETCHES // steps > step * STRETCHES // steps
        peak = tl.maximum(peak, tl.abs(tl.where(ends_a_stretch, sums, 0)))
    finished, gain, cut = sums * gain + added, tl.abs(gain), tl.abs(chain - sums) * cutting
    excess = _excess(got, finished, is_element, scale_out, function_error, unit, tiny, largest, ACTIVATION)
    if tallies is not None:
        _tally(tallies, got, _activated(finished, ACTIVATION) * scale_out, is_element, unit, tiny, largest)
        if is_chain:
            return

    # The first terms bound the quantum of all from above. A sum can be exact only if it is below 2^24 of those,
    # and if both passes gave the same.
    left, right = _factors(a, b, b_step, has_row, b_columns, k, 0, B_BY_COLUMN)
    left, right = tl.abs(left.to(tl.float32)), tl.abs(right.to(tl.float32))
    exact_below = tl.where(chain == sums, 2.0**24 * _quantum(left, 1)[:, None] * _quantum(right, 0)[None, :], 0)

    limit = _limit(peak, cut, gain, addend, exact_below, luck, most, if_exact, largest)
    if _all(excess <= _through(limit, finished, ACTIVATION) * tl.abs(scale_out)):
        return

    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(steps):
        next_left, next_right = _factors(a, b, b_step, has_row, b_columns, k, step, B_BY_COLUMN)
        squares = tl.dot(_squared(next_left), _squared(next_right), squares)
    size = tl.maximum(peak, tl.sqrt(tl.where(squares < _HUGE, squares, 0)))
    limit = _limit(size, cut, gain, addend, exact_below, luck, most, if_exact, largest)
    if not _all(excess <= _through(limit, finished, ACTIVATION) * tl.abs(scale_out)):
        tl.store(doubted, 1)


@triton.jit
def _factors(a, b, b_step, has_row, b_columns, k, step, B_BY_COLUMN: tl.constexpr):
    """What lies between k and the end of its run is zero."""
    places, padded_k = tl.arange(0, DEPTH) + step * DEPTH, tl.cdiv(k, RUN) * RUN
    left = tl.load(a + step * DEPTH, has_row & (places < padded_k)[None, :], 0)
    return left, tl.load(b + step * b_step, b_columns & (places < (padded_k if B_BY_COLUMN else k))[:, None], 0)


@triton.jit
def _excess(got, finished, is_element, scale_out, function_error, unit, tiny, largest, ACTIVATION: tl.constexpr):
    """The error less half an ulp and the activation's own. A NaN or an infinity anywhere makes it one of those."""
    slack = _half_ulp(got, unit, tiny, largest) + function_error * tl.abs(finished * scale_out)
    excess = tl.abs(got - _activated(finished, ACTIVATION) * scale_out) - slack
    return tl.where(is_element, tl.where(tl.abs(finished) < _HUGE, excess, float("inf")), 0)


@triton.jit
def _half_ulp(values, unit, tiny, largest):
    binade = (values.to(tl.int32, bitcast=True) & _EXPONENT_BITS).to(tl.float32, bitcast=True)
    return tl.minimum(tl.maximum(binade, tiny), largest) * unit


@triton.jit
def _tally(tallies, got, exact, is_element, unit, tiny, largest):
    """In the order of `Tally`'s fields."""
    own, tiles = tallies + tl.program_id(0), tl.num_programs(0).to(tl.int64)
    exact = tl.where(is_element, exact, 0)
    error = tl.abs(got - exact)
    tl.store(own, tl.max(error))
    tl.store(own + tiles, tl.sum(error.to(tl.float64)))
    tl.store(own + 2 * tiles, tl.sum(error.to(tl.float64) * error))
    tl.store(own + 3 * tiles, tl.sum(exact.to(tl.float64) * exact))
    tl.store(own + 4 * tiles, tl.sum(is_element.to(tl.int32)))
    tl.store(own + 5 * tiles, tl.sum((error > _half_ulp(exact, unit, tiny, largest)).to(tl.int32)))


@triton.jit
def _limit(size, cut, gain, addend, exact_below, luck, most, if_exact, largest):
    reach = size * gain + addend
    limit = tl.minimum(reach * luck + cut * gain, tl.minimum(reach, largest) * most)
    return tl.where(size >= exact_below, limit, tl.minimum(limit, reach * if_exact))


@triton.jit
def _through(limit, finished, ACTIVATION: tl.constexpr):
    """The most that so large a change of the finished sum does to its activation."""
    if ACTIVATION is not None:
        value = _activated(finished, ACTIVATION)
        above, below = _activated(finished + limit, ACTIVATION), _activated(finished - limit, ACTIVATION)
        limit = tl.maximum(tl.abs(above - value), tl.abs(below - value))
    return limit


@triton.jit
def _activated(x, ACTIVATION: tl.constexpr):
    """As in activations.py."""
    if ACTIVATION == "relu":
        x = tl.where(x <= 0, 0, x)
    elif ACTIVATION == "gelu":
        x = x / 2 * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu-tanh":
        x = x / (1 + tl.exp(-2 * 0.7978845608028654 * (x + 0.044715 * x * x * x)))
    elif ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    return x


@triton.jit
def _quantum(sizes, axis: tl.constexpr):
    """The largest power of two that divides every value along the axis."""
    bits = sizes.to(tl.int32, bitcast=True)
    without_lowest = tl.where(bits == (bits & _EXPONENT_BITS), 0, bits & (bits - 1)).to(tl.float32, bitcast=True)
    return tl.min(tl.where(sizes == 0, float("inf"), sizes - without_lowest), axis)


@triton.jit
def _squared(values):
    """bf16 has the range for it, and a norm needs few bits."""
    wide = values.to(tl.float32)
    return (wide * wide).to(tl.bfloat16)


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask, 0).to(tl.float32)


@triton.jit
def _all(marks):
    return tl.min(marks.to(tl.int32)) == 1
