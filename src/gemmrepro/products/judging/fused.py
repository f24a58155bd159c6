"""The screen's quickest test, for tensors on a GPU: one launch of fused_kernel.py. It imports torch.

It only ever passes an output. One that it does not take, or leaves in doubt, goes on to the screen's other tests, as
all do where Triton cannot run.
"""

import math
from collections import defaultdict
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from gemmrepro.core import triton
from gemmrepro.core.formats import FORMATS, Array, DType, limits, name_of, widen
from gemmrepro.core.torch_array import DeviceArray, broadcast_strides, tensor_on
from gemmrepro.judge.deviation import Tally
from gemmrepro.judge.thresholds import ACTIVATION_ERROR, CUTTING
from gemmrepro.products.activations import ACTIVATIONS
from gemmrepro.products.blocks import count_blocks
from gemmrepro.products.exact import STRETCHES
from gemmrepro.products.groups import checked_ends, cut_axis
from gemmrepro.products.judging.quiet import allowance_for
from gemmrepro.products.operands import Operands

_ROWS, _COLUMNS = 128, 64  # of a tile
_CONSTANTS, _OPTIONS = (STRETCHES, _ROWS, _COLUMNS), {"num_warps": 8, "num_stages": 3, "enable_fp_fusion": True}
_POINTERS = (1, 2, 7, 13, 17, 21, 25, 29)  # the places of the arguments whose format, or absence, is compiled in
_RUN = 16  # as in fused_kernel.py
_LEAST_CAPABILITY = 8  # NVIDIA's first with tensor cores for bf16. The argument for the kernel's own sums is for those.
_TALLIED = 6  # numbers for each tile: the first fields of `Tally`
_MOST_BLOCKS = 2**31 - 1

# The formats of one byte whose values fp16 and bf16 both hold.
_CODES = {FORMATS[name] for name in ("e4m3", "e5m2", "e2m1", "int8", "uint8", "int4", "uint4")}
_HALVES = {FORMATS["fp16"], FORMATS["bf16"]}
_LOADABLE = {*_HALVES, FORMATS["fp32"]}
# The tensors of the epilogue, and the axis along which each must be the same. Its other operands must be one number.
_SHARED_ALONG = {"out": None, "c": None, "bias": -2, "scale_a": -1, "scale_b": -2}
_NUMBERS = ("alpha", "beta", "scale_out", "scale_a", "scale_b")
_PLAIN = {"a", "b", "out", "group_ends"}
_TAKEN = {*_PLAIN, *_SHARED_ALONG, *_NUMBERS}
_ABSENT = (None, 0, 0, 0)
_MODERATE = 2.0**40  # a number that is further from 1 could take fp32 out of its range

# The kernel's own fp32 sums and activations get these shares of what is allowed for rounding, and for the activation.
_OWN_LUCK, _OWN_FUNCTION_ERROR = 1 / 8, 1 / 2

_KERNEL = triton.TritonKernel("gemmrepro.products.judging.fused_kernel", "find_doubt")
_clear_flags: dict[torch.device, list[torch.Tensor]] = defaultdict(list)  # to use one again spares a launch


class Launched(NamedTuple):
    """Both methods wait for the kernel."""

    doubted: torch.Tensor
    tallies: torch.Tensor | None

    def passes(self) -> bool:
        if self.doubted.item():
            return False
        _clear_flags[self.doubted.device].append(self.doubted)
        return True

    def tally_if_it_passes(self) -> Tally | None:
        """Against the kernel's own sums, which are good to about 2e-7. So `misrounded` is only about right."""
        assert self.tallies is not None
        totals = torch.cat([self.tallies[:1].amax(1), self.tallies[1:].sum(1)])
        if not self.passes():
            return None
        largest, absolute, squares, exact_squares, finite, misrounded = totals.tolist()
        return Tally(largest, absolute, squares, exact_squares, int(finite), int(misrounded))


def launch(operands: Operands, out: Array, with_tally: bool = False) -> Launched | None:
    """None if the kernel does not take such a product. `out` has the product's shape."""
    a, b = operands.a, operands.b
    if not (isinstance(a, DeviceArray) and isinstance(b, DeviceArray) and isinstance(out, DeviceArray)):
        return None
    device = out.tensor.device
    is_gated = operands.activation and ACTIVATIONS[operands.activation].gated
    if out.dtype not in _HALVES or is_gated or triton.capability(device) < _LEAST_CAPABILITY:
        return None
    prepared = None if triton.has_failed(device) else _prepared(operands, out, device)
    if prepared is None:
        return None
    blocks, arguments = prepared
    try:
        doubted = _clear_flags[device].pop()
    except IndexError:
        doubted = torch.zeros(1, dtype=torch.int32, device=device)
    tallies = torch.zeros(_TALLIED, blocks, dtype=torch.float64, device=device) if with_tally else None
    arguments = [doubted, tallies, *arguments]
    variant = *arguments[-2:], *[getattr(arguments[place], "dtype", None) for place in _POINTERS]
    has_launched = _KERNEL.launch(device, blocks, [*arguments, *_CONSTANTS], variant, **_OPTIONS)
    return Launched(doubted, tallies) if has_launched else None


def _prepared(operands: Operands, out: Array, device: torch.device) -> tuple[int, list[Any]] | None:
    """The number of blocks and the kernel's arguments, or None if it does not take such a product."""
    tensors: dict[str, Any] = {**operands.tensors(), "out": out}
    formats = {operands.a.dtype, operands.b.dtype}
    halves = formats & _HALVES
    if not _TAKEN.issuperset(tensors) or len(halves) > 1 or not _CODES.issuperset(formats - halves):
        return None
    numbers = _take_numbers(tensors)
    if numbers is None:
        return None

    (*batch_shape, m, n), k = out.shape, operands.a.shape[-1]
    ends, tallest = None, m
    if operands.group_ends is not None:
        if cut_axis(operands) != "m":
            return None
        listed = checked_ends(operands)
        batch_shape, tallest = [len(listed)], max(end - start for start, end in pairwise([0, *listed]))
        ends = tensor_on(device, operands.group_ends, FORMATS["int32"]).contiguous()
    row_tiles = count_blocks(tallest, _ROWS)
    blocks = math.prod(batch_shape) * row_tiles * count_blocks(n, _COLUMNS)
    if not 0 < blocks <= _MOST_BLOCKS or k == 0 or max(m, n, k) > _MOST_BLOCKS // 2:
        return None

    epilogue: list[Any] = []
    for name, shared_along in _SHARED_ALONG.items():
        if name not in tensors:
            epilogue += _ABSENT
            continue
        array = tensors[name]
        if array.dtype not in _LOADABLE or not _fits(array.shape, (*batch_shape, m, n), shared_along):
            return None
        tensor = _in_batches(tensor_on(device, array, array.dtype), batch_shape)
        epilogue += (tensor, *broadcast_strides(tensor))

    half = halves.pop() if halves else FORMATS["fp16"]
    a = _in_batches(tensor_on(device, operands.a, half), batch_shape)
    b = _in_batches(tensor_on(device, operands.b, half), batch_shape)
    b_by_column = b.stride(-2) == 1 and b.stride(-1) != 1
    factors = *_in_runs(a, -1), *_in_runs(b, -2 if b_by_column else -1)
    has_epilogue = bool(operands.activation) or numbers != (1, 1, 1) or not _PLAIN.issuperset(tensors)
    allowed = _allowed(k, out.dtype, has_epilogue, operands.activation)
    return blocks, [ends, m, n, k, row_tiles, *factors, *epilogue, *numbers, *allowed, operands.activation, b_by_column]


def _take_numbers(tensors: dict[str, Any]) -> tuple[float, float, float] | None:
    """alpha with any scale that is one number, beta and scale_out. They are taken out of `tensors`."""
    if tensors.keys().isdisjoint(_NUMBERS):
        return 1.0, 1.0, 1.0
    numbers = dict.fromkeys(_NUMBERS, 1.0)
    for name in tensors.keys() & numbers.keys():
        if tensors[name].size == 1 and tensors[name].dtype.kind != "c":
            numbers[name] = float(widen(np.asarray(tensors.pop(name))).item())
        elif name not in _SHARED_ALONG:
            return None
    if numbers["beta"] == 0:  # as in BLAS, it hides whatever is in c
        tensors.pop("c", None)
    taken = numbers["alpha"] * numbers["scale_a"] * numbers["scale_b"], numbers["beta"], numbers["scale_out"]
    return taken if all(number == 0 or 1 / _MODERATE < abs(number) < _MODERATE for number in taken) else None


@lru_cache(maxsize=256)
def _allowed(k: int, out: DType, has_epilogue: bool, activation: str | None) -> tuple[float, ...]:
    """quiet.py's allowance, less what the kernel's own arithmetic may err, and then the limits of the output."""
    form = limits(name_of(out))
    whole = allowance_for(k, "fp32", form.unit / 2, has_epilogue)
    function_error = (1 - _OWN_FUNCTION_ERROR) * ACTIVATION_ERROR[activation] if activation else 0.0
    luck = whole.luck * (1 - _OWN_LUCK)
    return luck, CUTTING, whole.most, whole.if_exact, function_error, form.unit, form.tiny, form.largest


@lru_cache(maxsize=256)
def _fits(shape: tuple[int, ...], whole: tuple[int, ...], shared_along: int | None) -> bool:
    broadcasts = all(size in (1, wanted) for size, wanted in zip(shape[::-1], whole[::-1], strict=False))
    return broadcasts and len(shape) <= len(whole) and (shared_along is None or (1, 1, *shape)[shared_along] == 1)


def _in_batches(tensor: torch.Tensor, batch_shape: list[int]) -> torch.Tensor:
    """With at most one dimension of batches."""
    if tensor.ndim <= 2 or len(batch_shape) == 1:
        return tensor
    return tensor.expand(*batch_shape, -1, -1).flatten(0, -3)


def _in_runs(matrix: torch.Tensor, axis: int) -> tuple[torch.Tensor, int, int]:
    """Dense, aligned and a whole number of runs long along the axis, and the strides of batches and lines in runs."""
    strides, length = broadcast_strides(matrix), matrix.shape[axis]
    batch, line = strides[0], strides[-3 - axis]
    if strides[axis] != 1 or (batch | line | length | matrix.data_ptr()) % _RUN:
        matrix = torch.constant_pad_nd(matrix if axis == -1 else matrix.mT, (0, -length % _RUN)).contiguous()
        batch, line, _ = broadcast_strides(matrix)
    return matrix, batch // _RUN, line // _RUN
