"""`gemmrepro hunt`."""

import math
import signal
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import typer

from gemmrepro.cli.probe import Toolkit
from gemmrepro.cli.status import Exit
from gemmrepro.errors import InputError
from gemmrepro.ownership import require_ours
from gemmrepro.pipeline.cases.case import load_case
from gemmrepro.pipeline.cases.fields import size_range
from gemmrepro.pipeline.hunts import hunts
from gemmrepro.pipeline.hunts.case_targets import targets_of
from gemmrepro.pipeline.hunts.product.target import HUGE_STRIDES
from gemmrepro.pipeline.hunts.side_by_side import Budget, usual_workers
from gemmrepro.pipeline.hunts.stock import stock_targets
from gemmrepro.pipeline.hunts.target import REFUSAL_NAMES
from gemmrepro.pipeline.results.hunts import Hunt
from gemmrepro.pipeline.runner.machine import probe
from gemmrepro.pipeline.toolkits.config import HOST
from gemmrepro.pipeline.toolkits.project import Project
from gemmrepro.report.hunts import hunt_summary

_USUAL_SECONDS = 60

Sizes = Annotated[str | None, typer.Option(help="One size, or a range such as '64..4096 by 64'.", metavar="SIZES")]


def hunt(
    file: Annotated[Path | None, typer.Argument(metavar="[CASE.yaml]", show_default=False)] = None,
    stock: Annotated[bool, typer.Option("--stock", help="Search the stock libraries, in place of a case.")] = False,
    implementation: Annotated[str, typer.Option(help="Only these, such as 'cublaslt*'.", metavar="PATTERN")] = "*",
    toolkit: Toolkit = HOST,
    seconds: Annotated[
        float | None, typer.Option(min=1, help="For all searches together, after compiling.", show_default="60")
    ] = None,
    calls: Annotated[int | None, typer.Option(min=1, help="For each search. Alone, it sets no limit of time.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Another seed draws other calls.")] = 0,
    workers: Annotated[
        int | None, typer.Option(min=1, max=256, help="Searches side by side.", show_default="the cores, at most 8")
    ] = None,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds after which a call counts as hung.")] = hunts.TIMEOUT,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The folder to write.", show_default="results/hunts/CASE/TOOLKIT"),
    ] = None,
    m: Sizes = None,
    n: Sizes = None,
    k: Sizes = None,
    size: Annotated[
        list[str] | None,
        typer.Option(help="The same for any axis, as 'd=64'. It may be repeated.", metavar="AXIS=SIZES"),
    ] = None,
    multiple_of: Annotated[
        int | None, typer.Option(min=1, max=4096, help="Of paddings, offsets, group ends and the sizes not given.")
    ] = None,
    layouts: Annotated[bool, typer.Option(help="Try other layouts than the case's.")] = True,
    padding: Annotated[bool, typer.Option(help="Try padded strides.")] = True,
    offsets: Annotated[bool, typer.Option(help="Try views that start inside their memory.")] = True,
    huge_strides: Annotated[bool, typer.Option(help="Try strides past 2 GiB; each worker takes up to 6 GiB.")] = False,
    refusal: Annotated[
        list[str] | None,
        typer.Option(
            help="An exception by which a function declines a call; any other is a fault. Repeat it for several.",
            metavar="CLASS",
            show_default=", ".join(REFUSAL_NAMES),
        ),
    ] = None,
) -> None:
    """Search a case's implementations for calls that they get wrong, and write each fault as a case."""
    if stock == (file is not None):
        raise InputError("give either a case, or --stock for the stock libraries")
    if not math.isfinite(seconds or 0) or not math.isfinite(timeout):
        raise InputError("--seconds and --timeout must be finite numbers")
    sizes = {axis: _sizes(f"--{axis}", text) for axis, text in {"m": m, "n": n, "k": k}.items() if text is not None}
    for axis, _, text in (each.partition("=") for each in size or ()):
        sizes[axis.strip()] = _sizes(f"--size {axis.strip():.40}=", text)
    switches = {"layouts": layouts, "padding": padding, "offsets": offsets}
    limits: dict[str, Any] = {name: False for name, is_on in switches.items() if not is_on}
    if sizes:
        limits["sizes"] = sizes
    if multiple_of:
        limits["multiple_of"] = multiple_of
    if huge_strides:
        limits |= HUGE_STRIDES

    if file is not None:
        case = load_case(Project.load().case_file(file))
        name, targets = case.name, targets_of(case, limits)
    elif limits:
        raise InputError("each stock search has its own sizes and layouts; to choose them, write a case")
    else:
        name, targets = "stock", stock_targets()
    chosen = [target for target in targets if fnmatchcase(target.name, implementation)]
    if not chosen:
        names = ", ".join(target.name for target in targets)
        raise InputError(f"--implementation: {implementation!r} matches none of {names}")
    if refusal:
        chosen = [replace(target, refusals=tuple(refusal)) for target in chosen]

    project, folder = Project.load(), output or Path("results/hunts", name, toolkit)
    if toolkit != HOST:
        project.lock_file(toolkit)
    folder.mkdir(parents=True, exist_ok=True)  # so that a bad folder shows now, and not after the search
    require_ours(folder / "hunt.json", Hunt.is_stored_in)
    budget = Budget(seconds or (math.inf if calls else _USUAL_SECONDS), workers or usual_workers(), timeout, calls)
    stages = hunts.hunting(chosen, hunts.HuntSite(project, probe(), toolkit), budget, seed)
    found = hunts.with_cases(_until_interrupted(stages, folder / "hunt.json"), chosen, folder)
    found.write(folder / "hunt.json")
    print(hunt_summary(found, folder))
    raise typer.Exit(_status(found))


def _until_interrupted(stages: Generator[Hunt, None, None], path: Path) -> Hunt:
    """Ctrl-C and SIGTERM only end the hunt early. After any other end, the file has the faults that were found."""
    found = next(stages)
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with closing(stages), suppress(KeyboardInterrupt):
            for found in stages:
                if found.faults:
                    found.write(path)
    finally:
        signal.signal(signal.SIGTERM, usual)
    return found


def _sizes(option: str, text: str) -> range:
    try:
        return size_range(text)
    except ValueError:
        raise InputError(f"{option}: use one size, or a range such as '64..4096 by 64', not {text!r:.60}") from None


def _status(found: Hunt) -> Exit:
    if found.is_broken:
        return Exit.OUR_FAULT
    if found.faults:
        return Exit.FINDING
    return Exit.INCONCLUSIVE if found.lacking else Exit.FINE
