"""What each of PyTorch's operators is meant to compute, as a function of its arguments that fp64 can run too."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from gemmrepro.errors import InputError
from gemmrepro.models.operators import kind_of, named_arguments
from gemmrepro.models.seen import Arguments, ModulePlace, SeenOperator
from gemmrepro.models.separation import distance
from gemmrepro.references.outputs import Named, named
from gemmrepro.references.rewrites import attention

_SOLVERS = {
    *("svd", "eig", "eigh", "eigvals", "qr", "geqrf", "lu", "ldl", "cholesky", "solve", "lstsq", "inv", "pinv", "det"),
    "slogdet",
    "matrix",
}
# PyTorch promises nothing of where its own 16-bit operators round.
_STEPS_OF_STOCK_OPERATORS = ("intermediates", "partials", "accumulator")
_FUSED_ADAMS = ("_fused_adam_", "_fused_adamw_")


def calls_to_judge(place: ModulePlace, func: Any, args: Any, kwargs: Arguments, out: Any) -> Iterator[SeenOperator]:
    """The arguments are as they were before the call. For an operator that returns nothing, `out` is what it wrote.

    An optimiser's operator takes all the weights at once, which would be too many to hold in fp64. So it is judged
    weight by weight. Raises an InputError that says why, if the call cannot be judged.
    """
    kind, aten = kind_of(func), torch.ops.aten

    def seen(func: Any, reference: Callable[..., Any], args: Any, kwargs: Arguments, out: Any) -> SeenOperator:
        outputs = _judged_outputs(func, out)
        is_on_gpu = any(x.is_cuda for x in outputs.values())
        return SeenOperator(place, kind.name, reference, args, kwargs, outputs, func, steps_of(kind.name, is_on_gpu))

    if kind.name in _FUSED_ADAMS:
        count = len(args[0])
        for index in range(count):
            after = [out[start + index] for start in (0, 2 * count, 3 * count)]  # the weight, and both averages
            own, formula = _at(index, args), partial(_adam, kind.name == "_fused_adamw_")
            # Some releases round the betas to fp32 before they take them from 1, which moves an average by 1e-5.
            rounded = kwargs | {name: float(np.float32(kwargs[name])) for name in ("beta1", "beta2")}
            given = min(kwargs, rounded, key=lambda each: distance(formula(*own, **each)[2], after[2]))
            yield seen(func, formula, own, given, after)
    elif kind.name.startswith("_foreach_"):
        functional = getattr(getattr(aten, kind.name.removesuffix("_")), func._overloadname, func)
        for index, each in enumerate(out):
            yield seen(functional, functional, _at(index, args), kwargs, [each])
    elif not func._schema.returns:
        raise InputError("it writes several tensors")
    elif kind.name == "native_dropout":
        masking = aten.native_dropout_backward.default
        yield seen(masking, masking, (args[0], out[1], dropout_scale(*args[1:])), {}, out[0])
    elif reference := reference_of(func, args, kwargs):
        yield seen(func, reference, args, kwargs, out)
    elif kind.has_products:
        raise InputError("it may draw random numbers")


def _at(index: int, args: Any) -> tuple[Any, ...]:
    return tuple(x[index : index + 1] if isinstance(x, list | tuple) else x for x in args)


def _judged_outputs(func: Any, out: Any) -> Named:
    """Those with floating-point values, apart from what an operator only keeps for its own backward pass."""
    kind = kind_of(func)
    if kind.is_fused_attention:
        out = out[:3] if kind.name.endswith("_backward") else out[:1]
    elif kind.name.endswith(("_norm", "_forward", "_ctc_loss")) and isinstance(out, tuple):
        out = out[:1]
    return floats_of(out)


def floats_of(out: Any) -> Named:
    return {name: x for name, x in named(out).items() if (x.is_floating_point() or x.is_complex()) and x.numel()}


def steps_of(name: str, is_on_gpu: bool) -> tuple[str, ...]:
    """The narrow steps that an operator of PyTorch's, or its compiled code, may take under the present settings."""
    # cuDNN's convolutions use TF32 by default, and fused attention in fp32 runs on the same tensor cores.
    has_tf32 = is_on_gpu and ("attention" in name or ("convolution" in name and _cudnn_has_tf32()))
    return (*_STEPS_OF_STOCK_OPERATORS, *["tf32"] * has_tf32)


def _cudnn_has_tf32() -> bool:
    """Reading `allow_tf32` may raise once the newer setting has been used."""
    cudnn: Any = torch.backends.cudnn
    return bool(cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32)


def dropout_scale(p: float, is_training: bool | None) -> float:
    return 1 if is_training is False or p == 1 else 1 / (1 - p)


def reference_of(func: Any, args: Any, kwargs: Arguments) -> Callable[..., Any] | None:
    """It takes the operator's arguments, and returns its first results. None if those are left to chance."""
    kind = kind_of(func)
    if kind.is_fused_attention:
        given = named_arguments(func, args, kwargs)
        if given.get("dropout_p") or given["query"].is_nested:
            return None
        return partial(_attention_backward if kind.name.endswith("_backward") else _attention, func)
    if kind.name == "cudnn_batch_norm":
        return _batch_norm
    if kind.name == "cudnn_batch_norm_backward":
        return _batch_norm_backward
    if kind.name == "_grouped_mm":
        return partial(_grouped_product, func)
    return None if kind.is_random else func


def why_unfit(func: Any, tensors: list[torch.Tensor], kwargs: Arguments) -> str:
    """Why a healthy call of this operator may lie far from its exact value, if it may."""
    name = kind_of(func).name
    if not _SOLVERS.isdisjoint(name.split("_")):
        return f"{name}, whose result need not be unique or well conditioned"
    is_told_to_round = kwargs.get("rounding_mode") or kwargs.get("decimals")
    takes_steps = name.startswith(("grid_sampler", "ldexp", "floor_divide")) or is_told_to_round
    if takes_steps and tensors[0].element_size() == 2:
        return f"{name}, which chooses by values that it has rounded to 16 bits"
    return ""


def _attention(func: Any, *args: Any, **kwargs: Any) -> tuple[torch.Tensor]:
    """The further results are in each kernel's own form, and only its backward pass reads them."""
    return (_attend(func, named_arguments(func, args, kwargs)),)


def _attention_backward(func: Any, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
    given = named_arguments(func, args, kwargs)
    leaves = {name: given[name].detach().requires_grad_() for name in ("query", "key", "value")}
    with torch.enable_grad():
        return torch.autograd.grad(_attend(func, given | leaves), list(leaves.values()), next(iter(given.values())))


def _attend(func: Any, given: Arguments) -> torch.Tensor:
    query, key, value, is_causal = given["query"], given["key"], given["value"], given["is_causal"]
    mask, is_grouped = given.get("attn_mask", given.get("attn_bias")), query.shape[-3] != key.shape[-3]
    queries, keys = query.shape[-2], key.shape[-2]
    if is_causal and queries != keys and "flash" in kind_of(func).name and query.is_cuda:
        # Only this kernel lines its mask up with the last key.
        mask, is_causal = query.new_ones((queries, keys), dtype=torch.bool).tril(keys - queries), False
    return attention(query, key, value, mask, 0.0, is_causal, scale=given["scale"], enable_gqa=is_grouped)


def _adam(is_decoupled: bool, *lists: list[torch.Tensor], **given: Any) -> list[torch.Tensor]:
    """As `torch.optim.Adam` documents it, with the step already counted. It gives the weight and both averages."""
    (weight,), (gradient,), (mean,), (square,), largest, (step,) = lists
    before = [weight, mean, square]
    if given.get("grad_scale") is not None:
        gradient = gradient / given["grad_scale"]
    gradient = -gradient if given["maximize"] else gradient
    if is_decoupled:
        weight = weight - given["lr"] * given["weight_decay"] * weight
    else:
        gradient = gradient + given["weight_decay"] * weight
    mean = given["beta1"] * mean + (1 - given["beta1"]) * gradient
    square = given["beta2"] * square + (1 - given["beta2"]) * gradient * gradient
    spread = (torch.maximum(square, *largest) if given["amsgrad"] else square) / (1 - given["beta2"] ** step)
    weight = weight - given["lr"] / (1 - given["beta1"] ** step) * mean / (spread.sqrt() + given["eps"])
    is_skipped = given.get("found_inf") is not None and bool(given["found_inf"])
    return before if is_skipped else [weight, mean, square]


def _grouped_product(func: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The groups divide the rows of a matrix on the left, the columns of one on the right, or the k of both."""
    a, b, ends, *_ = named_arguments(func, args, kwargs).values()
    if ends is None:
        return torch.bmm(a, b)
    groups = [slice(*bounds) for bounds in pairwise([0, *ends.tolist()])]
    if a.dim() == b.dim():
        return torch.stack([a[:, group] @ b[group] for group in groups])
    out: torch.Tensor = a.new_zeros(a.shape[-2], b.shape[-1])
    for number, group in enumerate(groups):
        if a.dim() == 2:
            out[group] = a[group] @ b[number]
        else:
            out[:, group] = a[number] @ b[:, group]
    return out


def _batch_norm(*args: Any) -> Any:
    return torch.ops.aten.native_batch_norm(*args)


def _batch_norm_backward(x: torch.Tensor, upstream: torch.Tensor, *others: Any) -> Any:
    *tensors, epsilon, _ = others
    return torch.ops.aten.native_batch_norm_backward(upstream, x, *tensors, True, epsilon, [True] * 3)
