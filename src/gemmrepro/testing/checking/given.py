"""What a user handed over, before anything is made of it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gemmrepro.operation.activations import activation_named
from gemmrepro.operation.formats import Array
from gemmrepro.operation.operands import SETTINGS
from gemmrepro.operation.packing import STORAGE, our_names
from gemmrepro.operation.packing.table import canonical_packing

# Every argument that describes a product and is no tensor, with its help.
DESCRIPTIONS = SETTINGS | STORAGE


@dataclass(frozen=True)
class Given:
    roles: dict[str, Array]  # the tensors, under our names
    settings: dict[str, Any] = field(default_factory=dict)  # of DESCRIPTIONS
    unused: tuple[str, ...] = ()  # the names of a file's other tensors
    guessed: tuple[str, ...] = ()  # the roles that were read as e4m3, because their file did not keep their format

    @property
    def packing(self) -> str | None:
        return self.settings.get("packing")

    def on_host(self) -> "Given":
        return replace(self, roles={role: np.asarray(x) for role, x in self.roles.items()})


def checked_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With names that are known and in our spelling, so that a wrong one is refused before any file is read."""
    checked = dict(settings)
    if "packing" in checked:
        checked["packing"] = canonical_packing(checked["packing"])
    if "activation" in checked:
        activation_named(checked["activation"])
    return checked


def role_names(names: Iterable[str], packing: str | None) -> dict[str, str]:
    """For each role that these names fill in either case, the name that fills it."""
    lower = {name.lower(): name for name in names}
    roles = our_names(lower, packing)
    if outputs := [name for name in ("out", "result", "output") if name in lower]:
        roles["out"] = outputs[0]
    return {role: lower[name] for role, name in roles.items()}
