"""One point: run every implementation, then hash, screen and compare what came out."""

from collections.abc import Callable
from dataclasses import fields, replace

import numpy as np

from gemmrepro.core.call import Call
from gemmrepro.core.difference import difference
from gemmrepro.core.formats import Array
from gemmrepro.core.hashing import bytes_sha256
from gemmrepro.errors import UnimportableCode
from gemmrepro.judge.judgement import Judgement
from gemmrepro.pipeline.runner.inputs import Inputs, Tensors
from gemmrepro.pipeline.runner.jobs import Implementation, JobList, Point, Series
from gemmrepro.pipeline.runner.judging import Key, judged
from gemmrepro.pipeline.runner.launch import Unavailable
from gemmrepro.pipeline.runner.privacy import public_reason
from gemmrepro.pipeline.runner.records import Message, Output, PointRecord, Result
from gemmrepro.pipeline.runner.worker import Reply
from gemmrepro.pipeline.runner.worker_pool import WorkerPool, not_run

# The screen of an output, if an earlier run has it.
KnownScreen = Callable[[Key], Judgement | None]
Answer = tuple[Reply, Array | None]

_REPORTED = {field.name for field in fields(Result)} - {"reason", "log"}
_LONG_SWEEP = 500
_TIMED_CALLS = 9


def measure(
    jobs: JobList, series: Series, point: Point, pool: WorkerPool, inputs: Inputs, known: KnownScreen
) -> tuple[PointRecord, list[Array], list[Message]]:
    """The record, the arrays of its outputs, and the text that the record must not hold."""
    results, arrays, messages = [], [], []
    outputs: list[Output] = []
    places: dict[Key, int] = {}
    replayed: dict[tuple[str, str], Answer] = {}  # a case's models often share a plan, and a replay is slow
    operands = [inputs.of(series, point, job) for job in series.implementations]  # held, so that they are shared
    for job, tensors in zip(series.implementations, operands, strict=True):
        for repeat in range(jobs.repeats):
            if job.backend == "model":
                plan_and_inputs = job.options["plan"], tensors.sha256()
                if plan_and_inputs not in replayed:
                    replayed[plan_and_inputs] = _call(series, point, job, tensors, pool, repeat)
                reply, out = replayed[plan_and_inputs]
            else:
                reply, out = _call(series, point, job, tensors, pool, repeat)
            if out is not None:
                key = (tensors.sha256(), bytes_sha256(out), job.allowed)
                if key not in places:
                    places[key] = len(outputs)
                    screen = known(key) or _screen(tensors, out, job.allowed)
                    padding = padding_sum(out, series.problem_at(point))
                    shape, allowed = list(out.shape), list(job.allowed)
                    outputs.append(Output(key[1], key[0], tensors.problem.out_dtype, shape, screen, padding, allowed))
                    arrays.append(out)
                reply = reply | {"output": places[key]}
            reason = public_reason(reply, job, jobs.programs.get(job.program))
            reported = {name: reply[name] for name in reply.keys() & _REPORTED}
            results.append(Result(job.name, repeat, reason=reason, **reported))
            if reply.get("log") or reply.get("reason", "") != reason:
                messages.append(Message(job.name, point.name, reply["reason"], reply.get("log", "")))
    differences = [[difference(x, y, jobs.atol, jobs.rtol) for y in arrays[:i]] for i, x in enumerate(arrays)]
    return PointRecord(point.name, series.variant, outputs, results, differences), arrays, messages


def _call(series: Series, point: Point, job: Implementation, tensors: Tensors, pool: WorkerPool, repeat: int) -> Answer:
    if job.name in point.unsupported:
        return not_run(Unavailable("unsupported", point.unsupported[job.name])), None
    if obstacle := pool.obstacle(job):
        return obstacle, None
    try:
        return pool.compute(job, tensors, _timed_calls(series, repeat))
    except UnimportableCode:  # which is that job's obstacle from now on
        obstacle = pool.obstacle(job)
        assert obstacle
        return obstacle, None


def _timed_calls(series: Series, repeat: int) -> int:
    """A job's time is the median of so many calls. Only its first repeat is timed."""
    if repeat:
        return 0
    return 1 if len(series.points) > _LONG_SWEEP else _TIMED_CALLS


def _screen(tensors: Tensors, out: Array, allowed: tuple[str, ...]) -> Judgement:
    screen = judged(tensors, out, allowed, search=False)
    # Most of a long sweep is healthy, and these two would make up most of its run file.
    return replace(screen, element=None, tolerance=None) if screen.verdict == "rounding" else screen


def padding_sum(out: Array, call: Call) -> float | None:
    """Of the magnitudes in the part of `out` that lies beyond the call's own output. None if there is no such part."""
    own = [slice(size) for size in call.out_shape]
    added = [out[(*own[:axis], slice(size, None))] for axis, size in enumerate(call.out_shape)]
    if not any(block.size for block in added):
        return None
    wide = np.complex128 if out.dtype.kind == "c" else np.float64
    return float(sum(np.abs(block.astype(wide)).sum() for block in added))
