"""Kinds of data, from PCG64's raw bits by basic IEEE operations, so that every machine makes the same bytes."""

import ml_dtypes
import numpy as np
from product import Product

from gemmrepro.core.formats import FORMATS, Array

ORDINARY = [
    "uniform",
    "normal",
    "positive",
    "offset",
    "probabilities",
    "relu",
    "heavy",
    "outliers",
    "rows",
    "gradients",
    "low-rank",
    "repeated",
    "smooth",
    "periodic",
    "constant",
    "integers",
    "sparse",
    "padded",
    "cancelling",
]
# At the ends of a format's range. A quantiser would remove these, so only plain products get them.
EXTREME = ["huge", "tiny", "subnormal", "non-finite"]


class Stream:
    def __init__(self, seed: int):
        self.bits = np.random.PCG64(seed)

    def unit(self, *shape: int) -> Array:
        """In (0, 1)."""
        return ((self.bits.random_raw(shape) >> 12) + 0.5) / 2.0**52

    def signed(self, *shape: int) -> Array:
        return 2 * self.unit(*shape) - 1

    def bell(self, *shape: int) -> Array:
        """Close to the standard normal distribution."""
        return self.signed(*shape) + self.signed(*shape) + self.signed(*shape)

    def below(self, end: int, *shape: int) -> Array:
        return (self.unit(*shape) * end).astype(np.int32)

    def choice(self, options: list[float]) -> float:
        return options[self.below(len(options), 1)[0]]


def total(values: Array) -> Array:
    """The sum along the last axis, in an order that does not depend on the processor."""
    return np.cumsum(values, axis=-1)[..., -1:]


def lines(stream: Stream, product: Product, shape: tuple[int, ...], *, is_a: bool) -> Array:
    """Rows of `a` or columns of `b`, in fp64; k is the last axis."""
    k, per_line = product.k, (*shape[:-1], 1)
    match product.data:
        case "uniform":
            return stream.signed(*shape)
        case "positive":
            return stream.unit(*shape)
        case "offset":  # features that were never centred
            return stream.bell(*shape) + stream.choice([2, 6, 20]) if is_a else stream.bell(*shape) / 16
        case "probabilities" if is_a:  # attention weights, times values
            weights = stream.unit(*shape) / (stream.unit(*shape) + 1 / k)
            return weights * weights / total(weights * weights)
        case "relu":
            return np.maximum(stream.bell(*shape), 0) if is_a else stream.signed(*shape) / 32
        case "heavy":
            return stream.signed(*shape) / stream.unit(*shape) / 16
        case "outliers":  # a few channels are far larger than the rest, in every row
            return stream.bell(*shape) * np.where(stream.unit(k) < 0.004, 200 if is_a else 1, 0.25)
        case "rows":  # each line has a size of its own
            return np.ldexp(stream.bell(*shape), stream.below(14, *per_line) - 10)
        case "gradients" if is_a:  # around the smallest normal fp16
            return stream.bell(*shape) * stream.unit(*shape) * stream.choice([2e-4, 3e-5, 4e-6])
        case "low-rank":
            rank = int(stream.choice([1, 2, 4]))
            return sum(stream.bell(*per_line) * stream.bell(k) for _ in range(rank)) / rank
        case "repeated" if is_a:  # the same token in every row
            return np.broadcast_to(stream.bell(k), shape).copy()
        case "smooth":  # a slow cubic along each line
            x = np.arange(k) * 2 / k - 1
            constant, linear, square, cube = stream.signed(4, *per_line)
            return constant + x * (linear + x * (square + x * cube))
        case "periodic":
            return stream.bell(*shape[:-1], 7)[..., np.arange(k) % 7].copy()
        case "constant":
            return np.full(shape, stream.choice([1, 1, 0.5, 0.1, 1 / 3, -1.7]), np.float64)
        case "integers":
            return stream.below(9, *shape) - 3.0
        case "sparse":
            return np.where(stream.unit(*shape) < stream.choice([0.3, 0.05, 0.005]), stream.bell(*shape), 0)
        case "padded" if is_a:  # sequences of many lengths, filled up with zeros
            return np.where(np.arange(k) < stream.unit(*per_line) * 1.5 * k, stream.bell(*shape), 0)
        case "cancelling":  # the second half of each sum nearly undoes the first
            half = stream.unit(*shape[:-1], -(-k // 2))
            echo = -half * (1 + stream.signed(*half.shape) / 128) if is_a else half
            return np.concatenate([half, echo], axis=-1)[..., :k].copy()
        case "huge" | "tiny" | "subnormal":
            return np.ldexp(stream.bell(*shape), _exponent(product, is_a=is_a))
    return stream.bell(*shape)


def _exponent(product: Product, *, is_a: bool) -> int:
    """The scale at which some results overflow, or the results are subnormal, or `a` is."""
    given, result = (ml_dtypes.finfo(FORMATS[name]) for name in (product.dtype, product.out_dtype))
    growth = product.k.bit_length() // 2
    if product.data == "subnormal":
        return given.minexp - 1 if is_a else given.maxexp // 2
    wanted = result.maxexp - 2 if product.data == "huge" else result.minexp - 2
    return int(np.clip((wanted - growth + is_a) // 2, given.minexp - 1, given.maxexp - 3))
