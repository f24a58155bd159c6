"""Files as memory, and the limits on their size."""

import mmap
from pathlib import Path

import numpy as np

from gemmrepro.core.formats import Array
from gemmrepro.errors import InputError

MAPPED_LIMIT = 16 * 2**30
UNMAPPED_LIMIT = 2 * 2**30  # for data that has to be unpacked into memory
RESIDENT_LIMIT = 2**29  # a larger tensor is not left in memory as it is read


def check_size(size: int, *, mapped: bool = True) -> None:
    limit = MAPPED_LIMIT if mapped else UNMAPPED_LIMIT
    if size > limit:
        kind, fix = ("a file", "fewer rows or batches") if mapped else ("packed data", "it as .safetensors")
        raise InputError(f"holds {size / 2**30:,.1f} GiB, past the limit of {limit >> 30} GiB for {kind}; save {fix}")


class _MappedFile(mmap.mmap):
    """One that was mapped here, and so is read-only. Releasing the pages of a user's own could lose their changes."""


def map_file(path: Path) -> Array:
    """A file's bytes, read from the disk only as they are used."""
    with path.open("rb") as file:
        return np.frombuffer(_MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def release_pages(tensor: Array) -> None:
    """Pages of a file count as the process's memory once they are read, and a scheduler may kill it for them.

    Released pages stay in the system's cache, and come back when they are next used.
    """
    if not isinstance(tensor, np.ndarray) or tensor.nbytes <= RESIDENT_LIMIT:
        return
    owner: object = tensor
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, memoryview) and isinstance(owner.obj, _MappedFile):
        owner.obj.madvise(mmap.MADV_DONTNEED)
