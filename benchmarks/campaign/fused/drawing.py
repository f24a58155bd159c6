"""Which fused calls the campaign makes, and their arguments. Each is drawn from the campaign's seed and its number."""

import math
import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from data import Stream
from tensors import torch_type

from fused.faults import FAULTS
from gemmrepro.core.formats import Array

FAMILIES = {"fused": 400, "fused-faulty": 312}

_IN_TRITON = ("attention", "rms_norm", "layer_norm", "softmax")
_OTHERS = ("cross_entropy", "convolution", "mlp")
_BACKENDS = ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION")
_DATA = ("normal", "normal", "small", "large", "positive", "offset", "outliers", "heavy", "rows", "relu", "integers")


@dataclass
class FusedCall:
    name: str
    family: str
    seed: int
    operator: str
    kernel: str  # "triton", "eager", "torch" for its own operator, or a backend of its attention
    dtype: str
    data: str
    shapes: list[list[int]] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    gradients: bool = False
    allow: list[str] = field(default_factory=list)  # the narrow steps that the kernel's author would state
    fault: str = ""

    def __str__(self) -> str:
        sizes = " ".join("x".join(map(str, shape)) for shape in self.shapes[:2])
        text = f"{self.name} {self.operator}{' backward' * self.gradients} {self.kernel} {self.dtype} {sizes}"
        return f"{text} {self.data} {self.options} allow={','.join(self.allow) or 'none'} fault={self.fault or 'none'}"


def draw(family: str, index: int, seed: int) -> FusedCall:
    rng = random.Random(f"{seed} {family} {index}")
    name, dtype = f"{family}-{seed}-{index:04}", rng.choice(["bf16", "fp16"])
    call = FusedCall(name, family, rng.getrandbits(32), "", "", dtype, rng.choice(_DATA))
    if family == "fused":
        call.operator = rng.choice([*["attention"] * 4, *_IN_TRITON, *_OTHERS])
        call.kernel = rng.choice(["eager", "torch", "torch", *["triton"] * (call.operator in _IN_TRITON)])
        call.gradients = call.kernel != "triton" and rng.random() < 0.4
    else:
        call.fault = list(FAULTS)[index % len(FAULTS)]
        fault = FAULTS[call.fault]
        call.operator, call.gradients = rng.choice(fault.operators), fault.gradient is not None
        call.kernel = "torch" if fault.reads or fault.gradient else "triton"
    if call.operator == "attention":
        _attention(call, rng)
    else:
        call.shapes = _shapes(call.operator, rng)
    # These keep values in 16 bits between their steps, or a softmax's output for its backward pass.
    has_steps = call.kernel == "eager" or call.operator in _OTHERS or (call.operator == "softmax" and call.gradients)
    has_products = call.operator in ("mlp", "convolution") or (call.operator, call.kernel) == ("attention", "eager")
    call.allow = ["intermediates"] * has_steps + ["partials"] * has_products  # cuBLAS and cuDNN may split a sum
    return call


def _attention(call: FusedCall, rng: random.Random) -> None:
    heads, shared = rng.choice([(2, 2), (4, 2), (6, 2), (3, 1)])
    keys = rng.choice([rng.randint(20, 70), rng.randint(70, 300), rng.randint(300, 1500)])
    queries = keys if keys < 120 and rng.random() < 0.6 else rng.choice([1, 2, 7, 18])
    width = rng.choice([32, 40, 64, 80, 128])
    causal = rng.random() < 0.6
    call.options = {"causal": causal, "window": rng.choice([0, 0, 40]) * causal, "cap": rng.choice([0.0, 0.0, 30.0])}
    call.options |= FAULTS[call.fault].options if call.fault else {}
    if call.kernel == "torch":
        call.kernel, call.options["cap"] = rng.choice(_BACKENDS), 0.0
    if call.kernel == "FLASH_ATTENTION":  # it takes no mask, and lines a causal one up with the first key
        call.options |= {"causal": call.options["causal"] and queries == keys, "window": 0}
    if call.kernel == "CUDNN_ATTENTION":
        queries = max(queries, 2)
    call.shapes = [[1, heads, queries, width], *[[1, shared, keys, width]] * 2]


def _shapes(operator: str, rng: random.Random) -> list[list[int]]:
    rows, length = rng.choice([1, 3, 8, 20]), rng.choice([rng.randint(50, 500), rng.randint(500, 3000), 1024])
    match operator:
        case "convolution":
            channels, taps, filters = rng.choice([3, 16, 40, 96]), rng.choice([1, 3, 5]), rng.choice([8, 20])
            return [[2, channels, *rng.choices(range(6, 15), k=2)], [filters, channels, taps, taps], [filters]]
        case "mlp":
            width, hidden = rng.choice([48, 64, 104]), rng.randint(60, 300)
            return [[rows, width], [width, hidden], [width, hidden], [hidden, width]]
        case "cross_entropy":
            return [[24, length]]
    return [[rows, length], *[[length]] * {"rms_norm": 1, "layer_norm": 2, "softmax": 0}[operator]]


def arguments(call: FusedCall) -> list[torch.Tensor]:
    """The same bytes on every machine. Activations have the call's kind of data, and weights are as a model's."""
    stream, (first, *others) = Stream(call.seed), call.shapes
    arrays = [_values(stream, call.data, first)]
    for shape in others:
        if call.operator == "attention":
            arrays.append(_values(stream, call.data, shape))
        else:
            terms = 1 if len(shape) == 1 else shape[0] if call.operator == "mlp" else math.prod(shape[1:])
            arrays.append(stream.bell(*shape) / math.sqrt(terms))
    tensors = [torch.from_numpy(each).float().to(torch_type(call.dtype)) for each in arrays]
    if call.operator == "cross_entropy":
        tensors.append(torch.from_numpy(stream.below(first[1], first[0])).long())
    return tensors


def _values(stream: Stream, data: str, shape: list[int]) -> Array:
    bell = stream.bell(*shape)
    match data:
        case "small" | "large":
            return bell * (3 if data == "large" else 1 / 64)
        case "positive":
            return stream.unit(*shape)
        case "offset":
            return bell + 2 * stream.bell(shape[-1])
        case "outliers":
            return bell * np.where(stream.unit(shape[-1]) < 0.03, 8, 1 / 2)
        case "heavy":
            return bell / (stream.unit(*shape) + 1 / 16) / 4
        case "rows":
            return np.ldexp(bell, stream.below(6, *shape[:-1], 1) - 4)
        case "relu":
            return np.maximum(bell, 0)
        case "integers":
            return stream.below(5, *shape) - 2.0
    return bell
