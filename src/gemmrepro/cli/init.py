"""`gemmrepro init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from gemmrepro import atomic
from gemmrepro.errors import InputError
from gemmrepro.pipeline.toolkits.project import shipped

# The rules and the image's recipe stay in the package.
PARTS = ["Snakefile", "config/**/*", "containers/*.lock.yaml", "examples/**/*", "profiles/**/*", "recorded/**/*"]


def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Created if it is missing.")]) -> None:
    """Make a project folder, with a Snakefile, the locks, the shipped cases and their recorded runs."""
    files = {
        folder / path.relative_to(shipped()): path.read_bytes()
        for part in PARTS
        for path in sorted(shipped().glob(part))
        if path.is_file() and path.suffix != ".pyc"
    }
    for path, content in files.items():
        if path.exists() and path.read_bytes() != content:
            raise InputError(f"{path} exists, and differs from the shipped one. Choose another folder.")
    for path, content in files.items():
        if not path.exists():
            atomic.write_bytes(path, content)
    if not (folder / ".gitignore").exists():
        atomic.write_bytes(folder / ".gitignore", b"/.snakemake/\n/results/\n")
    print(f"Next: cd {shlex.quote(str(folder))} && snakemake --cores 1 report")
