"""The per-user cache of downloads, toolkits, images and executables."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "gemmrepro"
    return Path(os.environ.get("GEMMREPRO_CACHE") or usual).expanduser().resolve() / "v1"


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Wait for other processes that work on `path`. The kernel frees the lock of one that is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def once(path: Path, make: Callable[[Path], object]) -> Path:
    """`path`, made first if it is missing. It appears whole or not at all.

    `make` creates the file or folder that it is given, and may use the folder around that as scratch space.
    """
    if path.exists():
        return path
    with exclusive(path):
        if not path.exists():
            for abandoned in path.parent.glob(f".{path.name}.*.partial"):
                shutil.rmtree(abandoned, ignore_errors=True)
            # A name of its own, since the compiler of a killed process may still be writing to the old one.
            scratch = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
            scratch.mkdir()
            try:
                make(scratch / "product")
                # Before the product exists, since nothing sweeps up after that.
                for leftover in set(scratch.iterdir()) - {scratch / "product"}:
                    shutil.rmtree(leftover, ignore_errors=True)
                (scratch / "product").rename(path)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    return path
