"""A simulated kernel is its error on the sample. A ladder is the kernels that take one narrow step."""

from collections.abc import Iterable
from itertools import product as combinations
from typing import NamedTuple

import numpy as np

from gemmrepro.operation.formats import Array
from gemmrepro.simulation.steps import Narrow


class Kernel(NamedTuple):
    error: Array  # on the sample, before the last rounding
    rounding: float = 0  # its coarsest single rounding, relative to a sum's reach
    steady: Array | float = 0  # the part of the error that every kernel of its kind has: cutting, or rounded inputs
    is_usual: bool = True  # so common, and so quiet, that its noise excuses an error with nothing promised


Ladders = dict[Narrow, list[Kernel]]


def all_steady(kernels: list[Kernel]) -> list[Kernel]:
    """For kernels whose error is no matter of luck."""
    return [kernel._replace(steady=kernel.error) for kernel in kernels]


def unusual(kernels: list[Kernel]) -> list[Kernel]:
    return [kernel._replace(is_usual=False) for kernel in kernels]


def combine(ladders: Ladders, steps: Iterable[Narrow]) -> list[Kernel]:
    """Kernels that take all these steps. The errors of different steps are small, so they add."""
    return [
        Kernel(
            np.sum([each.error for each in parts], axis=0),
            max(each.rounding for each in parts),
            sum(each.steady for each in parts),
        )
        for parts in combinations(*(ladders[step] for step in steps))
    ]


def every_kernel(ladders: Ladders) -> list[Kernel]:
    return [kernel for kernels in ladders.values() for kernel in kernels]
