"""Turns a call that the reference made into a node, which gives the same result with nothing rounded."""

import math
from collections.abc import Callable
from typing import Any

import torch

from gemmrepro.references.graph import Node, cast, steps_to, wide_dtype, widened
from gemmrepro.references.operators import ALLOCATIONS, MOVES, computes, is_pointwise, significant_bits
from gemmrepro.references.playing import Unfollowed

aten = torch.ops.aten
Tensor = torch.Tensor

_FP32_BITS = 24
_ALL_BITS = 53
# What each operator fills a new tensor with. Memory that nothing writes is NaN, so that reading it shows.
_FILLS = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    **dict.fromkeys(ALLOCATIONS, math.nan),
}

ExactCall = tuple[Any, list[Any], dict[str, Any]]


def exact_node(op: Any, args: list[Any], kwargs: dict[str, Any], result: Tensor) -> Node:
    """The arguments have nodes for tensors. `result` is what the reference got."""
    special = _SPECIAL.get(op.__name__.partition(".")[0])
    call = special(op, args, kwargs, result) if special else _in_fp64(op, args, kwargs, result)
    node = Node(*call, result.shape, result.dtype)
    note_rounding(node, _bits_before_rounding(node))
    return node


def note_rounding(node: Node, bits: int) -> None:
    """`bits` is how many the value needs before the reference puts it in its own format."""
    own = significant_bits(node.dtype)
    node.bits, node.rounds = min(bits, own), own < min(bits, _FP32_BITS) and node.is_float


def _bits_before_rounding(node: Node) -> int:
    if node.kind == "full":
        return 1 if node.args[1] in (0, 1, math.inf, -math.inf) else _ALL_BITS
    if node.kind in ("mul", "div") and type(node.args[1]) in (int, float):
        is_exact = abs(math.frexp(node.args[1])[0]) == 0.5  # a power of two
    else:
        is_exact = node.is_float and not computes(node)
    if not is_exact or not node.inputs:
        return _ALL_BITS
    # The values come from the inputs that are floats, if there are any. The others say where.
    return max([each.bits for each in node.inputs if each.is_float] or [each.bits for each in node.inputs])


def is_as_given(node: Node) -> bool:
    """Whether its values are those of the arguments, at most moved."""
    return not any(computes(each) or each.rounds for each in steps_to([node]))


def _in_fp64(op: Any, args: list[Any], kwargs: dict[str, Any], result: Tensor) -> ExactCall:
    if result.is_floating_point() and not any(type(each) is Node and each.is_float for each in args):
        if any(each.name == "dtype" and each.kwarg_only for each in op._schema.arguments):
            kwargs = kwargs | {"dtype": result.dtype}
        elif is_pointwise(op):  # arithmetic on integers that gives floats, as `arange(n) / n` does
            args = [args[0], *map(_as_float, args[1:])] if op is aten.where.self else list(map(_as_float, args))
    if kwargs.get("dtype"):
        kwargs = kwargs | {"dtype": wide_dtype(kwargs["dtype"])}
    return op, [wide_dtype(each) if type(each) is torch.dtype else each for each in args], kwargs


def _as_float(argument: Any) -> Any:
    if type(argument) is not Node:
        return argument
    wide = Node(moved_to, (argument, torch.float64, None), {}, argument.shape, torch.float32)
    wide.bits = argument.bits
    return wide


def _view(op: Any, args: list[Any], kwargs: dict[str, Any], result: Tensor) -> ExactCall:
    """The graph's tensors need not have the reference's strides."""
    if op is not aten.view.dtype:
        return aten.reshape.default, [args[0], list(result.shape)], {}
    if args[0].is_float and not is_as_given(args[0]):
        raise Unfollowed(str(op), "reads-bits")
    return reinterpreted, [args[0], args[0].dtype, result.dtype], {}


def _filled(op: Any, args: list[Any], kwargs: dict[str, Any], result: Tensor) -> ExactCall:
    """A tensor that is made like another does not depend on its values."""
    fill = _FILLS.get(op.__name__.partition(".")[0], args[-1])
    if type(fill) is Node:
        return _copied(op, args, kwargs, result)
    if fill is math.nan and not result.is_floating_point():
        fill = 0
    return aten.full.default, [list(result.shape), fill], {"dtype": wide_dtype(result.dtype), "device": result.device}


def _copied(op: Any, args: list[Any], kwargs: dict[str, Any], result: Tensor) -> ExactCall:
    spread = Node(aten.expand.default, (args[1], list(result.shape)), {}, result.shape, args[1].dtype)
    spread.bits = args[1].bits
    return _converted(op, [spread], {"device": result.device}, result)


def _converted(op: Any, args: list[Any], kwargs: dict[str, Any], result: Tensor) -> ExactCall:
    node, dtype = args[0], wide_dtype(result.dtype)
    if type(node) is not Node:  # under vmap, PyTorch casts Python's numbers too
        return _filled(op, args, kwargs, result)
    if node.is_float and not (result.is_floating_point() or result.is_complex()):
        return (from_whole if _is_whole(node) else to_integers), [node, dtype, result.device], {}
    if dtype == wide_dtype(node.dtype) and "device" not in kwargs:
        return cast, [node], {}
    return moved_to, [node, dtype, result.device], {}


def _is_whole(value: Any) -> bool:
    """Whether it is a whole number by its making, as a code plus a zero point is. No rounding changes it then."""
    if type(value) is not Node:
        return type(value) is not float or value.is_integer()
    if not value.is_float or value.kind in ("round", "floor", "ceil", "trunc"):
        return True
    is_closed = value.kind in ("add", "sub", "mul") or (value.kind in MOVES and bool(value.inputs))
    return is_closed and all(map(_is_whole, {*value.inputs, *(each for each in value.args if type(each) is float)}))


def _softmax(op: Any, args: list[Any], kwargs: dict[str, Any], result: Tensor) -> ExactCall:
    return op, [*args[:2], False], {}  # the last argument asks for fp32 from fp16


_SPECIAL: dict[str, Callable[[Any, list[Any], dict[str, Any], Tensor], ExactCall]] = {
    **dict.fromkeys(("view", "_unsafe_view", "_reshape_alias"), _view),
    **dict.fromkeys((*_FILLS, "full", "full_like", "new_full", "fill", "scalar_tensor"), _filled),
    **dict.fromkeys(("_softmax", "_log_softmax"), _softmax),
    "copy": _copied,
    "_to_copy": _converted,
    "at_strides": lambda op, args, kwargs, result: (op, args, kwargs),
}


# ---- The operators of our own that those need


def moved_to(tensor: Tensor, dtype: torch.dtype, device: torch.device | None) -> Tensor:
    return tensor.to(device, dtype)


def to_integers(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    return tensor.to(device, dtype)


def from_whole(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    return tensor.round().to(device, dtype)


def at_strides(tensor: Tensor, shape: list[int], strides: list[int], offset: int) -> Tensor:
    places = torch.arange(tensor.numel(), device=tensor.device).as_strided(shape, strides, offset)
    return tensor.flatten()[places]


def reinterpreted(tensor: Tensor, held_as: torch.dtype, read_as: torch.dtype) -> Tensor:
    return widened(tensor.to(held_as).contiguous().view(read_as))
