"""Copy a project's GPU runs to `recorded/`, for those who have no GPU."""

from pathlib import Path

from gemmrepro import atomic
from gemmrepro.pipeline.cases.case import Case
from gemmrepro.pipeline.results.runs import StoredRun, find_runs, store_of
from gemmrepro.pipeline.runner.records import Run
from gemmrepro.pipeline.runner.store import Store
from gemmrepro.report.analysis.compact import copy_outputs
from gemmrepro.report.analysis.verdicts import Kept, judge_kept, kept_outputs

BYTES_PER_CASE = 2 << 20


def record(case: Case, results: Path, recorded: Path) -> list[Kept]:
    """Returns the outputs that had no plan and no room. Their rows will have the verdict of the screen."""
    runs = {path: StoredRun(Run.read(path)) for path in find_runs(results, case.name)}
    measured = {path: stored for path, stored in runs.items() if "gpu" in stored.run.header.machine}
    store = store_of(results, None)
    kept = kept_outputs(case.jobs, measured.values(), store)
    judgements = judge_kept(case.jobs, kept, store, results / "verdicts")
    left_out = copy_outputs(kept, judgements, store, Store(recorded / "outputs"), BYTES_PER_CASE)
    for path in measured:
        atomic.write_bytes(recorded / path.relative_to(results), path.read_bytes())
    return left_out


def drop_unused_outputs(recorded: Path) -> None:
    used = {
        output.sha256 for path in find_runs(recorded) for point in Run.read(path).points for output in point.outputs
    }
    for path in recorded.glob("outputs/*"):
        if path.stem not in used:
            path.unlink()
