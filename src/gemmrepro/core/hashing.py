"""The hashes that identify tensors in runs, Parquet files and bundles."""

import hashlib
from collections.abc import Mapping

import numpy as np

from gemmrepro.core.formats import Array, name_of


def bytes_sha256(tensor: Array) -> str:
    """Of the row-major bytes alone, so that `sha256sum` on a raw dump agrees."""
    return hashlib.sha256(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data).hexdigest()


def identity(tensor: Array) -> str:
    """Type, shape and bytes, as in `bf16 128x4096 9f86d0...`."""
    return f"{name_of(tensor.dtype)} {'x'.join(map(str, tensor.shape))} {bytes_sha256(tensor)}"


def inputs_sha256(identities: Mapping[str, str], settings: Mapping[str, object] | None = None) -> str:
    """Of one line `<name> <identity>` per tensor, and one such as `block_a 1x128` per setting, sorted by name."""
    lines = dict(identities)
    for name, value in (settings or {}).items():
        lines[name] = "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return hashlib.sha256("".join(f"{name} {lines[name]}\n" for name in sorted(lines)).encode()).hexdigest()
