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

from gemmrepro.pipeline.results.runs import find_runs
from gemmrepro.pipeline.runner.records import Run
from workflow import projects

CASES = [("lossy", "tail")]


class Trial(NamedTuple):
    seed: int
    signal: str
    forced: bool  # it was making finished runs again
    during: str
    recovered: bool


def trials(scratch, seeds):
    """Odd seeds interrupt `--forcerun run` in a finished project, whose runs must outlast that."""
    calm = projects.make(scratch / "calm", CASES)
    started = time.monotonic()
    assert projects.snakemake(calm, "report").returncode == 0
    seconds, expected = time.monotonic() - started, projects.outcome(calm)
    for seed in seeds:
        draw, folder, during = random.Random(seed), scratch / str(seed), None
        how = signal.SIGINT if seed % 8 in (3, 6) else signal.SIGKILL
        forced = seed % 2 == 1
        while not during:  # a signal after the end shows nothing, so that moment is drawn again
            shutil.rmtree(folder, ignore_errors=True)
            projects.make(folder, CASES)
            if forced:
                assert projects.snakemake(folder, "report").returncode == 0
            arguments = ["report", "--forcerun", "run"] if forced else ["report"]
            during = _interrupt(folder, arguments, how, draw.uniform(0.05, 0.95) * seconds)
        kept = not forced or _whole_runs(folder) == _whole_runs(calm)
        done = projects.snakemake(folder, "report")
        whole = done.returncode == 0 and (folder / "results/report.html").read_text().rstrip().endswith("</html>")
        yield Trial(seed, how.name, forced, during, kept and whole and projects.outcome(folder) == expected)
        shutil.rmtree(folder)


def _whole_runs(folder):
    return {path.relative_to(folder): len(Run.read(path).points) for path in find_runs(folder / "results")}


def _interrupt(folder, arguments, how, after):
    """Signals the whole process group, as a terminal or a scheduler does. Returns the step under way, if any."""
    with (folder / "first.log").open("w") as log:
        process = subprocess.Popen(
            [*projects.SNAKEMAKE, *arguments],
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
