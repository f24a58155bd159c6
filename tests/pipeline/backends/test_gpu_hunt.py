"""Hunts in workers on a real GPU."""

import json
from pathlib import Path

import pytest
from commandline import gemmrepro

from gemmrepro.pipeline.results.hunts import Hunt
from gemmrepro.pipeline.runner.machine import probe

pytestmark = pytest.mark.skipif(probe() is None, reason="needs a GPU")


def test_a_cuda_kernel_is_searched_past_its_crash(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = {"backend": "cuda", "file": str(Path(__file__).parent / "user_code/kernel.cu")}
    problem = {"m": 8, "n": 8, "k": 8, "dtype": "fp32"}
    case = {"version": 2, "title": "Faults to order", "problem": problem, "implementations": {"mine": code}}
    Path("case.yaml").write_text(json.dumps(case))
    sizes = ("--m", "1..64", "--n", "1..64", "--k", "95..102")
    assert gemmrepro("hunt", "case.yaml", *sizes, "--seconds", 40, "--workers", 1, "-o", ".").status == 1
    faults = Hunt.read(Path("hunt.json")).faults
    assert {(fault.kind, fault.shape[2]) for fault in faults} == {("overrun", 101), ("crash", 102)}
    assert [gemmrepro("run", fault.case).status for fault in faults] == [1, 1]
