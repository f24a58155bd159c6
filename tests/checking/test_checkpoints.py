"""Quantised, grouped and fused products, from files as their users hold them."""

import re

import gguf
import numpy as np
import pytest
import torch
from commandline import gemmrepro as run

import gemmrepro
from gemmrepro.core.files import load_tensor, save_tensors
from gemmrepro.core.formats import FORMATS
from gemmrepro.pipeline.cases.case import load_case
from gemmrepro.products.activations import ACTIVATIONS

M, N, K = 16, 256, 512
BF16, E4M3 = FORMATS["bf16"], FORMATS["e4m3"]


def normal(seed, *shape, dtype=np.float16):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def positive(seed, *shape):
    return np.random.default_rng(seed).uniform(0.001, 0.02, shape).astype(np.float32)


def wide(x):
    return x.astype(np.float64)


@pytest.fixture
def check(tmp_path):
    def checked(tensors, options="", suffix=".safetensors"):
        path = tmp_path / f"product{suffix}"
        if suffix == ".npz":
            np.savez(path, **tensors)
        else:
            save_tensors(path, tensors)
        return run("check", path, *options.split())

    return checked


def fp8_layer(**names):
    x, weight = normal(1, M, K, dtype=E4M3), normal(2, N, K, dtype=E4M3)
    x_scale, scale = positive(3, M, K // 128), positive(4, N // 128, K // 128)
    out = (wide(x) * x_scale.repeat(128, 1)) @ (wide(weight) * scale.repeat(128, 0).repeat(128, 1)).T
    held = {"x": x, "x_scale": x_scale, "weight": weight, "weight_scale_inv": scale, "out": out.astype(BF16)}
    return {names.get(name, name): tensor for name, tensor in held.items()}


def gptq_layer(zero=8):
    x, scales = normal(1, M, K), positive(2, K // 128, N).astype(np.float16)
    codes = np.random.default_rng(3).integers(16, size=(K, N), dtype=np.uint32)
    qweight = (codes.reshape(-1, 8, N) << np.arange(0, 32, 4, dtype=np.uint32)[:, None]).sum(1, dtype=np.uint32)
    out = wide(x) @ ((wide(codes) - zero) * scales.repeat(128, 0))
    qzeros = np.full((K // 128, N // 8), 0x77777777, np.int32)
    return {"x": x, "qweight": qweight.view(np.int32), "qzeros": qzeros, "scales": scales, "out": out.astype("f2")}


def test_scales_under_their_checkpoint_names(check):
    assert check(fp8_layer(), "--allow none").status == 0
    assert gemmrepro.assert_correct(**fp8_layer(), allow=[]).permitted


def test_a_layer_of_a_checkpoint_brings_its_other_tensors(check):
    layer = {name if name in ("x", "out") else f"mlp.up.{name}": x for name, x in gptq_layer().items()}
    assert check(layer, "--packing gptq").status == 0
    layer["mlp.down.qweight"] = layer["mlp.up.qweight"]
    assert check(layer, "--packing gptq --weight mlp.up.qweight").status == 0


def test_scales_that_went_unused_are_named(check):
    layer = fp8_layer(weight_scale_inv="w_block_scales")
    done = check(layer)
    assert done.status == 3 and "`w_block_scales` went unused" in done.text and "--scale-b" in done.text
    assert check(layer, "--scale-b w_block_scales --block-b 128x128").status == 0
    assert check(layer, "--weight-scale w_block_scales").status == 0


def test_an_unrelated_scale_excuses_neither_lost_terms_nor_one_wrong_element(check):
    a, b = normal(1, M, K), normal(2, K, N)
    spotted = (wide(a) @ wide(b)).astype(np.float16)
    spotted[3, 5] = 1000
    for out in spotted, (wide(a[:, 8:]) @ wide(b[8:])).astype(np.float16):
        assert check({"a": a, "b": b, "out": out, "loss_scale": np.array(1024.0)}).status == 1


def test_the_scale_of_a_square_weight(check):
    x, weight, scale = normal(1, M, N), (normal(2, N, N) * 30).astype(np.int8), positive(3, N, 1)
    held = {"x": x, "weight": weight, "out": (wide(x) @ (wide(weight) * scale).T).astype(np.float16)}
    done = check(held | {"scale_b": scale})
    assert done.status == 3 and "--weight-scale" in done.text
    assert check(held | {"weight_scale": scale}).status == 0


@pytest.mark.parametrize("factor", [2, -1, 0.5])
def test_a_plain_factor_is_not_taken_for_a_forgotten_scale(factor):
    a, b = normal(1, M, K, dtype=E4M3), normal(2, K, N, dtype=E4M3)
    assert gemmrepro.check(a, b, (factor * wide(a) @ wide(b)).astype(BF16)).verdict == "defect"


def test_scales_that_were_given_and_misapplied_are_a_defect():
    a, b = normal(1, M, K, dtype=E4M3), normal(2, K, N, dtype=E4M3)
    out = (wide(a) @ wide(b) * positive(3, M, 1) * positive(4, N)).astype(np.float32)
    assert gemmrepro.check(a, b, out, scale_a=0.01, scale_b=0.01).verdict == "defect"
    assert gemmrepro.check(a, b, out).reasons[0].code == "forgotten-scales"


def test_block_scales_that_were_left_out_are_not_accused():
    layer = fp8_layer()
    assert gemmrepro.check(layer["x"], layer["weight"].T, layer["out"]).reasons[0].code == "forgotten-scales"


def test_packed_weights_need_their_packing(check):
    assert "--packing gptq" in check(gptq_layer()).err
    assert check(gptq_layer(), "--packing gptq --allow none").status == 0
    x, qweight, qzeros, scales, out = gptq_layer().values()
    gemmrepro.assert_correct(x, qweight, out, packing="gptq", qzeros=qzeros, scales=scales)
    gemmrepro.assert_correct(x, qweight, out, packing="gptq", zero_b=qzeros, scale_b=scales)


def test_the_other_version_of_gptq_is_named(check):
    done = check(gptq_layer(zero=7), "--packing gptq")
    assert done.status == 3 and "--packing gptq-v2" in done.text
    assert check(gptq_layer(zero=7), "--packing gptq --as-given").status == 1


def test_a_packed_product_replays_and_becomes_a_case(check, tmp_path):
    plan = check(gptq_layer(), f"--packing gptq --save-case {tmp_path / 'ticket'} --json").lines[0]["replay"]["plan"]
    files = tmp_path / "product.safetensors", "-o", tmp_path / "again.npy"
    assert run("replay", *files, "--packing", "gptq", "--plan", plan).status == 0
    assert np.array_equal(load_tensor(tmp_path / "again.npy"), gptq_layer()["out"])
    assert np.array_equal(
        gemmrepro.replay(**gptq_layer() | {"out": None}, packing="gptq", plan=plan), gptq_layer()["out"]
    )
    assert load_case(tmp_path / "ticket/ticket.yaml").series[0].problem.block_b == (128, 1)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_that_was_not_mentioned_is_named(check, name):
    a, b = normal(1, M, K) / 16, normal(2, K, N)
    held = {"a": a, "b": b, "out": ACTIVATIONS[name](wide(a) @ wide(b)).astype(np.float16)}
    done = check(held)
    assert done.status in (2, 3) and re.search(f"--activation {name}(?!-)", done.text)
    assert check(held, f"--activation {name} --allow none").status == 0


def test_a_faulty_product_behind_an_activation_names_it_first(check):
    a, b, bias = normal(1, M, K), normal(2, K, N), normal(3, N)
    out = np.maximum(wide(a) @ wide(b) + bias * (np.arange(N) < 64), 0).astype(np.float16)
    held = {"a": a, "b": b, "bias": bias, "out": out}
    assert "--activation relu" in check(held).text
    assert check(held, "--activation relu").status == 1


def test_groups_by_their_sizes_or_their_ends_with_a_bias_each(check):
    x, weight, bias, sizes = normal(1, M, K), normal(2, 3, N, K), normal(3, 3, N), np.array([9, 0, 7])
    experts = np.repeat(np.arange(3), sizes)
    out = np.einsum("mk,mnk->mn", wide(x), wide(weight)[experts]) + bias[experts]
    held = {"x": x, "weight": weight, "bias": bias, "out": out.astype(np.float16)}
    assert "--group-ends" in check(held).err
    assert check(held | {"m_sizes": sizes}).status == check(held, "--group-ends 9,9,16").status == 0
    assert check(held, "--group-ends 8,9,16").status == 1
    gemmrepro.assert_correct(**held, group_ends=[9, 9, 16], allow=[])


def test_formats_that_numpy_does_not_name(check):
    a, b = (normal(seed, *shape, dtype=FORMATS["e4m3fnuz"]) for seed, shape in ((1, (M, K)), (2, (K, N))))
    held = {"a": a, "b": b, "out": (wide(a) @ wide(b)).astype(BF16)}
    done = check(held, suffix=".npz")
    assert done.status == 3 and "--format a=e4m3fnuz" in done.text
    assert check(held, "--format a=e4m3fnuz --format b=e4m3fnuz", ".npz").status == 0
    done = check(held | {"b": b.astype(np.float32).astype(FORMATS["e2m1"])}, suffix=".npz")
    assert done.status == 2 and "--format b=e2m1" in done.err


def test_the_pasted_tolerance_has_the_whole_operation(check):
    held = {"a": normal(1, M, 80), "b": np.abs(normal(2, 80, N) * 5).astype(np.uint8), "bias": normal(3, N)}
    held |= {"scale_b": positive(4, 3, N), "zero_b": np.full((3, N), 4, np.uint8), "shift_b": positive(5, 1, N)}
    weights = (wide(held["b"]) - 4) * held["scale_b"].repeat(32, 0)[:80] + held["shift_b"]
    held["out"] = np.maximum(0.5 * wide(held["a"]) @ weights + held["bias"], 0).astype(np.float16)
    line = re.search(r"torch\.testing.*", check(held, "--alpha 0.5 --activation relu").out)[0]
    tensors = {name: torch.from_numpy(x) for name, x in held.items()} | {"torch": torch, "alpha": 0.5}
    exec(line, tensors)
    with pytest.raises(AssertionError):
        exec(line, tensors | {"zero_b": tensors["zero_b"] + 1})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--block-a 128", "such as 1,128"),
        ("--block-a 0,128", "block_a must be"),
        ("--block-b 64,128", "blocks of 64 x 128"),
        ("--packing marlin", "unknown packing"),
        ("--packing awq", "int32"),
        ("--activation tanh", "unknown activation"),
        ("--allow tf16", "unknown step"),
        ("--swizzled", "swizzled scale_a has"),
        ("--format q=e4m3", "the product's tensors are"),
        ("--format x=bf16", "cannot hold"),
        ("--group-ends 9,3", "`out` is"),
    ],
)
def test_a_bad_option_is_refused_in_words(check, options, words):
    done = check(fp8_layer(), options)
    assert done.status == 2 and words in done.err


def test_rows_in_no_group_do_not_pass_in_silence():
    x, weight, out = normal(1, M, K), normal(2, 2, N, K), np.full((M, N), np.nan, np.float16)
    out[:14] = np.concatenate([wide(x[:7]) @ wide(weight[0]).T, wide(x[7:14]) @ wide(weight[1]).T])
    found = gemmrepro.assert_correct(x=x, weight=weight, out=out, m_sizes=[7, 7])
    assert "14 to 15" in found.coverage and "add up to only 14" in found.cause


def test_an_unused_scale_does_not_excuse_an_output_that_was_never_written(check):
    layer = fp8_layer(weight_scale_inv="w_block_scales")
    assert check(layer | {"out": np.zeros_like(layer["out"])}).status == 1


def test_a_kernel_that_quantises_its_input_is_not_accused(check):
    q4, q8 = gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.Q8_0
    x, weight = normal(1, M, K, dtype=np.float32), gguf.quantize(normal(2, N, K, dtype=np.float32), q4)
    out = gguf.dequantize(gguf.quantize(x, q8), q8) @ gguf.dequantize(weight, q4).T
    done = check({"x": x, "weight": weight, "out": out}, "--packing Q4_0")
    assert done.status == 3 and "--allow quantised-inputs" in done.text
    assert check({"x": x, "weight": weight, "out": out}, "--packing Q4_0 --allow quantised-inputs").status == 0


def test_a_kernel_that_does_not_wrap_a_zero_point_is_named(check):
    layer = gptq_layer(zero=16) | {"qzeros": np.full((K // 128, N // 8), -1, np.int32)}
    done = check(layer, "--packing gptq")
    assert done.status == 3 and "--packing gptq-no-wrap" in done.text
    assert check(layer, "--packing gptq-no-wrap").status == 0


def test_a_layer_of_gpt_oss_under_its_own_names(check):
    rng = np.random.default_rng(0)
    blocks, scales = rng.integers(256, size=(2, N, K // 32, 16), dtype="u1"), rng.integers(120, 124, (2, N, 16), "u1")
    values = np.stack([blocks & 15, blocks >> 4], axis=-1).view(FORMATS["e2m1"]).astype(float).reshape(2, N, K)
    x, bias = normal(1, M, K, dtype=BF16), normal(2, 2, N, dtype=BF16)
    weights, experts = values * 2.0 ** (wide(scales) - 127).repeat(32, -1), np.arange(M) // 8
    out = np.einsum("mk,mnk->mn", wide(x), weights[experts]) + wide(bias)[experts]
    layer = {"blocks": blocks, "scales": scales, "bias": bias}
    held = {"x": x, "out": out.astype(BF16)} | {f"mlp.experts.down_proj_{name}": y for name, y in layer.items()}
    assert check(held, "--packing fp4 --group-sizes 8,8").status == 0
    held |= {f"mlp.experts.gate_up_proj_{name}": y[::-1] for name, y in layer.items()}
    assert check(held, "--packing fp4 --group-sizes 8,8 --weight mlp.experts.down_proj_blocks").status == 0


@pytest.mark.parametrize("rows", [1, M])
def test_quantised_inputs_are_suggested_for_that_rounding_and_not_for_noise_of_its_size(rows):
    x, weight, scale = normal(1, rows, K), (normal(2, N, K) * 30).astype(np.int8), positive(3, N, 1)
    step = np.abs(wide(x)).max(1, keepdims=True) / 127
    exact, by_codes = (each @ (weight * wide(scale)).T for each in (wide(x), np.rint(x / step) * step))
    noisy = exact + (by_codes - exact) * np.random.default_rng(0).choice([-1, 1], exact.shape)
    held = {"x": x, "weight": weight, "weight_scale": scale}
    healthy, faulty = (gemmrepro.check(**held, out=out.astype(np.float16)) for out in (by_codes, noisy))
    assert healthy.explanations == [["quantised-inputs"]] and "allow=['quantised-inputs']" in healthy.cause
    assert faulty.verdict == "inconclusive" and "allow" not in faulty.cause
