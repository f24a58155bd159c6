"""Outputs by the hash of their bytes. One that a plan reproduces may be stored as that plan alone."""

import re
from pathlib import Path

import numpy as np

from gemmrepro import atomic
from gemmrepro.core.formats import FORMATS, Array
from gemmrepro.core.hashing import bytes_sha256
from gemmrepro.errors import InputError
from gemmrepro.pipeline.runner.inputs import Tensors
from gemmrepro.pipeline.runner.records import Output


class Store:
    """`<sha256>.bin` holds the row-major bytes, `<sha256>.plan` a plan. Writes go to `folder` alone."""

    def __init__(self, folder: Path, *also_read: Path) -> None:
        self.folder = folder
        self._folders = (folder, *also_read)

    def put(self, sha256: str, array: Array) -> None:
        """Also mends a file that was damaged."""
        path = self.folder / _name(sha256, "bin")
        if not path.exists() or bytes_sha256(_mapped(path)) != sha256:
            with atomic.replacing(path) as partial:
                partial.write_bytes(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def put_plan(self, sha256: str, plan: str) -> None:
        atomic.write_if_changed(self.folder / _name(sha256, "plan"), plan + "\n")

    def find(self, sha256: str, kind: str) -> Path | None:
        return next((path for folder in self._folders if (path := folder / _name(sha256, kind)).exists()), None)

    def has(self, sha256: str) -> bool:
        return bool(self.find(sha256, "bin") or self.find(sha256, "plan"))

    def plan(self, sha256: str) -> str | None:
        path = self.find(sha256, "plan")
        return path.read_text(encoding="utf-8", errors="replace").strip() if path else None

    def made_by(self, sha256: str) -> str:
        """The plan that `get` replays. Empty where it has the bytes."""
        return "" if self.find(sha256, "bin") else self.plan(sha256) or ""

    def get(self, output: Output, tensors: Tensors) -> Array | None:
        """The very bytes that were hashed beside the GPU, or None if they were not kept."""
        if path := self.find(output.sha256, "bin"):
            array = _mapped(path)
        elif plan := self.made_by(output.sha256):
            path, array = self.find(output.sha256, "plan"), tensors.replay(plan)
        else:
            return None
        if bytes_sha256(array) != output.sha256:
            raise InputError(
                f"{path}: does not give the bytes that its name promises; it was changed or damaged. "
                "Delete it, and a run of this machine makes it again."
            )
        return np.asarray(array).view(FORMATS[output.dtype]).reshape(output.shape)


def _mapped(path: Path) -> Array:
    return np.memmap(path, np.uint8, "r") if path.stat().st_size else np.empty(0, np.uint8)


def _name(sha256: str, kind: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", sha256):
        raise InputError(f"{sha256!r:.80} is not a SHA-256 hash")
    return f"{sha256}.{kind}"
