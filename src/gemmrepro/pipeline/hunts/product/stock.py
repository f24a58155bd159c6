"""The searches of the stock libraries.

Each entry says only what its call takes, by the library's manual or its own checks of the arguments. None may be
aimed at a fault that is already known: a hunt that had such hints would say nothing of the faults that are not.

Two kinds of call hang a Hopper GPU, according to cuBLAS's release notes, and must never be drawn: fp8 with a beta but
a zero scale for C (CUB-9627), and cuBLASLt's grouped calls that share a workspace (6456362). So no fp8 search has `c`,
and no cuBLASLt search has groups. A batched int8 call of cuBLASLt 13.11 once gave no answer, and may hang the GPU too.
So that search has no batches.
"""

from dataclasses import replace
from typing import Any

from gemmrepro.hunting.space import DEFAULT_LARGEST, multiples
from gemmrepro.pipeline.backends.cublas import Cublas
from gemmrepro.pipeline.backends.cublaslt import CublasLt
from gemmrepro.pipeline.backends.cusparse import Cusparse
from gemmrepro.pipeline.backends.cutlass import Cutlass
from gemmrepro.pipeline.backends.torch import Torch
from gemmrepro.pipeline.hunts.product.target import HUGE_STRIDES, Target

_EITHER = [False, True]
_HALF = ["bf16", "fp16"]
_FLOATS = [*_HALF, "fp32"]
_WIDENING: dict[str, Any] = {"dtype": _HALF, "out_dtype": [None, "fp32"]}
_ADDED: dict[str, Any] = {"alpha": _EITHER, "c": True, "beta": True}
_ALONG_K: dict[str, Any] = {"layouts": False, "layout_b": "column"}  # both matrices, as 8-bit tensor cores want them
_BLAS: dict[str, Any] = {"blas": [None, "cublaslt"]}
_FAST: dict[str, Any] = {"fast_accumulation": _EITHER}
_WORKSPACES: dict[str, Any] = {"workspace": [32 << 20, 0, 1 << 20], "dirty_workspace": _EITHER}


def _multiples(m: int = 1, n: int = 1, k: int = 1) -> dict[str, Any]:
    return {"m": multiples(m), "n": multiples(n), "k": multiples(k)}


def _torch_dense() -> list[Target]:
    matmul, addmm = Torch(call="matmul"), Torch(call="addmm")
    return [
        Target("torch-mm", matmul, _WIDENING | HUGE_STRIDES, _BLAS),
        Target("torch-bmm", matmul, _WIDENING | {"batches": multiples(1)}, _BLAS),
        Target("torch-mm-wide", matmul, {"dtype": ["fp32", "fp64"], "batches": True}, _BLAS | {"tf32": _EITHER}),
        Target("torch-addmm", addmm, _WIDENING | _ADDED | {"batches": True}, _BLAS),
        Target("torch-addmm-bias", addmm, _WIDENING | {"bias": True, "alpha": _EITHER, "batches": True}, _BLAS),
        Target("torch-linear", Torch(call="linear"), {"dtype": _FLOATS, "bias": True, "batches": True}, shared_b=True),
        Target(
            "torch-addmm-activation",
            Torch(call="_addmm_activation"),
            {"dtype": _FLOATS, "bias": _EITHER, "alpha": _EITHER, "activation": "relu"},
        ),
        Target(
            "torch-grouped-mm",
            Torch(call="grouped_mm"),
            {"dtype": _FLOATS, "group_ends": ["m", "n", "k"], "multiple_of": 8},  # it asserts 16 bytes for each group
        ),
    ]


def _torch_narrow() -> list[Target]:
    fp8 = {"dtype": ["e4m3", "e5m2"], "dtype_b": "e4m3", "out_dtype": _FLOATS} | _ALONG_K | _multiples(n=16, k=16)
    per_tensor = fp8 | {"scale_a": "tensor", "scale_b": "tensor", "bias": _EITHER}
    per_line = fp8 | {"scale_a": True, "scale_b": True, "bias": _EITHER}
    in_blocks = fp8 | {"scale_a": True, "scale_b": True, "block_a": (1, 128)} | _multiples(4, 16, 128)
    in_blocks["block_b"] = [(128, 128), (128, 1)]
    weight = {"dtype": _FLOATS, "scale_b": True}
    int4 = weight | {"dtype": "bf16", "dtype_b": "int4", "shift_b": _EITHER} | _multiples(n=8, k=32)
    int4["block_b"] = [(32, 1), (64, 1), (128, 1), (256, 1)]
    private, public = Torch(call="_scaled_mm"), Torch(call="scaled_mm")
    return [
        Target("torch-scaled-mm-tensor", private, per_tensor, _FAST | {"call": ["_scaled_mm", "scaled_mm"]}),
        Target("torch-scaled-mm-rows", private, per_line, _FAST | {"call": ["_scaled_mm", "scaled_mm"]}),
        Target("torch-scaled-mm-blocks", public, in_blocks, {"call": ["scaled_mm", "_scaled_mm"]}),
        Target(
            "torch-int-mm",
            Torch(call="_int_mm"),
            {"dtype": "int8"} | _multiples(n=8, k=8) | {"m": range(17, DEFAULT_LARGEST + 1)},
        ),
        Target(
            "torch-int8-weight",
            Torch(call="_weight_int8pack_mm"),
            weight | {"dtype_b": "int8", "layout_b": "column"},
            formats={"scale_b": "a"},
        ),
        Target("torch-int4-weight", Torch(call="_weight_int4pack_mm"), int4, formats={"scale_b": "a", "shift_b": "a"}),
    ]


def _sparse() -> list[Target]:
    two_of_four = {"dtype": _HALF, "sparsity": "2:4"} | _multiples(m=16, k=16)
    zeros = (50, 0, 90, 99, 100)
    return [
        Target("torch-semi-structured", Torch(call="semi-structured"), two_of_four),
        Target(
            "torch-sparse-addmm",
            Torch(call="sparse-addmm"),
            {"dtype": ["fp32", "fp64", *_HALF]} | _ADDED,
            {"sparse_layout": ["csr", "coo"]},
            percent_zeros=zeros,
        ),
        Target(
            "cusparse",
            Cusparse(),
            {"dtype": ["fp32", "fp64", *_HALF, "int8"], "alpha": _EITHER, "c": _EITHER},
            {"algorithm": [None, 1, 2, 3]},
            percent_zeros=zeros,
        ),
    ]


def _cublas() -> list[Target]:
    fused = {"alpha": _EITHER, "c": _EITHER, "batches": True}
    epilogue = fused | {"bias": _EITHER, "activation": [None, "relu"]}
    int8 = fused | {"dtype": "int8", "out_dtype": ["int32", "fp32"], "multiple_of": 4}  # as the manual asks
    fp8 = {"dtype": ["e4m3", "e5m2"], "dtype_b": ["e4m3", "e5m2"], "out_dtype": _FLOATS, "multiple_of": 16} | _ALONG_K
    per_tensor = {"scale_a": "tensor", "scale_b": "tensor", "bias": _EITHER, "batches": True}
    in_blocks = {"scale_a": True, "scale_b": True, "block_a": (1, 128), "block_b": [(128, 128), (128, 1)]}
    heuristic, orders = CublasLt(heuristic=True), {"order": ["column", "row"]}
    suggested = heuristic.hunted_options()
    return [
        Target("cublas", Cublas(), _WIDENING | fused | HUGE_STRIDES, {"reduced_precision_reduction": [True, False]}),
        Target("cublas-wide", Cublas(), {"dtype": ["fp32", "fp64"]} | fused, {"math": ["default", "tf32", "pedantic"]}),
        Target("cublas-int8", Cublas(), int8),
        Target("cublaslt", heuristic, _WIDENING | HUGE_STRIDES, suggested | _WORKSPACES | orders),
        Target("cublaslt-epilogues", heuristic, _WIDENING | epilogue, suggested),
        Target(
            "cublaslt-wide",
            heuristic,
            {"dtype": ["fp32", "fp64"]} | epilogue,
            suggested | {"math": ["default", "tf32"]},
        ),
        Target("cublaslt-int8", heuristic, int8 | {"batches": False}, suggested | orders),
        Target("cublaslt-fp8", heuristic, fp8 | per_tensor | _multiples(n=8, k=16), suggested | _FAST | orders),
        Target("cublaslt-fp8-rows", heuristic, fp8 | {"scale_a": True, "scale_b": True}, suggested | _FAST),
        Target("cublaslt-fp8-blocks", heuristic, fp8 | in_blocks, suggested),
    ]


def _cutlass() -> list[Target]:
    """Formats and layouts are compiled in, so each of these is one kernel."""
    added = {"alpha": _EITHER, "c": True, "beta": True} | _ALONG_K
    splits: dict[str, Any] = {"split_k": [1, 2, 3, 5], "reduction": ["parallel", "serial"]}
    return [
        Target("cutlass-sm80", Cutlass(), {"dtype": "fp16"} | added, splits),
        Target("cutlass-sm90", Cutlass(arch="sm90"), {"dtype": "bf16", "multiple_of": 8} | added),
    ]


def stock_targets() -> list[Target]:
    """Their workers share a GPU, so a call may find its memory taken. That is no fault of the library's."""
    targets = [*_torch_dense(), *_torch_narrow(), *_sparse(), *_cublas(), *_cutlass()]
    return [replace(target, refusals=(*target.refusals, "OutOfMemoryError")) for target in targets]
