"""A user's Python function as an implementation, on the CPU."""

from pathlib import Path

import numpy as np
import pytest
from pipeline.backends.bench import Bench, backend, exact, operands
from pipeline.backends.problems import BATCHES, LAYOUTS, SHAPES, plain

USER_CODE = Path(__file__).parent / "user_code"


def function(name, framework="numpy", **options):
    return backend(
        "python", USER_CODE, file="functions.py", function=name, framework=framework, device="cpu", **options
    )


def run(bench, options, problem=None):
    problem = problem or plain()
    return bench.run(options, problem, operands(problem))


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("name", ["matmul", "fills"])
@pytest.mark.parametrize("changes", (SHAPES | LAYOUTS | BATCHES).values())
def test_a_function_returns_its_output_or_fills_out(bench, framework, name, changes):
    bench.assert_exact(function(name, framework), plain(**changes))


def test_the_rest_of_the_operation_comes_as_keywords(bench):
    problem = plain("fp16", alpha=2.0, beta=-1.0, has_c=True, has_bias=True)
    bench.assert_exact(function("whole"), problem)
    reply, _ = run(bench, function("matmul"), problem)
    assert (reply["status"], reply["reason"]) == (
        "unsupported",
        "matmul() takes no alpha and no beta and no bias and no c",
    )


def test_elements_left_unwritten_are_nan(bench):
    _, out = run(bench, function("fills", arguments={"rows": 40}), plain("bf16"))
    assert np.isnan(out[40:]).all()
    assert np.isfinite(out[:40]).all()


def test_a_write_past_the_output_is_counted(bench):
    reply, out = run(bench, function("overruns", "torch"))
    assert reply["guard_bytes"] == 12
    np.testing.assert_array_equal(out, exact(plain(), operands(plain())))


def test_a_function_that_ignores_strides_reads_nan(bench):
    _, out = run(bench, function("ignores_strides", "torch"), plain(**SHAPES["strided"]))
    assert np.isnan(out).any()


def test_a_write_into_an_input_is_counted_and_the_output_is_that_of_the_first_call(bench):
    reply, out = run(bench, function("spoils_its_input"))
    np.testing.assert_array_equal(out, run(bench, function("matmul"))[1])
    assert reply["guard_bytes"] > 0


def test_a_wrong_output_type_is_never_converted(bench):
    assert "torch.float64, but the case's out_dtype is fp32" in run(bench, function("widened", "torch"))[0]["reason"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("transposed", "shape (32, 48), not (48, 32)"),
        ("forgets", "returned NoneType"),
        ("raises", "RuntimeError: planted"),
        ("crashes", "crashed"),
    ],
)
def test_a_broken_function_fails_its_own_job_only(bench, name, reason):
    reply, _ = run(bench, function(name))
    assert reply["status"] == "failed"
    assert reason in reply["reason"]
    bench.assert_exact(function("matmul"), plain())


def test_a_function_that_is_not_there_is_bad_input(bench):
    reply, _ = run(bench, function("absent"))
    assert (reply["status"], reply["unimportable"]) == ("not-run", True)
    assert "no function `absent`" in reply["reason"]


@pytest.mark.slow
def test_a_hang_fails_its_own_job_only(tmp_path):
    bench = Bench(tmp_path, timeout=4)
    bench.assert_exact(function("matmul"), plain())
    assert "hung" in run(bench, function("hangs"))[0]["reason"]
    bench.assert_exact(function("matmul"), plain())
    bench.close()


def test_the_manuals_example_runs(bench, tmp_path):
    manual = (Path(__file__).parents[3] / "docs/backends.md").read_text()
    (tmp_path / "mine.py").write_text(manual.split("```python\n")[1].split("```")[0])
    bench.assert_exact(backend("python", tmp_path, file="mine.py", framework="numpy"), plain())
