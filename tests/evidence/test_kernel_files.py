"""Kernels of several files, which import packages, from the run to the reproducer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from evidence_cases import contents, gemmrepro, project, rezip
from workflow.projects import install

from gemmrepro.pipeline.cases.case import load_case
from gemmrepro.pipeline.results.runs import load_runs
from gemmrepro.pipeline.results.validity import is_current

CASE = """version: 1
title: A kernel of four files
problem: {m: 12, n: 20, k: 40, dtype: fp32}
implementations:
  mine: {backend: python, framework: numpy, file: kernels.py, env: {TILES: one two}, publish: [TILES]}
"""
# The worker has a module called `job` too.
FILES = {
    "kernels.py": "from __future__ import annotations\nfrom parts import whole\n\n"
    "def matmul(a, b):\n    return a[:, : whole(len(b))] @ b[: whole(len(b))]\n",
    "parts/__init__.py": "from .sizes import whole\n",
    "parts/sizes.py": "import job\n\ndef whole(k):\n    return k // job.TILE * job.TILE\n",
    "job.py": "from tile_kit import TILE\n",
    "private.py": "NOT_IMPORTED = 1\n",
}
BUNDLE = Path("results/single/tail/tail.zip")


@pytest.fixture
def case(tmp_path, monkeypatch):
    path = project(Path(), CASE)
    for name, text in FILES.items():
        (path.parent / name).parent.mkdir(exist_ok=True)
        (path.parent / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", install(tmp_path / "site", "1.0", "TILE = 16")["PYTHONPATH"])
    monkeypatch.syspath_prepend(tmp_path / "site")
    return path


def test_the_files_travel_and_the_evidence_names_the_packages_and_variables(case, tmp_path):
    assert gemmrepro("evidence", case)[0] == 0
    members = contents(BUNDLE)
    assert {name.partition("code-1/")[2] for name in members if "code-1/" in name} == FILES.keys() - {"private.py"}
    reply = BUNDLE.with_suffix(".md").read_text()
    assert "tile-kit 1.0" in reply and "- Environment: `TILES='one two'`" in reply
    assert b"tile-kit==1.0" in members["repro.py"] and b"TILES='one two' python3 repro.py" in members["repro.py"]
    assert gemmrepro("verify", BUNDLE)[0] == 0
    assert gemmrepro("rerun", BUNDLE, "--yes")[0] == 1
    assert "code-1/parts/sizes.py" in gemmrepro("rerun", BUNDLE, typed="n\n")[1]

    Path("repro.py").write_bytes(members["repro.py"])
    lasting = subprocess.run([sys.executable, "repro.py"], capture_output=True, text=True)
    assert (lasting.returncode, "FAILED" in lasting.stdout) == (1, True), lasting.stderr
    install(tmp_path / "site", "2.0", "TILE = 1")
    assert subprocess.run([sys.executable, "repro.py"]).returncode == 0
    assert subprocess.run([sys.executable, "repro.py"], env=os.environ | {"PYTHONPATH": ""}).returncode == 2
    install(tmp_path / "site", "3.0", "")
    assert gemmrepro("rerun", BUNDLE, "--yes")[0] == 2


def test_evidence_runs_the_case_again_after_an_upgrade_and_not_before(case, tmp_path):
    gemmrepro("run", case)
    (run,) = Path("results").rglob("run.jsonl.xz")
    before = run.read_bytes()
    gemmrepro("evidence", case)
    assert run.read_bytes() == before
    install(tmp_path / "site", "2.0", "TILE = 1")
    gemmrepro("evidence", case)
    assert "tile-kit 2.0" in BUNDLE.with_suffix(".md").read_text()


def test_a_bundle_matches_the_case_that_it_was_made_from_and_no_other(case):
    gemmrepro("evidence", case)
    assert gemmrepro("import", BUNDLE) == (0, "Imported 1 runs; 0 were here already.\n")
    assert is_current(load_runs(Path("results"), None, "tail")[0].run, load_case(case).jobs)
    (case.parent / "job.py").write_text("TILE = 1")
    assert "ran another version of the case" in gemmrepro("import", BUNDLE)[1]


def test_a_bundle_holds_no_code_that_its_kernel_does_not_import(case):
    gemmrepro("evidence", case)
    members, extra = contents(BUNDLE), "case/tail/code-1/extra.py"
    manifest = json.loads(members["manifest.json"])
    manifest["members"].append(extra)
    status, output = gemmrepro(
        "verify", rezip("x.zip", members | {extra: b"", "manifest.json": json.dumps(manifest).encode()})
    )
    assert status != 0 and "extra.py is extra" in output


def test_a_manifest_cannot_blame_another(case):
    gemmrepro("evidence", case)
    members = contents(BUNDLE)
    forged = members["manifest.json"].replace(b"`mine`", b"`theirs`")
    assert forged != members["manifest.json"]
    status, output = gemmrepro("verify", rezip("forged.zip", members | {"manifest.json": forged}))
    assert status == 1 and "the manifest's finding" in output


@pytest.mark.parametrize("command", ["run", "shrink", "probe", "evidence"])
@pytest.mark.parametrize("source", ["import absent", "def matmul(a, b):\n    import absent", "def matmul(:"])
def test_a_kernel_that_cannot_be_imported_is_bad_input(case, command, source):
    (case.parent / "kernels.py").write_text(source)
    status, output = gemmrepro(command, case)
    assert status == 2 and "mine: the code cannot be imported" in output
    assert not list(Path().rglob("*-small.yaml"))


def test_a_pack_carries_the_files(case):
    assert gemmrepro("pack", "--toolkit", "host", "-o", "pack.zip")[0] == 0
    (program,) = json.loads(contents("pack.zip")["jobs/tail.json"])["programs"].values()
    assert program["files"]["beside/parts/sizes.py"] == FILES["parts/sizes.py"]
