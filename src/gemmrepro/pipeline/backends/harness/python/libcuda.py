"""The driver's library that this process has loaded. `loaded_driver` in provenance.cuh is its twin."""

import mmap
import re
from pathlib import Path

# A container may show the file as plain libcuda.so.1. Its release is then read from this path, which it holds.
_PROFILES = re.compile(rb"nvidia-application-profiles-([\d.]+)-rc")

_found: dict[str, str] = {}


def loaded() -> dict[str, str]:
    """Its `version` and `path`, or nothing if it is not loaded yet."""
    if not _found:
        maps = Path("/proc/self/maps").read_text(errors="replace")
        if path := re.search(r" (/.*/libcuda\.so[.\d]*)$", maps, re.MULTILINE):
            _found.update(version=_release(Path(path[1])), path=path[1])
    return _found


def _release(library: Path) -> str:
    if named := re.fullmatch(r"libcuda\.so\.(\d{3,}\.[\d.]+)", library.name):
        return named[1]
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        held = _PROFILES.search(contents)
        return held[1].decode() if held else ""
