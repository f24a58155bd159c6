"""The loop of every Python worker. It needs only the standard library; runner/worker.py describes the protocol."""

import json
import os
import signal
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

import libcuda
import packages

Request = dict[str, str]
Reply = dict[str, Any]

# The protocol keeps the original streams to itself, out of reach of libraries and the user's code.
REQUESTS, REPLIES = os.dup(0), os.dup(1)
HUNTING = "GEMMREPRO_HUNTING" in os.environ
_REPLACE_ME = 75  # the exit status of a forked server that has answered a failed job


class Unsupported(Exception):
    """The call was declined. Any other exception is a failure."""


class Unimportable(Exception):
    """The user's code cannot be loaded. That is bad input, and says nothing of its products."""


class Misshapen(Exception):
    """The output has the wrong type, shape or format."""


def announce_call() -> None:
    """An empty line tells the runner that the imports are over, so that the job's time limit starts."""
    os.write(REPLIES, b"\n")


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]


def listed(request: Request, field: str) -> list[str]:
    return request[field].split(",") if request[field] else []


def sizes(request: Request, field: str) -> tuple[int, ...]:
    return tuple(map(int, listed(request, field)))


def wall_times(call: Callable[[], object], count: int) -> list[float]:
    def milliseconds() -> float:
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e3

    return [milliseconds() for _ in range(count)]


def median(times: list[float]) -> float | None:
    return statistics.median(times) if times else None


def serve(run: Callable[[Request, Reply], None], is_forked: bool = False) -> None:
    """`run` fills the reply as it goes, so that a failure still says what was loaded and launched."""
    requests, replies = os.fdopen(REQUESTS, encoding="utf-8"), os.fdopen(REPLIES, "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for line in requests:
        reply: Reply = {"status": "ok"}
        try:
            run(dict(field.split("=", 1) for field in line.rstrip("\n").split("\t")), reply)
        except Unsupported as refusal:
            reply |= {"status": "unsupported", "reason": str(refusal)}
        except Unimportable as error:
            reply |= {"status": "not-run", "reason": f"the code cannot be imported: {error}", "unimportable": True}
        except Misshapen as error:
            reply |= {"status": "misshapen" if HUNTING else "failed", "reason": str(error)}
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            reply |= {"status": "failed", "reason": summary(error)}
        if reply.get("device") == "gpu" and (driver := libcuda.loaded()):
            reply.setdefault("libraries", {})["libcuda"] = driver
        if not HUNTING:  # this takes longer than a small product
            reply["packages"] = packages.imported()
        if is_forked and reply["status"] == "failed":
            reply["goes_on"] = True
        sys.stdout.flush()
        print(json.dumps(reply), file=replies, flush=True)
        if reply.get("goes_on"):
            os._exit(_REPLACE_ME)


def serve_in_forks(run: Callable[[Request, Reply], None]) -> None:
    """A CUDA error leaves a process unusable, and a new one takes seconds to import its framework.

    So this process, which has done its imports and never touches the GPU, forks a server, and another after each
    failed job. If a server ends in any other way, so does this process.
    """
    status = _REPLACE_ME
    while status == _REPLACE_ME:
        if (server := os.fork()) == 0:
            serve(run, is_forked=True)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(server, 0)[1])
    if status < 0:
        signal.raise_signal(-status)
    sys.exit(status)
