"""Follows a tutorial as its reader would, and compares what it shows with what its commands print."""

import os
import re
import subprocess
import sys
from pathlib import Path

OMISSION = "..."

# Durations, and ratios of two durations. Every other number must be the same on every machine.
_TIME = re.compile(r"\d[\d.,]*(?= ?(s|ms|µs|times (as long|faster|slower))\b)")
# pytest prints otherwise under CI or another pytest, and so does Triton's interpreter.
_NOT_INHERITED = ("CI", "BUILD_NUMBER", "PYTEST_", "TRITON_INTERPRET")


def follow(blocks, folder):
    """Writes every file, and yields each console block with the outputs of its commands."""
    for block in blocks:
        if "file" in block.options:
            path = folder / block.options["file"]
            path.write_text(block.edited(path.read_text()) if block.language == "diff" else block.body)
        elif block.language == "console":
            outputs = []
            for command in block.commands:
                outputs.append(_run(command, folder))
                if command.line.startswith("cd "):
                    folder = folder / command.line.removeprefix("cd ")
            yield block, outputs


def _run(command, folder):
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables["COLUMNS"] = "100"
    variables["CUDA_VISIBLE_DEVICES"] = ""  # the pages show what a machine with no GPU prints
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
