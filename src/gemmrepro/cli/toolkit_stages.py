"""The workflow's stages from lock to folder to image."""

from pathlib import Path

from gemmrepro import atomic
from gemmrepro.pipeline.toolkits.launcher import fetch, image_of
from gemmrepro.pipeline.toolkits.project import Project


def toolkit_folder(toolkit: str, output: Path) -> None:
    """Install a toolkit's locked packages."""
    atomic.write_bytes(output, f"{fetch(Project.load(), toolkit)}\n".encode())


def toolkit_image(toolkit: str, output: Path) -> None:
    """Build a toolkit's image."""
    if image := image_of(Project.load(), toolkit):
        image.build()
    atomic.write_bytes(output, f"{image.reference if image else ''}\n".encode())
