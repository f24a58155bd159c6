"""One image per toolkit, from its folder alone: no root, no base image and no registry."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gemmrepro.errors import InputError
from gemmrepro.pipeline.cases.document import load_document
from gemmrepro.pipeline.runner.cache import cache_folder, exclusive, once
from gemmrepro.pipeline.toolkits import folders, runtimes
from gemmrepro.pipeline.toolkits.config import Runtime
from gemmrepro.pipeline.toolkits.lock import Lock, digest
from gemmrepro.pipeline.toolkits.project import shipped

RECIPE = shipped() / "containers/image"


@dataclass(frozen=True)
class Image:
    runtime: Runtime
    lock: Lock

    @property
    def name(self) -> str:
        """Image files differ from build to build, so an image is known by its lock and its recipe."""
        recipe = hashlib.sha256(b"".join((RECIPE / file).read_bytes() for file in ("Containerfile", "enter.sh")))
        return f"{digest(self.lock.packages)}-{recipe.hexdigest()[:6]}"

    @property
    def reference(self) -> str:
        """A SIF file or sandbox folder, or a tag in the engine's own store."""
        if self.runtime == "apptainer":
            return str(cache_folder() / "images" / self.name)
        return f"localhost/gemmrepro:{self.name}"

    def exists(self) -> bool:
        if self.runtime == "apptainer":
            return Path(self.reference).exists()
        return subprocess.run([self.runtime, "image", "inspect", self.reference], capture_output=True).returncode == 0

    def build(self) -> None:
        """Does nothing if the image exists."""
        if self.runtime == "apptainer":
            once(Path(self.reference), self._build_with_apptainer)
            return
        with exclusive(cache_folder() / "images" / f"{self.name}.{self.runtime}"):
            if not self.exists():
                root = once(cache_folder() / "images" / f"{self.name}.root", self._lay_out)
                _run([self.runtime, "build", "--tag", self.reference, "--file", f"{RECIPE}/Containerfile", str(root)])

    def wrapper(self, *shown: Path, gpu: bool) -> list[str]:
        """Builds the image if need be. Only this lock's image has the entry point, so nothing can run in another."""
        self.build()
        shown = (Path(tempfile.gettempdir()), Path.cwd(), cache_folder(), *shown)
        program = apptainer() if self.runtime == "apptainer" else [str(self.runtime)]
        return [*runtimes.wrapper(self.runtime, program, self.reference, list(shown), gpu), f"/enter-{self.name}"]

    def _lay_out(self, root: Path) -> None:
        toolkit = folders.toolkit(self.lock)
        print(f"Building the {self.runtime} image {self.name}", file=sys.stderr, flush=True)
        prefix = folders.PREFIX_IN_IMAGE.relative_to("/")
        shutil.copytree(toolkit, root / prefix, symlinks=True, copy_function=os.link)
        for folder in ("bin", "dev", "etc", "proc", "sys", "tmp", "usr/bin", "var/tmp"):
            (root / folder).mkdir(parents=True)
        (root / "etc/passwd").write_text("root:x:0:0::/tmp:/bin/sh\n")
        (root / "etc/group").write_text("root:x:0:\n")
        (root / "lib64").symlink_to(prefix / folders.SYSROOT / "lib64")
        (root / "bin/sh").symlink_to(".." / prefix / "bin/bash")
        shutil.copyfile(RECIPE / "enter.sh", root / f"enter-{self.name}")
        (root / f"enter-{self.name}").chmod(0o755)

    def _build_with_apptainer(self, image: Path) -> None:
        self._lay_out(root := image.with_name("root"))

        def build(*form: str) -> None:
            _run([*apptainer(), "build", "--force", f"--tmpdir={image.parent}", *form, str(image), str(root)])
            _run(
                [*runtimes.wrapper("apptainer", apptainer(), str(image), [], gpu=False), f"/enter-{self.name}", "true"]
            )

        if os.access("/dev/fuse", os.R_OK | os.W_OK):  # which mounting a SIF file takes
            with suppress(InputError):
                return build("--mksquashfs-args=-comp zstd -Xcompression-level 1")  # ten times faster than gzip
        build("--sandbox")


def apptainer_lock() -> Lock:
    return load_document(RECIPE / "apptainer.lock.yaml", Lock)


def apptainer() -> list[str]:
    if shutil.which("apptainer"):
        return ["apptainer"]
    tools = folders.environment("apptainer", apptainer_lock()) / "bin"  # it seeks mksquashfs and squashfuse on PATH
    return ["env", f"PATH={tools}:{os.environ.get('PATH', os.defpath)}", "apptainer"]


def _run(command: list[str]) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise InputError(
            f"the image could not be built:\n{done.stderr.strip()[-2000:]}\n"
            "With `runtime: none` in config/config.yaml, the same toolkits run as plain folders."
        )
