import json
from pathlib import Path

import numpy as np
import pytest
from commandline import gemmrepro

from gemmrepro.core.files import load_tensor
from gemmrepro.pipeline.cases.case import load_case

KERNELS = str(Path(__file__).with_name("kernels.py"))


def case(function, data=None, **problem):
    code = {"backend": "python", "framework": "numpy", "file": KERNELS, "function": function}
    problem = {"m": 40, "n": 24, "k": 1000, "dtype": "bf16"} | problem
    document = {"version": 1, "title": function, "problem": problem, "implementations": {"code": code}}
    Path("case.yaml").write_text(json.dumps(document | (data or {})))
    return "case.yaml"


def shrunk(path):
    done = gemmrepro("shrink", path)
    assert done.status == 0, done.text
    return load_case(Path("case-small.yaml"))


def test_probes_clear_narrow_arithmetic_and_the_whole_operation():
    assert "exact" in gemmrepro("probe", case("narrow_partials")).text
    done = gemmrepro("probe", case("healthy", {"c": {}, "bias": {}}, alpha=0.3, beta=0.7, batch=2))
    assert done.status == 0, done.text


@pytest.mark.parametrize(
    ("function", "finding"),
    [
        ("loses_the_tail", "k 960 to 999 lost."),
        ("repeats_in_one_tile", "k 300 to 309 added twice. where k 300 to 309; rows 16 to 31;"),
        ("swaps_columns", "misplaced"),
    ],
)
def test_probes_locate_what_bf16_rounding_would_hide(function, finding):
    done = gemmrepro("probe", case(function))
    assert done.status == 1 and finding in done.text


def test_probes_tell_the_epilogue_from_the_sum():
    assert "not in the sum" in gemmrepro("probe", case("beta_twice", {"c": {}}, beta=0.5)).text


def test_probes_do_not_clear_an_activation_that_is_cut_short():
    assert gemmrepro("probe", case("cuts_the_tail_of_silu", activation="silu", dtype="fp16", k=200)).status == 1


def test_not_run_is_not_passed():
    implementations = {"implementations": {"gpu": {"backend": "torch"}}}
    assert [gemmrepro(command, case("healthy", implementations)).status for command in ("probe", "shrink")] == [3, 3]


def test_a_healthy_case_is_not_shrunk():
    assert gemmrepro("shrink", case("healthy")).status == 3
    assert not Path("case-small.yaml").exists()


@pytest.mark.slow
def test_shrinking_finds_the_failing_point_and_drops_what_is_not_needed():
    data = {"bias": {}, "a": {"stride": 1024, "offset": 8}, "b": {"layout": "column"}}
    small = shrunk(case("loses_the_tail", data, k=[960, 1000]))
    problem = small.series[0].problem
    assert (problem.m, problem.n) == (1, 1)
    assert (problem.k, problem.has_bias, problem.a.stride, problem.b.layout) == (65, False, None, "column")
    assert gemmrepro("run", small.path).status == 1


def test_shrinking_keeps_the_values_that_the_fault_needs():
    a = np.ones((8, 64), np.float32)
    a[2, 3] = 1e6
    np.save("a.npy", a)
    small = shrunk(case("overflows", {"a": {"file": "a.npy"}}, m=8, k=64, dtype="fp32"))
    assert small.document.a.values is None  # a bundle would publish them
    assert np.array_equal(load_tensor(Path(small.document.a.file), "a"), a[:3, :4]) and small.document.b.constant == 1


def test_a_crash_shrinks_to_its_threshold():
    small = shrunk(case("crashes", m=6, n=1, k=1))
    assert (small.series[0].problem.m, small.symptom.crash) == (5, True)
