"""gemmrepro diff."""

import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table

from gemmrepro.cli.status import Exit
from gemmrepro.pipeline.results.schema import RESULTS, read_table
from gemmrepro.report.analysis.diff import Diff, JobChange
from gemmrepro.report.analysis.diff import diff as compare


def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD.parquet", show_default=False)],
    new: Annotated[Path, typer.Argument(metavar="NEW.parquet", show_default=False)],
    as_json: Annotated[bool, typer.Option("--json", help="Print every change, as one JSON object.")] = False,
) -> None:
    """Say what changed between two results. Fails on a new defect or a worse verdict, or if a job no longer ran."""
    found = compare(*(read_table(path, RESULTS).to_pylist() for path in (old, new)))
    if as_json:
        print(json.dumps({"version": 1} | asdict(found)))
    else:
        _show(found)
    if any(change.worse for change in found.changes):
        raise typer.Exit(Exit.FINDING)
    if not found.compared or any(change.lost or change.undecided for change in found.changes):
        raise typer.Exit(Exit.INCONCLUSIVE)


def _show(found: Diff) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    grouped: dict[str, dict[tuple[str, str, str], list[JobChange]]] = defaultdict(lambda: defaultdict(list))
    for change in sorted(found.changes, key=lambda change: (not change.worse, not change.lost)):
        title = " -> ".join(dict.fromkeys(filter(None, [change.old, change.new])))
        grouped[title][change.case, change.implementation, _words(change)].append(change)
    for title, groups in grouped.items():
        headers = ("Case", "Implementation", "Change", "Points", "Time")
        table = Table(*(Column(header, overflow="fold") for header in headers), title=title, title_justify="left")
        for names, changes in groups.items():
            more = f" and {len(changes) - 1:,} more" if len(changes) > 1 else ""
            times = [change.changes["time_ms"] for change in changes if "time_ms" in change.changes]
            ratio = f"x{median(after / before for before, after in times):.2f}" if times else ""
            table.add_row(*names, changes[0].point + more, ratio)
        console.print(table)
    old, new = ([change for change in found.changes if bool(change.old) == is_old] for is_old in (True, False))
    worse, lost = sum(change.worse for change in old), sum(change.lost for change in old)
    changed = len(old) - lost
    console.print(
        f"{found.compared:,} jobs compared: {changed:,} changed, {worse:,} got worse; {lost:,} no longer ran."
    )
    if new:
        failing = sum(change.worse for change in new)
        console.print(f"Of the new jobs, {failing:,} fail and {len(new) - failing:,} are undecided or did not run.")


def _words(change: JobChange) -> str:
    others: list[str] = [name for name in ("inputs", "bits", "kernels") if name in change.changes]
    if "verdict" in change.changes:
        verdicts = " -> ".join(change.changes["verdict"])
        others.insert(0, f"WORSE: {verdicts}" if change.worse else verdicts)
    return ", ".join(others) or "time"
