"""A verdict on its way to becoming a `Judgement`."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gemmrepro.core.formats import Array
from gemmrepro.judge.judgement import Basis, Reason, Replay, Verdict, Where
from gemmrepro.judge.steps import Narrow
from gemmrepro.products.judging.residual import Residual


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    basis: Basis
    reasons: list[Reason]
    explanations: list[list[Narrow]] = field(default_factory=list)
    k: list[list[int]] = field(default_factory=list)
    is_wrong: Callable[[Residual], Array] | None = None  # for a defect that spares part of the output: what it hit
    above: float = -1  # it hit only elements that use more than this share of the bound, which spares most tiles a look
    where: Where = field(default_factory=dict)  # for one that was seen in a part of the output: that part
    replay: Replay | None = None
    coverage: Reason | None = None
    is_final: bool = False  # the error is so large that no plan could give it

    @property
    def is_excused(self) -> bool:
        """Whether it passes, or would with the right promise."""
        return self.verdict == "rounding" or bool(self.explanations)
