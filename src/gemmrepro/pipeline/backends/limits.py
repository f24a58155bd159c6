"""What a call can be asked for."""

from collections.abc import Mapping

from gemmrepro.products.call import Problem

Formats = Mapping[str, tuple[str, ...]]


# Input format: output formats, from the table under cublasGemmEx in the cuBLAS manual.
GEMM_FORMATS = {
    "fp64": ("fp64",),
    "fp32": ("fp32",),
    "fp16": ("fp16", "fp32"),
    "bf16": ("bf16", "fp32"),
    "int8": ("int32", "fp32"),
}
COMPLEX_FORMATS = {"complex64": ("complex64",), "complex128": ("complex128",)}


def beyond(call: str, problem: Problem, formats: Formats, *takes: str) -> str | None:
    """Why the problem is beyond a call that has these formats and takes these of `Problem.parts`."""
    if problem.dtype not in formats:
        return f"{call} takes {', '.join(formats)} inputs, not {problem.dtype}"
    if problem.out_dtype not in formats[problem.dtype]:
        return f"{call} gives {' or '.join(formats[problem.dtype])} from {problem.dtype}, not {problem.out_dtype}"
    if missing := problem.parts() - set(takes):
        return f"{call} takes no {' and no '.join(sorted(missing))}"
    if problem.out_dtype == "int32" and not (float(problem.alpha).is_integer() and float(problem.beta).is_integer()):
        return f"{call} takes only whole alpha and beta with an int32 output"
    return None


def complex_scalars(problem: Problem) -> list[str]:
    """As parts that a call takes: an alpha and beta that are complex numbers of the output's format."""
    given = [name for name in ("alpha", "beta") if name in problem.extras and problem.is_complex]
    return [f"{name} per tensor" for name in given if problem.format_of(name) == problem.out_dtype]


def wrong_accumulator(accumulator: str | None, problem: Problem) -> str | None:
    if accumulator == "fp16" and (problem.dtype, problem.out_dtype) != ("fp16", "fp16"):
        return "an fp16 accumulator needs fp16 inputs and output"
    if accumulator == "fp32" and problem.out_dtype in ("fp64", "complex128", "int32"):
        return f"there is no fp32 accumulator for {problem.out_dtype} outputs"
    return None
