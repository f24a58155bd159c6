"""Whether the ticket's symptom shows, in each environment."""

import pyarrow as pa

from gemmrepro.pipeline.cases.case import Case
from gemmrepro.report.analysis.case_results import CaseResults
from gemmrepro.report.analysis.checks import STATUSES, Status


def statuses(case: Case, results: pa.Table, comparisons: pa.Table) -> dict[tuple[str, str], Status]:
    """By machine and toolkit."""
    data = CaseResults(case, results, comparisons)
    places = data.results[["machine", "toolkit"]].drop_duplicates()
    found: dict[tuple[str, str], Status] = dict.fromkeys(
        zip(places["machine"], places["toolkit"], strict=True), "not-run"
    )
    for index, status in data.checks.groupby("environment")["status"].min().items():
        environment = data.environment(index)
        found[environment.machine, environment.toolkit] = STATUSES[status]
    return found
