"""What is known to be safe to publish. All else may be a secret, whatever it is called.

A program can print anything that it can read, in any encoding, so no search of its text can make that text safe.
A run therefore stores none of it.
"""

import re
from collections.abc import Mapping
from typing import Any

from gemmrepro.pipeline.runner.failures import cuda_error_in
from gemmrepro.pipeline.runner.jobs import Implementation
from gemmrepro.pipeline.runner.program import Program

# Whole names, since a prefix would also take in NVIDIA_API_KEY. None of these holds a path.
GPU_VARIABLES = frozenset(
    {
        "CUBLASLT_HEURISTICS_CACHE_CAPACITY",
        "CUBLASLT_LOG_LEVEL",
        "CUBLASLT_WORKSPACE_SIZE",
        "CUBLAS_EMULATE_DOUBLE_PRECISION",
        "CUBLAS_EMULATE_SINGLE_PRECISION",
        "CUBLAS_EMULATION_STRATEGY",
        "CUBLAS_FIXEDPOINT_EMULATION_MANTISSA_BIT_COUNT",
        "CUBLAS_WORKSPACE_CONFIG",
        "CUDA_CACHE_DISABLE",
        "CUDA_DEVICE_MAX_CONNECTIONS",
        "CUDA_DEVICE_ORDER",
        "CUDA_DISABLE_PTX_JIT",
        "CUDA_FORCE_PTX_JIT",
        "CUDA_LAUNCH_BLOCKING",
        "CUDA_MODULE_LOADING",
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
        "CUDA_MPS_ENABLE_PER_CTX_DEVICE_MULTIPROCESSOR_PARTITIONING",
        "CUDA_VISIBLE_DEVICES",
        "CUPY_TF32",
        "DISABLE_ADDMM_CUDA_LT",
        "DISABLE_MMA_V3",
        "JAX_DEFAULT_MATMUL_PRECISION",
        "JAX_ENABLE_X64",
        "JAX_PLATFORMS",
        "MKL_NUM_THREADS",
        "NVIDIA_TF32_OVERRIDE",
        "OMP_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "PYTORCH_ALLOC_CONF",
        "PYTORCH_CUDA_ALLOC_CONF",
        "PYTORCH_NO_CUDA_MEMORY_CACHING",
        "PYTORCH_TUNABLEOP_ENABLED",
        "PYTORCH_TUNABLEOP_TUNING",
        "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
        "TORCH_BLAS_PREFER_CUBLASLT",
        "TORCH_CUBLASLT_UNIFIED_WORKSPACE",
        "TORCH_CUDA_ARCH_LIST",
        "TRITON_DEFAULT_FP_FUSION",
        "TRITON_F32_DEFAULT",
        "TRITON_INTERPRET",
        "XLA_PYTHON_CLIENT_ALLOCATOR",
        "XLA_PYTHON_CLIENT_MEM_FRACTION",
        "XLA_PYTHON_CLIENT_PREALLOCATE",
    }
)

_USERS_OWN = ("python", "cuda", "attached")  # backends
_FOLDERS = re.compile(r"(?<![\w.:/])(/[^/\s'\"]+)+/")


def public_reason(reply: Mapping[str, Any], job: Implementation, program: Program | None = None) -> str:
    """Why the job gave no output, in words that hold nothing of the user's but what `program` itself spells out.

    A reply has `own_words` if gemmrepro wrote all of its reason.
    """
    reason, exception = str(reply.get("reason", "")), reply.get("exception")
    is_stock = job.backend not in _USERS_OWN and job.env.keys() <= GPU_VARIABLES
    is_unforeseen = reply["status"] == "failed" and exception
    if not reason or reply.get("own_words") or (is_stock and not is_unforeseen):
        return _FOLDERS.sub("", reason)
    if reply.get("failure") == "does-not-compile":
        return "does not compile"
    if reply.get("failure") == "unreadable":
        return "its output cannot be read"
    if reply.get("failure") == "misshapen":
        return "the output has the wrong type, shape or format"
    message = reason.partition(f"{exception}: ")[2] if exception else reason
    safe = message if program and _is_spelled_out(message, program) else cuda_error_in(reason)
    said = ": ".join(filter(None, [exception, safe]))
    if reply.get("unimportable"):
        return f"the code cannot be imported: {said}" if said else "the code cannot be imported"
    if reply["status"] != "failed":
        return said or "it declined the call"
    return said if safe else f"raised {exception or 'an exception'}"


def _is_spelled_out(message: str, program: Program) -> bool:
    """A message that is a whole string in the source has nothing filled in, and is published with that source."""
    return any(f"{quote}{message}{quote}" in text for text in program.files.values() for quote in "\"'")
