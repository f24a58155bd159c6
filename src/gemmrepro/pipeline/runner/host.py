"""The toolkit `host`: whatever CUDA, CUTLASS and torch the machine already has. Nothing here uses the network."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from gemmrepro.pipeline.runner.cache import cache_folder
from gemmrepro.pipeline.runner.compiler import Compiler, executable, headers_of, script
from gemmrepro.pipeline.runner.launch import Launch, Unavailable
from gemmrepro.pipeline.runner.machine import Machine, examine
from gemmrepro.pipeline.runner.program import Program

NVIDIA_LIBRARIES = ("cublas", "cublasLt", "cupti", "cusparse")
# These tell nvcc where to find headers, or how to compile.
_COMPILER_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")
NO_NVCC = "no nvcc on this machine; put it on PATH or set CUDA_HOME"
NO_CUTLASS = "no CUTLASS headers; run `pip install --no-deps nvidia-cutlass` or set CUTLASS_PATH"
NO_TORCH = "torch is not installed; run `pip install torch`"


@dataclass(frozen=True)
class HostCuda:
    version: str  # 13.0.88
    compiler: Compiler


def launch(program: Program, machine: Machine | None) -> Launch | Unavailable:
    if program.kind != "cuda":
        if program.kind == "torch" and not find_spec("torch"):
            return Unavailable("not-run", NO_TORCH)
        return Launch([sys.executable, str(script(program))])
    if not (cuda := find_cuda()):
        return Unavailable("not-run", NO_NVCC)
    if reason := machine and obstacle(machine, cuda.version):
        return Unavailable("not-run", reason)
    for name in program.libraries:
        if name in NVIDIA_LIBRARIES and name not in cuda.compiler.files:
            return Unavailable("not-run", f"this machine's CUDA {cuda.version} has no lib{name}; install it")
    cutlass = find_cutlass() if program.cutlass else None
    if program.cutlass and not cutlass:
        return Unavailable("not-run", NO_CUTLASS)
    identity = hashlib.sha256(repr((cuda, cutlass, _compiler_variables())).encode()).hexdigest()[:16]
    built = executable(program, machine, f"host-{identity}", lambda: (cuda.compiler, cutlass))
    if isinstance(built, Unavailable):
        return built
    folders = [*map(str, cuda.compiler.folders), os.environ.get("LD_LIBRARY_PATH", "")]
    return Launch([str(built)], env={"LD_LIBRARY_PATH": ":".join(filter(None, folders))}, headers=headers_of(built))


def obstacle(machine: Machine, cuda: str, driver: str = "") -> str | None:
    """Why this CUDA version cannot run on the machine, with its own libcuda or with that of the release `driver`.

    The ranges of GPUs are those of `nvcc --list-gpu-arch`.
    """
    if driver:
        if reason := driver_obstacle(machine, driver):
            return reason
        machine = replace(machine, libcuda=driver, cuda="")
    version, capability = (tuple(map(int, text.split(".")[:2])) for text in (cuda, machine.capability))
    if not machine.drives(cuda):
        return f"CUDA {cuda} needs a newer driver than {machine.libcuda or machine.driver}"
    first = {"10.0": (12, 8), "10.1": (12, 8), "12.0": (12, 8), "10.3": (12, 9), "12.1": (12, 9), "11.0": (13, 0)}
    if version < (needed := first.get(machine.capability, (0, 0))):
        return f"{machine.gpu} (sm_{machine.architecture}) needs CUDA {needed[0]}.{needed[1]} or later, not {cuda}"
    if capability < ((7, 5) if version >= (13, 0) else (5, 0)):
        return f"CUDA {cuda} no longer compiles for {machine.gpu} (sm_{machine.architecture})"
    return None


def driver_obstacle(machine: Machine, release: str) -> str | None:
    """Why NVIDIA's rules for forward compatibility exclude this libcuda there. They are known with no download."""
    wanted, module = (tuple(map(int, re.findall(r"\d+", text))) for text in (release, machine.driver))
    if wanted < module:
        return f"driver {release} is older than the kernel's module, {machine.driver}, and so cannot run on it"
    if wanted != module and re.search("GeForce|TITAN", machine.gpu):
        return f"another driver needs a data-centre GPU, which {machine.gpu} is not"
    return None


def driver_refusal(release: str, folder: Path) -> str | None:
    """What the libcuda in `folder` says against this machine. Only it knows every module and GPU that it takes."""
    found = examine(folder)
    return f"driver {release} does not start here: {found}" if isinstance(found, str) else None


def fingerprint() -> str:
    """Changes when nvcc, its libraries or CUTLASS are installed or replaced, which outdates `host`'s CUDA runs."""
    cuda, cutlass = find_cuda(), find_cutlass()
    files = [file.resolve() for folder in cuda.compiler.folders for file in folder.glob("libcu*.so*")] if cuda else []
    files += cutlass.glob("include/cutlass/*.h") if cutlass else []
    # Gigabytes are too many to hash. Another release has another size or time, whether that is later or earlier.
    stamps = sorted({(str(file), file.stat().st_size, file.stat().st_mtime) for file in files if file.exists()})
    return hashlib.sha256(repr((cuda and cuda.version, stamps, *_compiler_variables())).encode()).hexdigest()[:16]


def _compiler_variables() -> list[str]:
    return [f"{name}={os.environ[name]}" for name in _COMPILER_VARIABLES if name in os.environ]


def find_cuda() -> HostCuda | None:
    homes = [*filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))]
    fallbacks = ["/usr/local/cuda", *_wheel_folders()]
    folders = [*(f"{home}/bin" for home in homes), *os.get_exec_path(), *(f"{home}/bin" for home in fallbacks)]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(folders))
    return _describe(Path(nvcc).absolute()) if nvcc else None


def find_cutlass() -> Path | None:
    named = [Path(path).absolute() for path in filter(None, [os.environ.get("CUTLASS_PATH")])]
    installed = [Path(entry, "cutlass_library/source").absolute() for entry in sys.path]
    candidates = [*named, *installed, *sorted(cache_folder().glob("cutlass/[!.]*"))]
    return next((folder for folder in candidates if (folder / "include/cutlass/cutlass.h").exists()), None)


@cache
def _describe(nvcc: Path) -> HostCuda | None:
    """A dry run tells where nvcc really lives, even if it was started through a script."""
    plan = subprocess.run([nvcc, "--dryrun", "-c", "main.cu"], capture_output=True, text=True).stderr
    top = re.search(r"#\$ TOP=(.+)", plan)
    version = re.search(r", V([\d.]+)", subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout)
    if not version:
        return None
    major = version[1].split(".")[0]
    home = Path(top[1]).resolve() if top else nvcc.parent.parent
    roots = [
        home,
        home / "extras/CUPTI",
        *(root for root in _wheel_folders() if (root.name == "cu13") == (major == "13")),
    ]
    includes: list[Path] = []
    folders: list[Path] = []
    files: dict[str, str] = {}
    for root in roots:
        for folder in filter(Path.is_dir, (root / "lib64", root / "lib", root / "lib/x86_64-linux-gnu")):
            found = {name: min(folder.glob(f"lib{name}.so*"), default=None) for name in NVIDIA_LIBRARIES}
            if new := {name: file.name for name, file in found.items() if file and name not in files}:
                files |= new
                folders.append(folder.resolve())
                includes += filter(Path.is_dir, [root / "include"])
    # nvcc searches -I before its own headers, which must not be hidden by a wheel's.
    own = [*filter(Path.is_dir, [home / "include"])]
    return HostCuda(version[1], Compiler([str(nvcc)], list(dict.fromkeys(own + includes)), folders, files))


def _wheel_folders() -> list[Path]:
    """Where pip puts NVIDIA's packages, which come with torch."""
    return [folder.absolute() for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/*/"))]
