"""What kind of operator PyTorch's dispatcher is calling, and with which arguments."""

from functools import cache
from typing import Any, NamedTuple

import torch

from gemmrepro.models.product.operators import OPERATORS
from gemmrepro.models.seen import Arguments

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


class OperatorKind(NamedTuple):
    name: str
    is_product: bool = False  # it is one of OPERATORS
    why_not_judged: str = ""  # for any other that has or may have products
    is_view: bool = False
    writes: bool = False

    @property
    def has_products(self) -> bool:
        return self.is_product or bool(self.why_not_judged)


@cache
def kind_of(func: Any) -> OperatorKind:
    if isinstance(func, torch._ops.HigherOrderOperator):
        return OperatorKind(func.__name__, why_not_judged=f"whatever runs inside {func.__name__}")
    name = func.overloadpacket.__name__
    kind = OperatorKind(name, writes=func._schema.is_mutable)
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
