"""A quick look that passes most healthy outputs, from one pass over the graph. It never fails an output.

That pass gives the exact value and one simulated kernel. Then figures.py measures each output against those two.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from gemmrepro.core.pytorch import DEVICES
from gemmrepro.judge import thresholds
from gemmrepro.judge.judgement import Errors
from gemmrepro.references.departure import Departure, as_matrices, last_format, matrices_shape
from gemmrepro.references.figures import Figures, Limits, Measured, measure
from gemmrepro.references.fused_figures import fused_figures
from gemmrepro.references.graph import Node, edited, steps_to
from gemmrepro.references.one_kernel import OneKernel
from gemmrepro.references.operators import PRODUCTS, terms
from gemmrepro.references.playing import play
from gemmrepro.references.precision import Precision
from gemmrepro.references.windows import Window

Tensor = torch.Tensor


@dataclass(frozen=True)
class Screened:
    errors: Errors
    # These are None if the output passes. `doubt` has, for each element, its row's error in times what is allowed.
    doubt: Tensor | None = None
    wrong: Tensor | None = None  # the elements that are far out
    may_be_luck: bool = False  # only a few of very many lines stand out, and the output as a whole does not

    def doubt_in(self, window: Window) -> float:
        assert self.doubt is not None
        return float(window.of_tensor(self.doubt).max())


class Compared(NamedTuple):
    """An output, its exact value and that of the simulated kernel, each in the output's shape and on its device."""

    out: Tensor
    exact: Tensor
    noisy: Tensor
    promised: torch.dtype  # the format that the reference gives it
    limits: Limits

    def fused(self) -> Tensor | None:
        is_taken = self.out.device.type in DEVICES and self.out.dtype == last_format(self.out.dtype, self.promised)
        return fused_figures(self.out, self.exact, self.noisy, self.limits) if is_taken else None

    def measured(self) -> tuple[Departure, Measured]:
        departure = Departure.of(self.out, self.exact, self.promised, self.limits.unit)
        return departure, measure(departure, as_matrices(self.noisy), self.limits)


@torch.inference_mode()
def screen(nodes: list[Node], outs: list[Tensor], precision: Precision) -> list[Screened]:
    outputs = compared(nodes, outs, precision)
    queued = [each.fused() for each in outputs]  # all of them, before the first is waited for
    return list(map(_screened, outputs, queued))


def compared(nodes: list[Node], outs: list[Tensor], precision: Precision) -> list[Compared]:
    steps = steps_to(nodes)
    has_noise = any(node.rounds or node.kind in PRODUCTS or node.kind == "sum" for node in steps)
    kernel = OneKernel(precision, nodes, steps) if has_noise else None
    simulated = edited(nodes, kernel.edit) if kernel else nodes
    may_cancel = kernel is not None and kernel.roundings > 1
    # A tensor core's bias is the one steady error that a healthy kernel has.
    longest = max((terms(node) for node in steps if node.kind in PRODUCTS), default=0)
    most_gain = (thresholds.GAIN_OF_PRODUCTS * longest + thresholds.SCREENED_GAIN) * precision.unit
    values = dict(zip([*nodes, *simulated], play([*nodes, *simulated]), strict=True))

    def of_one(node: Node, noisy: Node, out: Tensor) -> Compared:
        is_float = last_format(out.dtype, node.dtype).is_floating_point  # integers have to be exact
        is_noisy = is_float and noisy is not node
        limits = Limits(matrices_shape(out), precision.unit * is_float, is_noisy, is_noisy and may_cancel, most_gain)
        return Compared(out, values[node].to(out.device), values[noisy].to(out.device), node.dtype, limits)

    return list(map(of_one, nodes, simulated, outs))


def _screened(output: Compared, fused: Tensor | None) -> Screened:
    limits = output.limits
    if fused is not None and limits.passes(figures := Figures(*fused.tolist())):
        return Screened(limits.errors(figures))
    departure, measured = output.measured()
    figures = Figures(*measured.figures.tolist())
    if limits.passes(figures):
        return Screened(limits.errors(figures))
    if math.isnan(figures.sum_of_errors) and (finite := _without_shared_infinities(output)):
        return replace(_screened(finite, None), errors=departure.errors())
    has_many_rows = limits.count / limits.shape[-1] >= thresholds.MANY_ROWS
    return _doubted(departure, measured, limits.is_noisy and has_many_rows and limits.is_whole_quiet(figures))


def _without_shared_infinities(output: Compared) -> Compared | None:
    """Masked scores and the LSE of an empty row are rightly infinite. None if the output has no such element."""
    is_shared = output.exact.isinf() & (output.out.to(output.exact.dtype) == output.exact)
    if not is_shared.any():
        return None
    out, exact, noisy = (each.where(~is_shared, 0) for each in output[:3])
    return output._replace(out=out, exact=exact, noisy=noisy)


def _doubted(departure: Departure, measured: Measured, may_be_luck: bool) -> Screened:
    times = measured.squares.nan_to_num_(0).sqrt_().div_(thresholds.WORST_ELEMENT)
    times.masked_fill_(departure.special, math.inf)
    of_rows = times.amax(-1, keepdim=True)
    of_rows = of_rows if measured.rows is None else torch.fmax(of_rows, measured.rows)
    doubt = of_rows.float().expand_as(times).reshape(*departure.shape, -1).amax(-1)
    return Screened(departure.errors(), doubt, departure.shaped(times > 1), may_be_luck)
