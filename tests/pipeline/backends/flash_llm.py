"""The inputs of Flash-LLM's ticket 14, and the original kernel's outputs if they are at hand."""

from pathlib import Path

import numpy as np

from gemmrepro.core import streams

SIZE = 7168
RECORDED = Path(__file__).parents[4] / "shared/h100/flash_llm_outputs.npz"


def inputs(pruning, rows=SIZE):
    a = (streams.glibc(1, 0, rows * SIZE) % 100 >= pruning).astype(np.float16).reshape(rows, SIZE)
    b = (streams.glibc(1, SIZE * SIZE, 8 * SIZE) % 5).astype(np.float32) / np.float32(5) - np.float32(0.5)
    return a, b.astype(np.float16).reshape(8, SIZE).T
