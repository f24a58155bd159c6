"""Unusual but healthy arithmetic is named for what it is, and a cause predicts the values that it is said of."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from products.judging.samples import draw, normal, operands, stored

import gemmrepro
from gemmrepro.core.formats import FORMATS, limits, round_inputs
from gemmrepro.products.exact import exact
from gemmrepro.products.judging.verdict import judge
from gemmrepro.products.operands import Operands
from gemmrepro.products.simulation.replay import replay


def flushed(values, name):
    values = values.astype(np.float64)
    return np.where(np.abs(values) < limits(name).tiny, 0, values)


@pytest.mark.parametrize("name", ["bf16", "fp16"])
def test_gelu_of_a_rounded_sum_passes_although_it_cancels_far_below_zero(name):
    product = normal(64, 64, 512, name).having({"bias": draw(64, name), "activation": "gelu"})
    rounded = stored(exact(product.having({"activation": None})), name).astype(np.float32)
    out = stored(rounded / 2 * (1 + torch.erf(torch.from_numpy(rounded) / 2**0.5).numpy()), name)
    found = judge(product, out)
    assert (found.verdict, found.explanations) == ("reduced-precision", [["bias"]])


@pytest.mark.parametrize("search", [True, False])
def test_fp16_weights_that_are_flushed_are_named(search):
    product = normal(32, 32, 1024, "fp16")
    product = product.having({"b": stored(product.b.astype(float) * 0.02, "fp16")})
    found = judge(product, replay(product, "cdna2 out=fp16"), search=search)
    assert (found.verdict, found.explanations) == ("reduced-precision", [["subnormals"]])
    assert found.permitted_by([]) is False


@pytest.mark.parametrize("scales", [(1e-38, 1), (3e-38, 1), (2e-19, 1e-19)])
def test_bf16_sums_that_are_flushed_are_named(scales):
    product = normal(32, 32, 256, "bf16")
    a, b = (stored(x.astype(float) * scale, "bf16") for x, scale in zip((product.a, product.b), scales, strict=True))
    total = np.zeros((32, 32))
    for k in np.random.default_rng(0).permutation(256):
        total = flushed(total + np.outer(flushed(a[:, k], "bf16"), flushed(b[k], "bf16")), "fp32")
    found = judge(Operands(a, b), stored(total, "bf16"))
    assert (found.verdict, found.explanations[0]) == ("reduced-precision", ["subnormals"])


def test_zeros_do_not_pass_unasked_as_flushed_inputs():
    product = normal(32, 32, 256, "fp16")
    product = product.having({"a": stored(product.a.astype(float) * 1e-5, "fp16")})
    assert judge(product, np.zeros((32, 32), np.float16)).verdict in ("defect", "inconclusive")


def test_fp16_inputs_that_are_cut_to_bf16_are_named():
    product = normal(32, 32, 512, "fp16")
    a, b = ((x.astype("f4").view("u4") & 0xFFFF0000).view("f4") for x in (product.a, product.b))
    out = stored(a @ b, "fp16")
    found = judge(product, out)
    assert (found.verdict, found.explanations) == ("inconclusive", [["cast-inputs"]])
    assert judge(product, out, allow=["cast-inputs"]).permitted


@pytest.mark.parametrize("name", ["bf16", "fp16"])
def test_stochastic_rounding_is_not_blamed_on_partial_sums(name):
    product = normal(48, 48, 1024, name)
    result = exact(product)
    out = stored(result + limits(name).half_ulp(result) * np.random.default_rng(1).uniform(-1, 1, result.shape), name)
    found = judge(product, out)
    assert (found.verdict, found.explanations) == ("inconclusive", [["stochastic"]])
    assert [judge(product, out, allow=[step]).permitted for step in ("stochastic", "partials")] == [True, False]


@pytest.mark.parametrize("k", [0, 1])
def test_a_beta_that_is_rounded_is_not_blamed_on_partial_sums(k):
    product = operands(16, 16, k, "bf16", c=draw((16, 16), "bf16"), beta=np.float32(0.7))
    out = stored(exact(product.having({"beta": stored(0.7, "bf16")})), "bf16")
    found = judge(product, out)
    assert (found.verdict, found.explanations) == ("reduced-precision", [["scalars"]])


def test_atomics_on_smooth_data_are_not_accused_for_where_their_noise_is():
    m, n, k = 200, 136, 1000
    a = stored(1 / (1 + np.arange(m)[:, None] + np.arange(k)), "fp16")
    b = stored(np.cos(0.01 * np.arange(k)[:, None] * np.arange(n)), "fp16")
    slices = [np.arange(k) // 32 % 8 == part for part in range(8)]
    parts = [replay(Operands(a[:, own], b[own]), "hopper out=fp16") for own in slices]
    out, random = np.empty((m, n), np.float16), np.random.default_rng(0)
    for tile in (np.s_[row : row + 32, column : column + 32] for row in range(0, m, 32) for column in range(0, n, 32)):
        first, *others = (parts[each][tile] for each in random.permutation(8))
        out[tile] = sum(others, first)
    assert judge(Operands(a, b), out).verdict == "reduced-precision"


def test_rows_that_are_doubled_are_not_blamed_on_scales_that_lie_there():
    scales = {"scale_a": draw((4, 3), "fp32", 3, 0.5), "scale_b": draw((3, 1), "fp32", 4, 0.5)}
    product = operands(512, 128, 384, "e4m3", block_a=(128, 128), block_b=(128, 128), **scales)
    result = exact(product)
    result[384:] *= 2
    found = judge(product, stored(result, "bf16"), search=False)
    assert [(each.code, each.fields.get("factor")) for each in found.reasons] == [("gain", 2), ("place", None)]


def test_empty_groups_that_were_not_written_are_named():
    product = Operands(draw((24, 90), "bf16"), draw((90, 32), "bf16", 1), group_ends=np.array([40, 40, 70, 70, 90]))
    out = replay(product, "hopper out=bf16")
    out[[1, 3]] = draw((2, 24, 32), "bf16", 2)
    found = judge(product, out)
    assert (found.verdict, found.reasons[0].code) == ("defect", "empty-groups")
    assert found.cause.startswith("Groups 1, 3 are empty")


@pytest.mark.parametrize("together", [2, 4])
def test_blocks_that_share_the_first_ones_scales_are_named(together):
    codes = np.random.default_rng(3).integers(-8, 8, (1024, 128), np.int8).astype(FORMATS["int4"])
    scales = {"scale_b": draw((16, 128), "bf16", 4, 0.5), "shift_b": draw((16, 128), "bf16", 5)}
    product = Operands(draw((1, 1024), "bf16"), codes, **scales)
    first = np.arange(16) // together * together
    out = replay(product.having({name: x[first] for name, x in scales.items()}), "hopper dequantise=bf16 out=bf16")
    found = judge(product, out)
    assert found.verdict == "defect"
    assert f"every k with k % {64 * together} >= 64 is wrongly scaled" in found.cause


def test_a_result_that_went_through_bf16_is_wrong_throughout():
    product = normal(64, 64, 512, "fp32")
    found = judge(product, stored(exact(product), "bf16").astype(np.float32), allow=[])
    assert ([each.code for each in found.reasons], found.where) == (["through-format", "throughout"], {})


def test_a_silu_that_is_cut_off_is_not_called_gelu():
    product = normal(256, 1, 32, "bf16")
    out = replay(product.having({"activation": "silu"}), "hopper out=bf16")
    out[exact(product) < -6] = 0
    found = judge(product.having({"activation": "silu"}), out)
    assert found.verdict in ("defect", "inconclusive") and "gelu" not in found.cause


@pytest.mark.parametrize("seed", range(8))
def test_one_dequantised_term_needs_no_leave_to_round_products(seed):
    codes = np.random.default_rng(seed).integers(0, 16, (1, 64), np.uint8).astype(FORMATS["uint4"])
    product = Operands(
        draw((40, 1), "fp16", seed), codes, scale_b=draw((1, 64), "fp16", 9), zero_b=np.array(8, np.uint8)
    )
    assert judge(
        product, replay(product, "hopper dequantise=fp16 out=fp16"), search=False, allow=["dequantised"]
    ).permitted


@pytest.mark.parametrize("kind", ["low rank", "rising"])
def test_tf32_on_smooth_data_is_not_accused_where_no_plan_is_found(kind):
    m, n, k = 8, 264, 2056
    a, b = np.arange(m * k).reshape(m, k) / (m * k), np.arange(k * n).reshape(k, n) / (k * n)
    if kind == "low rank":
        a, b = draw((m, 2), "fp32") @ draw((2, k), "fp32", 1), draw((k, 1), "fp32", 2) * draw(n, "fp32", 3)
    product = Operands(a.astype(np.float32), b.astype(np.float32))
    out = round_inputs(product.a, "tf32-cut") @ round_inputs(product.b, "tf32-cut")
    assert judge(product, out, search=False, allow=["tf32"]).permitted


def test_a_wrong_block_in_some_columns_is_not_blamed_on_the_scales_of_rows():
    scales = {"scale_a": draw((16, 5), "fp32", 3, 0.5), "scale_b": draw((5, 2), "fp32", 4, 0.5)}
    product = operands(16, 256, 640, "e4m3", block_a=(1, 128), block_b=(128, 128), **scales)
    wrong = scales["scale_b"].copy()
    wrong[4, 1] = 1e30
    found = judge(product, stored(exact(product.having({"scale_b": wrong})), "bf16"), search=False)
    assert found.verdict == "defect" and "scale_a" not in found.cause and "past the end of scale_b" in found.cause


@pytest.mark.parametrize("seed", range(4))
def test_ties_that_tf32_rounds_away_from_zero_are_no_fault_wherever_they_lie(seed):
    random = np.random.default_rng(seed)
    a, b = (random.standard_normal(shape).astype(np.float32) for shape in ((512, 32), (32, 512)))
    b[5, 300 + 50 * seed] = 1 + 2.0**-11  # halfway between two numbers of TF32
    out = round_inputs(a, "tf32-away") @ round_inputs(b, "tf32-away")
    assert judge(Operands(a, b), out, search=False, allow=["tf32"]).permitted


def eager(dtype, scale, activation, k=64, **options):
    """Stock PyTorch, one operator after another."""
    generator = torch.Generator().manual_seed(0)
    a, b, c = ((torch.randn(shape, generator=generator) * scale).to(dtype) for shape in ((48, k), (k, 64), (48, 64)))
    sums = torch.addmm(c, a, b, **options) if options else a @ b
    gate, up = sums.chunk(2, -1)
    out = {"gelu": F.gelu(sums), "silu": F.silu(sums), "silu-mul": F.silu(gate) * up}[activation]
    return gemmrepro.check(a, b, out, activation=activation, **options | ({"c": c} if options else {}))


def test_stock_activations_pass_where_faults_would_give_nearly_the_same():
    assert eager(torch.float32, 0.02, "gelu").verdict == "rounding"  # near zero, both forms of GELU agree
    tied = eager(torch.float16, 1e-3, "gelu", k=1000)  # half of a subnormal sum is often a tie
    assert tied.verdict == "reduced-precision"
    assert eager(torch.bfloat16, 1, "silu", beta=0, alpha=0.25).narrow == ["bias"]  # C is to be left out
    assert ["bias"] in eager(torch.bfloat16, 0.3, "silu-mul").explanations


def test_rows_that_are_halved_are_not_said_to_need_padded_scales():
    scales = {"scale_a": draw((2, 5), "fp32", 3, 0.5), "scale_b": draw((5, 1), "fp32", 4, 0.5)}
    product = operands(256, 128, 640, "e4m3", block_a=(128, 128), block_b=(128, 128), **scales)
    result = exact(product)
    result[128:] /= 2
    assert [each.code for each in judge(product, stored(result, "bf16"), search=False).reasons] == ["gain", "place"]
