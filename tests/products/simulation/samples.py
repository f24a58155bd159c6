"""Small seeded products of each form, for the tests in this folder."""

from dataclasses import replace

import numpy as np
from products.judging.samples import draw, operands, stored

from gemmrepro.core.formats import FORMATS
from gemmrepro.products.groups import output_shape
from gemmrepro.products.operands import Operands
from gemmrepro.products.product import Product


def same(x, y):
    return x.dtype == y.dtype and x.tobytes() == y.tobytes()


def piece_of(product, out_format):
    return Product.of(product, np.zeros(output_shape(product), FORMATS[out_format])).whole()


def whole_numbers(shape, name, low, high, seed):
    return np.random.default_rng(seed).integers(low, high, shape).astype(FORMATS[name])


def block_scaled(codes, scales, block, k=256):
    blocks = -(-k // block)
    return Operands(
        stored(4 * draw((8, k), "fp32", 1), codes),
        stored(4 * draw((k, 24), "fp32", 2), codes),
        scale_a=draw((8, blocks), scales, 3, 0.02),
        scale_b=draw((blocks, 24), scales, 4, 0.02),
        block_a=(1, block),
        block_b=(block, 1),
    )


def int4_weights():
    return Operands(
        draw((8, 256), "bf16", 1),
        whole_numbers((256, 24), "uint4", 0, 16, 2),
        scale_b=draw((2, 24), "bf16", 3, 0.1),
        zero_b=whole_numbers((2, 24), "uint8", 6, 10, 4),
    )


def int8_codes(**others):
    return Operands(
        whole_numbers((8, 256), "int8", -128, 128, 1), whole_numbers((256, 24), "int8", -128, 128, 2), **others
    )


def row_scales():
    return {"scale_a": draw((8, 1), "fp32", 3, 0.1), "scale_b": draw(24, "fp32", 4, 0.1)}


FORMS = {
    "fp16": lambda: operands(8, 24, 256, "fp16"),
    "fp32": lambda: operands(8, 24, 256, "fp32"),
    "fp64": lambda: operands(8, 24, 256, "fp64"),
    "fnuz": lambda: operands(8, 24, 256, "e4m3fnuz"),
    "relu": lambda: operands(8, 24, 256, "fp16", bias=draw(24, "fp16"), activation="relu"),
    "gated": lambda: operands(8, 24, 256, "fp16", c=draw((8, 24), "fp16"), activation="silu-mul"),
    "fp8-rows": lambda: operands(8, 24, 256, "e4m3", **row_scales()),
    "fp8-blocks": lambda: block_scaled("e4m3", "fp32", 128),
    "mxfp8": lambda: block_scaled("e4m3", "e8m0", 32),
    "nvfp4": lambda: block_scaled("e2m1", "e4m3", 16),
    "int4": int4_weights,
    "int4-shifted": lambda: replace(int4_weights(), shift_b=draw((2, 24), "bf16", 5)),
    "int4-scale-per-k": lambda: replace(int4_weights(), scale_b=draw((256, 24), "bf16", 5), block_b=(128, 1)),
    "int4-real-zero": lambda: replace(int4_weights(), zero_b=draw((2, 24), "fp32", 5) + 8),
    "int4-by-fp32": lambda: replace(int4_weights(), a=draw((8, 256), "fp32")),
    "int8-zero": lambda: int8_codes(zero_a=whole_numbers((8, 1), "int32", -20, 20, 5), **row_scales()),
    "int8-blocks": lambda: int8_codes(scale_a=draw((8, 2), "fp32", 3), scale_b=draw((4, 24), "fp32", 4)),
}
