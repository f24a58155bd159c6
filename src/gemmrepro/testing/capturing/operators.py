"""PyTorch's product operators in our terms."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from gemmrepro.errors import InputError
from gemmrepro.testing.capturing import scaled

# A call's arguments by name, or the keywords that `gemmrepro.check` would take for it.
Arguments = dict[str, Any]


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
    "_scaled_mm": Operator(("a", "b"), scaled.by_shapes, "_scaled_mm"),
    "_scaled_mm_v2": Operator(("a", "b"), scaled.by_recipes, "scaled_mm"),
    "_scaled_grouped_mm": Operator(("a", "b"), scaled.grouped),
    "_scaled_grouped_mm_v2": Operator(("a", "b"), scaled.grouped),
}

# An operator with one of these words in its name computes products.
_PRODUCT_WORDS = {
    *("mm", "addmm", "addbmm", "bmm", "hspmm", "smm", "sspaddmm", "gemm", "matmul", "einsum", "tensordot", "dot"),
    *("linear", "bilinear", "trilinear", "inner", "cdist", "attention", "transformer", "rnn", "lstm", "gru"),
    *("convolution", "conv1d", "conv2d", "conv3d", "conv"),
    *("matrix", "cov", "corrcoef", "euclidean"),
}
# Unless it has one of these too: it then prepares weights, or adds up gates that other calls have computed.
_OTHER_WORDS = {"flatten", "thnn", "upsample", "search", "prepack"}
# PyTorch's own operators for profiling, communication and memory. Any other namespace's may hold a product.
_PLUMBING = {"prim", "prims", "profiler", "inductor", "streams", "fsdp", "c10d", "_c10d_functional", "_dtensor"}


class Kind(NamedTuple):
    name: str
    is_product: bool = False  # it is one of OPERATORS
    why_not_judged: str = ""  # for any other that has or may have products
    is_view: bool = False
    writes: bool = False

    @property
    def has_products(self) -> bool:
        return self.is_product or bool(self.why_not_judged)


@cache
def kind_of(func: Any) -> Kind:
    if isinstance(func, torch._ops.HigherOrderOperator):
        return Kind(func.__name__, why_not_judged=f"whatever runs inside {func.__name__}")
    name = func.overloadpacket.__name__
    kind = Kind(name, writes=func._schema.is_mutable)
    if func.namespace in _PLUMBING:
        return kind
    if func.namespace != "aten":
        name = f"{func.namespace}::{name}"
        return kind._replace(name=name, why_not_judged=f"whatever runs inside the custom operator {name}")
    if name in OPERATORS:
        return kind._replace(is_product=True)
    words = set(name.split("_"))
    if words & _PRODUCT_WORDS and not words & _OTHER_WORDS:
        return kind._replace(why_not_judged=f"{name} is not a plain product")
    # The schema of `to` says that it may return a view, but it is worth naming for the times that it rounds.
    return kind._replace(is_view=(func.is_view and name != "to") or name in ("_unsafe_view", "detach_"))


@cache
def is_composite(func: Any) -> bool:
    """Whether it only calls other operators."""
    if isinstance(func, torch._ops.HigherOrderOperator) or not torch._C._dispatch_has_kernel(func.name()):
        return False
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), torch._C.DispatchKey.CompositeImplicitAutograd)


def named_arguments(func: Any, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    """All of them, in the schema's order."""
    defaults = _defaults(func)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


@cache
def _defaults(func: Any) -> Arguments:
    return {each.name: each.default_value for each in func._schema.arguments}
