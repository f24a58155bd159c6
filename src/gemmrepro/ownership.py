"""A command replaces only files that gemmrepro wrote."""

from collections.abc import Callable
from pathlib import Path

from gemmrepro.errors import InputError

_HEAD_BYTES = 2048


def require_ours(path: Path, is_ours: Callable[[Path], bool]) -> None:
    """Call before the work starts. An empty file has nothing to lose, and CI systems hand those out to be filled."""
    if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or is_ours(path))):
        raise InputError(f"{path} exists, and is not as gemmrepro wrote it. Move it away, or write to another place.")


def marked_with(mark: str) -> Callable[[Path], bool]:
    """For a kind of text file that has this near its start."""

    def is_marked(path: Path) -> bool:
        with path.open("rb") as file:
            return mark.encode() in file.read(_HEAD_BYTES)

    return is_marked
