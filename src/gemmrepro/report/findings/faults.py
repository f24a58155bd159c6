"""Everything that went wrong in a case's runs, whether or not the ticket speaks of it."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np
import pandas as pd

from gemmrepro.report.analysis.case_results import MODELS, CaseResults
from gemmrepro.report.analysis.environments import Environment, grouped
from gemmrepro.report.analysis.gate import past_outputs
from gemmrepro.report.analysis.points import Points
from gemmrepro.report.analysis.result import ResultRow

# `forbidden` is a narrow step that the call forbade. `unsteady` is other bits on each run, with none of them wrong.
Kind = Literal["defect", "forbidden", "failed", "inconclusive", "unsteady"]
KINDS: tuple[Kind, ...] = get_args(Kind)  # the gravest first

_JOB = ["implementation", "environment", "point"]
_COLUMNS = [*_JOB, "variant", "status", "verdict", "wrong", "undecided", "judged", "output_sha256"]


@dataclass(frozen=True)
class Fault:
    kind: Kind
    points: Points
    environments: list[Environment]
    faulty_runs: int  # in each of the environments
    runs: int  # at those points, which is more than one each if the case has `repeats`
    example: ResultRow

    @property
    def implementation(self) -> str:
        return self.example.implementation

    @property
    def is_bug(self) -> bool:
        return self.kind in ("defect", "forbidden") and self.example.origin == "measured"


def faults(data: CaseResults) -> list[Fault]:
    """The gravest first. Environments in which a fault hits the same points equally often share one."""
    ran = data.results[_COLUMNS]
    ran = ran[(ran["environment"] != MODELS) & ran["status"].isin(["ok", "failed"])]
    if ((ran["status"] == "ok") & ran["implementation"].isin(data.symptom.subjects)).any():
        ran = ran[~ran["implementation"].isin(past_outputs(data.case))]
    ran = ran.assign(kind=_kinds(ran), runs=ran.groupby(_JOB)["point"].transform("size"))
    faulty = data.in_order(ran[ran["kind"] != ""])
    groups = faulty.groupby(["kind", "variant", "implementation", "environment"], sort=False)
    apart = [_in_one_environment(data, rows) for _, rows in groups]
    alike = grouped(apart, lambda each: (each.kind, each.implementation, each.points, each.faulty_runs, each.runs))
    return sorted(
        map(_merged, alike.values()), key=lambda fault: (KINDS.index(fault.kind), fault.environments[0].bisected)
    )


def _kinds(ran: pd.DataFrame) -> pd.Series:
    """Of each result. It is empty for a healthy one."""
    first_that_holds = {
        "failed": ran["status"] == "failed",
        "defect": ran["verdict"] == "defect",
        "inconclusive": ran["undecided"],
        "forbidden": ran["wrong"],
    }
    kinds = pd.Series(np.select(list(first_that_holds.values()), list(first_that_holds), ""), ran.index)
    jobs = ran.assign(is_healthy=kinds == "").groupby(_JOB)
    is_unsteady = jobs["is_healthy"].transform("all") & (jobs["output_sha256"].transform("nunique") > 1)
    return kinds.mask(is_unsteady, "unsteady")


def _in_one_environment(data: CaseResults, rows: pd.DataFrame) -> Fault:
    runs = int(rows.drop_duplicates("point")["runs"].sum())
    example = data.result((rows["judged"] == "full").idxmax())
    return Fault(rows["kind"].iloc[0], data.points_of(rows), [example.environment], len(rows), runs, example)


def _merged(alike: list[Fault]) -> Fault:
    best = min(alike, key=lambda fault: fault.example.judged != "full")
    return replace(best, environments=[each for fault in alike for each in fault.environments])
