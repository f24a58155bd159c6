"""Classic cuBLAS: `cublasGemmEx` and `cublasGemmStridedBatchedEx`."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from gemmrepro.judge.steps import Narrow
from gemmrepro.pipeline.backends.cuda_source import CudaBackend, CudaCall
from gemmrepro.pipeline.backends.description import CallDescription, Change, Detail, Library, placement, size_in_words
from gemmrepro.pipeline.backends.limits import COMPLEX_FORMATS, GEMM_FORMATS, beyond, complex_scalars, wrong_accumulator
from gemmrepro.pipeline.backends.nvidia_terms import (
    arithmetic,
    compute_type_change,
    data_type,
    scalars,
    sizes,
    transposition,
)
from gemmrepro.pipeline.backends.options import Accumulator, Size, fields
from gemmrepro.products.call import Problem
from gemmrepro.products.promises import SINGLE, narrow_steps, uses_tf32, with_emulation

_HERE = Path(__file__).parent
_MATH_MODES = {
    "default": "CUBLAS_DEFAULT_MATH",
    "tensor-op": "CUBLAS_TENSOR_OP_MATH",
    "tf32": "CUBLAS_TF32_TENSOR_OP_MATH",
    "pedantic": "CUBLAS_PEDANTIC_MATH",
}
_NO_REDUCED_PRECISION = "CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION"


class Cublas(CudaBackend):
    """cublasGemmEx, or its strided batched form."""

    backend: Literal["cublas"] = "cublas"
    math: Literal["default", "tensor-op", "tf32", "pedantic"] = Field(
        "default", description="The math mode. `tensor-op` also asks for CUBLAS_GEMM_DEFAULT_TENSOR_OP."
    )
    reduced_precision_reduction: bool = Field(
        True, description="False sets CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION."
    )
    workspace: Size | None = Field(None, description="Bytes, or such as `32 MiB`. By default cuBLAS uses its own pool.")
    accumulator: Accumulator | None = Field(None, description="By default fp32, or the fp64 or int32 of the output.")

    def call(self, problem: Problem) -> CudaCall:
        return CudaCall(_HERE / "cublas.cuh", "gemmrepro::cublas::prepare", ["cublas", "cublasLt"], logs_algorithm=True)

    def request(self) -> dict[str, str]:
        return fields(
            math=self.math,
            reduced_precision_reduction=self.reduced_precision_reduction,
            workspace=self.workspace,
            accumulator=self.accumulator,
        )

    def permitted(self, problem: Problem) -> frozenset[Narrow] | None:
        steps = narrow_steps(
            problem,
            tf32=uses_tf32(self.math == "tf32", self.env) or self.math == "tensor-op",
            partials=self.reduced_precision_reduction,
            accumulator=self.accumulator == "fp16",
        )
        if self.math == "tensor-op" and problem.dtype in SINGLE:
            steps |= {"cast-inputs"}  # the manual says that it then computes as CUBLAS_COMPUTE_32F_FAST_16F
        return with_emulation(steps, problem, self.env)

    def unsupported(self, problem: Problem) -> str | None:
        if self.dirty_workspace and self.workspace is None:
            return "cuBLAS's own pool cannot be made dirty; set `workspace`"
        takes = ["alpha", "c", "batch", *complex_scalars(problem)]
        refusal = beyond("cublasGemmEx", problem, GEMM_FORMATS | COMPLEX_FORMATS, *takes)
        return refusal or wrong_accumulator(self.accumulator, problem)

    def library(self) -> Library:
        return Library("cuBLAS", loaded_as="cublas")

    def describe_call(self, problem: Problem) -> CallDescription:
        def factor(name: str, leading: str) -> str:
            element_type = data_type(problem.format_of(name))
            return f"{element_type}, {transposition(problem, name)}, {placement(problem, name, leading)}"

        mode = _MATH_MODES[self.math]
        if not self.reduced_precision_reduction:
            mode += f" | {_NO_REDUCED_PRECISION}"
        details = (
            sizes(problem, swapped=True),
            Detail("A (the right factor)", factor("b", "lda")),
            Detail("B (the left factor)", factor("a", "ldb")),
            Detail("C (the output)", f"{data_type(problem.out_dtype)}, ldc = {problem.n}"),
            Detail("Compute type", arithmetic(problem, self.math, self.accumulator).compute_type),
            scalars(problem),
            Detail("Algorithm", self._algorithm()),
            Detail("Math mode", mode),
            Detail("Workspace", "the default pool" if self.workspace is None else size_in_words(self.workspace)),
        )
        return CallDescription("cublasGemmEx" if problem.batch is None else "cublasGemmStridedBatchedEx", details)

    def describe_options(self, problem: Problem) -> list[Change]:
        types = arithmetic(problem, self.math, self.accumulator)
        with_the_mode = f"to cublasSetMathMode, and call with {types.compute_type} and {self._algorithm()}"
        if self.reduced_precision_reduction:
            reduction = Change(
                "reduced_precision_reduction", "Remove", _NO_REDUCED_PRECISION, "from the handle's math mode"
            )
        else:
            reduction = Change("reduced_precision_reduction", "Add", _NO_REDUCED_PRECISION, "to the handle's math mode")
        if self.workspace is None:
            workspace = Change("workspace", "Do not call", "cublasSetWorkspace")
        else:
            workspace = Change("workspace", "Call", f"cublasSetWorkspace(handle, workspace, {int(self.workspace)})")
        math = Change("math", "Pass", _MATH_MODES[self.math], with_the_mode)
        return [math, reduction, workspace, compute_type_change("accumulator", types)]

    def _algorithm(self) -> str:
        return "CUBLAS_GEMM_DEFAULT_TENSOR_OP" if self.math == "tensor-op" else "CUBLAS_GEMM_DEFAULT"
