"""Attention with an online softmax, and a kernel for the rows of norms and of a softmax. Each has its faults."""

import math

import torch
import triton
import triton.language as tl
from triton_parts import code

from fused.operators import EPSILON

Tensor = torch.Tensor

_QUERIES, _KEYS, _BLOCK = tl.constexpr(16), tl.constexpr(32), tl.constexpr(256)
_ROW_OPERATORS = ("rms_norm", "layer_norm", "softmax")
_LAYER_NORM, _SOFTMAX = tl.constexpr(1), tl.constexpr(2)
_EPSILON, _LOG2_OF_E = tl.constexpr(EPSILON), tl.constexpr(math.log2(math.e))


@triton.jit(do_not_specialize=("queries", "keys", "width", "group", "shared", "later", "window", "fault"))
def _attention(q, k, v, out, queries, keys, width, group, shared, later, window, cap, fault, WIDTH: tl.constexpr):
    """A query sees so many `later` keys, and is the last of its `window`."""
    head, rows, lanes = tl.program_id(1), tl.program_id(0) * _QUERIES + tl.arange(0, _QUERIES), tl.arange(0, WIDTH)
    its_keys = tl.where(fault == code("heads-modulo"), head % shared, head // group) * keys
    has_query = (rows < queries)[:, None] & (lanes < width)[None, :]
    places = (head * queries + rows[:, None]) * width + lanes[None, :]
    query = tl.load(q + places, has_query, 0)
    scale = tl.rsqrt(tl.where(fault == code("scale-of-padded-width"), WIDTH, width).to(tl.float32))
    base = tl.where(fault == code("short-log2-of-e"), 1.43, _LOG2_OF_E)
    later += (fault == code("sees-next-key")).to(tl.int32) - (fault == code("misses-own-key")).to(tl.int32)
    window += (fault == code("window-too-wide")).to(tl.int32)
    end = tl.where((fault == code("short-tile-skipped")) & (keys > _KEYS), keys // _KEYS * _KEYS, keys)

    largest, total = tl.full((_QUERIES,), -1e30, tl.float32), tl.zeros((_QUERIES,), tl.float32)
    sums = tl.zeros((_QUERIES, WIDTH), tl.float32)
    for start in range(0, end, _KEYS):
        columns = start + tl.arange(0, _KEYS)
        has_key = (columns < keys)[:, None] & (lanes < width)[None, :]
        tile = (its_keys + columns[:, None]) * width + lanes[None, :]
        scores = tl.dot(query, tl.trans(tl.load(k + tile, has_key, 0)))
        if fault == code("scores-rounded"):
            scores = scores.to(query.dtype).to(tl.float32)
        scores = _capped(scores, cap) * scale if fault == code("cap-before-scale") else _capped(scores * scale, cap)
        behind = (keys - queries + rows)[:, None] - columns[None, :]
        exists = (columns < keys) | (fault == code("padded-keys-count"))
        scores = tl.where((behind >= -later) & (behind < window) & exists[None, :], scores * base, -float("inf"))
        higher = tl.maximum(largest, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(largest - higher)
        total = total * fade + tl.sum(weights, 1)
        if fault == code("total-rounded"):
            total = total.to(query.dtype).to(tl.float32)
        if (fault != code("output-not-rescaled")) | (start + _KEYS < end):
            sums *= fade[:, None]
        sums = tl.dot(weights.to(query.dtype), tl.load(v + tile, has_key, 0), sums)
        largest = higher
    total += tl.where(fault == code("epsilon-in-total"), 1e-2, 1e-30)
    tl.store(out + places, sums / total[:, None], has_query)


@triton.jit
def _capped(scores, cap):
    """tanh(x) is (1 - e) / (1 + e) for e = exp(-2 x). Near 0 that cancels, so there its series is taken."""
    if cap > 0:
        x = scores / cap
        e, square = tl.exp(-2 * tl.abs(x)), x * x
        series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * 62 / 2835))))
        scores = cap * tl.where(tl.abs(x) < 0.25, series, tl.where(x < 0, e - 1, 1 - e) / (1 + e))
    return scores


@triton.jit(do_not_specialize=("length", "operator", "fault"))
def _rows(x, weight, bias, out, length, operator, fault):
    x, out, lanes = x + tl.program_id(0) * length, out + tl.program_id(0) * length, tl.arange(0, _BLOCK)
    end = tl.where((fault == code("short-block-skipped")) & (length > _BLOCK), length // _BLOCK * _BLOCK, length)
    total, largest = tl.zeros((_BLOCK,), tl.float32), tl.full((_BLOCK,), -float("inf"), tl.float32)
    for start in range(0, length, _BLOCK):
        values = tl.load(x + start + lanes, start + lanes < length, 0).to(tl.float32)
        total += values
        largest = tl.where(start + lanes < length, tl.maximum(largest, values), largest)
    mean = tl.where(operator == _LAYER_NORM, tl.sum(total) / length, 0)
    shift = tl.where(operator == _SOFTMAX, tl.max(largest), mean)

    total = tl.zeros((_BLOCK,), tl.float32)
    for start in range(0, end, _BLOCK):
        values = tl.load(x + start + lanes, start + lanes < length, 0).to(tl.float32) - shift
        counts = (start + lanes < length) | (fault == code("padding-in-sum"))
        total += tl.where(counts, tl.where(operator == _SOFTMAX, tl.exp(values), values * values), 0)
    count = tl.where(fault == code("divides-by-padded-length"), tl.cdiv(length, _BLOCK) * _BLOCK, length)
    variance = tl.sum(total) / tl.where(fault == code("divides-by-one-less"), count - 1, count)
    root = tl.where(fault == code("epsilon-after-root"), tl.sqrt(variance) + _EPSILON, tl.sqrt(variance + _EPSILON))
    factor = 1 / tl.where(operator == _SOFTMAX, tl.sum(total), root)
    if fault == code("statistic-rounded"):
        factor = factor.to(out.dtype.element_ty).to(tl.float32)

    for start in range(0, length, _BLOCK):
        exists = start + lanes < length
        values = tl.load(x + start + lanes, exists, 0).to(tl.float32) - shift
        own = tl.where(fault == code("weights-of-first-block"), 0, start) + lanes
        scaled = values * factor * tl.load(weight + own, exists, 0).to(tl.float32)
        shifted = scaled + tl.load(bias + start + lanes, exists & (operator == _LAYER_NORM), 0).to(tl.float32)
        tl.store(out + start + lanes, tl.where(operator == _SOFTMAX, tl.exp(values) * factor, shifted), exists)


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int, cap: float, fault: str) -> Tensor:
    (_, heads, queries, width), (_, shared, keys, _), out = q.shape, k.shape, torch.empty_like(q)
    sizes = queries, keys, width, heads // shared, shared
    mask = 0 if causal else 2 * keys, window or 2 * keys
    grid = triton.cdiv(queries, _QUERIES.value), heads
    _attention[grid](q, k, v, out, *sizes, *mask, cap, code(fault), max(triton.next_power_of_2(width), 64))
    return out


def rows(operator: str, x: Tensor, *others: Tensor, fault: str) -> Tensor:
    out, (weight, bias) = torch.empty_like(x), (*others, x, x)[:2]  # x stands in for those that are not used
    _rows[(len(x),)](x, weight, bias, out, x.shape[1], _ROW_OPERATORS.index(operator), code(fault))
    return out
