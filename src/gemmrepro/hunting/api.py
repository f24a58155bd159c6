"""`gemmrepro.hunt`: the search, run on a function in this process."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from gemmrepro.errors import missing_dependency
from gemmrepro.hunting.found import Found
from gemmrepro.simulation.steps import read_allow


def hunt(
    kernel: Callable[..., Any],
    *,
    dtype: Any = "fp16",
    seconds: float | None = None,
    calls: int | None = None,
    seed: int = 0,
    device: Any = None,
    allow: str | Iterable[str] | None = None,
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
    """
    from gemmrepro.hunting.function import hunt_function  # imports torch

    return hunt_function(
        kernel,
        {"dtype": dtype, **keywords},
        seconds=seconds,
        calls=calls,
        seed=seed,
        device=device,
        allow=None if allow is None else read_allow(allow),
        only=only,
        progress=progress,
        save_case=save_case,
        write_case=_save_fault,
    )


def _save_fault(*arguments: Any) -> Path:
    """The case model is imported only now: it is slow to import, and a light install cannot import it."""
    try:
        from gemmrepro.cases.failures import save_fault
    except ModuleNotFoundError as error:
        raise missing_dependency("writing a case", error) from None
    return save_fault(*arguments)
