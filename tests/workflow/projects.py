"""A small project whose cases need no GPU, for running the real workflow."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from gemmrepro.pipeline.results.schema import read_tables

ROOT = Path(__file__).parents[2]
SNAKEMAKE = [sys.executable, "-m", "snakemake", "--cores", "1"]
KERNELS = """
def right(a, b):
    return (a.astype(float) @ b.astype(float)).astype(a.dtype)

def tail(a, b):
    k = len(b) // 8 * 8
    return right(a[:, :k], b[:k])
"""
CASE = """\
version: 1
title: {title}
problem: {{m: 16, n: 16, k: 60..68, dtype: fp32}}
implementations:
  good: {{backend: python, file: kernels.py, function: right, framework: numpy}}
  other: {{backend: python, file: kernels.py, function: {function}, framework: numpy}}
models:
  halves: {{good: fma out=fp32, other: fma split=2 out=fp32}}
"""
VOLATILE = ["run_id", "date", "time_ms"]


def make(folder, cases=(("lossy", "tail"), ("sound", "right"))):
    shutil.copytree(ROOT / "profiles", folder / "profiles")
    shutil.copy(ROOT / "Snakefile", folder)
    (folder / "config/cases").mkdir(parents=True)
    (folder / "config/config.yaml").write_text("version: 1\ntoolkits: [host]\n")
    (folder / "config/cases/kernels.py").write_text(KERNELS)
    for name, function in cases:
        (folder / f"config/cases/{name}.yaml").write_text(CASE.format(title=name, function=function))
    return folder


def environment(folder, **variables):
    return os.environ | {"GEMMREPRO_CACHE": str(folder / "cache"), "CUDA_VISIBLE_DEVICES": ""} | variables


def snakemake(folder, *arguments, **variables):
    env = environment(folder, **variables)
    return subprocess.run([*SNAKEMAKE, *arguments], cwd=folder, env=env, capture_output=True, text=True)


def outcome(folder):
    """Both tables, without what differs between any two runs."""
    results, comparisons = read_tables(folder / "results")
    return results.drop_columns(VOLATILE).to_pylist(), comparisons.to_pylist()


def install(folder, release, source):
    """Puts the package `tile-kit` in `folder`, as pip would. Returns the variable that makes Python find it."""
    shutil.rmtree(folder, ignore_errors=True)
    (info := folder / f"tile_kit-{release}.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: tile-kit\nVersion: {release}\n")
    (folder / "tile_kit.py").write_text(source)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
