import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
CAMPAIGN = [sys.executable, BENCHMARKS / "campaign"]


def collect(corpus, seed):
    command = [*CAMPAIGN, "collect", corpus, "--families", "numpy", "--share", "0.25", "--seed", str(seed)]
    subprocess.run(command, check=True)
    return [json.loads(line) for line in (corpus / "numpy.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_the_seed_decides_the_inputs(tmp_path):
    runs = [collect(tmp_path / str(number), seed) for number, seed in enumerate([1, 1, 2])]
    first, again, other = ({record["inputs_sha256"] for record in run} for run in runs)
    assert len(first) == 5
    assert first == again
    assert not first & other


@pytest.mark.slow
def test_both_kinds_of_mistake_are_counted_and_listed(tmp_path):
    """Five healthy outputs are given false labels, or spoilt, so that each way of counting has one."""
    records = collect(tmp_path, seed=1)
    _, spoilt, missed, imprecise, harmless = records
    output = tmp_path / "outputs" / f"{spoilt['product']['name']}.npy"
    np.save(output, np.full_like(np.load(output), 0x55))
    missed["product"]["fault"], missed["changed"] = "tail-dropped", 1
    imprecise["product"]["fault"], imprecise["changed"] = "unasked-tf32", 1
    harmless["product"]["fault"] = "tail-dropped"
    (tmp_path / "numpy.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))

    summary = subprocess.check_output([*CAMPAIGN, "judge", tmp_path, "--jobs", "1"], text=True)
    assert "| numpy | 1 of 2 (50.0%) | 1 of 2 (50.0%) | 1 of 2 (50.0%) |" in summary
    assert "| all | 0 of 1 (0.0%) | 1 of 1 (100.0%) | 2 of 2 (100.0%) |" in summary
    assert "are not counted: 1\n" in summary
    misses = (tmp_path / "misses.md").read_text()
    assert [record for record in records if record["product"]["name"] in misses] == [spoilt, missed, imprecise]


@pytest.mark.slow
def test_the_largest_errors_that_pass_are_found():
    command = [sys.executable, BENCHMARKS / "sensitivity.py", "--formats", "fp16", "--k", "32", "--jobs", "1"]
    rows = subprocess.check_output(command, text=True).splitlines()[-2:]
    for row in rows:
        *relative_errors, lost_terms = row.strip("| ").split(" | ")[3:]
        assert [0 < float(error.removesuffix("%")) < 1 for error in relative_errors] == [True, True, True]
        assert lost_terms == "0"


@pytest.mark.slow
def test_fused_outputs_are_counted_by_their_labels(tmp_path):
    """There are two healthy outputs and two faulty ones, of which one is then labelled healthy."""
    command = [*CAMPAIGN, "collect-fused", tmp_path, "--device", "cpu", "--share", "0.005", "--jobs", "1"]
    subprocess.run(command, check=True, env=os.environ | {"TRITON_INTERPRET": "1"})
    file = tmp_path / "fused-faulty.jsonl"
    records = [json.loads(line) for line in file.read_text().splitlines()]
    mislabelled = next(record["product"] for record in records if record["product"]["fault"])
    mislabelled["fault"] = ""
    file.write_text("".join(json.dumps(record) + "\n" for record in records))

    summary = subprocess.check_output([*CAMPAIGN, "judge-fused", tmp_path, "--jobs", "1"], text=True)
    assert "| faulty | 1 of 1 (100.0%) |" in summary
    assert "| healthy, with none | 1 of 3 (33.3%) |" in summary
    (miss,) = (tmp_path / "misses.md").read_text().splitlines()
    assert mislabelled["name"] in miss
