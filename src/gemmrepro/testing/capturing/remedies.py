"""PyTorch's settings that can make a product's bits the same at every shape. Each is tried before it is suggested."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch


class Remedy(NamedTuple):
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
