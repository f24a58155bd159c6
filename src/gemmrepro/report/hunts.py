"""Hunts in words: the summary of one for a terminal, and the page of faults against toolkits."""

from collections.abc import Sequence
from pathlib import Path

from gemmrepro.pipeline.results.hunts import Hunt
from gemmrepro.report.analysis.hunts import MachineHunts
from gemmrepro.report.layout import render
from gemmrepro.report.reproduction import run_command


def hunt_summary(hunt: Hunt, folder: Path) -> str:
    """`folder` is where the hunt is stored."""
    return render("hunt.txt", hunt=hunt, folder=folder, run_command=run_command).rstrip()


def hunt_page(machines: Sequence[MachineHunts], toolkits: Sequence[str]) -> str:
    return render("hunt.html", machines=machines, toolkits=toolkits, run_command=run_command)
