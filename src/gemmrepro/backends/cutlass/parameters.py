"""The parameters that turn workers/cutlass.cuh into one kernel. Only validated numbers and names reach them."""

from typing import TYPE_CHECKING

from gemmrepro.operation.formats import FORMATS
from gemmrepro.operation.problem import Problem
from gemmrepro.simulation.architectures import FP8

if TYPE_CHECKING:
    from gemmrepro.backends.cutlass import Cutlass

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
# Tensor-op defaults, by the bytes of an input element.
BLOCKS = {1: (128, 128, 64), 2: (128, 128, 32), 4: (128, 128, 16), 8: (64, 64, 16)}
INSTRUCTIONS = {1: (16, 8, 32), 2: (16, 8, 16), 4: (16, 8, 8), 8: (8, 8, 4)}
OLDER_INSTRUCTIONS = {("sm70", 2): (8, 8, 4), ("sm75", 2): (16, 8, 8), ("sm75", 1): (8, 8, 16)}


def _shapes(options: "Cutlass", simt: bool, arch: str, size: int) -> dict[str, Shape]:
    m, n, k = options.block or ((128, 128, 8) if simt else BLOCKS[size])
    instruction = (1, 1, 1) if simt else OLDER_INSTRUCTIONS.get((arch, size), INSTRUCTIONS[size])
    return {
        "Block": (m, n, k),
        "Warp": options.warp or (m // (4 if simt else 2), n // 2, k),
        "Instruction": options.instruction or instruction,
    }


def _pipelines(options: "Cutlass", simt: bool, arch: str, size: int) -> dict[str, int]:
    """The preferred kernel, and the one for operands that do not fit its alignment. Both obey the options."""
    # Pipelines of more than two stages use cp.async, which moves at least four bytes.
    least = max(1, 4 // size) if size == 1 or (options.stages or 2) > 2 else 1
    widest = 1 if simt or size == 8 else 16 // size
    numbers: dict[str, int] = {}
    for kernel, default in {"preferred": widest, "fallback": min(widest, least)}.items():
        alignment = options.alignment or default
        asynchronous = not simt and arch in ("sm80", "sm89") and alignment * size >= 4
        numbers |= {f"{kernel}_alignment": alignment, f"{kernel}_stages": options.stages or (3 if asynchronous else 2)}
    return numbers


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


def parameters(options: "Cutlass", problem: Problem) -> list[str]:
    simt, size = options.is_simt(problem), FORMATS[problem.dtype].itemsize
    arch = options.arch or ("sm50" if simt else "sm89" if problem.dtype in FP8 else "sm80")
    saturates = problem.dtype == "int8" and not simt  # the only integer instructions that CUTLASS wraps
    types = element_types(options, problem) | {
        "OpClass": f"cutlass::arch::OpClass{'Simt' if simt else 'TensorOp'}",
        "Arch": f"cutlass::arch::{arch.title()}",
        "Operator": f"cutlass::arch::OpMultiplyAdd{'Saturate' if saturates else ''}",
        "Swizzle": f"cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<{options.swizzle}>",
    }
    for name, (m, n, k) in _shapes(options, simt, arch, size).items():
        types[name] = f"cutlass::gemm::GemmShape<{m}, {n}, {k}>"
    numbers = _pipelines(options, simt, arch, size)
    scale_type = "Nothing" if options.epilogue == "nothing" else "Default"
    lines = [f"using {name} = {value};" for name, value in types.items()]
    lines += [f"static constexpr int {name} = {value};" for name, value in numbers.items()]
    return [*lines, f"static constexpr auto scale_type = cutlass::epilogue::thread::ScaleType::{scale_type};"]
