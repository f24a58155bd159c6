"""The parameters that turn cutlass_hopper.cuh into one kernel. Only validated numbers and names reach them."""

from typing import TYPE_CHECKING

from gemmrepro.core.formats import FORMATS
from gemmrepro.pipeline.backends.cutlass.parameters import element_types
from gemmrepro.products.call import Problem
from gemmrepro.products.simulation.architectures import FP8

if TYPE_CHECKING:
    from gemmrepro.pipeline.backends.cutlass import Cutlass

# Our name: CUTLASS's.
ACTIVATIONS = {"relu": "ReLu", "gelu": "GELU", "gelu-tanh": "GELU_taylor", "silu": "SiLu"}
# Our name: the main loop's schedule, and the epilogue's that goes with it.
_SCHEDULES = {
    "cooperative": ("KernelTmaWarpSpecializedCooperative", "TmaWarpSpecializedCooperative"),
    "pingpong": ("KernelTmaWarpSpecializedPingpong", "TmaWarpSpecialized"),
    "basic": ("KernelTmaWarpSpecialized", "TmaWarpSpecialized"),
}
_K_TILE_BYTES = 128  # the width of the widest swizzle in shared memory


def hopper_parameters(options: "Cutlass", problem: Problem) -> list[str]:
    """The members of the struct that cutlass_hopper.cuh takes, as C++. With 0 stages, CUTLASS chooses their count."""
    lines = [f"using {name} = {value};" for name, value in hopper_types(options, problem).items()]
    return [*lines, f"static constexpr int stages = {options.stages or 0};"]


def hopper_types(options: "Cutlass", problem: Problem) -> dict[str, str]:
    schedule = options.schedule or "cooperative"
    mainloop, epilogue = _SCHEDULES[schedule]
    if options.fast_accumulation and problem.dtype in FP8:
        mainloop += "FP8FastAccum"
    # A warp group computes 64 rows. In the cooperative schedule, two of them share a tile.
    rows = 128 if schedule == "cooperative" else 64
    block = options.block or (rows, 128, _K_TILE_BYTES // FORMATS[problem.dtype].itemsize)
    return element_types(options, problem) | {
        "Block": _shape(block),
        "Cluster": _shape((*(options.cluster or (1, 1)), 1)),
        "Schedule": f"cutlass::gemm::{mainloop}",
        "EpilogueSchedule": f"cutlass::epilogue::{epilogue}",
        "Fusion": f"cutlass::epilogue::fusion::{_fusion(problem)}",
    }


def _shape(sizes: tuple[int, ...]) -> str:
    return f"cute::Shape<{', '.join(f'cute::Int<{size}>' for size in sizes)}>"


def _fusion(problem: Problem) -> str:
    if problem.activation is None:
        return "LinCombPerColBias<Out, Scalar>" if problem.has_bias else "LinearCombination<Out, Scalar>"
    operation = "LinCombPerColBiasEltAct" if problem.has_bias else "LinCombEltAct"
    return f"{operation}<cutlass::epilogue::thread::{ACTIVATIONS[problem.activation]}, Out, Scalar>"
