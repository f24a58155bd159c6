import json
import subprocess
import sys

import pytest

from gemmrepro.pipeline.results.schema import COMPARISONS, RESULTS, table, write_table
from gemmrepro.report.analysis.diff import diff


def row(**changes):
    return {
        "case": "c", "point": "k=8", "implementation": "x", "machine": "h100-570", "gpu": "H100", "toolkit": "12.4",
        "date": "2026-01-01", "origin": "measured", "status": "ok", "verdict": "rounding", "permitted": True,
        "judged": "full", "inputs_sha256": "i", "output_sha256": "o", "kernels": ["a"], "time_ms": 1.0,
        "guard_bytes": 0,
    } | changes  # fmt: skip


DEFECT = {"verdict": "defect", "permitted": None, "output_sha256": "p"}


def gate(tmp_path, old, new, *flags):
    for name, rows in (("old", old), ("new", new)):
        write_table(table(rows, RESULTS), tmp_path / name)
    command = [sys.executable, "-m", "gemmrepro", "diff", "old", "new", *flags]
    return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)


def test_other_bits_and_kernels_are_a_change_but_not_worse():
    (change,) = diff([row()], [row(output_sha256="p", kernels=["b"], time_ms=2.0)]).changes
    assert change.changes == {"bits": ("o", "p"), "kernels": (["a"], ["b"]), "time_ms": (1.0, 2.0)}
    assert not change.worse


def test_timing_noise_is_no_change():
    assert diff([row(time_ms=0.004)], [row(time_ms=0.008)]).changes == []


@pytest.mark.parametrize("new", [DEFECT, {"status": "failed"}, {"verdict": "reduced-precision", "output_sha256": "p"}])
def test_a_worse_outcome_is_worse_only_in_that_direction(new):
    assert diff([row()], [row(**new)]).changes[0].worse
    assert not diff([row(**new)], [row()]).changes[0].worse


def test_one_bad_repeat_counts():
    assert diff([row(), row()], [row(), row(**DEFECT)]).changes[0].worse


def test_a_new_driver_is_compared_with_the_same_toolkit_on_the_old_one():
    old = [row(), row(toolkit="12.6", **DEFECT)]
    new = [*old, row(machine="h100-580", **DEFECT), row(machine="h100-580", toolkit="12.6", **DEFECT)]
    assert [(c.old, c.new, c.worse) for c in diff(old, new).changes] == [("h100-570/12.4", "h100-580/12.4", True)]


def test_a_new_toolkit_is_compared_with_the_highest_old_one():
    old = [row(toolkit="12.10"), row(toolkit="12.9")]
    assert diff(old, [*old, row(toolkit="13.0", **DEFECT)]).changes[0].old == "h100-570/12.10"


def test_the_gate_fails_on_a_worse_verdict_and_prints_json(tmp_path):
    done = gate(tmp_path, [row()], [row(**DEFECT)], "--json")
    assert done.returncode == 1
    assert json.loads(done.stdout)["changes"][0]["changes"]["verdict"] == ["rounding", "defect"]


def test_a_job_that_no_longer_ran_does_not_pass_the_gate(tmp_path):
    done = gate(tmp_path, [row(), row(point="[b]k=9")], [row(), row(point="[b]k=9", status="not-run", origin=None)])
    assert done.returncode == 3
    assert "1 no longer ran" in done.stdout
    assert "[b]k=9" in done.stdout


def test_the_wrong_file_is_named(tmp_path):
    write_table(table([], COMPARISONS), tmp_path / "comparisons.parquet")
    command = [sys.executable, "-m", "gemmrepro", "diff", "comparisons.parquet", "comparisons.parquet"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert "comparisons.parquet: not a results.parquet" in done.stderr


def test_of_one_toolkits_variants_the_highest_is_the_baseline():
    old = [row(toolkit="12.4+cublas-12.6.1.4"), row(toolkit="12.4+cublas-12.5.2.13", date="2026-02-01")]
    changes = diff(old, [row(toolkit="12.6", output_sha256="p")]).changes
    assert [change.old for change in changes if change.new] == ["h100-570/12.4+cublas-12.6.1.4"]


@pytest.mark.parametrize("what", [{"case": "new"}, {"point": "k=9"}, {"implementation": "y"}], ids=str)
@pytest.mark.parametrize("fault", [DEFECT, {"status": "failed"}, {"verdict": "reduced-precision", "permitted": False}])
def test_the_fault_of_a_new_job_is_worse_and_a_healthy_one_is_no_change(what, fault):
    (change,) = diff([row()], [row(), row(**what, **fault)]).changes
    assert (change.old, change.worse) == (None, True)
    assert diff([row()], [row(), row(**what)]).changes == []


@pytest.mark.parametrize(
    ("new", "status"),
    [(DEFECT, 1), ({"verdict": "inconclusive"}, 3), ({"status": "not-run", "origin": None}, 3), ({}, 0)],
)
def test_a_new_case_passes_the_gate_only_if_it_passes(tmp_path, new, status):
    done = gate(tmp_path, [row()], [row(), row(case="added", **new)])
    assert (done.returncode, "added" in done.stdout) == (status, status != 0)


def test_the_saved_output_of_a_new_case_whose_kernel_is_mended_is_no_new_defect():
    mended = [row(case="new", backend="python"), row(case="new", implementation="saved", backend="attached", **DEFECT)]
    assert diff([row()], [row(), *mended]).changes == []
    assert diff([row()], [row(), mended[1]]).changes[0].worse
