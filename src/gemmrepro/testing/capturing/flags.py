"""The settings that a PyTorch product runs under."""

import os
from typing import Any

import torch

# TORCH_ALLOW_TF32_CUBLAS_OVERRIDE is not among them: whatever it does shows in PyTorch's own flag.
_VARIABLES = ("NVIDIA_TF32_OVERRIDE",)
_EMULATION = ("CUBLAS_EMULATE_", "CUBLAS_EMULATION_")


def cublas_variables() -> dict[str, str]:
    """Those of the environment that change a product's precision."""
    return {name: x for name, x in os.environ.items() if name in _VARIABLES or name.startswith(_EMULATION)}


def settings(a: torch.Tensor, variables: dict[str, str], fast_accumulation: bool = False) -> dict[str, Any]:
    """The options of the `torch` backend that repeat a call with this left matrix."""
    flags: Any = torch.backends.cuda.matmul
    reduction = f"allow_{'bf16' if a.dtype == torch.bfloat16 else 'fp16'}_reduced_precision_reduction"
    chosen = {
        "device": "cuda" if a.is_cuda else "cpu",
        # Reading `allow_tf32` raises once the newer setting has been used.
        "tf32": flags.fp32_precision == "tf32" if hasattr(flags, "fp32_precision") else flags.allow_tf32,
        "reduced_precision_reduction": getattr(flags, reduction),
        "split_k": getattr(flags, f"{reduction}_split_k", True),
        "fp16_accumulation": getattr(flags, "allow_fp16_accumulation", False),
        "fast_accumulation": fast_accumulation,
        "env": variables,
    }
    if _permits_bf16() and (chosen["tf32"] or not a.is_cuda):
        chosen["float32_matmul_precision"] = "medium"
    if a.is_cuda and torch.backends.cuda.preferred_blas_library() == torch._C._BlasBackend.Cublaslt:
        chosen["blas"] = "cublaslt"
    if a.layout != torch.strided:
        chosen |= {"call": "sparse-addmm", "sparse_layout": "coo" if a.is_sparse else "csr"}
    return chosen


def _permits_bf16() -> bool:
    """`medium` sets the CPU's newer setting to bf16, and the older getter raises once a newer setting has been used."""
    if hasattr(torch.backends.mkldnn, "matmul"):
        return bool(torch.backends.mkldnn.matmul.fp32_precision == "bf16")
    return torch.get_float32_matmul_precision() == "medium"
