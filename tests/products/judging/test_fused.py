"""The fused screen passes healthy outputs, and nothing that the judge fails. Without a GPU, Triton interprets it."""

import numpy as np
import pytest
from on_device import moved, on_device, triton_on_device  # noqa: F401
from products.judging.samples import draw, normal, operands, stored, without

from gemmrepro.core.triton import TritonKernel
from gemmrepro.products.exact import exact
from gemmrepro.products.judging import fused
from gemmrepro.products.judging.screen import screen
from gemmrepro.products.judging.verdict import judge
from gemmrepro.products.operands import Operands
from gemmrepro.products.simulation.replay import replay

pytestmark = pytest.mark.usefixtures("triton_on_device")

M, N, K = 40, 70, 300


def passes(product, out):
    with np.errstate(all="ignore"):
        launched = fused.launch(moved(product), on_device(out))
    return launched is not None and launched.passes()


def integers(shape, most, name, seed=0):
    return stored(np.random.default_rng(seed).integers(-most, most + 1, shape), name)


BF16, BIAS = normal(M, N, K, "bf16"), draw(N, "bf16", 5)
PER_LINE = {"scale_a": draw((M, 1), "fp32", 3, 0.5), "scale_b": draw((1, N), "fp32", 4, 0.5)}
GROUPS = {"group_ends": np.array([3, 3, 140]), "bias": draw((3, 1, N), "bf16")}
HEALTHY = {
    "bf16": (BF16, "hopper out=bf16"),
    "aligned": (normal(32, 64, 256, "fp16"), "hopper out=fp16"),
    "weight": (BF16.having({"b": np.asfortranarray(BF16.b), "bias": BIAS}), "hopper split=2/64 out=bf16"),
    "strided": (Operands(np.asfortranarray(BF16.a), normal(M, 2 * N, K, "bf16").b[:, ::2]), "fma out=bf16"),
    "one row": (normal(1, N, K, "fp16"), "hopper out=fp16"),
    "one sign, short steps": (operands(M, N, 777, "bf16", low=0), "hopper block=8 out=bf16"),
    "one sign, split": (operands(1, 300, 2048, "fp16", low=0), "hopper split=4 out=fp16"),
    "one sign": (operands(M, N, 2048, "fp16", low=0), "hopper out=fp16"),
    "c": (BF16.having({"c": draw((M, N), "fp32"), "alpha": np.array(0.3), "beta": np.array(2)}), "hopper out=bf16"),
    "batches": (Operands(draw((2, 1, 5, K), "bf16"), draw((2, K, 9), "bf16", 1)), "hopper out=bf16"),
    "groups": (Operands(draw((140, K), "bf16"), draw((3, K, N), "bf16", 1), **GROUPS), "hopper out=bf16"),
    "int8": (Operands(integers((M, K), 127, "int8"), integers((K, N), 127, "int8", 1), **PER_LINE), "integer out=bf16"),
    "fp8": (operands(M, N, K, "e4m3", **PER_LINE), "hopper inputs=fp16 out=bf16"),
    **{
        name: (BF16.having({"bias": BIAS, "activation": name, "scale_out": np.array(0.5)}), "hopper out=bf16")
        for name in ("relu", "gelu", "gelu-tanh", "silu")
    },
}


@pytest.mark.parametrize(("product", "plan"), HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_output_passes_and_one_that_lacks_a_term_does_not(product, plan):
    assert passes(product, replay(product, plan))
    assert not passes(product, replay(without(product, 70), plan))


@pytest.mark.parametrize("value", [np.nan, np.inf, 0, 1.02])
def test_one_wrong_element_in_the_last_tile_is_doubtful(value):
    product = operands(130, 70, 32, "bf16", low=0)
    out = replay(product, "hopper out=bf16")
    out[-1, -1] *= value
    assert not passes(product, out)


def test_an_error_of_one_is_doubtful_where_nothing_can_round():
    product = Operands(stored(integers((M, 2048), 40, "fp64") / 64, "fp16"), integers((2048, N), 40, "fp16", 1))
    sums = exact(product)
    out = stored(sums, "fp16")
    assert passes(product, out)
    out[np.unravel_index(np.argmin(np.abs(sums)), sums.shape)] += 1 / 256  # inside the noise of sums that do round
    assert not passes(product, out)


@pytest.mark.parametrize(
    "others",
    [
        {"scale_b": draw((3, N), "fp32", 4, 0.5)},
        {"zero_b": np.array(1)},
        {"alpha": draw((M, 1), "fp32")},
        {"bias": draw((M, 1), "bf16")},
        {"c": draw((M + 1, N), "bf16")},
    ],
    ids=lambda others: next(iter(others)),
)
def test_an_operand_that_it_does_not_take_is_never_ignored(others):
    assert not passes(BF16.having(others), replay(BF16, "hopper out=bf16"))


def test_without_triton_the_answer_is_the_same(monkeypatch):
    product, out = moved(BF16), on_device(replay(BF16, "hopper out=bf16"))
    expected = screen(product, out)
    monkeypatch.setattr(fused, "_KERNEL", TritonKernel("a_module_that_is_missing", "find_doubt"))
    with pytest.warns(RuntimeWarning, match="without Triton"):
        assert screen(product, out) == expected


@pytest.mark.parametrize("name", ["bf16", "groups", "c"])
def test_it_measures_the_errors_too(name):
    product, plan = HEALTHY[name]
    out = replay(product, plan)
    measured = fused.launch(moved(product), on_device(out), with_tally=True).tally_if_it_passes().errors()
    exactly = judge(product, out, search=False).errors
    assert measured.misrounded == pytest.approx(exactly.misrounded, abs=out.size / 500)
    assert vars(measured) == pytest.approx(vars(exactly) | {"misrounded": measured.misrounded}, rel=1e-3)
