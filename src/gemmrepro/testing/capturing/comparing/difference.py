"""What `gemmrepro.compare` returns. wording.py has its sentences."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gemmrepro.errors import InputError
from gemmrepro.judge.judgement import Judgement
from gemmrepro.testing.capturing.calls import Ran

# One side is called more accurate only if the other's mean error is this many times larger, as in `gemmrepro check`.
_CLEARLY_LARGER = 1.05
# The search tries hundreds of plans, and a wrong one gives a differing element's last bit about every other time.
_ENOUGH_TO_TELL_PLANS = 8


class Gap(NamedTuple):
    """How far apart the outputs of one pair of products are."""

    module: str
    relative: float | None  # the difference's norm over the output's; None if only their hashes are known to differ


@dataclass(frozen=True)
class First:
    """The first product whose outputs differ. Each pair of values is the left run's and then the right run's."""

    module: str
    call: str
    backward: bool
    position: int  # among the pairs, from 0
    differing_inputs: list[str]
    left: Judgement | None  # None if a saved capture had not judged this call, or the judge cannot read it
    right: Judgement | None
    changes: dict[str, tuple[Any, Any]]
    last_agreed: str | None  # the module of the last product whose outputs were equal
    between: tuple[list[Ran], list[Ran]]  # what ran from there to here
    differing_elements: int | None = None  # None if only hashes are known
    # Python code for some settings, and whether both calls gave the same bits when they were made again under each.
    tried: dict[str, bool] = field(default_factory=dict)
    _write_case: Callable[[Path], Path] | None = field(default=None, repr=False, compare=False)

    @property
    def same_inputs(self) -> bool:
        return not self.differing_inputs

    @property
    def _has_few_differences(self) -> bool:
        return self.differing_elements is not None and self.differing_elements < _ENOUGH_TO_TELL_PLANS

    @property
    def setting(self) -> str | None:
        return next((code for code, helped in self.tried.items() if helped), None)

    @property
    def more_accurate(self) -> Literal["left", "right"] | None:
        if not self.same_inputs or self.left is None or self.right is None:
            return None
        left, right = self.left.errors, self.right.errors
        if left.non_finite != right.non_finite:
            return "left" if left.non_finite < right.non_finite else "right"
        if right.mean_abs > _CLEARLY_LARGER * left.mean_abs:
            return "left"
        return "right" if left.mean_abs > _CLEARLY_LARGER * right.mean_abs else None

    def save_case(self, folder: str | Path) -> Path:
        """Writes the inputs, both outputs and both calls as a case, and returns its path."""
        if not self.same_inputs:
            raise InputError("a case has one set of inputs, and these two products had different ones")
        if self._write_case is None:
            raise InputError("a case needs tensors, which a capture does not keep; give `compare` two functions")
        return self._write_case(Path(folder))


@dataclass(frozen=True)
class Difference:
    first: First | None  # None if every pair of products agrees
    growth: list[Gap]  # for every pair, in the left run's order
    unpaired: tuple[list[Ran], list[Ran]]  # each run's products that have no partner
    not_seen: tuple[dict[str, int], dict[str, int]]  # each run's calls that may hide a product, by reason
    same_results: bool | None  # of the tensors that the functions returned; None if those cannot be lined up
    machines: tuple[dict[str, str], dict[str, str]]  # of saved captures

    def __str__(self) -> str:
        from gemmrepro.testing.capturing.comparing.wording import describe  # which imports this module

        return describe(self)
