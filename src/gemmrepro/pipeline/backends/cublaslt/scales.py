"""The scale tensors that cuBLASLt takes, from "Narrow Precision Data Types Usage" in its manual."""

from typing import NamedTuple

from gemmrepro.products.call import Problem
from gemmrepro.products.operands import SIDES, Side
from gemmrepro.products.simulation.architectures import FP8


class Scaling(NamedTuple):
    """One factor's scales. Its block is spelled as for `a`: rows, then columns of k."""

    dtype: str
    block: tuple[int, int] | None  # None: one scale for each row of `a` or column of `b`, or one for all


_PER_LINE = Scaling("fp32", None)
_VECTOR, _SQUARE = Scaling("fp32", (1, 128)), Scaling("fp32", (128, 128))
_MX, _NVFP4 = Scaling("e8m0", (1, 32)), Scaling("e4m3", (1, 16))

# The scalings of `a` and `b`: the input formats that they go with.
_PAIRS = {
    (_PER_LINE, _PER_LINE): FP8,
    (_VECTOR, _VECTOR): FP8,
    (_VECTOR, _SQUARE): FP8,
    (_SQUARE, _VECTOR): FP8,
    (_MX, _MX): FP8,
    (_NVFP4, _NVFP4): ("e2m1",),
}
# cublasLtMatmulMatrixScale_t, without its prefix.
_MODES = {
    _PER_LINE: "OUTER_VEC_32F",
    _VECTOR: "VEC128_32F",
    _SQUARE: "BLK128x128_32F",
    _MX: "VEC32_UE8M0",
    _NVFP4: "VEC16_UE4M3",
}
# As `Problem.parts` words them.
SCALE_TENSORS = ("scale_a per row", "scale_b per column", "scale_a per block", "scale_b per block")


def has_scale_tensors(problem: Problem) -> bool:
    return "scale_a" in problem.extras or "scale_b" in problem.extras


def scale_mode(problem: Problem, side: Side) -> str:
    """cuBLASLt's name for the way that this factor is scaled."""
    mode = _MODES.get(_scaling(problem, side))
    return f"CUBLASLT_MATMUL_MATRIX_SCALE_{mode}" if mode else "no mode"


def wrong_scale_tensors(problem: Problem) -> str | None:
    pair = _scaling(problem, "a"), _scaling(problem, "b")
    if any(problem.format_of(side) not in _PAIRS.get(pair, ()) for side in SIDES):
        return (
            "cuBLASLt scales fp8 by fp32 per row and column, by fp32 per 128 of k (in 128 x 128 blocks on one side "
            "at most), or by e8m0 per 32 of k; and it scales e2m1 by e4m3 per 16 of k"
        )
    if problem.out_dtype in FP8:
        return "with scales per row or block, cuBLASLt's output must have 16 bits or more"
    if problem.batch is not None:
        return "with scales per row or block, the cublaslt backend takes no batch"
    if _VECTOR in pair and (problem.m % 4 or problem.n % 4):
        return "with scales per 128 of k, cuBLASLt needs m and n to be multiples of 4"
    if problem.dtype == "e2m1" and any(_splits_a_byte(problem, side) for side in SIDES):
        return "cuBLASLt holds two e2m1 to a byte along k, so it needs a row-major `a`, a column-major `b`, and even k"
    return None


def _scaling(problem: Problem, side: Side) -> Scaling:
    scale = problem.extras.get(f"scale_{side}")
    if scale is None:
        return _PER_LINE  # the worker repeats a number for every line
    block = problem.block_a if side == "a" else problem.block_b
    if scale.per != "block" or block is None:
        return Scaling(scale.dtype, None)
    return Scaling(scale.dtype, block if side == "a" else (block[1], block[0]))


def _splits_a_byte(problem: Problem, side: Side) -> bool:
    storage = problem.storage_of(side)
    k_is_contiguous = storage.layout == ("row" if side == "a" else "column")
    return not k_is_contiguous or problem.k % 2 == 1 or (storage.stride or 0) % 2 == 1
