"""How tensors were saved must neither make an accusation nor hide a defect."""

import numpy as np
import pytest

import gemmrepro
from gemmrepro.core.formats import FORMATS
from gemmrepro.products.operands import Operands
from gemmrepro.products.simulation.replay import replay


def normal(seed, *shape, dtype="bf16"):
    return np.random.default_rng(seed).normal(size=shape).astype(FORMATS[dtype])


def product(a, b, out="bf16", **others):
    return replay(Operands(a, b, **others), f"hopper out={out}")


@pytest.mark.parametrize("name", ["bf16", "fp16"])
@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize("inputs_too", [False, True])
def test_a_result_saved_after_float_passes_once_its_format_is_named(name, size, inputs_too):
    a, b = normal(1, size, 96, dtype=name), normal(2, 96, size, dtype=name)
    out = product(a, b, name).astype(np.float32)
    a, b = (x.astype(np.float32) if inputs_too else x for x in (a, b))
    found = gemmrepro.check(a, b, out)
    assert found.verdict == "inconclusive" and f'out_dtype="{name}"' in found.cause
    assert gemmrepro.check(a, b, out, out_dtype=name).verdict == "rounding"


def test_saying_that_the_output_was_fp32_makes_its_16_bits_a_defect():
    a, b = normal(1, 16, 96), normal(2, 96, 16)
    assert gemmrepro.check(a, b, product(a, b).astype(np.float32), out_dtype="fp32").verdict == "defect"


def test_lost_terms_show_through_float():
    a, b = normal(1, 16, 96), normal(2, 96, 24)
    found = gemmrepro.check(a, b, product(a[:, 8:], b[8:]).astype(np.float32))
    assert (found.verdict, found.where["k"]) == ("defect", [[0, 7]])


@pytest.mark.parametrize(("name", "k"), [("fp16", 11528), ("fp16", 23048), ("bf16", 11528), ("fp32", 11528)])
def test_an_fp32_output_that_only_happens_to_fit_16_bits_stays_a_defect(name, k):
    a, b = np.ones((1, k), FORMATS[name]), np.ones((k, 8), FORMATS[name])
    assert gemmrepro.check(a, b, np.full((1, 8), k - 8, np.float32)).verdict == "defect"


def test_what_cannot_be_known_can_be_said():
    a, b, out = np.ones((1, 1001), FORMATS["bf16"]), np.ones((1001, 8), FORMATS["bf16"]), np.full((1, 8), 1000, "f4")
    assert 'out_dtype="bf16"' in gemmrepro.check(a, b, out).cause
    assert gemmrepro.check(a, b, out, out_dtype="bf16").verdict == "rounding"


def test_constants_that_lost_terms_cannot_explain_may_have_been_widened():
    a, b = np.full((4, 80), 0.1, FORMATS["bf16"]), np.ones((80, 4), FORMATS["bf16"])
    assert gemmrepro.check(a, b, product(a, b).astype(np.float32)).reasons[0].code == "widened-output"


@pytest.mark.parametrize("which", ["a", "b", "out"])
def test_a_transposed_square_is_not_accused_unless_it_is_as_given(which):
    tensors = {"a": normal(1, 32, 32), "b": normal(2, 32, 32)}
    tensors["out"] = product(**tensors)
    tensors[which] = tensors[which].T
    found = gemmrepro.check(**tensors)
    assert found.verdict == "inconclusive" and f"square `{which}`" in found.cause
    assert gemmrepro.check(**tensors, as_given=True).verdict == "defect"


@pytest.mark.parametrize("rows", [2, 16])
@pytest.mark.parametrize("out", ["bf16", "fp32"])
def test_a_forgotten_bias_is_not_accused(rows, out):
    a, b = normal(1, rows, 96), normal(2, 96, 24)
    found = gemmrepro.check(a, b, product(a, b, out, bias=normal(3, 24)))
    assert found.verdict == "inconclusive" and "bias" in found.cause


def test_a_bias_cannot_be_seen_in_one_row_so_it_is_mentioned():
    a, b = normal(1, 1, 96), normal(2, 96, 24)
    assert "`bias`" in gemmrepro.check(a, b, product(a, b, bias=normal(3, 24))).cause


def test_forgotten_scales_are_not_accused():
    a, b = normal(1, 16, 64, dtype="e4m3"), normal(2, 64, 24, dtype="e4m3")
    found = gemmrepro.check(a, b, product(a, b, scale_a=np.array(0.03, np.float32)))
    assert found.verdict == "inconclusive" and "scale_a" in found.cause


def test_inputs_from_before_autocast_are_not_accused():
    a, b = normal(1, 16, 96, dtype="fp32"), normal(2, 96, 24, dtype="fp32")
    out = product(a.astype(FORMATS["bf16"]), b.astype(FORMATS["bf16"]))
    assert gemmrepro.check(a, b, out).verdict != "defect"
    assert gemmrepro.check(a, b, out.astype(np.float32)).verdict != "defect"
    assert gemmrepro.check(a, b, out, dtype="bf16").verdict == "rounding"


def test_a_wrong_column_is_not_taken_for_a_bias():
    a, b = normal(1, 16, 96), normal(2, 96, 24)
    out = product(a, b)
    out[:, 5] += 4
    found = gemmrepro.check(a, b, out)
    assert (found.verdict, found.where["columns"]) == ("defect", [[5, 5]])


@pytest.mark.parametrize("value", [np.nan, 0, 500])
def test_the_bias_of_cutting_toward_zero_does_not_excuse_one_wrong_element(value):
    random = np.random.default_rng(0)
    a, b = (random.random(shape).astype(np.float16) for shape in ((8, 3584), (3584, 128)))
    out = product(a, b, "fp32")
    out[3, 1] = value
    assert gemmrepro.check(a, b, out).where == {"rows": [[3, 3]], "columns": [[1, 1]]}


def test_a_forgotten_bias_so_small_that_a_sample_passes_as_reduced_precision_is_not_accused():
    a, b = normal(1, 128, 256), normal(2, 256, 512) / FORMATS["bf16"].type(16)
    found = gemmrepro.check(a, b, product(a, b, bias=normal(3, 512) / FORMATS["bf16"].type(32)))
    assert found.verdict == "inconclusive" and "bias" in found.cause


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("plan", ["hopper out=fp32", "ampere out=fp32"])
@pytest.mark.parametrize(("rows", "size"), [(4, 1), (32, 1), (32, 0.02)])
def test_a_forgotten_bias_shows_through_the_error_of_a_long_sum(seed, plan, rows, size):
    a, b = normal(seed, rows, 2048, dtype="fp16"), normal(seed + 10, 2048, 32, dtype="fp16")
    out = gemmrepro.replay(a, b, plan, bias=size * normal(seed + 20, 32, dtype="fp32"))
    assert [reason.code for reason in gemmrepro.check(a, b, out).reasons] == ["forgotten-bias", "as-given"]


@pytest.mark.parametrize(
    ("name", "plan"),
    [("fp32", "hopper inputs=tf32 out=fp32"), ("bf16", "hopper out=bf16"), ("bf16", "hopper out=fp32")],
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_inputs_that_were_saved_in_fp64_name_the_calls_format(name, plan, is_transposed):
    a, b = normal(1, 64, 64, dtype="fp64"), normal(2, 64, 24, dtype="fp64")
    out = gemmrepro.replay(a.astype(FORMATS[name]), b.astype(FORMATS[name]), plan)
    found = gemmrepro.check(a.T if is_transposed else a, b, out)
    assert found.verdict == "inconclusive" and f'dtype="{name}"' in found.cause
    assert ("square `a`" in found.cause) == is_transposed
    assert f'dtype="{name}"' in gemmrepro.check(a, b, out, allow=["tf32"]).cause
    gemmrepro.assert_correct(a, b, out, dtype=name, allow=["tf32"])


@pytest.mark.parametrize("by_way_of", [np.float32, np.float64])
def test_fp64_is_cast_to_fp16_as_either_pytorch_or_numpy_does(by_way_of):
    # Just above a tie of fp16, so that rounding to fp32 first makes it one.
    a, b = normal(1, 16, 64, dtype="fp64"), normal(2, 64, 24, dtype="fp64")
    a[:, 0] = 256 * (1 + 2.0**-11 + 2.0**-30)
    out = product(a.astype(by_way_of).astype(np.float16), b.astype(np.float16), "fp32")
    gemmrepro.assert_correct(a, b, out, dtype="fp16", allow=[])


def test_a_step_that_only_narrower_inputs_have_does_not_pass_on_a_guess():
    a, b = normal(1, 16, 96, dtype="fp32"), normal(2, 96, 24, dtype="fp32")
    out = gemmrepro.replay(a, b, "hopper inputs=tf32 out=fp32")
    found = gemmrepro.check(a.astype(np.float64), b.astype(np.float64), out)
    assert found.verdict == "inconclusive" and 'dtype="fp32"' in found.cause


def test_an_output_of_zeros_is_not_taken_for_a_bias():
    a, b = normal(1, 1, 96), normal(2, 96, 24)
    found = gemmrepro.check(a, b, np.zeros((1, 24), a.dtype))
    assert found.verdict == "defect" and "bias" not in found.cause


def int4_layer(rows):
    rng = np.random.default_rng(0)
    codes, pairs = rng.integers(16, size=(48, 256), dtype=np.uint8), normal(3, 2, 48, 2) / FORMATS["bf16"].type(64)
    scales, shifts = (pairs[..., i].astype(float).repeat(128, 0) for i in (0, 1))
    x = normal(1, rows, 256)
    out = (x.astype(float) @ ((codes.T - 8.0) * scales + shifts)).astype(x.dtype)
    return codes, {"x": x, "scales_and_zeros": pairs, "out": out, "packing": "torch-int4"}


@pytest.mark.parametrize("rows", [1, 8])
def test_the_other_order_of_the_codes_in_a_byte_is_not_accused(rows):
    codes, held = int4_layer(rows)
    low_first = codes[:, ::2] | codes[:, 1::2] << 4
    assert "int32" in gemmrepro.check(**held, weight=low_first).cause
    assert gemmrepro.check(**held, weight=low_first).verdict == "inconclusive"
    assert gemmrepro.check(**held, weight=low_first, as_given=True).verdict == "defect"
    gemmrepro.assert_correct(**held, weight=low_first.view(np.int32))

    held["out"][:, 7] = 0
    found = gemmrepro.check(**held, weight=low_first)
    assert found.verdict == "inconclusive" and "still wrong" in found.cause
    assert gemmrepro.check(**held, weight=low_first.view(np.int32)).verdict == "defect"


def test_weights_that_a_kernel_has_repacked_are_not_accused():
    codes, held = int4_layer(8)
    repacked = (codes.T[:, :24] | codes.T[:, 24:] << 4).reshape(48, 128)
    assert gemmrepro.check(**held, weight=repacked).reasons[0].code == "repacked"
