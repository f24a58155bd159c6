"""What kind of step each of PyTorch's operators is. One that is not listed computes in fp32, as most do."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from gemmrepro.references.graph import Node, name_of_op


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ALLOCATIONS = _names("empty empty_like new_empty empty_strided new_empty_strided")  # of memory that nothing has written
VIEWS = _names(
    "alias detach view _unsafe_view reshape expand permute transpose t squeeze unsqueeze select slice narrow diagonal "
    "unfold view_as_real view_as_complex _conj _neg_view"
)
# These only rearrange one tensor, so they can be looked through.
REARRANGING = VIEWS | _names("given widened cast clone moved_to")
# Each element of their result is an element of an input, its negative, or a constant. So they cannot round.
MOVES = REARRANGING | _names(
    "getitem cat stack index index_select gather embedding take masked_fill masked_scatter where flip roll repeat tril "
    "triu constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d "
    "replication_pad3d im2col slice_scatter select_scatter slice_backward select_backward index_copy index_fill "
    "written_at diag_embed pixel_shuffle pixel_unshuffle neg abs sign sgn relu threshold_backward hardtanh "
    "hardtanh_backward clamp clamp_min clamp_max maximum minimum amax amin aminmax max min cummax cummin topk sort "
    "kthvalue median max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d nan_to_num floor ceil trunc "
    "round full reinterpreted at_strides"
)

# For each product, the places of the arguments that it multiplies.
PRODUCTS = {
    "mm": (0, 1),
    "bmm": (0, 1),
    "mv": (0, 1),
    "dot": (0, 1),
    "addmm": (1, 2),
    "baddbmm": (1, 2),
    "addmv": (1, 2),
    "convolution": (0, 1),
    "convolution_backward": (0, 1, 2),
}
# These add along the axis that one of their arguments names, and keep the shape.
ALONG_AXIS = {
    "_softmax": 1,
    "_safe_softmax": 1,
    "_log_softmax": 1,
    "_softmax_backward_data": 2,
    "_log_softmax_backward_data": 2,
    "cumsum": 1,
    "cumprod": 1,
    "logcumsumexp": 1,
}
# On a GPU these keep their running sums in their tensors' format, also if that has 16 bits.
NARROW_SUMS = _names(
    "cumsum cumprod logcumsumexp reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward "
    "replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward"
)
# These drop the axes that their second argument names, unless they are told to keep them.
REDUCTIONS = _names("sum mean amax amin max min argmax argmin any all logsumexp prod var std var_mean")
SOFTMAXES = _names("_softmax _safe_softmax")
EXPONENTIALS = SOFTMAXES | _names("exp exp2")

# Kernels build these from approximate exponentials, or from differences such as 1 + erf(x). So they err by some
# roundings of 1, or of their first argument, also where the result is far smaller than that.
ERRS_LIKE_ONE = _names("tanh erf log log2 log1p expm1 sin cos softplus log_sigmoid_forward _log_softmax logsumexp elu")
ERRS_LIKE_ARGUMENT = _names(
    "gelu mish gelu_backward mish_backward silu_backward tanh_backward sigmoid_backward softplus_backward elu_backward"
)
APPROXIMATED = ERRS_LIKE_ONE | ERRS_LIKE_ARGUMENT

# These pass a value's noise on one side of a threshold, and none on the other.
KINKS = _names("relu clamp clamp_min clamp_max hardtanh maximum minimum")

# A small change in these arguments can change the result by a whole step.
CHOICES = {
    **dict.fromkeys(_names("gt ge lt le"), (0, 1)),
    **dict.fromkeys(_names("floor ceil trunc round sign sgn to_integers"), (0,)),
    **dict.fromkeys(_names("threshold_backward hardtanh_backward leaky_relu_backward"), (1,)),
}
# These give the places of the largest or smallest elements. Among equal ones a kernel may take any.
RANKINGS = _names("topk sort argmax argmin max min max_pool2d_with_indices max_pool3d_with_indices")

# Each of these is one operation, so a kernel has nothing to round inside it. Any other may be several.
_SINGLE = SOFTMAXES | _names(
    "add sub rsub mul div reciprocal sqrt exp exp2 log log2 tanh erf sin cos sum mm bmm mv dot "
    "convolution convolution_backward"
)
# These may be several operations, but none of those has a constant, whose rounding would move every element alike.
WITHOUT_CONSTANTS = _names(
    "pow rsqrt sigmoid silu sigmoid_backward silu_backward tanh_backward cumsum cumprod logsumexp logcumsumexp"
)
_OWN_POINTWISE = _names(
    "widened cast moved_to to_integers from_whole masked_fill where clone zeros_like "
    "scaled_unless_masked squared_over jittered signed quantised rounded blurred subtracted "
    "stretched with_slope shifted"
)


@cache
def is_pointwise(op: Callable[..., Any]) -> bool:
    return torch.Tag.pointwise in getattr(op, "tags", ()) or name_of_op(op) in _OWN_POINTWISE


def computes(node: Node) -> bool:
    """Whether it is arithmetic on floating-point numbers, which a kernel has to round."""
    kind = node.kind
    if kind in ("index_put", "scatter"):  # unless they add
        return node.is_float and (node.args[-1] is True or "reduce" in node.kwargs)
    return node.is_float and kind not in MOVES


def is_compound(node: Node) -> bool:
    """Whether it may have intermediate values, which a kernel could round."""
    return computes(node) and (node.kind not in _SINGLE or bool(node.kwargs.get("alpha")))


def gives_several(node: Node) -> bool:
    """Such a node's value is a tuple, which only `getitem` takes."""
    schema = getattr(node.op, "_schema", None)
    return schema is not None and len(schema.returns) > 1


def terms(node: Node) -> int:
    """How many terms it adds for one element of its result. For an operator that is not listed, this is a guess."""
    kind = node.kind
    if is_pointwise(node.op) or not node.inputs or not node.size:
        return 1
    if kind == "convolution":
        weight, is_transposed, groups = node.args[1].shape, node.args[6], node.args[8]
        return int(math.prod(weight[2:]) * (weight[0] // groups if is_transposed else weight[1]))
    if kind == "convolution_backward":  # the longer of the sums for the input's and the weight's gradients
        upstream, weight = node.args[0].shape, node.args[2].shape
        return int(max(upstream[0] * math.prod(upstream[2:]), upstream[1] * math.prod(weight[2:])))
    if kind in PRODUCTS:
        return int(node.args[PRODUCTS[kind][0]].shape[-1])
    if kind in ALONG_AXIS:
        return int(node.shape[node.args[ALONG_AXIS[kind]]]) if node.shape else 1
    shrinks_by = max(each.size for each in node.inputs) // node.size
    if kind in REDUCTIONS or shrinks_by > 1:
        return max(shrinks_by, 1)
    return node.shape[-1] if node.shape else 1


def reduced_axes(node: Node) -> tuple[int, ...]:
    """Of a reduction's input, in order. A reduction that names none takes them all."""
    rank = len(node.inputs[0].shape)
    axes = node.args[1] if len(node.args) > 1 else None
    named = [axes] if isinstance(axes, int) else axes or range(rank)
    return tuple(sorted(axis % rank for axis in named)) if rank else ()


def source(node: Node) -> Node:
    """The node that made the values, before they were rearranged."""
    while node.kind in REARRANGING and node.inputs:
        node = node.inputs[0]
    return node


@cache
def significant_bits(dtype: torch.dtype) -> int:
    if dtype.is_floating_point or dtype.is_complex:
        return 1 - round(math.log2(torch.finfo(dtype).eps))
    return 1 if dtype == torch.bool else 8 * dtype.itemsize
