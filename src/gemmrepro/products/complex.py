"""A complex product as a real one, so that nothing else has to know of complex numbers.

Real and imaginary parts are interleaved, as they are in memory. Column 2j of the real output is the real part of
column j, and column 2j + 1 is its imaginary part. Each k likewise becomes two.
"""

import numpy as np

from gemmrepro.core.formats import Array, interleaved
from gemmrepro.errors import InputError
from gemmrepro.products.operands import Operands

_ALLOWED = ("a", "b", "c", "bias", "alpha", "beta")


def is_complex(operands: Operands) -> bool:
    return any(tensor.dtype.kind == "c" for tensor in operands.tensors().values())


def complex_format(operands: Operands) -> np.dtype[np.complexfloating]:
    wide = any(x.dtype in (np.float64, np.complex128) for x in (operands.a, operands.b))
    return np.dtype(np.complex128 if wide else np.complex64)


def as_real(operands: Operands) -> Operands:
    given = operands.tensors()
    if others := [name for name in (*given, *operands.settings()) if name not in _ALLOWED and "block" not in name]:
        raise InputError(f"a complex product takes {', '.join(_ALLOWED)}, and not {others[0]}")
    if "alpha" in given and given["alpha"].size != 1:
        raise InputError("the alpha of a complex product must be one number")
    dtype = complex_format(operands)
    a, b = operands.a.astype(dtype), operands.b.astype(dtype)
    real = {"a": interleaved(a), "b": _multiplier(b)}

    if "c" in given or "bias" in given:
        beta = given.get("beta", np.array(1)).astype(np.complex128)
        addend = np.where(beta == 0, 0, beta * given.get("c", 0)) + given.get("bias", 0)
        real["c"] = interleaved(addend + np.zeros(b.shape[-1]))

    alpha = complex(given["alpha"].item()) if "alpha" in given else 1
    if alpha.imag == 0:
        return Operands(**real, alpha=np.array(alpha.real) if "alpha" in given else None)  # type: ignore[arg-type]
    # alpha (a b) = Re(alpha) (a b) + Im(alpha) (a (i b)): a sum of twice the length, whose halves have a scale each.
    return Operands(
        a=np.concatenate([real["a"], real["a"]], axis=-1),
        b=np.concatenate([real["b"], _multiplier(1j * b)], axis=-2),
        c=real.get("c"),
        scale_b=np.array([[alpha.real], [alpha.imag]]),
        block_b=(max(real["b"].shape[-2], 1), 1),
    )


def _multiplier(b: Array) -> Array:
    """A real part of a multiplies a row of b, and an imaginary part multiplies i times that row."""
    rows = np.stack([interleaved(b), interleaved(1j * b)], axis=-2)
    return rows.reshape(*b.shape[:-2], 2 * b.shape[-2], 2 * b.shape[-1])
