"""What kind of operator PyTorch's dispatcher is calling, and with which arguments."""

from functools import cache
from typing import Any, NamedTuple, TypeVar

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
# These only copy values or make constants, or take no more than a shape from their arguments.
_COPIES = {
    *("clone", "copy", "cat", "stack", "index", "index_select", "gather", "embedding", "repeat", "flip", "roll"),
    *("constant_pad_nd", "slice_backward", "select_backward", "fill", "zero", "set", "resize", "lift_fresh_copy"),
    *("unsafe_split", "unsafe_split_with_sizes", "record_stream", "_local_scalar_dense", "_to_sparse"),
    *("_to_sparse_csr", "_to_sparse_csc", "_to_dense", "_sparse_coo_tensor_with_dims_and_tensors"),
}
_BACKENDS = ("CPU", "CUDA", "CompositeExplicitAutograd")
_SEQUENCES, _NESTS = (list, tuple), (list, tuple, dict)
_Leaf = TypeVar("_Leaf")


class OperatorKind(NamedTuple):
    name: str
    is_product: bool = False  # it is one of OPERATORS
    holds_products: bool = False  # it is another of PyTorch's that multiplies matrices, such as a convolution
    why_not_judged: str = ""  # for one that is not PyTorch's own, or that runs others
    is_view: bool = False
    writes: bool = False
    is_stock: bool = False  # it is one of PyTorch's own, on tensors
    computes: bool = False  # it does more than to copy values
    only_relabels: bool = False  # it changes a tensor's shape or strides in place, and none of its values
    is_elementwise: bool = False
    is_random: bool = False
    is_fused_attention: bool = False

    @property
    def has_products(self) -> bool:
        return self.is_product or self.holds_products or bool(self.why_not_judged)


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
    is_attention = name.startswith("_scaled_dot_product_") and "math" not in name
    is_factory = name.startswith("new_") or name.endswith("_like")
    kind = kind._replace(
        is_stock=True,
        computes=not (is_factory or name.removesuffix("_") in _COPIES or torch.Tag.inplace_view in func.tags),
        only_relabels=torch.Tag.inplace_view in func.tags,
        is_elementwise=torch.Tag.pointwise in func.tags or name.startswith(("_to_copy", "_foreach_")),
        is_random=torch.Tag.nondeterministic_seeded in func.tags and not is_attention,
        is_fused_attention=is_attention,
    )
    if name in OPERATORS:
        return kind._replace(is_product=True)
    words = set(name.split("_"))
    if words & _PRODUCT_WORDS and not words & _OTHER_WORDS:
        return kind._replace(holds_products=True)
    # The schema of `to` says that it may return a view, but it is worth naming for the times that it rounds.
    return kind._replace(is_view=(func.is_view and name != "to") or name in ("_unsafe_view", "detach_"))


@cache
def is_composite(func: Any) -> bool:
    """Whether it only calls other operators."""
    if isinstance(func, torch._ops.HigherOrderOperator) or not torch._C._dispatch_has_kernel(func.name()):
        return False
    has_kernel: Any = torch._C._dispatch_has_kernel_for_dispatch_key
    if not kind_of(func).has_products and any(has_kernel(func.name(), backend) for backend in _BACKENDS):
        return False
    return bool(has_kernel(func.name(), "CompositeImplicitAutograd"))


def leaves_in(nest: Any, kind: type[_Leaf]) -> list[_Leaf]:
    found = []
    for item in nest.values() if isinstance(nest, dict) else nest if isinstance(nest, _SEQUENCES) else [nest]:
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, _NESTS):
            found += leaves_in(item, kind)
    return found


def tensors_in(nest: Any) -> list[torch.Tensor]:
    return leaves_in(nest, torch.Tensor)


def written_by(func: Any, args: tuple[Any, ...], kwargs: Arguments) -> list[torch.Tensor]:
    """A batch normalisation updates its running statistics, although its schema does not say so."""
    kind = kind_of(func)
    is_batch_norm = kind.name in ("native_batch_norm", "cudnn_batch_norm")
    if (not kind.writes or kind.only_relabels) and not is_batch_norm:
        return []
    given = named_arguments(func, args, kwargs)
    if is_batch_norm:
        return tensors_in([given["running_mean"], given["running_var"]]) if given["training"] else []
    return tensors_in([given[x.name] for x in func._schema.arguments if x.alias_info and x.alias_info.is_write])


def named_arguments(func: Any, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    """All of them, in the schema's order."""
    defaults = _defaults(func)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


@cache
def _defaults(func: Any) -> Arguments:
    return {each.name: each.default_value for each in func._schema.arguments}
