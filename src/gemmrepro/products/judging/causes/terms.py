"""Terms along k that were lost, added twice, or multiplied by some other factor.

Each k's own score is blurred by the other wrong terms. A fit of a whole range is not, so that finds the very edges.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gemmrepro.core.formats import Array
from gemmrepro.judge.judgement import reason
from gemmrepro.judge.places import ranges
from gemmrepro.judge.slopes import slope
from gemmrepro.judge.thresholds import ENOUGH, SUSPECT
from gemmrepro.products.judging.causes.factors import ELEMENTS_PER_UNKNOWN
from gemmrepro.products.judging.causes.hypothesis import Hypothesis
from gemmrepro.products.judging.evidence import Evidence

# What is added to the terms' factor of 1 when they are missing, added twice, and negated.
LOST, REPEATED, NEGATED = -1.0, 1.0, -2.0
_VECTOR = 8  # k that one load holds
_WIDTHS = (2, 4, _VECTOR, 16, 32, 64, 128)
_PERIODS = (*range(2, 65), *range(72, 1025, 8))
_LEAST_REPEATS = 3
_MOST_KEPT = 16
# A fitted factor is taken for a round one if it is within this many standard errors of it, or else within this much.
_NEAR_IN_ERRORS, _NEAR = 4, 0.02
# Smaller factors than this are what cutting leaves: it takes more from early terms than from late ones.
_LEAST_FACTOR = 1 / 64


class SomeTerms(NamedTuple):
    """Some values of k, and what is added to their factor."""

    chosen: Array  # a mask over k
    factor: float
    period: dict[str, int] | None = None

    @property
    def is_fitted(self) -> bool:
        return self.factor not in (LOST, REPEATED, NEGATED)

    @property
    def could_be_any(self) -> bool:
        """Whether they were picked from so many that some would fit: with any factor, or as any one k inside K."""
        is_at_an_end = self.chosen[0] or self.chosen[-1]
        is_one_inner_term = self.chosen.sum() == 1 and not is_at_an_end
        return self.is_fitted or bool(is_one_inner_term)


def hypothesis(evidence: Evidence, terms: SomeTerms) -> Hypothesis:
    spans = ranges(terms.chosen)
    facts: dict[str, Any] = {"ranges": spans, "factor": round(1 + terms.factor, 6), "period": terms.period}
    change = evidence.window.effect(terms.factor * _sum(evidence, terms.chosen))
    k = tuple((first, last) for first, last in spans)
    return Hypothesis(reason("terms", **facts), change, int(terms.chosen.sum()), k, terms.is_fitted)


def proposals(evidence: Evidence) -> list[SomeTerms]:
    """The likeliest sets of terms, best first."""
    k = evidence.window.k
    if k < 2 or evidence.used.sum() < ELEMENTS_PER_UNKNOWN:
        return []
    agreement, variance = _scores(evidence)
    fit = RangeFit(evidence)
    spans: dict[tuple[int, int], float | None] = {}
    for factor in (LOST, REPEATED):
        # Where the terms have the factor, their agreement is `factor * variance`. A third of that marks the edges.
        seed = best_run(factor * agreement - variance / 3)
        spans |= dict.fromkeys([seed, *(fit.refine(each, factor) for each in (seed, (0, 1), (k - 1, k)))], factor)
    spans |= {span: None for span in [fit.refine(fit.coarse(), None)] if span not in spans}

    candidates = [SomeTerms(_mask(k, *span), factor or 0) for span, factor in spans.items()]
    candidates += _periodic(agreement, variance)
    found = [fitted for terms in candidates if not terms.chosen.all() for fitted in _with_factors(evidence, terms)]
    best = sorted(found, key=lambda terms: _misfit(evidence, terms))[:3]

    # Noise blurs the edge of a fitted tail, which in a kernel is a whole vector or tile.
    if best and best[0].factor == LOST and not best[0].period and best[0].chosen[-_VECTOR:].any():
        best.append(SomeTerms(_mask(k, int(np.argmax(best[0].chosen)) // _VECTOR * _VECTOR, k), LOST))
    return [terms for terms in best if not terms.chosen.all()]


def tails(k: int) -> list[SomeTerms]:
    """The ends of K that kernels lose: the last term, or the last vector or tile, be it whole or not."""
    counts = {1, *(count for width in _WIDTHS for count in (width, k % width))}
    return [SomeTerms(_mask(k, k - count, k), LOST) for count in sorted(counts) if 0 < count < k]


def elsewhere(terms: SomeTerms) -> SomeTerms:
    """As many terms at other k. If they fit the error as well, it does not say which k are at fault."""
    shift = terms.period["period"] // 2 if terms.period else len(terms.chosen) // 2
    return terms._replace(chosen=np.roll(terms.chosen, shift))


def stand_out(evidence: Evidence, terms: SomeTerms) -> bool:
    """Whether the error follows these terms far more closely than it follows those of any usual k.

    If a factor has a low rank, all terms and all errors share a few directions. Some k then fits a healthy error.
    """
    agreement, variance = _scores(evidence)
    others = ~terms.chosen & (variance > 0)
    if not others.any():
        return True
    own = agreement[terms.chosen].sum() ** 2 / variance[terms.chosen].sum()
    usual = np.mean(np.square(agreement[others]) / variance[others])
    return bool(own > SUSPECT**2 * usual)


def _mask(k: int, start: int, end: int) -> Array:
    mask = np.zeros(k, bool)
    mask[start:end] = True
    return mask


def _sum(evidence: Evidence, chosen: Array) -> Array:
    """The last few are kept, since each candidate is asked for several times."""
    kept, key = evidence.window.sums_of_some, chosen.tobytes()
    if key not in kept:
        a, b, gain = evidence.window.terms[:3]
        index = np.flatnonzero(chosen)
        span = slice(index[0], index[-1] + 1)
        rows = a[..., span] if chosen[span].all() else a[..., span] * chosen[span]
        if len(kept) >= _MOST_KEPT:
            del kept[next(iter(kept))]
        kept[key] = gain * (rows @ b[..., span, :])
    return kept[key]


def _with_factors(evidence: Evidence, terms: SomeTerms) -> Iterator[SomeTerms]:
    """With the factor that fits, which is a round one unless the error shows otherwise."""
    pattern = -evidence.window.effect(-_sum(evidence, terms.chosen))
    fitted = slope(evidence.weighted(evidence.shift), evidence.weighted(pattern))
    error = fitted.standard_error if np.isfinite(fitted.standard_error) else fitted.plain_error
    nearest = min((LOST, REPEATED, NEGATED), key=lambda factor: abs(factor - fitted.value))
    if abs(nearest - fitted.value) <= max(_NEAR_IN_ERRORS * error, _NEAR):
        yield terms._replace(factor=nearest)
        return
    # A healthy trend in the error pulls the fit, so a round factor stands unless the other fits far better.
    free = terms._replace(factor=float(f"{fitted.value:.3g}"))
    if terms.factor and _misfit(evidence, terms) < 2 * _misfit(evidence, free):
        yield terms
    elif abs(free.factor) >= _LEAST_FACTOR:
        yield free


def _misfit(evidence: Evidence, terms: SomeTerms) -> float:
    return evidence.misfit(evidence.window.effect(terms.factor * _sum(evidence, terms.chosen)))


def _scores(evidence: Evidence) -> tuple[Array, Array]:
    """For each k, diag(A' R B'), and what that would be if the residual R were that k's terms."""
    window = evidence.window
    a, b, weight = window.terms.a, window.terms.b[..., -window.out.shape[-1] :], evidence.weight * window.slope

    def along_k(rows: Array, weights: Array, columns: Array) -> Array:
        if rows.shape[-2] < columns.shape[-1]:
            return np.asarray(np.sum(rows * (weights @ columns.mT), axis=(0, 1)))
        return np.asarray(np.sum((rows.mT @ weights) * columns, axis=(0, 2)))

    used, axes = evidence.used, evidence.centred_axes or [1 if a.shape[1] > 1 else 2]
    rows = a - a[:, used.any((0, 2))].mean(1, keepdims=True) if 1 in axes else a
    columns = b - b[:, :, used.any((0, 1))].mean(2, keepdims=True) if 2 in axes else b
    variance = along_k(np.square(rows), np.square(weight), np.square(columns))
    return along_k(a, evidence.beyond_trend(evidence.shift) * weight, b), variance


def _periodic(agreement: Array, variance: Array) -> list[SomeTerms]:
    """The part of a period whose terms differ most from the others, and the rest of that period."""
    k = np.arange(len(agreement))
    best, found = 0.0, []
    for period in (each for each in _PERIODS if each * _LEAST_REPEATS <= len(k)):
        sums, weights = _folded(agreement, period), _folded(variance, period)
        factors = np.nan_to_num(sums / weights)
        middle = (factors.min() + factors.max()) / 2
        for sign in (-1, 1):
            start, end = best_run(sign * (sums - middle * weights))
            inside = _mask(period, start, end)
            contrast = sum(np.square(sums[part].sum()) / weights[part].sum() for part in (inside, ~inside))
            # A multiple of the true period fits as well, and a little better by chance.
            if contrast > 1.1 * best:
                best = contrast
                parts = [(start, end), (end, period) if start == 0 else (0, start)]
                found = [(period, first, last) for first, last in parts if first < last]
    return [
        SomeTerms((start <= k % period) & (k % period < end), 0, {"period": period, "start": start, "end": end})
        for period, start, end in found
    ]


def _folded(values: Array, period: int) -> Array:
    """Added up for each residue of k."""
    whole = len(values) // period * period
    sums: Array = values[:whole].reshape(-1, period).sum(0)
    sums[: len(values) - whole] += values[whole:]
    return sums


Span = tuple[int, int]  # the first k, and the one after the last

_MOST_TERMS = 2**23  # that are held at once, for elements spread over the window
_MOST_ELEMENTS = 2**11
_IN_CACHE = 2**15  # terms
_CELLS = 256  # that K is cut into, for trying every range
_ROUNDS = 4


def best_run(gains: Array) -> Span:
    """The contiguous run with the largest sum."""
    running = np.concatenate([[0], np.cumsum(np.nan_to_num(gains))])
    end = int(np.argmax(running[1:] - np.minimum.accumulate(running[:-1]))) + 1
    return end - 1 - int(np.argmin(running[:end][::-1])), end


class RangeFit:
    """A range's terms are the difference of two running sums, so every range is cheap to try once those are known."""

    def __init__(self, evidence: Evidence) -> None:
        window, used = evidence.window, np.flatnonzero(evidence.used)
        count = int(np.clip(_MOST_TERMS // window.k, ENOUGH, _MOST_ELEMENTS))
        chosen = np.random.default_rng(0).permutation(used)[:count]
        batch, row, column = index = np.unravel_index(chosen, window.out.shape)
        a, b, weights = window.terms.a, window.columns, (window.slope * evidence.weight)[index]

        self.error = evidence.weighted(evidence.shift)[index]
        self.running = np.zeros((len(chosen), window.k + 1))
        together = max(_IN_CACHE // window.k, 1)
        for some in (slice(first, first + together) for first in range(0, len(chosen), together)):
            products = a[batch[some] % len(a), row[some]] * b[batch[some] % len(b), column[some]]
            np.multiply(np.cumsum(products, axis=1, out=products), weights[some, None], out=self.running[some, 1:])
        self.agreement = self.error @ self.running
        self.squares = np.einsum("ij,ij->j", self.running, self.running)
        self._lengths: dict[int, Array] = {}

    def coarse(self) -> Span:
        """The best of all ranges between a few hundred places, each with the factor that suits it."""
        k = len(self.squares) - 1
        cell = 1 << (k // _CELLS).bit_length()
        edges = np.unique([*range(0, k, cell), k])
        running = self.running[:, edges]
        squares = self.squares[edges]
        lengths = squares[:, None] + squares - 2 * (running.T @ running)
        agreement = self.agreement[edges] - self.agreement[edges][:, None]
        start, end = np.unravel_index(np.argmax(np.triu(self._gain(agreement, lengths, None), 1)), lengths.shape)
        return (int(edges[start]), int(edges[end])) if start < end else (0, k)

    def refine(self, span: Span, factor: float | None) -> Span:
        """Moves each edge in turn to its best place. With no factor given, each range has the one that suits it."""
        start, end = span
        for _ in range(_ROUNDS):
            before = start, end
            start = int(np.argmax(self._gain(*self._beside(end, -1), factor)[:end]))
            end = start + 1 + int(np.argmax(self._gain(*self._beside(start, 1), factor)[start + 1 :]))
            if (start, end) == before:
                break
        return start, end

    def _beside(self, edge: int, direction: int) -> tuple[Array, Array]:
        """For the range between this edge and each other place: its agreement with the error, and its square."""
        if edge not in self._lengths:  # most searches come by the same few edges
            self._lengths[edge] = self.squares + self.squares[edge] - 2 * (self.running[:, edge] @ self.running)
        return direction * (self.agreement - self.agreement[edge]), self._lengths[edge]

    def _gain(self, agreement: Array, lengths: Array, factor: float | None) -> Array:
        """How much of the error's square a range takes away."""
        if factor is not None:
            gain: Array = 2 * factor * agreement - factor**2 * lengths
            return gain
        # The lengths are differences of large numbers, and below this they are mostly rounding.
        return np.where(lengths > 2.0**-40 * self.squares.max(), np.square(agreement) / lengths, 0)
