"""Whether a wide output was narrower when the call returned it, as after `.float()`.

That its values fit a 16-bit format is no evidence: 11520 fits bf16, and is a defect where 11528 is right. The
evidence is in low bits that the exact product has and the output lacks. Equal values count once.
"""

from typing import Literal, NamedTuple

import numpy as np

from gemmrepro.judge.exact import exact
from gemmrepro.operation.complex import is_complex
from gemmrepro.operation.formats import FORMATS, Array, DType, name_of, round_to
from gemmrepro.operation.operands import Operands
from gemmrepro.testing.checking.sample import sample
from gemmrepro.testing.checking.widening import PRECISION, narrowed

Strength = Literal["certain", "likely", "possible"]
_STRENGTHS: tuple[Strength, ...] = ("certain", "likely", "possible")

# A real wide output loses n particular bits by chance once in 2^n times.
_CERTAIN_BITS, _LIKELY_BITS = 64, 10
_LIKELY_VALUES = 8


class Origin(NamedTuple):
    out: Array
    strength: Strength


def possible_origin(operands: Operands, out: Array) -> Origin | None:
    if out.dtype not in (np.float32, np.float64) or is_complex(operands):
        return None
    part, got = sample(operands, out)
    formats = [FORMATS[name] for name in ("bf16", "fp16", "fp32") if FORMATS[name].itemsize < out.itemsize]
    if not (formats := [x for x in formats if narrowed(got, x) is not None]):
        return None
    with np.errstate(all="ignore"):
        truth = round_to(exact(part), out.dtype).astype(np.float64)
        strengths = {x: _strength(truth, got, x, part.a.shape[-1]) for x in formats}
    for strength in _STRENGTHS:
        for dtype in sorted(formats, key=lambda x: x != operands.a.dtype):
            if strengths[dtype] == strength and (narrow := narrowed(out, dtype)) is not None:
                return Origin(narrow, strength)
    return None


def _strength(truth: Array, got: Array, narrow: DType, k: int) -> Strength | None:
    rounded = round_to(truth, narrow).astype(np.float64)
    misrounded = np.isfinite(got) & np.isfinite(truth) & (got != 0) & (rounded != truth)
    if not misrounded.any():
        return None
    significands = np.ldexp(np.frexp(np.abs(np.unique(truth[misrounded & (got == rounded)])))[0], 53).astype(np.int64)
    bits = np.maximum(53 - np.log2(significands & -significands) - PRECISION[name_of(narrow)], 0).sum()
    if bits >= _CERTAIN_BITS:
        return "certain"
    # On whole numbers, or on equal terms, losing a few terms can give just what rounding would.
    lost = (k - got * k / truth)[misrounded]
    countable = (truth[misrounded] % 1 == 0).all() or np.allclose(lost, np.rint(lost), rtol=1e-3, atol=0)
    if bits >= _LIKELY_BITS or np.unique(got[misrounded]).size >= _LIKELY_VALUES or (bits and not countable):
        return "likely"
    return "possible"
