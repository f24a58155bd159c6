"""Downloads that are checked against their hash and resume where they were cut."""

import hashlib
import json
import shutil
import sys
import time
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urljoin

from gemmrepro.errors import InputError
from gemmrepro.pipeline.runner.cache import cache_folder, exclusive
from gemmrepro.pipeline.toolkits.lock import Package
from gemmrepro.pipeline.toolkits.servers import CONDA, PYPI, without_secrets

ATTEMPTS = 3
PAUSE_S = 2


def pypi_files(name: str) -> list[dict[str, Any]]:
    """A project's files, as PEP 691 lists them."""
    url = f"{PYPI.url}/{name}/"
    try:
        with PYPI.open(url, {"Accept": "application/vnd.pypi.simple.v1+json"}) as page:
            files = json.load(page)["files"]
        return [file | {"url": urljoin(url, file["url"])} for file in files]
    except (OSError, HTTPException, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"cannot list the releases of {name} ({without_secrets(error)}). "
            "Check the name, the network and PIP_INDEX_URL, whose index must serve JSON."
        ) from None


def location(package: Package) -> Path:
    return cache_folder() / "downloads" / package.sha256[:16] / package.file


def download(package: Package) -> Path:
    path = location(package)
    with exclusive(path):
        if path.exists() and package.size in (0, path.stat().st_size):
            return path
        size = f" ({package.size / 1e6:.0f} MB)" if package.size else ""
        print(f"Downloading {package.file}{size}", file=sys.stderr, flush=True)
        partial = path.with_name("partial")
        url = _url(package)
        for attempt in range(ATTEMPTS):
            time.sleep(attempt * PAUSE_S)
            if not (fault := _continue(url, partial, package)):
                return partial.replace(path)
    raise InputError(f"cannot download {package.file}: {fault}. Run the same command again to go on from here.")


def _url(package: Package) -> str:
    if package.channel != "pypi":
        return f"{CONDA.url}/{package.channel}/{package.file}"
    for file in pypi_files(package.name):
        if file["filename"] == package.file:
            return str(file["url"])
    raise InputError(f"PyPI does not have {package.file}. Lock the toolkit again with `gemmrepro lock`.")


def _continue(url: str, partial: Path, package: Package) -> str | None:
    """Fetch what `partial` lacks, and say what is still wrong with it."""
    partial.touch()
    server = PYPI if package.channel == "pypi" else CONDA
    if (held := partial.stat().st_size) < package.size or not package.size:
        try:
            with (
                server.open(url, {"Range": f"bytes={held}-"} if held else {}) as response,
                partial.open("ab" if response.status == HTTPStatus.PARTIAL_CONTENT else "wb") as file,
            ):
                shutil.copyfileobj(response, file)
        except HTTPError as error:
            partial.unlink()
            return without_secrets(error)
        except (OSError, HTTPException) as error:
            return without_secrets(error)
    if (held := partial.stat().st_size) < package.size:
        return f"the connection closed after {held} of {package.size} bytes"
    with partial.open("rb") as written:
        if hashlib.file_digest(written, "sha256").hexdigest() == package.sha256:
            return None
    partial.unlink()
    return "its SHA-256 is not the one in the lock"
