"""Looking for the ticket's symptom: does this pair differ here, or is this implementation wrong here?

A *check* asks that of one point in one environment. Its *subjects* are the one or two implementations that it looks at.
"""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import pandas as pd

from gemmrepro.pipeline.cases.case import Case
from gemmrepro.pipeline.cases.symptom import Observation, Symptom
from gemmrepro.pipeline.runner.jobs import Axes
from gemmrepro.report.analysis.environments import Environment
from gemmrepro.report.analysis.result import ResultRow

Subjects = tuple[str, ...]
Status = Literal["reproduced", "reproduced-nearby", "reproduced-forced", "inconclusive", "not-reproduced", "not-run"]
STATUSES: tuple[Status, ...] = get_args(Status)  # where checks disagree, the earliest status speaks for them all
METRICS = ("max_diff", "mean_diff", "sum_diff")

PLACE = ["environment", "point"]

# What a check needs of each side's result.
_SIDE_COLUMNS = [
    *PLACE,
    "variant",
    "status",
    "wrong",
    "crashed",
    "undecided",
    "judged",
    "max_error",
    "mean_error",
    "non_finite",
]


@dataclass(frozen=True, eq=False)
class Check:
    environment: Environment
    subjects: Subjects
    sides: tuple[ResultRow, ...]  # of each subject, the first repeat that is at fault, or else the first repeat
    figures: dict[str, float]  # by metric: between the pair, or against the exact product
    shows: bool | None  # None if the results do not decide
    identical: bool  # the pair has the same bits
    faulty_repeats: int  # of the side that has the most
    repeats: int
    status: Status
    forced: bool  # these subjects have the suspected cause switched on by hand
    observation: Observation | None  # what the ticket says of this very point
    reported: dict[str, float]  # the ticket's figures for this point, or else for these subjects

    @property
    def point(self) -> str:
        return self.sides[0].point

    @property
    def variant(self) -> str:
        return self.sides[0].variant

    @property
    def axes(self) -> Axes:
        return self.sides[0].axes

    @property
    def suspect(self) -> ResultRow:
        """The side with the most to answer for."""
        return max(self.sides, key=lambda side: side.gravity)

    @property
    def at_fault(self) -> bool:
        return any(side.wrong or side.crashed for side in self.sides)

    @property
    def all_healthy(self) -> bool:
        """Whether every side has a verdict, and none is wrong."""
        return all(side.decision == "pass" for side in self.sides)

    @property
    def non_finite(self) -> int:
        """How many elements are NaN or infinite, on the side that has the most."""
        return max((side.judgement.errors.non_finite for side in self.sides if side.judgement), default=0)

    @property
    def is_intermittent(self) -> bool:
        return 0 < self.faulty_repeats < self.repeats


def jobs_that_ran(results: pd.DataFrame) -> pd.DataFrame:
    """One row for each implementation, point and environment, which sums up its repeats."""
    ran = results.loc[results["status"].isin(["ok", "failed"]), ["implementation", *_SIDE_COLUMNS]]
    position = ran.index.to_series()
    repeats = ran[["implementation", *PLACE, "wrong", "crashed"]].assign(
        position=position,
        position_if_wrong=position.where(ran["wrong"]),
        position_if_crashed=position.where(ran["crashed"]),
        failed=ran["status"] == "failed",
        inconclusive=ran["undecided"] & (ran["status"] == "ok"),
    )
    jobs = repeats.groupby(["implementation", *PLACE], sort=False, as_index=False)
    return jobs.agg(
        first=("position", "min"),
        first_wrong=("position_if_wrong", "min"),
        first_crashed=("position_if_crashed", "min"),
        repeats=("position", "size"),
        wrong=("wrong", "sum"),
        crashed=("crashed", "sum"),
        failed=("failed", "any"),
        inconclusive=("inconclusive", "any"),
    )


def check_subjects(
    subjects: Subjects, symptom: Symptom, results: pd.DataFrame, comparisons: pd.DataFrame, jobs: pd.DataFrame
) -> pd.DataFrame:
    """One check for each point and environment where every subject ran.

    `left_row` and `right_row` are the sides' positions in `results`. With one subject they are the same.
    """
    is_pair = len(subjects) == 2
    fault = "crashed" if symptom.crash and not is_pair else "wrong"
    left_jobs, right_jobs = (jobs[jobs["implementation"] == name] for name in (subjects[0], subjects[-1]))
    both = left_jobs.merge(right_jobs, on=PLACE, suffixes=("_left", "_right"))
    left_row = both[f"first_{fault}_left"].fillna(both["first_left"]).astype(int)
    right_row = both[f"first_{fault}_right"].fillna(both["first_right"]).astype(int)
    narrow = results[_SIDE_COLUMNS]
    left, right = (narrow.iloc[rows.to_numpy()].reset_index(drop=True) for rows in (left_row, right_row))

    if is_pair:
        # A pair is compared by its first repeats. That would hide a side which is wrong only now and then.
        later_fault = (left_row != both["first_left"]) | (right_row != both["first_right"])
        answers = _whether_they_differ(subjects, symptom, both[PLACE], comparisons, left, right, later_fault)
    else:
        shows = both[f"{fault}_left"] > 0
        undecided = both["failed_left"] if symptom.crash else both["failed_left"] | both["inconclusive_left"]
        answers = {"shows": shows, "unclear": undecided & ~shows, "identical": False}
        answers |= {"max_diff": left["max_error"], "mean_diff": left["mean_error"], "sum_diff": np.nan}

    left_is_worse = both[f"{fault}_left"] >= both[f"{fault}_right"]
    return pd.DataFrame(
        {
            **{column: left[column] for column in (*PLACE, "variant")},
            "left": subjects[0],
            "right": subjects[1] if is_pair else "",
            "left_row": left_row,
            "right_row": right_row,
            **answers,
            "faulty_repeats": both[f"{fault}_left"].where(left_is_worse, both[f"{fault}_right"]),
            "repeats": both["repeats_left"].where(left_is_worse, both["repeats_right"]),
            "failed": (left["status"] == "failed") | (right["status"] == "failed"),
            "at_fault": left["wrong"] | left["crashed"] | right["wrong"] | right["crashed"],
            "unjudged": left["undecided"] | right["undecided"],
            "judged_in_full": (left["judged"] == "full") & (right["judged"] == "full"),
        }
    )


def _whether_they_differ(
    pair: Subjects,
    symptom: Symptom,
    places: pd.DataFrame,
    comparisons: pd.DataFrame,
    left: pd.DataFrame,
    right: pd.DataFrame,
    later_fault: pd.Series,
) -> dict[str, object]:
    of_the_pair = comparisons[comparisons["left"].isin(pair) & comparisons["right"].isin(pair)]
    compared = places.merge(of_the_pair, on=PLACE, how="left")
    is_known = compared["status"] == "ok"
    differs = compared["not_close" if symptom.allclose else "differing"] > 0
    by_enough = pd.Series(True, compared.index)
    for metric, least in symptom.above.items():
        by_enough &= compared[metric] > least
    # The figures leave out what is not finite, so a NaN on one side alone passes any threshold.
    by_enough |= left["non_finite"] != right["non_finite"]
    return {
        "shows": later_fault | (is_known & differs & by_enough),
        "unclear": ~later_fault & ~is_known,
        "identical": compared["identical"].eq(True) & ~later_fault,
        **{metric: compared[metric].mask(later_fault) for metric in METRICS},
    }


def of_tickets_call(checks: pd.DataFrame) -> pd.Series:
    """Which checks lie at one of the ticket's own points, with nothing forced."""
    return (checks["observation"] >= 0) & ~checks["forced"]


def status_ranks(checks: pd.DataFrame) -> pd.Series:
    """Each check's place in STATUSES. Only the ticket's own points, with nothing forced, can speak against it."""
    is_tickets_own = of_tickets_call(checks)
    first_that_holds: dict[Status, pd.Series] = {
        "reproduced-forced": checks["shows"] & checks["forced"],
        "reproduced": checks["shows"] & is_tickets_own,
        "reproduced-nearby": checks["shows"],
        "inconclusive": checks["unclear"] & is_tickets_own,
        "not-reproduced": is_tickets_own,
    }
    ranks = [STATUSES.index(status) for status in first_that_holds]
    return pd.Series(np.select(list(first_that_holds.values()), ranks, STATUSES.index("not-run")), checks.index)


def rank_as_examples(checks: pd.DataFrame, case: Case, environments: list[Environment]) -> pd.Series:
    """Each check's place, from 0 for the best. The report describes a ticket at the best one."""
    toolkit = checks["environment"].map({index: each.toolkit for index, each in enumerate(environments)})
    bisected = [index for index, each in enumerate(environments) if each.bisected]
    is_tickets_own = checks["observation"] >= 0
    # In order of weight. Of two values the lower is better, and False is lower than True.
    keys = [
        checks["status"],
        ~is_tickets_own,
        ~(is_tickets_own & checks["at_fault"]),  # a harmless run of the ticket's call must not hide a wrong one
        checks["subjects_order"],
        checks["observation"] != 0,
        ~checks["judged_in_full"],
        toolkit != case.document.ticket.toolkit,
        checks["environment"].isin(bisected),
        _distance_from_ticket(checks, case),
    ]
    order = np.lexsort([key.to_numpy() for key in reversed(keys)])
    return pd.Series(np.argsort(order), checks.index)


def _distance_from_ticket(checks: pd.DataFrame, case: Case) -> pd.Series:
    """The logarithm of the largest factor between one of our figures and the ticket's."""
    distance = np.zeros(len(checks))
    for metric in METRICS:
        reported = [dict[str, float](seen.reported.items()).get(metric, np.nan) for seen in case.symptom.observations]
        # The index -1 stands for no observation, and picks the NaN at the end.
        theirs = np.array([*reported, np.nan])[checks["reported_by"].to_numpy()]
        with np.errstate(all="ignore"):
            distance = np.fmax(distance, np.abs(np.log(checks[metric].to_numpy(float) / theirs)))
    return pd.Series(distance, checks.index)
