"""Narrow steps that no plan has a word for. Each function gives the kernels that take one, as their errors."""

from collections.abc import Iterator
from itertools import product as combinations

import numpy as np

from gemmrepro.core.formats import FORMATS, Array, finite_part, limits, round_to, widen
from gemmrepro.judge.comparison import Kernel, all_steady
from gemmrepro.products.activations import ACTIVATIONS
from gemmrepro.products.exact import quick_exact
from gemmrepro.products.judging.residual import Residual
from gemmrepro.products.operands import SIDES
from gemmrepro.products.product import K_AXIS, Product
from gemmrepro.products.simulation.feeding import is_quantised
from gemmrepro.products.simulation.inputs import cut_to_bf16

_SMALL_BLOCK = 32  # the k that share a scale in MX formats and in llama.cpp
_VECTOR_LANES = (1, 16)  # a CPU adds in one chain, or in one for each lane of a vector


def quantising_inputs(residual: Residual) -> Iterator[Kernel]:
    """To 8 bits: with a scale per small block, per line and per tensor; for a alone, and for both.

    The kernel's own scales are not known, so these give only the error's size.
    """
    terms = residual.terms
    wide = [side for side in SIDES if residual.piece.tensors[side].itemsize > 1 and residual.k]
    for name, block in combinations(("int8", "e4m3", "e5m2"), (_SMALL_BLOCK, residual.k, None)):
        factors = {"a": terms.a, "b": terms.b}
        for side in wide:
            factors[side] = _quantised(factors[side], name, block, K_AXIS[side])
            yield _with_sums(residual, factors["a"] @ factors["b"])


def _quantised(values: Array, name: str, block: int | None, axis: int) -> Array:
    """With one scale for each block along k, or with None for the whole tensor."""
    peaks = np.abs(values).max()
    if block is not None:
        k = values.shape[axis]
        by_block = np.maximum.reduceat(np.abs(values), np.arange(0, k, block), axis)
        peaks = np.take(by_block, np.arange(k) // block, axis)
    scale = np.where(peaks > 0, peaks, 1) / (127 if name == "int8" else limits(name).largest)
    codes = np.rint(values / scale) if name == "int8" else widen(round_to(values / scale, FORMATS[name]))
    quantised: Array = codes * scale
    return quantised


def casting_fp16(residual: Residual) -> list[Kernel]:
    """To bf16, which has the range for small gradients. AMD's MI200 cuts them so in backward passes."""
    if any(residual.piece.format(side) != "fp16" for side in SIDES):
        return []
    casts = (cut_to_bf16, lambda values: round_to(widen(values), FORMATS["bf16"]))
    pairs = ([widen(cast(x.astype(np.float32))) for x in residual.terms[:2]] for cast in casts)
    return _that_change([_with_sums(residual, a @ b) for a, b in pairs])


def flushing_inputs(residual: Residual) -> list[Kernel]:
    """Subnormal inputs count as zero, as on AMD's MI200, and in the bf16 instructions of CPUs."""
    piece = residual.piece
    if any(is_quantised(piece, side) for side in SIDES) or not has_subnormal_inputs(piece):
        return []
    a, b = _flushed_factors(residual)
    return _that_change([_with_sums(residual, a @ b)])


def has_subnormal_inputs(piece: Product) -> bool:
    sizes = {side: np.abs(piece.value(side)) for side in SIDES if not is_quantised(piece, side)}
    return any(np.any((size > 0) & (size < limits(piece.format(side)).tiny)) for side, size in sizes.items())


def flushing_sums(residual: Residual) -> list[Kernel]:
    """Subnormal sums count as zero too. That matters only where the sums are within a format's precision of them."""
    piece, form = residual.piece, limits(residual.piece.accumulator)
    is_near_the_end = (residual.norm > 0) & (residual.norm * form.unit < form.tiny)
    if not is_near_the_end.any() or any(is_quantised(piece, side) for side in SIDES):
        return []
    a, b = _flushed_factors(residual)
    kernels = [_with_sums(residual, _flushed(a @ b, form.tiny))]
    for lanes, least_product in combinations(_VECTOR_LANES, (0, form.tiny)):
        running = np.zeros((lanes, *residual.sums.shape))
        for k in range(residual.k):
            term = _flushed(a[..., k, None] * b[..., k, None, :], least_product)
            running[k % lanes] = _flushed(running[k % lanes] + term, form.tiny)
        kernels.append(_with_sums(residual, _flushed(running.sum(0), form.tiny)))
    return _that_change(kernels)


def _flushed_factors(residual: Residual) -> list[Array]:
    least = (limits(residual.piece.format(side)).tiny for side in SIDES)
    return [_flushed(values, tiny) for values, tiny in zip(residual.terms[:2], least, strict=True)]


def _flushed(values: Array, tiny: float) -> Array:
    return np.where(np.abs(values) < tiny, 0, values)


def rounding_scalars(residual: Residual) -> list[Kernel]:
    """alpha and beta in the output's format, as cublasHgemm takes them, and as PyTorch has them on a CPU."""
    piece = residual.piece
    rounded = {name: residual.stored(piece.value(name)) for name in ("alpha", "beta") if name in piece.tensors}
    choices = [{name: value} for name, value in rounded.items()] + [rounded] * (len(rounded) > 1)
    return _that_change([_with_piece(residual, piece.having(**choice)) for choice in choices])


def rounding_the_gate(residual: Residual) -> list[Kernel]:
    """As `F.silu(gate) * up` does, which stores both halves of the product and then the activation's result."""
    piece = residual.piece
    if not piece.is_gated:
        return []
    before_bias = residual.stored(residual.finished - residual.terms.bias) + residual.terms.bias
    kernels = []
    for sums in (residual.finished, before_bias) if "bias" in piece.tensors else (residual.finished,):
        gate, up = np.split(residual.stored(sums), 2, axis=-1)
        result = residual.stored(ACTIVATIONS[piece.activation].function(gate)) * up * piece.value("scale_out")
        kernels.append(Kernel(finite_part(result - residual.exact)))
    return kernels


def rounding_at_random(residual: Residual) -> list[Kernel]:
    """To round stochastically is to add noise that is uniform over one ulp, and then to round to nearest."""
    half_ulp = limits(residual.format).half_ulp(finite_part(residual.exact))
    return [Kernel(np.random.default_rng(0).uniform(-1, 1, half_ulp.shape) * half_ulp, is_usual=False)]


def _with_sums(residual: Residual, sums: Array) -> Kernel:
    return Kernel(residual.effect(finite_part(residual.terms.gain * (sums - residual.sums))))


def _with_piece(residual: Residual, piece: Product) -> Kernel:
    return Kernel(finite_part(quick_exact(piece) - residual.exact))


def _that_change(kernels: list[Kernel]) -> list[Kernel]:
    return all_steady([kernel for kernel in kernels if kernel.error.any()])
