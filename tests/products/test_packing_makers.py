"""Each packing against the package that makes it."""

import importlib

import gguf
import numpy as np
import pytest
import torch

import gemmrepro
from gemmrepro.core.pytorch import to_array
from gemmrepro.products.packing import unpack
from gemmrepro.products.packing.ggml import GGUF_TYPES
from gemmrepro.products.product import Product

N, K = 136, 256
WEIGHT = torch.randn(N, K, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def maker(monkeypatch):
    """Imports a maker's module, which takes seconds. bitsandbytes would fetch a kernel from a hub as it loads."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return importlib.import_module


def weights(held, packing, k=K, **options):
    """As n x k, in fp64."""
    tensors = {"x": np.ones((1, k), np.float16)} | {name: to_array(x) for name, x in held.items()}
    return Product.of(unpack(tensors, packing, **options)).whole().dequantised("b")[0].T


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_gguf(name):
    kind = gguf.GGMLQuantizationType[name.upper()]
    length, size = gguf.GGML_QUANT_SIZES[kind]
    raw = np.random.default_rng(0).integers(256, size=(64, 512 // length * size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        expected, found = gguf.dequantize(raw, kind), weights({"weight": raw}, name.upper(), 512)
    usual = np.abs(expected) < 1e30  # random bytes make some scales infinite or NaN
    if name == "mxfp4":
        usual &= raw[:, ::size].repeat(length, 1) != 255  # NaN by the standard, which gguf reads as a number
    assert usual.mean() > 0.8
    np.testing.assert_allclose(found[usual], expected[usual], rtol=2**-23)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 8])
@pytest.mark.parametrize("symmetric", [False, True])
def test_compressed_tensors(maker, bits, symmetric):
    maker("compressed_tensors")
    from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    how = QuantizationArgs(num_bits=bits, group_size=64, symmetric=symmetric)
    scheme = QuantizationScheme(targets=["Linear"], weights=how)
    state = {"weight": WEIGHT, "weight_scale": WEIGHT[:, :4].abs() + 0.1}
    state["weight_zero_point"] = WEIGHT[:, 4:8].sign().to(torch.int8) * (0 if symmetric else 1)
    held = Compressor.compress(state, scheme)
    expected = Compressor.decompress(held, scheme)["weight"]
    np.testing.assert_allclose(weights(held, "compressed-tensors"), expected, rtol=2**-23)


@pytest.mark.slow
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("k", "block"), [(256, 64), (160, 128)])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_bitsandbytes(maker, nested, k, block, kind):
    functional = maker("bitsandbytes.functional")
    weight = WEIGHT[:, :k].contiguous()
    packed, state = functional.quantize_4bit(weight, blocksize=block, compress_statistics=nested, quant_type=kind)
    held = {"weight": packed} | {f"weight.{name}": x for name, x in state.as_dict(packed=True).items()}
    # As one row, since the CPU kernel of bitsandbytes 0.50 misreads a block that runs on into the next.
    state.shape = torch.Size([1, N * k])
    expected = functional.dequantize_4bit(packed, state).reshape(N, k)
    np.testing.assert_allclose(weights(held, kind, k), expected, rtol=2**-22)
    del held["weight.quant_map"]
    for packing in "nf4", "fp4":  # the state names the table
        np.testing.assert_allclose(weights(held, packing, k), expected, rtol=2**-22)


@pytest.mark.slow
@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("element", [torch.float8_e4m3fn, torch.float4_e2m1fn_x2])
def test_torchao_mx(maker, element, swizzled):
    mx = maker("torchao.prototype.mx_formats.mx_tensor")
    made = mx.MXTensor.to_mx(WEIGHT, element, 32, is_swizzled_scales=swizzled)
    found = weights({"weight": made.qdata, "weight_scale": made.scale}, "fp4", swizzled=swizzled)
    assert np.array_equal(found, made.dequantize(torch.float32))


@pytest.mark.slow
@pytest.mark.parametrize("swizzled", [False, True])
def test_torchao_nvfp4(maker, swizzled):
    nv = maker("torchao.prototype.mx_formats.nvfp4_tensor")
    made = nv.NVFP4Tensor.to_nvfp4(WEIGHT, is_swizzled_scales=swizzled)
    found = weights({"weight": made.qdata, "weight_scale": made.scale}, "fp4", swizzled=swizzled)
    assert np.array_equal(found, made.dequantize(torch.float32))


def activations(rows, dtype):
    return torch.randn(rows, K, generator=torch.Generator().manual_seed(1)).to(dtype)


def linear(x, weight):
    return (x.float() @ weight.float().T).to(x.dtype)


def assert_needs_only_dequantising(out, **held):
    assert gemmrepro.assert_correct(out=out, **held, allow=["dequantised"]).explanations == [["dequantised"]]
    out[:, -1] += out.std()
    assert gemmrepro.check(out=out, **held, allow=["dequantised"]).verdict == "defect"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 24])
def test_torchao_applies_the_global_scale_before_it_rounds(maker, dtype, rows):
    nv = maker("torchao.prototype.mx_formats.nvfp4_tensor")
    global_scale = nv.per_tensor_amax_to_scale(WEIGHT.abs().max())
    made, x = nv.NVFP4Tensor.to_nvfp4(WEIGHT, per_tensor_scale=global_scale), activations(rows, dtype)
    held = {"weight": made.qdata, "weight_scale": made.scale, "weight_scale_2": global_scale}
    assert_needs_only_dequantising(linear(x, made.dequantize(dtype)), x=x, **held, packing="fp4")


@pytest.mark.slow
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16])
def test_compressed_tensors_applies_the_global_scale_before_it_rounds(maker, scale_dtype):
    compressor = maker("compressed_tensors.compressors").NVFP4PackedCompressor
    scheme = maker("compressed_tensors.quantization").preset_name_to_scheme("NVFP4A16", ["Linear"])
    global_scale = (448 * 6 / WEIGHT.abs().max()).reshape(1)
    scales = (WEIGHT.reshape(N, -1, 16).abs().amax(-1) / 6 * global_scale).to(torch.float8_e4m3fn).to(scale_dtype)
    held = compressor.compress({"weight": WEIGHT, "weight_scale": scales, "weight_global_scale": global_scale}, scheme)
    x = activations(8, torch.bfloat16)
    out = linear(x, compressor.decompress(held, scheme)["weight"].bfloat16())
    assert_needs_only_dequantising(out, x=x, **held, packing="compressed-tensors")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("rows", [1, 24])
def test_a_layer_of_bitsandbytes(maker, kind, nested, rows):
    bnb, x = maker("bitsandbytes"), activations(rows, torch.bfloat16)
    packed, state = bnb.functional.quantize_4bit(WEIGHT.bfloat16(), compress_statistics=nested, quant_type=kind)
    held = {"weight": packed} | {f"weight.{name}": x for name, x in state.as_dict(packed=True).items()}
    assert_needs_only_dequantising(bnb.matmul_4bit(x, packed.t(), state), x=x, **held, packing=kind)


@pytest.mark.slow
def test_torchao_dequantises_both_sides_each_with_its_global_scale(maker):
    nv = maker("torchao.prototype.mx_formats.nvfp4_tensor")
    x, weight = (
        nv.NVFP4Tensor.to_nvfp4(dense, per_tensor_scale=nv.per_tensor_amax_to_scale(dense.abs().max()))
        for dense in (activations(24, torch.float32), WEIGHT)
    )
    held = {"x": x.qdata, "x_scale": x.scale, "input_scale": x.per_tensor_scale}
    held |= {"weight": weight.qdata, "weight_scale": weight.scale, "weight_scale_2": weight.per_tensor_scale}
    out = linear(x.dequantize(torch.bfloat16), weight.dequantize(torch.bfloat16))
    assert_needs_only_dequantising(out, **held, packing="fp4")
