"""How large an error still passes the judge, by default and with `allow=[]`: python benchmarks/sensitivity.py

The inputs are normal. Each error is put into the exact product, which is then rounded once to the output's format.
It is made smaller until the output passes. No GPU is needed.
"""

import argparse
import multiprocessing
import os
from collections.abc import Callable
from functools import partial
from itertools import product as combinations

# There is a process for each core. NumPy's BLAS reads this when it is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np

from gemmrepro.core.formats import FORMATS, round_to
from gemmrepro.machine import cores
from gemmrepro.products.judging.verdict import judge
from gemmrepro.products.operands import Operands

M, N = 32, 64
OUTPUT_FORMATS = {"fp32": "fp32", "fp16": "fp16", "bf16": "bf16", "e4m3": "bf16"}  # by the format of the inputs
LENGTHS = [256, 4096]

# The relative errors that are tried, from the largest down. An error too large for full precision may be too small for
# any narrow step, so a size that fails says nothing of larger ones, and bisection would be wrong.
LARGEST, STEP, COARSE_BELOW, SMALLEST = 0.1, 1.25, 1e-3, 1e-7
LOST_TERMS = [64, 48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1]


def largest_relative_error(passes: Callable[[float], bool]) -> str:
    size = LARGEST
    while size > SMALLEST:
        if passes(size):
            digits = np.format_float_positional(100 * size, precision=2, fractional=False, trim="-")
            return f"{digits}% or more" if size == LARGEST else f"{digits}%"
        size /= STEP if size > COARSE_BELOW else 2
    return "none"


def largest_count(passes: Callable[[int], bool]) -> str:
    return str(next((count for count in LOST_TERMS if passes(count)), 0))


def row(seed: int, case: tuple[str, int, list[str] | None]) -> str:
    dtype, k, allow = case
    rng = np.random.default_rng([seed, k])
    a, b = (round_to(rng.normal(size=shape), FORMATS[dtype]) for shape in ((M, k), (k, N)))
    wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
    exact = wide_a @ wide_b
    noise = rng.normal(size=exact.shape) * np.sqrt(np.mean(exact**2))

    def passes(values: np.ndarray) -> bool:
        # No plan gives such an output, and looking for one would take most of the time.
        found = judge(Operands(a, b), round_to(values, FORMATS[OUTPUT_FORMATS[dtype]]), search=False, allow=allow)
        return found.verdict in ("rounding", "reduced-precision") and found.permitted is not False

    cells = [
        f"{dtype}, {OUTPUT_FORMATS[dtype]}",
        f"{k:,}",
        "not given" if allow is None else "`[]`",
        # Tensor cores cut toward zero, so an output that is too small may pass for longer than one that is too large.
        largest_relative_error(lambda size: passes(exact * (1 + size))),
        largest_relative_error(lambda size: passes(exact * (1 - size))),
        largest_relative_error(lambda size: passes(exact + size * noise)),
        largest_count(lambda lost: passes(wide_a[:, : k - lost] @ wide_b[: k - lost])),
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=OUTPUT_FORMATS, default=list(OUTPUT_FORMATS))
    parser.add_argument("--k", nargs="+", type=int, default=LENGTHS)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=cores(), help="processes; one per core by default")
    options = parser.parse_args()
    print(f"The largest error that passes in a {M} x {N} output. Noise is relative to the output's root mean square.\n")
    print("| Inputs, output | K | `allow` | Too large by | Too small by | Added noise | Last terms lost |")
    print("|---|---|---|---|---|---|---|")
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        for line in pool.imap(partial(row, options.seed), combinations(options.formats, options.k, [None, []])):
            print(line, flush=True)
