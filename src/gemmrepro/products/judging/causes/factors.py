"""Faults in what multiplies the sum or is added to it. Each is fitted to the error."""

from collections.abc import Iterator

import numpy as np

from gemmrepro.core.formats import FORMATS, Array, round_to
from gemmrepro.judge.judgement import reason
from gemmrepro.judge.thresholds import LEFT_OVER
from gemmrepro.products.judging.causes.hypothesis import Hypothesis
from gemmrepro.products.judging.evidence import Evidence
from gemmrepro.products.operands import SIDES
from gemmrepro.products.product import K_AXIS

# A fit with fewer elements than this for each number that it chooses would fit anything.
ELEMENTS_PER_UNKNOWN = 4
_ROUNDS = 6  # of fitting rows and columns in turn, which is enough for three digits
_LINES = 32  # of each axis, on which a wrong block is looked for
_NEARLY_WHOLE = 0.15


def addends(evidence: Evidence) -> Iterator[Hypothesis]:
    """C or the bias, left out or multiplied."""
    window = evidence.window
    beta = window.piece.value("beta")
    for name, addend in (("c", window.terms.c), ("bias", window.terms.bias)):
        if name not in window.piece.tensors:
            continue
        if name == "c" and "beta" in window.piece.tensors:
            yield Hypothesis(reason("beta", times=2), window.effect((beta - 1) * addend), 1)
            unscaled = window.piece.value("c") * (1 if window.piece.activation else window.piece.value("scale_out"))
            yield Hypothesis(reason("beta", times=0), window.effect(np.nan_to_num(unscaled) - addend), 1)
        fitted = 1 - evidence.fit(window.effect(-addend))
        is_whole = abs(fitted - round(fitted)) < _NEARLY_WHOLE
        for factor in dict.fromkeys([0, 2, round(fitted) if is_whole else float(f"{fitted:.3g}")]):
            if factor != 1:
                change, is_fitted = window.effect((factor - 1) * addend), isinstance(factor, float)
                yield Hypothesis(reason("addend", name=name, factor=factor), change, 1, is_fitted=is_fitted)


def trends(evidence: Evidence) -> Iterator[Hypothesis]:
    """One factor, or one offset, for all the elements."""
    window = evidence.window
    if evidence.used.sum() < ELEMENTS_PER_UNKNOWN and np.count_nonzero(evidence.region) < ELEMENTS_PER_UNKNOWN:
        return
    exact = np.where(window.finite, window.exact, 0)
    patterns = {"result": exact}
    if window.piece.activation or window.addend.any():
        patterns["product"] = window.terms.gain * window.sums
    for part, pattern in patterns.items():
        gain = evidence.fit(pattern if part == "result" else window.effect(pattern))
        change = gain * pattern if part == "result" else window.effect(gain * pattern)
        if _is_a_multiple(evidence, pattern if part == "result" else window.effect(pattern), change):
            yield Hypothesis(reason("gain", part=part, factor=1 + gain), change, less="nothing")
    if "product" in patterns:
        yield Hypothesis(reason("gain", part="product", factor=0), window.effect(-patterns["product"]), less="nothing")
    ones = np.ones(window.out.shape)
    offset = evidence.fit(ones)
    yield Hypothesis(reason("offset", value=offset), offset * ones, less="nothing")


def narrower_format(evidence: Evidence) -> Iterator[Hypothesis]:
    """An output that has only the values of a narrower format."""
    window = evidence.window
    for name, wider in (("bf16", ("fp16", "fp32", "fp64")), ("fp16", ("fp32", "fp64"))):
        through = window.stored(round_to(window.exact, FORMATS[name]).astype(np.float64))
        holds_only_those = np.array_equal(round_to(window.out, FORMATS[name]).astype(np.float64), window.out, True)
        if window.format in wider and holds_only_those:
            yield Hypothesis(reason("through-format", format=name), np.nan_to_num(through - window.exact))


def per_line(evidence: Evidence) -> Iterator[Hypothesis]:
    """A factor or an offset of its own for each column, for each row, or for both."""
    window = evidence.window
    product = np.where(window.finite, window.exact if window.piece.activation else window.terms.gain * window.sums, 0)
    weights = np.square(evidence.weight)
    lines = {"columns": int(evidence.used.any(1).sum()), "rows": int(evidence.used.any(2).sum())}
    for axes in (["columns"], ["rows"], ["rows", "columns"]):
        unknowns = sum(lines[axis] for axis in axes)
        if evidence.used.sum() < ELEMENTS_PER_UNKNOWN * unknowns:
            continue
        if len(axes) == 1:
            ones = np.ones(window.out.shape)
            offsets = ones * _line_factors(window.error, ones, weights, axes[0])
            yield Hypothesis(reason("line-offsets", axes=axes), offsets)
            # On data of one sign, lost terms look like a factor too. Then nothing shows that the sums are right.
            if evidence.misfit(offsets) <= LEFT_OVER * evidence.misfit(np.zeros(1)):
                return
        fitted = product
        for axis in axes * _ROUNDS:
            fitted = fitted * _line_factors(product + window.error, fitted, weights, axis)
        if _is_a_multiple(evidence, product, fitted - product):
            yield Hypothesis(reason("line-factors", axes=axes), fitted - product)


def block_scales(evidence: Evidence) -> Iterator[Hypothesis]:
    """One block along k whose scales are wrong, each by a factor of its own."""
    window = evidence.window
    for side, axis in zip(SIDES, ("rows", "columns"), strict=True):
        name = f"scale_{side}"
        lines = evidence.used.any(2 if side == "a" else 1).sum()
        if not window.piece.varies_along_k(name) or evidence.used.sum() < ELEMENTS_PER_UNKNOWN * lines:
            continue
        # A row's scale enters all its columns. So an error that keeps to some columns of every row is none of a's.
        own, other = (2, 1) if side == "a" else (1, 2)
        if evidence.region.any(own).all() and not evidence.region.any(other).all():
            continue
        size = window.piece.k_blocks[side] if window.piece.tensors[name].shape[K_AXIS[side]] < window.k else 1
        if size > 1 and not window.piece.is_gated:
            start = _worst_block(evidence, size, axis) * size
            span = slice(start, start + size)
            terms = window.terms.gain * (window.terms.a[..., span] @ window.terms.b[..., span, :])
            part = window.effect(terms)
            change = part * _line_factors(window.error, part, np.square(evidence.weight), axis)
            k = (start, min(start + size, window.k) - 1)
            yield Hypothesis(reason("block-scale", name=name, k=list(k)), change, k=(k,))


def _worst_block(evidence: Evidence, size: int, axis: str) -> int:
    """The one whose terms, with a free factor for each line, take most from the error."""
    window = evidence.window
    batch = int(np.argmax(evidence.used.sum((1, 2))))
    rows, columns = (np.flatnonzero(evidence.used[batch].any(other))[:_LINES] for other in (1, 0))
    a, b = window.terms.a[batch % len(window.terms.a)][rows], window.terms.b[batch % len(window.terms.b)][:, columns]
    grid = np.ix_(np.array([batch]), rows, columns)
    error = evidence.weighted(window.error)[grid]
    weight = (evidence.weight * window.terms.gain)[grid]
    parts = np.stack([a[:, start : start + size] @ b[start : start + size] for start in range(0, window.k, size)])
    parts = parts * weight
    explained = np.square(parts * _line_factors(error, parts, np.ones(1), axis)).sum((1, 2))
    return int(np.argmax(explained))


def _is_a_multiple(evidence: Evidence, pattern: Array, change: Array) -> bool:
    """A small output that has nothing to do with the result is no multiple of it, though its error nearly is."""
    rest, kept = (np.abs(evidence.weighted(x)).sum() for x in (evidence.window.error - change, pattern + change))
    return bool(rest <= kept / 2)


def _line_factors(seen: Array, pattern: Array, weights: Array, axis: str) -> Array:
    """For each row or column, the multiple of the pattern that comes closest to what was seen."""
    along = 2 if axis == "rows" else 1
    agreement = np.sum(weights * seen * pattern, along, keepdims=True)
    factors: Array = np.nan_to_num(agreement / np.sum(weights * pattern * pattern, along, keepdims=True))
    return factors
