"""Each operator in plain PyTorch, in its arguments' format. That is the eager kernel, and in fp32 the reference."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

Tensor = torch.Tensor

EPSILON = 1e-5


def visible(q: Tensor, k: Tensor, causal: bool, window: int) -> Tensor:
    """The last query lines up with the last key, and a window counts the query's own key."""
    queries, keys = q.shape[-2], k.shape[-2]
    behind = torch.arange(keys - queries, keys, device=q.device)[:, None] - torch.arange(keys, device=q.device)
    return (behind >= (0 if causal else -keys)) & (behind < (window or keys))


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int, cap: float) -> Tensor:
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if cap:
        scores = torch.tanh(scores / cap) * cap
    return scores.masked_fill(~visible(q, k, causal, window), -math.inf).softmax(-1) @ v


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPSILON) * weight


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return rms_norm(x - x.mean(-1, keepdim=True), weight) + bias


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.logsumexp(-1) - logits.gather(-1, targets[:, None])[:, 0]


def convolution(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.conv2d(x, weight, bias, padding=weight.shape[-1] // 2)


def mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return (functional.silu(x @ gate) * (x @ up)) @ down


OPERATORS: dict[str, Callable[..., Tensor]] = {
    each.__name__: each for each in (attention, rms_norm, layer_norm, softmax, cross_entropy, convolution, mlp)
}


def reference(operator: str, options: dict[str, Any]) -> Callable[..., Tensor]:
    def in_fp32(*arguments: Tensor) -> Tensor:
        wide = (each.float() if each.is_floating_point() else each for each in arguments)
        return OPERATORS[operator](*wide, **options).to(arguments[0].dtype)

    return in_fp32
