"""The table of activations. Each function keeps the precision of its argument."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gemmrepro.core.formats import Array
from gemmrepro.errors import InputError


class Activation(NamedTuple):
    function: Callable[[Array], Array]
    gated: bool = False  # the function of the first half of the columns multiplies the second half
    exact: bool = False  # every kernel gives the same bits for it

    def __call__(self, sums: Array) -> Array:
        if not self.gated:
            return self.function(sums)
        gate, rest = np.split(sums, 2, axis=-1)
        result: Array = self.function(gate) * rest
        return result


def _relu(x: Array) -> Array:
    return np.where(x <= 0, 0, x)


def _logistic(x: Array) -> Array:
    with np.errstate(over="ignore"):
        result: Array = 1 / (1 + np.exp(-x))
    return result


def _silu(x: Array) -> Array:
    result: Array = x * _logistic(x)
    return result


def _gelu(x: Array) -> Array:
    result: Array = x / 2 * _erfc(-x / math.sqrt(2))
    return result


def _erfc(x: Any) -> Any:
    """NumPy has none. An array on a GPU has its own."""
    if not isinstance(x, np.ndarray | np.generic):
        return x.erfc()
    return np.fromiter(map(math.erfc, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def _gelu_tanh(x: Array) -> Array:
    """Hendrycks and Gimpel's x/2 (1 + tanh u), written with the logistic function so that nothing cancels."""
    u = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
    result: Array = x * _logistic(2 * u)
    return result


ACTIVATIONS = {
    "relu": Activation(_relu, exact=True),
    "gelu": Activation(_gelu),
    "gelu-tanh": Activation(_gelu_tanh),
    "silu": Activation(_silu),
    "silu-mul": Activation(_silu, gated=True),
}


def activation_named(name: str) -> Activation:
    if not isinstance(name, str) or name not in ACTIVATIONS:
        raise InputError(f"unknown activation {name!r:.40}; use one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]
