"""The ticket's own figures beside ours: beside those that were measured, and those of the case's models."""

from dataclasses import dataclass
from decimal import Decimal

import pandas as pd

from gemmrepro.pipeline.cases.symptom import Observation
from gemmrepro.report.analysis.case_results import MODELS, CaseResults
from gemmrepro.report.analysis.checks import METRICS, Check
from gemmrepro.report.analysis.environments import Environment, grouped
from gemmrepro.report.analysis.points import Points

# Other random draws move a mean or a sum by a percent or two, and a maximum by up to a power of two.
_MEAN_SPREAD = 0.05
_MAX_SPREAD = 2
_FEWEST_DIGITS = 3


@dataclass(frozen=True)
class OurFigure:
    value: float  # rounded to the ticket's digits
    fits: bool
    environments: list[Environment]


@dataclass(frozen=True)
class TicketFigure:
    check: Check  # one of those that the figure is of
    points: Points  # if there are several, our figure is the largest
    metric: str
    value: float
    ours: list[OurFigure]

    def is_exact_in(self, environment: Environment) -> bool:
        return any(each.value == self.value and environment in each.environments for each in self.ours)


@dataclass(frozen=True)
class Candidate:
    """One of the case's `models`: what the ticket's GPU may have done."""

    name: str
    point: Points
    plans: dict[str, str]  # by implementation
    figures: dict[str, float]
    reported: dict[str, float]
    fits: bool  # the ticket's figures or, if it gives none, its symptom


def ticket_figures(data: CaseResults) -> list[TicketFigure]:
    found = []
    own = data.checks[data.checks["observation"] >= 0]
    for _, checks in own.groupby(["forced", "observation"]):
        check = data.check(checks.index[0])
        for metric, value in check.reported.items():
            if checks[metric].notna().any():
                ours = _our_figures(data, checks, metric, value)
                found.append(TicketFigure(check, data.points_of(checks), metric, value, ours))
    return found


def candidates(data: CaseResults) -> list[Candidate]:
    found = [_candidate(data, seen, name) for seen in data.symptom.observations for name in data.case.document.models]
    return [candidate for candidate in found if candidate]


def fits(ours: dict[str, float], theirs: dict[str, float]) -> bool | None:
    """Whether our figures could be the ticket's, given other random draws and the digits that it left out.

    None if there is no metric that both have.
    """

    def is_near(metric: str, value: float) -> bool:
        if metric == "max_diff":
            return value / _MAX_SPREAD <= ours[metric] <= value * _MAX_SPREAD
        last_digit = 10.0 ** int(_decimal(value).as_tuple().exponent) if value else 0
        return abs(ours[metric] - value) <= max(_MEAN_SPREAD * value, last_digit / 2)

    answers = [is_near(metric, value) for metric, value in theirs.items() if metric in ours]
    return all(answers) if answers else None


def is_as_reported(ours: dict[str, float], theirs: dict[str, float]) -> bool:
    """Whether our figures are the ticket's, to every digit that it gives."""
    return all(_rounded(ours[metric], value) == value for metric, value in theirs.items() if metric in ours)


def _rounded(ours: float, reported: float) -> float:
    return float(f"{ours:.{digits_of(reported)}g}")


def digits_of(reported: float) -> int:
    """How many significant digits a figure needs, to be compared with this one of the ticket's."""
    return max(_FEWEST_DIGITS, len(_decimal(reported).as_tuple().digits))


def _decimal(value: float) -> Decimal:
    return Decimal(repr(value)).normalize()


def _our_figures(data: CaseResults, checks: pd.DataFrame, metric: str, reported: float) -> list[OurFigure]:
    largest = checks.groupby("environment")[metric].max().dropna()
    alike = grouped(largest.index, lambda index: _rounded(largest[index], reported))
    return [
        OurFigure(value, bool(fits({metric: value}, {metric: reported})), [data.environment(each) for each in indices])
        for value, indices in alike.items()
    ]


def _candidate(data: CaseResults, seen: Observation, name: str) -> Candidate | None:
    """None if that model does not cover the observation's subjects."""
    plans = data.case.document.models[name]
    if not set(seen.subjects) <= plans.keys():
        return None
    checks = data.checks_of(tuple(f"{subject}+{name}" for subject in seen.subjects))
    checks = checks[(checks["environment"] == MODELS) & checks["point"].isin(data.points_seen(seen))]
    checks = checks[~checks["unclear"]].head(1)
    if checks.empty:
        return None
    figures = {metric: float(checks[metric].iloc[0]) for metric in METRICS if checks[metric].notna().all()}
    reported = dict[str, float](seen.reported.items())
    is_near = fits(figures, reported)
    return Candidate(
        name=name,
        point=data.points_of(checks),
        plans={subject: plans[subject] for subject in seen.subjects},
        figures=figures,
        reported=reported,
        fits=bool(checks["shows"].iloc[0]) if is_near is None else is_near,
    )
