"""The table of PyTorch's calls: what each can be asked for. torch_calls.py makes them."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from gemmrepro.core.formats import FORMATS
from gemmrepro.pipeline.backends.limits import Formats, beyond
from gemmrepro.products.call import Problem
from gemmrepro.products.promises import HALF, INTEGER_WEIGHTS, TORCH_FP8


class TorchCall(NamedTuple):
    function: str  # in torch_calls.py
    formats: Formats
    takes: tuple[str, ...] = ()  # of `Problem.parts`
    options: tuple[str, ...] = ()  # those of the backend's that the function takes
    obstacle: Callable[[Problem, str], str | None] = lambda problem, device: None  # whatever else rules it out


def _linear(problem: Problem, device: str) -> str | None:
    return "takes one weight for all batches" if problem.batch is not None and not problem.shared_b else None


def _semi_structured(problem: Problem, device: str) -> str | None:
    return None if problem.two_of_four else "needs an `a` that is 2:4 sparse"


def _activation(problem: Problem, device: str) -> str | None:
    gelu = "gelu-tanh" if device == "cuda" else "gelu"
    return None if problem.activation in ("relu", gelu) else f"needs the activation relu or, on this device, {gelu}"


def _scaled(problem: Problem, device: str) -> str | None:
    if problem.format_of("b") not in TORCH_FP8:
        return "takes an fp8 `b`"
    scales = [problem.extras.get(name) for name in ("scale_a", "scale_b")]
    if any(scale and scale.dtype != "fp32" for scale in scales):
        return "takes fp32 scales here"
    forms = [scale.per if scale else "tensor" for scale in scales]
    if forms not in (["tensor", "tensor"], ["row", "column"], ["block", "block"]):
        return "takes both scales per tensor, per row and column, or per block"
    blocks = (problem.block_a, problem.block_b)
    if forms[0] == "block" and blocks not in (((1, 128), (128, 128)), ((1, 128), (128, 1)), ((128, 128), (128, 1))):
        return "takes blocks of 128 k, with one line of a or b in each, or 128 lines on one side"
    return None


def _grouped(problem: Problem, device: str) -> str | None:
    if problem.group_ends is None:
        return "needs `group_ends`"
    # The kernel asserts this, which would end the worker. It applies where the cut runs through a line in memory.
    along_lines = {"m" if problem.a.layout == "column" else "k", "k" if problem.b.layout == "column" else "n", "n"}
    sizes = [end - start for start, end in pairwise([0, *problem.group_ends[:-1]])]
    misaligned = any(size * FORMATS[problem.dtype].itemsize % 16 for size in sizes)
    if device == "cuda" and problem.groups_cut in along_lines and misaligned:
        return "needs each of these groups to start at a multiple of 16 bytes"
    return None


def _int8_weight(problem: Problem, device: str) -> str | None:
    if problem.format_of("b") != "int8" or problem.b.layout != "column":
        return "takes an int8 `b` whose layout is column"
    if not problem.has("scale_b") or problem.format_of("scale_b") != problem.dtype:
        return f"needs a {problem.dtype} `scale_b` per column"
    return None


def _int4_weight(problem: Problem, device: str) -> str | None:
    if (problem.format_of("b"), problem.number("zero_b")) not in (("uint4", 8), ("int4", 0)):
        return "takes a uint4 `b` with `zero_b: 8`, or an int4 `b`"
    if problem.block_b not in [(size, 1) for size in (32, 64, 128, 256)] or problem.k % problem.block_b[0]:
        return "takes blocks of 32, 64, 128 or 256 k in one column, which divide K"
    if not problem.has("scale_b") or any(extra.dtype != problem.dtype for extra in problem.extras.values()):
        return f"needs `scale_b`, and any `shift_b`, in {problem.dtype}"
    return None


_FLOATS = {name: (name,) for name in ("fp64", "fp32", *HALF)}
_COMPLEX = {name: (name,) for name in ("complex64", "complex128")}
_INTEGERS = {name: (name,) for name in ("int8", "uint8", "int16", "int32", "int64")}
_WIDENING = _FLOATS | _COMPLEX | {name: (name, "fp32") for name in HALF}
_UP_TO_FP32 = {name: (name,) for name in ("fp32", *HALF)}
_FROM_FP8 = {name: (*HALF, "fp32", name) for name in TORCH_FP8}

_ADDED = ("alpha", "c", "bias")
_GROUPS = ("groups along m", "groups along n", "groups along k")
_SCALES = (
    *("scale_a", "scale_a per tensor", "scale_a per row", "scale_a per block"),
    *("scale_b", "scale_b per tensor", "scale_b per column", "scale_b per block"),
)
_SCALED = TorchCall("call_scaled_mm", _FROM_FP8, ("bias", "mixed formats", *_SCALES), ("fast_accumulation",), _scaled)

CALLS = {
    "matmul": TorchCall("call_matmul", _WIDENING | _INTEGERS, ("batch",)),
    "linear": TorchCall("call_linear", _FLOATS | _COMPLEX, ("bias", "batch"), obstacle=_linear),
    "addmm": TorchCall("call_addmm", _WIDENING, (*_ADDED, "batch", "alpha per tensor", "beta per tensor")),
    "_addmm_activation": TorchCall(
        "call_addmm_activation", _FLOATS, (*_ADDED, "relu", "gelu", "gelu-tanh"), obstacle=_activation
    ),
    "_int_mm": TorchCall("call_int_mm", {"int8": ("int32",)}),
    "_scaled_mm": _SCALED._replace(function="call_private_scaled_mm"),
    "scaled_mm": _SCALED,
    "grouped_mm": TorchCall("call_grouped_mm", _UP_TO_FP32, _GROUPS, obstacle=_grouped),
    "_weight_int8pack_mm": TorchCall(
        "call_weight_int8pack_mm",
        _UP_TO_FP32,
        ("mixed formats", "scale_b per column"),
        obstacle=_int8_weight,
    ),
    "_weight_int4pack_mm": TorchCall(
        "call_weight_int4pack_mm",
        _UP_TO_FP32,
        ("mixed formats", "zero_b", "scale_b per block", "shift_b per block"),
        obstacle=_int4_weight,
    ),
    "semi-structured": TorchCall("call_semi_structured", {name: (name,) for name in HALF}, obstacle=_semi_structured),
    "sparse-addmm": TorchCall("call_sparse_addmm", _FLOATS, ("alpha", "c"), ("sparse_layout",)),
}


def default_call(problem: Problem) -> str:
    """The plainest call that fits."""
    if problem.groups_cut:
        return "grouped_mm"
    if problem.dtype in TORCH_FP8:
        return "scaled_mm" if problem.block_b else "_scaled_mm"
    if problem.b_dtype in INTEGER_WEIGHTS:
        return "_weight_int8pack_mm" if problem.b_dtype == "int8" else "_weight_int4pack_mm"
    if (problem.dtype, problem.out_dtype) == ("int8", "int32"):
        return "_int_mm"
    if problem.activation:
        return "_addmm_activation"
    used, one_b = problem.parts() - {"batch"}, problem.batch is None or problem.shared_b
    if used == {"bias"} and one_b and problem.dtype == problem.out_dtype:
        return "linear"
    return "addmm" if used else "matmul"


def why_unsupported(name: str, problem: Problem, device: str) -> str | None:
    call = CALLS[name]
    if problem.has_bias and problem.has_c:
        return "no PyTorch product adds both c and a bias"
    if reason := beyond(f"torch's {name}", problem, call.formats, *call.takes):
        return reason
    obstacle = call.obstacle(problem, device)
    return obstacle and f"{name} {obstacle}"
