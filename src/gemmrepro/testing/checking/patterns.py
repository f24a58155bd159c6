"""The marks that a forgotten operand leaves on a sample. `got` is the output and `truth` the exact product."""

import numpy as np

from gemmrepro.operation.floats import limits
from gemmrepro.operation.formats import Array, DType, is_integer, name_of

# What an fp32 sum loses for each k, relative to its result. Tensor cores cut toward zero at every step of 4 to 16
# terms, and lose about 2^-24 each time.
_LOSS_PER_TERM = 2.0**-26
_LEAST_LOSS = 2.0**-19
# TF32, 16-bit partial sums and dequantised weights lose less than this.
_NARROW_LOSS = 2.0**-7
# A factor within this of 1, such as 2, is a kernel's usual mistake. Scales map a format's whole range, and are far off.
_PLAIN_FACTOR = 4


def is_widespread(got: Array, truth: Array) -> bool:
    """Most elements are off by more than a narrow step explains. No scale explains an output that was never written."""
    is_written = np.isfinite(got).any() and got.any()
    return bool(is_written and (np.abs(got - truth) <= _NARROW_LOSS * np.abs(truth)).mean() < 0.5)


def looks_like_bias(got: Array, truth: Array, out_dtype: DType, k: int, has_named_terms: bool) -> bool:
    """Each column is off by one number, to within rounding. Terms lost from positive data would shift all alike."""
    offsets = (got - truth).mean(axis=0)
    typical = np.median(np.abs(offsets))
    scatter = np.sqrt(np.mean((got - truth - offsets) ** 2))
    loss = 0.0
    if not is_integer(out_dtype):
        loss = max(limits(name_of(out_dtype)).unit, _LEAST_LOSS, k * _LOSS_PER_TERM)
        if typical > 8 * scatter and not has_named_terms:  # a bias this plain shows through a narrow step too
            loss = max(loss, _NARROW_LOSS)
    is_steady = scatter <= loss * np.sqrt(np.mean(got**2)) and truth.std(axis=0).mean() > 4 * scatter
    stands_out = typical > (8 if has_named_terms else 1) * scatter
    differs_by_column = offsets.std() > 0.4 * typical or typical > 50 * scatter
    return bool(is_steady and stands_out and differs_by_column)


def looks_scaled(got: Array, truth: Array) -> bool:
    """The ratio to the product is one number per row times one per column, or is what scales per block leave."""
    if truth.std() == 0:
        return False
    ratio = np.log2(np.where(got * truth > 0, got / truth, np.nan))
    is_tiny = np.abs(got).mean() < np.abs(truth).mean() / _PLAIN_FACTOR**2
    if is_tiny and np.corrcoef(got.ravel(), truth.ravel())[0, 1] > 0.5:
        return True
    if np.isnan(ratio).mean() > 0.05 or np.isnan(ratio).all(axis=0).any() or np.isnan(ratio).all(axis=1).any():
        return False
    overall = np.nanmedian(ratio)
    if np.nanmedian(np.abs(ratio - overall)) < 0.02:  # one factor for all
        return bool(abs(overall) > np.log2(_PLAIN_FACTOR) + 0.02)
    rest = ratio - np.nanmedian(ratio, axis=1, keepdims=True)
    rest -= np.nanmedian(rest, axis=0)
    return bool(np.nanmedian(np.abs(rest)) < 0.02 and np.nanmedian(np.abs(ratio)) > 0.2)
