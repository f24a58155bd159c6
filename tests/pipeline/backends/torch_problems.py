"""The options and a problem for each of PyTorch's calls."""

import pytest
from pipeline.backends.problems import ROW, plain

BF16 = {"dtype": "bf16"}
FP8 = {"m": 256, "n": 384, "k": 512, "scale_a": {}, "scale_b": {}}
BLOCKS = {
    "line-by-square": {"block_a": (1, 128), "block_b": (128, 128)},
    "square-by-line": {"block_a": (128, 128), "block_b": (128, 1)},
    "line-by-line": {"block_a": (1, 128), "block_b": (128, 1)},
}

_ANYWHERE = {
    "matmul": ({}, plain("bf16")),
    "linear": ({"call": "linear"}, plain("fp16", batch=2, shared_b=True, has_bias=True)),
    "addmm": ({"call": "addmm"}, plain(has_bias=True, alpha=2.0)),
    "complex": ({}, plain("complex64", alpha={}, has_c=True, beta=2.0)),
    "complex128": ({}, plain("complex128", batch=2)),
    "relu": ({}, plain("bf16", has_bias=True, activation="relu")),
    "int-mm": ({}, plain("int8", "int32")),
    "fp8": ({}, plain("e4m3", "bf16", scale_a=0.5, scale_b=4.0)),
    "fp8-public": ({"call": "scaled_mm"}, plain("e4m3", "bf16", scale_a=0.5, scale_b=4.0)),
    "fp8-rows": ({}, plain("e4m3", "bf16", scale_a={}, scale_b={})),
    "fp8-rows-public": ({"call": "scaled_mm"}, plain("e4m3", "bf16", scale_a={}, scale_b={})),
    "groups-m": ({}, plain("bf16", group_ends=(5, 5, 40, 48), groups_cut="m")),
    "groups-n": ({}, plain("bf16", group_ends=(8, 8, 32), groups_cut="n")),
    "groups-k": ({}, plain("bf16", b=ROW, group_ends=(16, 16, 56), groups_cut="k")),
    "int8-weight": ({}, plain("bf16", b_dtype="int8", scale_b=BF16)),
    "int4": ({}, plain("bf16", k=256, b_dtype="int4", block_b=(32, 1), scale_b=BF16)),
    "uint4": ({}, plain("bf16", b_dtype="uint4", block_b=(32, 1), scale_b=BF16, zero_b=8, shift_b=BF16)),
    "sparse-csr": ({"call": "sparse-addmm"}, plain(has_c=True, beta=0.5)),
    "sparse-coo": ({"call": "sparse-addmm", "sparse_layout": "coo"}, plain(has_c=True, beta=0.5)),
}

CPU_CALLS = _ANYWHERE | {"int64": ({}, plain("int64"))}
GPU_CALLS = _ANYWHERE | {
    **{f"blocks-{name}": ({}, plain("e4m3", "bf16", **FP8, **blocks)) for name, blocks in BLOCKS.items()},
    **{
        f"blocks-{name}-private": ({"call": "_scaled_mm"}, plain("e4m3", "bf16", **FP8, **blocks))
        for name, blocks in BLOCKS.items()
    },
    "blocks-padded": ({}, plain("e4m3", "bf16", **FP8 | {"k": 640}, **BLOCKS["line-by-square"])),
    "semi-structured": ({"call": "semi-structured"}, plain("fp16", m=64, two_of_four=True)),
    "medium": ({"float32_matmul_precision": "medium"}, plain()),
}


def skip_if_only_gpus_have(name):
    if name in ("fp8-public", "fp8-rows", "fp8-rows-public") and pytest.importorskip("torch").__version__ < "2.12":
        pytest.skip("this release of torch has that call only for GPUs")
