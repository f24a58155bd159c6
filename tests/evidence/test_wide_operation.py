"""Bundles and packs of quantised, grouped, fused and complex products."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from evidence_cases import gemmrepro
from wide_cases import gptq_case, write_case

from gemmrepro.core.files import load_tensors
from gemmrepro.pipeline.results.runs import find_runs
from gemmrepro.pipeline.runner.judging import judge_build
from gemmrepro.pipeline.runner.records import Run


def status_of_reproducer(bundle):
    zipfile.ZipFile(bundle).extractall("opened")
    done = subprocess.run([sys.executable, "repro.py"], cwd="opened", capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("blocks", "first_scale_throughout"),
        ("gated", "loses_k_5"),
        ("groups-m", "boundary_one_row_late"),
        ("groups-n", "doubled"),
        ("groups-k", "loses_k_5"),
        ("complex", "conjugated"),
    ],
)
def test_a_bundle_verifies_and_its_reproducer_fails_until_the_fault_is_mended(name, function):
    assert gemmrepro("evidence", write_case(name, function), "-o", ".")[0] == 0
    status, output = gemmrepro("verify", "case.zip")
    assert status == 0 and "has a defect" in output, output
    assert status_of_reproducer("case.zip") == 1
    mended = Path("opened/repro.py").read_text().replace(f'globals()["{function}"]', "healthy")
    assert subprocess.run([sys.executable, "-c", mended], capture_output=True).returncode == 0


def test_a_checkpoint_is_withheld_or_goes_in_unpacked():
    path = write_case(gptq_case()[0], "no_zero_point")
    assert gemmrepro("evidence", path, "-o", "private")[0] == 0
    assert gemmrepro("verify", "private/case.zip")[0] == 3
    assert gemmrepro("evidence", path, "-o", "public", "--with-tensors")[0] == 0
    assert gemmrepro("verify", "public/case.zip")[0] == 0
    assert status_of_reproducer("public/case.zip") == 1
    (file,) = Path("opened/case").glob("*/*.safetensors")
    assert sorted(load_tensors(file)) == ["b", "scale_b", "zero_b"]


def test_a_pack_carries_a_checkpoint_and_the_very_judge_that_is_here():
    path = write_case(gptq_case()[0])
    assert gemmrepro("pack", path, "--toolkit", "host", "-o", "pack.zip")[0] == 0
    subprocess.run([sys.executable, "pack.zip"], check=True)
    Path("config/cases").mkdir(parents=True)
    assert gemmrepro("import", "pack-runs.zip")[0] == 0
    (run,) = map(Run.read, find_runs(Path("results")))
    assert (run.header.judge, run.points[0].outputs[0].screen.verdict) == (judge_build(), "rounding")
