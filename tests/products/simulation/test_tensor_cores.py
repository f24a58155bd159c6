"""Real tensor cores give the bits of the replay."""

import numpy as np
import pytest
import torch
from on_device import DEVICE, moved, replay_on_device, triton_on_device  # noqa: F401
from products.judging.samples import draw, normal, operands
from products.simulation.test_device_kernel import (
    BF16,
    EPILOGUE,
    FP16,
    FP32,
    PER_LINE,
    K,
    M,
    N,
    block_scaled,
    four_bits,
)

from gemmrepro.core.formats import bits_differ
from gemmrepro.products.operands import Operands
from gemmrepro.products.product import Product
from gemmrepro.products.simulation import tensor_cores
from gemmrepro.products.simulation.plan import parse
from gemmrepro.products.simulation.replay import replay_piece

pytestmark = pytest.mark.usefixtures("replay_on_device", "triton_on_device")

TAKEN = {
    "one chain": (BF16, "hopper out=fp32"),
    "transposed": (Operands(FP16.b.T, FP16.a.T), "hopper out=fp32"),
    "shared batch": (Operands(draw((2, 1, M, 40), "bf16"), draw((2, 40, 5), "bf16", 1)), "hopper out=fp32"),
    "partials": (FP16, "hopper split=3/32 partials=fp16 join=fp16 out=fp16"),
    "dealt": (BF16, "hopper split=3 deal=64 out=fp32"),
    "tf32": (FP32, "hopper inputs=tf32 out=fp32"),
    "fp8": (operands(M, N, K, "e4m3", **PER_LINE), "hopper chunk=128 scales=b-first out=fp32"),
    "two kinds of fp8": (Operands(draw((M, K), "e5m2"), draw((K, N), "e4m3", 1)), "hopper out=fp32"),
    "4 bits": (four_bits(), "hopper dequantise=bf16 out=fp32"),
}
# The interpreter neither fuses a multiply-add nor rounds to bf16 as a GPU does.
ONLY_ON_A_GPU = {
    "in place": (BF16.having(EPILOGUE), "hopper split=4/32 partials=bf16 join=bf16 out=bf16"),
    "long": (normal(140, 70, 4096, "bf16"), "hopper out=fp32"),
    **{
        f"block scales, {order}": (block_scaled("e4m3", "fp32", block), f"hopper scales={order} out=fp32")
        for order, block in (("product", 128), ("a-first", 32), ("b-first", 64))
    },
}
LEFT = {
    "a slice inside a tile": (BF16, "hopper split=3/8 out=fp32"),
    "lanes": (BF16, "hopper lanes=2/32 out=fp32"),
    "leftover": (BF16, "hopper leftover=64 out=fp32"),
}


@pytest.mark.parametrize("name", TAKEN | ONLY_ON_A_GPU | LEFT)
def test_they_take_the_plans_whose_bits_they_give(monkeypatch, name):
    if not tensor_cores.are_usable(torch.empty(0, device=DEVICE).device) or (name in ONLY_ON_A_GPU and DEVICE == "cpu"):
        pytest.skip("needs a Hopper GPU")
    product, plan = (TAKEN | ONLY_ON_A_GPU | LEFT)[name]
    results, multiply = [], tensor_cores.multiply

    def watched(*arguments):
        results.append(multiply(*arguments))
        return results[-1]

    monkeypatch.setattr(tensor_cores, "multiply", watched)
    got, expected = (replay_piece(Product.of(each).whole(), parse(plan)) for each in (moved(product), product))
    assert [each is None for each in results] == [name in LEFT]
    assert not bits_differ(np.asarray(got), expected).any()
