"""The code that a run's workers loaded, wherever it lies, and whether it is still the same."""

import hashlib
import json
import os
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from gemmrepro import atomic
from gemmrepro.pipeline.runner.cache import cache_folder
from gemmrepro.pipeline.runner.records import Loads

_SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD")
_SYSTEM = ("/usr/lib/", "/usr/lib64/", "/lib/", "/lib64/", "/usr/include/", "/usr/local/cuda", "/.singularity.d/")
# PyTorch loads gigabytes. A file past this size is not hashed, and counts as changed once it is written again.
_MOST_HASHED_BYTES = 32 << 20

Stamp = list[int]  # a file's size, and the times of its last change. No tool can set the second back


@dataclass(frozen=True)
class Loaded:
    """It names the user's folders, so it is no part of a run."""

    run_id: str
    files: dict[str, tuple[Stamp, str]]  # by path: the stamp when it was loaded, and the hash if that is known
    names: list[str]  # of the modules that were sought
    folders: dict[str, list[str]]  # each that was searched, and its entries that could provide one of those
    start: dict[str, str]  # what else decides where code is found

    @classmethod
    def of(cls, run_id: str, loads: Loads, inherits: bool, ran_elsewhere: bool) -> "Loaded":
        """`inherits` says that workers had the shell's search paths.

        A container or a cluster's node has system libraries of its own, which cannot be looked at later.
        """
        fixed = (f"{cache_folder()}/", *(_SYSTEM if ran_elsewhere else ()))  # the cache is named by its contents
        names = sorted(loads.names)
        folders = {each: _providers(each, names) for each in sorted(loads.folders) if not f"{each}/".startswith(fixed)}
        stamps = {path: stamp for path, stamp in loads.files.items() if not path.startswith(fixed)}
        for folder, entries in folders.items():  # an editable install is a .pth file that names the source's folder
            stamps |= {f"{folder}/{name}": _stamp(f"{folder}/{name}") for name in entries if name.endswith(".pth")}
        # One that is gone was a temporary file, or lay in a container. One that has changed since gets no hash.
        files = {
            path: (stamp, _sha256(path) if stamp == now else "")
            for path, stamp in sorted(stamps.items())
            if (now := _stamp(path))
        }
        wanted = ["python", *(_SEARCH_PATHS[:1] if ran_elsewhere else _SEARCH_PATHS)] if inherits else []
        if any(Path(path).is_relative_to(Path.cwd()) for path in files):
            wanted.append("working folder")  # a copy of the project would load its own copies
        folders = {_from_here(folder): entries for folder, entries in folders.items()}
        return cls(run_id, files, names, folders, {name: _start()[name] for name in wanted})

    def is_unchanged(self) -> bool:
        return (
            self.start.items() <= _start().items()
            and all(_is_same(path, *facts) for path, facts in self.files.items())
            and all(_providers(folder, self.names) == entries for folder, entries in self.folders.items())
        )

    def own_code_is_edited(self) -> bool:
        """Whether a file that belongs to no installed release is still here, and has other contents."""
        installed = (*_SYSTEM, f"{sys.base_prefix}/lib/python")
        own = {path: x for path, x in self.files.items() if not path.startswith(installed) and "-packages/" not in path}
        return any(_stamp(path) and not _is_same(path, *facts) for path, facts in own.items())

    def write(self, path: Path) -> None:
        atomic.write_bytes(path, json.dumps(asdict(self)).encode())

    @classmethod
    def read(cls, path: Path, run_id: str) -> "Loaded | None":
        """None if that run has no whole list."""
        with suppress(FileNotFoundError, ValueError, TypeError):
            if (loaded := cls(**json.loads(path.read_bytes()))).run_id == run_id:
                return loaded
        return None


def _start() -> dict[str, str]:
    variables = {name: os.environ.get(name, "") for name in _SEARCH_PATHS}
    return variables | {"python": sys.prefix, "working folder": str(Path.cwd())}


def _from_here(folder: str) -> str:
    """A folder inside the working one moves with a copy of the project."""
    return os.path.relpath(folder) if Path(folder).is_relative_to(Path.cwd()) else folder


def _is_same(path: str, stamp: Stamp, sha256: str) -> bool:
    return _stamp(path) == stamp or (sha256 != "" and _sha256(path) == sha256)


def _stamp(path: str) -> Stamp:
    """Empty if there is no such file."""
    with suppress(OSError):
        facts = Path(path).stat()
        return [facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns]
    return []


def _sha256(path: str) -> str:
    """Empty if the file is too large, or cannot be read."""
    with suppress(OSError), Path(path).open("rb") as file:
        if os.fstat(file.fileno()).st_size <= _MOST_HASHED_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


def _providers(folder: str, names: list[str]) -> list[str]:
    sought = set(names)
    with suppress(OSError):
        return sorted(
            entry.name
            for entry in Path(folder).iterdir()
            if entry.suffix == ".pth" or (entry.suffix in ("", ".py", ".so") and entry.name.split(".")[0] in sought)
        )
    return []
