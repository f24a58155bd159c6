"""cuSPARSE: `cusparseSpMM` with `a` in CSR form."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from gemmrepro.backends.cuda_source import CudaBackend, CudaCall
from gemmrepro.backends.limits import GEMM_FORMATS, beyond
from gemmrepro.backends.options import fields
from gemmrepro.operation.problem import Problem
from gemmrepro.simulation.steps import Narrow

_HERE = Path(__file__).parent


class Cusparse(CudaBackend):
    """cusparseSpMM on the non-zeros of `a`, in CSR form."""

    backend: Literal["cusparse"] = "cusparse"
    algorithm: Literal[1, 2, 3] | None = Field(
        None, description="N of CUSPARSE_SPMM_CSR_ALG<N>; by default cuSPARSE chooses."
    )

    def call(self, problem: Problem) -> CudaCall:
        return CudaCall(_HERE / "cusparse.cuh", "gemmrepro::cusparse::prepare", ["cusparse"])

    def request(self) -> dict[str, str]:
        return fields(algorithm=self.algorithm)

    def permitted(self, problem: Problem) -> frozenset[Narrow] | None:
        # The manual names a compute type, but not the type in which threads add their shares to a 16-bit output.
        return None if problem.out_dtype in ("fp16", "bf16") else frozenset()

    def unsupported(self, problem: Problem) -> str | None:
        return beyond("cusparseSpMM", problem, GEMM_FORMATS, "alpha", "c", "batch")
