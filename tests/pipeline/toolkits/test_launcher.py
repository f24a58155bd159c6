import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gemmrepro.errors import InputError
from gemmrepro.pipeline.runner.launch import NO_GPU, Launch, Unavailable
from gemmrepro.pipeline.runner.machine import Machine
from gemmrepro.pipeline.runner.program import Program
from gemmrepro.pipeline.toolkits import folders, releases
from gemmrepro.pipeline.toolkits.config import Config
from gemmrepro.pipeline.toolkits.launcher import fetch, prepare
from gemmrepro.pipeline.toolkits.project import Project

H100 = Machine("NVIDIA H100", "9.0", 132, "", "580.95.05")
HELLO = Program("hello", "cuda", {"main.cu": "#!/bin/sh\necho hello"}, ["cublas", "cusparse"])
CUTLASS = replace(HELLO, cutlass=True)
TORCH = Program("torch", "torch", {"main.py": "import torch"})
PYTHON = Program("python", "python", {"main.py": "print('hello')"}, ["numpy"], needs_gpu=False)


def prepared(project, program, toolkit="tiny", machine=H100):
    return prepare(project, toolkit, machine, [program])[program.key]


def arguments(launch):
    return Path(launch.command[0]).with_name("arguments").read_text().split()


def libraries(launch):
    return [Path(folder) for folder in launch.env["LD_LIBRARY_PATH"].split(":")]


def test_a_program_is_compiled_for_the_machine_and_runs_with_the_toolkits_libraries(project):
    launch = prepared(project, HELLO)
    assert subprocess.check_output(launch.command, text=True) == "hello\n"
    assert [word for word in arguments(launch) if "sm_" in word] == ["-gencode=arch=compute_90a,code=sm_90a"]
    assert {"-lcublas", "-l:libcusparse.so.12"} <= set(arguments(launch))
    assert (libraries(launch)[0] / "libcusparse.so.12").read_text() == "sparse"
    assert (launch.wrapper, launch.container) == ([], "")
    assert not (folders.toolkit(project.lock("tiny")) / "share").exists()


def test_with_no_gpu_it_is_compiled_for_three_architectures_and_not_run(project):
    assert prepared(project, HELLO, machine=None) == NO_GPU
    launch = prepared(project, replace(HELLO, needs_gpu=False), machine=None)
    assert [word.split("=")[-1] for word in arguments(launch) if "sm_" in word] == ["sm_80", "sm_89", "sm_90a"]


def test_what_is_cached_needs_neither_network_nor_compiler(project, channels, monkeypatch):
    first = prepared(project, CUTLASS)
    (folders.toolkit(project.lock("tiny")) / "bin/nvcc").unlink()
    channels.requests.clear()
    monkeypatch.setitem(sys.modules, "rattler", None)
    assert prepared(Project(project.root, project.config), CUTLASS) == first
    assert not channels.requests


def test_a_compile_error_fails_that_program_alone(project):
    broken = Program("broken", "cuda", {"main.cu": "main.cu(3): error: first\nmain.cu(4): error: second"})
    launches = prepare(project, "tiny", H100, [broken, HELLO, Program("model", "builtin")])
    assert launches.keys() == {broken.key, HELLO.key}
    assert launches[broken.key].status == "failed"
    assert launches[broken.key].reason == "does not compile: main.cu(3): error: first"
    assert "second" in launches[broken.key].log
    assert isinstance(launches[HELLO.key], Launch)


def test_a_full_disk_is_not_blamed_on_the_program(project):
    with pytest.raises(InputError, match="cut short: No space left on device"):
        prepared(project, Program("big", "cuda", {"main.cu": "No space left on device"}))


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        (replace(H100, driver="470.57"), "CUDA 12.4 needs a newer driver than 470.57"),
        (replace(H100, gpu="B200", capability="10.0"), "B200 (sm_100) needs CUDA 12.8 or later, not 12.4"),
        (replace(H100, gpu="K80", capability="3.7"), "CUDA 12.4 no longer compiles for K80 (sm_37)"),
    ],
)
def test_a_toolkit_that_cannot_run_is_not_downloaded(project, channels, machine, reason):
    assert prepared(project, HELLO, machine=machine) == Unavailable("not-run", reason)
    assert not channels.requests


def test_torch_is_unsupported_with_no_lock_and_not_run_when_left_out(project, channels):
    project = Project(project.root, Config(torch=False, runtime="none"))
    assert prepared(project, TORCH, "12.0").status == "unsupported"
    assert prepared(project, TORCH, "12.4").status == "not-run"
    assert not channels.requests


def test_python_needs_a_toolkit_that_locks_its_arrays(project, channels):
    assert "`gemmrepro lock 12.6 --pip numpy` adds it" in prepared(project, PYTHON, "12.6").reason
    assert not channels.requests
    assert subprocess.check_output(prepared(project, PYTHON, "host", None).command, text=True) == "hello\n"


def test_the_visible_devices_are_passed_on(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert prepared(project, HELLO).env["CUDA_VISIBLE_DEVICES"] == "3"


def test_another_cublas_reuses_the_executables_and_then_works_offline(project, channels):
    for release in ("12.10.0.1", "12.4.5.8", "12.6.4.1", "12.1.0.26"):
        channels.wheel("nvidia-cublas-cu12", release, {"nvidia/cublas/lib/libcublas.so.12": release})
    channels.wheel("nvidia-cublas-cu12", "12.5.0.0", {}, "win_amd64")
    base = prepared(project, HELLO)
    for _ in ("online", "offline"):
        found = releases.releases(project, "tiny", "cublas", "12.4.5.8", "12.10.0.1")
        assert found == ["12.4.5.8", "12.6.4.1", "12.10.0.1"]
        launch = prepared(project, HELLO, releases.variant(project, "tiny", "cublas", "12.6.4.1"))
        assert launch.command == base.command
        assert (libraries(launch)[0] / "libcublas.so.12").read_text() == "12.6.4.1"
        channels.files.clear()


def test_another_cutlass_recompiles_only_what_uses_it(project):
    older = releases.variant(project, "tiny", "cutlass", "3.8")
    assert prepared(project, HELLO, older) == prepared(project, HELLO)
    for toolkit, release in ((older, "3.8.0.0"), ("tiny", "4.2.0.0")):
        include = next(word[2:] for word in arguments(prepared(project, CUTLASS, toolkit)) if word.startswith("-I"))
        assert Path(include, "cutlass/cutlass.h").read_text() == release


def test_after_fetching_a_node_with_no_network_can_compile(project, channels):
    channels.wheel("nvidia-cublas-cu12", "12.6.4.1", {"nvidia/cublas/lib/libcublas.so.12": ""})
    fetch(project, toolkit := releases.variant(project, "tiny", "cublas", "12.6.4.1"))
    channels.files.clear()
    assert isinstance(prepared(project, CUTLASS, toolkit), Launch)


def test_a_cut_executable_is_compiled_again(project):
    Path(prepared(project, HELLO).command[0]).write_text("#!/bin/sh")
    assert subprocess.check_output(prepared(project, HELLO).command, text=True) == "hello\n"
