"""`gemmrepro.hunt`: its arguments are checked, and the search is run on a function in this process."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gemmrepro.errors import InputError, missing_dependency
from gemmrepro.hunting.found import Found, FoundFault
from gemmrepro.hunting.operation import HuntedOperation
from gemmrepro.hunting.product.operation import HuntedProduct
from gemmrepro.hunting.running import USUAL_REFUSALS
from gemmrepro.hunting.search import search
from gemmrepro.hunting.space import SearchPoint, whole_number, without_numpy
from gemmrepro.hunting.trials import SearchSettings
from gemmrepro.judge.steps import read_allow

_DEFAULT_SECONDS = 30


def hunt(
    kernel: Callable[..., Any],
    *,
    dtype: Any = "fp16",
    seconds: float | None = None,
    calls: int | None = None,
    seed: int = 0,
    device: Any = None,
    allow: str | Iterable[str] | None = None,
    refusals: type[Exception] | Iterable[type[Exception]] | None = None,
    only: dict[str, Any] | None = None,
    progress: bool = True,
    save_case: str | Path | None = None,
    **keywords: Any,
) -> Found:
    """Search for calls that `kernel(a, b)` gets wrong, and give each fault's rule and its smallest shape.

    The kernel gets torch tensors on `device`, which by default is the GPU if there is one. With `bias=True` it also
    gets `bias=`, and likewise for the other operands. docs/hunting.md lists the `keywords` that narrow or widen the
    search. It ends after `seconds` or `calls`, and after 30 seconds if neither is given. `only` repeats a fault's call.
    Each fault is written as a case in the folder `save_case`.

    `refusals` lists the exceptions by which the kernel declines a call: by default ValueError, NotImplementedError and
    AssertionError. Any other is a fault.
    """
    from gemmrepro.hunting.in_process import InProcess  # these two import torch
    from gemmrepro.hunting.product.kernel import call_kernel

    if not callable(kernel):
        raise TypeError("the kernel must be a function that takes the inputs, and returns its output")
    keywords = without_numpy({"dtype": dtype, **keywords})
    settings = _read_settings(without_numpy(seconds), without_numpy(calls), progress)
    seed = whole_number("seed", without_numpy(seed), least=0)
    steps = None if allow is None else read_allow(allow)
    declining = USUAL_REFUSALS if refusals is None else _read_refusals(refusals)
    product = HuntedProduct(keywords, steps)
    run = InProcess(product, partial(call_kernel, kernel, product.space), device, declining, product.memory)
    found = search(run, product, settings, seed, None if only is None else _read_only(product, without_numpy(only)))

    arguments = product.as_typed(keywords) | {"device": str(run.device), "allow": steps}
    words = [f"{name}={value!r}" for name, value in arguments.items() if value is not None]
    if declining != USUAL_REFUSALS:
        words.append(f"refusals=[{', '.join(each.__name__ for each in declining)}]")
    writer = partial(_write_case, product, kernel, str(run.device))
    faults = [
        replace(fault, repeat=f"gemmrepro.hunt(kernel, {', '.join(words)}, only={fault.call!r})", writer=writer)
        for fault in found.faults
    ]
    return replace(found, faults=faults if save_case is None else [_saved(fault, save_case) for fault in faults])


def _read_settings(seconds: Any, calls: Any, progress: bool) -> SearchSettings:
    if seconds is None:
        seconds = _DEFAULT_SECONDS if calls is None else math.inf
    elif not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise InputError(f"seconds must be a number above 0; it is {seconds!r:.40}")
    most_calls = math.inf if calls is None else whole_number("calls", calls, least=1)
    return SearchSettings(seconds, most_calls, progress=_show if progress else None)


def _read_refusals(given: Any) -> tuple[type[Exception], ...]:
    classes = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(each, type) and issubclass(each, Exception) for each in classes):
        raise InputError(f"refusals must list classes of exceptions, as [ValueError] does; it is {given!r:.60}")
    return classes


def _read_only(hunted: HuntedOperation, only: Any) -> SearchPoint:
    if not isinstance(only, Mapping) or not only.keys() >= set(hunted.shape_axes):
        example = dict.fromkeys(hunted.shape_axes, 1)
        raise InputError(f"`only` must be a fault's `call`, such as {example}")
    point = hunted.space.point_of(only)
    if not hunted.admits(point):
        raise InputError("`only` has sizes that do not go with its other values")
    return point


def _write_case(
    product: HuntedProduct, kernel: Callable[..., Any], device: str, folder: Path, fault: FoundFault
) -> Path:
    """The case model is imported only now: it is slow to import, and a light install cannot import it."""
    try:
        from gemmrepro.pipeline.cases.failures import save_fault
    except ModuleNotFoundError as error:
        raise missing_dependency("writing a case", error) from None
    return save_fault(folder, fault, product, kernel, device)


def _saved(fault: FoundFault, folder: str | Path) -> FoundFault:
    try:
        return replace(fault, case=str(fault.save_case(folder)))
    except (InputError, OSError) as error:
        return replace(fault, case=f"none was written: {error}")


def _show(line: str) -> None:
    print(f"hunt: {line}", file=sys.stderr, flush=True)
