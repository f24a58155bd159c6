"""Cases that really run on a CPU, and the steps of a user, for the tests of evidence."""

import hashlib
import json
import lzma
import zipfile
from pathlib import Path

from typer.testing import CliRunner

from gemmrepro.cli.commands import app_for
from gemmrepro.errors import InputError

KERNELS = """
import numpy as np

def right(a, b):
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(a.dtype)

def drops_tail(a, b):
    whole = a.shape[1] // 16 * 16
    return right(a[:, :whole], b[:whole])

if __name__ == "__main__":
    raise SystemExit("not to be run")
"""

CASE = """version: 1
title: A kernel drops the end of K
problem: {m: 12, n: 20, k: [32, 40], dtype: fp32}
implementations:
  mine: {backend: python, framework: numpy, file: kernels.py, function: drops_tail}
  reference: {backend: python, framework: numpy, file: kernels.py, function: right}
symptom: {between: [mine, reference], at: {k: 40}}
controls:
  mended: {mine: {function: right}}
"""


def project(folder, case=CASE, name="tail"):
    """Returns the case's file."""
    (cases := folder / "config/cases").mkdir(parents=True, exist_ok=True)
    (folder / "config/config.yaml").write_text("toolkits: [host]\n")
    (cases / "kernels.py").write_text(KERNELS)
    (cases / f"{name}.yaml").write_text(case)
    return cases / f"{name}.yaml"


def gemmrepro(*arguments, typed=None):
    """The exit status and the output. Any exception but the one that users are meant to see is raised."""
    arguments = list(map(str, arguments))
    result = CliRunner().invoke(app_for(arguments), arguments, input=typed)
    if isinstance(result.exception, InputError | OSError):
        return 2, result.output + str(result.exception)
    if not isinstance(result.exception, SystemExit | None):
        raise result.exception
    return result.exit_code, result.output


def contents(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rezip(path, members, fresh=True):
    """With fresh checksums, as a careful forger would make them."""
    members = dict(members)
    if fresh:
        members.pop("SHA256SUMS", None)
        members["SHA256SUMS"] = "".join(
            f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in members.items()
        )
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return Path(path)


def edited_run(data, edit):
    """`edit` changes the list of a run file's lines, as JSON."""
    lines = list(map(json.loads, lzma.decompress(data).splitlines()))
    edit(lines)
    return lzma.compress("".join(json.dumps(line) + "\n" for line in lines).encode(), preset=0)
