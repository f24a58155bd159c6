"""Most of a model's operators give their exact value, rounded once. One call in fp64 shows that."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from gemmrepro.judge.judgement import Errors, Judgement, reason
from gemmrepro.judge.wording import worded
from gemmrepro.models.operators import kind_of
from gemmrepro.models.seen import SeenOperator
from gemmrepro.models.separation import FLOATS, Separation, separation
from gemmrepro.references.calling import mapped
from gemmrepro.references.graph import wide_dtype
from gemmrepro.references.outputs import Named

# Elements at a time. A CPU gains from staying in its cache, and a GPU from few launches.
_PIECE_ON_CPU, _PIECE_ELSEWHERE = 1 << 16, 1 << 25
_WIDENED = (torch.Tensor, torch.dtype)


def passed_at_first_look(call: SeenOperator) -> Judgement | None:
    """None means that the call needs the judge, and not that it is wrong."""
    if call.func is None or kind_of(call.func).has_products or len(call.outputs) > 1:
        return None
    ((name, out),) = call.outputs.items()
    if out.dtype not in FLOATS or out.layout != torch.strided:
        return None
    parts = []
    for args, kwargs, piece in _pieces(call, out):
        exact = _in_fp64(call, args, kwargs).get(name)
        if exact is None or (exact.dtype, exact.shape) != (torch.float64, piece.shape):
            return None
        parts.append(separation(piece, exact))
        if parts[-1].beyond:
            return None
    errors = Separation.total(parts).errors()
    return replace(_passed(bool(errors.misrounded)), errors=errors, name=name)


def _in_fp64(call: SeenOperator, args: Any, kwargs: Any) -> Named:
    def widened(x: torch.Tensor | torch.dtype) -> Any:
        if isinstance(x, torch.dtype):
            return wide_dtype(x)
        return x.to(wide_dtype(x.dtype), copy=kind_of(call.func).writes)

    try:
        return call.expected(*mapped(args, widened, _WIDENED), **mapped(kwargs, widened, _WIDENED))
    except (RuntimeError, TypeError):  # the judge has ways round most of what fp64 cannot run
        return {}


def _pieces(call: SeenOperator, out: torch.Tensor) -> Iterator[tuple[Any, Any, torch.Tensor]]:
    """Elementwise work is cut along its longest axis, so that its copies in fp64 take little memory."""
    most = _PIECE_ON_CPU if out.is_cpu else _PIECE_ELSEWHERE
    if out.numel() <= most or not kind_of(call.func).is_elementwise:
        yield call.args, call.kwargs, out
        return
    # To cut the axis that is dense in memory would be slow.
    axes = [axis for axis in range(-out.dim(), 0) if out.shape[axis] > 1]
    axis = max(axes, key=lambda axis: (out.stride()[axis] > 1, out.shape[axis]))
    lines = max(1, most * out.shape[axis] // out.numel())
    for start in range(0, out.shape[axis], lines):

        def cut(x: torch.Tensor, start: int = start) -> torch.Tensor:
            is_broadcast = x.dim() < -axis or x.shape[axis] == 1
            return x if is_broadcast else x.narrow(axis, start, min(lines, x.shape[axis] - start))

        yield mapped(call.args, cut), mapped(call.kwargs, cut), cut(out)


@cache
def _passed(is_misrounded: bool) -> Judgement:
    judgement = Judgement("rounding", "", Errors(0, 0, 0, 0, 0), basis="statistics", permitted=True)
    return worded(judgement, [reason("within-noise" if is_misrounded else "exact")])
