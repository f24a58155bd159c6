"""How a reader can see a finding for themselves."""

import base64
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gemmrepro.pipeline.runner.jobs import Axes
from gemmrepro.pipeline.toolkits.config import HOST
from gemmrepro.report.analysis.checks import Subjects


@dataclass(frozen=True)
class Shown:
    """What a reproducer looks for, and where."""

    sign: Literal["wrong", "crash", "difference"]
    subjects: Subjects
    axes: Axes
    variant: str
    is_harmless: bool = False  # it is a difference between two outputs that are both right
    # Whether that is the example which the card opens with. `same-bits` is other calls that gave the very same outputs.
    likeness: Literal["same", "same-bits", "other"] = "same"


@dataclass(frozen=True)
class Reproducer:
    """A reproducer, with the commands that build and run it."""

    name: str
    text: str
    needs: list[str]  # what must be on the machine
    setup: list[str]  # commands that fetch some of that
    commands: list[str]
    shown: Shown
    unpublished: int  # how many of the run's settings it lacks, since the reporter kept them private

    @property
    def url(self) -> str:
        """The file inside a link, so that the page can offer it with no network and no script."""
        return "data:application/octet-stream;base64," + base64.b64encode(self.text.encode()).decode()


@dataclass(frozen=True)
class WholeCase:
    """The commands that run the whole case, and where to give them."""

    place: Literal["clone", "project", "case-folder", "bundle"]
    commands: list[str]

    @classmethod
    def of(cls, case: Path) -> "WholeCase":
        """For a page that is made in the current folder. No path outside that folder reaches the page."""
        here, case = Path.cwd().resolve(), case.parent.resolve() / case.name
        if not case.is_relative_to(here):
            return cls("case-folder", [run_command(Path(case.name))])
        command = run_command(case.relative_to(here))
        if (here / "src/gemmrepro").is_dir() and case.is_relative_to(here / "config"):
            return cls("clone", ["make install", "source .venv/bin/activate", command])
        return cls("project", [command])


@dataclass(frozen=True)
class Reproduction:
    whole_case: WholeCase
    file: Reproducer | None
    obstacle: str = ""  # why there is no file


def run_command(case: Path, toolkit: str = HOST) -> str:
    command = ["gemmrepro", "run", str(case)]
    if toolkit != HOST:
        command += ["--toolkit", toolkit]
    return shlex.join(command)
