"""Users' tensor files. What is loaded is read-only, and mapped from the file wherever its format allows."""

import struct
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from gemmrepro import atomic
from gemmrepro.core import containers, pytorch
from gemmrepro.core.containers import Contents
from gemmrepro.core.formats import Array
from gemmrepro.errors import InputError

_READERS = {
    ".safetensors": containers.read_safetensors,
    ".npz": containers.read_npz,
    ".npy": containers.read_npy,
    ".pt": pytorch.read,
    ".pth": pytorch.read,
}
_DAMAGE = (
    ValueError,
    TypeError,
    KeyError,
    SyntaxError,
    EOFError,
    RuntimeError,
    IndexError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)
_MARKED_BYTES = 512


def load_tensors(path: Path) -> Contents:
    """Every tensor in a file. One that has no name there takes the file's."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if suffix not in _READERS:
        raise InputError(f"{path}: not a kind of tensor file that is read; use {', '.join(_READERS)}")
    try:
        tensors = _READERS[suffix](path)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except _DAMAGE as error:
        problem = f"is cut short, damaged or not a {suffix} file ({str(error).partition('. ')[0]})"
        raise InputError(f"{path}: {problem}; save or copy it again") from None
    if not tensors:
        require_readable(path, tensors, tensors.unreadable)
    return tensors


def require_readable(path: Path | None, tensors: Contents, wanted: Iterable[str | None]) -> None:
    for name in wanted:
        if name in tensors.unreadable:
            raise InputError(f"{path}: {name!r} {tensors.unreadable[name]}")


def load_tensor(path: Path, key: str | None = None) -> Array:
    """The tensor called `key`, or with no key the file's only one."""
    tensors = load_tensors(path)
    require_readable(path, tensors, [key])
    if key is None and len(tensors) == 1:
        (key,) = tensors
    if key is None or key not in tensors:
        wanted = "say which one to use" if key is None else f"none is called {key!r}"
        raise InputError(f"{path}: holds {listing(tensors)}; {wanted}")
    return tensors[key]


def save_tensors(path: Path, tensors: Mapping[str, Array], mark: str = "") -> None:
    """Write a `.safetensors` or `.npz` file, or an `.npy` file of one tensor.

    `mark` is a comment, which goes in the header of the first kind. The others end with it, where NumPy does not look.
    """
    # safetensors writes an array's memory as it lies, which would scramble a transposed one.
    dense = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    suffix = path.suffix.lower()
    if suffix not in (".safetensors", ".npz") and (suffix, len(dense)) != (".npy", 1):
        raise InputError(f"{path}: name it .safetensors or .npz, or .npy for a single tensor")
    with atomic.replacing(path) as partial, partial.open("w+b") as file:
        if suffix == ".safetensors":
            containers.write_safetensors(file, dense, mark)
        elif suffix == ".npz":
            np.savez(file, **{name: containers.for_numpy(x) for name, x in dense.items()})  # type: ignore[arg-type]
            with zipfile.ZipFile(file, "a") as archive:
                archive.comment = mark.encode()
        else:
            np.save(file, containers.for_numpy(next(iter(dense.values()))))
            file.write(mark.encode())


def has_mark(path: Path, mark: str) -> bool:
    with path.open("rb") as file:
        head = file.read(_MARKED_BYTES)
        file.seek(max(path.stat().st_size - _MARKED_BYTES, 0))
        return mark.encode() in head + file.read()


def listing(tensors: Mapping[str, Array]) -> str:
    """A file's first few tensors, for a message."""
    shown = [f"{name!r} ({' x '.join(map(str, x.shape)) or 'scalar'})" for name, x in list(tensors.items())[:8]]
    return ", ".join(shown) + (f" and {len(tensors) - 8} more" if len(tensors) > 8 else "") or "no tensors"
