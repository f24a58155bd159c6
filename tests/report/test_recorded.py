"""What the recorded runs establish."""

import hashlib
import json
from collections import defaultdict

import numpy as np
import pytest
from recorded_rows import CASES, ROOT, recorded_findings, recorded_rows
from rows import headline

from gemmrepro.pipeline.results.runs import find_runs
from gemmrepro.pipeline.runner.inputs import Inputs
from gemmrepro.pipeline.runner.records import Run
from gemmrepro.pipeline.runner.store import Store
from gemmrepro.products.judging.verdict import judge
from gemmrepro.report.comparison import comparison
from gemmrepro.report.wording import say

ORIGINAL_OUTPUTS = ROOT.parent / "shared/h100/flash_llm_outputs.npz"
DRIVERS = ("12.6+driver-590.48.01", "12.6+driver-595.45.04")
FIXED_CUDNN = "13.0+torch-2.11.0+cudnn-9.26.0.51"  # which `bisect` ran with `runtime: none`

pytestmark = pytest.mark.slow


def recorded(name):
    """The findings of all runs, and the H100's rows."""
    return recorded_findings(name), [row for row in recorded_rows(name)[1] if row["machine"].startswith("h100")]


def statuses(found):
    return {each.environment.toolkit: each.status for each in found.outcomes if each.environment.place == "H100"}


def test_each_ticket_has_its_verdict():
    assert {name: headline(recorded_findings(name)) for name in CASES} == {
        "attention-nan": "Bug: PyTorch gives wrong results.",
        "block-scales": "Bug: PyTorch gives wrong results.",
        "padded-linear": "The ticket's difference is harmless, but another call has a bug.",
        "simt-fp32": "Not a bug: the two only round differently.",
        "small-m-bf16": "Not a bug: cuBLAS uses lower precision, as it is allowed to.",
        "sparse-50": "Bug in Flash-LLM, reproduced with our own version of its kernel.",
        "split-k-tail": "Bug: cuBLASLt gives wrong results.",
    }


def test_attention_gives_nan_for_dq_alone_and_both_controls_avoid_it():
    found, rows = recorded("attention-nan")
    earlier = {"12.4": "9.1.0"} | dict.fromkeys(("12.6", *DRIVERS), "9.5.1")
    cudnn = earlier | {"host": "9.19.0", "13.0+torch-2.11.0+cudnn-9.25.1.1": "9.25.1", FIXED_CUDNN: "9.26.0"}
    others = {"12.0": "not-run", FIXED_CUDNN: "not-reproduced"}
    assert statuses(found) == dict.fromkeys(cudnn, "reproduced") | others
    assert "is gone in PyTorch 2.11.0 and cuDNN 9.26.0.51" in say("versions.text", found)
    for row in (row for row in rows if row["status"] == "ok"):
        length = json.loads(row["sizes"])["l"]
        # Before 2.11, PyTorch takes cuDNN only when it is told to. That cuDNN is wrong at a length of 65 too.
        is_earlier = row["toolkit"] in earlier
        uses_cudnn = row["implementation"].startswith("cudnn") if is_earlier else row["control"] != "no-cudnn"
        is_at_risk = length % 128 != 0 if is_earlier else length % 128 == 64
        is_as_reported = not row["control"] and not row["variant"]
        is_faulty = uses_cudnn and is_at_risk and is_as_reported and row["toolkit"] != FIXED_CUDNN
        wrong = {each["name"] for each in json.loads(row["outputs"]) if each["verdict"] != "rounding"}
        assert (wrong, row["non_finite"]) == (({"q.grad"}, length * 64) if is_faulty else (set(), 0))
        assert any("cudnn" in name for name in row["kernels"]) == uses_cudnn
        loaded = {each["name"]: each["version"] for each in row["libraries"]}
        assert loaded["cudnn"] == cudnn[row["toolkit"]]
    assert {(trial.control, trial.effect) for trial in found.trials} == {
        ("no-cudnn", "removes"),
        ("is-causal", "removes"),
    }


@pytest.mark.parametrize("name", CASES)
def test_every_case_ran_in_each_toolkits_container_with_its_torch(name):
    _, rows = recorded(name)
    assert {row["toolkit"] for row in rows} >= {"12.0", "12.4", "12.6", *DRIVERS, "host"}
    assert not [row for row in rows if row["status"] == "not-run"]
    for row in rows:
        if row["origin"] == "measured" and row["toolkit"] not in ("host", FIXED_CUDNN):
            assert row["container"].startswith("apptainer:")
        if row["origin"] == "measured" and row["backend"] in ("torch", "python"):
            releases = {"12.4": "2.6.0", "12.6": "2.7.1", "13.0": "2.11.0", "host": "2.11.0"}
            release = releases[row["toolkit"].partition("+")[0]]
            assert any(each["name"] == "torch" and each["version"].startswith(release) for each in row["libraries"])


def test_neither_driver_changed_a_bit_and_nothing_else_differed():
    totals = [step for step in comparison([*map(recorded_findings, CASES)]).totals if step.axis == "driver"]
    assert [(step.before.driver, step.after.driver) for step in totals] == [
        ("580.178.04", "590.48.01"),
        ("590.48.01", "595.45.04"),
    ]
    for step in totals:
        rows = [row for name in CASES for row in recorded(name)[1] if row["toolkit"] == step.after.toolkit]
        bits = defaultdict(set)  # of each job's repeats, which differ where a backward pass adds with atomics
        for row in (row for row in rows if row["origin"] == "measured"):
            bits[row["case"], row["point"], row["implementation"]].add(row["output_sha256"])
        assert (step.changed, step.outputs) == (0, sum(len(each) == 1 for each in bits.values()))
        assert len(bits) - step.outputs == 1
    assert not any(step.also_differs for name in CASES for step in recorded_findings(name).steps)


def test_split_k_tail_has_both_boundaries_and_needs_a_workspace():
    found, rows = recorded("split-k-tail")
    assert [(b.good.environment.toolkit, b.bad.environment.toolkit) for b in found.histories[0].boundaries] == [
        ("12.4+cublas-12.6.1.4", "12.4+cublas-12.6.3.3"),
        ("13.0+cublas-13.8.0.4", "13.0+cublas-13.7.0.27"),
    ]
    assert {(row["k"], row["implementation"]) for row in rows if "+cublas" in row["toolkit"]} == {(11528, "cublaslt")}
    assert "under 5 of the 11 releases" in say("verdict.summary", found) and not found.gaps
    assert "114 of 7,499" in say("shapes.text", found) and "k = 11520 to 11527" in say("why.text", found)
    assert "`workspaceSizeInBytes = 0`" in say("advice.text", found)
    versions = say("versions.text", found)
    assert versions.startswith("Of the versions tested") and "the first bad one is cuBLAS 12.6.3.3" in versions
    assert "15 became wrong and 5 became right" in versions
    assert "leaves out K mod splits terms" in say("why.text", found)
    assert "13.8.2.12 and 13.11.0.59. No other shape ran there" in say("advice.text", found)
    details = " ".join(detail.value for detail in found.calls[0].description.details)
    assert all(part in details for part in ("CUDA_R_32F", "CUBLAS_COMPUTE_32F", "CUBLASLT_ORDER_ROW", "32 MiB"))
    (rule,) = (each.rule for each in found.rules)
    assert {(each.name, each.test, each.value) for each in rule.clauses[0]} >= {("slice", "multiple", 64)}
    assert (rule.wrong_inside, rule.inside, rule.wrong_outside) == (114, 114, 0)


def test_small_m_shows_unforced_under_12_4_alone_and_the_baseline_is_the_less_accurate():
    found, _ = recorded("small-m-bf16")
    forced = dict.fromkeys(("12.0", "12.6", *DRIVERS, "host"), "reproduced-forced")
    assert statuses(found) == forced | {"12.4": "reproduced-nearby"}
    assert (found.key_result.implementation, found.key_result.axes["m"]) == ("baseline", 8)
    assert "Add `CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION` to the handle's" in say("advice.text", found)


def test_simt_has_two_examples_and_no_fault():
    found, _ = recorded("simt-fp32")
    assert [(check.variant, check.shows) for check in found.checks] == [("", True), ("tf32", True)]
    assert not found.faults and "narrows" in {trial.effect for trial in found.trials if not trial.variant}


def test_padded_linear_differs_only_outside_the_tickets_range():
    found, rows = recorded("padded-linear")
    assert found.status == "reproduced-nearby" and [fault.kind for fault in found.faults] == ["forbidden"]
    # Torch 2.6 does not pass the ban on reduced-precision reduction to cuBLASLt: PyTorch pull request 153095.
    forbidden = [(r["toolkit"], r["implementation"], r["m"], r["reduction"]) for r in rows if r["permitted"] is False]
    assert forbidden == [("12.4", "linear", 1, "output-type")]
    assert "the same bits at its own M = 1661 to 1760" in say("verdict.summary", found)
    assert "does not help" in say("advice.text", found)  # under 12.4, which must not go unsaid
    assert "exactly zero" in say("why.text", found) and "makes the two outputs equal" in say("advice.text", found)
    cells = [(say("outcomes.tone", each), say("outcomes.word", each)) for each in found.outcomes[:3]]
    assert cells == [("absent", "Partly run"), ("wrong", "Wrong"), ("harmless", "Harmless")]


def test_the_sparse_rewrite_gives_the_tickets_totals_and_its_correction_is_clean():
    found, _ = recorded("sparse-50")
    assert "All 5 of the ticket's figures" in say("verdict.summary", found)
    assert "only if the summed difference is above 3,000" in say("shapes.text", found)
    assert "at 51% sparsity" in say("why.text", found) and "expand_corrected" in say("advice.text", found)
    defects = [fault for fault in found.faults if fault.kind == "defect"]
    assert {fault.implementation for fault in defects} == {"sparse-v1", "sparse-v2"}
    assert all("50% and 51% sparsity" in say("faults.summary", each, found) for each in defects)
    assert {trial.effect for trial in found.trials} == {"removes"}


def test_only_rows_of_lower_tiles_are_listed_as_wrong_in_the_sparse_rewrite():
    case, _, _ = recorded_rows("sparse-50")
    sweep, inputs, store = case.series[0], Inputs(case.path.parent), Store(ROOT / "recorded/outputs")
    run = next(Run.read(path) for path in find_runs(ROOT / "recorded", "sparse-50") if path.parts[-3] == "12.6")
    listed = []
    for point, record in zip(sweep.points, run.points, strict=True):
        tensors = inputs.of(sweep, point)
        for output in (each for each in record.outputs if each.screen.verdict == "defect"):
            ranges = judge(tensors.call().operands(), store.get(output, tensors), search=False).where["rows"]
            listed.append(np.concatenate([np.arange(first, last + 1) for first, last in ranges]))
    assert [bool(np.all(rows % 256 >= 128)) for rows in listed] == [True] * 4


def test_the_sparse_cases_note_counts_the_tiles_that_overflow():
    case, _, _ = recorded_rows("sparse-50")
    sweep, counts = case.series[0], {}
    for point in sweep.points[1:3]:
        a = Inputs(case.path.parent).of(sweep, point).call().operands().a
        entries = (a != 0).reshape(-1, 128, a.shape[1] // 64, 64).sum(axis=(1, 3))
        counts[point.axes["sparsity"]] = int((entries > 4096).sum())
    assert counts == {51: 225, 52: 0} and entries.size == 6272


@pytest.mark.skipif(not ORIGINAL_OUTPUTS.exists(), reason="the original kernel's outputs are not at hand")
def test_the_sparse_rewrite_gives_the_original_kernels_bits_under_every_toolkit():
    _, rows = recorded("sparse-50")
    for name, output in np.load(ORIGINAL_OUTPUTS).items():
        sparsity, storage = name.removeprefix("pruned").split("_")
        ours = [
            r["output_sha256"] for r in rows if (r["sparsity"], r["implementation"]) == (sparsity, f"sparse-{storage}")
        ]
        assert ours == [hashlib.sha256(output.tobytes()).hexdigest()] * 6


def test_block_scales_are_wrong_unless_they_need_no_padding_or_get_it():
    found, rows = recorded("block-scales")
    assert statuses(found)["host"] == "reproduced" and "functional.scaled_mm`" in say("advice.text", found)
    assert {row["status"] for row in rows if row["toolkit"] != "host"} == {"unsupported"}  # torch 2.7 has no such call
    assert "where K / 128 is no multiple of 4." in say("shapes.text", found)
    assert "at all 8 such shapes that ran, and at none of the other 3." in say("shapes.text", found)
    assert "of the output's 4,096 elements are NaN or infinite" in say("verdict.summary", found)
    for row in (row for row in rows if row["toolkit"] == "host"):
        is_misread = not row["control"] and row["n"] > 128 and row["k"] // 128 % 4 != 0
        assert (row["verdict"], row["permitted"]) == (("defect", None) if is_misread else ("reduced-precision", True))
