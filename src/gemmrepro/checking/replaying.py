"""A plan run on tensors as a user has them."""

from gemmrepro.checking.given import Given
from gemmrepro.checking.product import declared, narrowed_inputs, operands_of
from gemmrepro.core.formats import FORMATS, Array
from gemmrepro.products.groups import split_groups
from gemmrepro.products.operands import Operands
from gemmrepro.products.simulation.description import describe
from gemmrepro.products.simulation.plan import Plan, parse
from gemmrepro.products.simulation.replay import replay


def replay_given(given: Given, plan: str, dtype: str | None) -> Array:
    parsed = parse(plan)
    return replay(operands_for(given, parsed, dtype), parsed)


def operands_for(given: Given, plan: Plan, dtype: str | None) -> Operands:
    inputs = {role: tensor for role, tensor in given.roles.items() if role != "out"}
    operands = operands_of(declared(inputs, dtype, None, given.packing), given.settings)
    if plan.inputs:  # the plan converts them itself
        return operands
    return narrowed_inputs(operands, FORMATS[plan.out])  # as `check` takes inputs that were saved after `.float()`


def in_words(plan: Plan, operands: Operands) -> str:
    """What the plan does on these operands. Where groups cut K, the sizes are those of the longest group."""
    parts = [operands] if operands.group_ends is None else [group.operands for group in split_groups(operands)]
    return describe(plan, max(part.a.shape[-1] for part in parts)) + "."
