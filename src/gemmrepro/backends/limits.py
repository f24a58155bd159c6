"""What a call can be asked for, and what its settings promise."""

from collections.abc import Mapping

from gemmrepro.operation.problem import Problem
from gemmrepro.simulation.architectures import FP8
from gemmrepro.simulation.steps import Narrow

Formats = Mapping[str, tuple[str, ...]]

HALF = ("fp16", "bf16")
SINGLE = ("fp32", "complex64")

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


def uses_tf32(asked: bool, env: Mapping[str, str]) -> bool:
    """NVIDIA's libraries let this variable overrule the call: 0 forbids TF32, and other values promise nothing."""
    return env["NVIDIA_TF32_OVERRIDE"] != "0" if "NVIDIA_TF32_OVERRIDE" in env else asked


def with_emulation(steps: frozenset[Narrow], problem: Problem, env: Mapping[str, str]) -> frozenset[Narrow] | None:
    """These variables let cuBLAS and cuBLASLt compute from narrower pieces of the inputs, whatever the call says."""
    if problem.dtype in SINGLE and env.get("CUBLAS_EMULATE_SINGLE_PRECISION", "0") != "0":
        return steps | {"split-inputs"}
    if problem.dtype in ("fp64", "complex128") and env.get("CUBLAS_EMULATE_DOUBLE_PRECISION", "0") != "0":
        return None  # in fixed point, which is none of our steps
    return steps


def narrow_steps(
    problem: Problem, *, tf32: bool = False, partials: bool = False, accumulator: bool = False, bias: bool = False
) -> frozenset[Narrow]:
    """Of the steps that a call allows, those that exist for this problem."""
    short = problem.out_dtype in HALF + FP8
    steps: dict[Narrow, bool] = {
        "tf32": tf32 and problem.dtype in SINGLE,
        # No setting widens it: without fast accumulation, the short sum is only moved to fp32 more often.
        "fp8-accumulator": problem.dtype in FP8,
        "partials": (partials or accumulator) and short,
        "accumulator": accumulator and short,
        "bias": (bias or accumulator) and short and (problem.has_bias or problem.has_c),
    }
    return frozenset(step for step, allowed in steps.items() if allowed)
