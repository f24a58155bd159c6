"""A quick look that passes most healthy outputs, from one pass over the graph. It never fails an output.

That pass gives the exact value and one simulated kernel. Then figures.py measures each output against those two.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from gemmrepro.core.pytorch import DEVICES
from gemmrepro.judge import thresholds
from gemmrepro.judge.judgement import Errors
from gemmrepro.references.departure import Departure, as_matrices, last_format, matrices_shape
from gemmrepro.references.figures import Figures, Limits, Measured, measure
from gemmrepro.references.fused_figures import fused_figures
from gemmrepro.references.graph import Node, edited, steps_to
from gemmrepro.references.one_kernel import OneKernel, norm
from gemmrepro.references.operators import PRODUCTS, terms
from gemmrepro.references.playing import play
from gemmrepro.references.precision import Precision
from gemmrepro.references.windows import Window, windows_of

Tensor = torch.Tensor

_RUNS = 4  # in a second look. That sets four roundings apart, and attention's backward pass has as many


@dataclass(frozen=True)
class Screened:
    errors: Errors
    # These are None if the output passes. `doubt` has, for each element, its row's error in times what is allowed.
    doubt: Tensor | None = None
    wrong: Tensor | None = None  # the elements that are far out

    def doubt_in(self, window: Window) -> float:
        assert self.doubt is not None
        return float(window.of_tensor(self.doubt).max())

    def most_doubted(self) -> list[int]:
        assert self.doubt is not None
        return [int(each) for each in np.unravel_index(int(self.doubt.argmax()), self.doubt.shape)]


class Compared(NamedTuple):
    """An output, its exact value and that of the simulated kernel, each in the output's shape and on its device."""

    out: Tensor
    exact: Tensor
    noisy: Tensor
    node: Node
    limits: Limits

    def fused(self) -> Tensor | None:
        is_taken = self.out.device.type in DEVICES and self.out.dtype == last_format(self.out.dtype, self.node.dtype)
        return fused_figures(self.out, self.exact, self.noisy, self.limits) if is_taken else None

    def measured(self) -> tuple[Departure, Measured]:
        departure = Departure.of(self.out, self.exact, self.node.dtype, self.limits.unit)
        return departure, measure(departure, as_matrices(self.noisy), self.limits)


@torch.inference_mode()
def screen(nodes: list[Node], outs: list[Tensor], precision: Precision) -> list[Screened]:
    outputs = compared(nodes, outs, precision)
    queued = [each.fused() for each in outputs]  # all of them, before the first is waited for
    return [_screened(output, fused, precision) for output, fused in zip(outputs, queued, strict=True)]


def compared(nodes: list[Node], outs: list[Tensor], precision: Precision) -> list[Compared]:
    steps = steps_to(nodes)
    has_noise = any(node.rounds or node.kind in PRODUCTS or node.kind == "sum" for node in steps)
    rounds_more = precision.further or precision.inside or precision.rounds_scalars
    kernel = OneKernel(precision, nodes, steps) if has_noise or rounds_more else None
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
        return Compared(out, values[node].to(out.device), values[noisy].to(out.device), node, limits)

    return list(map(of_one, nodes, simulated, outs))


def _screened(output: Compared, fused: Tensor | None, precision: Precision) -> Screened:
    limits = output.limits
    if fused is not None and limits.passes(figures := Figures(*fused.tolist())):
        return Screened(limits.errors(figures))
    departure, measured = output.measured()
    figures = Figures(*measured.figures.tolist())
    if limits.passes(figures):
        return Screened(limits.errors(figures))
    if math.isnan(figures.sum_of_errors) and (finite := _without_shared_infinities(output)):
        return replace(_screened(finite, None, precision), errors=departure.errors())
    doubted = _doubted(departure, measured, limits)
    if limits.is_noisy and limits.is_whole_quiet(figures) and _passes_second_look(output, doubted, precision):
        return Screened(limits.errors(figures))
    return doubted


def _passes_second_look(output: Compared, doubted: Screened, precision: Precision) -> bool:
    """Only some rows stand out, and one run may have understated their noise. So their windows get several runs."""
    node, limits, steps = output.node, output.limits, steps_to([output.node])
    runs = [edited([node], OneKernel(precision, [node], steps, run).edit)[0] for run in range(_RUNS)]

    def passes_in(window: Window) -> bool:
        exact = window.of_tensor(output.exact)
        errors = torch.stack(play([window.of(run) for run in runs])).to(exact.device) - exact
        noisy = exact + norm(errors, 0)[0] / math.sqrt(_RUNS)
        part = output._replace(out=window.of_tensor(output.out), exact=exact, noisy=noisy)
        return limits.are_rows_quiet(Figures(*part.measured()[1].figures.tolist()))

    return all(passes_in(window) for window in windows_of(node) if doubted.doubt_in(window) > 1)


def _without_shared_infinities(output: Compared) -> Compared | None:
    """Masked scores and the LSE of an empty row are rightly infinite. None if the output has no such element."""
    is_shared = output.exact.isinf() & (output.out.to(output.exact.dtype) == output.exact)
    if not is_shared.any():
        return None
    out, exact, noisy = (each.where(~is_shared, 0) for each in output[:3])
    return output._replace(out=out, exact=exact, noisy=noisy)


def _doubted(departure: Departure, measured: Measured, limits: Limits) -> Screened:
    deviations = measured.squares.nan_to_num_(0).sqrt_().masked_fill_(departure.special, math.inf)
    of_rows = deviations.amax(-1, keepdim=True) / limits.element
    of_rows = of_rows if measured.rows is None else torch.fmax(of_rows, measured.rows)
    doubt = of_rows.float().expand_as(deviations).reshape(*departure.shape, -1).amax(-1)
    return Screened(departure.errors(), doubt, departure.shaped(deviations > thresholds.WORST_ELEMENT))
