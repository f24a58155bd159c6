"""Which narrow steps the settings of NVIDIA's libraries and of PyTorch permit.

The backends hold a case's implementations to these promises, and `capture` holds a model's products to them.
"""

from collections.abc import Mapping
from typing import Any

from gemmrepro.judge.steps import Narrow
from gemmrepro.products.call import Problem
from gemmrepro.products.simulation.architectures import FP8

HALF = ("fp16", "bf16")
SINGLE = ("fp32", "complex64")
TORCH_FP8 = ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz")
INTEGER_WEIGHTS = ("int4", "uint4", "int8")
_SPARSE_CALLS = ("semi-structured", "sparse-addmm")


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


def torch_permits(problem: Problem, settings: Mapping[str, Any]) -> frozenset[Narrow] | None:
    """`settings` are the options of the `torch` backend. None means that PyTorch promises nothing for this call."""
    is_single, on_cpu = problem.dtype in SINGLE, settings["device"] == "cpu"
    may_cast = is_single and settings.get("float32_matmul_precision") == "medium"
    if not may_cast and (on_cpu or settings.get("call") in _SPARSE_CALLS):
        return None  # the other flags speak of dense CUDA products only
    may_round_partials = settings["reduced_precision_reduction"] and settings["split_k"]
    steps = narrow_steps(
        problem,
        tf32=uses_tf32(asks_for_tf32(settings), settings["env"]),
        partials=may_round_partials or problem.dtype in TORCH_FP8,
        accumulator=settings["fp16_accumulation"] and problem.dtype == "fp16",
        bias=True,  # PyTorch may add it in a second kernel, and no flag forbids that
    )
    if may_cast:
        steps |= {"cast-inputs"}
    if problem.b_dtype in INTEGER_WEIGHTS and problem.dtype not in TORCH_FP8 and not problem.groups_cut:
        steps |= {"dequantised"}  # the kernels for such weights convert them to the format of `a`
    # A CPU may be set to flush subnormal numbers, which no flag for products records.
    return steps | {"subnormals", "scalars"} if on_cpu else with_emulation(steps, problem, settings["env"])


def asks_for_tf32(settings: Mapping[str, Any]) -> bool:
    """The variable sets only the precision that a process starts with, so a later setting overrules it."""
    at_start = "high" if settings["env"].get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE") == "1" else "highest"
    precision = settings.get("float32_matmul_precision") or at_start
    return bool(settings["tf32"] or precision != "highest")
