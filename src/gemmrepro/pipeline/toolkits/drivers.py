"""Releases of the driver's user-mode half, from NVIDIA's forward-compatibility packages on conda-forge."""

from packaging.version import Version

from gemmrepro.errors import InputError
from gemmrepro.pipeline.cases.document import load_document
from gemmrepro.pipeline.runner.cache import cache_folder
from gemmrepro.pipeline.toolkits.lock import Lock, Package
from gemmrepro.pipeline.toolkits.pypi import parse

# It has libcuda and the compiler for PTX, which need only the C library. So what it depends on is not locked.
PACKAGE = "cuda-compat-impl"


def packages(*needed: str) -> list[Package]:
    """One per release, oldest first. A list kept from earlier is used if it has every `needed` release."""
    kept, wanted = cache_folder() / "releases" / f"{PACKAGE}.lock.yaml", set(map(parse, needed))
    if wanted and kept.exists():
        found = load_document(kept, Lock).packages
        if wanted <= {Version(each.version) for each in found}:
            return found
    from gemmrepro.pipeline.toolkits import conda  # py-rattler is needed only where something is fetched

    found = conda.releases(PACKAGE)
    Lock(packages=found).save(kept)
    return found


def package(release: str) -> Package:
    found = packages(release)
    for each in found:
        if Version(each.version) == parse(release):
            return each
    others = ", ".join(each.version for each in found) or "none"
    raise InputError(f"conda-forge has no driver {release}. It has {others}.")
