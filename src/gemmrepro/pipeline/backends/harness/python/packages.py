"""The installed packages that this process has imported."""

import sys
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from pathlib import Path

HERE = str(Path(__file__).parent)


def imported() -> dict[str, str]:
    """Their releases, by their names on PyPI."""
    modules = {name.partition(".")[0] for name in list(sys.modules)} - sys.stdlib_module_names
    # Installers leave private modules that Python loads as it starts. `nvidia` is shared by a dozen libraries, and
    # provenance.py asks those that were really loaded.
    wanted = sorted(name for name in modules if name and not name.startswith("_") and name != "nvidia")
    return {name: release for module in wanted for name, release in providers(module).items()}


@cache
def providers(module: str) -> dict[str, str]:
    attributes = getattr(sys.modules.get(module), "__dict__", {})
    place = attributes.get("__file__") or next(iter(attributes.get("__path__") or []), None)
    if not place or str(place).startswith(HERE) or "/_vendor/" in str(place):  # as setuptools has inside itself
        return {}
    found = list(metadata.distributions(name=module))[:1]
    found = found or [metadata.distribution(name) for name in by_module().get(module, [])]
    return {each.name.lower().replace("_", "-").replace(".", "-"): each.version for each in found}


@cache
def by_module() -> Mapping[str, list[str]]:
    """This reads every package's list of files, so it is kept for the modules that are not named as their package."""
    return metadata.packages_distributions()
