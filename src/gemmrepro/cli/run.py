"""gemmrepro run."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from gemmrepro import atomic
from gemmrepro.analysis.case_results import CaseResults
from gemmrepro.analysis.error_map import error_map
from gemmrepro.analysis.findings import findings
from gemmrepro.analysis.single import run_case
from gemmrepro.cases.case import load_case
from gemmrepro.cli.status import Exit
from gemmrepro.evidence.page import section_of
from gemmrepro.report.page import page
from gemmrepro.report.reproduction import WholeCase
from gemmrepro.report.terminal import account
from gemmrepro.results.schema import Row
from gemmrepro.toolkits.config import HOST
from gemmrepro.toolkits.project import Project


def run(
    file: Annotated[Path, typer.Argument(metavar="CASE.yaml", show_default=False)],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The folder for results.", show_default="results/single/CASE")
    ] = None,
    toolkit: Annotated[str, typer.Option(help="A locked toolkit, in place of this machine's own.")] = HOST,
) -> None:
    """Run one case on this machine, and judge it."""
    project, case = Project.load(), load_case(file)
    folder = output or Path("results/single", case.name)
    results, comparisons = run_case(project, case, folder, toolkit)
    data = CaseResults(case, results, comparisons)
    found = findings(data)
    print(account(found), flush=True)
    part = section_of(data, found, WholeCase.of(file), partial(error_map, case, results=folder))
    atomic.write_bytes(folder / "report.html", page([part]).encode())
    print(f"\nThe report is {folder / 'report.html'}")
    raise typer.Exit(exit_status(results.to_pylist()))


def exit_status(rows: list[Row]) -> Exit:
    """A model proves nothing, and "not run" is not "passed"."""
    measured = [row for row in rows if row["origin"] == "measured"]
    if any(row["verdict"] == "defect" or row["permitted"] is False or row["status"] == "failed" for row in measured):
        return Exit.FINDING
    return Exit.INCONCLUSIVE if not measured or any(r["verdict"] == "inconclusive" for r in measured) else Exit.FINE
