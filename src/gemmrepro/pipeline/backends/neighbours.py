"""The modules or headers that a user's kernel takes from its own folder. Finding them runs none of its code."""

import ast
import os
import re
from collections.abc import Iterator
from pathlib import Path

SOURCE_LIMIT = 4 << 20  # bytes, of a kernel and its neighbours together
HEADER_SUFFIXES = (".cu", ".cuh", ".h", ".hpp", ".hh", ".hxx", ".inl", ".inc", ".c", ".cc", ".cpp")

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"\n]+)"', re.MULTILINE)
_PRAGMA_ONCE = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+once\b", re.MULTILINE)
_GUARD = re.compile(r"^#ifndef (\w+)\s+#define \1\b", re.MULTILINE)
_SAFE_NAME = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*", re.ASCII)  # never leaves the folder, and fits in any archive


def read_source(file: Path) -> str:
    if file.stat().st_size > SOURCE_LIMIT:
        raise ValueError(f"{file.name} is larger than {SOURCE_LIMIT >> 20} MiB; it should be source code")
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file.name} is not UTF-8 text; save it as UTF-8") from error


def neighbours(kernel: Path, is_python: bool) -> dict[str, str]:
    """The text of each, by its path from the kernel's folder. What a neighbour needs is a neighbour too."""
    found: dict[str, str] = {}
    waiting = [(kernel.name, read_source(kernel))]
    size = len(waiting[0][1])
    while waiting:
        name, text = waiting.pop()
        for needed in _modules(name, text) if is_python else _headers(name, text):
            if needed not in found and _SAFE_NAME.fullmatch(needed) and os.path.isfile(kernel.parent / needed):  # noqa: PTH113 (Path.is_file raises on a long name)
                found[needed] = read_source(kernel.parent / needed)
                waiting.append((needed, found[needed]))
                size += len(found[needed])
        if size > SOURCE_LIMIT:
            raise ValueError(f"{kernel.name} and the files that it needs are larger than {SOURCE_LIMIT >> 20} MiB")
    return dict(sorted(found.items()))


def with_headers_inside(source: str, headers: dict[str, str]) -> str:
    """One text, as both a worker and a reproducer need it. A header with a guard stands where it is first included."""
    guarded = {name for name, text in headers.items() if _PRAGMA_ONCE.search(text) or _GUARD.search(text)}
    used: set[str] = set()
    room = SOURCE_LIMIT

    def expand(includers: list[str], text: str) -> str:
        def include(match: re.Match[str]) -> str:
            nonlocal room
            name = next((name for name in _places(includers[-1], match[1]) if name in headers), None)
            if name is None:
                return match[0]
            if name in includers or (name in guarded and name in used):
                return ""
            used.add(name)
            room -= len(headers[name])
            if room < 0:
                raise ValueError(f"with its headers inside, the file is larger than {SOURCE_LIMIT >> 20} MiB")
            return f"// {name}\n{expand([*includers, name], _PRAGMA_ONCE.sub('', headers[name]))}\n"

        return _INCLUDE.sub(include, text)

    return expand([""], source)


def _places(includer: str, included: str) -> list[str]:
    """Beside the file that includes it, and then in the kernel's folder."""
    return [os.path.normpath(Path(includer).parent / included), os.path.normpath(included)]


def _headers(name: str, text: str) -> Iterator[str]:
    for included in _INCLUDE.findall(text):
        if included != "call.cuh" and included.endswith(HEADER_SUFFIXES):  # that one is always gemmrepro's own
            yield from _places(name, included)


def _modules(name: str, text: str) -> Iterator[str]:
    """Every file that its imports could mean, wherever in it they stand."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return  # the worker will say what is wrong with it
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            dotted = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = Path(name).parts[: -node.level] if node.level else ()
            module = node.module.split(".") if node.module else []
            dotted = [[*package, *module, alias.name] for alias in node.names]
        else:
            continue
        for parts in dotted:
            for count in range(1, len(parts) + 1):
                yield "/".join(parts[:count]) + ".py"
                yield "/".join(parts[:count]) + "/__init__.py"
