"""How two outputs differ from each other. Which one is wrong is the judge's question."""

from dataclasses import dataclass

import numpy as np

from gemmrepro.core.formats import Array, interleaved

_BLOCK = 1 << 20


@dataclass(frozen=True)
class Distance:
    """The distances are over the elements that are finite on both sides."""

    elements: int
    differing: int = 0
    max_diff: float = 0.0
    mean_diff: float = 0.0
    sum_diff: float = 0.0
    not_close: int = 0  # elements with |left - right| > atol + rtol * max(|left|, |right|), or a lone NaN or infinity


def difference(left: Array, right: Array, atol: float = 0.0, rtol: float = 0.0) -> Distance:
    """Over the rows and columns that both have. Elements differ if their bits do, unless both are NaN."""
    if "c" in (left.dtype.kind, right.dtype.kind):  # the real and imaginary parts count as an element each
        left, right = interleaved(left), interleaved(right)
    shared = tuple(slice(min(sizes)) for sizes in zip(left.shape, right.shape, strict=True))
    if left.dtype != right.dtype:
        left, right = left.astype(np.float64), right.astype(np.float64)
    bits = f"u{left.itemsize}"
    pair = [left[shared].view(bits), right[shared].view(bits)]
    differing, not_close, largest, total = 0, 0, 0.0, 0.0
    for ours, theirs in np.nditer(pair, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=_BLOCK):
        unequal = ours != theirs
        with np.errstate(invalid="ignore", over="ignore"):
            x, y = (side[unequal].view(left.dtype).astype(np.float64) for side in (ours, theirs))
            counted = ~(np.isnan(x) & np.isnan(y))
            distance = np.abs(x - y)
            finite = np.isfinite(distance)
            not_close += int((counted & ~(finite & (distance <= atol + rtol * np.maximum(np.abs(x), np.abs(y))))).sum())
        differing += int(counted.sum())
        largest = max(largest, float(distance[finite].max(initial=0)))
        total += float(distance[finite].sum())
    elements = pair[0].size
    return Distance(elements, differing, largest, total / max(elements, 1), total, not_close)
