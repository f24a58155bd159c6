"""Locked packages, installed as folders in the cache."""

import os
import re
import shutil
import zipfile
from collections.abc import Callable
from multiprocessing.pool import ThreadPool
from pathlib import Path

from gemmrepro.pipeline.runner.cache import cache_folder, once
from gemmrepro.pipeline.toolkits.download import download
from gemmrepro.pipeline.toolkits.lock import Lock, Package, digest

PREFIX_IN_IMAGE = Path("/opt/toolkit")
TARGET = "targets/x86_64-linux"
SYSROOT = "x86_64-conda-linux-gnu/sysroot"

# Never linked or loaded, and a third of the size.
UNUSED = [
    "conda-meta",
    "share",
    "libexec/gcc/*/*/lto1",
    "libexec/gcc/*/*/cc1obj*",
    "lib/gcc/*/*/plugin",
    "bin/*lto-dump",
    "**/lib[almt]san*",
    "**/libhwasan*",
    "**/libcheckpoint*",
    "**/libnvperf*",
    "**/libpcsamplingutil*",
    "**/libcupti_static.a",
    "**/libnvptxcompiler_static.a",
    f"{TARGET}/samples",
    f"{TARGET}/doc",
    f"{SYSROOT}/usr/share",
    f"{SYSROOT}/usr/lib64/libc.a",
    f"{SYSROOT}/usr/lib/locale",
    f"{SYSROOT}/usr/lib64/locale",
    f"{SYSROOT}/usr/lib64/gconv",
]


def location(kind: str, packages: list[Package]) -> Path:
    return cache_folder() / kind / digest(packages)


def toolkit(lock: Lock) -> Path:
    """The compilers, libraries and shell. They run from here, and from PREFIX_IN_IMAGE."""

    def make(folder: Path) -> None:
        for wheel in _install(lock.packages, folder, PREFIX_IN_IMAGE):
            _unpack_library(wheel, folder / TARGET)
        for unused in [path for pattern in UNUSED for path in folder.glob(pattern)]:
            if unused.is_dir() and not unused.is_symlink():
                shutil.rmtree(unused)
            else:
                unused.unlink(missing_ok=True)

    return once(location("toolkits", lock.packages), make)


def environment(kind: str, lock: Lock) -> Path:
    """Programs that stay outside the images: Apptainer, or Python with its packages."""
    home = location(kind, lock.packages)

    def make(folder: Path) -> None:
        _install(lock.packages, folder, home)
        for package in lock.wheels().values():
            # Linked, so that Pythons which differ in one package share the gigabytes of the others.
            site = next(folder.glob("lib/python3.??/site-packages"))
            unpacked = _single("wheels", package, _unpack_package)
            shutil.copytree(unpacked, site, copy_function=_link, dirs_exist_ok=True)

    return once(home, make)


def library(package: Package) -> Path:
    """One of NVIDIA's wheels, as `include` and `lib`."""
    return _single("libraries", package, _unpack_library)


def driver(package: Package) -> Path:
    """The folder that holds its libcuda."""
    home = location("drivers", [package])

    def make(folder: Path) -> None:
        _install([package], folder, home)

    return once(home, make) / "cuda-compat"


def cutlass(package: Package) -> Path:
    """CUTLASS's headers, laid out as in its repository."""
    headers = r"cutlass_library/source/((?:tools/util/)?include/.+)"
    return _single("cutlass", package, lambda wheel, folder: _unpack(wheel, folder, headers))


def _single(kind: str, package: Package, unpack: Callable[[Path, Path], None]) -> Path:
    return once(location(kind, [package]), lambda folder: unpack(download(package), folder))


def _install(packages: list[Package], folder: Path, prefix: Path) -> list[Path]:
    """Install the conda packages for use at `prefix`, and return the wheels."""
    from gemmrepro.pipeline.toolkits import conda  # py-rattler is needed only where something is fetched

    with ThreadPool(4) as pool:  # unlike an executor, it does not make Ctrl-C wait for its threads
        files = dict(zip(packages, pool.imap(download, packages), strict=True))
    conda.install({package: file for package, file in files.items() if package.channel != "pypi"}, folder, prefix)
    return [file for package, file in files.items() if package.channel == "pypi"]


def _link(source: str, target: str) -> None:
    Path(target).unlink(missing_ok=True)  # NVIDIA's wheels all have the same `nvidia/__init__.py`
    os.link(source, target)


def _unpack_package(wheel: Path, folder: Path) -> None:
    _unpack(wheel, folder, r"(?:[^/]+\.data/(?:pure|plat)lib/)?(.+)")


def _unpack_library(wheel: Path, folder: Path) -> None:
    _unpack(wheel, folder, r"nvidia/\w+/(include/.+|lib/.+\.so\.[\d.]+)")


def _unpack(wheel: Path, folder: Path, pattern: str) -> None:
    """Extract the members that match, each under the name in the pattern's group."""
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            if match := re.fullmatch(pattern, member.filename):
                member.filename = match[1]
                path = Path(archive.extract(member, folder))
                if member.external_attr >> 16 & 0o100:  # a program, such as Triton's ptxas
                    path.chmod(0o755)
