"""One job of a Python worker, whichever framework's arrays it uses."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import kernel_names
import provenance
from serving import (
    HUNTING,
    Misshapen,
    Reply,
    Request,
    Unimportable,
    Unsupported,
    announce_call,
    listed,
    median,
    sizes,
    summary,
)

GUARD_SIZE, GUARD_BYTE, NAN_BYTE = 1 << 20, 0xA5, 0xFF

# Listing them takes longer than a small product, so a hunt does it once.
mapped_libraries = cache(kernel_names.mapped) if HUNTING else kernel_names.mapped


@contextmanager
def refusals(arrays: Any) -> Iterator[None]:
    """In a hunt, any exception that leaves the device usable is a refusal."""
    try:
        yield
    except (Misshapen, Unimportable):
        raise
    except Exception as error:
        if not HUNTING:
            raise
        arrays.wait(None)  # which raises the device's own error, if it has failed
        raise Unsupported(str(error) if isinstance(error, Unsupported) else summary(error)) from error


def dense_strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class Job:
    def __init__(self, arrays: Any, request: Request, reply: Reply, read: Callable[[str], Any]) -> None:
        self.arrays, self.request, self.reply = arrays, request, reply
        self._types = arrays.types(json.loads(request["types"]))
        self.shape, self.out_dtype = sizes(request, "out.shape"), self._types[request["out_dtype"]]
        self.out_bytes = math.prod(self.shape) * self.out_dtype.itemsize
        self.guarded: Any = None
        self.a, self.b = (self._matrix(name, read(request[name])) for name in "ab")
        # The other parts of the operation that the problem uses, under their names.
        self.keywords: dict[str, Any] = {name: float(request[name]) for name in listed(request, "numbers")}
        for name in listed(request, "tensors")[2:]:
            shape, dtype = sizes(request, f"{name}.shape"), self._types[request[f"{name}.dtype"]]
            self.keywords[name] = arrays.view(arrays.read(request[name]), dtype, shape, dense_strides(shape), 0)
        for name in listed(request, "settings"):
            self.keywords[name] = sizes(request, name) if "," in request[name] else request[name]

    def _matrix(self, name: str, raw: Any) -> Any:
        if f"{name}.spread" in self.request:
            raw = self._spread(raw, *sizes(self.request, f"{name}.spread"))
        shape, dtype = sizes(self.request, f"{name}.shape"), self._types[self.request[f"{name}.dtype"]]
        strides = [int(self.request[f"{name}.{axis}_stride"]) for axis in ("batch", "row", "column")]
        return self.arrays.view(raw, dtype, shape, strides[-len(shape) :], int(self.request[f"{name}.offset"]))

    def _spread(self, packed: Any, offset: int, length: int, stride: int, gap_byte: int) -> Any:
        """The file holds only the lines of a matrix with a huge stride."""
        lines = len(packed) // length
        raw = self.arrays.full(offset + lines * stride, gap_byte)
        raw[offset:].reshape(lines, stride)[:, :length] = packed.reshape(lines, length)
        return raw

    def guarded_out(self) -> Any:
        """An output full of NaN between two guard bands."""
        self.guarded = self.arrays.full(self.out_bytes + 2 * GUARD_SIZE, GUARD_BYTE)
        self.guarded[GUARD_SIZE:-GUARD_SIZE] = NAN_BYTE
        offset = GUARD_SIZE // self.out_dtype.itemsize
        return self.arrays.view(self.guarded, self.out_dtype, self.shape, dense_strides(self.shape), offset)

    def _soil_free_memory(self) -> None:
        """A caching allocator hands these blocks to the call, which otherwise might find an earlier, right answer."""
        blocks = [self.out_bytes]
        if self.request.get("dirty_workspace") == "1":
            self.arrays.release()
            blocks += [256 << 20] + [1 << 20] * 8  # torch keeps blocks of up to 1 MiB in a pool of their own
        self.arrays.wait([self.arrays.full(size, NAN_BYTE) for size in blocks])

    def _damage(self) -> int:
        bands = self.guarded[:GUARD_SIZE], self.guarded[-GUARD_SIZE:]
        return sum(int((band != GUARD_BYTE).sum()) for band in bands)

    def _check(self, result: Any) -> None:
        if not isinstance(result, self.arrays.type):
            raise Misshapen(f"the function returned {type(result).__name__}; return the output, or take `out`")
        if tuple(result.shape) != self.shape:
            raise Misshapen(f"the output has shape {tuple(result.shape)}, not {self.shape}")
        if result.dtype != self.out_dtype:
            raise Misshapen(f"the output is {result.dtype}, but the case's out_dtype is {self.request['out_dtype']}")

    def run(self, call: Callable[[], Any], watched: bool = True) -> None:
        on_gpu = self.arrays.device == "cuda"
        versions = {name: {"version": version} for name, version in self.arrays.versions().items()}
        self.reply |= {"device": "gpu" if on_gpu else "cpu", "libraries": versions}
        if on_gpu:
            self._soil_free_memory()
        announce_call()
        with provenance.watch(mapped_libraries() if on_gpu and watched else {}, self.reply):
            result = call()
            self.arrays.wait(result)
        if on_gpu:
            versions |= provenance.libraries(mapped_libraries())  # the call may have loaded more
        self._check(result)
        self.arrays.write(result, self.request["out"])
        if self.guarded is not None:
            self.reply["guard_bytes"] = self._damage()
        if not self.reply.get("guard_bytes"):
            self.reply["time_ms"] = median(self.arrays.times(call, int(self.request["timed"])))
