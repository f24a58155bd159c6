"""How closely an error follows a pattern, and how sure that is."""

from typing import NamedTuple

import numpy as np

from gemmrepro.core.formats import Array
from gemmrepro.judge.thresholds import ENOUGH, FEWEST_PARTS, SIGNIFICANT


class Slope(NamedTuple):
    """Of the error on a pattern: 1 if the error holds the pattern once, and 0 if it has none of it."""

    value: float
    standard_error: float  # infinite if too few elements carry the pattern
    plain_error: float  # what it would be if all noise were equal and independent

    def exceeds(self, least: float) -> bool:
        """And is not zero by any chance."""
        return self.value > max(least, SIGNIFICANT * self.standard_error)


def slope(seen: Array, pattern: Array) -> Slope:
    """By least squares. The standard error is the largest of several, each of which allows for one kind of noise."""
    squares = np.square(pattern)
    length = squares.sum()
    if not 0 < length < np.inf:
        return Slope(0, np.inf, np.inf)
    value = float(np.sum(seen * pattern) / length)
    rest, carrying = seen - value * pattern, pattern != 0
    plain_error = float(np.sqrt(np.mean(np.square(rest[carrying])) / length))
    # Noise that is unequal, or is shared along rows or along columns (Liang and Zeger, 1986).
    variances = [np.square((rest * pattern).sum(axes)).sum() for axes in ((), (1,), (2,))]
    # Noise that changes slowly, as on smooth data: how well it agrees with the pattern moved along (Bartlett, 1935).
    spectra = [np.square(np.abs(np.fft.fft(values[carrying]))) for values in (rest, pattern)]
    variances.append(np.dot(*spectra) / carrying.sum() ** 2)
    return Slope(
        value,
        float(np.nan_to_num(np.sqrt(max(variances)) / length * doubt(squares), nan=np.inf, posinf=np.inf)),
        plain_error,
    )


def doubt(parts: Array) -> float:
    """What a standard error is multiplied by, where it rests on few of these parts.

    With few, the noise can seem small by luck (Student's t). Under this factor `SIGNIFICANT` standard errors have a
    chance of at most 1e-6, at four equal parts, and of 2e-8 at eight.
    """
    equal_parts = float(1 / np.square(parts / parts.sum()).sum())  # that would be as evenly spread
    return max(ENOUGH / equal_parts, 1) ** 2 if equal_parts >= FEWEST_PARTS else np.inf
