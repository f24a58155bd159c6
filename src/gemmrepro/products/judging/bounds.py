"""How far full-precision arithmetic can stray. These bounds are proofs, derived from the hardware's steps.

    bound = (sum_error + epilogue_error) * size + what flushing subnormals loses

`size` is the largest partial sum, which residual.py estimates as the reach. `Step.error_per_term` derives what a tensor
core loses. The bound is linear in K, because cutting always errs toward zero.
"""

import numpy as np

from gemmrepro.core.formats import FORMATS, Array, Limits, finite_part, is_integer, limits, quantum, round_inputs
from gemmrepro.core.lazy import lazy
from gemmrepro.judge.thresholds import FAR_OFF, REVEALING, UNUSUAL_ORDER
from gemmrepro.products.exact import STRETCHES, Terms
from gemmrepro.products.judging.residual import Residual
from gemmrepro.products.operands import SIDES
from gemmrepro.products.product import K_AXIS, Product
from gemmrepro.products.simulation.architectures import FP8, Step, steps_for
from gemmrepro.products.simulation.plan import MOST_SLICES

# Scaling by a, b, alpha and the output's scale; scaling c; adding c and the bias.
EPILOGUE_ROUNDINGS = 7
_GLANCE = 64  # values of k that are enough to rule out exactness for most data


def sum_error(product: Product, tensor_cores: bool = True) -> float:
    """The most that a full-precision sum of K products loses, relative to its largest partial sum.

    A chain of FMAs loses one unit roundoff a term. A tensor core loses `error_per_term`, in whole blocks.
    """
    chain = product.k * limits(product.accumulator).unit
    if product.accumulator == "fp64" or not tensor_cores:
        return chain
    return max(chain, *((product.k + step.block) * step.error_per_term for step in _steps(product)))


def _steps(product: Product) -> list[Step]:
    """Every tensor-core step that could take the inputs. Formats of one byte reach full precision by way of fp16."""
    fed = {{"fp32": "tf32", "bf16": "bf16"}.get(product.format(side), "fp16") for side in SIDES}
    return [step for name in fed for step in steps_for(name).values()]


def epilogue_error(product: Product) -> float:
    """Relative to the same. A reduction in place scales each slice on its own, and so do block scales."""
    return epilogue_roundings(product.k) * limits(product.accumulator).unit if product.has_epilogue else 0


def epilogue_roundings(k: int) -> int:
    return EPILOGUE_ROUNDINGS + min(k, MOST_SLICES)


def narrow_output(product: Product) -> Limits | None:
    """The output's format, if sums can be kept in it and it is narrower than the accumulator."""
    name = product.format("out")
    return limits(name) if name in ("fp16", "bf16", "fp32") and name != product.accumulator else None


def fp8_fraction(product: Product) -> int | None:
    """The fewest bits that an fp8 tensor core keeps of a sum, if it could take these inputs."""
    if not all(product.format(side) in FP8 for side in SIDES):
        return None
    return min(step.fraction for step in steps_for(product.format("a")).values())


def fit_tf32(terms: Terms) -> bool:
    return all(np.array_equal(x, round_inputs(x, "tf32")) for x in terms[:2])


def without_limit(limit: Array, residual: Residual, form: Limits, any_order: bool) -> Array:
    """The limit, lifted from the outputs that sums in this format can have made infinite or NaN."""
    if np.isfinite(residual.out).all():
        return limit
    return np.where(residual.can_overflow(form, any_order), np.inf, limit)


class Bounds:
    """On `Residual.excess`, for each element."""

    def __init__(self, residual: Residual, seek_exactness: bool = True) -> None:
        self.residual, self.piece, self.seek_exactness = residual, residual.piece, seek_exactness
        self.accumulator = limits(self.piece.accumulator)

    @lazy
    def expected(self) -> Array:
        """For orders that add neighbouring terms, or a fixed pattern of them: all that kernels use."""
        return self._or_overflow(self._bound(self.residual.reach, self.on_tensor_cores), any_order=False)

    @lazy
    def generous(self) -> Array:
        """For unusual orders too, and for tensor cores whatever the inputs."""
        size = np.minimum(UNUSUAL_ORDER * self.residual.reach, self.residual.total)
        return self._or_overflow(self._bound(size, tensor_cores=True), any_order=True)

    @lazy
    def on_tensor_cores(self) -> bool:
        """fp32 inputs run there at full precision only if TF32 holds them exactly."""
        return not self.piece.has_fp32_inputs or fit_tf32(self.residual.terms)

    @lazy
    def size(self) -> Array:
        """What errors are divided by, so that all elements count alike. Subnormal outputs all have the same ulp."""
        name = self.residual.format
        size: Array = np.maximum(self.residual.reach, 1 if is_integer(FORMATS[name]) else limits(name).tiny)
        return size

    @lazy
    def is_far_off(self) -> bool:
        return bool(np.any(self.residual.excess > FAR_OFF * self.size))

    @lazy
    def resolution(self) -> Array:
        """The largest term that one narrow step, or else one full-precision step, can swallow whole."""
        reach, form, fraction = self.residual.reach, narrow_output(self.piece), fp8_fraction(self.piece)
        cut = 2.0**-fraction if fraction else 2 * self.accumulator.unit
        resolution: Array = np.maximum(cut * reach, form.half_ulp(reach) if form else self.accumulator.tiny)
        return resolution

    @lazy
    def revealing(self) -> Array:
        """Elements so much smaller than their partial sums that a rounding of those would stand out from their own."""
        revealing: Array = self.residual.slack < REVEALING * self.resolution
        return revealing

    @lazy
    def sensitive(self) -> Array:
        """Elements on which narrow partial sums would leave a mark, wherever K were cut."""
        residual = self.residual
        spread_along_k = residual.least_stretch > residual.norm / STRETCHES
        products_dominate = residual.reach >= 2 * residual.addend
        inexact: Array = residual.exact != residual.rounded
        return residual.distinct & spread_along_k & products_dominate & inexact

    def _bound(self, size: Array, tensor_cores: bool) -> Array:
        residual = self.residual
        size = size + self._offsets
        is_exact = self.seek_exactness and self.exact_in(self.accumulator.fraction)
        summing = np.where(is_exact, 0, sum_error(self.piece, tensor_cores))
        bound: Array = summing * (size + self._subnormal_scale) + epilogue_error(self.piece) * size + self._flushed
        if self.piece.accumulator == "fp64":  # the reference is itself rounded to fp64
            bound += self.accumulator.unit * np.abs(finite_part(residual.exact))
        return bound

    def _or_overflow(self, bound: Array, any_order: bool) -> Array:
        return without_limit(bound, self.residual, self.accumulator, any_order)

    def exact_in(self, fraction: int) -> Array:
        """Where no order can round: all terms are multiples of one power of two, and their total fits in the bits."""
        if self.piece.activation not in ("", "relu"):
            return np.zeros((1, 1, 1), bool)
        a, b, gain = self.residual.terms[:3]
        room = 2.0 ** (fraction + 1) * self.residual.in_output(np.abs(gain))
        size = self.residual.total + self._subnormal_scale + self._offsets
        at_a_glance: Array = size < room * quantum(a[..., :_GLANCE], -1) * quantum(b[..., :_GLANCE, :], -2)
        return size < room * self._quantum if at_a_glance.any() else at_a_glance

    @lazy
    def _quantum(self) -> Array:
        return quantum(self.residual.terms.a, -1) * quantum(self.residual.terms.b, -2)

    @lazy
    def _offsets(self) -> Array:
        """A kernel may multiply the stored numbers first and correct for zero points and shifts afterwards.

        Its sums are then larger than the product's by the size of that correction.
        """
        a, b, gain = self.residual.terms[:3]
        size = np.zeros((1, 1, 1))
        for side in SIDES:
            names = self.piece.tensors.keys() & {f"zero_{side}", f"shift_{side}"}
            if names:
                offset = np.abs(self.piece.value(f"zero_{side}"))
                if self.piece.varies_along_k(f"scale_{side}") or f"shift_{side}" in names:
                    offset = offset * np.abs(self.piece.value(f"scale_{side}"))
                offset = offset + np.abs(self.piece.value(f"shift_{side}"))
                if offset.shape[K_AXIS[side]] != self.piece.k:  # BLAS takes no broadcast matrix
                    offset = np.repeat(offset, self.piece.k, K_AXIS[side])
                left, right = (offset, b) if side == "a" else (a, offset)
                size = size + np.abs(left @ right) + np.sqrt(np.square(left) @ np.square(right))
        return self.residual.in_output(np.abs(gain) * size)

    @lazy
    def _subnormal_scale(self) -> Array:
        """A tensor core aligns a subnormal input as if it were the least normal number, so the block keeps less."""
        factors: dict[str, Array] = dict(zip(SIDES, self.residual.terms[:2], strict=True))
        scale = np.zeros((1, 1, 1))
        for side, other in (("a", "b"), ("b", "a")):
            if is_integer(FORMATS[self.piece.format(side)]):
                continue
            tiny: Array | float = limits(self.piece.format(side)).tiny
            if self.piece.varies_along_k(f"scale_{side}"):
                tiny = tiny * np.abs(self.piece.value(f"scale_{side}"))
            values = factors[side]
            subnormal = (values < tiny) & (values > -tiny) & (values != 0)
            if subnormal.any():
                aligned_as = (subnormal * tiny).max(K_AXIS[side], keepdims=True)
                scale = scale + aligned_as * np.abs(factors[other]).max(K_AXIS[other], keepdims=True)
        return self.residual.in_output(np.abs(self.residual.terms.gain) * scale)

    @lazy
    def _flushed(self) -> Array:
        """Kernels may flush the accumulator's subnormals to zero, in the inputs too where they share its range."""
        gain = np.maximum(self.residual.in_output(np.abs(self.residual.terms.gain)), 1)
        underflow: Array = (self.piece.k + 1) * self.accumulator.tiny * gain
        shares_range = all(self.piece.format(side) in ("bf16", "fp32", "fp64") for side in SIDES)
        return underflow + self.piece.k * self._subnormal_scale if shares_range else underflow
