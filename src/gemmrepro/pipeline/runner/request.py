"""A job as a worker reads it: the operation's fields, and files that hold the tensors as they lie in memory."""

import math
import uuid
import weakref
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from gemmrepro.core.call import Call, Storage
from gemmrepro.core.formats import Array, is_integer, name_of
from gemmrepro.pipeline.runner.inputs import Tensor, Tensors

_MOST_GAPS_IN_A_FILE = 1 << 22  # elements; past this the worker spreads the lines itself, which is far quicker


def request(call: Call, tensors: Tensors, scratch: Path) -> dict[str, str]:
    fields = tensors.operation.request_fields(call)
    fields |= {name: _buffer(tensors[name], call.storage_of(name), scratch) for name in call.tensor_names}
    for name in call.tensor_names:
        if spread := _spread(tensors[name].array, call.storage_of(name)):
            fields[f"{name}.spread"] = spread
    return {name: _spelled(value) for name, value in fields.items()}


def laid_out(array: Array, storage: Storage) -> Array:
    """The bytes of a tensor's buffer. A format of under eight bits takes a byte for each element."""
    if name_of(array.dtype) in ("int2", "int4"):
        array = array.astype(np.int8)  # with the sign in every upper bit, so that a kernel can read it as int8
    array = np.atleast_2d(array)
    lines = array if storage.layout == "row" else array.mT
    bits = array.dtype if array.dtype.kind == "c" else np.dtype(f"u{array.itemsize}")
    if not storage.stride and not storage.offset:
        return np.ascontiguousarray(lines.view(bits)).reshape(-1).view(np.uint8)
    padded = (*lines.shape[:-1], storage.stride or lines.shape[-1])
    raw = np.full((storage.offset + math.prod(padded)) * array.itemsize, _gap_byte(array), np.uint8)
    raw.view(bits)[storage.offset :].reshape(padded)[..., : lines.shape[-1]] = lines.view(bits)
    return raw


def _gap_byte(array: Array) -> int:
    """A kernel that reads the gaps must not get away with it: all ones is NaN in the usual floating-point formats."""
    return 0x55 if is_integer(array.dtype) else 0xFF


def _spread(array: Array, storage: Storage) -> tuple[int, int, int, int] | None:
    """For a matrix whose gaps are too large for a file: its offset, line and stride in bytes, and the gaps' byte."""
    if storage.stride is None or not array.size:
        return None
    length = array.shape[-1 if storage.layout == "row" else -2]
    gaps = array.size // length * (storage.stride - length)
    if gaps < max(_MOST_GAPS_IN_A_FILE, array.size):
        return None
    return storage.offset * array.itemsize, length * array.itemsize, storage.stride * array.itemsize, _gap_byte(array)


def _spelled(value: object) -> str:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ",".join(map(str, value))
    return str(value)


def _buffer(tensor: Tensor, storage: Storage, scratch: Path) -> Path:
    """The file lives as long as the tensor."""

    def write() -> Path:
        path = scratch / uuid.uuid4().hex
        weakref.finalize(tensor, path.unlink, missing_ok=True)
        in_file = Storage(storage.layout) if _spread(tensor.array, storage) else storage
        path.write_bytes(laid_out(tensor.array, in_file).data)
        return path

    return tensor.once(storage, write)
