"""cuSPARSE: `cusparseSpMM` with `a` in CSR form."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from gemmrepro.judge.steps import Narrow
from gemmrepro.pipeline.backends.cuda_source import CudaBackend, CudaCall
from gemmrepro.pipeline.backends.description import CallDescription, Change, Detail, Library, placement
from gemmrepro.pipeline.backends.limits import GEMM_FORMATS, beyond
from gemmrepro.pipeline.backends.nvidia_terms import data_type, scalars, sizes
from gemmrepro.pipeline.backends.options import fields
from gemmrepro.products.call import Problem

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

    def library(self) -> Library:
        return Library("cuSPARSE", loaded_as="cusparse")

    def describe_call(self, problem: Problem) -> CallDescription:
        inputs = data_type(problem.dtype)
        order = "CUSPARSE_ORDER_ROW" if problem.b.layout == "row" else "CUSPARSE_ORDER_COL"
        compute = problem.out_dtype if problem.out_dtype in ("fp64", "int32") else "fp32"
        details = (
            sizes(problem),
            Detail("A (sparse)", f"{inputs}, CSR, CUSPARSE_INDEX_32I, CUSPARSE_INDEX_BASE_ZERO"),
            Detail("B", f"{inputs}, {order}, {placement(problem, 'b')}"),
            Detail("C (the output)", f"{data_type(problem.out_dtype)}, CUSPARSE_ORDER_ROW, ld = {problem.n}"),
            Detail("Operation on A and B", "CUSPARSE_OPERATION_NON_TRANSPOSE"),
            Detail("Compute type", data_type(compute)),
            scalars(problem),
            Detail("Algorithm", self._algorithm_name()),
        )
        return CallDescription("cusparseSpMM", details)

    def describe_options(self, problem: Problem) -> list[Change]:
        return [Change("algorithm", "Pass", self._algorithm_name(), "to cusparseSpMM and cusparseSpMM_bufferSize")]

    def _algorithm_name(self) -> str:
        return "CUSPARSE_SPMM_ALG_DEFAULT" if self.algorithm is None else f"CUSPARSE_SPMM_CSR_ALG{self.algorithm}"
