"""A CUTLASS kernel, generated from the case's parameters."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from gemmrepro.core.formats import FORMATS
from gemmrepro.judge.steps import Narrow
from gemmrepro.pipeline.backends.cuda_source import CudaCall, OwnKernels
from gemmrepro.pipeline.backends.cutlass.hopper_parameters import ACTIVATIONS, hopper_parameters
from gemmrepro.pipeline.backends.cutlass.parameters import parameters
from gemmrepro.pipeline.backends.cutlass.terms import describe_call, describe_options
from gemmrepro.pipeline.backends.description import CallDescription, Change, Library
from gemmrepro.pipeline.backends.limits import GEMM_FORMATS, beyond, wrong_accumulator
from gemmrepro.pipeline.backends.options import Accumulator, Slices, fields
from gemmrepro.pipeline.runner.program import Program
from gemmrepro.products.call import Problem
from gemmrepro.products.promises import narrow_steps
from gemmrepro.products.simulation.architectures import FP8

_HERE = Path(__file__).parent
Extent = Annotated[int, Field(ge=1, le=512)]
Shape = tuple[Extent, Extent, Extent]
ClusterExtent = Literal[1, 2, 4]
Arch = Annotated[
    Literal["sm50", "sm60", "sm61", "sm70", "sm75", "sm80", "sm89", "sm90"],
    BeforeValidator(lambda name: "sm" + str(name).lower().removeprefix("sm").removeprefix("_").removesuffix("a")),
]

OUTPUTS = GEMM_FORMATS | {"int8": ("int32",)} | dict.fromkeys(FP8, ("bf16", "fp16", "fp32"))
HOPPER_OUTPUTS = {name: outputs for name, outputs in OUTPUTS.items() if name != "fp64"}  # wgmma has no fp64

# The options that only one of CUTLASS's two interfaces has.
_HOPPER_ONLY = ("schedule", "cluster", "fast_accumulation")
_NOT_FOR_HOPPER = ("warp", "instruction", "alignment", "swizzle", "epilogue", "split_k", "reduction")


class Cutlass(OwnKernels):
    """A CUTLASS device::Gemm, or a CUTLASS 3 kernel for Hopper. The defaults suit the formats."""

    backend: Literal["cutlass"] = "cutlass"
    op: Literal["simt", "tensor-op"] | None = Field(
        None, description="By default `simt` for fp32 and fp64. `tensor-op` on fp32 means TF32."
    )
    arch: Arch | None = Field(
        None,
        description="The kernel's architecture tag; by default sm50 for `simt`, else sm80. "
        "`sm90` gives a CUTLASS 3 kernel.",
    )
    block: Shape | None = Field(None, description="The thread block's tile, as [m, n, k].")
    warp: Shape | None = Field(None, description="The warp's tile, as [m, n, k].")
    instruction: Shape | None = Field(None, description="The instruction's shape, as [m, n, k].")
    stages: int | None = Field(None, ge=2, le=16, description="Stages of the main loop's pipeline.")
    alignment: Literal[1, 2, 4, 8, 16] | None = Field(
        None, description="Elements per load. By default 16 bytes where the operands allow it, else the least possible."
    )
    swizzle: Literal[1, 2, 4, 8] = Field(1, description="N of GemmIdentityThreadblockSwizzle<N>.")
    epilogue: Literal["linear", "nothing"] = Field(
        "linear", description="`nothing` is ScaleType::Nothing, which has no alpha, c or bias."
    )
    accumulator: Accumulator | None = Field(None, description="By default fp32, or the fp64 or int32 of the output.")
    split_k: Slices = Field(1, description="Slices of K.")
    reduction: Literal["parallel", "serial"] = Field(
        "parallel", description="`parallel` joins slices in the accumulator's type; `serial` adds each to the output."
    )
    schedule: Literal["cooperative", "pingpong", "basic"] | None = Field(
        None, description="For `sm90`: how its specialised warps share the work; by default `cooperative`."
    )
    cluster: tuple[ClusterExtent, ClusterExtent] | None = Field(
        None, description="For `sm90`: the blocks of a cluster, as [m, n]; by default [1, 1]."
    )
    fast_accumulation: bool = Field(False, description="For `sm90` and fp8: never move the short accumulator to fp32.")

    @model_validator(mode="after")
    def _suits_the_interface(self) -> Self:
        changed = [name for name, field in type(self).model_fields.items() if getattr(self, name) != field.default]
        for name in changed:
            if self.is_hopper and name in _NOT_FOR_HOPPER:
                raise ValueError(f"`{name}` is not an option of `arch: sm90`")
            if not self.is_hopper and name in _HOPPER_ONLY:
                raise ValueError(f"`{name}` needs `arch: sm90`")
        if self.is_hopper and self.op == "simt":
            raise ValueError("`arch: sm90` always uses tensor cores; for `op: simt`, leave `arch` out")
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.split_k > 1 and self.reduction == "serial" and self.epilogue == "nothing":
            raise ValueError("`epilogue: nothing` would drop all slices but the last; use `reduction: parallel`")
        if self.warp and (not self.block or any(b % w for b, w in zip(self.block, self.warp, strict=True))):
            raise ValueError(f"`warp` {list(self.warp)} needs a `block` that it divides")
        return self

    @property
    def is_hopper(self) -> bool:
        return self.arch == "sm90"

    @property
    def splits_in_parallel(self) -> bool:
        return self.split_k > 1 and self.reduction == "parallel"

    def is_simt(self, problem: Problem) -> bool:
        if self.is_hopper:
            return False
        return self.op == "simt" if self.op else problem.dtype in ("fp32", "fp64")

    def call(self, problem: Problem) -> CudaCall:
        if self.is_hopper:
            return CudaCall(
                _HERE / "cutlass_hopper.cuh",
                "gemmrepro::cutlass_hopper::prepare",
                parameters=hopper_parameters(self, problem),
                cutlass=True,
                target="hopper",
                ptx=self.ptx,
            )
        return CudaCall(
            _HERE / "cutlass.cuh",
            "gemmrepro::cutlass_gemm::prepare",
            parameters=parameters(self, problem),
            cutlass=True,
            target="native",
            ptx=self.ptx,
        )

    def program(self, problem: Problem) -> Program:
        if self.unsupported(problem):  # whatever the sizes, so there is nothing to build and no job will ask
            return Program("cutlass", "builtin", needs_gpu=False)
        return super().program(problem)

    def request(self) -> dict[str, str]:
        return fields(split_k=self.split_k, reduction=self.reduction) if self.split_k > 1 else {}

    def permitted(self, problem: Problem) -> frozenset[Narrow]:
        return narrow_steps(
            problem,
            tf32=not self.is_simt(problem),
            partials=self.split_k > 1 and self.reduction == "serial",
            accumulator=self.accumulator == "fp16",
        )

    def unsupported(self, problem: Problem) -> str | None:
        if problem.has_bias and problem.has_c and not self.is_hopper:
            return "CUTLASS's linear epilogue adds c or a bias, not both"
        if (
            not self.is_simt(problem)
            and FORMATS[problem.dtype].itemsize == 1
            and (problem.a.layout, problem.b.layout) != ("row", "column")
        ):
            return "CUTLASS's 8-bit tensor-op kernels need a row-major `a` and a column-major `b`"
        scales = ["scale_a", "scale_b"] if problem.dtype in FP8 else []
        if self.is_hopper:
            activations = [] if problem.out_dtype == "int32" else list(ACTIVATIONS)
            takes = ["batch", "alpha", "c", "bias", *scales, *activations]
            refusal = beyond("CUTLASS with `arch: sm90`", problem, HOPPER_OUTPUTS, *takes)
            return refusal or wrong_accumulator(self.accumulator, problem)
        takes = ["batch"] if self.epilogue == "nothing" else ["batch", "alpha", "c", "bias", *scales]
        return beyond(f"CUTLASS with `epilogue: {self.epilogue}`", problem, OUTPUTS, *takes) or wrong_accumulator(
            self.accumulator, problem
        )

    def library(self) -> Library:
        return Library("CUTLASS", loaded_as="cutlass")

    def describe_call(self, problem: Problem) -> CallDescription:
        return describe_call(self, problem)

    def describe_options(self, problem: Problem) -> list[Change]:
        return [*describe_options(self, problem), self.describe_compiling()]
