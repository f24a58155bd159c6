"""Small products on a GPU wait here, so that like ones are screened together.

The screen takes dozens of launches, whatever the size of the product. For a small model those would cost far more
than the arithmetic does. Its layers repeat a few shapes, though, and a stack of them takes no more launches than one.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np
import torch

from gemmrepro.core import pytorch
from gemmrepro.core.call import Storage
from gemmrepro.judge.deviation import Tally
from gemmrepro.judge.judgement import Judgement, reason
from gemmrepro.judge.wording import worded
from gemmrepro.models.product.judging import Captured, allowed_steps, call_of
from gemmrepro.models.seen import SeenProduct, shape_of
from gemmrepro.products.call import storage_of
from gemmrepro.products.judging.quiet import is_quiet
from gemmrepro.products.judging.residual import Residual
from gemmrepro.products.operands import Operands
from gemmrepro.products.product import Product

_MOST_BYTES = 2**28  # of all the copies that wait
# Elements of a stack's output and of each of its factors. The screen takes that much in one piece, with about 1 GiB.
_STACK_OUTPUTS, _STACK_INPUTS = 2**22, 2**24
_HALF = (torch.bfloat16, torch.float16)

# Gets each call with its number, and with its result if it passed in a stack.
Finish = Callable[[int, SeenProduct, Captured | None], None]


class Backlog:
    def __init__(self, finish: Finish) -> None:
        self._finish = finish
        self._waiting: dict[Hashable, list[tuple[int, SeenProduct]]] = defaultdict(list)
        self._bytes = 0

    def add(self, number: int, call: SeenProduct) -> None:
        room = _room_in_a_stack(call)
        if room < 2:
            self._finish(number, call, None)
            return
        tensors = [(role, x.shape, x.dtype, x.device) for role, x in (call.given | {"out": call.out}).items()]
        kind = (*tensors, repr(call.settings), call.own_kernel, call.declared)
        copy = replace(call, given={role: x.clone() for role, x in call.given.items()}, out=call.out.clone())
        self._waiting[kind].append((number, copy))
        self._bytes += _bytes_of(copy)
        if len(self._waiting[kind]) == room:
            self._work_off(kind)
        if self._bytes > _MOST_BYTES:
            self.clear()

    def clear(self) -> None:
        for kind in list(self._waiting):
            self._work_off(kind)

    def _work_off(self, kind: Hashable) -> None:
        numbers, calls = zip(*self._waiting.pop(kind), strict=True)
        self._bytes -= sum(map(_bytes_of, calls))
        if calls[0].out.is_cuda:
            torch.cuda.synchronize(calls[0].out.device)  # the copies may have been made on other streams
        results: Sequence[Captured | None] = [None] * len(calls)
        with pytorch.unless_device_is_full():
            results = _passed_together(calls) or results
        for number, call, result in zip(numbers, calls, results, strict=True):
            self._finish(number, call, result)


def _bytes_of(call: SeenProduct) -> int:
    return int(sum(x.nbytes for x in (call.out, *call.given.values())))


def _room_in_a_stack(call: SeenProduct) -> int:
    """How many such products the screen takes in one piece; 0 if this one cannot wait."""
    if call.given.keys() - {"bias"} != {"a", "b"} or call.out.device.type not in pytorch.DEVICES:
        return 0
    a, b, out = call.given["a"], call.given["b"], call.out
    if any(x.dtype not in _HALF or x.layout != torch.strided or not x.numel() for x in (a, b, out)):
        return 0
    if not a.dim() == b.dim() == out.dim() > 1:
        return 0
    # A copy has no padding or offset, and a suspect's case must have them.
    if any(storage != Storage(storage.layout) for storage in map(storage_of, (a, b))):
        return 0
    return int(min(_STACK_OUTPUTS // out.numel(), _STACK_INPUTS // max(a.numel(), b.numel())))


def _passed_together(calls: Sequence[SeenProduct]) -> list[Captured] | None:
    """Each element is tested on its own, so every product of a quiet stack is quiet."""
    stacks = {role: torch.stack([call.given[role] for call in calls]) for role in calls[0].given}
    out = torch.stack([call.out for call in calls])
    if "bias" in stacks:
        stacks["bias"] = stacks["bias"].reshape(len(calls), *[1] * (out.dim() - 2), -1).expand(*out.shape[:-2], 1, -1)
    matrices = {role: pytorch.in_place(x.flatten(0, -3)) for role, x in stacks.items()}
    product = Product.of(Operands.of(matrices), pytorch.in_place(out.flatten(0, -3)))
    with np.errstate(all="ignore"):
        if not is_quiet(product):
            return None
        tallies = _tallies(Residual(product.whole()), len(calls))
    has_promised = allowed_steps(calls[0], call_of(calls[0], pytorch.in_place)[0]) is not None
    why = [reason("within-bound", accumulator=product.accumulator)]
    passed = worded(Judgement("rounding", "", Tally().errors(), basis="bound", permitted=has_promised or None), why)
    shape, dtype = shape_of(calls[0]), product.format("a")
    return [
        Captured.of(call, replace(passed, errors=tally.errors()), shape, dtype)
        for call, tally in zip(calls, tallies, strict=True)
    ]


def _tallies(residual: Residual, count: int) -> list[Tally]:
    """One for each product of a quiet stack, whose elements are all finite."""
    error, exact, misrounded = (
        x.reshape(count, -1) for x in (np.abs(residual.error), residual.exact, residual.misrounded)
    )
    sums = error.max(1), error.sum(1), np.square(error).sum(1), np.square(exact).sum(1), misrounded.sum(1)
    elements = math.prod(residual.out.shape) // count
    return [
        Tally(largest, absolute, squares, exact_squares, elements, int(wrong))
        for largest, absolute, squares, exact_squares, wrong in zip(*map(np.asarray, sums), strict=True)
    ]
