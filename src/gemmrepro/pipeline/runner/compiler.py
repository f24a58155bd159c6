"""Programs become executables in the cache."""

import hashlib
import json
import re
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gemmrepro import atomic
from gemmrepro.errors import InputError
from gemmrepro.pipeline.runner.cache import cache_folder, once
from gemmrepro.pipeline.runner.launch import Unavailable
from gemmrepro.pipeline.runner.machine import Machine
from gemmrepro.pipeline.runner.program import Program

ARCHITECTURES = ["80", "89", "90a"]  # where there is no GPU to compile for
LOG_CHARACTERS = 100_000
_HASHES = "hashes.json"  # beside an executable: its own hash, and those of the headers that it took from elsewhere


@dataclass(frozen=True)
class Compiler:
    """An nvcc, with paths as it sees them."""

    nvcc: list[str]
    includes: list[Path]
    folders: list[Path]  # of libraries
    files: dict[str, str] = field(default_factory=dict)  # library: file name, since wheels have no unversioned .so
    wrapper: list[str] = field(default_factory=list)  # enters a container

    def command(self, program: Program, machine: Machine | None, cutlass: Path | None, folder: Path) -> list[str]:
        """Compiles main.cu in `folder` to `worker`."""
        command = [*self.wrapper, "env", "-C", str(folder), "TMPDIR=.", *self.nvcc, "-std=c++17", "-O2"]
        code = "compute" if program.ptx else "sm"
        command += ["-cudart", "static", "-MD", "-MF", "worker.d"]
        command += [f"-gencode=arch=compute_{each},code={code}_{each}" for each in _architectures(machine)]
        command += [f"-I{include}" for include in self.includes]
        if cutlass:
            command += [f"-I{cutlass}/include", f"-I{cutlass}/tools/util/include", "--expt-relaxed-constexpr"]
        command += ["main.cu", *(f"-L{libraries}" for libraries in self.folders)]
        command += [f"-l:{self.files[name]}" if name in self.files else f"-l{name}" for name in program.libraries]
        command += [f"-Xlinker=-rpath-link={libraries}" for libraries in self.folders]
        # conda's gcc writes an RPATH, which without the new tags would win over LD_LIBRARY_PATH.
        return [*command, "-Xlinker=--enable-new-dtags", "-ldl", "-o", "worker"]


class _CompileError(Exception):
    pass


def executable(
    program: Program, machine: Machine | None, identity: str, tools: Callable[[], tuple[Compiler, Path | None]]
) -> Path | Unavailable:
    """`identity` stands for the compiler and CUTLASS folder that `tools` gives, which is called only if need be."""

    def make(folder: Path) -> None:
        compiler, cutlass = tools()
        _write(program, folder)
        done = subprocess.run(
            compiler.command(program, machine, cutlass, folder),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode == 0:
            hashes = {name: _sha256(folder / name) for name in ["worker", *_outside_headers(folder)]}
            (folder / _HASHES).write_text(json.dumps(hashes))
            return
        # These say nothing of the program, so they must not become its result.
        if done.returncode < 0 or re.search(r"No space left on device|Disk quota exceeded|Killed", done.stdout):
            raise InputError(f"compiling {program.name} was cut short: {_first_error(done.stdout)}. Run it again.")
        raise _CompileError(done.stdout)

    target = "-".join(f"sm_{architecture}" for architecture in _architectures(machine))
    built = cache_folder() / "executables" / identity / target / program.key
    if built.exists() and not _still_stands(built):
        shutil.rmtree(built, ignore_errors=True)
    try:
        return once(built, make) / "worker"
    except _CompileError as error:
        return Unavailable("failed", f"does not compile: {_first_error(str(error))}", str(error)[:LOG_CHARACTERS])


def script(program: Program) -> Path:
    """Compared with the program at every start, since a damaged copy of a kernel would be taken for its defect."""
    folder = cache_folder() / "scripts" / program.key
    _write(program, folder)
    return folder / "main.py"


def headers_of(worker: Path) -> list[str]:
    """Those that were compiled into an executable and may change, since neither its program nor a lock holds them."""
    return [name for name in json.loads(worker.with_name(_HASHES).read_bytes()) if name != worker.name]


def _outside_headers(folder: Path) -> list[str]:
    """From nvcc's list, which is a rule for make. What lies in the cache or in an image is named by its contents."""
    rules = " ".join(path.read_text(errors="surrogateescape") for path in folder.glob("worker.d"))
    paths = {Path(word.replace("\\ ", " ")) for word in re.findall(r"(?:\\ |\S)+", rules) if word.startswith("/")}
    return sorted(str(path) for path in paths if path.is_file() and not path.is_relative_to(cache_folder()))


def _still_stands(built: Path) -> bool:
    """Whether the executable is whole, and its headers are as they were."""
    try:
        hashes = json.loads((built / _HASHES).read_bytes())
        return all(_sha256(built / name) == sha256 for name, sha256 in hashes.items())
    except (OSError, ValueError):
        return False


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _architectures(machine: Machine | None) -> list[str]:
    if machine is None:
        return ARCHITECTURES
    # From Hopper on, a GPU's own instructions, such as wgmma, need this suffix. A CUTLASS 3 kernel compiles without
    # it, but then only prints an error. Such code runs on no other GPU, and nothing that we compile has to.
    return [f"{machine.architecture}a" if int(machine.architecture) >= 90 else machine.architecture]


def _write(program: Program, folder: Path) -> None:
    for name, text in program.files.items():
        atomic.write_if_changed(folder / name, text)


def _first_error(log: str) -> str:
    lines = log.strip().splitlines() or ["the compiler printed nothing"]
    errors = (line for line in lines if re.search(r"\berror\b ?[:#]|fatal|undefined reference|cannot find", line, re.I))
    return next(errors, lines[-1]).strip()[:300]
