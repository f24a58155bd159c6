"""The kinds of failure, as codes."""

import re
from typing import Literal

Failure = Literal[
    "raised",  # an exception, in Python or in C++
    "crashed",  # the worker's process ended
    "hung",
    "illegal-address",
    "misaligned-address",
    "device-assert",
    "device-error",  # any other error of CUDA's
    "out-of-memory",
    "misshapen",  # the output has the wrong type, shape or format
    "does-not-compile",
    "unreadable",  # an attached output cannot be read, or a model cannot be replayed
]

# These say nothing of whether the call is sound, so they never count as the crash that a ticket reports.
NO_CRASH: tuple[Failure, ...] = ("does-not-compile", "out-of-memory")

# What cudaGetErrorString gives for these errors. Libraries pass them on in no other form than this text.
_CUDA_ERRORS: dict[str, Failure] = {
    "an illegal memory access was encountered": "illegal-address",
    "misaligned address": "misaligned-address",
    "device-side assert triggered": "device-assert",
    "out of memory": "out-of-memory",
    "an illegal instruction was encountered": "device-error",
    "unspecified launch failure": "device-error",
    "invalid configuration argument": "device-error",
    "too many resources requested for launch": "device-error",
    "no kernel image is available for execution on the device": "device-error",
    "the provided PTX was compiled with an unsupported toolchain": "device-error",
}


def cuda_error_in(message: str) -> str:
    """CUDA's own words for the error that a library's message passes on. Empty if there is none."""
    return next((words for words in _CUDA_ERRORS if words.lower() in message.lower()), "")


def failure_of_exception(message: str) -> Failure:
    return _CUDA_ERRORS.get(cuda_error_in(message), "raised")


def failure_before_version_3(reason: str) -> tuple[Failure, str]:
    """The code, and the exception's type if there was one. Those runs have only a reason, in these fixed forms."""
    if reason.startswith("does not compile"):
        return "does-not-compile", ""
    if re.fullmatch(r"crashed: (exit status \w+|[\w /-]+ \(signal \d+\))", reason):
        return "crashed", ""
    if re.fullmatch(r"hung: no answer within [\d.e+]+ s", reason):
        return "hung", ""
    if re.match(r"the output (is|has shape) |the function returned ", reason):
        return "misshapen", ""
    exception = re.match(r"[A-Z][A-Za-z]*(Error|Exception|Exit)(?=:)", reason)
    return failure_of_exception(reason), exception[0] if exception else ""
