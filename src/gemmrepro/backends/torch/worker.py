"""The worker for PyTorch's own products."""

import json
from collections.abc import Callable
from functools import cache, lru_cache

import torch
import torch_calls
from job import Job, refusals
from serving import HUNTING, Reply, Request, Unsupported, serve, serve_in_forks
from torch_arrays import TorchArrays

# Any other error that PyTorch raises is one of its checks on the arguments, or a function that it lacks.
FAILURES = ("CUDA error", "out of memory", "can't allocate memory", "INTERNAL ASSERT")


@cache
def on(device: str) -> tuple[TorchArrays, Callable[[str], torch.Tensor]]:
    """The arrays of a device, and a reader that keeps a sweep's unchanged operands there."""
    arrays = TorchArrays(device)
    return arrays, lru_cache(maxsize=3)(arrays.read)


def run(request: Request, reply: Reply) -> None:
    arrays, read = on(request["device"])
    with refusals(arrays):
        call_torch(Job(arrays, request, reply, read), request)
    if "a.spread" in request or "b.spread" in request:
        arrays.release()  # or the allocator would keep those gigabytes from other workers


def call_torch(job: Job, request: Request) -> None:
    prepare = getattr(torch_calls, request["function"])
    try:
        torch_calls.set_flags(request["device"], **json.loads(request["flags"]))
        job.run(prepare(job.a, job.b, job.out_dtype, **job.keywords, **json.loads(request["arguments"])))
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        if any(sign in str(error) for sign in FAILURES) and "NOT_SUPPORTED" not in str(error):
            raise
        raise Unsupported(f"torch {torch.__version__} declined {request['call']}: {error}".splitlines()[0]) from error


if __name__ == "__main__":
    if HUNTING:
        serve_in_forks(run)
    else:
        serve(run)
