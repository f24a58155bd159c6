"""Hashes of tensors, computed where they are. Saved captures hold them, so the formula must never change.

    hash = sum over i and j of  word[i, j] * row_factor[i] * column_factor[j]   (mod 2^64)

A word is an element's bits as a signed integer, and the factors are odd and look random. So a change of one element
always changes the hash, and a change of several almost always does. Integer sums are exact in any order, so the hash
depends on neither the device nor the layout. It does not resist someone who looks for a collision.
"""

import math
from collections import defaultdict
from functools import lru_cache

import numpy as np
import torch

from gemmrepro.models.reductions import can_reduce, reduce

WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
_BITS_OF_INFINITY = {
    torch.bfloat16: 0x7F80,
    torch.float16: 0x7C00,
    torch.float32: 0xFF << 23,
    torch.float64: 0x7FF << 52,
}
_ROW_SEED, _COLUMN_SEED = 0, 1 << 40
# Elements at a time. A CPU gains from staying in its cache, and a GPU from few launches.
_PIECE_ON_CPU, _PIECE_ELSEWHERE = 1 << 18, 1 << 24
_MOST_WAITING = 4096


def hash_of(tensor: torch.Tensor) -> str:
    """Such as `bfloat16 8x576 03f1...`. Every dimension but the last counts as rows."""
    label, total = _label_and_total(tensor)
    return _spelled(label, int(total))


class HashQueue:
    """Reading a number from a GPU waits for all its work, so many hashes are read at once."""

    def __init__(self) -> None:
        self._waiting: dict[torch.device, list[tuple[dict[str, str], str, torch.Tensor]]] = defaultdict(list)

    def add(self, hashes: dict[str, str], name: str, tensor: torch.Tensor) -> None:
        """`hashes[name]` is the tensor's hash once the queue has been finished."""
        hashes[name], total = _label_and_total(tensor)
        self._waiting[total.device].append((hashes, name, total))
        if len(self._waiting[total.device]) == _MOST_WAITING:
            self.finish()

    def finish(self) -> None:
        while self._waiting:
            device, waiting = self._waiting.popitem()
            if device.type == "cuda":
                torch.cuda.synchronize(device)  # the sums may have been made on other streams
            totals = torch.stack([total for _, _, total in waiting]).tolist()
            for (hashes, name, _), total in zip(waiting, totals, strict=True):
                hashes[name] = _spelled(hashes[name], total)


def _spelled(label: str, total: int) -> str:
    return f"{label} {total % 2**64:016x}"


def _label_and_total(tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
    matrix = _as_matrix(tensor)
    rows, columns = matrix.shape
    label = f"{str(tensor.dtype).removeprefix('torch.')} {rows}x{columns}"
    if can_reduce(matrix):
        return label, _total_in_one_launch(matrix)
    down, across = _factors(rows, _ROW_SEED, matrix.device), _factors(columns, _COLUMN_SEED, matrix.device)
    if matrix.stride(0) < matrix.stride(1):  # the same sum, in the order of memory
        matrix, down, across = matrix.T, across, down
    return label, (_line_sums(matrix, across) * down).sum()


def _total_in_one_launch(matrix: torch.Tensor) -> torch.Tensor:
    seeds = _ROW_SEED, _COLUMN_SEED
    if matrix.stride(0) < matrix.stride(1):
        matrix, seeds = matrix.T, (_COLUMN_SEED, _ROW_SEED)
    words = matrix, matrix.element_size(), _BITS_OF_INFINITY.get(matrix.dtype, -1)
    total = matrix.new_zeros((), dtype=torch.int64)
    return reduce("hash", matrix.numel(), total, *words, *matrix.shape, *matrix.stride(), *seeds)


def row_hashes(tensor: torch.Tensor) -> torch.Tensor:
    matrix = _as_matrix(tensor)
    return _line_sums(matrix, _factors(matrix.shape[1], _COLUMN_SEED, matrix.device))


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Dense, and with its values in memory."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return tensor.resolve_conj().resolve_neg()


def _as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    tensor = plain(tensor)
    if tensor.dim() != 2:
        tensor = tensor.reshape(math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:]))
    return torch.view_as_real(tensor).flatten(1) if tensor.is_complex() else tensor


def _line_sums(matrix: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    lines = max(1, (_PIECE_ON_CPU if matrix.is_cpu else _PIECE_ELSEWHERE) // max(1, matrix.shape[1]))
    return torch.cat([_weighted_sums(_words(piece), factors) for piece in torch.split(matrix, lines)])


def _weighted_sums(words: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    if words.is_cpu:  # NumPy widens as it goes, where torch would make two copies in 64 bits
        return torch.from_numpy(np.einsum("ij,j->i", words.numpy(), factors.numpy()))
    return (words * factors).sum(1)


def _words(matrix: torch.Tensor) -> torch.Tensor:
    width = matrix.element_size()
    words = matrix.view(WORDS[width])
    if matrix.is_floating_point() and width > 1 and _may_hold_nan(matrix):
        words = words.masked_fill(matrix.isnan(), -1)  # devices write different bits for a NaN
    if width == 8:
        words = words ^ (words >> 32 & 0xFFFFFFFF)  # or else two changes of the sign bit would cancel
    return words


def _may_hold_nan(matrix: torch.Tensor) -> bool:
    """On a CPU, a sum tells far sooner than `isnan`. To read one from a GPU would wait for all its work."""
    return not matrix.is_cpu or bool(matrix.sum().isnan())


@lru_cache(maxsize=64)
def _factors(count: int, seed: int, device: torch.device) -> torch.Tensor:
    """The outputs of SplitMix64, made odd."""
    x = np.arange(seed + 1, seed + 1 + count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy((x ^ x >> 31 | 1).view(np.int64)).to(device)
