"""A PyTorch product, and each of its options, in PyTorch's own terms. torch_calls.py makes the calls described here."""

import math
from typing import TYPE_CHECKING

from gemmrepro.pipeline.backends.array_types import array_types
from gemmrepro.pipeline.backends.description import CallDescription, Change, Detail, assignments
from gemmrepro.products.call import Problem
from gemmrepro.products.promises import asks_for_tf32

if TYPE_CHECKING:
    from gemmrepro.pipeline.backends.torch import Torch

Sizes = tuple[int, ...]

_FLAGS = "torch.backends.cuda.matmul"
_PADDING = 4  # F.scaled_mm wants the scales of 128 x 128 blocks padded to a multiple of this along K
# The calls whose function is not simply torch.NAME.
_FUNCTIONS = {
    "linear": "torch.nn.functional.linear",
    "scaled_mm": "torch.nn.functional.scaled_mm",
    "grouped_mm": "torch._grouped_mm",
    "semi-structured": "torch.mm",
    "sparse-addmm": "torch.addmm",
}
_SCALED = ("_scaled_mm", "scaled_mm")
_TAKE_A_WEIGHT = ("linear", "_weight_int8pack_mm")  # which is the transpose of `b`


def describe_call(options: "Torch", problem: Problem) -> CallDescription:
    call = options.call_for(problem)
    details = [_factor(options, problem, "a"), _factor(options, problem, "b")]
    details += [Detail(name, _operand(call, problem, name)) for name in problem.tensor_names[2:]]
    if numbers := problem.numbers | problem.settings():
        details.append(Detail("Numbers and settings", assignments(numbers)))
    if call in _SCALED:
        details.append(Detail("Accumulation", f"use_fast_accum={options.fast_accumulation}"))
    details.append(Detail("Output", f"{_dtype(problem, problem.out_dtype)}, shape {problem.out_shape}"))
    details.append(Detail("Device", options.device))
    return CallDescription(function_name(options, problem), (*details, *_flags(options, problem)))


def describe_options(options: "Torch", problem: Problem) -> list[Change]:
    precision = options.float32_matmul_precision
    sparse = "a.to_sparse_csr()" if options.sparse_layout == "csr" else "a.to_sparse()"
    reduction = _reduction_flag(options, problem)
    through_cublaslt = "" if options.split_k else 'and call torch.backends.cuda.preferred_blas_library("cublaslt")'
    return [
        Change("call", "Call", function_name(options, problem), _preparation(options, problem)),
        Change("device", "Move the tensors with", f'.to("{options.device}")'),
        Change("tf32", "Set", f"{_FLAGS}.allow_tf32 = {options.tf32}"),
        Change("float32_matmul_precision", "Call" if precision else "Do not call", _precision_call(precision)),
        Change("reduced_precision_reduction", "Set", reduction, through_cublaslt),
        Change("split_k", "Set", reduction, through_cublaslt),
        Change("fp16_accumulation", "Set", f"{_FLAGS}.allow_fp16_accumulation = {options.fp16_accumulation}"),
        Change("fast_accumulation", "Pass", f"use_fast_accum={options.fast_accumulation}"),
        Change("sparse_layout", "Store the sparse factor with", sparse),
        Change("blas", "Call" if options.blas else "Do not call", _blas_call(options.blas)),
    ]


def function_name(options: "Torch", problem: Problem) -> str:
    call, is_batched = options.call_for(problem), problem.batch is not None
    if call == "matmul" and problem.out_dtype != problem.dtype:  # torch.matmul takes no out_dtype
        return "torch.bmm" if is_batched else "torch.mm"
    if call == "addmm" and is_batched:
        return "torch.baddbmm"
    if call == "_weight_int4pack_mm" and options.device == "cpu":
        return "torch._weight_int4pack_mm_for_cpu"
    return _FUNCTIONS.get(call, f"torch.{call}")


def _preparation(options: "Torch", problem: Problem) -> str:
    """What must be done to the operands beforehand."""
    call = options.call_for(problem)
    if call == "scaled_mm" and (128, 128) in (problem.block_a, problem.block_b):
        return f"with the scales of 128 x 128 blocks padded with zeros to a multiple of {_PADDING} along K"
    if call == "semi-structured":
        return "on the result of torch.sparse.to_sparse_semi_structured"
    if call == "sparse-addmm":
        return "on a sparse left factor"
    return ""


def _factor(options: "Torch", problem: Problem, factor: str) -> Detail:
    call, storage, shape = options.call_for(problem), problem.storage_of(factor), problem.shape_of(factor)
    strides = storage.strides(*shape[-2:])[-len(shape) :]
    name = "Left factor" if factor == "a" else "Right factor"
    if factor == "b" and call in _TAKE_A_WEIGHT:
        name, shape, strides = "Weight", shape[::-1], strides[::-1]
    elif factor == "b" and call == "_weight_int4pack_mm":
        name = "Right factor, before torch._convert_weight_to_int4pack"
    elif factor == "a" and call == "semi-structured":
        name = "Left factor, before torch.sparse.to_sparse_semi_structured"
    elif factor == "a" and call == "sparse-addmm":
        name = f"Left factor, before it is stored as {options.sparse_layout.upper()}"
    text = _tensor(problem, factor, shape, strides)
    return Detail(name, f"{text}, storage offset {storage.offset}" if storage.offset else text)


def _operand(call: str, problem: Problem, name: str) -> str:
    shape = problem.shape_of(name)
    if call in _SCALED and problem.extras.get(name) and problem.extras[name].per == "block" and len(shape) == 2:
        return _tensor(problem, name, *_block_scales(call, problem, name))
    if call == "_weight_int8pack_mm":
        shape = (math.prod(shape),)
    return _tensor(problem, name, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))


def _block_scales(call: str, problem: Problem, name: str) -> tuple[Sizes, Sizes]:
    """The shape and strides in which the call gets them. A line is a row of `a`, or a column of `b`."""
    if name.endswith("a"):
        (across, along_k), lines_per_block = problem.shape_of(name), (problem.block_a or (1, 1))[0]
    else:
        (along_k, across), lines_per_block = problem.shape_of(name), (problem.block_b or (1, 1))[1]
    if call == "scaled_mm" and lines_per_block > 1:
        padded = math.ceil(along_k / _PADDING) * _PADDING
        return (padded, across), (1, padded)
    shape, strides = (across, along_k), (1, across) if lines_per_block == 1 else (along_k, 1)
    if call == "_scaled_mm" and name.endswith("b"):
        return shape[::-1], strides[::-1]
    return shape, strides


def _tensor(problem: Problem, name: str, shape: Sizes, strides: Sizes) -> str:
    return f"{_dtype(problem, problem.format_of(name))}, shape {shape}, stride {strides}"


def _dtype(problem: Problem, name: str) -> str:
    return f"torch.{array_types(problem, 'torch')[name]}"


def _flags(options: "Torch", problem: Problem) -> list[Detail]:
    """Those that govern this format, and any other that is not at its default."""
    flags, on_gpu = [], options.device == "cuda"
    if options.float32_matmul_precision:
        flags.append(Detail("Precision", _precision_call(options.float32_matmul_precision)))
    if options.tf32 or (on_gpu and problem.dtype in ("fp32", "complex64")):
        flags.append(Detail("TF32", f"{_FLAGS}.allow_tf32 = {asks_for_tf32(dict(options))}"))
    if not (options.reduced_precision_reduction and options.split_k) or (on_gpu and problem.dtype in ("fp16", "bf16")):
        flags.append(Detail("Reduction", _reduction_flag(options, problem)))
    if options.fp16_accumulation:
        flags.append(Detail("Accumulator", f"{_FLAGS}.allow_fp16_accumulation = True"))
    if blas := options.blas if options.split_k else "cublaslt":
        flags.append(Detail("BLAS library", _blas_call(blas)))
    return flags


def _reduction_flag(options: "Torch", problem: Problem) -> str:
    """The worker sets both formats' flags, but a 16-bit product needs only its own."""
    formats = [problem.dtype] if problem.dtype in ("fp16", "bf16") else ["fp16", "bf16"]
    flags = [f"{_FLAGS}.allow_{name}_reduced_precision_reduction" for name in formats]
    value = options.reduced_precision_reduction if options.split_k else (False, False)
    return " = ".join([*flags, str(value)])


def _precision_call(precision: str | None) -> str:
    function = "torch.set_float32_matmul_precision"
    return f'{function}("{precision}")' if precision else function


def _blas_call(library: str | None) -> str:
    function = "torch.backends.cuda.preferred_blas_library"
    return f'{function}("{library}")' if library else function
