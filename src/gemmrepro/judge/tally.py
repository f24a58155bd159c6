"""An output's distance from the exact product, added up piece by piece."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gemmrepro.judge.deviation import Deviation
from gemmrepro.judge.judgement import Errors


class Tally(NamedTuple):
    """The sums are over the elements where both values are finite."""

    largest: float = 0
    absolute: float = 0
    squares: float = 0
    exact_squares: float = 0
    finite: int = 0
    misrounded: int = 0
    non_finite: int = 0

    @classmethod
    def of(cls, residual: Deviation) -> "Tally":
        error = np.abs(residual.error).ravel()
        finite = int(np.count_nonzero(residual.finite))
        exact = residual.exact.ravel() if finite == error.size else residual.exact[residual.finite]
        non_finite = 0 if finite == error.size else int(np.count_nonzero(~np.isfinite(residual.out)))
        misrounded = int(np.count_nonzero(residual.misrounded))
        return cls(error.max(), error.sum(), float(error @ error), float(exact @ exact), finite, misrounded, non_finite)

    @classmethod
    def total(cls, tallies: Sequence["Tally"]) -> "Tally":
        largest, *others = zip(cls(), *tallies, strict=True)
        return cls(max(largest), *map(sum, others))

    def errors(self) -> Errors:
        with np.errstate(all="ignore"):
            relative = float(np.nan_to_num(np.sqrt(np.divide(self.squares, self.exact_squares))))
        mean = float(self.absolute / max(self.finite, 1))
        return Errors(float(self.largest), mean, relative, self.misrounded, self.non_finite)
