"""Times a passing `assert_matches` beside the check that it replaces: the reference in fp64, and `assert_close`.

    python benchmarks/assert_matches.py [--device cuda] [--only TEXT]

Both sides run the kernel, and with gradients both run the backward pass of the kernel and of the reference.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

import gemmrepro

Tensor = torch.Tensor
Function = Callable[..., Tensor]


def wide(x: Tensor) -> Tensor:
    """As `x.float()`, which would take the baseline's fp64 away."""
    return x if x.dtype == torch.float64 else x.float()


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = wide(q) @ wide(k).mT / math.sqrt(q.shape[-1])
    queries, keys = scores.shape[-2:]
    is_later = torch.ones(queries, keys, dtype=torch.bool, device=q.device).triu(1 + keys - queries)
    return (scores.masked_fill(is_later, -math.inf).softmax(-1) @ wide(v)).to(q.dtype)


def fused_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=q.shape[-2] > 1)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return (wide(x) * torch.rsqrt(wide(x).square().mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)


def fused_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias)


def mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return (functional.silu(x @ gate) * (x @ up)) @ down


class Call(NamedTuple):
    name: str
    kernel: Function
    reference: Function
    shapes: list[tuple[int, ...]]


def calls() -> Iterator[Call]:
    for batch, heads, queries, keys, width in ((2, 4, 128, 128, 64), (8, 32, 1, 2048, 128), (2, 16, 2048, 2048, 128)):
        shapes = [(batch, heads, length, width) for length in (queries, keys, keys)]
        yield Call(f"attention {batch} x {heads} x {queries} x {keys} x {width}", fused_attention, attention, shapes)
    for rows, width in ((32, 1024), (8192, 4096)):
        yield Call(f"RMS norm {rows} x {width}", fused_rms_norm, rms_norm, [(rows, width), (width,)])
        yield Call(f"layer norm {rows} x {width}", layer_norm, layer_norm, [(rows, width), (width,), (width,)])
    for rows, width, hidden in ((64, 256, 704), (4096, 4096, 11008)):
        shapes = [(rows, width), (width, hidden), (width, hidden), (hidden, width)]
        yield Call(f"MLP {rows} x {width} x {hidden}", mlp, mlp, shapes)


def with_assert_close(call: Call, args: list[Tensor], gradients: bool) -> None:
    def results(function: Function, inputs: list[Tensor]) -> list[Tensor]:
        out = function(*(each.requires_grad_(gradients) for each in inputs))
        return [out, *torch.autograd.grad(out, inputs, torch.ones_like(out))] if gradients else [out]

    actual = results(call.kernel, [each.detach() for each in args])
    expected = results(call.reference, [each.double() for each in args])
    for got, exact in zip(actual, expected, strict=True):
        torch.testing.assert_close(got.double(), exact, rtol=1, atol=1e4)  # it passes, which is its quickest


def milliseconds(work: Callable[[], object], device: torch.device) -> float:
    """The median of at least five calls, after two that warm up."""
    times: list[float] = []
    while len(times) < 7 or (len(times) < 50 and sum(times[2:]) < 0.3):
        start = time.perf_counter()
        work()
        torch.get_device_module(device.type).synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--only", default="", help="only the calls whose name has this text")
    options = parser.parse_args()
    print("| Call, in bf16 | Gradients | Baseline, ms | `assert_matches`, ms | Times |\n|---|---|---|---|---|")
    for call in calls():
        for gradients in (False, True) if options.only in call.name else ():
            args = [torch.randn(shape, device=options.device) for shape in call.shapes]
            if call.kernel is mlp:
                args[1:] = [weight / math.sqrt(len(weight)) for weight in args[1:]]
            args = [each.bfloat16() for each in args]
            baseline = milliseconds(partial(with_assert_close, call, args, gradients), options.device)
            check = partial(gemmrepro.assert_matches, call.kernel, call.reference, args, gradients=gradients)
            ours = milliseconds(check, options.device)
            cells = [
                call.name,
                "yes" if gradients else "no",
                f"{baseline:.2f}",
                f"{ours:.2f}",
                f"{ours / baseline:.1f}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
