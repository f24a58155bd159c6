"""Lists every file of code that this process loads, so that a run can be held to their contents.

Importing this starts the list. Each line is written at once, since the code that was just loaded may crash.
`gemmrepro.pipeline.results.loaded` reads it.
"""

import json
import os
import sys
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

LIST = os.environ.pop("GEMMREPRO_LOADED", "")  # its path; a process that the user's code starts does not add to it

# What a library reads in order to compile or to configure its kernels as it runs.
SOURCES = (".py", ".cu", ".cuh", ".c", ".cc", ".cpp", ".h", ".hpp", ".ptx", ".cubin", ".fatbin", ".json")

_noted: set[tuple[str, str]] = set()
_cached_code = SourceFileLoader.get_code


def note(kind: str, name: str, *facts: object) -> None:
    if (kind, name) not in _noted:
        _noted.add((kind, name))
        os.write(_list, json.dumps([kind, name, *facts]).encode() + b"\n")


def note_file(path: str) -> None:
    if ("file", path := os.path.abspath(path)) not in _noted:  # noqa: PTH100 (this runs at every import)
        with suppress(OSError):  # the code only looked for it
            facts = os.stat(path)  # noqa: PTH116
            note("file", path, [facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns])


def note_libraries() -> None:
    """The native ones, which the system's loader maps with no word to Python."""
    if LIST:
        with open("/proc/self/maps", errors="surrogateescape") as maps:  # noqa: PTH123
            for path in {line[line.index("/") : -1] for line in maps if " r-xp " in line and "/" in line}:
                note_file(path)


def note_new_libraries() -> None:
    """Before a call that may crash. Listing them takes milliseconds, so it is done only after an import."""
    if ("modules", str(len(sys.modules))) not in _noted:
        _noted.add(("modules", str(len(sys.modules))))
        note_libraries()


class Searches:
    """A finder that finds nothing. A new file of a name that was sought, in a folder that was searched, may win."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        note("name", name.rpartition(".")[2])
        for folder in sys.path if path is None else path:
            note("folder", os.path.abspath(folder))  # noqa: PTH100


def _code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
    """Python trusts a .pyc file while the source has the same size and second, which an edited one may have."""
    note_file(loader.path)
    if loader.path.startswith(sys.base_prefix + "/lib") or "-packages/" in loader.path:
        return _cached_code(loader, fullname)
    return loader.source_to_code(loader.get_data(loader.path), loader.path)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        path, _, flags = arguments
        if isinstance(path, str | os.PathLike) and str(path).endswith(SOURCES) and not flags & os.O_ACCMODE:
            note_file(str(path))
    elif event == "import" and arguments[1]:  # an extension module
        note_file(arguments[1])
    elif event == "ctypes.dlsym":  # the library is loaded, and has not been called yet
        note_libraries()


if LIST:
    _list = os.open(LIST, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for _name, _module in list(sys.modules.items()):
        Searches.find_spec(_name)
        if _file := getattr(_module, "__file__", None):
            note_file(_file)
    sys.meta_path.insert(0, Searches)
    SourceFileLoader.get_code = _code  # type: ignore[method-assign,assignment]
    sys.addaudithook(_audit)
