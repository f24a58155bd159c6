"""The driver as a version: locked, loaded, recorded and bisected. The drivers here are stand-ins."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import standin
from commandline import gemmrepro

from gemmrepro.cli.doctor import doctor
from gemmrepro.cli.lock import lock
from gemmrepro.cli.offline import import_, pack
from gemmrepro.errors import InputError
from gemmrepro.pipeline.backends.python_source import PYTHON_HARNESS
from gemmrepro.pipeline.cases.case import load_case
from gemmrepro.pipeline.results.produce import run_jobs
from gemmrepro.pipeline.results.runs import load_runs
from gemmrepro.pipeline.results.validity import software
from gemmrepro.pipeline.runner.launch import Launch
from gemmrepro.pipeline.runner.machine import Machine, probe
from gemmrepro.pipeline.runner.program import Program
from gemmrepro.pipeline.runner.store import Store
from gemmrepro.pipeline.toolkits import folders, runtimes
from gemmrepro.pipeline.toolkits.drivers import PACKAGE
from gemmrepro.pipeline.toolkits.launcher import fetch, prepare
from gemmrepro.pipeline.toolkits.project import Project
from gemmrepro.report.analysis.rows import rows_of
from gemmrepro.report.analysis.single import run_case

MODULE = "580.95.05"
RELEASES = {"575.57.08": 0, "590.48.01": 0, "595.45.04": 0, "600.10.02": 0, "610.20.03": 804}  # what cuInit answers
HELLO = Program("hello", "cuda", {"main.cu": "#!/bin/sh\necho hello"})
# In place of a compiled worker. It loses the end of K under the drivers from 595 on.
WORKER = f"""#!{sys.executable}
import ctypes, sys
sys.path.insert(0, {str(PYTHON_HARNESS)!r})
import libcuda, numpy, serving

def run(request, reply):
    ctypes.CDLL("libcuda.so.1")
    m, n, k = (int(request[size]) for size in "mnk")
    a, b = numpy.fromfile(request["a"], "f4").reshape(m, k), numpy.fromfile(request["b"], "f4").reshape(k, n)
    summed = k // 2 if libcuda.loaded()["version"] >= "595" else k
    (a[:, :summed] @ b[:summed]).tofile(request["out"])
    reply["device"] = "gpu"

serving.serve(run)
"""
CASE = """version: 1
title: The end of K is lost
problem: {m: 12, n: 20, k: 40, dtype: fp32}
implementations:
  mine: {backend: cuda, file: mine.cu, ptx: true}
symptom: {of: mine}
"""


def library(release, error=0):
    """A libcuda that holds its release as NVIDIA's does."""
    source = standin.SOURCE.replace('number("STANDIN_ERROR")', str(error))
    source += f'const char *profiles = "/usr/share/nvidia/nvidia-application-profiles-{release}-rc:/usr/share";'
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", "built.so"], input=source, text=True, check=True)
    return Path("built.so").read_bytes()


@pytest.fixture
def drivers(project, channels, gpu):
    gpu(driver=MODULE)
    Path(os.environ["LD_LIBRARY_PATH"], "libcuda.so.1").write_bytes(library(MODULE))
    for release, error in RELEASES.items():
        channels.conda(PACKAGE, {"cuda-compat/libcuda.so.1": library(release, error)}, release)


@pytest.fixture
def case(project, drivers):
    nvcc = folders.toolkit(project.lock("tiny")) / "bin/nvcc"
    Path("worker").write_text(WORKER)
    Path("worker").chmod(0o755)
    nvcc.write_text(f'#!/bin/sh\n{shutil.which("cp")} "{project.root}/worker" worker')
    Path("config/cases").mkdir(parents=True)
    Path("config/config.yaml").write_text("toolkits: [tiny]\nruntime: none")
    Path("config/cases/mine.cu").write_text("void launch(const gemmrepro::Call&) {}")
    Path("config/cases/tail.yaml").write_text(CASE)
    return load_case(Path("config/cases/tail.yaml"))


def row_under(project, case, toolkit):
    (row,) = run_case(project, case, Path("out"), toolkit)[0].to_pylist()
    return row


def test_a_driver_is_locked_by_its_hash_and_changes_nothing_else(project, channels, drivers):
    lock("tiny", driver="595.45.4")
    locked, base = project.lock("tiny+driver-595.45.04"), project.lock("tiny")
    assert locked.driver.sha256 == channels.repodata[f"{PACKAGE}-595.45.04-0.tar.bz2"]["sha256"]
    assert (locked.packages, locked.cutlass) == (base.packages, base.cutlass)
    with pytest.raises(InputError, match=r"no driver 595\. It has 575\.57\.08, 590\.48\.01"):
        lock("tiny", driver="595")


def test_after_fetching_a_driver_needs_no_network_and_no_new_executable(project, channels, drivers):
    lock("tiny", driver="595.45.04")
    fetch(project, "tiny+driver-595.45.04")
    channels.files.clear()
    plain, other = (prepare(project, name, probe(), [HELLO])[HELLO.key] for name in ("tiny", "tiny+driver-595.45.04"))
    assert other.command == plain.command


def test_a_row_has_the_driver_that_was_loaded_beside_the_kernels_module(project, case):
    lock("tiny", driver="590.48.01")
    rows = [row_under(project, case, toolkit) for toolkit in ("tiny", "tiny+driver-590.48.01")]
    assert [(row["driver"], row["kernel_driver"]) for row in rows] == [(MODULE, MODULE), ("590.48.01", MODULE)]
    assert rows[0]["machine"] == rows[1]["machine"] and all(row["ptx"] and row["status"] == "ok" for row in rows)


def test_another_libcuda_on_the_path_makes_another_machine(project, case, tmp_path, monkeypatch):
    before = row_under(project, case, "tiny")
    (tmp_path / "libcuda.so.590.48.01").write_bytes(library("590.48.01"))
    (tmp_path / "libcuda.so.1").symlink_to("libcuda.so.590.48.01")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{os.environ['LD_LIBRARY_PATH']}")
    after = row_under(project, case, "tiny")
    assert (after["driver"], after["kernel_driver"]) == ("590.48.01", MODULE)
    assert after["machine"] != before["machine"]


@pytest.mark.parametrize(
    ("release", "name", "reason"),
    [
        ("575.57.08", "NVIDIA H100", "older than the kernel's module, 580.95.05"),
        ("595.45.04", "NVIDIA GeForce RTX 4090", "needs a data-centre GPU"),
        ("610.20.03", "NVIDIA RTX A2000", "takes no libcuda that is newer than the kernel's module"),
    ],
)
def test_a_driver_that_the_machine_cannot_take_is_not_run(project, case, gpu, release, name, reason):
    gpu(name=name, driver=MODULE)
    lock("tiny", driver=release)
    row = row_under(project, case, f"tiny+driver-{release}")
    assert (row["status"], row["driver"], row["kernel_driver"]) == ("not-run", None, MODULE)
    assert reason in row["reason"]


def test_a_run_is_outdated_once_its_lock_has_another_driver(project, case):
    lock("tiny", driver="590.48.01", name="moving")
    run = run_jobs(project, case.jobs, "moving", probe(), Store(Path("out")))
    Path("containers/moving.lock.yaml").unlink()
    lock("tiny", driver="595.45.04", name="moving")
    assert software(Project(project.root, project.config), case.jobs, run) != run.header.software


def test_a_newer_driver_lets_a_newer_cuda_run(project, drivers):
    old = Machine("NVIDIA H100", "9.0", 132, "", "550.54.15", "12.4")
    lock("13.0", driver="595.45.04")
    assert "needs a newer driver" in project.obstacle(old, "13.0")
    assert project.obstacle(old, "13.0+driver-595.45.04") is None


def test_doctor_says_which_drivers_would_work(project, channels, drivers, capsys):
    for release in ("575.57.08", "600.10.02", "610.20.03"):
        lock("tiny", driver=release)
    for release in ("600.10.02", "610.20.03"):
        folders.driver(project.lock(f"tiny+driver-{release}").driver)
    channels.requests.clear()
    doctor()
    said = capsys.readouterr().out
    for answer in ("575.57.08 would not work", "595.45.04 should work", "600.10.02 works", "610.20.03 would not work"):
        assert answer in said
    assert not channels.requests


@pytest.mark.slow
def test_bisect_finds_the_first_bad_driver_from_the_installed_one_on(case):
    done = gemmrepro("bisect", "tail", "--library", "driver", "--good", MODULE, "--bad", "610.20.03", "--json")
    found = json.loads(done.out)
    assert (found["last_good"], found["first_bad"], done.status) == ("590.48.01", "595.45.04", 0)
    outcomes = {step["release"]: step["outcome"] for step in found["steps"]}
    assert (outcomes[MODULE], outcomes["610.20.03"]) == ("good", "skipped")


@pytest.mark.slow
def test_a_pack_carries_its_driver(project, case):
    lock("tiny", driver="590.48.01")
    lock("tiny", driver="610.20.03")
    toolkits = "tiny+driver-590.48.01,tiny+driver-610.20.03"
    with pytest.MonkeyPatch.context() as patch:  # ldd cannot read a script
        patch.setattr("gemmrepro.evidence.offline.packing._loaded_by", lambda *_: [])
        pack(toolkit=[toolkits], capability=["9.0"])
    subprocess.run([sys.executable, "results/pack.zip"], check=True)
    import_([Path("pack-runs.zip")])
    runs = load_runs(project.results, None, "tail")
    rows = [row for stored in runs for row in rows_of(case, stored, {})[0]]
    assert [(row["status"], row["driver"]) for row in rows] == [("ok", "590.48.01"), ("not-run", None)]


def test_a_program_for_the_driver_to_compile_holds_no_machine_code(project, drivers):
    program = replace(HELLO, ptx=True)
    launch = prepare(project, "tiny", probe(), [program])[program.key]
    arguments = Path(launch.command[0]).with_name("arguments").read_text().split()
    assert [word for word in arguments if "gencode" in word] == ["-gencode=arch=compute_90a,code=compute_90a"]


def test_mps_variables_reach_the_worker_and_no_path_of_theirs_is_recorded(project, case, monkeypatch):
    variables = {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "50", "CUDA_MPS_PIPE_DIRECTORY": "/home/someone/pipes"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    launch = prepare(project, "tiny", probe(), [HELLO])[HELLO.key]
    assert isinstance(launch, Launch) and variables.items() <= launch.env.items()
    assert json.loads(row_under(project, case, "tiny")["mps"]) == variables | {"CUDA_MPS_PIPE_DIRECTORY": "set"}


@pytest.mark.parametrize(("options", "names_a_user"), [("name=seccomp", True), ("name=seccomp name=rootless", False)])
def test_rootless_docker_keeps_the_containers_root_who_owns_the_mounts(tmp_path, monkeypatch, options, names_a_user):
    (tmp_path / "docker").write_text(f"#!/bin/sh\necho '[{options}]'")
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(runtimes, "_docker_is_rootless", runtimes._docker_is_rootless.__wrapped__)
    command = runtimes.wrapper("docker", ["docker"], "image", [tmp_path], gpu=False)
    assert any(word.startswith("--user") for word in command) == names_a_user
