"""Run a job list on this machine: points are prepared and screened in parallel, and notable outputs are kept."""

import tempfile
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from gemmrepro.machine import cores
from gemmrepro.pipeline.runner.inputs import Inputs
from gemmrepro.pipeline.runner.jobs import JobList, Point, Series
from gemmrepro.pipeline.runner.judging import judge_build
from gemmrepro.pipeline.runner.measure import measure
from gemmrepro.pipeline.runner.records import Header, Message, PointRecord, Run
from gemmrepro.pipeline.runner.store import Store
from gemmrepro.pipeline.runner.worker_pool import Launches, WorkerPool

T = TypeVar("T")

# Per sweep, beside the ticket's own points. A sweep no longer than KEPT_POINTS is kept whole.
KEPT_POINTS = 16
KEPT_BYTES = 1 << 30
# Past those, so many defects are still kept if they are small, so that a bundle can prove each.
SMALL_DEFECTS, SMALL_BYTES = 256, 1024

_MAX_THREADS = 16
_IN_FLIGHT_ELEMENTS = 1 << 29
_SMALL_ELEMENTS = 1 << 20  # below this the interpreter's lock is the limit, and more threads only fight over it


def execute(
    jobs: JobList,
    launches: Launches,
    machine: dict[str, Any],
    toolkit: str,
    store: Store,
    *,
    timeout: float = 60,
    earlier: Iterable[Run] = (),
    progress: Callable[[], None] = lambda: None,
) -> Run:
    """`machine` holds at least a `name`. An output that one of the `earlier` runs has seen is not screened again."""
    date, started = datetime.now(UTC).isoformat(timespec="seconds"), time.monotonic()
    runs = (run for run in earlier if run.header.judge == judge_build())
    screens = {o.key: o.screen for run in runs for point in run.points for o in point.outputs}
    inputs, records, stored = Inputs(Path(jobs.folder)), [], set()
    messages: dict[tuple[str, str], Message] = {}  # the first of each implementation and reason
    with (
        tempfile.TemporaryDirectory(prefix="gemmrepro-", ignore_cleanup_errors=True) as scratch,
        closing(WorkerPool(jobs, launches, Path(scratch), timeout)) as pool,
    ):
        for series in jobs.series:
            task = partial(measure, jobs, series, pool=pool, inputs=inputs, known=screens.get)
            points_left, bytes_left, defects_left = KEPT_POINTS, KEPT_BYTES, SMALL_DEFECTS
            for point, (record, arrays, said) in zip(series.points, _in_order(task, series), strict=True):
                size = sum(array.nbytes for array in arrays)
                wanted = len(series.points) <= KEPT_POINTS or _is_notable(record, jobs.watched)
                kept = list(zip(record.outputs, arrays, strict=True))
                if point.keep or (wanted and points_left > 0 and size <= bytes_left):
                    points_left, bytes_left = points_left - (not point.keep), bytes_left - size
                else:
                    kept = [(o, x) for o, x in kept if o.screen.verdict == "defect" and x.nbytes <= SMALL_BYTES]
                    kept = kept[:defects_left]
                    defects_left -= len(kept)
                for output, array in kept:
                    store.put(output.sha256, array)
                    stored.add(output.sha256)
                for message in said:
                    messages.setdefault((message.implementation, message.reason), message)
                records.append(record)
                progress()
        workers, loads = pool.provenance(), pool.loads()
    header = Header(
        run_id=uuid.uuid4().hex,
        date=date,
        case=jobs.case,
        machine=machine,
        toolkit=toolkit,
        judge=judge_build(),
        seconds=round(time.monotonic() - started, 1),
        inputs={series.variant: series.digest for series in jobs.series},
        settings={s.variant: {job.name: job.digest for job in s.implementations} for s in jobs.series},
        workers=workers,
        kept=sorted(stored),
    )
    return Run(header, records, list(messages.values()), loads)


def _is_notable(record: PointRecord, watched: list[list[str]]) -> bool:
    if any(output.screen.verdict != "rounding" for output in record.outputs):
        return True
    first = {r.implementation: r.output for r in record.results if r.repeat == 0 and r.output is not None}
    gaps = (record.between(first[left], first[right]) for left, right in watched if {left, right} <= first.keys())
    return any(gap and gap.differing for gap in gaps)


def _in_order(task: Callable[[Point], T], series: Series) -> Iterator[T]:
    """Unlike `Executor.map`, this runs only a few points ahead, which bounds memory and scratch space."""
    elements = max(series.problem_at(point).elements for point in series.points)
    useful = 3 if elements < _SMALL_ELEMENTS else max(_IN_FLIGHT_ELEMENTS // elements, 1)
    threads = min(useful, _MAX_THREADS, cores())
    pool, pending = ThreadPoolExecutor(threads), deque[Future[T]]()
    try:
        for point in series.points:
            pending.append(pool.submit(task, point))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
