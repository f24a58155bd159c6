"""Reproduce, judge and explain GPU matrix products that differ."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gemmrepro.api import assert_correct, assert_matches, batch_invariance, capture, check, compare, match, replay
    from gemmrepro.hunting.api import hunt

__all__ = [
    "assert_correct",
    "assert_matches",
    "batch_invariance",
    "capture",
    "check",
    "compare",
    "hunt",
    "match",
    "replay",
]


def __getattr__(name: str) -> Any:
    """Imported on first use, since the runner shares this package and has only NumPy and ml_dtypes beside it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "gemmrepro.hunting.api" if name == "hunt" else "gemmrepro.api"
    found = globals()[name] = getattr(import_module(module), name)
    return found
