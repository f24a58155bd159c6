"""Why does it happen? A defect has its diagnosis, and a healthy output has the replay that gives its every bit."""

from dataclasses import dataclass

from gemmrepro.report.analysis.case_results import CaseResults
from gemmrepro.report.analysis.checks import Check
from gemmrepro.report.analysis.environments import Environment
from gemmrepro.report.analysis.result import ResultRow
from gemmrepro.report.findings.along_k import names_k, replay_hides_split
from gemmrepro.report.findings.faults import Fault

_CLEARLY_MORE = 1.2  # the ratio of mean errors from which one side is called the less accurate


@dataclass(frozen=True)
class Explanation:
    check: Check
    clearer: ResultRow | None  # the same defect on other data, which shows the k that it concerns
    by_accuracy: tuple[ResultRow, ResultRow] | None  # the worse side and the better, if their errors can be compared

    @property
    def is_about_as_accurate(self) -> bool:
        if not self.by_accuracy:
            return False
        worse, better = self.by_accuracy
        return _mean_error(worse) <= _CLEARLY_MORE * _mean_error(better)

    @property
    def is_of_order(self) -> bool:
        """Both sides keep full precision, and replays show that they add in different ways."""
        judgements = [side.judgement for side in self.check.sides if side.judgement and not replay_hides_split(side)]
        replays = [each.replay for each in judgements if each.replay and each.verdict == "rounding"]
        return len({replay.plan for replay in replays if replay.decisive}) == 2


@dataclass(frozen=True)
class OtherVariant:
    """A variant that the ticket does not speak of."""

    explanation: Explanation
    same_bits: list[Environment]  # where its pairs are equal at every point


@dataclass(frozen=True)
class Padding:
    """Outputs of inputs that were padded with zeros. The added rows or columns should be zero too."""

    outputs: int
    not_zero: int
    culprits: list[str]


def explanations(other_bug: Check | None, examples: list[Check], faults: list[Fault]) -> list[Explanation]:
    ran = [check for check in examples if check.status != "not-run"]
    notable = [check for check in ran if check.shows or check.at_fault]
    return [_explanation(check, faults) for check in [*filter(None, [other_bug]), *(notable or ran[:1])]]


def other_variants(data: CaseResults, examples: list[Check], explained: list[Explanation]) -> list[OtherVariant]:
    described = [check.variant for check in examples] + [each.clearer.variant for each in explained if each.clearer]
    checks = data.checks[~data.checks["variant"].isin(described) & ~data.checks["forced"]]
    found = []
    for _, variant in checks.groupby("variant", sort=False):
        same_bits = variant[variant.groupby("environment")["identical"].transform("all")]
        found.append(OtherVariant(_explanation(data.best(variant), []), data.environments_of(same_bits)))
    return found


def padding(data: CaseResults) -> Padding | None:
    padded = data.results[data.results["padding"].notna() & (data.results["origin"] == "measured")]
    not_zero = padded[padded["padding"] != 0]
    return Padding(len(padded), len(not_zero), list(not_zero["implementation"].unique())) if len(padded) else None


def _explanation(check: Check, faults: list[Fault]) -> Explanation:
    suspect, clearer = check.suspect, None
    # Constant data shows how many terms are lost, and other data shows which.
    if suspect.verdict == "defect" and not names_k(suspect):
        defects = [each.example for each in faults if each.kind == "defect"]
        same_code = [each for each in defects if each.implementation == suspect.implementation]
        clearer = next((each for each in same_code if names_k(each)), None)
    return Explanation(check, clearer, _by_accuracy(check))


def _by_accuracy(check: Check) -> tuple[ResultRow, ResultRow] | None:
    if len(check.sides) == 1 or not check.all_healthy:
        return None
    better, worse = sorted(check.sides, key=_mean_error)
    is_padded = worse.padding is not None or better.padding is not None
    if worse.inputs_sha256 != better.inputs_sha256 and not is_padded:
        return None  # one is cropped, so the two means are of different elements
    return worse, better


def _mean_error(result: ResultRow) -> float:
    return result.judgement.errors.mean_abs if result.judgement else 0
