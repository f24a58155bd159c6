"""The sparse kernel's packing, run on the CPU with a model of the kernel."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from pipeline.backends import flash_llm

from gemmrepro.pipeline.backends import tiled_sparse

SHIM = """
#include "tiles.h"
extern "C" void pack(const uint16_t* a, int m, int k, int by_bank, uint32_t* entries, int64_t* starts) {
    auto packed = tiles::pack(a, m, k, k, 1, by_bank);
    std::copy(packed.entries.begin(), packed.entries.end(), entries);
    std::copy(packed.starts.begin(), packed.starts.end(), starts);
}
"""
ROWS, COLUMNS = np.indices((128, 64))
PLACES = ROWS * 64 + (COLUMNS ^ 8 * (ROWS % 8))


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    library = tmp_path_factory.mktemp("tiles") / "tiles.so"
    folder = Path(tiled_sparse.__file__).parent
    command = ["g++", "-O2", "-shared", "-fPIC", f"-I{folder}", "-xc++", "-", "-o", library]
    subprocess.run(command, input=SHIM, text=True, check=True)

    def lists(a, storage):
        """Each tile's entries, as rows of tiles."""
        down, across = -(-len(a) // 256) * 2, -(-a.shape[1] // 64)
        entries, starts = np.zeros(down * across * 8192, np.uint32), np.zeros(down * across + 1, np.int64)
        ctypes.CDLL(library).pack(a.ctypes, *a.shape, storage == "v2", entries.ctypes, starts.ctypes)
        tiles = np.split(entries, 4 * starts[1:])
        return [tiles[row * across : (row + 1) * across] for row in range(down)]

    return lists


def expand(entries):
    dense = np.zeros(8192, np.uint16)
    dense[entries >> 16] = entries & 0xFFFF
    return dense[PLACES].view(np.float16)


def staged(upper, lower):
    """What the faulty kernel scatters for a lower tile."""
    return np.concatenate([upper[4096:], lower[max(len(upper) - 4096, 0) :]])[: min(len(lower), 4096)]


@pytest.mark.parametrize("storage", ["v1", "v2"])
@pytest.mark.parametrize("density", [0, 0.003, 0.5, 0.9999, 1])
def test_tiles_hold_the_whole_matrix(pack, storage, density):
    rng = np.random.default_rng(0)
    a = (rng.uniform(1, 2, (300, 130)) * (rng.random((300, 130)) < density)).astype(np.float16)
    dense = np.block([[expand(tile) for tile in row] for row in pack(a, storage)])
    np.testing.assert_array_equal(dense, np.pad(a, [(0, 212), (0, 62)]))


@pytest.mark.skipif(not flash_llm.RECORDED.exists(), reason="needs the original kernel's outputs in ../shared")
@pytest.mark.parametrize("storage", ["v1", "v2"])
@pytest.mark.parametrize("pruning", [60, 50])
def test_faulty_staging_of_our_tiles_gives_the_original_kernels_bits(pack, storage, pruning, rows=1024):
    a, b = flash_llm.inputs(pruning, rows)
    tiles = pack(a, storage)
    for row in range(1, len(tiles), 2):
        tiles[row] = [staged(upper, lower) for upper, lower in zip(tiles[row - 1], tiles[row], strict=True)]
    seen = np.block([[expand(tile) for tile in row] for row in tiles]).astype(np.float32)
    partials = [(seen[:, k : k + 1024] @ b[k : k + 1024]).astype(np.float16) for k in range(0, flash_llm.SIZE, 1024)]
    out = np.sum(partials, axis=0, dtype=np.float32).astype(np.float16)
    np.testing.assert_array_equal(out, np.load(flash_llm.RECORDED)[f"pruned{pruning}_{storage}"][:rows])
