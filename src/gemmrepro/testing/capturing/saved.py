"""A capture as a file. docs/formats.md describes it."""

import json
import platform
from dataclasses import asdict
from pathlib import Path

import torch

from gemmrepro import atomic
from gemmrepro.errors import InputError, missing_dependency, require_version
from gemmrepro.testing.capturing.calls import Run

FORMAT, VERSION = "gemmrepro-capture", 1
_MOST_BYTES = 1 << 30
_LEAST_SIZES = 3  # m, n and k


def this_machine() -> dict[str, str]:
    machine = {
        "torch": str(torch.__version__),
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
    }
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        machine |= {"gpu": torch.cuda.get_device_name(), "cuda": str(torch.version.cuda)}
    return machine


def write_run(path: Path, run: Run) -> None:
    atomic.write_bytes(path, json.dumps({"format": FORMAT, "version": VERSION} | asdict(run)).encode())


def read_run(path: Path) -> Run:
    try:
        from pydantic import TypeAdapter, ValidationError  # the rest of `capture` works without it
    except ModuleNotFoundError as error:
        raise missing_dependency("reading a saved capture", error) from None
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path}: it has more than 1 GiB, which no saved capture has")
        text = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{path}: this is not a whole saved capture; write one with `recording.save(path)`")
    require_version(path, document.get("version"), VERSION)
    try:
        run = TypeAdapter(Run).validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: it is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    for index, step in enumerate(run.steps):
        if len(step.shape) < _LEAST_SIZES or not {"a", "out"} <= step.hashes.keys():
            raise InputError(f"{path}: it is damaged at steps.{index}: a part of its shape or its hashes is missing")
    return run
