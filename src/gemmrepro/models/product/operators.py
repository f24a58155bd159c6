"""PyTorch's product operators in our terms."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from gemmrepro.errors import InputError
from gemmrepro.models.seen import Arguments

# By the name of a `ScalingType`: how many lines, and how many k, share a scale.
_BLOCKS = {
    "BlockWise1x16": (1, 16),
    "BlockWise1x32": (1, 32),
    "BlockWise1x128": (1, 128),
    "BlockWise128x128": (128, 128),
}


def _plain(given: Arguments, arguments: Arguments) -> Arguments:
    return given


def _conjugated(given: Arguments, arguments: Arguments) -> Arguments:
    return given | {"a": given["a"].conj_physical()}


def _with_addend(given: Arguments, arguments: Arguments) -> Arguments:
    alpha, beta, c = arguments["alpha"], arguments["beta"], given.pop("c")
    if given["b"].dim() == 1:
        c = c.unsqueeze(-1)
    if beta == 1 and c.shape == given["b"].shape[-1:]:
        given["bias"] = c
    elif beta != 0:
        given |= {"c": c, "beta": beta}
    return given | {"alpha": None if alpha == 1 else alpha}


def _with_activation(given: Arguments, arguments: Arguments) -> Arguments:
    gelu = "gelu-tanh" if given["a"].is_cuda else "gelu"  # cuBLASLt has only that form
    return _with_addend(given, arguments) | {"activation": gelu if arguments["use_gelu"] else "relu"}


def _int4(given: Arguments, arguments: Arguments) -> Arguments:
    if torch.version.hip or not given["a"].is_cuda:
        raise InputError("int4 weights in another layout than CUDA's")
    return given | {"scales_and_zeros": arguments["qScaleAndZeros"], "packing": "torch-int4"}


def _int4_on_cpu(given: Arguments, arguments: Arguments) -> Arguments:
    """The layout depends on the processor, so it is learnt from PyTorch's own packer.

    Packing each hexadecimal digit of the weights' places in turn shows which place every nibble came from.
    """

    def nibbles(packed: torch.Tensor) -> torch.Tensor:
        return torch.stack([packed & 15, packed >> 4], dim=-1).flatten()

    packed = given["weight"]
    places = torch.arange(2 * packed.numel(), dtype=torch.int32).reshape(len(packed), -1)
    origins = torch.zeros(places.numel(), dtype=torch.int64)
    for shift in range(0, places.numel().bit_length(), 4):
        digits = torch.ops.aten._convert_weight_to_int4pack_for_cpu(places >> shift & 15, 1)
        origins |= nibbles(digits).long() << shift
    codes = torch.empty(places.numel(), dtype=torch.uint8).scatter_(0, origins, nibbles(packed))
    pairs = (codes[::2] << 4 | codes[1::2]).reshape(packed.shape)
    return given | {"weight": pairs, "scales_and_zeros": arguments["qScaleAndZeros"], "packing": "torch-int4"}


def _scaled_by_shapes(given: Arguments, arguments: Arguments) -> Arguments:
    """`torch._scaled_mm`. Its fp32 scales lie as their matrices do, and NVIDIA takes those of one byte swizzled."""
    _refuse_scaled_result(arguments)
    given |= {name: arguments[name] for name in ("scale_a", "scale_b", "bias")}
    if given["scale_a"].element_size() > 1:
        return given
    if not given["a"].is_cuda or torch.version.hip:
        raise InputError("block scales in another layout than CUDA's")
    return given | {"swizzled": True}


def _scaled_by_recipes(given: Arguments, arguments: Arguments) -> Arguments:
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


def _scaled_in_groups(given: Arguments, arguments: Arguments) -> Arguments:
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


class Operator(NamedTuple):
    roles: tuple[str, ...]  # of its leading arguments
    complete: Callable[[Arguments, Arguments], Arguments] = _plain  # adds what its other arguments say
    backend_call: str | None = None  # where the `torch` backend would not choose it by itself


_ADDING = ("addmm", "addmm_", "baddbmm", "baddbmm_", "addmv", "addmv_", "_sparse_addmm")
OPERATORS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "_int_mm"), Operator(("a", "b"))),
    **dict.fromkeys(_ADDING, Operator(("c", "a", "b"), _with_addend)),
    "vdot": Operator(("a", "b"), _conjugated),
    "linear": Operator(("a", "weight", "bias")),  # only with `out=`; otherwise it calls the others
    "_addmm_activation": Operator(("c", "a", "b"), _with_activation),
    "_grouped_mm": Operator(("a", "b", "group_ends", "bias")),
    "_weight_int8pack_mm": Operator(("a", "weight", "weight_scale")),
    "_weight_int4pack_mm": Operator(("a", "weight"), _int4),
    "_weight_int4pack_mm_for_cpu": Operator(("a", "weight"), _int4_on_cpu),
    "_scaled_mm": Operator(("a", "b"), _scaled_by_shapes, "_scaled_mm"),
    "_scaled_mm_v2": Operator(("a", "b"), _scaled_by_recipes, "scaled_mm"),
    "_scaled_grouped_mm": Operator(("a", "b"), _scaled_in_groups),
    "_scaled_grouped_mm_v2": Operator(("a", "b"), _scaled_in_groups),
}
