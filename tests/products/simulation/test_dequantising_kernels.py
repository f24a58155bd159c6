"""Kernels that round more than once on the way from a code to a product."""

import numpy as np
import pytest

import gemmrepro
from gemmrepro.core.formats import FORMATS
from gemmrepro.errors import InputError

K, N = 512, 192


def through(name, values):
    return values.astype(FORMATS[name]).astype(np.float32)


def table_kernel(name, rows, seed):
    """As bitsandbytes' kernel for one row: the table, the scale, their product and each term are in 16 bits."""
    rng = np.random.default_rng(seed)
    x, scales = through(name, rng.normal(size=(rows, K))), rng.uniform(0.02, 0.08, (K // 64, N)).astype("f4")
    values = rng.uniform(-1, 1, 16).astype("f4")[rng.integers(16, size=(K, N))]
    weights = through(name, through(name, values) * through(name, scales).repeat(64, 0))
    out = through(name, x[:, :, None] * weights).sum(1, dtype="f8")
    return {"a": x.astype(FORMATS[name]), "b": values, "scale_b": scales, "out": out.astype(FORMATS[name])}


@pytest.mark.parametrize(("name", "rows", "seed"), [("bf16", 1, 0), ("fp16", 1, 1), ("bf16", 4, 2)])
def test_rounded_weights_and_rounded_products_both_have_to_be_allowed(name, rows, seed):
    held = table_kernel(name, rows, seed)
    assert gemmrepro.assert_correct(**held, allow=["dequantised", "products"]).narrow == ["products", "dequantised"]
    for step in "dequantised", "products":
        with pytest.raises(AssertionError):
            gemmrepro.assert_correct(**held, allow=[step])


def test_they_do_not_hide_a_lost_term():
    held = table_kernel("bf16", 1, 0)
    lost = np.abs(held["a"].astype("f4")).argmax()
    term = held["a"][0, lost].astype("f4") * held["b"][lost] * held["scale_b"][lost // 64]
    held["out"] = (held["out"].astype("f4") - term).astype(held["out"].dtype)
    assert gemmrepro.check(**held, allow=["dequantised", "products"]).where["k"] == [[lost, lost]]


def test_a_global_scale_is_applied_before_the_weights_are_rounded():
    rng = np.random.default_rng(0)
    a, codes = np.eye(K, dtype=FORMATS["bf16"]), rng.normal(0, 2, (K, N)).astype(FORMATS["e2m1"])
    scales, alpha = rng.uniform(8, 400, (K // 16, N)).astype(FORMATS["e4m3"]), np.float32(0.00123)
    weights = through("bf16", codes.astype("f4") * (scales.astype("f4") * alpha).repeat(16, 0))
    plan = "hopper dequantise=bf16 alpha=scale out=fp32"
    assert np.array_equal(gemmrepro.replay(a, codes, plan, scale_b=scales, alpha=alpha), weights)
    with pytest.raises(InputError, match="alpha=scale needs"):
        gemmrepro.replay(a, codes, plan, scale_b=scales)
