"""The table of packings."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gemmrepro.errors import InputError
from gemmrepro.products.packing import fp4, integers
from gemmrepro.products.packing.ggml import GGUF_TYPES, read_gguf
from gemmrepro.products.packing.names import Named


class Packing(NamedTuple):
    read: Callable[[Named], Named]  # replaces the packed tensors by what they hold
    names: dict[str, str]  # what its checkpoints call their tensors, with our name for each


_AWQ_NAMES = {"qweight": "weight", "scales": "scale_b", "qzeros": "zero_b"}
_GPTQ_NAMES = _AWQ_NAMES | {"g_idx": "g_idx"}
_COMPRESSED_NAMES = {
    "weight_packed": "weight",
    "weight_shape": "weight_shape",
    "weight_g_idx": "g_idx",
    "g_idx": "g_idx",
}
_TORCH_NAMES = {"qweight": "weight", "scales_and_zeros": "scale_b", "scale_and_zero": "scale_b"}

# A state dict has these with `weight.` in front, and `QuantState.as_dict` without.
_BITSANDBYTES_STATE = {
    **{name: name for name in ("absmax", "quant_map", "nested_absmax", "nested_quant_map", "nested_offset")},
    "quant_state.bitsandbytes__nf4": "quant_state",
    "quant_state.bitsandbytes__fp4": "quant_state",
}
_BITSANDBYTES_NAMES = {
    "qweight": "weight",
    **_BITSANDBYTES_STATE,
    **{f"weight.{name}": ours for name, ours in _BITSANDBYTES_STATE.items()},
}
_FP4_NAMES = _BITSANDBYTES_NAMES | {"weight_packed": "weight", "blocks": "weight", "scales": "weight_scale"}

PACKINGS = {
    "gptq": Packing(partial(integers.read_gptq, wrapping="borrow"), _GPTQ_NAMES),
    "gptq-no-borrow": Packing(partial(integers.read_gptq, wrapping="no-borrow"), _GPTQ_NAMES),
    "gptq-no-wrap": Packing(partial(integers.read_gptq, wrapping="no-wrap"), _GPTQ_NAMES),
    "gptq-v2": Packing(partial(integers.read_gptq, wrapping=None), _GPTQ_NAMES),
    "awq": Packing(integers.read_awq, _AWQ_NAMES),
    "compressed-tensors": Packing(integers.read_compressed_tensors, _COMPRESSED_NAMES),
    "torch-int4": Packing(integers.read_torch_int4, _TORCH_NAMES),
    "nf4": Packing(partial(fp4.read_bitsandbytes, kind="nf4"), _BITSANDBYTES_NAMES),
    "fp4": Packing(fp4.read_fp4, _FP4_NAMES),
    **{name: Packing(partial(read_gguf, name=name), {"qweight": "weight"}) for name in GGUF_TYPES},
}
_NOT_PACKED = Packing(lambda named: named, {})


def packing_named(name: str | None) -> Packing:
    return _NOT_PACKED if name is None else PACKINGS[canonical_packing(name)]


def canonical_packing(spelling: str) -> str:
    """Our name for a packing as people write it: `Q4_0`, `gptq_v2`."""
    for name in PACKINGS:
        if str(spelling).lower().replace("_", "-") == name.replace("_", "-"):
            return name
    raise InputError(f"unknown packing {spelling!r:.40}; use one of {', '.join(PACKINGS)}")
