"""The names that checkpoints and kernels give to a product's tensors."""

from typing import Any, NamedTuple

from gemmrepro.core.formats import Array
from gemmrepro.errors import InputError

# The tensors of one product, under our names. Whatever reads one takes it out, so that none is lost in silence.
# A packing may add the setting `block_b`.
Named = dict[str, Any]


class StandIn(NamedTuple):
    """A tensor that is no operand, but gives one."""

    operand: str
    help: str


STAND_INS = {
    "weight": StandIn("b", "b, stored n x k, or packed."),
    "weight_scale": StandIn("scale_b", "scale_b, lying as weight does."),
    "weight_zero_point": StandIn("zero_b", "zero_b, lying as weight does."),
    "group_sizes": StandIn("group_ends", "The size of each group, in place of their ends."),
}

# Scales that apply in a way of their own, which scales.py describes.
OTHER_SCALES = ("x_scale", "input_scale", "weight_scale_2", "weight_global_scale", "input_global_scale")

# Name: our name for the same tensor.
ALIASES = {
    "x": "a",
    "input": "a",
    "a_scale": "scale_a",
    "b_scale": "scale_b",
    "x_zero_point": "zero_a",
    "azp": "zero_a",
    "w_scale": "weight_scale",
    "weight_scale_inv": "weight_scale",  # it multiplies, despite its name
    "offs": "group_ends",
    "m_sizes": "group_sizes",
}


def operand_of(name: str) -> str:
    return STAND_INS[name].operand if name in STAND_INS else name


def take(named: Named, *names: str) -> Array | None:
    """Removes a tensor that may have any of these names, and returns it. Of several, only the first is taken."""
    return next((named.pop(name) for name in names if name in named), None)


def refuse(named: Named, *names: str) -> None:
    """For the operands that a packing holds itself. One given beside it would be overwritten."""
    for name in names:
        if name in named:
            raise InputError(f"this packing has its own `{name}` among the packed tensors, so it cannot take another")


def take_needed(named: Named, checkpoint_name: str, *names: str) -> Array:
    tensor = take(named, *names)
    if tensor is None:
        raise InputError(f"this packing needs `{checkpoint_name}`, which is missing")
    return tensor
