"""`gemmrepro run` on many cases."""

import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from evidence_cases import KERNELS, gemmrepro

from gemmrepro.cli import run as command

MORE = """
def raises(a, b):
    raise RuntimeError("shape " + str(a.shape))

def starves(a, b):
    raise MemoryError

def wants_a_bias(a, b):
    return right(a, b)
"""
MANUAL = Path(__file__).parents[2] / "docs/gate.md"


def case(name, function="right", more="", problem=""):
    Path("cases").mkdir(exist_ok=True)
    Path("cases/kernels.py").write_text(KERNELS + MORE)
    (path := Path(f"cases/{name}.yaml")).write_text(
        f"version: 3\ntitle: t\nproblem: {{m: 12, n: 20, k: 40, dtype: fp32{problem}}}\nimplementations:\n"
        f"  mine: {{backend: python, framework: numpy, file: kernels.py, function: {function}}}\n{more}"
    )
    return path


def gate(*arguments):
    """The exit status, and each case's status."""
    status, output = gemmrepro("run", *arguments, "--json")
    printed = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    assert printed["exit_status"] == status
    return status, {each["case"]: each["status"] for each in printed["cases"]}


def junit(path):
    return {test.get("name"): test[0].tag for test in ElementTree.parse(path).iter("testcase")}


@pytest.mark.parametrize(
    ("function", "more", "expected"),
    [
        ("right", "", (0, "passed")),
        ("drops_tail", "", (1, "failed")),
        ("raises", "", (1, "failed")),
        ("drops_tail", "expect: defect", (0, "expected-defect")),
        ("right", "expect: defect", (1, "unexpected-pass")),
        ("starves", "expect: defect", (1, "failed")),
        ("absent", "expect: defect", (2, "invalid")),
        ("right", "  stock: {backend: cublas}\nsymptom: {of: mine}", (3, "not-run")),
        ("right", "  stock: {backend: cublas}\nexpect: defect", (3, "not-run")),
        ("wants_a_bias", "  model: {backend: model, plan: fma out=fp32}\nbias: {}", (3, "not-run")),
    ],
)
def test_a_cases_status_gives_the_exit_status(function, more, expected):
    assert gate(case("one", function, more)) == (expected[0], {"one": expected[1]})


def test_a_bad_case_loses_no_other_and_only_a_pass_looks_like_one():
    case("a-invalid", more="colour: red")
    case("b-good")
    case("c-wrong", "drops_tail")
    case("d-known", "drops_tail", "expect: defect")
    case("e-needs-a-gpu", more="  stock: {backend: cublas}")
    status, output = gemmrepro(
        "run", "cases", "missing.yaml", "--junit", "out/j.xml", "--markdown", "s.md", "-o", "out"
    )
    assert status == 2 and "1 failed, 2 invalid, 1 not run, 1 failed as expected, 1 passed" in output
    assert junit("out/j.xml") == {
        "a-invalid": "error",
        "b-good": "system-out",
        "c-wrong": "failure",
        "d-known": "skipped",
        "e-needs-a-gpu": "error",
        "missing": "error",
    }
    rows = [line for line in Path("s.md").read_text().splitlines() if line.startswith("| `")]
    assert len(rows) == 6 and rows[0].startswith("| `c-wrong` | **failed** | Bug: ")
    assert Path("out/b-good/report.html").exists()


def test_cases_of_one_name_keep_their_own_results_and_an_empty_folder_is_no_pass():
    first = case("same")
    Path("cases").rename("others")
    Path("empty").mkdir()
    statuses = {"same": "failed", "same-2": "passed", "empty": "invalid"}
    assert gate(case("same", "drops_tail"), "others", first, "empty") == (2, statuses)


@pytest.mark.parametrize("stop", [KeyboardInterrupt, ZeroDivisionError])
def test_a_command_that_is_stopped_leaves_no_earlier_pass(monkeypatch, stop):
    case("one")
    assert gemmrepro("run", "cases", "--junit", "j.xml")[0] == 0

    def stopped(*_):
        raise stop

    monkeypatch.setattr(command, "run_and_tabulate", stopped)
    assert gemmrepro("run", "cases", "--junit", "j.xml")[0] not in (0, 1)
    assert junit("j.xml") == {"one": "error"}


def test_a_users_text_stays_text():
    case("one", more='"<b>|@team\\x01": 1')
    gemmrepro("run", "cases", "--junit", "j.xml", "--markdown", "s.md")
    assert junit("j.xml") == {"one": "error"}
    assert "\\<b>\\|" in Path("s.md").read_text() and "@team" not in Path("s.md").read_text()


@pytest.mark.parametrize("name", ["report.html", "results.parquet", "j.xml", "s.md"])
def test_run_replaces_only_its_own_files(name):
    arguments = ["run", case("one"), "-o", ".", "--junit", "j.xml", "--markdown", "s.md"]
    assert [gemmrepro(*arguments)[0], gemmrepro(*arguments)[0]] == [0, 0]
    Path(name).write_text("mine")
    status, output = gemmrepro(*arguments)
    assert (status, Path(name).read_text()) == (2, "mine") and name in output


@pytest.mark.parametrize("name", ["one.md", "one.zip"])
def test_evidence_replaces_only_its_own_files(name):
    assert [gemmrepro("evidence", case("one", each), "-o", ".")[0] for each in ("right", "drops_tail")] == [0, 0]
    Path(name).write_text("mine")
    status, output = gemmrepro("evidence", "cases/one.yaml", "-o", ".")
    assert (status, Path(name).read_text()) == (2, "mine") and name in output


def test_a_pack_and_its_archive_replace_only_their_own_files():
    Path("mine.zip").write_text("mine")
    packing = ["pack", case("one"), "--toolkit", "host", "-o"]
    assert [gemmrepro(*packing, name)[0] for name in ("pack.zip", "pack.zip", "mine.zip")] == [0, 0, 2]
    assert subprocess.run([sys.executable, "pack.zip", "-o", "mine.zip"], capture_output=True).returncode == 2
    assert Path("mine.zip").read_text() == "mine"


TESTS = """
import numpy as np, pytest, gemmrepro
from kernel import matmul

@pytest.mark.parametrize("k", [40, 56])
def test_tail(k):
    a = np.random.default_rng(k).normal(size=(32, k)).astype(np.float32)
    gemmrepro.assert_correct(a, a.T.copy(), matmul, save_case="bug")
"""


@pytest.mark.slow
def test_saved_cases_are_named_after_their_tests_and_pass_once_the_kernel_is_mended():
    Path("kernel.py").write_text("def matmul(a, b):\n    return a[:, :32] @ b[:32]")
    Path("test_kernel.py").write_text(TESTS)
    assert subprocess.run([sys.executable, "-m", "pytest"], capture_output=True).returncode == 1
    assert gate("bug") == (1, {"test_tail-40": "failed", "test_tail-56": "failed"})
    Path("kernel.py").write_text("def matmul(a, b):\n    return a @ b")
    assert gate("bug") == (0, {"test_tail-40": "passed", "test_tail-56": "passed"})


@pytest.mark.slow
def test_the_manuals_nightly_job(monkeypatch):
    (script,) = re.findall(r"run: \|\n((?: {10}.*\n)+)", MANUAL.read_text())
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "step.md")
    shell = f'gemmrepro() {{ "{sys.executable}" -m gemmrepro "$@"; }}\n{script}'

    def night():
        Path("step.md").write_text("")
        return subprocess.run(["bash", "-e", "-c", shell], capture_output=True).returncode, Path("step.md").read_text()

    case("known", "drops_tail", "expect: defect")
    case("sound")
    status, summary = night()
    assert status == 0 and "1 failed as expected, 1 passed" in summary
    case("sound", "drops_tail")
    status, summary = night()
    assert status == 1 and "| `sound` | **failed** |" in summary
    assert junit("results/junit.xml") == {"known": "skipped", "sound": "failure"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    "slip",
    [
        "env: {PW=hunter2}",
        "env: {hunter2: a, hunter2: b}",
        "env: {PW: !!int hunter2}",
        "env: PW=a,hunter2",
        "Env: {}, PW=hunter2",
        "arguments: {token=hunter2}",
        "arguments: {token: !!bool hunter2}",
    ],
)
def test_no_summary_quotes_a_secret_of_an_invalid_case(slip, encoding):
    path = case("slip", f"right, {slip}")
    path.write_text(path.read_text(), encoding=encoding)
    status, output = gemmrepro("run", path, "--json", "--junit", "j.xml", "--markdown", "m.md")
    printed = next(line for line in output.splitlines() if line.startswith("{"))
    assert status == 2 and "hunter2" in output  # the terminal has the reason
    for summary in printed, Path("j.xml").read_text(), Path("m.md").read_text():
        assert "The case is invalid" in summary and "hunter2" not in summary
