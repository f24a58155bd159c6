"""Runs searches side by side, in processes that each have their own workers.

A search spends its time in Python, making inputs and checking outputs, so threads would not do.
"""

import faulthandler
import math
import multiprocessing
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import accumulate
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from gemmrepro.errors import InputError
from gemmrepro.hunting.found import Found
from gemmrepro.hunting.running import CallResult
from gemmrepro.hunting.search import search
from gemmrepro.hunting.space import DATA_FIELDS, SearchPoint
from gemmrepro.hunting.trials import SearchSettings
from gemmrepro.machine import cores
from gemmrepro.pipeline.hunts.in_worker import InWorker
from gemmrepro.pipeline.hunts.target import Target
from gemmrepro.pipeline.results.hunts import Searched, StoredFault
from gemmrepro.pipeline.runner.jobs import JobList
from gemmrepro.pipeline.runner.launch import Launch
from gemmrepro.pipeline.runner.worker import HUNTING
from gemmrepro.pipeline.runner.worker_pool import WorkerPool

_SECONDS_BETWEEN_COUNTS = 1
_SECONDS_BETWEEN_LINES = 5
_SECONDS_OVER = 10  # that the last output may take to judge, once its call has had the whole timeout
_SECONDS_TO_END = 6  # in which a process stops its workers
_STORED_REFUSALS = 5
_MOST_USUAL_WORKERS = 8  # they take turns on one GPU, and each has a context of up to a gigabyte there


@dataclass(frozen=True)
class Task:
    target: Target
    launch: Launch
    seed: int
    only: SearchPoint | None = None  # the one call to make, in place of a search


@dataclass(frozen=True)
class Budget:
    seconds: float  # for all tasks together
    workers: int
    timeout: float  # after which a call counts as hung
    calls: int | None = None  # for each task


def usual_workers() -> int:
    return min(cores(), _MOST_USUAL_WORKERS)


@dataclass(frozen=True)
class _SoFar:
    """What a search that is under way has found."""

    searched: Searched


@dataclass(frozen=True)
class _Broken:
    """A search has ended by a fault in gemmrepro. What it had found still stands."""

    reason: str


class _Share:
    """Some tasks, the process that works through them, and what it has sent."""

    def __init__(self, tasks: Sequence[Task], budget: Budget) -> None:
        self._tasks, self._budget = tasks, budget
        self._deadline = time.monotonic() + budget.seconds
        self.done: list[Searched] = []
        self._so_far: Searched | None = None
        self._start()

    @property
    def is_done(self) -> bool:
        return len(self.done) == len(self._tasks)

    @property
    def results(self) -> list[Searched]:
        """One for each task, as if the hunt ended now."""
        begun = [*self.done, *([self._so_far] if self._so_far else [])]
        unbegun = [task.target.name for task in self._tasks[len(begun) :]]
        return begun + [
            Searched(name=name, status="not-run", reason="the hunt ended before its first call") for name in unbegun
        ]

    def receive(self, statuses: Counter[str]) -> None:
        """The process sends the statuses of its latest calls, what a search found, or the error that stopped it."""
        try:
            message = self.pipe.recv()
        except (EOFError, OSError):
            message = self._after_a_death()
        if isinstance(message, Exception):
            raise message
        if isinstance(message, _Broken):
            message = self.results[len(self.done)].model_copy(update={"status": "broken", "reason": message.reason})
        if isinstance(message, _SoFar):
            self._so_far = message.searched
        elif isinstance(message, Searched):
            self.done.append(message)
            self._so_far = None
        else:
            statuses += message
        if self.pipe.closed and not self.is_done:
            self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # a fork would hold the others' pipes open after a kill
        self.pipe, theirs = context.Pipe(duplex=False)
        arguments = (self._tasks[len(self.done) :], self._budget, self._deadline, theirs)
        self.process = context.Process(target=_run_share, args=arguments, daemon=True)
        self.process.start()
        theirs.close()

    def _after_a_death(self) -> _Broken:
        """As when a reference crashes, or memory runs out. That costs the rest of one search, and no fault."""
        self.pipe.close()
        self.process.join()
        code = self.process.exitcode or 0
        how = f"signal {-code}" if code < 0 else f"status {code}"
        return _Broken(f"its searching process ended with {how}; if memory ran out, give fewer workers")


def results_so_far(tasks: Sequence[Task], budget: Budget) -> Generator[list[Searched], None, None]:
    """Gives one result for each task, at once and then whenever they change. Closing it ends the searches.

    Neighbours go to the same process, since they tend to need the same worker.
    """
    shares: list[_Share] = []
    try:
        shares.extend(_Share(each, budget) for each in _shares(tasks, budget.workers))
        started = shown = time.monotonic()
        statuses, results = Counter[str](), _results(shares)
        yield results
        while running := {share.pipe: share for share in shares if not share.is_done}:
            ready: list[Any] = wait(list(running), _SECONDS_BETWEEN_COUNTS)
            for pipe in ready:
                running[pipe].receive(statuses)
            if (latest := _results(shares)) != results:
                yield (results := latest)
            now = time.monotonic()
            if now - started > budget.seconds + budget.timeout + _SECONDS_OVER:
                return
            if now - shown >= _SECONDS_BETWEEN_LINES:
                shown = now
                _show_progress(shares, statuses, now - started)
    finally:
        for share in shares:
            share.process.terminate()
        for share in shares:
            share.process.join(_SECONDS_TO_END)
            share.process.kill()  # inside a long operator, it runs no handler


def _results(shares: Sequence[_Share]) -> list[Searched]:
    return [each for share in shares for each in share.results]


def _shares(tasks: Sequence[Task], workers: int) -> list[Sequence[Task]]:
    """Runs of neighbours, one for each process, whose efforts are about equal."""
    shares = []
    for left in range(min(workers, len(tasks)), 0, -1):
        efforts = list(accumulate(task.target.effort for task in tasks))
        count = min(range(1, len(tasks) - left + 2), key=lambda count: abs(efforts[count - 1] - efforts[-1] / left))
        shares.append(tasks[:count])
        tasks = tasks[count:]
    return shares


def _show_progress(shares: Sequence[_Share], statuses: Counter[str], seconds: float) -> None:
    results = _results(shares)
    calls = f"{statuses.total():,} calls in {seconds:.0f} s, {statuses['refused']:,} refused"
    ended = f"{sum(len(share.done) for share in shares)} of {len(results)} searches done"
    faults = sum(len(each.faults) for each in results)
    print(f"hunt: {calls}; {ended}; faults so far: {faults}", file=sys.stderr, flush=True)


def _run_share(tasks: Sequence[Task], budget: Budget, deadline: float, pipe: Connection) -> None:
    """Each task gets a part of the time that is left, in proportion to its effort."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent takes it, and ends this process
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    faulthandler.enable()  # so that a crash says where it was
    threadpool_limits(1)
    if all(task.target.is_stock for task in tasks):
        warnings.simplefilter("ignore")  # PyTorch's remarks on our own references are of no use to the user
    programs = {task.target.program.key: task.target.program for task in tasks}
    launches = {task.target.program.key: replace(task.launch, env=task.launch.env | {HUNTING: "1"}) for task in tasks}
    with (
        tempfile.TemporaryDirectory(prefix="gemmrepro-", ignore_cleanup_errors=True) as scratch,
        closing(WorkerPool(JobList("hunt", "", [], programs), launches, Path(scratch), budget.timeout)) as pool,
    ):
        for place, task in enumerate(tasks):
            try:
                pool.allow_for_loading()
                if task.target.hunted and (torch := sys.modules.get("torch")):  # which a reference has imported by now
                    torch.set_num_threads(1)
                if task.only is None and time.monotonic() < deadline:
                    _start_worker(task.target, pool)
                part = task.target.effort / sum(each.target.effort for each in tasks[place:])
                seconds = part * (deadline - time.monotonic())
                pipe.send(_searched(task, pool, replace(budget, seconds=seconds), pipe))
            except BrokenPipeError:  # the parent was killed
                return
            except (InputError, OSError) as error:
                pipe.send(error)
                return
            except Exception as error:  # this must not cost the faults of the other searches
                traceback.print_exc()
                pipe.send(_Broken(f"{type(error).__name__}: {error}"))


def _start_worker(target: Target, pool: WorkerPool) -> None:
    """Before the search's own time begins, so that all tasks share the cost."""
    point = target.hunted.space.smallest_point
    if not target.hunted.why_void(point):
        InWorker(target, pool)(point)


def _searched(task: Task, pool: WorkerPool, budget: Budget, pipe: Connection) -> Searched:
    target, sent = task.target, time.monotonic()
    if budget.seconds <= 0:
        return Searched(name=target.name, status="not-run", reason="the time ran out before its worker was ready")
    in_worker, statuses = InWorker(target, pool), Counter[str]()

    def run(point: SearchPoint) -> CallResult:
        nonlocal sent
        result = in_worker(point)
        statuses[result.status] += 1
        if time.monotonic() - sent >= _SECONDS_BETWEEN_COUNTS:
            pipe.send(statuses)
            statuses.clear()
            sent = time.monotonic()
        return result

    def keep(found: Found) -> None:
        pipe.send(_SoFar(_stored(target, found, pool.versions(target.name))))

    compiles = target.program.kind == "python" and not target.is_stock  # only a user's function compiles as it runs
    settings = SearchSettings(budget.seconds, budget.calls or math.inf, survives_crashes=True, compiles=compiles)
    found = search(run, target.hunted, settings, task.seed, task.only, keep)
    pipe.send(statuses)
    return _stored(target, found, pool.versions(target.name))


def _stored(target: Target, found: Found, libraries: dict[str, str]) -> Searched:
    faults = [
        StoredFault(
            name=target.name,
            kind=fault.kind,
            symptom=fault.symptom,
            rule=fault.rule,
            cause=fault.cause,
            shape=target.hunted.shape(fault.smallest),
            axes=fault.axes,
            call=fault.smallest.to_dict(),
            needs=tuple(name for name in fault.call if name not in (*fault.axes, *DATA_FIELDS)),
            kernel=fault.kernel,
            needs_repeats=fault.needs_repeats,
        )
        for fault in found.faults
    ]
    return Searched(
        name=target.name,
        status="searched",
        calls=found.tried,
        refused=found.refused,
        undecided=found.undecided,
        seconds=round(found.seconds, 1),
        refusals=dict(found.refusals.most_common(_STORED_REFUSALS)),
        gaps=found.gaps,
        left_out=found.left_out,
        largest=found.largest,
        libraries=libraries,
        faults=faults,
    )
