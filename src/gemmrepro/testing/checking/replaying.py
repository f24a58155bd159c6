"""A plan run on tensors as a user has them."""

from gemmrepro.operation.formats import FORMATS, Array
from gemmrepro.simulation.plan import parse
from gemmrepro.simulation.replay import replay
from gemmrepro.testing.checking.given import Given
from gemmrepro.testing.checking.product import operands_of
from gemmrepro.testing.checking.widening import declared, narrowed_inputs


def replay_given(given: Given, plan: str, dtype: str | None) -> Array:
    inputs = {role: x for role, x in given.roles.items() if role != "out"}
    operands, steps = operands_of(declared(inputs, dtype, None, given.packing), given.settings), parse(plan)
    if not steps.inputs:  # as `check` reads inputs that were saved after `.float()`
        operands = narrowed_inputs(operands, FORMATS[steps.out])
    return replay(operands, steps)
