"""The names that NVIDIA's libraries have for a call's types. data_types.cuh and blas.cuh choose the same."""

from typing import NamedTuple

from gemmrepro.pipeline.backends.description import Change, Detail, assignments
from gemmrepro.products.call import Problem

_DATA_TYPES = {
    "fp64": "CUDA_R_64F",
    "fp32": "CUDA_R_32F",
    "fp16": "CUDA_R_16F",
    "bf16": "CUDA_R_16BF",
    "int8": "CUDA_R_8I",
    "int32": "CUDA_R_32I",
    "e4m3": "CUDA_R_8F_E4M3",
    "e5m2": "CUDA_R_8F_E5M2",
    "e2m1": "CUDA_R_4F_E2M1",
    "complex64": "CUDA_C_32F",
    "complex128": "CUDA_C_64F",
}


class ComputeTypes(NamedTuple):
    compute_type: str
    scale_type: str  # of alpha and beta


def data_type(name: str) -> str:
    """A format that the libraries lack keeps our name, so that an unsupported call can be described too."""
    return _DATA_TYPES.get(name, name)


def arithmetic(problem: Problem, math: str, accumulator: str | None) -> ComputeTypes:
    """Of a call to cuBLAS or cuBLASLt."""
    suffix = "_PEDANTIC" if math == "pedantic" else ""
    if problem.dtype in ("fp64", "complex128"):
        return ComputeTypes(f"CUBLAS_COMPUTE_64F{suffix}", data_type(problem.dtype))
    if problem.out_dtype in ("int32", "int8"):
        scale = "int32" if problem.out_dtype == "int32" else "fp32"
        return ComputeTypes(f"CUBLAS_COMPUTE_32I{suffix}", data_type(scale))
    if accumulator == "fp16":
        return ComputeTypes(f"CUBLAS_COMPUTE_16F{suffix}", data_type("fp16"))
    if math == "tf32" and problem.dtype in ("fp32", "complex64"):
        suffix = "_FAST_TF32"
    return ComputeTypes(f"CUBLAS_COMPUTE_32F{suffix}", data_type("complex64" if problem.is_complex else "fp32"))


def compute_type_change(option: str, types: ComputeTypes) -> Change:
    return Change(option, "Use", types.compute_type, f"as the compute type, with alpha and beta in {types.scale_type}")


def transposition(problem: Problem, factor: str) -> str:
    """The output is row-major, so a factor is transposed if it lies the other way."""
    return "CUBLAS_OP_N" if problem.storage_of(factor).layout == "row" else "CUBLAS_OP_T"


def scalars(problem: Problem) -> Detail:
    """A complex alpha or beta is a tensor, whose value the problem does not hold."""
    values: dict[str, object] = {"alpha": problem.alpha, "beta": problem.beta}
    values |= {name: "a complex number" for name in values if name in problem.extras}
    return Detail("Scalars", assignments(values))


def sizes(problem: Problem, swapped: bool = False) -> Detail:
    """A column-major call gives a row-major output by computing its transpose, for which the factors change places."""
    m, n = (problem.n, problem.m) if swapped else (problem.m, problem.n)
    values = {"m": m, "n": n, "k": problem.k}
    if problem.batch is not None:
        values["batch count"] = problem.batch
    return Detail("Sizes (m and n swapped, for column order)" if swapped else "Sizes", assignments(values))
