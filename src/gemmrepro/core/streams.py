"""Streams of random words that are the same on every machine, and can be entered anywhere."""

from functools import cache

import numpy as np

from gemmrepro.core.formats import Array

_LAG, _SHORT_LAG = 31, 3
_DISCARDED = 310  # words, by `srand`
_LANE = 2048  # words that each lane makes


def pcg64(seed: int, start: int, count: int) -> Array:
    """64-bit words. NumPy promises that a bit generator's raw stream never changes, unlike its distributions."""
    generator = np.random.PCG64(seed)
    generator.advance(start)
    return generator.random_raw(count)


def glibc(seed: int, start: int, count: int) -> Array:
    """What glibc's `rand()` returns after `srand(seed)`, since C reproducers so often fill their matrices with it.

    The recurrence r[i] = r[i - 31] + r[i - 3] is linear, so a matrix power jumps ahead and many lanes run at once.
    """
    state = [seed or 1]
    while len(state) < _LAG:
        state.append(16807 * state[-1] % (2**31 - 1))  # `srand` fills its state with Park and Miller's generator
    lane = _jump(_DISCARDED + start) @ np.array(state[_SHORT_LAG:] + state[:_SHORT_LAG], np.uint32)
    words = np.empty((_LAG + _LANE, -(-count // _LANE)), np.uint32)
    for column in range(words.shape[1]):
        words[:_LAG, column] = lane
        lane = _jump(_LANE) @ lane
    for i in range(_LAG, len(words)):
        np.add(words[i - _LAG], words[i - _SHORT_LAG], out=words[i])
    return words[_LAG:].T.reshape(-1)[:count] >> 1


@cache
def _jump(steps: int) -> Array:
    step = np.eye(_LAG, k=1, dtype=np.uint32)
    step[-1, [0, -_SHORT_LAG]] = 1
    return np.linalg.matrix_power(step, steps)
