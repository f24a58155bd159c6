"""From programs to workers that can be started, fetching and building whatever is missing."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gemmrepro.pipeline.runner import host
from gemmrepro.pipeline.runner.cache import cache_folder
from gemmrepro.pipeline.runner.compiler import Compiler, executable, headers_of, script
from gemmrepro.pipeline.runner.launch import NO_GPU, Launch, Unavailable, driver_folders, launch_all, mps_variables
from gemmrepro.pipeline.runner.machine import Machine
from gemmrepro.pipeline.runner.program import Program
from gemmrepro.pipeline.toolkits import folders, runtimes
from gemmrepro.pipeline.toolkits.config import HOST
from gemmrepro.pipeline.toolkits.images import Image
from gemmrepro.pipeline.toolkits.lock import Lock, ToolkitLock, digest
from gemmrepro.pipeline.toolkits.project import Project

PASSED_ON = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


def prepare(
    project: Project, toolkit: str, machine: Machine | None, programs: Iterable[Program]
) -> dict[str, Launch | Unavailable]:
    """By `Program.key`, without the builtins. With no machine a locked toolkit still compiles, and `host` does not."""
    wanted = {program.key: program for program in programs if program.kind != "builtin"}
    if reason := project.obstacle(machine, toolkit):
        return dict.fromkeys(wanted, Unavailable("not-run", reason))
    if toolkit == HOST:
        return launch_all(partial(_on_host, machine), wanted)
    lock = project.lock(toolkit)
    if wanted and (reason := _driver_refusal(lock, machine)):
        return dict.fromkeys(wanted, Unavailable("not-run", reason))
    return launch_all(_LockedToolkit(project, toolkit, machine, lock, image_of(project, toolkit)).launch, wanted)


def fetch(project: Project, toolkit: str) -> Path:
    """Download ahead of time, for a cluster's nodes may have no network. Gives the place of the toolkit's folder."""
    lock, image, torch = project.lock(toolkit), image_of(project, toolkit), project.torch_lock(toolkit)
    if not (image and image.exists()):
        folders.toolkit(lock)
    folders.cutlass(lock.cutlass)
    if lock.cublas:
        folders.library(lock.cublas)
    if lock.driver:
        folders.driver(lock.driver)
    wanted = torch and (project.config.torch or "torch" not in torch.wheels())
    if torch and wanted and project.config.machines:  # otherwise, when a case first needs it
        folders.environment("torch", torch)
    return folders.location("toolkits", lock.packages)


def is_ready(project: Project, toolkit: str) -> bool:
    """Whether the cache has its image, or its folder if it runs with none."""
    image = image_of(project, toolkit)
    return image.exists() if image else folders.location("toolkits", project.lock(toolkit).packages).exists()


def image_of(project: Project, toolkit: str) -> Image | None:
    runtime = project.runtime(toolkit)
    return None if runtime == "none" else Image(runtime, project.lock(toolkit))


def _driver_refusal(lock: ToolkitLock, machine: Machine | None) -> str | None:
    """A locked driver can be asked only beside the machine's GPU. Compiling may happen anywhere."""
    if not (lock.driver and machine and machine.is_here()):
        return None
    return host.driver_refusal(lock.driver.version, folders.driver(lock.driver))


def _on_host(machine: Machine | None, program: Program) -> Launch | Unavailable:
    return NO_GPU if program.needs_gpu and not machine else host.launch(program, machine)


@dataclass(frozen=True)
class _LockedToolkit:
    project: Project
    toolkit: str
    machine: Machine | None
    lock: ToolkitLock
    image: Image | None

    def launch(self, program: Program) -> Launch | Unavailable:
        return self._cuda(program) if program.kind == "cuda" else self._python(program)

    def _cuda(self, program: Program) -> Launch | Unavailable:
        def tools() -> tuple[Compiler, Path | None]:
            return self._compiler(), folders.cutlass(self.lock.cutlass) if program.cutlass else None

        identity = digest([*self.lock.packages, self.lock.cutlass] if program.cutlass else self.lock.packages)
        built = executable(program, self.machine, identity, tools)
        if isinstance(built, Unavailable):
            return built
        if program.needs_gpu and not self.machine:
            return NO_GPU
        overlay = [folders.library(self.lock.cublas) / "lib"] if self.lock.cublas else []
        prefix = self._prefix()
        launch = self._start(program, [str(built)], [*overlay, prefix / folders.TARGET / "lib", prefix / "lib"])
        return replace(launch, headers=headers_of(built))

    def _python(self, program: Program) -> Launch | Unavailable:
        lock = self.project.torch_lock(self.toolkit) or Lock(packages=[])
        wheels = lock.wheels()
        if "torch" in (program.kind, *program.libraries) and "torch" not in wheels:
            return Unavailable("unsupported", f"the toolkit {self.toolkit} has no PyTorch")
        for name in program.libraries:
            # CuPy's packages are named after their CUDA, as in cupy-cuda12x.
            if not any(wheel.partition("-cuda")[0] == name for wheel in wheels):
                fix = f"`gemmrepro lock {self.toolkit} --pip {name}` adds it"
                return Unavailable("unsupported", f"the toolkit {self.toolkit} has no {name}; {fix}")
        if "torch" in wheels and not self.project.config.torch:
            return Unavailable("not-run", "torch is left out (`torch: false` in config/config.yaml)")
        if program.needs_gpu and not self.machine:
            return NO_GPU
        python = folders.environment("torch", lock) / "bin/python"
        # No library folder of ours: torch loads the cuBLAS that it came with, as it does for its users.
        launch = self._start(program, [str(python), "-sE", str(script(program))], [])
        return replace(launch, env=launch.env | self._for_compiling(lock)) if program.kind == "python" else launch

    def _for_compiling(self, python: Lock) -> dict[str, str]:
        """Kernel libraries such as Triton compile as they run, and keep what they make under the home folder."""
        home, prefix = cache_folder() / "homes" / digest(self.lock.packages + python.packages), self._prefix()
        home.mkdir(parents=True, exist_ok=True)
        env = {"HOME": str(home), "CUDA_HOME": str(prefix)}
        env |= {"CC": f"{prefix}/bin/x86_64-conda-linux-gnu-gcc", "CXX": f"{prefix}/bin/x86_64-conda-linux-gnu-g++"}
        # Triton links with `-lcuda`, and a machine may have only the driver's libcuda.so.1.
        env["LIBRARY_PATH"] = str(prefix / folders.TARGET / "lib/stubs")
        if self.image:  # Triton would otherwise ask ldconfig, which an image lacks
            env["TRITON_LIBCUDA_PATH"] = self._driver_folders()[0]
        return env

    def _start(self, program: Program, command: list[str], libraries: list[Path]) -> Launch:
        env = {name: os.environ[name] for name in PASSED_ON if name in os.environ} | mps_variables()
        env["LD_LIBRARY_PATH"] = ":".join([*map(str, libraries), *self._driver_folders()])
        if not self.image:
            return Launch(command, env=env)
        # A worker that cannot reach MPS's pipes would quietly run without MPS.
        pipes = [Path(folder).absolute() for folder in [env.get("CUDA_MPS_PIPE_DIRECTORY")] if folder]
        wrapper = self.image.wrapper(self.project.root, *filter(Path.is_dir, pipes), gpu=program.needs_gpu)
        return Launch(command, wrapper, env, f"{self.image.runtime}:{digest(self.lock.packages)}")

    def _driver_folders(self) -> list[str]:
        """With the one that has libcuda first. A locked driver lies in the cache, which every container shows."""
        locked = [str(folders.driver(self.lock.driver))] if self.lock.driver else []
        return locked + (runtimes.driver_folders(self.image.runtime) if self.image else driver_folders())

    def _prefix(self) -> Path:
        return folders.PREFIX_IN_IMAGE if self.image else folders.toolkit(self.lock)

    def _compiler(self) -> Compiler:
        prefix = self._prefix()
        libraries = prefix / folders.TARGET / "lib"
        # Without -i, a user's CPATH or NVCC_APPEND_FLAGS would change what a locked toolkit builds.
        nvcc = ["env", "-i", "TMPDIR=.", f"PATH={prefix}/bin", "nvcc", "-ccbin=x86_64-conda-linux-gnu-g++"]
        # Wheels lack the unversioned names. With CUDA 13, cuSPARSE kept the number 12.
        major = self.lock.cuda.split(".")[0]
        wheels = [package.name for package in self.lock.packages if package.channel == "pypi"]
        files = {
            name: f"lib{name}.so.{'12' if name == 'cusparse' else major}"
            for name in host.NVIDIA_LIBRARIES
            if any(name.removesuffix("Lt") in wheel for wheel in wheels)
        }
        return Compiler(nvcc, [], [libraries], files, self.image.wrapper(gpu=False) if self.image else [])
