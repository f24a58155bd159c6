"""What a Python worker does differently for a hunt, and for a matrix with a huge stride."""

import sys

import pytest
from pipeline.backends.bench import backend
from pipeline.backends.problems import plain

from gemmrepro.core.call import Storage
from gemmrepro.pipeline.backends.python_source import PYTHON_HARNESS
from gemmrepro.pipeline.runner.launch import Launch
from gemmrepro.pipeline.runner.worker import Worker

FORKING = """
import os
from serving import serve_in_forks

def run(request, reply):
    reply["server"], reply["parent"] = os.getpid(), os.getppid()
    if request["do"] == "fail":
        raise RuntimeError("the device failed")
    if request["do"] == "abort":
        os.abort()

serve_in_forks(run)
"""


def test_a_failed_job_costs_only_the_forked_server():
    worker = Worker(Launch([sys.executable, "-c", FORKING], env={"PYTHONPATH": str(PYTHON_HARNESS)}), {}, 20)
    first, failed, second, aborted = (worker.ask({"do": what}) for what in ("work", "fail", "work", "abort"))
    worker.close()
    assert (failed["status"], failed["goes_on"], failed["server"]) == ("failed", True, first["server"])
    assert second["status"] == "ok" and second["server"] != first["server"] and second["parent"] == first["parent"]
    assert aborted["reason"] == "crashed: Aborted (signal 6)" and "goes_on" not in aborted


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_worker_spreads_the_lines_of_a_wide_matrix(bench, framework, tmp_path):
    (tmp_path / "code.py").write_text(
        "def matmul(a, b):\n"
        "    assert (a.strides[0] // 4 if hasattr(a, 'strides') else a.stride(0)) == 1 << 17\n"
        "    return a @ b\n"
    )
    options = backend("python", tmp_path, file="code.py", framework=framework, device="cpu")
    bench.assert_exact(options, plain(a=Storage("row", 1 << 17, 8), b=Storage("column", 1 << 18, 3)))
    assert max(path.stat().st_size for path in bench.folder.iterdir()) < 1 << 20
