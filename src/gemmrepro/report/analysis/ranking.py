"""Which checks make the best examples. The report describes a ticket at the best one."""

import numpy as np
import pandas as pd

from gemmrepro.pipeline.cases.case import Case
from gemmrepro.report.analysis.checks import METRICS
from gemmrepro.report.analysis.environments import Environment


def rank_as_examples(checks: pd.DataFrame, case: Case, environments: list[Environment]) -> pd.Series:
    """Each check's place, from 0 for the best."""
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
