"""The parameters that turn cutlass.cuh into one kernel. Only validated numbers and names reach them."""

from typing import TYPE_CHECKING

from gemmrepro.core.formats import FORMATS
from gemmrepro.products.call import Problem
from gemmrepro.products.simulation.architectures import FP8

if TYPE_CHECKING:
    from gemmrepro.pipeline.backends.cutlass import Cutlass

Shape = tuple[int, int, int]

TYPES = {
    "fp64": "double",
    "fp32": "float",
    "fp16": "cutlass::half_t",
    "bf16": "cutlass::bfloat16_t",
    "e4m3": "cutlass::float_e4m3_t",
    "e5m2": "cutlass::float_e5m2_t",
    "int8": "int8_t",
    "int32": "int32_t",
}
SCALE_TYPES = {"linear": "Default", "nothing": "Nothing"}  # our `epilogue`: CUTLASS's ScaleType
WIDEST_ACCESS = 16  # bytes that one instruction can load or store
_LEAST_ASYNCHRONOUS_COPY = 4  # bytes. A pipeline of more than two stages loads with cp.async, which moves no fewer
_SYNCHRONOUS_STAGES, _ASYNCHRONOUS_STAGES = 2, 3

# The default shapes. Those for tensor cores go by the bytes of an input element.
_SIMT_BLOCK, _SIMT_INSTRUCTION = (128, 128, 8), (1, 1, 1)
_BLOCKS = {1: (128, 128, 64), 2: (128, 128, 32), 4: (128, 128, 16), 8: (64, 64, 16)}
_INSTRUCTIONS = {1: (16, 8, 32), 2: (16, 8, 16), 4: (16, 8, 8), 8: (8, 8, 4)}
_OLDER_INSTRUCTIONS = {("sm70", 2): (8, 8, 4), ("sm75", 2): (16, 8, 8), ("sm75", 1): (8, 8, 16)}


def parameters(options: "Cutlass", problem: Problem) -> list[str]:
    """The members of the struct that cutlass.cuh takes, as C++."""
    scale_type = SCALE_TYPES[options.epilogue]
    lines = [f"using {name} = {value};" for name, value in gemm_types(options, problem).items()]
    lines += [f"static constexpr int {name} = {value};" for name, value in pipelines(options, problem).items()]
    return [*lines, f"static constexpr auto scale_type = cutlass::epilogue::thread::ScaleType::{scale_type};"]


def element_types(options: "Cutlass", problem: Problem) -> dict[str, str]:
    scalar = problem.out_dtype if problem.out_dtype in ("fp64", "int32") else "fp32"
    return {
        "In": TYPES[problem.dtype],
        "Out": TYPES[problem.out_dtype],
        "Accumulator": TYPES[options.accumulator or scalar],
        "Scalar": TYPES[scalar],
        "LayoutA": f"cutlass::layout::{problem.a.layout.title()}Major",
        "LayoutB": f"cutlass::layout::{problem.b.layout.title()}Major",
    }


def gemm_types(options: "Cutlass", problem: Problem) -> dict[str, str]:
    simt = options.is_simt(problem)
    saturates = problem.dtype == "int8" and not simt  # the only integer instructions that CUTLASS wraps
    types = element_types(options, problem) | {
        "OpClass": "cutlass::arch::OpClassSimt" if simt else "cutlass::arch::OpClassTensorOp",
        "Arch": f"cutlass::arch::{_architecture(options, problem).title()}",
        "Operator": "cutlass::arch::OpMultiplyAddSaturate" if saturates else "cutlass::arch::OpMultiplyAdd",
        "Swizzle": f"cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<{options.swizzle}>",
    }
    for name, (m, n, k) in _shapes(options, problem).items():
        types[name] = f"cutlass::gemm::GemmShape<{m}, {n}, {k}>"
    return types


def pipelines(options: "Cutlass", problem: Problem) -> dict[str, int]:
    """The alignment and stages of two kernels: the preferred one, and a fallback for operands that do not fit it.

    Both obey the options, so they are one kernel if `alignment` is given.
    """
    simt, size = options.is_simt(problem), FORMATS[problem.dtype].itemsize
    widest = 1 if simt or problem.dtype == "fp64" else WIDEST_ACCESS // size
    narrowest = 1
    if size == 1 or (options.stages or _SYNCHRONOUS_STAGES) > _SYNCHRONOUS_STAGES:
        narrowest = max(1, _LEAST_ASYNCHRONOUS_COPY // size)
    has_asynchronous_copies = not simt and _architecture(options, problem) in ("sm80", "sm89")
    numbers: dict[str, int] = {}
    for kernel, default in {"preferred": widest, "fallback": min(widest, narrowest)}.items():
        alignment = options.alignment or default
        is_asynchronous = has_asynchronous_copies and alignment * size >= _LEAST_ASYNCHRONOUS_COPY
        numbers[f"{kernel}_alignment"] = alignment
        numbers[f"{kernel}_stages"] = options.stages or (
            _ASYNCHRONOUS_STAGES if is_asynchronous else _SYNCHRONOUS_STAGES
        )
    return numbers


def _architecture(options: "Cutlass", problem: Problem) -> str:
    if options.arch:
        return options.arch
    if options.is_simt(problem):
        return "sm50"
    return "sm89" if problem.dtype in FP8 else "sm80"


def _shapes(options: "Cutlass", problem: Problem) -> dict[str, Shape]:
    if options.is_simt(problem):
        block, instruction, warps_along_m = _SIMT_BLOCK, _SIMT_INSTRUCTION, 4
    else:
        size = FORMATS[problem.dtype].itemsize
        block, warps_along_m = _BLOCKS[size], 2
        instruction = _OLDER_INSTRUCTIONS.get((_architecture(options, problem), size), _INSTRUCTIONS[size])
    m, n, k = options.block or block
    warp = (m // warps_along_m, n // 2, k)  # there are always two warps along n
    return {"Block": (m, n, k), "Warp": options.warp or warp, "Instruction": options.instruction or instruction}
