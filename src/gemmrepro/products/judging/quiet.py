"""The screen's first test: every element of a 16-bit output is as quiet as full-precision tensor cores are.

An element is quiet if its excess, which is its error less half an ulp of the output, is at most

    u * (sqrt(K) * reach  +  K / 32 * peak  +  peak^3 / (5 norm^2))

u is 2^-24. The norm is the root of the terms' summed squares, the peak is the running sum's largest size at 8 places
along K, and the reach is the two together. The first term is what K roundings to nearest add up to.
The other two are what cutting loses, and thresholds.py has their reasons. The limit is below the bound of bounds.py.
It is also kept below an eighth of the resolution, which leaves no room for a fault that could be proven.

This takes two matrix products in fp64, and a few dozen passes over the output, on the device that holds the tensors.
"""

import math
from typing import Any

from gemmrepro.core.formats import limits
from gemmrepro.judge.thresholds import CUT_OF_SUMS, CUT_OF_TERMS, LEAST_FAULT
from gemmrepro.products.exact import STRETCHES, Terms
from gemmrepro.products.judging.bounds import epilogue_error
from gemmrepro.products.operands import SIDES
from gemmrepro.products.product import Product, bare, is_piece_on_device
from gemmrepro.products.simulation.plan import HALF_FORMATS

# Elements of a strip's output and of each of its factors. With these a strip needs about 1 GiB of a GPU.
STRIP = 2**22, 2**24
_CPU_STRIP = 2**16  # elements of the output, few enough for a CPU's cache
_EXPONENT_BITS = 0x7FF << 52  # of fp64


def is_quiet(product: Product) -> bool:
    """Each element is tested on its own, so any piece of a quiet output is quiet too."""
    has_narrow_inputs = all(product.tensors[side].itemsize <= 2 for side in SIDES)
    if product.activation or product.format("out") not in HALF_FORMATS or not has_narrow_inputs:
        return False
    strips = list(product.tiles_within(*STRIP) if is_piece_on_device(product) else product.tiles(_CPU_STRIP))
    if len(strips) == 1 and not product.has_epilogue:  # it needs no cutting, which would take longer than the test
        return _is_quiet_strip(product)
    return all(_is_quiet_strip(product.take(region)) for region in strips)


def _is_quiet_strip(piece: Product) -> bool:
    """`xp` is NumPy or torch."""
    tensors, form, unit = piece.tensors, limits(piece.format("out")), limits("fp32").unit
    if piece.has_epilogue:
        xp, (out, a, b, gain, c, bias) = bare(tensors["out"], *Terms.of(piece))
    else:
        xp, (out, a, b) = bare(tensors["out"], tensors["a"], tensors["b"])

    exact, peak, has_rounded = _walk(xp, a, b)
    squares = (a * a) @ (b * b)
    reach = peak + xp.sqrt(squares)
    limit = reach * (unit * math.sqrt(piece.k))
    if all(piece.format(side) in HALF_FORMATS for side in SIDES):  # narrower inputs have too few bits to lose any
        agreement = peak * peak / squares  # about 1 where the terms have random signs, and K where all are equal
        limit += peak * (agreement * (unit * CUT_OF_TERMS) + unit * CUT_OF_SUMS * piece.k)
    if piece.has_epilogue:
        exact, addend = exact * gain + (c + bias), abs(c) + abs(bias)
        reach = reach * abs(gain) + addend
        limit = limit * abs(gain) + addend * (unit * math.sqrt(piece.k))

    # bounds.py caps the reach at the sum of the terms' magnitudes. That would take a third product, and can at most
    # halve it, so half of it stands in here. The resolution is over half a unit roundoff of the reach, until that
    # overflows. `fmin` also takes out the 0 / 0 of sums whose terms are all zero.
    limit = xp.fmin(limit, reach.clip(0, 2 * form.largest) * (LEAST_FAULT * form.unit / 4))
    # A sum that may be exact is allowed no error, apart from the epilogue's.
    if piece.has_epilogue:
        limit = xp.where(has_rounded, limit, xp.minimum(limit, reach * (epilogue_error(piece) / 2)))
    else:
        limit *= has_rounded

    binade = (out.view(xp.int64) & _EXPONENT_BITS).view(xp.float64)
    limit += binade.clip(form.tiny, form.largest) * form.unit  # half an ulp
    return bool((abs(out - exact) <= limit).all())  # which a NaN or an infinity anywhere fails


def _walk(xp: Any, a: Any, b: Any) -> tuple[Any, Any, Any]:
    """The sums, the peak of each one's running sum, and whether fp32 has to round that running sum where it is seen.

    It never has to on inputs where no order can round.
    """
    width, leftover = divmod(a.shape[-1], STRETCHES)
    end = width * STRETCHES
    even_a, even_b = (a[..., :end], b[..., :end, :]) if leftover else (a, b)
    stretches_of_a = even_a.reshape(*a.shape[:-1], STRETCHES, width).swapaxes(-2, -3)
    running = stretches_of_a @ even_b.reshape(*b.shape[:-2], STRETCHES, width, b.shape[-1])
    running = running.cumsum(-3)
    sums = running[..., -1, :, :]
    if leftover:
        sums += a[..., end:] @ b[..., end:, :]
    single = xp.asarray(running, dtype=xp.float32, device=running.device)
    return sums, xp.amax(abs(running), -3), (single != running).any(-3)
