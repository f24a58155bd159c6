"""NumPy code gives the same values and formats on a `DeviceArray` as on an array."""

import numpy as np
import pytest
from on_device import on_device

from gemmrepro.core.bits import fields
from gemmrepro.core.formats import FORMATS, limits, quantum, round_inputs, round_to, widen
from gemmrepro.products.product import is_on_device

SPECIAL = [0, -0.0, np.inf, -np.inf, np.nan, 1e-42, -1e-320, 65520, -3e38, 1 + 2**-8 + 2**-30, 2.5, -0.5]
VALUES = np.array([*SPECIAL, *np.random.default_rng(0).normal(size=52)]).reshape(8, 8)

ON_THE_DEVICE = {
    "sign": np.sign,
    "rint": np.rint,
    "maximum": lambda x: np.maximum(x, 0),
    "fmax": lambda x: np.fmax(VALUES.T, x),
    "a Python number": lambda x: (x > 0) * 0.1,
    "where": lambda x: np.where(x > 0, 0, np.inf),
    "divide where": lambda x: np.divide(1, x, out=np.zeros_like(x), where=x > 0),
    "nan_to_num": lambda x: np.nan_to_num(x, nan=np.inf, posinf=np.inf),
    "max": lambda x: x.reshape(2, 4, 8).max((0, 2)),
    "take": lambda x: np.take(x, [3, 3, 0], -1),
    "index": lambda x: x[np.ix_([1, 5], [0, 2, 7])],
    "half an ulp": limits("fp16").half_ulp,
    "TF32": lambda x: round_inputs(x, "tf32"),
    "unsigned shift": lambda x: x.view(np.uint32) >> 13,
    "nibbles": lambda x: fields(x.view(np.int32), 4, -2),
    **{name: lambda x, name=name: widen(round_to(x, FORMATS[name])) for name in ("bf16", "fp16", "e4m3", "e2m1")},
}
BY_WAY_OF_NUMPY = {"sort": np.sort, "quantum": lambda x: quantum(x[2:], -1), "a method": lambda x: x.round(1)}


@pytest.mark.parametrize("name", ON_THE_DEVICE | BY_WAY_OF_NUMPY)
def test_the_result_is_numpys(name):
    function = (ON_THE_DEVICE | BY_WAY_OF_NUMPY)[name]
    with np.errstate(all="ignore"):
        expected, got = function(VALUES), function(on_device(VALUES))
    assert is_on_device(got) or name in BY_WAY_OF_NUMPY
    np.testing.assert_array_equal(np.asarray(got), expected, strict=True)


def test_a_result_of_no_dimensions_is_a_scalar():
    assert type(on_device(VALUES)[3, 4]) is np.float64
    assert (on_device(VALUES) > 0).sum() == (VALUES > 0).sum()
