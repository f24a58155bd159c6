"""Classic cuBLAS: `cublasGemmEx` and `cublasGemmStridedBatchedEx`."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from gemmrepro.backends.cuda_source import CudaBackend, CudaCall
from gemmrepro.backends.limits import COMPLEX_FORMATS, GEMM_FORMATS, beyond, complex_scalars, wrong_accumulator
from gemmrepro.backends.options import Accumulator, Size, fields
from gemmrepro.operation.problem import Problem
from gemmrepro.simulation.steps import Narrow
from gemmrepro.testing.promises import SINGLE, narrow_steps, uses_tf32, with_emulation

_HERE = Path(__file__).parent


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
