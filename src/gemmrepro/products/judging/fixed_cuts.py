"""Whether partial sums in 16 bits seem to be joined in a fixed order, told from a few elements in a millisecond or two.

A plan then gives nearly every bit, and shows faults that are fainter than the noise. A search for it would take far
longer, so this tries every usual width of slice at once, on exact running sums.
"""

import numpy as np

from gemmrepro.core.formats import Array, widen
from gemmrepro.judge.thresholds import ENOUGH, MOST_USUAL_SLICES, NEARLY_ALL_MISSED
from gemmrepro.products.judging.sums import Sums
from gemmrepro.products.product import Product, Region, piece_on_host
from gemmrepro.products.simulation.plan import MOST_SLICES

_ELEMENTS = 8 * ENOUGH  # of which a quarter or more are misrounded
_MULTIPLES = np.array([8, 16, 32, 64, 128, 256])[:, None]  # of a slice's width, as in search/orders.py


def has_fixed_cut(piece: Product) -> bool:
    """Whether rounding only the slices, or only their running total, nearly gives it. Atomics round both."""
    _, m, n = piece.shape
    rows = min(m, max(_ELEMENTS // ENOUGH, _ELEMENTS // n))
    spread = slice(0, 1), slice(0, m, m // rows), slice(0, n, max(n * rows // _ELEMENTS, 1))
    part = piece_on_host(piece.take(Region(*spread)))
    dtype, whole = part.tensors["out"].dtype, Sums(part)

    def stored(values: Array) -> Array:
        return widen(values.astype(np.float32).astype(dtype), np.float32)

    misrounded = stored(whole.with_addends(whole.scaled(whole.exact))) != whole.out
    chosen = np.random.default_rng(0).permutation(np.flatnonzero(misrounded))[:ENOUGH]
    witnesses = Sums(part.elements(np.unravel_index(chosen, part.shape)))
    out = witnesses.out.ravel()
    addend = witnesses.with_addends(np.zeros_like(witnesses.out)).ravel()
    terms = witnesses.terms.a[:, 0] * witnesses.terms.b[..., 0]
    running = np.pad(np.cumsum(terms, 1), ((0, 0), (1, 0))).T * whole.gain.item()

    widths = _widths(piece.k)
    counts = -(-piece.k // widths)
    firsts = np.cumsum(counts) - counts
    each_width = np.repeat(widths, counts)
    starts = (np.arange(len(each_width)) - np.repeat(firsts, counts)) * each_width
    slices = running[np.minimum(starts + each_width, piece.k)] - running[starts]
    results = [np.add.reduceat(stored(slices), firsts) + addend]

    # Louder running totals than these are no usual noise anyway. The addend goes in first, or else last.
    counts, firsts = counts[counts <= MOST_USUAL_SLICES], firsts[counts <= MOST_USUAL_SLICES]
    for first in (addend, 0) if addend.any() else (0,):
        totals = slices[firsts] + first
        for number in range(1, counts.max(initial=0)):
            goes_on = np.count_nonzero(counts > number)
            totals[:goes_on] = stored(totals[:goes_on]) + slices[firsts[:goes_on] + number]
        results.append(totals + (addend - first))
    misses = (stored(np.concatenate(results)) != out).sum(1)
    return bool((misses <= NEARLY_ALL_MISSED * len(out)).any())


def _widths(k: int) -> Array:
    """Rising, so that the cuts with the most slices come first."""
    tiled = -(-k // (np.arange(2, MOST_SLICES + 1) * _MULTIPLES)) * _MULTIPLES
    widths = np.union1d(tiled, -(-k // np.array([2, 4, 8, 16])))
    below: Array = widths[widths < k]
    return below
