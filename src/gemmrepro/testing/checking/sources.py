"""Tensors gathered from a file and from the command line's options."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gemmrepro.errors import InputError
from gemmrepro.operation.containers import Contents
from gemmrepro.operation.files import listing, load_tensor, load_tensors, require_readable
from gemmrepro.operation.formats import FORMATS, Array, canonical
from gemmrepro.operation.operands import OPERANDS
from gemmrepro.operation.packing.names import operand_of
from gemmrepro.testing.checking.advice import Mistake
from gemmrepro.testing.checking.given import Given, role_names

_PACKED_NAMES = ("qweight", "weight_packed")
_SECOND_MATRIX = {"b", "weight"}


class _Found(NamedTuple):
    tensor: Array
    name: str = ""  # in the main file
    is_guessed: bool = False


def gather(
    file: Path | None, options: Mapping[str, str], settings: dict[str, Any], formats: Mapping[str, str], *needed: str
) -> Given:
    """The tensors of one product, by role. An option replaces the file's tensor in that role.

    `formats` names, by role or by a tensor's name, the formats whose bits tensors hold.
    """
    contents = load_tensors(file) if file else Contents()
    matrices = [source for role, source in options.items() if not _takes_numbers(role)]
    chosen = {role: _resolve(role, source, file, contents, matrices) for role, source in options.items()}
    names = _names_by_role(contents, chosen, settings.get("packing"))
    require_readable(file, contents, names.values())
    chosen |= {role: _Found(contents[name], name, name in contents.guessed) for role, name in names.items()}
    _require(chosen.keys(), contents, needed)

    chosen = _in_formats(chosen, formats)
    guessed = tuple(role for role, found in chosen.items() if found.is_guessed)
    for role in guessed:
        # As e4m3, such bytes would all be positive and among its smallest numbers.
        if chosen[role].tensor.size > 16 and 1 < chosen[role].tensor.view(np.uint8).max() < 16:
            raise Mistake("four-bit-codes", role=role)
    used = {found.name for found in chosen.values()}
    unused = tuple(name for name in (*contents, *contents.unreadable) if name not in used)
    return Given({role: found.tensor for role, found in chosen.items()}, settings, unused, guessed)


def _names_by_role(contents: Contents, chosen: Mapping[str, _Found], packing: str | None) -> dict[str, str]:
    """The file's tensors that fill the roles which no option has filled."""
    taken = {found.name for found in chosen.values()}
    free = [name for name in (*contents, *contents.unreadable) if name not in taken]
    names = role_names(free, packing)

    # In a checkpoint, the tensors of one layer share a prefix, as `up.qweight` and `up.scales` do.
    weights = [found.name for role, found in chosen.items() if role in _SECOND_MATRIX]
    is_chosen = bool(weights)
    if not is_chosen and not names.keys() & _SECOND_MATRIX:
        weights = [name for name in free if "weight" in role_names([name.rpartition(".")[2]], packing)]
    if len(weights) == 1 and "." in weights[0]:
        prefix = weights[0].rpartition(".")[0] + "."
        layer = {name.removeprefix(prefix): name for name in free if name.startswith(prefix)}
        siblings = {role: layer[name] for role, name in role_names(layer, packing).items()}
        # Whoever names a plain weight's tensor may have left its bias out of the call.
        names = {role: x for role, x in siblings.items() if role != "bias" or packing or not is_chosen} | names

    filled = {operand_of(role) for role in chosen}
    return {role: name for role, name in names.items() if operand_of(role) not in filled}


def _require(roles: Collection[str], contents: Contents, needed: Collection[str]) -> None:
    for role in needed:
        if role in roles or (role == "b" and "weight" in roles):
            continue
        packed = [name for name in contents if name.rpartition(".")[2] in _PACKED_NAMES]
        if role == "b" and len(packed) == 1:
            raise Mistake("packed-weight", name=packed[0])
        raise Mistake("missing", role=role, among=f" among {listing(contents)}" if contents else "")


def _in_formats(chosen: dict[str, _Found], formats: Mapping[str, str]) -> dict[str, _Found]:
    chosen = dict(chosen)
    for name, spelling in formats.items():
        role = next((role for role, found in chosen.items() if name in (role, found.name)), None)
        if role is None:
            raise InputError(f"a format is given for {name!r}, but the product's tensors are {', '.join(chosen)}")
        tensor, dtype = chosen[role].tensor, FORMATS[canonical(spelling)]
        if tensor.itemsize != dtype.itemsize:
            raise InputError(f"`{name}` is {tensor.dtype}, which cannot hold the bits of {spelling}")
        chosen[role] = _Found(tensor.view(dtype), chosen[role].name)
    return chosen


def _takes_numbers(role: str) -> bool:
    row = OPERANDS.get(operand_of(role))
    return row is not None and (row.is_number or row.shaped_like == "groups")


def _numbers(role: str, source: str) -> Array | None:
    if not _takes_numbers(role):
        return None
    with suppress(ValueError, OverflowError):
        if OPERANDS[operand_of(role)].shaped_like == "groups":
            return np.array([int(word) for word in source.split(",")], np.int64)
        is_whole_zero_point = operand_of(role).startswith("zero") and source.lstrip("-").isdigit()
        return np.array(int(source), np.int32) if is_whole_zero_point else np.array(float(source))
    with suppress(ValueError):
        return np.array(complex(source))
    return None


def _resolve(role: str, source: str, file: Path | None, contents: Contents, matrices: Collection[str]) -> _Found:
    """`source` is a name in the main file, a number, a file, or FILE:NAME.

    A saved tuple names its tensors 0, 1 and so on. Such a word is a number if that tensor cannot be what was meant.
    """
    numbers = _numbers(role, source)
    require_readable(file, contents, [source] if numbers is None else [])
    if source in contents:
        is_misfit = source in matrices or (role in ("alpha", "beta") and contents[source].size > 1)
        if numbers is None or not is_misfit:
            return _Found(contents[source], source, source in contents.guessed)
    if numbers is not None and not Path(source).is_file():
        return _Found(numbers)

    path, _, key = source.rpartition(":")
    if Path(source).is_file() or not Path(path).is_file():
        if contents and not Path(source).is_file():
            raise InputError(f"{source}: no such file, and no such tensor among {listing(contents)}")
        path, key = source, ""
    tensors = load_tensors(Path(path))
    if not key and role not in tensors and len(tensors) != 1:
        raise InputError(f"{source}: holds {listing(tensors)}; choose one as {source}:NAME")
    key = key or (role if role in tensors else next(iter(tensors)))
    tensor = tensors[key] if key in tensors else load_tensor(Path(path), key)  # which says why it is not there
    is_main = file is not None and file.samefile(path)
    return _Found(tensor, key if is_main else "", key in tensors.guessed)
