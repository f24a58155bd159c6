"""A case's two tables, from its runs."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import pyarrow as pa
from threadpoolctl import threadpool_limits

from gemmrepro.judge.judgement import Judgement
from gemmrepro.machine import cores
from gemmrepro.pipeline.cases.case import Case
from gemmrepro.pipeline.results.runs import MODELLED, NO_MACHINE, StoredRun
from gemmrepro.pipeline.results.schema import COMPARISONS, RESULTS, table
from gemmrepro.pipeline.runner.judging import Key
from gemmrepro.pipeline.runner.records import Header, Run
from gemmrepro.pipeline.runner.store import Store
from gemmrepro.progress import progress
from gemmrepro.report.analysis.case_results import CaseResults
from gemmrepro.report.analysis.checks import STATUSES, Status
from gemmrepro.report.analysis.rows import rows_of
from gemmrepro.report.analysis.verdicts import Kept, judge_kept, kept_outputs

_MOST_THREADS = 4  # each holds one product's tensors, so this bounds the memory


def tabulate(
    case: Case, runs: Sequence[StoredRun], store: Store, toolkits: Iterable[str] = (), cache: Path | None = None
) -> tuple[pa.Table, pa.Table]:
    return tables_of(case, runs, judge_runs(case, runs, store, cache)[1], toolkits)


def judge_runs(
    case: Case, runs: Sequence[StoredRun], store: Store, cache: Path | None
) -> tuple[dict[Key, Kept], dict[Key, Judgement]]:
    """Where a model gives the bits of a measured output, the measured one's judgement stands."""
    kept: dict[Key, Kept] = {}
    judgements: dict[Key, Judgement] = {}
    for jobs, modelled in ((case.jobs, False), (case.model_jobs, True)):
        part = kept_outputs(jobs, [stored for stored in runs if (stored.machine == MODELLED) == modelled], store)
        threads = max(1, min(cores(), len(part), _MOST_THREADS))
        # Each thread gets its share of the cores for BLAS. If each took them all, they would only wait for each other.
        with threadpool_limits(cores() // threads, "blas"), progress(f"Judging {case.name}", len(part)) as advance:
            judgements = judge_kept(jobs, part, store, cache, advance, threads) | judgements
        kept = part | kept
    return kept, judgements


def tables_of(
    case: Case, runs: Sequence[StoredRun], judgements: dict[Key, Judgement], toolkits: Iterable[str] = ()
) -> tuple[pa.Table, pa.Table]:
    """Results and comparisons. Each of `toolkits` that no run covers gets `not-run` rows."""
    covered = {stored.run.header.toolkit for stored in runs}
    reason = "no GPU here, and no stored run"
    parts = [rows_of(case, stored, judgements) for stored in runs]
    parts += [rows_of(case, _absent(case, toolkit), {}, reason) for toolkit in toolkits if toolkit not in covered]
    results, comparisons = ([row for part in parts for row in part[i]] for i in (0, 1))
    results_table = table(results, RESULTS)
    symptom = statuses(case, results_table, table(comparisons, COMPARISONS))
    for row in comparisons:
        row["symptom"] = symptom[row["machine"], row["toolkit"]]
    return results_table, table(comparisons, COMPARISONS)


def _absent(case: Case, toolkit: str) -> StoredRun:
    return StoredRun(Run(Header("", "", case.name, {"name": NO_MACHINE}, toolkit, "", 0, {}, {}, {}), []))


def statuses(case: Case, results: pa.Table, comparisons: pa.Table) -> dict[tuple[str, str], Status]:
    """Whether the ticket's symptom shows, by machine and toolkit."""
    data = CaseResults(case, results, comparisons)
    places = data.results[["machine", "toolkit"]].drop_duplicates()
    found: dict[tuple[str, str], Status] = dict.fromkeys(
        zip(places["machine"], places["toolkit"], strict=True), "not-run"
    )
    for index, status in data.checks.groupby("environment")["status"].min().items():
        environment = data.environment(index)
        found[environment.machine, environment.toolkit] = STATUSES[status]
    return found
