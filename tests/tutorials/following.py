"""Follows a tutorial as its reader would, and compares what it shows with what its commands print."""

import os
import re
import subprocess
import sys
from pathlib import Path

from gemmrepro.pipeline.runner.machine import examine

SHOWN_GPU = "H100"  # other GPUs choose other kernels, so they print other things
OMISSION = "..."

# Durations, and ratios of two durations. Every other number must be the same on every machine.
_TIME = re.compile(r"\d[\d.,]*(?= ?(s|ms|µs|times (as long|faster|slower))\b)")
# pytest prints otherwise under CI or another pytest, and so does Triton's interpreter.
_NOT_INHERITED = ("CI", "BUILD_NUMBER", "PYTEST_", "TRITON_INTERPRET")


def obstacle(part):
    """Why that part of a page cannot be followed on this machine, or None."""
    if part == "cpu":
        return None
    machine = examine()
    if isinstance(machine, str) or SHOWN_GPU not in machine.gpu:
        return f"needs an {SHOWN_GPU}"
    if part == "downloads" and not os.environ.get("TEST_DOWNLOADS"):
        return "downloads several GB; set TEST_DOWNLOADS=1"
    return None


def follow(blocks, part, folder):
    """Writes every file, and yields each console block of that part with the outputs of its commands."""
    for block in blocks:
        if block.needs not in ("cpu", part):
            continue
        if "file" in block.options:
            path = folder / block.options["file"]
            path.write_text(block.edited(path.read_text()) if block.language == "diff" else block.body)
        elif block.language == "console" and (block.needs == part or "setup" in block.options):
            outputs = []
            for command in block.commands:
                outputs.append(_run(command, folder, hide_gpu=block.needs == "cpu"))
                if command.line.startswith("cd "):
                    folder = folder / command.line.removeprefix("cd ")
            yield block, outputs


def _run(command, folder, hide_gpu):
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables["COLUMNS"] = "100"
    if hide_gpu:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    finished = subprocess.run(command.line, shell=True, cwd=folder, env=variables, capture_output=True, text=True)
    complaint = f"`{command.line}` exited with {finished.returncode}:\n{finished.stdout}{finished.stderr}"
    assert finished.returncode == command.status, complaint
    return finished.stdout


def agrees(shown, printed):
    """Times and line breaks do not count, and a line of three dots stands for any text."""
    pieces = re.split(rf"(?m)^ *{re.escape(OMISSION)}$", shown)
    pattern = ".*".join(re.escape(_comparable(piece)) for piece in pieces)
    return re.fullmatch(pattern, _comparable(printed)) is not None


def _comparable(text):
    return _TIME.sub("TIME", " ".join(text.split()))
