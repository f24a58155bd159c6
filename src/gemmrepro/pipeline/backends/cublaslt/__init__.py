"""cuBLASLt: `cublasLtMatmul` with a null, heuristic or forced algorithm."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from gemmrepro.judge.steps import Narrow
from gemmrepro.pipeline.backends.cublaslt.names import ALL_SCHEMES, SCHEMES, STAGES, TILES, Stages, Tile
from gemmrepro.pipeline.backends.cublaslt.scales import SCALE_TENSORS, has_scale_tensors, wrong_scale_tensors
from gemmrepro.pipeline.backends.cublaslt.terms import describe_call, describe_options
from gemmrepro.pipeline.backends.cuda_source import CudaBackend, CudaCall
from gemmrepro.pipeline.backends.description import CallDescription, Change, Library
from gemmrepro.pipeline.backends.limits import COMPLEX_FORMATS, GEMM_FORMATS, beyond, complex_scalars, wrong_accumulator
from gemmrepro.pipeline.backends.options import Accumulator, Size, Slices, fields
from gemmrepro.products.call import Problem
from gemmrepro.products.promises import narrow_steps, uses_tf32, with_emulation
from gemmrepro.products.simulation.architectures import FP8

_HERE = Path(__file__).parent
Reduction = Literal["in-place", "compute-type", "output-type"]
_WIDE = ("bf16", "fp16", "fp32")
FORMATS = GEMM_FORMATS | COMPLEX_FORMATS | {"int8": ("int32", "int8", "fp32")}
FORMATS |= {name: (*_WIDE, name) for name in FP8} | {"e2m1": _WIDE}
ACTIVATIONS = ("relu", "gelu-tanh")  # what it calls GELU is the tanh form
_HUNTED = 6  # of the heuristic's suggestions; it seldom has more for a small product


class CublasLt(CudaBackend):
    """cublasLtMatmul. With no option that selects an algorithm, it is called with a null one."""

    backend: Literal["cublaslt"] = "cublaslt"
    workspace: Size = Field("32 MiB", validate_default=True, description="Bytes, or such as `32 MiB`; may be 0.")
    order: Literal["column", "row"] = Field(
        "column", description="`column` is the usual call with `a` and `b` swapped; `row` uses row-order descriptors."
    )
    math: Literal["default", "tf32", "pedantic"] = Field("default", description="The variant of the compute type.")
    accumulator: Accumulator | None = Field(None, description="By default fp32, or the fp64 or int32 of the output.")
    fast_accumulation: bool = Field(False, description="For fp8: never move the short accumulator to fp32.")
    heuristic: bool = Field(False, description="Ask cublasLtMatmulAlgoGetHeuristic for the algorithm, as PyTorch does.")
    suggestion: int | None = Field(
        None, ge=1, le=64, description="Which of the heuristic's algorithms to use; 1 is its best. Implies `heuristic`."
    )
    allowed_reductions: tuple[Reduction, ...] | None = Field(
        None, description="The schemes that the heuristic may choose; `[]` forbids split-K. Implies `heuristic`."
    )
    algorithm: int | None = Field(None, ge=0, le=10_000, description="Force this algorithm ID.")
    tile: Tile | None = Field(None, description="Force this tile, such as `64x64`, or any cublasLtMatmulTile_t number.")
    stages: Stages | None = Field(None, description="Force these stages, such as `32x6`, or a number likewise.")
    split_k: Slices | None = Field(None, description="Force this many slices of K.")
    reduction: Reduction | None = Field(
        None, description="Force how `split_k` slices are joined; by default `compute-type`."
    )

    @model_validator(mode="after")
    def _reduction_has_slices(self) -> Self:
        if self.reduction and self.split_k is None:
            raise ValueError("`reduction` needs `split_k`; to restrict cuBLASLt's own choice, use `allowed_reductions`")
        return self

    @model_validator(mode="after")
    def _suggested_or_forced(self) -> Self:
        if self.suggestion and self.is_forced:
            raise ValueError("give either `suggestion`, or the `algorithm`, `tile`, `stages` and `split_k` to force")
        return self

    @property
    def is_forced(self) -> bool:
        return any(option is not None for option in (self.algorithm, self.tile, self.stages, self.split_k))

    @property
    def asks_heuristic(self) -> bool:
        """Whether the call takes one of the heuristic's algorithms as it is."""
        asked = self.heuristic or self.suggestion is not None or self.allowed_reductions is not None
        return asked and not self.is_forced

    def hunted_options(self) -> dict[str, list[Any]]:
        if self.is_forced or self.suggestion:
            return {}
        return {"suggestion": [None, *range(2 if self.heuristic else 1, _HUNTED + 1)]}

    def call(self, problem: Problem) -> CudaCall:
        return CudaCall(_HERE / "cublaslt.cuh", "gemmrepro::cublaslt::prepare", ["cublasLt"], logs_algorithm=True)

    def request(self) -> dict[str, str]:
        return fields(
            workspace=self.workspace,
            order=self.order,
            math=self.math,
            accumulator=self.accumulator,
            fast_accumulation=self.fast_accumulation or None,
            forced=self.is_forced or None,
            heuristic=self.asks_heuristic or None,
            suggestion=self.suggestion,
            reduction_mask=self.reduction_mask() if self.is_forced or self.asks_heuristic else None,
            algorithm=self.algorithm,
            tile=TILES.get(str(self.tile), self.tile),
            stages=STAGES.get(str(self.stages), self.stages),
            split_k=self.split_k,
            reduction=None if self.split_k is None else self.reduction_mask(),
        )

    def reduction_mask(self) -> int:
        """The reduction schemes that the call may use, as the sum of their bits."""
        if self.split_k is not None:
            return SCHEMES[self.reduction or "compute-type"] if self.split_k > 1 else 0
        if self.allowed_reductions is None:
            return ALL_SCHEMES
        return sum(SCHEMES[name] for name in set(self.allowed_reductions))

    def permitted(self, problem: Problem) -> frozenset[Narrow] | None:
        # The manual does not say in which precision the epilogue adds a bias, so no setting forbids that step.
        steps = narrow_steps(
            problem,
            tf32=uses_tf32(self.math == "tf32", self.env),
            partials=bool(self.reduction_mask() & ~SCHEMES["compute-type"]),
            accumulator=self.accumulator == "fp16",
            bias=problem.has_bias,
        )
        if problem.out_dtype == "int8":
            steps |= {"accumulator"}  # by design it saturates a sum that does not fit, which counts as this step
        return with_emulation(steps, problem, self.env)

    def unsupported(self, problem: Problem) -> str | None:
        takes = ["alpha", "c", "batch", "bias", *ACTIVATIONS, *complex_scalars(problem)]
        if problem.dtype in (*FP8, "e2m1"):
            takes += ["scale_a", "scale_b", *SCALE_TENSORS]
        if problem.out_dtype in FP8:
            takes.append("scale_out")
        if problem.dtype in FP8 and problem.b_dtype in FP8:
            takes.append("mixed formats")
        return (
            beyond(f"cublasLtMatmul ({problem.dtype} to {problem.out_dtype})", problem, FORMATS, *takes)
            or self._wrong_epilogue(problem)
            or self._wrong_scales(problem)
            or wrong_accumulator(self.accumulator, problem)
        )

    def _wrong_epilogue(self, problem: Problem) -> str | None:
        has_wide_float_output = problem.out_dtype in (*_WIDE, "fp64")
        if problem.has_bias and (self.order == "row" or not has_wide_float_output):
            return "cuBLASLt's bias epilogue needs `order: column` and a real floating-point output of 16 bits or more"
        if problem.activation and (self.order == "row" or not (has_wide_float_output or problem.out_dtype in FP8)):
            return "cuBLASLt's activations need `order: column` and a real floating-point output"
        if problem.has_bias and problem.dtype in (*FP8, "e2m1") and problem.out_dtype == "fp32":
            return f"with {problem.dtype} inputs, cuBLASLt takes only a 16-bit bias"
        if problem.has_c and problem.out_dtype in FP8:
            return "cuBLASLt takes no fp8 c"
        return None

    def _wrong_scales(self, problem: Problem) -> str | None:
        if not has_scale_tensors(problem) and problem.dtype != "e2m1":
            return None
        if self.order == "row":
            return "cuBLASLt's scales per row or block need `order: column`"
        return wrong_scale_tensors(problem)

    def library(self) -> Library:
        return Library("cuBLASLt", loaded_as="cublasLt")

    def describe_call(self, problem: Problem) -> CallDescription:
        return describe_call(self, problem)

    def describe_options(self, problem: Problem) -> list[Change]:
        return describe_options(self, problem)
