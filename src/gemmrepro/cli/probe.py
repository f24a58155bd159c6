"""`gemmrepro probe`."""

from pathlib import Path
from typing import Annotated

import typer

from gemmrepro.checking.wording import labelled, places
from gemmrepro.cli.status import Exit
from gemmrepro.errors import InputError
from gemmrepro.pipeline.cases.case import load_case
from gemmrepro.pipeline.hunts.product import probes
from gemmrepro.pipeline.hunts.subjects import started_workers, subjects
from gemmrepro.pipeline.toolkits.config import HOST
from gemmrepro.pipeline.toolkits.project import Project
from gemmrepro.products.call import Problem

CaseArgument = Annotated[Path, typer.Argument(metavar="CASE.yaml", show_default=False)]
Implementation = Annotated[str | None, typer.Option(help="Only this one; NAME+CONTROL for a control.")]
At = Annotated[str | None, typer.Option(help="A point of the sweep, such as 'm=8 k=4096'; by default the ticket's.")]
Toolkit = Annotated[str, typer.Option(help="A locked toolkit, in place of this machine's own.")]


def probe(file: CaseArgument, implementation: Implementation = None, at: At = None, toolkit: Toolkit = HOST) -> None:
    """Run a case's implementations on inputs that cannot round, and find any lost or repeated k."""
    case = load_case(Project.load().case_file(file))
    if not isinstance(case.series[0].problem, Problem):
        raise InputError(
            f"{file}: a probe needs inputs that cannot round, and only a matrix product has those. "
            "`gemmrepro hunt` tries this case on inputs that make a mistake loud"
        )
    every = subjects(case, implementation, at)
    chosen, verdicts = [subject for subject in every if subject.point is every[0].point], set()
    with started_workers(Project.load(), case, toolkit, chosen) as running:
        for subject in chosen:
            outcome = probes.probe(running, subject)
            details = labelled({"cause": outcome.cause, "where": places(outcome.where)})
            print(f"{subject}: {outcome.verdict}\n{details}", flush=True)
            verdicts.add(outcome.verdict)
    if verdicts & {"defect", "failed"}:
        raise typer.Exit(Exit.FINDING)
    raise typer.Exit(Exit.FINE if "exact" in verdicts and "inconclusive" not in verdicts else Exit.INCONCLUSIVE)
