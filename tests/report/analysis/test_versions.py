"""Toolkits, GPUs and drivers."""

import pytest
from rows import DEFECT, case_of, environment, found

from gemmrepro.report.wording import say

H200 = "NVIDIA H200"


def versions(environments, bad, **fields):
    """What is said of versions when `ours` is wrong in the environments at those indices."""
    wrong = [(environments[index]["machine"], environments[index]["toolkit"]) for index in bad]
    split = {"kernels": ["nvjet_splitK"], "split_k": 9, "reduction": "compute-type"}

    def change(row):
        hit = (row["machine"], row["toolkit"]) in wrong and row["implementation"] == "ours" and row["repeat"] == 0
        return DEFECT | split if hit else None

    result = found(case_of(**fields), change, environments)
    steps = [
        (each.good.environment.toolkit, each.bad.environment.toolkit, each.ends)
        for each in result.histories[0].boundaries
    ]
    return steps, say("versions.text", result)


@pytest.mark.parametrize(
    ("bad", "steps"),
    [
        ([2, 3], [("12.4", "12.6", False)]),
        ([1], [("12.0", "12.4", False), ("12.6", "12.4", True)]),
        ([0], [("12.4", "12.0", True)]),
        ([0, 1, 2, 3], []),
    ],
)
def test_boundaries_lie_between_neighbouring_toolkits(bad, steps):
    assert versions([environment(name) for name in ("12.0", "12.4", "12.6", "host")], bad)[0] == steps


def test_a_boundary_names_the_libraries_and_what_changed():
    _, text = versions([environment("12.4"), environment("12.6")], [1])
    assert text.startswith("Of the versions tested on the H100, the last good one is cuBLASLt 12.4.5 (CUDA 12.4)")
    for fact in ("first bad one is cuBLASLt 12.6.4", "`nvjet_splitK`", "from 1 to 9", "from none to compute-type"):
        assert fact in text


def test_toolkits_are_ordered_by_the_libraries_that_were_loaded():
    toolkits = [environment("12.4"), environment("12.10", cublas="12.10.1"), environment("host", cublas="12.2.5")]
    assert versions(toolkits, [1])[0] == [("12.4", "12.10", False)]
    assert versions(toolkits, [0, 1])[0] == [("host", "12.4", False)]


def test_a_host_that_equals_a_locked_toolkit_hides_no_boundary_and_makes_none():
    toolkits = [environment("12.4"), environment("12.6"), environment("12.6") | {"toolkit": "host"}]
    assert versions(toolkits, [1, 2])[0] == [("12.4", "12.6", False)]
    assert versions(toolkits, [2])[0] == []


def test_no_boundary_is_drawn_across_machines():
    steps, text = versions([environment("12.4"), environment("12.6", gpu=H200)], [1])
    assert steps == [] and "first bad" not in text and "cause" not in text
    assert text


def test_one_toolkit_says_nothing_of_others():
    assert "nothing is known of other versions" in versions([environment("host")], [0])[1]


def test_a_driver_or_gpu_is_the_cause_when_nothing_else_differs():
    assert "the driver as the cause" in versions([environment("12.6"), environment("12.6", driver="590.1")], [1])[1]
    assert "the GPU as the cause" in versions([environment("12.6"), environment("12.6", gpu=H200)], [1])[1]


@pytest.mark.parametrize("other", [{"gpu": H200}, {"cublas": "13.2.0"}, {"container": "apptainer"}, {"mig": "1g.10gb"}])
def test_a_driver_is_not_blamed_when_something_else_differs(other):
    _, text = versions([environment("host"), environment("host", driver="590.1", **other)], [1])
    assert "as the cause" not in text and "They differ in" in text


def test_a_driver_is_not_blamed_for_a_fault_that_comes_and_goes():
    _, text = versions([environment("12.6"), environment("12.6", driver="590.1")], [1], repeats=5)
    assert "as the cause" not in text and "chance" in text


def test_gpus_that_agree_are_said_to():
    assert (
        "From the H100 to the H200 under CUDA 13.0, no bit changed in 8 outputs."
        in versions([environment("host"), environment("host", gpu=H200)], [0, 1])[1]
    )


def test_gpus_that_fail_at_other_shapes_are_not_said_to_agree():
    def change(row):
        return DEFECT if row["implementation"] == "ours" and row["m"] in (8, 16 if row["gpu"] == H200 else 1) else None

    result = found(case_of(), change, [environment("host"), environment("host", gpu=H200)])
    assert "2 of 8 outputs changed, all from `ours`. Of those, 1 became wrong and 1 became right." in say(
        "versions.text", result
    )
