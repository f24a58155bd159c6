"""Each packing against its layout, written out one element at a time."""

import numpy as np
import pytest

from gemmrepro.core.formats import FORMATS
from gemmrepro.errors import InputError
from gemmrepro.products.packing import PACKINGS, unpack, unpack_fully
from gemmrepro.products.product import Product

K, N, GROUP = 128, 32, 32
X = np.ones((2, K), np.float16)


def weights(operands):
    return Product.of(operands).whole().dequantised("b").squeeze()


def words(codes, bits):
    """Each row as one long number with its first code lowest, cut into int32."""
    numbers = [sum(int(code) << bits * i for i, code in enumerate(row)) for row in codes]
    return np.array([np.frombuffer(x.to_bytes(codes.shape[1] * bits // 8, "little"), np.int32) for x in numbers])


def quantised(bits):
    rng = np.random.default_rng(bits)
    codes, zeros = rng.integers(2**bits, size=(K, N)), rng.integers(1, 2**bits, size=(K // GROUP, N))
    return codes, zeros, rng.normal(size=zeros.shape).astype(np.float16)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("packing", "less"), [("gptq", 1), ("GPTQ_v2", 0)])
@pytest.mark.parametrize("shuffled", [False, True])
def test_gptq(bits, packing, less, shuffled):
    codes, zeros, scales = quantised(bits)
    groups = np.arange(K) // GROUP
    if shuffled:
        np.random.default_rng(0).shuffle(groups)
    held = {"qweight": words(codes.T, bits).T, "qzeros": words(zeros - less, bits), "scales": scales, "g_idx": groups}
    operands = unpack({"x": X} | held, packing)
    assert np.array_equal(weights(operands), (codes - zeros[groups]) * scales[groups])
    assert np.array_equal(operands.b.astype(int), codes) and len(operands.scale_b) == (K if shuffled else K // GROUP)


def test_gptq_for_experts_under_our_own_names_and_with_no_zero_points():
    codes, _, scales = quantised(4)
    packed = np.stack([words(codes.T, 4).T, words(15 - codes.T, 4).T])
    operands = unpack({"a": X, "b": packed, "scale_b": np.stack([scales, scales])}, "gptq")
    assert np.array_equal(weights(operands), np.stack([codes - 8, 7 - codes]) * scales.repeat(GROUP, 0))


def test_awq():
    codes, zeros, scales = quantised(4)
    order = [8 * word + column for word in range(N // 8) for column in (0, 2, 4, 6, 1, 3, 5, 7)]
    held = {"qweight": words(codes[:, order], 4), "qzeros": words(zeros[:, order], 4), "scales": scales}
    expected = (codes - zeros.repeat(GROUP, 0)) * scales.repeat(GROUP, 0)
    assert np.array_equal(weights(unpack({"x": X} | held, "awq")), expected)
    with pytest.raises(InputError, match="another one"):
        unpack({"x": X} | held, "gptq")


def test_compressed_tensors():
    codes, zeros, scales = quantised(4)
    held = {"weight_packed": words(codes.T, 4), "weight_zero_point": words(zeros, 4).T, "weight_scale": scales.T}
    expected = (codes - zeros.repeat(GROUP, 0)) * scales.repeat(GROUP, 0)
    assert np.array_equal(weights(unpack({"x": X} | held, "compressed-tensors")), expected)


@pytest.mark.parametrize("inner", [0, 2, 4, 8])
def test_torch_int4(inner):
    codes, zeros, scales = quantised(4)
    packed = (codes[::2] << 4 | codes[1::2]).T.astype(np.uint8)
    if inner:
        packed = np.zeros((N // 8, K // (16 * inner), 32, inner // 2), np.int32)
        for tile, outer, lane, word in np.ndindex(packed.shape):
            ks = 16 * (outer * inner + 2 * word) + 2 * (lane % 4) + np.array([0, 8, 16, 24, 1, 9, 17, 25])
            packed[tile, outer, lane, word] = words(codes[ks, 8 * tile + lane // 4][None], 4).item()
    pairs = np.stack([scales, zeros.astype(np.float16)], axis=-1)
    expected = (codes - 8) * scales.repeat(GROUP, 0) + zeros.repeat(GROUP, 0)
    assert np.array_equal(
        weights(unpack({"x": X, "weight": packed, "scales_and_zeros": pairs}, "torch-int4")), expected
    )


def test_nf4_has_the_high_nibble_first_and_blocks_that_run_across_rows():
    held = {"x": X[:, :96], "weight": np.full((96, 1), 0xF0, np.uint8), "weight.absmax": np.float32([1, 2, 3])}
    expected = np.tile([1, -1], 96) * np.repeat([1, 2, 3], 64)
    assert np.array_equal(weights(unpack(held, "nf4")), expected.reshape(2, 96).T)


@pytest.mark.parametrize(("length", "scale_format"), [(32, "e8m0"), (16, "e4m3")])
@pytest.mark.parametrize("swizzled", [False, True])
def test_fp4_with_scales_as_bytes(length, scale_format, swizzled):
    rng, n, k = np.random.default_rng(0), 130, 160
    codes, scales = rng.integers(16, size=(n, k), dtype="u1"), rng.integers(110, 126, (n, k // length), dtype="u1")
    stored, tiles = scales, -(-k // length // 4)
    if swizzled:
        stored = np.zeros(2 * tiles * 512, np.uint8)
        for (r, c), scale in np.ndenumerate(scales):
            stored[512 * (r // 128 * tiles + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4] = scale
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * np.where(codes < 8, 1, -1)
    expected = values * scales.view(FORMATS[scale_format]).astype(float).repeat(length, 1)
    operands = unpack({"a": packed, "scale_a": stored, "weight": packed, "weight_scale": stored}, "fp4", swizzled)
    assert np.array_equal(weights(operands), expected.T)
    assert np.array_equal(Product.of(operands).whole().dequantised("a")[0], expected)


@pytest.mark.parametrize(("name", "alpha"), [("weight_scale_2", 4), ("weight_global_scale", 0.25)])
def test_the_two_conventions_for_a_global_scale(name, alpha):
    assert unpack({"x": X, "weight": np.ones((N, K // 2), np.uint8), name: np.float32([4])}, "fp4").alpha == alpha


@pytest.mark.parametrize(
    ("weight", "name", "shape", "expected"),
    [
        ((K, K), "weight_scale", (K, 1), (1, K)),
        ((K, K), "weight_scale", (K,), (1, K)),
        ((256, K), "weight_scale_inv", (2, 1), (1, 2)),
        ((3, N, K), "weight_scale", (3, N), (3, 1, N)),
        ((3, N, K), "weight_scale", (3,), (3, 1, 1)),
        ((N, K), "scale_b", (N, 1), (1, N)),
        ((N, K), "scale_b", (N, 4), (4, N)),
        ((N, K), "scale_b", (4, N), (4, N)),
        ((N, K), "scale_b", (K, 1), (K, 1)),
    ],
)
def test_a_scale_comes_to_lie_as_b_does(weight, name, shape, expected):
    assert unpack({"x": X, "weight": np.ones(weight, np.int8), name: np.ones(shape)}).scale_b.shape == expected


@pytest.mark.parametrize("blocks", [1, 2, 5])
def test_the_padding_of_square_block_scales_is_dropped(blocks):
    a, b = np.ones((4, 128 * blocks), FORMATS["e4m3"]), np.ones((128 * blocks, 256), FORMATS["e4m3"])
    scales = np.arange(-(-blocks // 4) * 8.0).reshape(-1, 2)
    operands = unpack({"a": a, "b": b, "scale_a": np.ones((4, blocks)), "scale_b": scales})
    assert np.array_equal(operands.scale_b, scales[:blocks])


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.float16])
@pytest.mark.parametrize("shape", [(7,), (7, 5), (2, 7, 32, 5)])
def test_tensors_that_fit_no_packing_are_refused_in_words(packing, dtype, shape):
    held = {"a": np.ones((2, 256), np.float16), "b": np.ones(shape, dtype), "scale_b": np.ones(3)}
    with pytest.raises(InputError):
        Product.of(unpack(held, packing))


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_gptq_zero_point_of_0_borrows_from_the_next(bits):
    codes, zeros, scales = quantised(bits)
    zeros[:, [0, 3, 4, N - 1]] = 0
    ones = words(np.ones_like(zeros), bits)
    held = {"x": X, "qweight": words(codes.T, bits).T, "qzeros": words(zeros, bits) - ones, "scales": scales}
    assert np.array_equal(unpack(held, "gptq").zero_b, zeros)

    held["qzeros"] = words((zeros - 1) % 2**bits, bits)
    assert np.array_equal(unpack(held, "gptq-no-borrow").zero_b, zeros)
    assert np.array_equal(unpack(held, "gptq-no-wrap").zero_b, np.where(zeros, zeros, 2**bits))


def test_torch_int4_as_intels_gpus_hold_it():
    codes, zeros, scales = quantised(4)
    held = {"x": X, "weight": words(codes.T, 4), "scales_and_zeros": np.stack([scales, zeros.astype("f2")], axis=-1)}
    expected = (codes - 8) * scales.repeat(GROUP, 0) + zeros.repeat(GROUP, 0)
    assert np.array_equal(weights(unpack(held, "torch-int4")), expected)


@pytest.mark.parametrize("name", ["blocks", "weight", "b"])
def test_mxfp4_with_an_axis_for_the_bytes_of_each_block(name):
    rng = np.random.default_rng(0)
    blocks, scales = rng.integers(256, size=(3, N, K // 32, 16), dtype="u1"), rng.integers(120, 130, (3, N, 4), "u1")
    values = np.stack([blocks & 15, blocks >> 4], axis=-1).view(FORMATS["e2m1"]).astype(float).reshape(3, N, K)
    expected = values * 2.0 ** (scales.astype(int) - 127).repeat(32, -1)
    assert np.array_equal(weights(unpack({"x": X, name: blocks, "scales": scales}, "fp4")), expected.mT)


@pytest.mark.parametrize("packing", ["compressed-tensors", "fp4"])
@pytest.mark.parametrize("scale_name", ["weight_scale", "scale_b"])
def test_a_checkpoints_nvfp4_may_be_given_as_b(packing, scale_name):
    rng = np.random.default_rng(0)
    packed, scales = rng.integers(256, size=(N, K // 2), dtype="u1"), rng.random((N, K // 16)).astype(FORMATS["e4m3"])
    as_stored = unpack({"x": X, "weight_packed": packed, "weight_scale": scales}, packing)
    assert np.array_equal(weights(unpack({"x": X, "b": packed, scale_name: scales}, packing)), weights(as_stored))


@pytest.mark.parametrize("scale_name", ["scale_a", "x_scale"])
def test_beside_block_scales_input_scale_is_the_global_scale_of_a(scale_name):
    packed, scales = np.ones((N, K // 2), np.uint8), np.ones((N, K // 16), FORMATS["e4m3"])
    held = {"a": packed, scale_name: scales, "weight": packed, "weight_scale": scales}
    operands, unread = unpack_fully(held | {"input_scale": np.float32(3), "weight_scale_2": np.float32(5)}, "fp4")
    assert (operands.alpha, operands.scale_a.shape, unread) == (15, scales.shape, [])


@pytest.mark.parametrize("k", [192, 288, 480, 768])
def test_blocks_of_96_are_read_from_the_codes_of_a_quantiser(k):
    dense = np.random.default_rng(0).normal(size=(k // 96, 96, N))
    scales = np.abs(dense).max(1) / 127
    codes = np.rint(dense / scales[:, None]).astype(np.int8).reshape(k, N)
    operands = unpack({"a": np.ones((2, k)), "b": codes, "scale_b": scales})
    assert np.array_equal(weights(operands), codes * scales.repeat(96, 0))


def test_a_short_last_block_is_not_taken_for_blocks_of_96():
    dense = np.random.default_rng(0).normal(size=(192, N))
    scales = np.maximum.reduceat(np.abs(dense), [0, 128]) / 127
    codes = np.rint(dense / scales.repeat(128, 0)[:192]).astype(np.int8)
    operands = unpack({"a": np.ones((2, 192)), "b": codes, "scale_b": scales})
    assert np.array_equal(weights(operands), codes * scales.repeat(128, 0)[:192])


def test_the_groups_of_compressed_tensors_are_equal():
    codes, scales = np.random.default_rng(0).integers(16, size=(N, 288)), np.arange(3.0 * N).reshape(N, 3)
    held = {"x": np.ones((2, 288)), "weight_packed": words(codes, 4), "weight_scale": scales}
    assert np.array_equal(weights(unpack(held, "compressed-tensors")).T, (codes - 8) * scales.repeat(96, 1))


def test_a_second_scale_for_one_matrix_is_reported_and_not_dropped():
    held = {"x": X, "weight": np.ones((N, K), np.int8), "scale_b": np.ones(()), "weight_scale": np.ones(N)}
    assert unpack_fully(held).unread == ["weight_scale"]
