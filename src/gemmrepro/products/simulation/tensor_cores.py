"""Plans that a GPU's own tensor cores can add, some forty times as fast as native/replay.cu. It imports torch.

They are those of its own architecture that cut K only between tiles. The tests hold the two to the same bits.
"""

from typing import Any, cast

import numpy as np
import torch

from gemmrepro.core import triton
from gemmrepro.core.formats import Array
from gemmrepro.core.torch_array import DeviceArray, broadcast_strides, tensor_on
from gemmrepro.products.blocks import count_blocks
from gemmrepro.products.simulation.architectures import FP8, architecture_of
from gemmrepro.products.simulation.feeding import Feed
from gemmrepro.products.simulation.interface import Lines
from gemmrepro.products.simulation.plan import SCALE_ORDERS, Plan

_COMPARED = "hopper"  # the architecture on which the bits have been compared
_ROWS, _COLUMNS, _DEPTH = 128, 64, 32  # of a tile
_OPTIONS = {"num_warps": 8, "num_stages": 4, "enable_fp_fusion": False}
_FED_AS = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "tf32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
_SUM_FORMATS = ("fp32", "fp16", "bf16")  # as `_rounded` in tensor_cores_kernel.py numbers them
_KERNEL = triton.TritonKernel("gemmrepro.products.simulation.tensor_cores_kernel", "add_products")
_FP32 = np.dtype(np.float32)


def are_usable(device: torch.device) -> bool:
    return architecture_of(triton.capability(device)) == _COMPARED and not triton.has_failed(device)


def multiply(plan: Plan, fed: Feed, a: Lines, b: Lines, gain: Array, start: Array) -> Array | None:
    """As in kernel.py. None if they cannot follow the plan."""
    device = cast(DeviceArray, a.values).tensor.device
    cuts = _cuts_in_tiles(plan, fed) if are_usable(device) and _has_their_step(plan, fed) else None
    if cuts is None or start.size == 0:
        return None

    def strided(array: Array) -> tuple[Any, ...]:
        tensor = tensor_on(device, array, _FP32)
        return tensor, *broadcast_strides(tensor)

    batches, m, n = start.shape
    total = torch.empty(start.shape, dtype=torch.float32, device=device)
    factors = *_in_tiles(a.values, fed.a.format), *_in_tiles(b.values, fed.b.format)
    scales = (*strided(a.scales), *strided(b.scales)) if fed.scale_block else (None, 0, 0, 0) * 2
    words = SCALE_ORDERS.index(plan.scales), _SUM_FORMATS.index(plan.partials), _SUM_FORMATS.index(plan.join)
    arguments = total, m, n, *factors, *scales, *strided(gain), *strided(start), *cuts, *words
    blocks = batches * count_blocks(m, _ROWS) * count_blocks(n, _COLUMNS)
    variant = fed.a.format, fed.b.format, bool(fed.scale_block)
    has_launched = _KERNEL.launch(device, blocks, [*arguments, _ROWS, _COLUMNS, _DEPTH], variant, **_OPTIONS)
    return cast(Array, DeviceArray(total, _FP32)) if has_launched else None


def _has_their_step(plan: Plan, fed: Feed) -> bool:
    formats = {fed.a.format, fed.b.format}
    is_one_instruction = formats <= set(FP8) or (len(formats) == 1 and formats <= _FED_AS.keys())
    is_plain = not plan.block and plan.accumulator == "fp32" and plan.fuse != "start" and len(fed.a.passes) == 1
    return plan.step == _COMPARED and is_one_instruction and is_plain


def _cuts_in_tiles(plan: Plan, fed: Feed) -> tuple[int, ...] | None:
    """The number of slices, and then the lengths of K, of a slice's turn, of a chunk and of a block of scales."""
    k = fed.rest.k
    if k == 0 or plan.lanes.parts > 1 or plan.leftover or plan.last != "short":
        return None
    slices, whole = plan.slices(k), count_blocks(k, _DEPTH) * _DEPTH
    turn = (plan.deal or plan.width(k)) if slices > 1 else whole
    block = min(fed.scale_block or whole, whole)
    chunk = min(plan.chunk or block, block)
    if any(length % _DEPTH for length in (turn, chunk, block)) or (fed.scale_block and (slices > 1 or block % chunk)):
        return None
    return slices, *(length // _DEPTH for length in (whole, turn, chunk, block))


def _in_tiles(lines: Array, name: str) -> tuple[torch.Tensor, int]:
    """Dense and padded to whole tiles, in the format that the instruction takes, and the stride of its batches."""
    values = cast(DeviceArray, lines).tensor
    batches, count, k = values.shape
    make = torch.zeros if k % _DEPTH else torch.empty
    tiles = make((batches, count, k + -k % _DEPTH), dtype=_FED_AS[name], device=values.device)
    tiles[..., :k].copy_(values)
    return tiles, count if batches > 1 else 0
