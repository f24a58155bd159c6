"""Replay beside mmasim, `gemmrepro check` beside a NumPy script, and the screen that runs on every point of a sweep.

Usage: python benchmarks/speed.py. Each figure is the best of a few runs.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch
from mmasim.nv_ptx import WGMMA
from threadpoolctl import threadpool_limits

from gemmrepro.core.formats import Array
from gemmrepro.products.judging.verdict import judge
from gemmrepro.products.operands import Operands
from gemmrepro.products.simulation import replay as replaying

BF16 = ml_dtypes.bfloat16
PLAN = "hopper split=3/64 out=bf16"
ALLCLOSE = """
import sys, ml_dtypes, numpy as np
a, b, out = (np.load(path).view(ml_dtypes.bfloat16).astype(np.float64) for path in sys.argv[1:])
np.allclose(out, a @ b, rtol=1.6e-2, atol=1e-5)
"""


class Cost(NamedTuple):
    wall: float
    cpu: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.wall:.2f} s, {self.cpu:.2f} s of CPU, {self.megabytes:.0f} MB"


def uniform(*shape: int, low: float = -1) -> Array:
    return np.random.default_rng(shape).uniform(low, 1, shape).astype(np.float32).astype(BF16)


def cpu_seconds(work: Callable[[], object], runs: int = 3) -> float:
    times = []
    for _ in range(runs):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def process_cost(*command: str | Path) -> Cost:
    """Through a small launcher, since a child's peak memory starts from its parent's."""
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN); print(used.ru_utime + used.ru_stime, used.ru_maxrss)"
    )
    start = time.perf_counter()
    cpu, kilobytes = map(float, subprocess.check_output([sys.executable, "-c", launcher, *command]).split())
    return Cost(time.perf_counter() - start, cpu, kilobytes / 1e3)


def replay_beside_mmasim() -> None:
    a, b = uniform(128, 4096), uniform(4096, 1024)
    tiles = [torch.from_numpy(x.astype(np.float32)).bfloat16() for x in (a[:64, :1024], b[:1024, :128])]
    step, zeros = WGMMA("Hopper", "m64n128k16.f32.bf16.bf16"), torch.zeros(64, 128)
    theirs = 64 * 128 * 1024 / cpu_seconds(lambda: step(*tiles, zeros))
    ours = a.size * b.shape[1] / cpu_seconds(lambda: replaying.replay(Operands(a, b), "hopper out=fp32"))
    print(f"multiply-adds per CPU second: replay {ours:.2e}, mmasim {theirs:.2e}, ratio {ours / theirs:.0f}")


def screen() -> None:
    ones = Operands(np.ones((1, 30000), np.float16), np.ones((30000, 8), np.float16))
    seconds = cpu_seconds(lambda: judge(ones, np.full((1, 8), 30000, np.float32), search=False), runs=50)
    print(f"screen, 1 x 8 x 30000 fp16: {seconds * 1e3:.2f} ms of CPU")
    a, weight, bias = uniform(1700, 3584, low=0), uniform(4608, 3584, low=0), uniform(4608, low=0)
    out = (a.astype(np.float32) @ weight.astype(np.float32).T + bias).astype(BF16)
    seconds = cpu_seconds(lambda: judge(Operands(a, weight.T, bias=bias), out, search=False), runs=2)
    print(f"screen, 1700 x 4608 x 3584 bf16 with bias: {seconds:.2f} s of CPU")


def check_beside_allclose(rows: int, runs: int) -> None:
    a, b = uniform(rows, 4096), uniform(4096, 4096)
    tensors = {"a": a, "b": b, "out": replaying.replay(Operands(a, b), PLAN)}
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{name}.npy") for name in tensors}
        for name, tensor in tensors.items():
            np.save(paths[name], tensor)
        check = [sys.executable, "-m", "gemmrepro", "check", *(f"--{name}={path}" for name, path in paths.items())]
        ours = min(process_cost(*check) for _ in range(runs))
        theirs = min(process_cost(sys.executable, "-c", ALLCLOSE, *paths.values()) for _ in range(runs))
    ratios = f"{ours.wall / theirs.wall:.1f} by the clock, {ours.cpu / theirs.cpu:.1f} by CPU"
    print(f"{rows} x 4096 x 4096 bf16: check {ours}; allclose {theirs}; ratio {ratios}")


if __name__ == "__main__":
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    torch.set_num_threads(1)
    with threadpool_limits(1):
        replay_beside_mmasim()
        screen()
    check_beside_allclose(128, runs=3)
    check_beside_allclose(1280, runs=1)
