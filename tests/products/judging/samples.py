"""Seeded products, and healthy or faulty outputs of them, for the tests in this folder."""

from pathlib import Path

import numpy as np
import pytest

from gemmrepro.core.formats import FORMATS, round_to
from gemmrepro.products.operands import Operands

SHARED = Path(__file__).parents[4] / "shared"


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is measured data that is kept outside the project, in ../shared")
    return SHARED / name


def stored(values, name):
    return round_to(np.asarray(values, np.float64), FORMATS[name])


def draw(shape, name, seed=0, low=-1.0):
    return stored(np.random.default_rng(seed).uniform(low, 1, shape), name)


def operands(m, n, k, name, low=-1.0, **others):
    return Operands(draw((m, k), name, 1, low), draw((k, n), name, 2, low), **others)


def filled(m, n, k, name, value=1):
    return Operands(stored(np.full((m, k), value), name), stored(np.full((k, n), value), name))


def without(product, lost):
    """The operands with these k zeroed, so that a replay gives what a kernel that skips them would."""
    a = product.a.copy()
    a[..., lost] = 0
    return product.having({"a": a})


def normal(m, n, k, name):
    random = np.random.default_rng(k)
    return Operands(stored(random.standard_normal((m, k)), name), stored(random.standard_normal((k, n)), name))
