"""`gemmrepro run` on a user's own function, which really runs, on the CPU."""

import base64
import os
import re
import subprocess
import sys

import standin

KERNELS = """
def short(a, b):
    if len(a) == 3:
        raise RuntimeError("three rows \\x1b[2J")
    return a[:, :-8] @ b[:-8]

def whole(a, b):
    return a @ b
"""
CASE = """
version: 1
title: My kernel is off
problem: {m: [3, 32], n: 32, k: 72, dtype: fp32}
implementations:
  mine: {backend: python, framework: numpy, file: kernels.py, function: short}
controls:
  fixed: {mine: {function: whole}}
"""


def test_it_prints_the_finding_and_writes_a_page_whose_reproducer_fails(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)
    (tmp_path / "mine.yaml").write_text(CASE)
    command = [sys.executable, "-m", "gemmrepro", "run", "mine.yaml", "-o", "out"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | standin.NO_GPU, capture_output=True, text=True)
    text = " ".join(done.stdout.split())
    assert done.returncode == 1, done.stderr
    for fact in ("`mine` has a defect", "where k = 64 to 71", "Call `whole`.", "RuntimeError: three rows", "Traceback"):
        assert fact in text
    assert "\x1b" not in text
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "Where the errors of <code>mine</code> sit" in page and str(tmp_path) not in page
    assert ">gemmrepro run mine.yaml</pre>" in page

    (name, encoded), *_ = re.findall(r'download="(.*?)" href="data:.*?base64,(.*?)"', page)
    (tmp_path / name).write_bytes(base64.b64decode(encoded))
    assert f">python3 {name}</pre>" in page
    saved = subprocess.run([sys.executable, name], cwd=tmp_path, capture_output=True, text=True)
    assert saved.returncode == 1 and "expected" in saved.stdout, saved.stderr
