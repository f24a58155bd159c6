"""The wheels that PyPI has for the locked Pythons, on Linux on x86-64."""

import json
import re
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from packaging import tags
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from gemmrepro import atomic
from gemmrepro.errors import InputError
from gemmrepro.pipeline.runner.cache import cache_folder
from gemmrepro.pipeline.toolkits.download import pypi_files
from gemmrepro.pipeline.toolkits.lock import Package

PYTHON = "3.11"  # of the locked Pythons: torch 2.1 has no later one
_PYTHON_RELEASE = Version(f"{PYTHON}.17")  # the shipped locks' patch, since a wheel may ask for `>=3.11.4`
# The images have glibc 2.28. Newest first, which is the order that pip prefers.
PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(28, 4, -1)]
PLATFORMS += [f"manylinux{year}_x86_64" for year in (2014, 2010, 1)]


def nvidia(library: str, cuda: str) -> str:
    """The project that holds one of CUDA's libraries. NVIDIA dropped the suffix with CUDA 13."""
    return f"nvidia-{library}-cu12" if cuda.startswith("12.") else f"nvidia-{library}"


def kept_folder() -> Path:
    """What the index has answered, and what was solved from that. Both hold for one Python."""
    return cache_folder() / "releases" / f"python-{PYTHON}"


def wheels(name: str, *needed: str) -> dict[Package, datetime | None]:
    """One wheel per release, oldest release first, with the time of its upload if the index gives that.

    A list kept from earlier is used if it has every `needed` release, so that this then works with no network.
    """
    kept = kept_folder() / f"{name}.json"
    if needed and kept.exists():
        found = _read(name, kept.read_text())
        if {Version(package.version) for package in found} >= set(map(parse, needed)):
            return found
    files = [file for file in pypi_files(name) if _can_be_locked(file)]
    if unhashed := [file["filename"] for file in files if "sha256" not in file.get("hashes", {})]:
        raise InputError(f"the index gives no SHA-256 for {unhashed[0]}, which a lock needs. Check PIP_INDEX_URL.")
    # The size and the time came with PEP 700, which many mirrors lack.
    listing = json.dumps(
        [[f["filename"], f.get("size", 0), f["hashes"]["sha256"], f.get("upload-time")] for f in files]
    )
    atomic.write_if_changed(kept, listing)
    return _read(name, listing)


def wheel(name: str, release: str) -> Package:
    found = wheels(name, release)
    for package in found:
        if Version(package.version) == parse(release):
            return package
    others = ", ".join(package.version for package in found) or f"no wheel for Python {PYTHON} on Linux"
    raise InputError(f"{name} has no release {release}. It has {others}.")


def parse(release: str) -> Version:
    if not re.fullmatch(r"\d+(\.\d+)*(\.post\d+)?", release):
        raise InputError(f"{release!r} is not a release. Write it in numbers, such as 12.6.4.1.")
    return Version(release)


@cache
def _usable_tags() -> frozenset[tags.Tag]:
    python = _PYTHON_RELEASE.release[:2]
    cpython = f"cp{PYTHON.replace('.', '')}"
    compiled = tags.cpython_tags(python, [cpython], PLATFORMS)
    return frozenset([*compiled, *tags.compatible_tags(python, cpython, PLATFORMS)])


def _can_be_locked(file: dict[str, Any]) -> bool:
    """Whether a file of the index is the wheel of a final release, and the locked Python takes it."""
    try:
        _, release, _, its_tags = parse_wheel_filename(file["filename"])
    except InvalidWheelFilename:
        return False
    if file.get("yanked") or release.is_prerelease or release.local or release.epoch:
        return False
    return not its_tags.isdisjoint(_usable_tags()) and _admits_our_python(file.get("requires-python") or "")


def _admits_our_python(requires_python: str) -> bool:
    try:
        return _PYTHON_RELEASE in SpecifierSet(requires_python)
    except InvalidSpecifier:  # old releases have such as `>=3.5.*`, which pip passes over too
        return True


def _read(name: str, listing: str) -> dict[Package, datetime | None]:
    by_release = {}
    for file, size, sha256, uploaded in json.loads(listing):
        release = parse_wheel_filename(file)[1]
        package = Package(name=name, version=str(release), channel="pypi", file=file, size=size, sha256=sha256)
        by_release[release] = package, datetime.fromisoformat(uploaded) if uploaded else None
    return dict(by_release[release] for release in sorted(by_release))
