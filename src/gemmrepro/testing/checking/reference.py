"""The operation as an expression in PyTorch, for a tolerance that is pasted into a test."""

from gemmrepro.operation.blocks import block_of
from gemmrepro.operation.operands import OPERANDS, Operands, Side, companions

_ACTIVATIONS = {
    "relu": "torch.relu({})",
    "gelu": "torch.nn.functional.gelu({})",
    "gelu-tanh": 'torch.nn.functional.gelu({}, approximate="tanh")',
    "silu": "torch.nn.functional.silu({})",
}
# What each companion does to its matrix, in the order in which they apply.
_DEQUANTISING = {"zero": "({matrix} - {value})", "scale": "({value} * {matrix})", "shift": "({matrix} + {value})"}


def reference(operands: Operands) -> str | None:
    """In fp64, from tensors that have the operands' names. None if one line cannot say it."""
    if operands.group_ends is not None or operands.activation not in (None, *_ACTIVATIONS):
        return None
    given = operands.tensors()

    def times(factor: str, term: str) -> str:
        return f"{_wide(operands, factor)} * {term}" if factor in given else term

    product = f"{_dequantised(operands, 'a')} @ {_dequantised(operands, 'b')}"
    terms = [times("alpha", f"({product})") if "alpha" in given else product]
    if "c" in given:
        terms.append(times("beta", _wide(operands, "c")))
    if "bias" in given:
        terms.append(_wide(operands, "bias"))
    total = " + ".join(terms)
    if operands.activation:
        total = _ACTIVATIONS[operands.activation].format(total)
    return times("scale_out", f"({total})") if "scale_out" in given else total


def widened(name: str, is_complex: bool) -> str:
    return f"{name}.cdouble()" if is_complex else f"{name}.double()"


def _wide(operands: Operands, name: str) -> str:
    """A single number may be a Python one, which has no methods."""
    tensor = operands.tensors()[name]
    if OPERANDS[name].is_number and tensor.ndim == 0:
        return name
    return widened(name, "c" in (tensor.dtype.kind, operands.a.dtype.kind, operands.b.dtype.kind))


def _dequantised(operands: Operands, side: Side) -> str:
    given, block = operands.tensors(), block_of(operands, side)
    values = {name: _wide(operands, name) for name in companions(side) if name in given}
    for name in values:
        for axis in (-2, -1):
            extent = given[side].shape[axis]
            if given[name].ndim >= -axis and given[name].shape[axis] not in (1, extent):
                values[name] += f".repeat_interleave({block[axis]}, {axis}).narrow({axis}, 0, {extent})"
    matrix = _wide(operands, side)
    for kind, expression in _DEQUANTISING.items():
        if f"{kind}_{side}" in values:
            matrix = expression.format(matrix=matrix, value=values[f"{kind}_{side}"])
    return matrix
