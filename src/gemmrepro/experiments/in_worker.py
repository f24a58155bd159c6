"""Makes a search's calls in a worker, and compares their outputs on the CPU."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gemmrepro.cases.calls import problem_of_call
from gemmrepro.experiments.target import Target
from gemmrepro.hunting.calls import Call, Result
from gemmrepro.hunting.expected import expected_output
from gemmrepro.operation.activations import ACTIVATIONS
from gemmrepro.operation.floats import limits
from gemmrepro.operation.formats import Array, is_integer, name_of
from gemmrepro.operation.operands import Operands
from gemmrepro.runner.inputs import Tensors
from gemmrepro.runner.jobs import Implementation
from gemmrepro.runner.worker import Reply
from gemmrepro.runner.worker_pool import WorkerPool

# CUDA's own name for cudaErrorAssert. A kernel that asserts means to refuse the call.
_ASSERTION = "device-side assert triggered"
_ACTIVATION_ULPS = 2  # exact data is there to show gross errors, so the rounding of an activation may pass
_FACTS = {"id": "algorithm", "split_k": "splits"}  # of the reply's algorithm, and their names in rules


class InWorker:
    def __init__(self, target: Target, pool: WorkerPool) -> None:
        self._target, self._pool = target, pool
        backend = target.backend
        self._job = Implementation(
            target.name, target.name, "", backend.backend, target.program.key, {}, "", backend.env
        )

    def __call__(self, call: Call) -> Result:
        operands, backend = self._target.operands(call), self._target.backend_for(call)
        problem = problem_of_call(call, operands)
        if reason := backend.unsupported(problem):
            return Result("refused", message=reason)
        job = replace(self._job, options=backend.worker_options(problem))
        reply, out = self._pool.compute(job, problem, Tensors.of(problem, operands.tensors()), timed=0)
        return replace(_result(call, operands, reply, out), kernel=_kernel(reply), facts=_facts(reply))


def _result(call: Call, operands: Operands, reply: Reply, out: Array | None) -> Result:
    if out is None:
        reason = reply.get("reason", "")
        if reply["status"] == "misshapen":
            return Result("misshapen", message=reason)
        if reply["status"] != "failed" or _ASSERTION in reason:
            return Result("refused", message=reason)
        return Result("hung" if reply.get("hung") else "crashed", message=reason)
    if damaged := reply.get("guard_bytes"):
        return Result("overran", out, f"It wrote {damaged:,} bytes outside its output.")
    if not call.exact:
        return Result("ran", out)
    return Result("equal") if _agrees(out, operands) else Result("differs", out)


def _agrees(out: Array, operands: Operands) -> bool:
    got, expected = out.astype(np.float64 if out.itemsize == 8 else np.float32), expected_output(operands)
    if operands.activation is None or ACTIVATIONS[operands.activation].exact or is_integer(out.dtype):
        return np.array_equal(got, expected)
    ulp = 2.0 ** -min(limits(name_of(out.dtype)).fraction, limits("fp32").fraction)
    return bool((np.abs(got - expected) <= _ACTIVATION_ULPS * ulp * np.maximum(np.abs(expected), 1)).all())


def _kernel(reply: Reply) -> str:
    return " + ".join(reply.get("kernels", ()))


def _facts(reply: Reply) -> Mapping[str, int]:
    algorithm = reply.get("algorithm") or {}
    return {name: algorithm[key] for key, name in _FACTS.items() if key in algorithm}
