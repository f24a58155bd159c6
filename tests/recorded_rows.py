"""The rows of the shipped runs. They have the verdicts that were made beside the GPU, with no replay."""

from functools import cache
from pathlib import Path

from gemmrepro.pipeline.cases.case import load_case
from gemmrepro.pipeline.results.runs import StoredRun, find_runs
from gemmrepro.pipeline.results.schema import COMPARISONS, RESULTS
from gemmrepro.pipeline.runner.records import Run
from gemmrepro.report.analysis.case_results import CaseResults
from gemmrepro.report.analysis.rows import rows_of
from gemmrepro.report.findings import findings

ROOT = Path(__file__).parents[1]
CASES = sorted(path.stem for path in ROOT.glob("config/cases/*.yaml"))


@cache
def recorded_rows(name):
    """The case, its results and its comparisons."""
    case, results, comparisons = load_case(ROOT / f"config/cases/{name}.yaml"), [], []
    for path in find_runs(ROOT / "recorded", name):
        some_results, some_comparisons = rows_of(case, StoredRun(Run.read(path), recorded=True), {})
        results += [dict.fromkeys(RESULTS.names) | row for row in some_results]
        comparisons += [dict.fromkeys(COMPARISONS.names) | row for row in some_comparisons]
    return case, results, comparisons


@cache
def recorded_data(name):
    return CaseResults.of_rows(*recorded_rows(name))


@cache
def recorded_findings(name):
    return findings(recorded_data(name))
