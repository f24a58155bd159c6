"""The scales of PyTorch's fp8 and fp4 products, which each generation of the operator takes in its own way."""

from typing import Any

import torch

from gemmrepro.errors import InputError

Arguments = dict[str, Any]

# By the name of a `ScalingType`: how many lines, and how many k, share a scale.
_BLOCKS = {
    "BlockWise1x16": (1, 16),
    "BlockWise1x32": (1, 32),
    "BlockWise1x128": (1, 128),
    "BlockWise128x128": (128, 128),
}


def by_shapes(given: Arguments, arguments: Arguments) -> Arguments:
    """`torch._scaled_mm`. Its fp32 scales lie as their matrices do, and NVIDIA takes those of one byte swizzled."""
    _refuse_scaled_result(arguments)
    given |= {name: arguments[name] for name in ("scale_a", "scale_b", "bias")}
    if given["scale_a"].element_size() > 1:
        return given
    if not given["a"].is_cuda or torch.version.hip:
        raise InputError("block scales in another layout than CUDA's")
    return given | {"swizzled": True}


def by_recipes(given: Arguments, arguments: Arguments) -> Arguments:
    """`F.scaled_mm`, which names each side's kind of scale. NVFP4 has a second one for the whole tensor."""
    if list(arguments["contraction_dim"]) not in ([], [1, 0]):
        raise InputError("a product over other dimensions than the usual")
    given["bias"] = arguments["bias"]
    for side in "ab":
        scale, *whole = arguments[f"scale_{side}"]
        for factor in whole:
            given["alpha"] = given.get("alpha", 1.0) * factor.item()
        recipe = torch.nn.functional.ScalingType(arguments[f"recipe_{side}"][0]).name
        if recipe in _BLOCKS:
            lines, length = _BLOCKS[recipe]
            given[f"block_{side}"] = (lines, length) if side == "a" else (length, lines)
            if any(arguments[f"swizzle_{side}"]):
                given["swizzled"] = True
            else:
                scale = _as_its_matrix_lies(scale, given[side], side, lines)
        given[f"scale_{side}"] = scale
    return given


def _as_its_matrix_lies(scale: torch.Tensor, matrix: torch.Tensor, side: str, lines: int) -> torch.Tensor:
    """On either side, scales of single lines have k along their columns, and those of squares along their rows."""
    by_line = scale.reshape(matrix.shape[0 if side == "a" else 1], -1) if lines == 1 else scale.T
    return by_line if side == "a" else by_line.T


def grouped(given: Arguments, arguments: Arguments) -> Arguments:
    """One scale per row of `a` and column of `b`. Where k is cut, each group has a whole set."""
    _refuse_scaled_result(arguments)
    scale_a, scale_b = (x[0] if isinstance(x, list) else x for x in (arguments["scale_a"], arguments["scale_b"]))
    if scale_a.dtype != torch.float32:
        raise InputError("grouped block scales")
    a, b = given["a"], given["b"]
    scale_a, scale_b = scale_a.reshape(-1, a.shape[-2], 1), scale_b.reshape(-1, 1, b.shape[-1])
    if a.dim() != b.dim():
        scale_a, scale_b = (scale_a[0], scale_b) if a.dim() == 2 else (scale_a, scale_b[0])
    return given | {"scale_a": scale_a, "scale_b": scale_b, "group_ends": arguments["offs"], "bias": arguments["bias"]}


def _refuse_scaled_result(arguments: Arguments) -> None:
    if arguments.get("scale_result") is not None:
        raise InputError("a scaled fp8 result, which devices define differently")
