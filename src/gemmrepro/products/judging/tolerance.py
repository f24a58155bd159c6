"""A tolerance to paste into a test, and what it would miss.

The test is |out - exact| <= atol + rtol * |exact|. It has to pass every full-precision kernel on these inputs, so it is
made from the bound on each element's error, and not from the errors that this output has.
"""

import math

import numpy as np

from gemmrepro.core.formats import Array, limits
from gemmrepro.judge.judgement import Tolerance
from gemmrepro.products.judging.bounds import Bounds, epilogue_error

# A running sum of terms with random signs stays within this many norms. The rest is drift.
_RANDOM_REACH = 4
# A sum of independent rounding errors is never this many standard deviations from zero.
_IMPOSSIBLE = 12
# Room for the roundings in the test's own arithmetic, and in that of its reference.
_MARGIN = 1.01
# Below this, the power of ten that `_round_up` divides by would underflow.
_SMALLEST_ROUNDED = 1e-300


def tolerance(bounds: Bounds) -> Tolerance | None:
    """None if no element has a finite value and a finite bound."""
    window = bounds.residual
    usable = np.isfinite(window.rounded) & np.isfinite(bounds.expected)
    if not usable.any():
        return None
    allowed = bounds.expected
    if window.piece.accumulator == "fp64" or not bounds.on_tensor_cores:
        # FMAs round to nearest, so their errors mostly cancel. An output that is within the bound passes regardless.
        likely = _chain_limit(bounds) + epilogue_error(window.piece) * window.reach
        seen_within_bound = np.where(window.excess <= allowed, window.excess, 0)
        allowed = np.minimum(allowed, np.fmax(likely, seen_within_bound))
    allowed = (allowed + window.function_error)[usable]
    form, size = limits(window.format), np.abs(window.exact[usable])
    # The part of the bound that grows with the element goes into rtol, and the rest into atol.
    growth = np.min(allowed / size, where=size > 0, initial=np.inf) if size.any() else 0
    # The last rounding adds half an ulp. That is the unit roundoff u of the value, or of the smallest normal number.
    # The value that is rounded may itself be a little above the exact one, for which 1 + 2u allows.
    rtol = _round_up(form.unit * (1 + 2 * form.unit) + _MARGIN * growth)
    atol = _round_up(_MARGIN * np.max(allowed - growth * size) + form.unit * form.tiny)
    typical_error = atol + rtol * float(np.median(size))
    return Tolerance(atol, rtol, _misses(bounds, typical_error))


def _chain_limit(bounds: Bounds) -> Array:
    """The most that a chain of K fused multiply-adds errs in practice: u * (K * drift + 12 * sqrt(K) / 3 * reach).

    Its K roundings are independent, unless the sum drifts: then equal terms can all round the same way. The reach is
    how large the running sum gets, and the drift is the part of it that random signs do not explain. The limit is never
    more than the worst case, u * K * reach.
    """
    window, form = bounds.residual, bounds.accumulator
    reach = np.maximum(window.reach, form.tiny)
    drift = np.maximum(reach - _RANDOM_REACH * window.norm, form.tiny)
    # Each error is uniform within a half-ulp, and the sum grows from zero to the reach.
    deviation = math.sqrt(window.k) / 3
    in_practice = window.k * drift + _IMPOSSIBLE * deviation * reach
    limit: Array = form.unit * np.minimum(window.k * reach, in_practice)
    return limit


def _misses(bounds: Bounds, error: float) -> str:
    """Puts the error that passes on a typical element beside the size of that element's average term."""
    window = bounds.residual
    passes = f"passes errors of up to {error:.2g} on a typical element."
    magnitudes = (window.total - window.addend)[window.finite]
    term = float(np.median(magnitudes)) / max(window.k, 1) if magnitudes.size else 0
    if not term > 0:
        return f"This tolerance {passes}"
    if error < term:
        return f"This tolerance would catch the loss of a single average term. It {passes}"
    return f"This tolerance would miss the loss of {int(error / term)} of the {window.k} terms. It {passes}"


def _round_up(value: float) -> float:
    """To two significant digits."""
    if not _SMALLEST_ROUNDED < value < math.inf:
        return float(value)
    exponent = math.floor(math.log10(value)) - 1
    return float(f"{math.ceil(value / 10.0**exponent)}e{exponent}")
