"""Faults that leave a mark of their own. Each function returns the reason that names the fault, or None."""

import numpy as np

from gemmrepro.core.formats import Array, limits
from gemmrepro.judge.judgement import Reason, reason
from gemmrepro.judge.places import Lines
from gemmrepro.judge.thresholds import ENOUGH, LOG_CHANCE_OF_PLACE
from gemmrepro.products.judging.residual import Residual

_MOSTLY = 0.9
_EQUAL = 0.01  # values within this share of each other are one value


def not_finite(window: Residual, wrong: Array) -> Reason | None:
    if np.mean(window.finite[wrong]) > 1 / 2:
        return None
    if np.mean(np.isfinite(window.exact[wrong])) < 1 / 2:
        return reason("special-value-lost")
    a, b = (np.abs(x) > limits("fp16").largest for x in window.terms[:2])
    meets_large_input = a.any(-1, keepdims=True) | b.any(-2, keepdims=True)
    if not window.piece.is_gated and np.array_equal(meets_large_input | ~np.isfinite(window.exact), ~window.finite):
        return reason("cast-overflowed")
    return reason("not-finite")


def constant(window: Residual, wrong: Array) -> Reason | None:
    """Zero, or any other one value where the right ones differ."""
    if np.mean(window.out[wrong] == 0) > _MOSTLY:
        return reason("zeros")
    value = float(np.median(window.out[wrong]))
    should_differ = np.unique(window.rounded[wrong]).size >= ENOUGH
    return reason("constant", value=value) if should_differ and np.mean(window.out[wrong] == value) > _MOSTLY else None


def doubled(window: Residual, wrong: Array) -> Reason | None:
    """Unlike another factor, this one is worth naming for single elements and for constant data."""
    ratio = _common_value((window.out / window.exact)[wrong & window.finite])
    return reason("gain", part="result", factor=2) if ratio and abs(ratio - 2) < 2 * _EQUAL else None


def equal_terms(window: Residual, wrong: Array) -> Reason | None:
    """With constant data the error counts the terms, but cannot say which."""
    a, b, gain = window.terms[:3]
    if window.piece.activation or not (window.k and (a == a[..., :1]).all() and (b == b[..., :1, :]).all()):
        return None
    count = _common_value((window.error / (gain * a[..., :1] * b[..., :1, :]))[wrong])
    if not count or abs(count - round(count)) > 5 * _EQUAL or not 0 < abs(round(count)) <= window.k:
        return None
    return reason("equal-terms", count=round(count), k=window.k)


def misplaced(window: Residual, wrong: Array, tolerance: Array, lines: Lines) -> Reason | None:
    """A row, column or batch that holds another's values, to within `tolerance` and beyond chance."""
    for axis, name in ((2, "columns"), (1, "rows"), (0, "batches")):
        out, exact, marks, allowed, slack = (
            np.moveaxis(np.nan_to_num(x), axis, 0).reshape(x.shape[axis], -1)
            for x in (
                window.out,
                window.exact,
                wrong & window.distinct,
                tolerance,
                window.slack + np.zeros(wrong.shape),
            )
        )
        line = int(np.argmax(marks.sum(1)))
        places = np.flatnonzero(marks[line])
        distances = np.abs(exact - out[line])[:, places]
        source = int(np.argmin(distances.sum(1)))
        is_near = np.all(distances[source] <= allowed[source, places])
        if not is_near or distances[source].sum() >= distances[line].sum() / 3:
            continue
        # How near the other lines come says how likely it is that one of them comes this near.
        nearness = np.maximum(distances[source], slack[line, places]) / np.median(distances, axis=0)
        if np.log(len(out)) + np.sum(np.log(np.fmin(2 * nearness, 1))) < LOG_CHANCE_OF_PLACE:
            return reason("misplaced", axis=name, line=int(lines[axis][line]), source=int(lines[axis][source]))
    return None


def _common_value(values: Array) -> float | None:
    middle = float(np.median(values)) if values.size else np.nan
    agreeing = np.abs(values - middle) <= _EQUAL * abs(middle)
    return middle if np.isfinite(middle) and agreeing.mean() > _MOSTLY else None
