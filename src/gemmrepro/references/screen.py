"""A quick look that passes most healthy outputs, from one pass over the graph. It never fails an output.

That pass gives the exact value and one simulated kernel. Then figures.py measures each output against those two.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from gemmrepro.core.pytorch import DEVICES
from gemmrepro.judge import thresholds
from gemmrepro.judge.judgement import Errors
from gemmrepro.references.departure import Departure, as_matrices, last_format, matrices_shape
from gemmrepro.references.figures import Figures, Limits, Measured, measure
from gemmrepro.references.fused_figures import fused_figures
from gemmrepro.references.graph import Node, edited, steps_to
from gemmrepro.references.one_kernel import OneKernel
from gemmrepro.references.operators import APPROXIMATED, PRODUCTS, terms
from gemmrepro.references.playing import play
from gemmrepro.references.precision import Precision
from gemmrepro.references.simulation import TF32_BITS
from gemmrepro.references.windows import Window

Tensor = torch.Tensor

_NOISY = {*PRODUCTS, *APPROXIMATED, "sum"}
_GAIN_OF_TF32 = 2 * 2.0**-TF32_BITS  # at most, if both factors are cut to it and not rounded
_RUNS = 4  # in a second look. That sets four roundings apart, and attention's backward pass has as many


@dataclass(frozen=True)
class Screened:
    errors: Errors
    # These are None if the output passes. `doubt` has, for each element, its row's error in times what is allowed.
    doubt: Tensor | None = None
    wrong: Tensor | None = None  # the elements that are far out
    share_of_usual: float = 0  # if it passes: its squared error, over that of the simulated kernel

    def doubt_in(self, window: Window) -> float:
        assert self.doubt is not None
        return float(window.of_tensor(self.doubt).max())

    def most_doubted(self) -> list[int]:
        assert self.doubt is not None
        return [int(each) for each in np.unravel_index(int(self.doubt.argmax()), self.doubt.shape)]


@dataclass
class Compared:
    """An output, its exact value and that of the simulated kernel, each in the output's shape and on its device."""

    out: Tensor
    exact: Tensor
    noisy: Tensor
    node: Node
    limits: Limits

    def figures(self) -> Tensor:
        """They stay on the device, so nothing waits for them."""
        is_taken = self.out.device.type in DEVICES and self.out.dtype == last_format(self.out.dtype, self.node.dtype)
        fused = fused_figures(self.out, self.exact, self.noisy, self.limits) if is_taken else None
        return self.measured.figures if fused is None else fused

    @cached_property
    def departure(self) -> Departure:
        return Departure.of(self.out, self.exact, self.node.dtype, self.limits.unit)

    @cached_property
    def measured(self) -> Measured:
        return measure(self.departure, as_matrices(self.noisy), self.limits)


@torch.inference_mode()
def screen(
    nodes: list[Node], outs: list[Tensor], precision: Precision, kind: type[OneKernel] = OneKernel
) -> list[Screened]:
    outputs = compared(nodes, outs, precision, kind)
    queued = [each.figures() for each in outputs]  # all of them, before the first is waited for
    return [_screened(output, each, precision, kind) for output, each in zip(outputs, queued, strict=True)]


def compared(nodes: list[Node], outs: list[Tensor], precision: Precision, kind: type[OneKernel]) -> list[Compared]:
    steps = steps_to(nodes)
    has_noise = any(node.rounds or node.kind in _NOISY for node in steps)
    kernel = kind(precision, nodes, outs[0].device) if has_noise or kind is not OneKernel else None
    simulated = edited(nodes, kernel.edit) if kernel else nodes
    may_cancel = kernel is not None and kernel.roundings > 1
    # A tensor core's bias is the one steady error that a healthy kernel has.
    longest = max((terms(node) for node in steps if node.kind in PRODUCTS), default=0)
    most_gain = (thresholds.GAIN_OF_PRODUCTS * longest + thresholds.SCREENED_GAIN) * precision.unit
    most_gain += _GAIN_OF_TF32 * precision.uses_tf32
    values = dict(zip([*nodes, *simulated], play([*nodes, *simulated]), strict=True))

    def of_one(node: Node, noisy: Node, out: Tensor) -> Compared:
        is_float = last_format(out.dtype, node.dtype).is_floating_point  # integers have to be exact
        is_noisy = is_float and noisy is not node
        limits = Limits(matrices_shape(out), precision.unit * is_float, is_noisy, is_noisy and may_cancel, most_gain)
        return Compared(out, values[node].to(out.device), values[noisy].to(out.device), node, limits)

    return list(map(of_one, nodes, simulated, outs))


def _screened(output: Compared, queued: Tensor, precision: Precision, kind: type[OneKernel]) -> Screened:
    limits, figures = output.limits, Figures(*queued.tolist())
    if limits.passes(figures):
        return _passed(limits, figures)
    if math.isnan(figures.sum_of_errors) and (finite := _without_shared_infinities(output)):
        return replace(_screened(finite, finite.figures(), precision, kind), errors=output.departure.errors())
    # If only some rows stand out, one run may have understated their noise.
    if limits.is_noisy and limits.is_whole_quiet(figures):
        again = _with_several_runs(output, precision, kind)
        if limits.are_rows_quiet(Figures(*again.figures().tolist())):
            return _passed(limits, figures)
    return _doubted(output.departure, output.measured, limits)


def _passed(limits: Limits, figures: Figures) -> Screened:
    return Screened(limits.errors(figures), share_of_usual=figures.found / (figures.usual or math.inf))


def _with_several_runs(output: Compared, precision: Precision, kind: type[OneKernel]) -> Compared:
    """Its noise is their root mean square."""
    nodes, exact = [output.node], output.exact
    squares = torch.zeros_like(exact)
    for run in range(_RUNS):
        noisy = play(edited(nodes, kind(precision, nodes, exact.device, run).edit))[0]
        squares += (noisy.to(exact.device) - exact).abs().square_()
    return replace(output, noisy=squares.div_(_RUNS).sqrt_().add_(exact))


def _without_shared_infinities(output: Compared) -> Compared | None:
    """Masked scores and the LSE of an empty row are rightly infinite. None if the output has no such element."""
    is_shared = output.exact.isinf() & (output.out.to(output.exact.dtype) == output.exact)
    if not is_shared.any():
        return None
    out, exact, noisy = (each.where(~is_shared, 0) for each in (output.out, output.exact, output.noisy))
    return replace(output, out=out, exact=exact, noisy=noisy)


def _doubted(departure: Departure, measured: Measured, limits: Limits) -> Screened:
    deviations = measured.squares.nan_to_num_(0).sqrt_().masked_fill_(departure.special, math.inf)
    of_rows = deviations.amax(-1, keepdim=True) / limits.element
    of_rows = of_rows if measured.rows is None else torch.fmax(of_rows, measured.rows)
    doubt = of_rows.float().expand_as(deviations).reshape(*departure.shape, -1).amax(-1)
    return Screened(departure.errors(), doubt, departure.shaped(deviations > thresholds.WORST_ELEMENT))
