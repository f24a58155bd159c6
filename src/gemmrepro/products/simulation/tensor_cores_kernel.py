"""`sum_slices` of native/order.h on real tensor cores. tensor_cores.py launches it.

Lengths along K count tiles of `DEPTH`. No size is specialised on, so a new shape or plan compiles nothing.
"""

import triton
import triton.language as tl

_STRIDED = ("scale_a", "scale_b", "gain", "start")
_COUNTS = (
    *("m", "n", "a_batch", "b_batch", "slices", "tiles", "turn", "chunk", "scale_block", "scaling", "partials", "join"),
    *(f"{name}_{axis}" for name in _STRIDED for axis in ("batch", "line", "place")),
)


@triton.jit(do_not_specialize=_COUNTS, do_not_specialize_on_alignment=_STRIDED)
def add_products(
    result, m: tl.int32, n: tl.int32,
    a, a_batch: tl.int64,
    b, b_batch: tl.int64,
    scale_a, scale_a_batch: tl.int64, scale_a_line: tl.int64, scale_a_place: tl.int64,
    scale_b, scale_b_batch: tl.int64, scale_b_line: tl.int64, scale_b_place: tl.int64,
    gain, gain_batch: tl.int64, gain_line: tl.int64, gain_place: tl.int64,
    start, start_batch: tl.int64, start_line: tl.int64, start_place: tl.int64,
    slices: tl.int32, tiles: tl.int32, turn: tl.int32, chunk: tl.int32, scale_block: tl.int32,
    scaling: tl.int32, partials: tl.int32, join: tl.int32,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`a` and `b` are dense lines along K, and their batches lie so many lines apart. Slices take turns along K."""
    down, across = tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS)
    batch, square = (tl.program_id(0) // (down * across)).to(tl.int64), tl.program_id(0) % (down * across)
    rows = (square % down * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (square // down * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    has_row, has_column = rows < m, columns < n
    is_element = has_row & has_column
    a += (batch * a_batch + rows) * tiles * DEPTH + tl.arange(0, DEPTH)[None, :]
    b += (batch * b_batch + columns) * tiles * DEPTH + tl.arange(0, DEPTH)[:, None]

    total = tl.load(start + batch * start_batch + rows * start_line + columns * start_place, is_element, 0)
    gains = tl.load(gain + batch * gain_batch + rows * gain_line + columns * gain_place, is_element, 0)
    pitch = slices * turn
    for number in range(slices):
        rest = tiles - number * turn
        length = rest // pitch * turn + tl.minimum(rest % pitch, turn)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, length, chunk):
            chain = tl.zeros((ROWS, COLUMNS), tl.float32)
            for step in range(first, tl.minimum(first + chunk, length)):
                place = (number * turn + step // turn * pitch + step % turn) * DEPTH
                chain = tl.dot(tl.load(a + place, has_row, 0.0), tl.load(b + place, has_column, 0.0), chain)
            if scale_a is None:
                sums += chain
            else:
                block = first // scale_block
                of_a = tl.load(scale_a + batch * scale_a_batch + rows * scale_a_line + block * scale_a_place, has_row)
                of_b = scale_b + batch * scale_b_batch + columns * scale_b_line + block * scale_b_place
                sums = _with_scaled(sums, chain, of_a, tl.load(of_b, has_column), scaling)
        total = tl.fma(gains, _rounded(sums, partials), tl.where(number > 0, _rounded(total, join), total))
    tl.store(result + (batch * m + rows) * n + columns, total, is_element)


@triton.jit
def _with_scaled(sums, chain, of_a, of_b, scaling):
    """In the order of `SCALE_ORDERS`: by their product, by that of a first, or by that of b first."""
    first = tl.where(scaling == 1, of_a, tl.where(scaling == 2, of_b, 1.0))
    last = tl.where(scaling == 1, of_b, tl.where(scaling == 2, of_a, of_a * of_b))
    return tl.fma(chain * first, last, sums)


@triton.jit
def _rounded(values, to):
    """To fp32, fp16 or bf16."""
    in_fp16, in_bf16 = values.to(tl.float16).to(tl.float32), values.to(tl.bfloat16).to(tl.float32)
    return tl.where(to == 1, in_fp16, tl.where(to == 2, in_bf16, values))
