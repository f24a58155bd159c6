"""Interrupt the workflow, and run the same command again."""

import contextlib
import os
import random
import re
import shutil
import signal
import subprocess
import time
from typing import NamedTuple

from workflow import projects

CASES = [("lossy", "tail")]


class Trial(NamedTuple):
    seed: int
    signal: str
    during: str
    recovered: bool


def trials(scratch, seeds):
    calm = projects.make(scratch / "calm", CASES)
    started = time.monotonic()
    assert projects.snakemake(calm, "report").returncode == 0
    seconds, expected = time.monotonic() - started, projects.outcome(calm)
    for seed in seeds:
        draw, folder, during = random.Random(seed), scratch / str(seed), None
        how = signal.SIGINT if seed % 4 == 3 else signal.SIGKILL
        while not during:  # a signal after the end shows nothing, so that moment is drawn again
            shutil.rmtree(folder, ignore_errors=True)
            during = _interrupt(projects.make(folder, CASES), how, draw.uniform(0.05, 0.95) * seconds)
        done = projects.snakemake(folder, "report")
        whole = done.returncode == 0 and (folder / "results/report.html").read_text().rstrip().endswith("</html>")
        yield Trial(seed, how.name, during, whole and projects.outcome(folder) == expected)
        shutil.rmtree(folder)


def _interrupt(folder, how, after):
    """Signals the whole process group, as a terminal or a scheduler does. Returns the step under way, if any."""
    with (folder / "first.log").open("w") as log:
        process = subprocess.Popen(
            [*projects.SNAKEMAKE, "report"],
            cwd=folder,
            env=projects.environment(folder),
            stdout=log,
            stderr=log,
            process_group=0,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(after)
            return None
        os.killpg(process.pid, how)
        process.wait()
    return ["start", *re.findall(r"^Job \d+: (\w+)", (folder / "first.log").read_text(), re.M)][-1]
