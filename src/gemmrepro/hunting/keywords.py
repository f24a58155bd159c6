"""Reads the keywords that a search takes for any operation: formats, switches, and how tensors lie in memory."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import partial
from typing import Any

from gemmrepro.core.formats import canonical
from gemmrepro.errors import InputError
from gemmrepro.hunting.space import Choices, whole_number

MOST_EXTRA = 4096  # groups, or elements of padding, offset or alignment
_USUAL_GAPS = (0, 1, 2, 3, 4, 8, 16, 32, 64)  # the default paddings and offsets, times `multiple_of`

read_gap = partial(whole_number, least=0, most=MOST_EXTRA)


def refuse_others(given: Mapping[str, Any], known: tuple[str, ...]) -> None:
    if unexpected := given.keys() - set(known):
        name = min(unexpected)
        guess = "".join(f" (did you mean {each}?)" for each in get_close_matches(name, known, 1))
        raise TypeError(f"unexpected argument {name!r}{guess}; docs/hunting.md lists those that the search takes")


def read_multiple(given: Mapping[str, Any]) -> int:
    return whole_number("multiple_of", given.get("multiple_of", 1), least=1, most=MOST_EXTRA)


def read_switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, since the search makes the tensors; it is {value!r:.40}")
    return value


def one_of(allowed: tuple[Any, ...], name: str, value: Any) -> Any:
    if not isinstance(value, str | bool | None) or value not in allowed:
        raise InputError(f"{name} must be one of {', '.join(map(repr, allowed))}; it is {value!r:.40}")
    return value


def read_format(covered: tuple[str, ...], name: str, dtype: Any) -> str | None:
    if dtype is None and name != "dtype":
        return None
    format = canonical(str(getattr(dtype, "__name__", dtype)))
    if format not in covered:
        raise InputError(f"the search does not cover {format}; use one of {', '.join(covered)}")
    return format


def memory_choices(tensor: str, layouts: tuple[str, ...], switches: Mapping[str, bool], multiple_of: int) -> Choices:
    """How the tensor may lie, as far as the switches `layouts`, `padding` and `offsets` let it."""
    gaps = tuple(gap * multiple_of for gap in _USUAL_GAPS)
    return {
        f"layout_{tensor}": layouts if switches["layouts"] else layouts[:1],
        f"padding_{tensor}": gaps if switches["padding"] else (0,),
        f"offset_{tensor}": gaps if switches["offsets"] else (0,),
    }
