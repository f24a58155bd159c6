"""The mistakes that the fused kernels can have."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

Tensor = torch.Tensor


@dataclass(frozen=True)
class Fault:
    operators: tuple[str, ...]
    options: dict[str, Any] = field(default_factory=dict)  # that a call needs in order to show it
    precision: bool = False  # only a needless loss of accuracy
    # Most are in the Triton kernels. These are planted around a library's kernel, at one of its arguments:
    argument: int = 0
    reads: Callable[[Tensor], Tensor] | None = None  # what the kernel is given in its place
    gradient: Callable[[Tensor], Tensor] | None = None  # what becomes of its gradient


def _without_last(count: int, axis: int, fill: float = 0) -> Callable[[Tensor], Tensor]:
    def changed(x: Tensor) -> Tensor:
        return x.index_fill(axis, torch.arange(x.shape[axis], device=x.device)[-count:], fill)

    return changed


_ATTENTION, _NORMS = ("attention",), ("rms_norm", "layer_norm")
_ROWS = (*_NORMS, "softmax")

FAULTS = {
    "sees-next-key": Fault(_ATTENTION, {"causal": True}),
    "misses-own-key": Fault(_ATTENTION, {"causal": True}),
    "window-too-wide": Fault(_ATTENTION, {"causal": True, "window": 24}),
    "padded-keys-count": Fault(_ATTENTION, {"causal": False, "window": 0}),
    "short-tile-skipped": Fault(_ATTENTION),
    "output-not-rescaled": Fault(_ATTENTION),
    "scale-of-padded-width": Fault(_ATTENTION),
    "short-log2-of-e": Fault(_ATTENTION),
    "cap-before-scale": Fault(_ATTENTION, {"cap": 20.0}),
    "heads-modulo": Fault(_ATTENTION),
    "epsilon-in-total": Fault(_ATTENTION),
    "scores-rounded": Fault(_ATTENTION, precision=True),
    "total-rounded": Fault(_ATTENTION, precision=True),
    "divides-by-padded-length": Fault(_NORMS),
    "divides-by-one-less": Fault(_NORMS),
    "epsilon-after-root": Fault(_NORMS),
    "padding-in-sum": Fault(("layer_norm", "softmax")),
    "short-block-skipped": Fault(_ROWS),
    "weights-of-first-block": Fault(_NORMS),
    "statistic-rounded": Fault(_ROWS, precision=True),
    "last-channel-unread": Fault(("convolution",), reads=_without_last(1, 1)),
    "last-hidden-units-unread": Fault(("mlp",), argument=3, reads=_without_last(4, 0)),
    "last-logits-unread": Fault(("cross_entropy",), reads=_without_last(8, 1, -100)),
    "gradient-too-large": Fault((*_ATTENTION, *_ROWS, "mlp"), gradient=lambda x: x * (1 + 1 / 32)),
    "last-key-has-no-gradient": Fault(_ATTENTION, argument=1, gradient=_without_last(1, 2)),
    "last-weight-has-no-gradient": Fault((*_NORMS, "convolution"), argument=1, gradient=_without_last(1, 0)),
}
