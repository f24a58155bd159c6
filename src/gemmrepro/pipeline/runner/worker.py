"""A worker process: one request line in, one JSON line out. A crash or a hang costs only the job that caused it.

A request is `key=value` fields with tabs between them. request.py and each operation's request.py make those of the
call, and any other is one of the backend's options. `out` is where to write the dense row-major output, and `timed` is
how many further calls to time. Each name in `tensors` is a field with the path of a raw file that never changes.

A reply has a `status`: `ok`, `unsupported`, `failed`, or `not-run` for code that cannot be imported (`unimportable`)
and for PTX that the driver cannot compile. Where they are known, it also has `reason`, `kernels`, `algorithm`,
`time_ms`, `guard_bytes`, `device`, `libraries` and `packages`. An empty line before it says that the call begins.

In a hunt, a refusal is `unsupported`, any other exception that leaves the device usable is `raised`, and an output of
another shape or format is `misshapen`. A worker that serves from a fork survives a failed job, and says `goes_on`.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from gemmrepro.pipeline.runner.failures import Failure, failure_of_exception
from gemmrepro.pipeline.runner.launch import Launch

Reply = dict[str, Any]

HUNTING = "GEMMREPRO_HUNTING"  # the variable that tells a worker that it serves a hunt
LOADED = "GEMMREPRO_LOADED"  # and the one that names the file in which a Python worker lists the code that it loads

_LOG_BYTES = 1 << 16
_GRACE_SECONDS = 5
_START_SECONDS = 60  # on top of the first job's limit, for containers and imports, unless the worker says it is ready
_POLL_SECONDS = 0.25
# These change a library's arithmetic. One that came from the user's shell would be in no row, and would get the
# library blamed for a step that it was told to take. Only a case's `env` sets them.
_STEERING = (
    "NVIDIA_TF32_",
    "CUBLAS",
    "TORCH_ALLOW_TF32_",
    "TORCH_BLAS_",
    "PYTORCH_TUNABLEOP_",
    "DISABLE_ADDMM_CUDA_LT",
    HUNTING,
)


class Worker:
    """A CUDA error leaves a process unusable, so a worker whose job failed is stopped, unless it says it `goes_on`."""

    def __init__(self, launch: Launch, env: dict[str, str], timeout: float) -> None:
        settings = [f"{name}={value}" for name, value in (launch.env | env).items()]
        self._timeout, self._allowance = timeout, _START_SECONDS
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command, pipe = [*launch.wrapper, "env", *settings, *launch.command], subprocess.PIPE
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_STEERING)}
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self._log, bufsize=0, env=inherited, process_group=0
        )
        self._cleanup = CleanupProcess(
            'kill -TERM "-$1" && sleep "$2" && kill -KILL "-$1"', self._process.pid, _GRACE_SECONDS
        )

    def ask(self, request: dict[str, str]) -> Reply:
        logged = os.fstat(self._log.fileno()).st_size
        line = "\t".join(f"{name}={value}" for name, value in request.items()) + "\n"
        reply = self._exchange(line.encode())
        if reply["status"] == "failed":
            reply.setdefault("failure", failure_of_exception(reply["reason"]))
        if reply.get("goes_on"):
            self.allow_for_loading()
        elif reply["status"] == "failed":
            self.stop()
        if reply["status"] == "failed" or reply.get("unimportable"):
            start = max(logged, os.fstat(self._log.fileno()).st_size - _LOG_BYTES)
            reply["log"] = os.pread(self._log.fileno(), _LOG_BYTES, start).decode(errors="replace")
        return reply

    def libraries(self) -> set[str]:
        """The paths of the native code that the process has mapped. For a container, that is its client's."""
        with contextlib.suppress(OSError):  # it has ended
            maps = Path(f"/proc/{self._process.pid}/maps").read_text(errors="surrogateescape").splitlines()
            return {line[line.index("/") :] for line in maps if " r-xp " in line and "/" in line}
        return set()

    def allow_for_loading(self) -> None:
        """Gives the next job the further time that a first one has."""
        self._allowance = _START_SECONDS

    def stop(self) -> None:
        """Another thread may call this to end a job that is under way."""
        for how in (signal.SIGTERM, signal.SIGKILL):  # a container's client passes on the first, and not the second
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, how)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE_SECONDS)

    def close(self) -> None:
        self.stop()
        self._cleanup.cancel()
        for file in (self._log, self._process.stdin, self._process.stdout):
            assert file
            file.close()

    def _exchange(self, line: bytes) -> Reply:
        # Only the time spent waiting counts, so that a run which was suspended and resumed does not look like a hang.
        process, seconds_left = self._process, self._timeout + self._allowance
        self._allowance = 0
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):  # its exit status says more
            process.stdin.write(line)
        answer = b""
        while not answer.endswith(b"\n"):
            ended = process.poll() is not None  # a child that it forked may still hold the pipe open
            if not select.select([process.stdout], [], [], _POLL_SECONDS)[0]:
                if ended:
                    return failed("crashed", f"crashed: {_ending(process.returncode)}")
                seconds_left -= _POLL_SECONDS
                if seconds_left < 0:
                    return failed("hung", f"hung: no answer within {self._timeout:g} s")
                continue
            if not (more := process.stdout.read(1 << 16)):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_GRACE_SECONDS)
                return failed("crashed", f"crashed: {_ending(process.returncode)}")
            answer += more
            if answer.startswith(b"\n"):  # it is about to make the call
                answer, seconds_left = answer.lstrip(b"\n"), min(seconds_left, self._timeout)
        try:
            reply: Reply = json.loads(answer)
        except ValueError:
            return failed("crashed", "crashed: the worker's answer is not JSON")
        if "reason" in reply:  # a lone surrogate in an exception's text could not be stored
            reply["reason"] = reply["reason"].encode(errors="backslashreplace").decode()
        return reply


def failed(failure: Failure, reason: str) -> Reply:
    """`reason` must quote no program."""
    return {"status": "failed", "failure": failure, "reason": reason, "own_words": True}


def _ending(status: int | None) -> str:
    return f"{signal.strsignal(-status)} (signal {-status})" if status and status < 0 else f"exit status {status}"


class CleanupProcess:
    """A shell that runs `script` with these arguments if this process ends before it calls `cancel`.

    That happens even after `kill -9`, when a hung worker would keep the GPU and scratch files the disk.
    """

    def __init__(self, script: str, *arguments: object) -> None:
        command = ["sh", "-c", f"read -r _; {script}", "sh", *map(str, arguments)]
        quiet = subprocess.DEVNULL
        self._shell = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0)

    def cancel(self) -> None:
        self._shell.kill()
        self._shell.communicate()
