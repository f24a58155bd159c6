"""A CUTLASS kernel, and each of its options, in CUTLASS's own terms. The names are those that are compiled."""

from typing import TYPE_CHECKING

from gemmrepro.core.formats import FORMATS
from gemmrepro.pipeline.backends.cutlass.hopper_parameters import hopper_types
from gemmrepro.pipeline.backends.cutlass.parameters import SCALE_TYPES, WIDEST_ACCESS, gemm_types, pipelines
from gemmrepro.pipeline.backends.description import (
    CallDescription,
    Change,
    Detail,
    assignments,
    batch_stride,
    leading_dimension,
    placement,
    plain_details,
)
from gemmrepro.pipeline.backends.nvidia_terms import sizes
from gemmrepro.products.call import Problem

if TYPE_CHECKING:
    from gemmrepro.pipeline.backends.cutlass import Cutlass

_GEMM = "cutlass::gemm::device::Gemm"
_PARALLEL = "cutlass::gemm::device::GemmSplitKParallel"
_UNIVERSAL = "cutlass::gemm::device::GemmUniversalAdapter"
_PARALLEL_SWIZZLE = "cutlass::gemm::threadblock::GemmSplitKHorizontalThreadblockSwizzle"


def describe_call(options: "Cutlass", problem: Problem) -> CallDescription:
    if options.unsupported(problem):  # CUTLASS may have no types for it
        return CallDescription(_function(options), tuple(plain_details(problem)))
    types = hopper_types(options, problem) if options.is_hopper else gemm_types(options, problem)
    alpha = problem.alpha * problem.number("scale_a") * problem.number("scale_b")
    adds_bias_as_c = problem.has_bias and not options.is_hopper
    details = [
        sizes(problem),
        Detail("A", f"{types['In']}, {types['LayoutA']}, {placement(problem, 'a')}"),
        Detail("B", f"{types['In']}, {types['LayoutB']}, {placement(problem, 'b')}"),
        Detail("C and D (the output)", f"{types['Out']}, cutlass::layout::RowMajor, ld = {problem.n}"),
        Detail("Scalars", assignments({"alpha": alpha, "beta": 1.0 if adds_bias_as_c else problem.beta})),
    ]
    if adds_bias_as_c:
        details.append(Detail("Bias", "C, with ld = 0"))
    details += _kernel(options, problem).values()
    if not options.is_hopper:
        details.append(Detail("Split-K", _slices(options)))
    return CallDescription(_function(options), tuple(details))


def describe_options(options: "Cutlass", problem: Problem) -> list[Change]:
    if options.unsupported(problem):
        return []
    kernel = _kernel(options, problem)
    changes = [Change(option, "Use", each.value, f"as the kernel's {each.name}") for option, each in kernel.items()]
    if options.is_hopper:
        return [
            *changes,
            Change("fast_accumulation", "Use", kernel["schedule"].value, "as the kernel's KernelSchedule"),
        ]
    how = f"to {_function(options).rpartition('::')[2]}"
    if options.split_k > 1 and options.reduction == "serial":
        how += ", with SplitKSerial = true"
    return [*changes, *(Change(option, "Pass", _slices(options), how) for option in ("split_k", "reduction"))]


def _function(options: "Cutlass") -> str:
    if options.is_hopper:
        return _UNIVERSAL
    return _PARALLEL if options.splits_in_parallel else _GEMM


def _slices(options: "Cutlass") -> str:
    return f"split_k_slices = {options.split_k}"


def _kernel(options: "Cutlass", problem: Problem) -> dict[str, Detail]:
    """The template's arguments, each under the option that sets it."""
    if options.is_hopper:
        types = hopper_types(options, problem)
        stages = f"StageCount<{options.stages}>" if options.stages else "StageCountAutoCarveout"
        return {
            "accumulator": Detail("ElementAccumulator", types["Accumulator"]),
            "op": Detail("OperatorClass", "cutlass::arch::OpClassTensorOp"),
            "arch": Detail("ArchTag", "cutlass::arch::Sm90"),
            "block": Detail("TileShape", types["Block"]),
            "cluster": Detail("ClusterShape", types["Cluster"]),
            "stages": Detail("StageCount", f"cutlass::gemm::collective::{stages}"),
            "schedule": Detail("KernelSchedule", types["Schedule"]),
            "epilogue": Detail("Epilogue", f"{types['Fusion']}, {types['EpilogueSchedule']}"),
        }
    types, numbers = gemm_types(options, problem), pipelines(options, problem)
    kernel = "preferred" if _is_aligned(options, problem, numbers["preferred_alignment"]) else "fallback"
    return {
        "accumulator": Detail("ElementAccumulator", types["Accumulator"]),
        "op": Detail("OperatorClass", types["OpClass"]),
        "arch": Detail("ArchTag", types["Arch"]),
        "block": Detail("ThreadblockShape", types["Block"]),
        "warp": Detail("WarpShape", types["Warp"]),
        "instruction": Detail("InstructionShape", types["Instruction"]),
        "epilogue": Detail("EpilogueOutputOp", f"LinearCombination with ScaleType::{SCALE_TYPES[options.epilogue]}"),
        "swizzle": Detail("ThreadblockSwizzle", _PARALLEL_SWIZZLE if options.splits_in_parallel else types["Swizzle"]),
        "stages": Detail("Stages", str(numbers[f"{kernel}_stages"])),
        "alignment": Detail("AlignmentA and AlignmentB", str(numbers[f"{kernel}_alignment"])),
    }


def _is_aligned(options: "Cutlass", problem: Problem, alignment: int) -> bool:
    """Whether loads of so many elements fit the operands, as `fit` in cutlass.cuh decides it."""
    counts = []
    for factor in ("a", "b"):
        storage, (rows, columns) = problem.storage_of(factor), problem.shape_of(factor)[-2:]
        counts += [storage.offset, columns if storage.layout == "row" else rows, leading_dimension(problem, factor)]
        if problem.stack_size > 1:
            counts.append(batch_stride(problem, factor))
    per_store = 1 if options.is_simt(problem) else min(alignment, WIDEST_ACCESS // FORMATS[problem.out_dtype].itemsize)
    return all(count % alignment == 0 for count in counts) and problem.n % per_store == 0
