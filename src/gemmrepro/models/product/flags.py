"""PyTorch's settings: those that a product runs under, and those that can give it the same bits at every shape."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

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


class Remedy(NamedTuple):
    """Each is tried before it is suggested."""

    code: str  # what a user writes to apply it
    applied: Callable[[], AbstractContextManager[None]]


def remedies_for(a: torch.Tensor) -> list[Remedy]:
    """For products with this left matrix. Those that change the least come first."""
    if a.is_cpu:
        return [Remedy("torch.backends.mkldnn.enabled = False", _without_onednn)]
    if not a.is_cuda:
        return []
    use_lt = 'torch.backends.cuda.preferred_blas_library("cublaslt")'
    lt = Remedy(use_lt, _with_cublaslt)
    if a.dtype not in (torch.bfloat16, torch.float16):
        return [lt]
    flag = f"allow_{'bf16' if a.dtype == torch.bfloat16 else 'fp16'}_reduced_precision_reduction"
    assignment = f"torch.backends.cuda.matmul.{flag}"
    remedies = [Remedy(f"{assignment} = False", partial(_with_reduction, flag, False)), lt]
    if hasattr(torch.backends.cuda.matmul, f"{flag}_split_k"):  # from PyTorch 2.10
        remedies.append(Remedy(f"{use_lt}\n{assignment} = (False, False)", partial(_without_split_k, flag)))
    return remedies


@contextmanager
def _without_onednn() -> Iterator[None]:
    onednn: Any = torch.backends.mkldnn
    earlier, onednn.enabled = onednn.enabled, False
    try:
        yield
    finally:
        onednn.enabled = earlier


@contextmanager
def _with_cublaslt() -> Iterator[None]:
    earlier = torch.backends.cuda.preferred_blas_library()
    torch.backends.cuda.preferred_blas_library("cublaslt")
    try:
        yield
    finally:
        torch.backends.cuda.preferred_blas_library(earlier)


@contextmanager
def _with_reduction(flag: str, value: bool | tuple[bool, bool]) -> Iterator[None]:
    flags = torch.backends.cuda.matmul
    may_split = getattr(flags, f"{flag}_split_k", True)
    earlier = getattr(flags, flag) if may_split else (False, False)
    setattr(flags, flag, value)
    try:
        yield
    finally:
        setattr(flags, flag, earlier)


@contextmanager
def _without_split_k(flag: str) -> Iterator[None]:
    """PyTorch can forbid split-K only through cuBLASLt."""
    with _with_cublaslt(), _with_reduction(flag, (False, False)):
        yield
