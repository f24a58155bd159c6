"""A cause is named only where it is true, and in the terms of the operation."""

from dataclasses import replace

import numpy as np
import pytest
from products.judging.samples import draw, normal, stored, without

from gemmrepro.core.formats import FORMATS
from gemmrepro.products.blocks import swizzle, unswizzle
from gemmrepro.products.exact import exact
from gemmrepro.products.judging.verdict import judge
from gemmrepro.products.operands import Operands
from gemmrepro.products.simulation.replay import replay


def fault(product, used, out_format="bf16"):
    """The judgement of a kernel that is given one product and computes another."""
    found = judge(product, stored(exact(used), out_format), search=False)
    assert found.verdict == "defect", found.cause
    return found


@pytest.mark.parametrize(("factor", "words"), [(-1, "negated"), (0.25, "multiplied by 0.25"), (3, "multiplied by 3")])
def test_terms_are_named_with_their_real_factor(factor, words):
    product = normal(32, 32, 64, "fp32")
    found = fault(product, replace(product, a=product.a * np.repeat([1, factor], 32).astype(np.float32)), "fp32")
    assert found.cause.startswith(f"The terms for k = 32 to 63 are {words}.")


def test_a_period_along_k_is_named():
    product = normal(32, 32, 1920, "bf16")
    found = fault(product, without(product, np.arange(1920) % 48 >= 32))
    assert found.cause.startswith("The terms for every k with k % 48 >= 32 are missing.")
    assert found.where["k"] == [[start, start + 15] for start in range(32, 1920, 48)]


def test_a_third_of_k_lost_from_eight_elements():
    product = normal(1, 8, 6144, "bf16")
    found = fault(product, without(product, slice(4096, None)))
    assert (found.where["k"], found.where["columns"]) == ([[4096, 6143]], [[0, 7]])


@pytest.mark.parametrize(("m", "n", "k", "name"), [(100000, 4, 4, "fp32"), (16, 32, 16384, "bf16")])
@pytest.mark.parametrize("size", [1, 1e-3])
def test_an_unrelated_output_gets_no_cause(m, n, k, name, size):
    out = stored(size * np.sqrt(k) * np.random.default_rng(9).standard_normal((m, n)), name)
    found = judge(normal(m, n, k, name), out, search=False)
    assert found.verdict == "defect"
    assert found.reasons[0].code == "too-large" or found.reasons[0].fields["factor"] == 0


def test_an_output_of_ones():
    found = judge(normal(16, 32, 16384, "bf16"), stored(np.ones((16, 32)), "bf16"), search=False)
    assert (found.verdict, found.reasons[0].code) == ("defect", "constant")


@pytest.mark.parametrize("axes", [["rows"], ["columns"], ["rows", "columns"]])
def test_a_factor_for_each_line(axes):
    product = normal(16, 32, 64, "e4m3")
    scales = {"rows": ("scale_a", (16, 1)), "columns": ("scale_b", (1, 32))}
    used = product.having({scales[axis][0]: 1 + draw(scales[axis][1], "fp32", 3, low=0) for axis in axes})
    why = fault(product, used, "fp32").reasons[0]
    assert (why.code, why.fields) == ("line-factors", {"axes": axes})


def int4(m=32, n=64, k=512):
    random = np.random.default_rng(0)
    return Operands(
        stored(random.standard_normal((m, k)), "fp16"),
        random.integers(16, size=(k, n)).astype(FORMATS["uint4"]),
        scale_b=stored(random.uniform(0.01, 0.02, (k // 128, n)), "fp16"),
        zero_b=random.integers(7, 10, (k // 128, n)).astype(np.uint8),
    )


def fp8_blocks(m=32, n=384, k=640):
    scales = {"scale_a": draw((m, k // 128), "fp32", 3, 0.5), "scale_b": draw((k // 128, n // 128), "fp32", 4, 0.5)}
    return normal(m, n, k, "e4m3").having(scales)


def padded(scale, beyond):
    flat = np.concatenate([scale.T.ravel(), np.resize(np.float32(beyond), 24)])
    return flat[:24].reshape(3, 8)[:, :5].T


MISREADINGS = [
    (int4, lambda p: {"zero_b": p.zero_b - 1}, "The zero points in zero_b are off by -1"),
    (int4, lambda p: {"b": p.b[np.arange(512) ^ 1]}, "The two 4-bit codes in each byte of b are swapped, along k"),
    (int4, lambda p: {"scale_b": np.roll(p.scale_b, 1, 1)}, "The entries of scale_b are shifted by one along columns"),
    (int4, lambda p: {"scale_b": p.scale_b[[0, 1, 2, 2]]}, "The last block along k, number 3, was given the scale_b"),
    (fp8_blocks, lambda p: {"scale_a": p.scale_a.T.reshape(32, 5)}, "read scale_a in the wrong layout, with its"),
    (fp8_blocks, lambda p: {"scale_a": swizzle(p.scale_a)[:160].reshape(32, 5)}, "it was swizzled into tiles"),
    (fp8_blocks, lambda p: {"scale_b": padded(p.scale_b, 0)}, "padded to a multiple of 4"),
    (fp8_blocks, lambda p: {"scale_b": padded(p.scale_b, [7, -3, 0.1])}, "padded to a multiple of 4"),
]


@pytest.mark.parametrize(("make", "misread", "words"), MISREADINGS)
def test_a_misread_operand_is_named(make, misread, words):
    product = make()
    assert words in fault(product, product.having(misread(product)), "fp16").cause


def test_swizzling_can_be_undone():
    scales = draw((130, 5), "fp32")
    assert swizzle(scales)[16 * 3 + 4 * 2 + 1] == scales[32 * 2 + 3, 1]
    assert np.array_equal(unswizzle(swizzle(scales), 130, 5)[0], scales)


def test_the_block_with_a_wrong_scale_is_named_under_the_noise_of_dequantising():
    product, plan = int4(48, 256), "fma dequantise=fp16 out=fp16"
    scale = product.scale_b.copy()
    scale[1, 128:136] = draw(8, "fp16") / 50
    out = replay(product, plan)
    assert judge(product, out, search=False).explanations == [["dequantised"]]
    out[32:] = replay(replace(product, scale_b=scale), plan)[32:]
    found = judge(product, out)
    assert found.reasons[0].code == "block-scale"
    assert found.where == {"k": [[128, 255]], "rows": [[32, 47]], "columns": [[128, 135]]}


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu-tanh", "silu", "silu-mul"])
def test_an_activation_passes_and_hides_no_lost_terms(activation):
    product = normal(32, 64, 256, "bf16").having({"activation": activation, "bias": draw(64, "bf16")})
    assert judge(product, replay(product, "hopper out=bf16"), allow=[]).permitted
    assert judge(product, replay(product, "hopper activate=late out=bf16"), search=False, allow=["bias"]).permitted
    assert fault(product, without(product, slice(224, None))).where["k"] == [[224, 255]]


@pytest.mark.parametrize(("given", "used"), [("relu", "gelu"), ("gelu", "silu"), ("gelu", "gelu-tanh"), ("silu", None)])
def test_another_activation_is_named(given, used):
    product = normal(32, 64, 16, "fp16").having({"activation": given})
    why = fault(product, replace(product, activation=used), "fp32").reasons[0]
    assert (why.code, why.fields["used"]) == ("other-activation", used or "")


def test_an_activation_in_fp64_may_have_constants_of_fp32_precision():
    product = normal(16, 16, 8, "fp64").having({"activation": "gelu-tanh"})
    x = product.a @ product.b
    out = x / 2 * (1 + np.tanh(0.79788456 * (x + 0.044715 * x**3)))
    assert judge(product, out).verdict == "rounding"


def grouped(axis, ends, name="bf16"):
    shapes = {"m": ((40, 64), (4, 64, 24)), "n": ((4, 24, 64), (64, 40)), "k": ((24, 40), (40, 24))}[axis]
    a, b = (stored(4 * draw(shape, "fp32", seed), name) for seed, shape in enumerate(shapes))
    return Operands(a, b, group_ends=np.array(ends))


@pytest.mark.parametrize("axis", "mnk")
def test_groups_are_replayed_by_one_plan_and_a_moved_boundary_is_named(axis):
    product = grouped(axis, [8, 8, 24, 40])
    out = replay(product, "hopper out=bf16")
    found = judge(product, out)
    assert found.verdict == "rounding"
    assert replay(product, found.replay.plan).tobytes() == out.tobytes()
    why = fault(product, grouped(axis, [8, 8, 20, 40])).reasons[0]
    assert (why.code, why.fields) == ("group-boundary", {"group": 2, "given": 24, "used": 20})


def test_rows_in_no_group_are_reported_and_not_judged():
    product = grouped("m", [8, 8, 24, 38])
    out = replay(product, "hopper out=bf16")
    out[38:] = np.nan
    found = judge(product, out)
    assert (found.verdict, found.errors.non_finite) == ("rounding", 0)
    assert found.reasons[-1].fields == {"axis": "rows", "first": 38, "last": 39}


def test_the_tolerance_and_the_relative_error_count_every_group():
    a = stored(draw((40, 256), "fp32") * np.where(np.arange(40) < 32, 1, 1000)[:, None], "bf16")
    product = Operands(a, draw((2, 256, 16), "bf16", 1), group_ends=np.array([32, 40]))
    out, truth = replay(product, "hopper out=fp32"), exact(product)
    tolerance = judge(product, out).tolerance
    assert np.allclose(out, truth, tolerance.rtol, tolerance.atol)
    out[32:] = 0
    assert judge(product, out).errors.relative == pytest.approx(np.linalg.norm(out - truth) / np.linalg.norm(truth))


def test_a_group_with_no_k_must_be_zero():
    product = grouped("k", [8, 8, 24, 40])
    out = replay(product, "hopper out=bf16")
    out[1] = 1
    found = judge(product, out)
    assert (found.verdict, found.where["batches"], found.element.index[0]) == ("defect", [[1, 1]], 1)


def test_groups_of_integers():
    product = grouped("m", [8, 8, 24, 40], "int8")
    found = judge(product, exact(product).astype(np.int32))
    assert (found.verdict, found.replay.plan) == ("rounding", "integer out=int32")


@pytest.mark.parametrize("alpha", [None, np.complex64(0.5 - 2j)])
def test_complex_products(alpha):
    a, b = (
        draw((*shape, 2), "fp32", len(shape) + shape[0]).view(np.complex64)[..., 0] for shape in ((16, 96), (96, 24))
    )
    product, factor = Operands(a, b, alpha=None if alpha is None else np.array(alpha)), alpha or np.complex64(1)
    assert judge(product, factor * (a @ b)).verdict == "rounding"
    assert judge(product, factor * (a @ b.conj())).cause.startswith("The output is the product with b conjugated.")
    if alpha is None:
        assert judge(product, a[:, :80] @ b[:80]).where["k"] == [[80, 95]]


@pytest.mark.parametrize("beyond", [np.nan, [1e20, -3]])
def test_scales_that_run_past_their_end_are_known_by_their_place(beyond):
    product = fp8_blocks(n=256)
    read = np.concatenate([product.scale_b.T.ravel(), np.resize(np.float32(beyond), 6)]).reshape(2, 8)[:, :5].T
    found = fault(product, replace(product, scale_b=read))
    assert "past-the-scales" in [why.code for why in found.reasons]
    assert found.where["columns"] == [[128, 255]]
