"""Fused operators written as their parts, so that a kernel can be simulated and questioned between those."""

import math
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import torch

aten = torch.ops.aten


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """`scaled_dot_product_attention`, as PyTorch documents it.

    Its own math backend scales the queries and the keys before it multiplies them, which would permit rounding both.
    """
    if torch.is_autocast_enabled(device := query.device.type) and query.dtype != torch.float64:
        query, key, value = (each.to(torch.get_autocast_dtype(device)) for each in (query, key, value))
        with torch.autocast(device, enabled=False):
            return attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    key, value = _wide(key), _wide(value)
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = _wide(query) @ key.mT * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if is_causal:
        is_later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(is_later, -math.inf)
    if attn_mask is None:
        weights = scores.softmax(-1)
    else:  # a query that sees no key gets zeros
        is_boolean = attn_mask.dtype == torch.bool
        weights = aten._safe_softmax(scores.where(attn_mask, -math.inf) if is_boolean else scores + attn_mask, -1)
    if dropout_p:
        weights = torch.dropout(weights, dropout_p, True)
    return (weights @ value).to(query.dtype)


def flex_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *others: Any) -> tuple[Any, ...]:
    """By PyTorch's own plain version, which autograd can follow. It returns the output, and then the LSE."""
    from torch._higher_order_ops.flex_attention import math_attention

    out, *statistics = math_attention(_wide(query), _wide(key), _wide(value), *others)
    return out.to(query.dtype), *statistics


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor


def _convolution(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *others: Any) -> Any:
    if bias is None:
        return NotImplemented
    total = aten.convolution(_wide(x), _wide(weight), None, *others)
    return (total + bias.view(-1, *[1] * (x.ndim - 2))).to(x.dtype)


def _layer_norm(
    x: torch.Tensor, shape: list[int], weight: torch.Tensor | None, bias: torch.Tensor | None, epsilon: float
) -> tuple[torch.Tensor, ...]:
    axes = list(range(-len(shape), 0))
    mean = _wide(x).mean(axes, keepdim=True)
    centred = _wide(x) - mean
    inverse_deviation = torch.rsqrt(centred.square().mean(axes, keepdim=True) + epsilon)
    return _scaled(centred * inverse_deviation, weight, bias).to(x.dtype), mean, inverse_deviation


def _batch_norm(
    x: torch.Tensor, weight: Any, bias: Any, mean: Any, variance: Any, is_training: bool, *others: float
) -> Any:
    axes, shape, wide = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2)), _wide(x)
    mean = wide.mean(axes) if is_training else _wide(mean)
    centred = wide - mean.view(shape)
    inverse_deviation = torch.rsqrt((centred.square().mean(axes) if is_training else _wide(variance)) + others[-1])
    out = _scaled(
        centred * inverse_deviation.view(shape),
        *(each if each is None else each.view(shape) for each in (weight, bias)),
    )
    return out.to(x.dtype), mean, inverse_deviation


def _scaled(x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None) -> torch.Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _softmax_backward(upstream: torch.Tensor, weights: torch.Tensor, axis: int, dtype: torch.dtype) -> torch.Tensor:
    upstream, weights = _wide(upstream), _wide(weights)
    result = weights * (upstream - (upstream * weights).sum(axis, keepdim=True))
    return result if result.dtype == dtype else result.to(dtype)


def _cudnn_batch_norm(*args: Any) -> tuple[torch.Tensor, ...]:
    return *aten.native_batch_norm(*args), args[0].new_zeros(0, dtype=torch.uint8)


def _cudnn_batch_norm_backward(x: torch.Tensor, upstream: torch.Tensor, *others: Any) -> Any:
    *tensors, epsilon, _ = others
    return aten.native_batch_norm_backward(upstream, x, *tensors, True, epsilon, [True] * 3)


def _lstm_cell(
    of_input: torch.Tensor, of_hidden: torch.Tensor, cell: torch.Tensor, *biases: Any
) -> tuple[torch.Tensor, ...]:
    """The third result has the activated gates, which the backward pass reads."""
    of_input, of_hidden = _with_biases(of_input, of_hidden, *biases)
    gates = (of_input + of_hidden).chunk(4, 1)
    input_gate, forget_gate = gates[0].sigmoid(), gates[1].sigmoid()
    candidate, output_gate = gates[2].tanh(), gates[3].sigmoid()
    new_cell = forget_gate * _wide(cell) + input_gate * candidate
    hidden = output_gate * new_cell.tanh()
    results = hidden, new_cell, torch.cat([input_gate, forget_gate, candidate, output_gate], 1)
    return tuple(each.to(cell.dtype) for each in results)


def _gru_cell(
    of_input: torch.Tensor, of_hidden: torch.Tensor, hidden: torch.Tensor, *biases: Any
) -> tuple[torch.Tensor, ...]:
    """The second result has what the backward pass reads."""
    inputs, hiddens = (each.chunk(3, 1) for each in _with_biases(of_input, of_hidden, *biases))
    reset, update = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
    new, old = (inputs[2] + reset * hiddens[2]).tanh(), _wide(hidden)
    results = new + update * (old - new), torch.cat([reset, update, new, old, hiddens[2]], 1)
    return tuple(each.to(hidden.dtype) for each in results)


def _with_biases(
    of_input: torch.Tensor, of_hidden: torch.Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> tuple[torch.Tensor, torch.Tensor]:
    return _scaled(_wide(of_input), None, input_bias), _scaled(_wide(of_hidden), None, hidden_bias)


def _grouped_product(
    a: torch.Tensor, b: torch.Tensor, ends: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """Of rows of `a` in groups, as experts have them, or of two batches. Rows past the last group are zeros."""
    if bias is not None or b.ndim != 3 or (a.ndim == 2) != (ends is not None):
        return NotImplemented
    if ends is None:
        return (_wide(a) @ _wide(b)).to(out_dtype or a.dtype)
    edges = [0, *map(int, ends)]
    groups = [_wide(a[start:end]) @ _wide(b[group]) for group, (start, end) in enumerate(pairwise(edges))]
    return aten.constant_pad_nd(torch.cat(groups), [0, 0, 0, len(a) - edges[-1]]).to(out_dtype or a.dtype)


def _scaled_product(a: torch.Tensor, b: torch.Tensor, scale_a: Any, scale_b: Any, *others: Any) -> Any:
    """With a scale for each tensor, or for each row and column."""
    bias, scale_out, out_dtype = (*others, None, None, None)[:3]
    if scale_out is not None or scale_a.numel() not in (1, len(a)) or scale_b.numel() not in (1, b.shape[1]):
        return NotImplemented
    scaled = a.float() @ b.float() * scale_a.float().reshape(-1, 1) * scale_b.float().reshape(1, -1)
    return _scaled(scaled, None, bias).to(out_dtype or a.dtype)


Rewrites = dict[Any, Callable[..., Any]]

ALWAYS: Rewrites = {
    # A flash kernel rounds inside this.
    aten._softmax_backward_data.default: _softmax_backward,
    # A GPU's recurrent layers come as these cells, which would hide a tanh that cuDNN approximates.
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_gru_cell.default: _gru_cell,
    # These cannot be run in fp64.
    aten.cudnn_batch_norm.default: _cudnn_batch_norm,
    aten.cudnn_batch_norm_backward.default: _cudnn_batch_norm_backward,
    aten._scaled_mm.default: _scaled_product,
}
if hasattr(aten, "_grouped_mm"):  # from PyTorch 2.8 on
    ALWAYS[aten._grouped_mm.default] = _grouped_product

_BY_PYTORCH = (
    "addmm baddbmm addmv native_layer_norm_backward native_group_norm native_group_norm_backward _fused_rms_norm "
    "_fused_rms_norm_backward native_batch_norm_backward _log_softmax_backward_data"
)


@cache
def in_detail() -> Rewrites:
    from torch._decomp import get_decompositions

    theirs = get_decompositions([getattr(aten, name) for name in _BY_PYTORCH.split() if hasattr(aten, name)])
    ours: Rewrites = {
        aten.convolution.default: _convolution,
        aten.native_layer_norm.default: _layer_norm,
        aten.native_batch_norm.default: _batch_norm,
    }
    return {**theirs, **ALWAYS, **ours}
