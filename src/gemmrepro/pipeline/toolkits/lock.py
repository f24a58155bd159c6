"""Locks: the exact packages of a toolkit, each named by channel, file name and hash."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

import yaml
from pydantic import BaseModel, ConfigDict, StringConstraints

from gemmrepro import atomic
from gemmrepro.errors import InputError

# These become parts of paths, and a lock may come from a stranger's bundle.
Word = Annotated[str, StringConstraints(pattern=r"^\w[\w.+!-]*$", max_length=200)]


class Unresolvable(InputError):
    """No set of packages has all that was asked for."""


class Package(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: Word
    version: Word
    channel: Literal["conda-forge/linux-64", "conda-forge/noarch", "pypi"]
    file: Word
    size: int  # 0 where the index does not say
    sha256: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


class Lock(BaseModel):
    """Packages that are installed together in one folder."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Literal[1, 2] = 1  # 2 if it has a driver, which earlier releases could not load
    packages: list[Package]

    def wheels(self) -> dict[str, Package]:
        return {package.name: package for package in self.packages if package.channel == "pypi"}

    def save(self, path: Path) -> None:
        document = yaml.safe_dump(
            self.model_dump(exclude_none=True), sort_keys=False, default_flow_style=None, width=999
        )
        atomic.write_if_changed(path, f"# Written by `gemmrepro lock`.\n{document}")


class ToolkitLock(Lock):
    """`packages` make the image. The others lie beside it, so that changing one needs no new image."""

    cuda: Annotated[str, StringConstraints(pattern=r"^\d+\.\d+$")]
    cutlass: Package
    cublas: Package | None = None  # loaded in place of the image's own
    driver: Package | None = None  # its libcuda is loaded in place of the machine's own

    @property
    def driver_release(self) -> str:
        """Empty if it runs with the machine's own."""
        return self.driver.version if self.driver else ""

    def every_package(self) -> list[Package]:
        return [*self.packages, *filter(None, [self.cutlass, self.cublas, self.driver])]


def digest(packages: Iterable[Package]) -> str:
    """Depends on the packages alone, not on how their lock was formatted."""
    return hashlib.sha256("\n".join(sorted(package.sha256 for package in packages)).encode()).hexdigest()[:16]
