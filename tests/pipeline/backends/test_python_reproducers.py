"""Each kind of Python reproducer is run: it must make the runner's inputs, call, and exact product."""

import json
from pathlib import Path

import numpy as np
import pytest
from pipeline.backends.torch_problems import CPU_CALLS, GPU_CALLS, skip_if_only_gpus_have
from rows import data_of, environment
from wide_cases import WIDE, write_case

from gemmrepro.evidence.reproducer.source import write
from gemmrepro.evidence.reproducer.trial import Trial
from gemmrepro.pipeline.backends.torch import CALLS_SOURCE
from gemmrepro.pipeline.backends.torch.limits import CALLS, default_call
from gemmrepro.pipeline.cases.case import case_from, load_case
from gemmrepro.pipeline.cases.product.saving import describe_problem
from gemmrepro.pipeline.runner.inputs import Inputs
from gemmrepro.pipeline.runner.machine import probe
from gemmrepro.products.exact import exact


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def result_with(case, columns):
    return data_of(case, lambda row: columns, [environment("host")]).result(0)


def run_reproducer(case, tolerance, change=lambda text: text):
    """Its exit status, and the variables that it made."""
    series, point = next(case.jobs.points())
    element = {"index": [0] * len(series.problem.out_shape), "got": 0, "exact": 0, "allowed": 0}
    limits = {"element": json.dumps(element), "tolerance": json.dumps({"atol": tolerance, "rtol": 0.01, "misses": ""})}
    text = write(case, Trial(series, point, series.implementations[:1], passing=[result_with(case, limits)])).text
    assert "gemmrepro" not in text
    with pytest.raises(SystemExit) as ended:
        exec(change(text), {"__name__": "__main__"})
    return ended.value.code, ended.traceback[-1].locals


def operands_of(case):
    return Inputs(Path()).of(*next(case.jobs.points())).call().operands()


@pytest.mark.parametrize("name", WIDE)
def test_a_users_function_passes_while_it_is_right(name):
    case = load_case(write_case(name))
    status, made = run_reproducer(case, 0.01)
    assert status == 0
    np.testing.assert_allclose(made["exact"], exact(operands_of(case)), rtol=1e-9, atol=1e-9)
    assert run_reproducer(load_case(write_case(name, "doubled")), 0.01)[0] == 1


@pytest.mark.parametrize("got", [-1e30, float("inf"), float("nan")])
def test_a_wild_value_does_not_loosen_the_limit(got):
    case = load_case(write_case("blocks"))
    series, point = next(case.jobs.points())
    element = {"index": [0, 0], "got": got, "exact": 16, "allowed": 1e27}
    row = {
        "element": json.dumps(element),
        "tolerance": '{"atol": 0.01, "rtol": 0, "misses": ""}',
        "permitted": None,
    }
    assert Trial(series, point, series.implementations, failing=[result_with(case, row)]).limit().atol == 2.1


def torch_case(options, problem, device):
    document = describe_problem(problem, {name: {} for name in ("a", "b", *problem.extras)})
    implementation = {"backend": "torch", "device": device} | options
    return case_from({"version": 2, "title": "t", "implementations": {"it": implementation}} | document, Path("t.yaml"))


def check_torch_call(options, problem, device):
    torch = pytest.importorskip("torch")
    case = torch_case(options, problem, device)
    size = np.abs(exact(operands_of(case))).mean()
    try:
        assert run_reproducer(case, 0.05 * size)[0] == 0
        assert run_reproducer(case, 0.05 * size, lambda text: text.replace("return out", "return -out"))[0] == 1
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("name", CPU_CALLS)
def test_a_torch_call_runs_on_the_cpu(name):
    skip_if_only_gpus_have(name)
    check_torch_call(*CPU_CALLS[name], "cpu")


@pytest.mark.skipif(not probe() or probe().capability != "9.0", reason="needs a Hopper GPU")
@pytest.mark.parametrize("name", GPU_CALLS)
def test_a_torch_call_runs_on_the_gpu(name):
    check_torch_call(*GPU_CALLS[name], "cuda")


def test_every_call_is_among_those():
    assert {options.get("call") or default_call(problem) for options, problem in GPU_CALLS.values()} == set(CALLS)


def test_a_reproducer_quotes_the_workers_call_and_no_other():
    case = torch_case(*GPU_CALLS["blocks-padded"], "cuda")
    series, point = next(case.jobs.points())
    text = write(case, Trial(series, point, series.implementations, crash=True)).text
    functions = CALLS_SOURCE.read_text().split("\n\n\n")
    quoted = [function.split("(")[0] for function in functions if function.startswith("def ") and function in text]
    names = ["set_flags", "with_strides", "block_scales", "padded_block_scales", "call_scaled_mm"]
    assert quoted == [f"def {name}" for name in names]
