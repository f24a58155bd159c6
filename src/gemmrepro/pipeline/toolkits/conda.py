"""Solving and installing conda packages, with py-rattler."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import rattler
from rattler.exceptions import GatewayError, InstallerError, SolverError

from gemmrepro.errors import InputError
from gemmrepro.pipeline.runner.cache import cache_folder
from gemmrepro.pipeline.toolkits.lock import Package, Unresolvable
from gemmrepro.pipeline.toolkits.servers import CONDA, without_secrets

# A lock must not depend on the machine that made it. These are RHEL 8's, the oldest in use on clusters.
SYSTEM = {"__unix": "0", "__linux": "4.18", "__glibc": "2.28"}


def solve(specs: list[str]) -> list[Package]:
    system = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in SYSTEM.items()
    ]
    with _conda_forge() as (gateway, channel):
        records = asyncio.run(rattler.solve([channel], specs, gateway, ["linux-64", "noarch"], virtual_packages=system))
    return sorted(map(_package, records), key=lambda package: package.name)


def releases(name: str) -> list[Package]:
    """The last build of each release of a package, oldest release first."""
    with _conda_forge() as (gateway, channel):
        (records,) = asyncio.run(gateway.query([channel], ["linux-64"], [name], recursive=False))
    in_order = sorted(records, key=lambda record: (record.version, record.build_number))
    return list({str(record.version): _package(record) for record in in_order}.values())


@contextmanager
def _conda_forge() -> Iterator[tuple[rattler.Gateway, str]]:
    try:
        yield rattler.Gateway(cache_dir=cache_folder() / "repodata"), f"{CONDA.private_url}/conda-forge"
    except SolverError as error:
        raise Unresolvable(f"conda-forge has no such packages: {without_secrets(error).splitlines()[0]}") from None
    except GatewayError as error:
        cause = without_secrets(error)
        raise InputError(f"cannot reach conda-forge ({cause}). Check the network or CONDA_CHANNEL_ALIAS.") from None


def install(files: dict[Package, Path], folder: Path, prefix: Path) -> None:
    """Install downloaded packages in `folder`, for use at `prefix`. The folder around it is scratch space."""
    records = [_record(package, file) for package, file in files.items()]
    try:
        asyncio.run(
            rattler.install(
                records, folder, folder.parent / "unpacked", show_progress=False, alternative_target_prefix=prefix
            )
        )
    except InstallerError as error:
        raise InputError(f"cannot install into {folder.parent.parent}: {error}") from None


def _package(record: rattler.RepoDataRecord) -> Package:
    return Package(
        name=record.name.normalized,
        version=str(record.version),
        channel="conda-forge/noarch" if record.subdir == "noarch" else "conda-forge/linux-64",
        file=record.file_name,
        size=record.size or 0,
        sha256=(record.sha256 or b"").hex(),
    )


def _record(package: Package, file: Path) -> rattler.RepoDataRecord:
    build = package.file.removesuffix(".conda").removesuffix(".tar.bz2").rpartition("-")[2]
    channel, _, subdir = package.channel.partition("/")
    record = rattler.PackageRecord(package.name, package.version, rattler.BuildString(build), 0, subdir)
    return rattler.RepoDataRecord(record, package.file, file.as_uri(), without_secrets(f"{CONDA.url}/{channel}"))
