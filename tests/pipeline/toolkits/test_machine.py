import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from gemmrepro.pipeline.runner import host
from gemmrepro.pipeline.runner.cache import once
from gemmrepro.pipeline.runner.launch import Unavailable
from gemmrepro.pipeline.runner.machine import Machine, examine, probe
from gemmrepro.pipeline.runner.program import Program

H100 = Machine("NVIDIA H100 80GB HBM3", "9.0", 132, "", "580.95.05", "13.0")


def test_the_probe_reads_the_driver(gpu):
    gpu(name="NVIDIA A100 MIG 1g.10gb", sm=80, sm_count=14, driver="550.54.15", cuda=12040)
    assert probe() == Machine("NVIDIA A100", "8.0", 14, "1g.10gb", "550.54.15", "12.4")


def test_a_hidden_gpu_and_a_broken_driver_are_told_apart(gpu, monkeypatch):
    gpu(error=999)
    assert examine() == "the NVIDIA driver's cuInit gave error 999"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (probe(), examine()) == (None, "no GPU is visible")


def test_names_are_safe_and_differ_whenever_the_machines_do():
    changes = [{}, {"gpu": "NVIDIA H100/80GB HBM3"}, {"gpu": "../.."}, {"mig": "1g.10gb"}, {"driver": "580.95.06"}]
    names = {replace(H100, **change).name for change in changes}
    assert len(names) == len(changes)
    assert all(re.fullmatch(r"\w[\w.-]+", name) for name in names)
    assert H100.name == replace(H100, cuda="").name


def test_any_driver_of_a_major_version_runs_its_toolkits():
    older = replace(H100, driver="525.60.13", cuda="12.0")
    assert [older.drives(cuda) for cuda in ("11.8", "12.6", "13.0")] == [True, True, False]


def test_host_links_libraries_that_came_as_wheels_and_names_what_it_lacks(tmp_path, channels, monkeypatch):
    nvcc = tmp_path / "cuda/bin/nvcc"
    wheel = tmp_path / "site/nvidia/cu13"
    for path in (nvcc, wheel / "lib/libcublas.so.13", wheel / "include/cublas.h"):
        path.parent.mkdir(parents=True)
        path.write_text('#!/bin/sh\necho "release 13.0, V13.0.88"\ncase "$*" in *worker) echo "$@" > worker; esac')
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.delenv("CUTLASS_PATH", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    program = Program("blas", "cuda", {"main.cu": ""}, ["cublas"])

    launch = host.launch(program, H100)
    arguments = Path(launch.command[0]).read_text().split()
    assert {"-l:libcublas.so.13", f"-I{wheel}/include", f"-L{wheel}/lib"} <= set(arguments)
    assert launch.env["LD_LIBRARY_PATH"].startswith(f"{wheel}/lib")
    assert "no libcusparse" in host.launch(replace(program, libraries=["cusparse"]), H100).reason
    assert host.launch(replace(program, cutlass=True), H100) == Unavailable("not-run", host.NO_CUTLASS)


def test_an_executable_follows_a_header_from_outside_its_program(tmp_path, channels, monkeypatch):
    nvcc = tmp_path / "cuda/bin/nvcc"
    nvcc.parent.mkdir(parents=True)
    compiling = "c++ -xc++ -MD -MF worker.d main.cu -o worker"
    nvcc.write_text(f'#!/bin/sh\necho "release 13.0, V13.0.88"\ncase "$*" in *-MD*) {compiling}; esac')
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    program = Program("tiles", "cuda", {"main.cu": "#include <tile.h>\nint main() { return TILE; }"})

    def built_with(folder, tile):
        (header := tmp_path / folder / "tile.h").parent.mkdir(exist_ok=True)
        header.write_text(f"#define TILE {tile}")
        monkeypatch.setenv("CPATH", str(header.parent))
        launch = host.launch(program, H100)
        assert str(header) in launch.headers
        return subprocess.run(launch.command).returncode

    assert [built_with("my headers", 16), built_with("my headers", 32), built_with("others", 64)] == [16, 32, 64]


def test_racing_builders_make_a_product_once(tmp_path):
    made = []
    with ThreadPoolExecutor(8) as pool:
        paths = pool.map(lambda _: once(tmp_path / "product", lambda path: made.append(path.mkdir())), range(32))
    assert set(paths) == {tmp_path / "product"}
    assert len(made) == 1


def test_a_killed_builder_leaves_nothing_that_passes_for_a_product(tmp_path):
    code = "import os, sys, pathlib; from gemmrepro.pipeline.runner.cache import once\n"
    code += "once(pathlib.Path(sys.argv[1]), lambda path: (path.write_text('half'), os.kill(os.getpid(), 9)))"
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "product"]).returncode == -signal.SIGKILL
    assert once(tmp_path / "product", lambda path: path.write_text("whole")).read_text() == "whole"
    assert not list(tmp_path.glob("*.partial"))


def test_the_hosts_fingerprint_changes_when_something_is_installed(tmp_path, channels, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.delenv("CUTLASS_PATH", raising=False)
    before = host.fingerprint()
    assert host.fingerprint() == before
    (header := tmp_path / "cutlass_library/source/include/cutlass/cutlass.h").parent.mkdir(parents=True)
    header.touch()
    assert host.fingerprint() != before
