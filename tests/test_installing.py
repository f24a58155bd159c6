"""The light install of docs/installing.md, and `--version`."""

import os
import subprocess
import sys
import tomllib
from importlib.metadata import distribution, version
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import gemmrepro

WITH_NUMPY = """
import numpy as np

import gemmrepro

a, b = np.ones((8, 64), "f2"), np.ones((64, 8), "f2")
assert gemmrepro.assert_correct(a, b, gemmrepro.replay(a, b, "hopper out=fp16"), allow=[]).verdict == "rounding"
try:
    gemmrepro.assert_correct(a, b, a[:, 8:] @ b[8:], save_case="bug")
except AssertionError as failure:
    print(failure)
"""
WITH_TORCH = """
import torch

import gemmrepro

print(gemmrepro.hunt(lambda a, b: a[:, :32] @ b[:32], dtype="fp32", calls=150, device="cpu", progress=False))
layer, x = torch.nn.Linear(64, 8).bfloat16(), torch.rand(4, 64).bfloat16()
with gemmrepro.capture() as recording:
    layer(x)
assert len(recording.products) == 1 and gemmrepro.compare(lambda: layer(x), lambda: layer(x)).first is None
assert gemmrepro.batch_invariance(torch.matmul, x, layer.weight.T).repeatable
"""


def with_requirements(names):
    found = set(names)
    for name in names:
        needed = map(Requirement, distribution(name).requires or [])
        found |= with_requirements([each.name for each in needed if not each.marker or each.marker.evaluate()])
    return found


def run_with_only(packages, program, folder):
    """In a Python that sees gemmrepro, those packages and what they require, and nothing else that is installed."""
    site = folder / "site"
    site.mkdir()
    (site / "gemmrepro").symlink_to(Path(gemmrepro.__file__).parent)
    for package in map(distribution, with_requirements(packages)):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
    variables = os.environ | {"PYTHONPATH": str(site)}
    command = [sys.executable, "-S", "-c", program]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return " ".join(done.stdout.split())


def test_assert_correct_needs_only_numpy_and_ml_dtypes(tmp_path):
    printed = run_with_only(["numpy", "ml_dtypes"], WITH_NUMPY, tmp_path)
    assert "8 of the 64 terms are missing" in printed and "No case was written" in printed


def test_the_command_says_what_a_light_install_lacks(tmp_path):
    program = "import sys; from gemmrepro.cli import main; sys.stderr = sys.stdout; sys.exit = print; main()"
    printed = run_with_only(["numpy", "ml_dtypes"], program, tmp_path)
    assert printed.startswith("gemmrepro: this command needs the package typer") and printed.endswith("`--no-deps` 2")


@pytest.mark.slow
def test_hunt_capture_and_compare_need_only_torch_as_well(tmp_path):
    assert "wrong where K > 32" in run_with_only(["numpy", "ml_dtypes", "torch"], WITH_TORCH, tmp_path)


def test_the_light_install_asks_for_the_releases_that_the_full_one_does():
    root = Path(__file__).parents[1]
    needed = tomllib.loads((root / "pyproject.toml").read_text())["project"]["dependencies"]
    numpy, ml_dtypes = (next(each for each in needed if each.startswith(name)) for name in ("numpy", "ml_dtypes"))
    assert f'pip install "{numpy}" "{ml_dtypes}"' in (root / "docs/installing.md").read_text()


def test_the_command_tells_its_version():
    done = subprocess.run([sys.executable, "-m", "gemmrepro", "--version"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"gemmrepro {version('gemmrepro')}\n")
