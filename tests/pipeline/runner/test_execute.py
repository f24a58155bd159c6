import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from gemmrepro.core.difference import Distance, difference
from gemmrepro.core.hashing import bytes_sha256
from gemmrepro.pipeline.cases.case import case_from
from gemmrepro.pipeline.runner import execute, worker_pool
from gemmrepro.pipeline.toolkits.config import Config
from gemmrepro.pipeline.toolkits.project import Project
from gemmrepro.report.analysis.single import run_case

KERNELS = """
import os, signal, sys, time
import numpy as np

def right(a, b, c=None, bias=None, alpha=1.0, beta=0.0):
    out = alpha * (a.astype(float) @ b.astype(float)) + (0 if c is None else beta * c) + (0 if bias is None else bias)
    return out.astype(a.dtype)

def tail(a, b):
    k = a.shape[-1] // 8 * 8
    return right(a[..., :k], b[:k])

def fragile(a, b):
    print("about to do m =", len(a), "in", __file__, flush=True)
    if len(a) == 2:
        os.kill(os.getpid(), signal.SIGSEGV)
    if len(a) == 4:
        time.sleep(600)
    if len(a) == 6:
        raise MemoryError("out of memory")
    return right(a, b)

def broken(a, b):
    raise ValueError("never works")

def dense(a, b):
    return right(np.lib.stride_tricks.as_strided(a, strides=(a.shape[1] * a.itemsize, a.itemsize)), b)

def flaky(a, b, calls=[]):
    calls.append(1)
    return right(a, b) * (2 if len(calls) % 2 == 0 else 1)

def scaled(a, b):
    return right(a, b) * int(os.environ["FACTOR"])

def steered(a, b, name):
    return right(a, b) * (2 if name in os.environ else 1)

def stuck(a, b):
    with open(os.environ["PID_FILE"], "w") as file:
        file.write(str(os.getpid()))
    time.sleep(600)
"""


def function(name, **options):
    return {"backend": "python", "file": "kernels.py", "function": name, "framework": "numpy"} | options


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMREPRO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "kernels.py").write_text(KERNELS)

    def run(implementations, problem=(), **fields):
        problem = {"m": 4, "n": 8, "k": 32, "dtype": "fp32"} | dict(problem)
        data = {"version": 1, "title": "t", "problem": problem, "implementations": implementations} | fields
        tables = run_case(Project(tmp_path, Config(timeout=2)), case_from(data, tmp_path / "c.yaml"), tmp_path / "out")
        return [table.to_pylist() for table in tables]

    return run


def private_log(folder):
    return (folder / "out/private/cpu/host/c/failures.log").read_text()


def test_the_wrong_side_is_named_and_the_symptom_found_nearby(run):
    pair = {"good": function("right"), "bad": function("tail")}
    results, comparisons = run(pair, {"k": [32, 35], "m": 16}, symptom={"between": ["good", "bad"], "at": {"k": 32}})
    assert [row["verdict"] for row in results] == ["rounding", "rounding", "rounding", "defect"]
    assert {(row["origin"], row["machine"], row["device"], row["gpu"]) for row in results} == {
        ("measured", "cpu", "cpu", None)
    }
    assert [(row["identical"], row["symptom"]) for row in comparisons] == [
        (True, "reproduced-nearby"),
        (False, "reproduced-nearby"),
    ]


@pytest.mark.slow
def test_a_crash_a_hang_and_an_error_cost_one_row_each(run, tmp_path):
    results, _ = run({"x": function("fragile")}, {"m": "1..7"})
    assert [row["status"] for row in results] == ["ok", "failed"] * 3 + ["ok"]
    crash, hang, error = results[1::2]
    assert [row["failure"] for row in results[:6]] == [None, "crashed", None, "hung", None, "out-of-memory"]
    assert [row["exception"] for row in (crash, hang, error)] == [None, None, "MemoryError"]
    assert "signal 11" in crash["reason"]
    assert "hung" in hang["reason"]
    assert error["reason"] == "MemoryError: out of memory"
    assert "about to do m = 2" in private_log(tmp_path)
    assert crash["log"] == error["log"] == ""


def test_a_worker_that_never_works_is_given_up(run, monkeypatch):
    monkeypatch.setattr(worker_pool, "GIVE_UP_AFTER", 2)
    results, _ = run({"x": function("broken")}, repeats=4)
    assert [row["status"] for row in results] == ["failed", "failed", "not-run", "not-run"]


def test_what_needs_a_gpu_is_not_run_and_has_no_origin(run):
    results, comparisons = run({"x": {"backend": "cublas"}, "y": function("right")})
    assert (results[0]["status"], results[0]["origin"], results[0]["verdict"]) == ("not-run", None, None)
    assert [(row["status"], row["identical"], row["symptom"]) for row in comparisons] == [("not-run", None, "not-run")]


def test_the_whole_operation_reaches_the_worker_and_the_judge(run):
    problem = {"batch": 3, "shared_b": True, "alpha": 0.5, "beta": -2}
    views = {"a": {"stride": 40, "offset": 3}, "b": {"layout": "column", "stride": 33}}
    results, _ = run({"x": function("right")}, problem, c={"normal": [0, 1]}, bias={"constant": 3}, **views)
    assert (results[0]["verdict"], results[0]["misrounded"]) == ("rounding", 0)


def test_a_kernel_that_ignores_strides_reads_nan(run):
    results, _ = run({"x": function("dense")}, a={"stride": 64})
    assert (results[0]["verdict"], results[0]["non_finite"]) == ("defect", 16)


def test_padded_and_cropped_outputs_are_compared_where_they_overlap(run):
    sizes = {"x": function("right"), "wide": function("right", n=12), "short": function("right", m=1)}
    results, comparisons = run(sizes)
    assert [row["padding"] for row in results] == [None, 0, None]
    assert [(row["identical"], row["elements"]) for row in comparisons] == [(True, 32), (True, 8), (True, 8)]


def test_each_repeat_is_a_row(run):
    results, _ = run({"x": function("flaky")}, repeats=5)
    assert [row["repeat"] for row in results] == list(range(5))
    assert {row["verdict"] for row in results} == {"rounding", "defect"}


def test_each_implementation_has_its_own_environment(run):
    results, _ = run({str(factor): function("scaled", env={"FACTOR": factor}) for factor in (1, 2)})
    assert [row["verdict"] for row in results] == ["rounding", "defect"]


@pytest.mark.parametrize(
    "name", ["NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "CUBLAS_WORKSPACE_CONFIG"]
)
def test_a_variable_that_steers_a_library_comes_from_the_case_and_never_from_the_shell(run, monkeypatch, name):
    monkeypatch.setenv(name, "1")
    steered = function("steered", arguments={"name": name})
    results, _ = run({"shell": steered, "case": steered | {"env": {name: "1"}}})
    assert [row["verdict"] for row in results] == ["rounding", "defect"]


def test_attached_outputs_are_measured_and_models_are_not(run, tmp_path):
    np.save(tmp_path / "out.npy", out := np.full((4, 8), 32, np.float32))
    sides = {
        "theirs": {"backend": "attached", "file": "out.npy", "gpu": "T4"},
        "ours": {"backend": "model", "plan": "fma out=fp32"},
    }
    results, comparisons = run(sides, a={"constant": 1}, b={"constant": 1})
    assert [(row["origin"], row["gpu"]) for row in results] == [("measured", "T4"), ("modelled", None)]
    assert {row["output_sha256"] for row in results} == {bytes_sha256(out)}
    assert (comparisons[0]["identical"], comparisons[0]["origin"]) == (True, "modelled")


@pytest.mark.parametrize(("n", "third"), [(8, "full"), (128, "screen")], ids=["small", "large"])
def test_a_long_sweep_keeps_the_tickets_point_the_first_wrong_ones_and_more_if_small(run, monkeypatch, n, third):
    monkeypatch.setattr(execute, "KEPT_POINTS", 2)
    monkeypatch.setattr(execute, "SMALL_DEFECTS", 1)
    problem = {"n": n, "k": [8, 16, 17, 18, 19, 20, 24]}
    results, _ = run({"x": function("tail")}, problem, symptom={"of": "x", "at": {"k": 24}})
    assert [row["judged"] for row in results] == ["screen", "screen", "full", "full", third, "screen", "full"]
    assert [row["verdict"] for row in results] == ["rounding"] * 2 + ["defect"] * 4 + ["rounding"]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_ended_run_leaves_no_worker_and_no_scratch(run, tmp_path, how):
    (tmp_path / "tmp").mkdir()
    (tmp_path / "c.yaml").write_text(
        f"version: 1\ntitle: t\nproblem: {{m: 1, n: 1, k: 1, dtype: fp32}}\nimplementations: {{x: {function('stuck')}}}"
    )
    env = os.environ | {"PID_FILE": str(tmp_path / "pid"), "TMPDIR": str(tmp_path / "tmp")}
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    command = [sys.executable, "-m", "gemmrepro", "run", "c.yaml"]
    with subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.PIPE, preexec_fn=default) as process:
        wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        process.send_signal(how)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    status = Path("/proc", (tmp_path / "pid").read_text(), "status")
    wait_until(lambda: not any((tmp_path / "tmp").iterdir()))
    wait_until(lambda: b"sleeping" not in subprocess.run(["cat", status], capture_output=True).stdout)
    assert not list(tmp_path.rglob("run.jsonl.xz"))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_differences_count_bits_but_not_nan_payloads():
    left = np.array([[1, 0.0, np.nan, np.nan, np.inf, 100]], np.float32)
    right = np.array([[3, -0.0, -np.nan, 1, np.inf, 100.5]], np.float32)
    assert difference(left, right, rtol=0.01) == Distance(6, 4, 2.0, 2.5 / 6, 2.5, 2)


def test_a_kernel_that_forks_and_then_crashes_is_not_waited_for(run, tmp_path):
    code = "import os, time\ndef forks(a, b):\n    if os.fork() == 0:\n        time.sleep(600)\n    os.abort()"
    (tmp_path / "kernels.py").write_text(code)
    assert "crashed" in run({"x": function("forks")})[0][0]["reason"]


def test_a_first_job_has_no_more_time_than_any_other_once_it_is_called(run, tmp_path):
    (tmp_path / "kernels.py").write_text("import time\ndef slow(a, b):\n    time.sleep(20)\n    return a @ b")
    assert "hung" in run({"x": function("slow")})[0][0]["reason"]


def test_an_error_may_hold_a_surrogate(run, tmp_path):
    (tmp_path / "kernels.py").write_text("def raises(a, b):\n    raise OSError('no file ' + chr(0xDC80))")
    assert run({"x": function("raises")})[0][0]["reason"] == "raised OSError"
    assert "OSError: no file \\udc80" in private_log(tmp_path)


def test_a_cut_copy_of_a_kernel_in_the_cache_is_mended(run, tmp_path):
    (tmp_path / "kernels.py").write_text("def product(a, b):\n    return a @ b * 2 / 2")
    run({"x": function("product")})
    (copy,) = tmp_path.glob("cache/*/scripts/*/user_code.py")
    copy.write_text(copy.read_text().removesuffix(" / 2"))
    assert run({"x": function("product")})[0][0]["verdict"] == "rounding"
