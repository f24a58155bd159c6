"""Zip files with a manifest and checksums: the same members give the same bytes, and a stranger's is safe to open."""

import hashlib
import json
import re
import shutil
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gemmrepro import atomic
from gemmrepro.errors import InputError, require_version

VERSION = 3
MANIFEST, SUMS = "manifest.json", "SHA256SUMS"
BUNDLE, RUNS = "gemmrepro evidence", "gemmrepro runs"  # the manifest's `format`

MAX_MEMBERS = 20_000
MAX_UNPACKED = {BUNDLE: 256 << 20, RUNS: 64 << 30}
MAX_INDEX_BYTES = 16 << 20  # of the manifest, and of the checksums

_SAFE_NAME = re.compile(r"\w[\w.+-]{0,199}(/\w[\w.+-]{0,199}){0,7}/?")
_BROKEN = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError, OverflowError)


class Damaged(InputError):
    """The archive is ours, but it is not as it was written."""


def seal(folder: Path, kind: str, manifest: dict[str, Any], path: Path) -> None:
    """Zip every file of `folder`, with no date, owner or other trace of this machine."""
    (folder / MANIFEST).write_bytes(json.dumps({"format": kind, "version": VERSION} | manifest, indent=1).encode())
    (folder / SUMS).unlink(missing_ok=True)
    (folder / SUMS).write_bytes("".join(f"{sha256(folder / name)}  {name}\n" for name in members(folder)).encode())
    with atomic.replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name in members(folder):
            entry = zipfile.ZipInfo(name)
            entry.compress_type, entry.external_attr = zipfile.ZIP_DEFLATED, 0o100644 << 16
            entry.file_size = (folder / name).stat().st_size
            with (folder / name).open("rb") as source, archive.open(entry, "w") as target:
                shutil.copyfileobj(source, target)


@contextmanager
def unsealed(path: Path, *kinds: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    """A temporary folder of the members, each of which has its listed hash, and the manifest."""
    with TemporaryDirectory(prefix="gemmrepro-") as scratch, path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
        except (*_BROKEN, OSError, ValueError) as error:
            raise InputError(f"{path}: not a whole zip file ({error}); copy or download it again") from None
        try:
            manifest = _manifest(archive, path, kinds)
            _require_plain(archive.infolist(), path, MAX_UNPACKED[manifest["format"]])
            sums = _listed(archive, path)
            for name, listed in sums.items():
                if sha256(Path(archive.extract(name, scratch))) != listed:
                    raise Damaged(f"{path}: {name} does not have the hash that {SUMS} lists")
        except (*_BROKEN, IsADirectoryError, NotADirectoryError, FileExistsError) as error:
            raise Damaged(f"{path}: a member cannot be unpacked ({error})") from None
        yield Path(scratch), manifest


def member(path: Path, name: str) -> bytes:
    """A small one, unchecked. Empty if the file is no zip or lacks it."""
    with (
        suppress(*_BROKEN, OSError, ValueError, KeyError),
        zipfile.ZipFile(path) as archive,
        archive.open(name) as file,
    ):
        return file.read(MAX_INDEX_BYTES)
    return b""


def is_of_kind(kind: str, path: Path) -> bool:
    return json.dumps({"format": kind})[1:-1].encode() in member(path, MANIFEST)


def members(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _manifest(archive: zipfile.ZipFile, path: Path, kinds: tuple[str, ...]) -> dict[str, Any]:
    if not {MANIFEST, SUMS} & set(archive.namelist()):
        raise InputError(f"{path}: has no {MANIFEST} at its top, so it is no archive of {' or '.join(kinds)}")
    try:
        manifest = dict(json.loads(_index(archive, MANIFEST, path)))
    except InputError:
        raise
    except (ValueError, TypeError, RecursionError):
        raise Damaged(f"{path}: {MANIFEST} is not a JSON object") from None
    if manifest.get("format") not in kinds:
        raise InputError(f"{path}: holds {manifest.get('format')!r:.40}, not {' or '.join(kinds)}")
    require_version(path, manifest.get("version"), 1, 2, VERSION)
    return manifest


def _index(archive: zipfile.ZipFile, name: str, path: Path) -> bytes:
    if name not in archive.namelist():
        raise Damaged(f"{path}: {name} is missing")
    _require_plain([archive.getinfo(name)], path, MAX_INDEX_BYTES)
    with archive.open(name) as file:
        return file.read(MAX_INDEX_BYTES)


def _require_plain(entries: list[zipfile.ZipInfo], path: Path, limit: int) -> None:
    """From the directory alone. zipfile never gives more of a deflated member than its declared size."""
    if len(entries) > MAX_MEMBERS or sum(entry.file_size for entry in entries) > limit:
        raise InputError(f"{path}: unpacks to more than the limit of {limit >> 20:,} MiB or {MAX_MEMBERS:,} members")
    counts = Counter(entry.filename.casefold() for entry in entries)
    for entry in entries:
        if not _SAFE_NAME.fullmatch(entry.orig_filename):
            raise Damaged(f"{path}: the member {entry.orig_filename!r:.100} is not a plain path inside the archive")
        if counts[entry.filename.casefold()] > 1:
            raise Damaged(f"{path}: {entry.filename} is there more than once")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or entry.header_offset < 0:
            raise Damaged(f"{path}: {entry.filename} is not stored as a plain or deflated member")


def _listed(archive: zipfile.ZipFile, path: Path) -> dict[str, str]:
    sums: dict[str, str] = {}
    for line in _index(archive, SUMS, path).decode().splitlines():
        if not (entry := re.fullmatch(r"([0-9a-f]{64}) [ *](?:\./)?(\S+)", line)) or entry[2] in sums:
            raise Damaged(f"{path}: {SUMS} has a malformed or repeated line: {line!r:.160}")
        sums[entry[2]] = entry[1]
    present = {entry.filename for entry in archive.infolist() if not entry.is_dir()} - {SUMS}
    if missing := sorted(sums.keys() - present):
        raise Damaged(f"{path}: {missing[0]!r:.100} is missing")
    if extra := sorted(present - sums.keys()):
        raise Damaged(f"{path}: {extra[0]} is extra: {SUMS} does not list it")
    return sums
