"""What to do about an example. A control is recommended only where its own run removed the symptom."""

from dataclasses import dataclass

from gemmrepro.judge.judgement import Tolerance
from gemmrepro.report.analysis.checks import Check
from gemmrepro.report.findings.controls import EFFECTS, ControlTrial


@dataclass(frozen=True)
class Advice:
    check: Check
    best: ControlTrial | None  # of the controls that were tried on that check's sweep
    limits: list[ControlTrial]  # the same control, where it did something else or cured other subjects elsewhere
    tolerance: Tolerance | None

    @property
    def workaround(self) -> ControlTrial | None:
        return self.best if self.best and self.best.effect == "removes" else None

    @property
    def works_everywhere(self) -> bool:
        """Whether the best control did the same in every environment where these subjects show the symptom."""
        return not any(limit.subjects == self.check.subjects for limit in self.limits)


def advice(examples: list[Check], trials: list[ControlTrial]) -> list[Advice]:
    found = []
    for check in (check for check in examples if check.shows):
        tried = [trial for trial in trials if trial.is_of(check)]
        best = min(tried, key=lambda trial: (EFFECTS.index(trial.effect), -len(trial.environments)), default=None)
        limits = [trial for trial in trials if best and _says_more(trial, best)]
        found.append(Advice(check, best, limits, _tolerance(check)))
    return found


def _says_more(trial: ControlTrial, best: ControlTrial) -> bool:
    ours, theirs = ((each.control, each.variant, each.forced, len(each.subjects)) for each in (trial, best))
    if ours != theirs:
        return False
    helps_elsewhere = trial.effect == "removes" and not set(trial.environments) <= set(best.environments)
    return trial.effect != best.effect or helps_elsewhere


def _tolerance(check: Check) -> Tolerance | None:
    """It is derived for full precision, so it is offered only where every side keeps that."""
    tolerances = [side.judgement.tolerance for side in check.sides if side.judgement and side.judgement.tolerance]
    if not tolerances or any(side.verdict != "rounding" for side in check.sides):
        return None
    widest = max(tolerances, key=lambda each: each.atol)
    return Tolerance(widest.atol, max(each.rtol for each in tolerances), widest.misses)
