"""`assert_correct` on CUDA tensors, with no `allow`, beside the fp64 `assert_close` that it replaces.

Usage: python benchmarks/assert_correct.py [--others] [--cpu] [WORD ...], on a machine with a GPU. With words, only the
rows whose kind or shape has them all are timed. Each time is the median of several calls, which follow a first one that
is timed apart. `--others` times kinds and shapes that nothing was tuned on. `--cpu` times torch's CPU kernels.
"""

import math
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

import gemmrepro

SECONDS = 0.1  # spent on each timing, unless one call takes longer
SHAPES = {  # m, n, k
    "tiny": (48, 80, 96),
    "one row": (1, 4096, 4096),
    "odd": (257, 1031, 777),
    "2048^3": (2048, 2048, 2048),
    "4096^3": (4096, 4096, 4096),
    "long": (2048, 4096, 14336),
}
OTHER_SHAPES = {"small": (20, 136, 1000), "decoding": (8, 14336, 4096), "tall": (3000, 1544, 2056)}
CPU_SHAPES = {"tiny": (48, 80, 96), "one row": (1, 4096, 4096), "odd": (257, 1031, 777), "1024^3": (1024, 1024, 1024)}
DEVICE = "cpu" if "--cpu" in sys.argv else "cuda"
GROUP = 128  # the k that share a scale in 4-bit weights
BF16 = torch.bfloat16


class Timed(NamedTuple):
    arguments: dict[str, Any]  # of `assert_correct`
    # The exact value. Quantised operands are dequantised beforehand, so that `assert_close` is not charged for it.
    reference: Callable[[], torch.Tensor]


def normal(*shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE).to(dtype)


def scales(*shape: int) -> torch.Tensor:
    return torch.rand(shape, device=DEVICE) + 0.5


def padded(size: int, multiple: int) -> int:
    """For the kernels that take no other sizes."""
    return math.ceil(size / multiple) * multiple


def plain(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> Timed:
    return Timed({"a": a, "b": b, "out": out}, lambda: a.double() @ b.double())


def dense(m: int, n: int, k: int, dtype: torch.dtype, precision: str = "highest") -> Timed:
    a, b = normal(m, k, dtype=dtype), normal(k, n, dtype=dtype)
    torch.set_float32_matmul_precision(precision)
    return plain(a, b, a @ b)


def positive(m: int, n: int, k: int) -> Timed:
    a, b = torch.rand(m, k, device=DEVICE).bfloat16(), torch.rand(k, n, device=DEVICE).bfloat16()
    return plain(a, b, a @ b)


def batched(m: int, n: int, k: int) -> Timed:
    a, b = normal(4, math.ceil(m / 4), k), normal(4, k, n)
    return plain(a, b, a @ b)


def linear(m: int, n: int, k: int) -> Timed:
    a, weight, bias = normal(m, k), normal(n, k), normal(n)
    arguments = {"a": a, "weight": weight, "bias": bias, "out": torch.nn.functional.linear(a, weight, bias)}
    return Timed(arguments, lambda: a.double() @ weight.double().T + bias.double())


@triton.jit(do_not_specialize=["m", "n", "k"])
def kernel(a, b, bias, out, m, n, k, SLICES: tl.constexpr):
    """With a bias it applies GELU. With several slices it adds them to the output by atomics."""
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    columns = tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    sums = tl.zeros((64, 64), tl.float32)
    for first in range(tl.program_id(2) * 32, k, SLICES * 32):
        places = first + tl.arange(0, 32)
        left = tl.load(a + rows * k + places[None, :], (rows < m) & (places[None, :] < k), 0)
        right = tl.load(b + places[:, None] * n + columns, (columns < n) & (places[:, None] < k), 0)
        sums = tl.dot(left, right, sums)
    if bias is not None:
        sums += tl.load(bias + columns, columns < n)
        sums = sums / 2 * (1 + tl.erf(sums * 0.7071067811865476))
    if SLICES > 1:
        tl.atomic_add(out + rows * n + columns, sums.to(out.dtype.element_ty), (rows < m) & (columns < n))
    else:
        tl.store(out + rows * n + columns, sums, (rows < m) & (columns < n))


def in_triton(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, slices: int) -> torch.Tensor:
    (m, k), n = a.shape, b.shape[1]
    out = a.new_zeros(m, n)
    kernel[triton.cdiv(m, 64), triton.cdiv(n, 64), slices](a, b, bias, out, m, n, k, slices)
    return out


def gelu(m: int, n: int, k: int) -> Timed:
    a, b, bias = normal(m, k), normal(k, n) / math.sqrt(k), normal(n)
    arguments = {"a": a, "b": b, "bias": bias, "activation": "gelu", "out": in_triton(a, b, bias, 1)}
    return Timed(arguments, lambda: torch.nn.functional.gelu(a.double() @ b.double() + bias.double()))


def atomics(m: int, n: int, k: int, dtype: torch.dtype = torch.float16, slices: int = 4) -> Timed:
    a, b = normal(m, k, dtype=dtype), normal(k, n, dtype=dtype)
    return plain(a, b, in_triton(a, b, None, slices))


def grouped(m: int, n: int, k: int) -> Timed:
    a, b, ends = normal(m, padded(k, 8)), normal(4, padded(k, 8), padded(n, 8)), [m // 8, m // 2, m // 2, m]
    group_ends = torch.tensor(ends, dtype=torch.int32, device=DEVICE)
    arguments = {"a": a, "b": b, "group_ends": group_ends, "out": torch._grouped_mm(a, b, group_ends)}
    groups = [(a[start:end], own) for (start, end), own in zip(pairwise([0, *ends]), b, strict=True) if start < end]
    return Timed(arguments, lambda: torch.cat([rows.double() @ own.double() for rows, own in groups]))


def int8(m: int, n: int, k: int) -> Timed:
    m, n, k = max(m, 17), padded(n, 8), padded(k, 8)
    a, weight = (torch.randint(-128, 128, (lines, k), dtype=torch.int8, device=DEVICE) for lines in (m, n))
    scale_a, scale_b = scales(m, 1) / 128, scales(1, n) / 128
    out = (torch._int_mm(a, weight.T) * scale_a * scale_b).bfloat16()
    arguments = {"a": a, "b": weight.T, "scale_a": scale_a, "scale_b": scale_b, "out": out}
    return Timed(arguments, plain(a * scale_a, weight.T * scale_b, out).reference)


def fp8(m: int, n: int, k: int) -> Timed:
    n, k = padded(n, 16), padded(k, 16)
    a, b = normal(m, k, dtype=torch.float8_e4m3fn), normal(n, k, dtype=torch.float8_e4m3fn).T
    scale_a, scale_b = scales(m, 1), scales(1, n)
    out = torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=BF16)
    arguments = {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b, "out": out}
    return Timed(arguments, plain(a.float() * scale_a, b.float() * scale_b, out).reference)


def int4(m: int, n: int, k: int) -> Timed:
    n, k = padded(n, 8), padded(k, GROUP)
    a, codes = normal(m, k), torch.randint(16, (n, k), dtype=torch.uint8, device=DEVICE)
    of_groups = (scales(k // GROUP, n) / 8).bfloat16()
    weight = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    scales_and_zeros = torch.stack([of_groups, torch.zeros_like(of_groups)], -1)
    out = torch._weight_int4pack_mm(a, weight, GROUP, scales_and_zeros)
    arguments = {"a": a, "weight": weight, "scales_and_zeros": scales_and_zeros, "packing": "torch-int4", "out": out}
    return Timed(arguments, plain(a, (codes.T.float() - 8) * of_groups.repeat_interleave(GROUP, 0), out).reference)


HEALTHY: dict[str, Callable[[int, int, int], Timed]] = {
    "bf16": partial(dense, dtype=BF16),
    "fp16": partial(dense, dtype=torch.float16),
    "bf16, positive": positive,
    "bf16, batched": batched,
    "bf16, bias": linear,
    "bf16, bias and GELU": gelu,
    "bf16, groups": grouped,
    "int8, scales": int8,
    "fp32": partial(dense, dtype=torch.float32),
    "TF32": partial(dense, dtype=torch.float32, precision="high"),
    "fp8, scales": fp8,
    "int4 weights": int4,
    "fp16, atomics": atomics,
}


def in_eager_steps(m: int, n: int, k: int, activation: str | None) -> Timed:
    """Each step rounds its result."""

    def layer(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        sums = a @ b + bias
        if activation == "silu-mul":
            return torch.nn.functional.silu(sums[:, :n]) * sums[:, n:]
        return torch.nn.functional.gelu(sums) if activation else sums

    columns = 2 * n if activation == "silu-mul" else n
    a, b, bias = normal(m, k), normal(k, columns) / math.sqrt(k), normal(columns)
    arguments = {"a": a, "b": b, "bias": bias, "activation": activation, "out": layer(a, b, bias)}
    return Timed(arguments, lambda: layer(a.double(), b.double(), bias.double()))


def strided(m: int, n: int, k: int) -> Timed:
    a, b = normal(k, m + 3)[:, 3:].T, normal(k, 2 * n)[:, ::2]
    return plain(a, b, a @ b)


def added_to_c(m: int, n: int, k: int) -> Timed:
    a, b, c = normal(m, k), normal(k, n), normal(m, n)
    arguments = {"a": a, "b": b, "c": c, "alpha": 0.5, "beta": 2, "out": torch.addmm(c, a, b, alpha=0.5, beta=2)}
    return Timed(arguments, lambda: torch.addmm(c.double(), a.double(), b.double(), alpha=0.5, beta=2))


def wide_output(m: int, n: int, k: int) -> Timed:
    a, b = normal(m, k), normal(k, n)
    return plain(a, b, torch.mm(a, b, out_dtype=torch.float32))


def fast_fp8(m: int, n: int, k: int) -> Timed:
    timed = fp8(m, n, k)
    a, b, scale_a, scale_b, _ = timed.arguments.values()
    timed.arguments["out"] = torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=BF16, use_fast_accum=True)
    return timed


def dequantised_first(m: int, n: int, k: int) -> Timed:
    a, scale = normal(m, k, dtype=torch.float16), (scales(1, n) / 128).half()
    codes = torch.randint(-128, 128, (k, n), dtype=torch.int8, device=DEVICE)
    arguments = {"a": a, "b": codes, "scale_b": scale, "out": a @ (codes * scale)}
    return Timed(arguments, plain(a, codes * scale.float(), arguments["out"]).reference)


def positive_atomics(m: int, n: int, k: int) -> Timed:
    a, b = torch.rand(m, k, device=DEVICE).half(), torch.rand(k, n, device=DEVICE).half()
    return plain(a, b, in_triton(a, b, None, 4))


OTHERS: dict[str, Callable[[int, int, int], Timed]] = {
    "bf16, strided": strided,
    "bf16, alpha and beta": added_to_c,
    "bf16, bias after rounding": partial(in_eager_steps, activation=None),
    "bf16, GELU after rounding": partial(in_eager_steps, activation="gelu"),
    "bf16, SwiGLU after rounding": partial(in_eager_steps, activation="silu-mul"),
    "bf16 to fp32": wide_output,
    "fp64": partial(dense, dtype=torch.float64),
    "fp8, fast accumulation": fast_fp8,
    "int8 weights": dequantised_first,
    "bf16, 8 atomics": partial(atomics, dtype=BF16, slices=8),
    "TF32, 8 atomics": partial(atomics, dtype=torch.float32, slices=8),
    "fp16, positive, atomics": positive_atomics,
}
ON_CPU = {name: HEALTHY[name] for name in ("bf16", "fp16", "fp32", "bf16, bias")}


def without_last_terms(m: int, n: int, k: int) -> Timed:
    a, b = normal(m, k), normal(k, n)
    return plain(a, b, a[:, :-8] @ b[:-8])


def with_wrong_tile(kind: str, m: int, n: int, k: int) -> Timed:
    timed = HEALTHY[kind](m, n, k)
    timed.arguments["out"][-16:, -16:] *= 1.5
    return timed


WRONG: dict[str, Callable[[int, int, int], Timed]] = {
    "wrong: bf16, 8 terms lost": without_last_terms,
    "wrong: TF32, one tile": partial(with_wrong_tile, "TF32"),
    "wrong: int4, one tile": partial(with_wrong_tile, "int4 weights"),
}


def once(function: Callable[[], object]) -> float:
    wait = torch.get_device_module(DEVICE).synchronize
    wait()
    start = time.perf_counter()
    function()
    wait()
    return time.perf_counter() - start


def usual(function: Callable[[], object]) -> float:
    times = [once(function)]
    while sum(times) < SECONDS:
        times.append(once(function))
    return statistics.median(times)


def row(kind: str, shape: str) -> float:
    """Prints it, and returns the ratio."""
    arguments, reference = (HEALTHY | OTHERS | WRONG)[kind](*(SHAPES | OTHER_SHAPES | CPU_SHAPES)[shape])
    verdicts = []

    def assert_close() -> None:
        # The tolerance only has to pass, since it makes no difference to the time.
        torch.testing.assert_close(arguments["out"].double(), reference(), atol=1e4, rtol=1)

    def assert_correct() -> None:
        verdicts[:] = ["fails"]
        with suppress(AssertionError):
            verdicts[:] = [gemmrepro.assert_correct(**arguments).verdict]

    assert_close()
    theirs, first = usual(assert_close), once(assert_correct)
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    ours = usual(assert_correct)
    memory = (torch.cuda.max_memory_allocated() - held) / 2**20
    times = " | ".join(f"{1000 * seconds:.2f}" for seconds in (theirs, first, ours))
    print(f"| {kind} | {shape} | {verdicts[0]} | {times} | {ours / theirs:.2f} | {memory:.0f} |", flush=True)
    return ours / theirs


def main(words: list[str]) -> None:
    torch.manual_seed(0)
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{name}, torch {torch.__version__}, Triton {triton.__version__}\n")
    print("| Kind | Shape | Verdict | `assert_close`, ms | First call, ms | `assert_correct`, ms | Ratio | GPU, MiB |")
    print("|---|---|---|---|---|---|---|---|")
    kinds, shapes = (ON_CPU, CPU_SHAPES) if DEVICE == "cpu" else (HEALTHY | WRONG, SHAPES)
    if "--others" in words:
        kinds, shapes = HEALTHY | OTHERS | WRONG, OTHER_SHAPES
    words = [word for word in words if not word.startswith("--")]
    rows = [(kind, shape) for kind in kinds for shape in shapes]
    ratios = {each: row(*each) for each in rows if all(word in " ".join(each) for word in words)}
    if healthy := [ratio for (kind, _), ratio in ratios.items() if kind not in WRONG]:
        print(
            f"\nHealthy: a geometric mean of {statistics.geometric_mean(healthy):.2f}, and at worst {max(healthy):.1f}"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
