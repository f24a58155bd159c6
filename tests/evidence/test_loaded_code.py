"""A run stands only while every file of code that it loaded is the same, wherever that lies."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from evidence_cases import gemmrepro, project

CASE = """version: 3
title: A library's kernel
problem: {m: 4, n: 4, k: 20, dtype: fp32}
implementations:
  mine: {backend: python, framework: numpy, file: kernels.py}
"""
KERNEL = """
import sys
sys.path += FOLDERS

def matmul(a, b):
    from tiling import tile
    k = len(b) // tile() * tile()
    return a[:, :k] @ b[:k]
"""
NATIVE = "import ctypes\ndef tile():\n    return ctypes.CDLL(__file__.replace('tiling.py', 'libouter.so')).outer()"
REPLY = Path("results/single/tail/tail.md")


@pytest.fixture
def library(tmp_path):
    """Its folder. The kernel looks in `earlier` first."""
    folders = [tmp_path / "earlier", tmp_path / "library"]
    for folder in folders:
        folder.mkdir()
    project(Path(), CASE).with_name("kernels.py").write_text(KERNEL.replace("FOLDERS", repr(list(map(str, folders)))))
    (folders[1] / "tiling.py").write_text("def tile():\n    return 4")
    return folders[1]


def evidence():
    """Whether the case was run, and whether the reply says that it has a bug."""
    run = Path("results/single/tail/runs/cpu/host/tail/run.jsonl.xz")
    before = run.read_bytes() if run.exists() else None
    assert gemmrepro("evidence", "config/cases/tail.yaml")[0] == 0
    return run.read_bytes() != before, "| reproduced |" in REPLY.read_text()


def compiled(path, source, *flags):
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path, *flags], input=source, text=True, check=True)


def test_an_edit_counts_though_it_keeps_the_size_and_the_time(library, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    module = library / "tiling.py"
    subprocess.run(["python3", "-m", "py_compile", module], check=True)
    assert evidence() == (True, False)
    times = module.stat()
    module.write_text(module.read_text().replace("4", "8"))
    os.utime(module, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert evidence() == (True, True)


def test_the_same_contents_and_an_unused_file_do_not_count(library):
    evidence()
    (library / "tiling.py").write_text((library / "tiling.py").read_text())
    (library / "unused.py").write_text("")
    assert evidence() == (False, False)


def test_a_module_that_now_comes_first_counts(library):
    evidence()
    (library.with_name("earlier") / "tiling.py").write_text("def tile():\n    return 8")
    assert evidence() == (True, True)


def test_another_copy_on_pythonpath_counts(library, tmp_path, monkeypatch):
    evidence()
    (other := tmp_path / "other").mkdir()
    (other / "tiling.py").write_text("def tile():\n    return 8")
    monkeypatch.setenv("PYTHONPATH", str(other), prepend=os.pathsep)
    assert evidence() == (True, True)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_native_library_that_another_loads_counts(library):
    (library / "tiling.py").write_text(NATIVE)
    compiled(library / "libinner.so", "int inner(void) { return 4; }")
    linking = [f"-L{library}", "-linner", "-Wl,-rpath,$ORIGIN"]
    compiled(library / "libouter.so", "int inner(void); int outer(void) { return inner(); }", *linking)
    assert [evidence(), evidence()] == [(True, False), (False, False)]
    compiled(library / "libinner.so", "int inner(void) { return 8; }")
    assert evidence() == (True, True)


def test_a_source_that_a_library_compiles_as_it_runs_counts(library):
    (library / "tiling.py").write_text("def tile():\n    return int(open(__file__[:-2] + 'cu').read())")
    (library / "tiling.cu").write_text("4")
    assert evidence() == (True, False)
    (library / "tiling.cu").write_text("8")
    assert evidence() == (True, True)


def test_a_crash_stands_until_the_library_that_crashed_is_mended(library):
    (library / "tiling.py").write_text("import os\nos.abort()")
    assert [evidence()[0], evidence()[0]] == [True, False]
    (library / "tiling.py").write_text("def tile():\n    return 4")
    assert evidence() == (True, False)


def test_a_run_that_does_not_say_what_it_loaded_is_made_again(library):
    evidence()
    shutil.rmtree("results/single/tail/private")
    assert evidence() == (True, False)
