"""Modules that compute `x @ weight.T + bias`, in one call or in several."""

from typing import Any

import torch
from torch.nn.utils.parametrize import is_parametrized

from gemmrepro.models.seen import Arguments

_ROWS_TO_TRY = 16


def is_stock(module: torch.nn.Module) -> bool:
    """A parametrized weight is computed anew whenever it is read, which may change the module's state."""
    return _has_stock_forward(module) and not is_parametrized(module)


def replaces_stock(module: torch.nn.Module) -> bool:
    """A linear layer with its own `forward`, and with no state beyond a weight and a bias to compute anything else."""
    if not isinstance(module, torch.nn.Linear) or _has_stock_forward(module):
        return False
    if module.state_dict().keys() - {"weight", "bias"}:
        return False
    return module.weight.is_floating_point() and module.weight.shape == (module.out_features, module.in_features)


def _has_stock_forward(module: torch.nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is torch.nn.Linear.forward


def holds_weights(module: torch.nn.Module) -> bool:
    """Whether it has a matrix of its own. PyTorch's own classes are known to use the dispatcher."""
    if type(module).__module__.startswith("torch.") or isinstance(module, torch.nn.Embedding):
        return False
    packed = [x for name, x in module.named_buffers(recurse=False) if "weight" in name]
    return any(x.dim() == 2 for x in [*module.parameters(recurse=False), *packed])


def operands_of(module: Any, x: torch.Tensor) -> Arguments:
    given = {"a": x, "b": module.weight.mT, "bias": getattr(module, "bias", None)}
    return {role: y for role, y in given.items() if y is not None}


def in_one_place(given: Arguments, out: torch.Tensor) -> tuple[Arguments, torch.Tensor]:
    """A module's own `forward` may fold its output's batches, or move tensors between the devices of a large model."""
    a, b = given["a"], given["b"]
    return given | {"a": a.to(b.device)}, out.to(b.device).reshape(*a.shape[:-1], b.shape[1])


def autocast_format(x: torch.Tensor) -> torch.dtype | None:
    if x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return None
    if x.dtype == torch.float64 or not x.is_floating_point():
        return None
    return torch.get_autocast_dtype(x.device.type)


def as_multiplied(given: Arguments, out: torch.Tensor, autocast: torch.dtype, own_kernel: bool) -> Arguments:
    """`F.linear` takes its operands after autocast's cast, but a module's own `forward` may turn autocast off."""
    cast = {role: x.to(autocast) for role, x in given.items()}
    if not own_kernel:
        return cast
    return min(cast, given, key=lambda operands: _distance(operands, out))


def fits(given: Arguments, out: torch.Tensor) -> bool:
    a, b = given["a"], given["b"]
    return bool(a.shape[-1:] == b.shape[:1] and out.numel() == a.shape[:-1].numel() * b.shape[1])


def _distance(given: Arguments, out: torch.Tensor) -> float:
    rows = given["a"][None].flatten(0, -2)[:_ROWS_TO_TRY]
    # fp32 is enough to see a cast to 16 bits, and Apple's GPUs have no fp64.
    product = rows.float() @ given["b"].float() + given.get("bias", 0)
    return float((product - out.flatten()[: product.numel()].view_as(product)).abs().nansum())
