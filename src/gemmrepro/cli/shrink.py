"""`gemmrepro shrink`."""

from pathlib import Path
from typing import Annotated

import typer

from gemmrepro.checking.wording import labelled
from gemmrepro.cli.probe import At, CaseArgument, Implementation, Toolkit
from gemmrepro.cli.status import Exit
from gemmrepro.pipeline.cases.case import load_case
from gemmrepro.pipeline.hunts.shrinking import Shrinker, write_small_case
from gemmrepro.pipeline.hunts.subjects import started_workers, subjects
from gemmrepro.pipeline.toolkits.config import HOST
from gemmrepro.pipeline.toolkits.project import Project
from gemmrepro.products.operands import spell_shape
from gemmrepro.progress import progress


def shrink(
    file: CaseArgument,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The case to write.", show_default="CASE-small.yaml")
    ] = None,
    implementation: Implementation = None,
    at: At = None,
    toolkit: Toolkit = HOST,
    seconds: Annotated[float, typer.Option(min=0, help="Stop then, and write the smallest so far.")] = 120,
) -> None:
    """Reduce a failing case to a small shape and simple data that fail the same way."""
    case = load_case(Project.load().case_file(file))
    chosen, reasons = subjects(case, implementation, at), {}
    with (
        started_workers(Project.load(), case, toolkit, chosen) as running,
        progress("Seeking a failure", len(chosen)) as advance,
    ):
        for subject in chosen:
            shrinker = Shrinker(running, case, subject)
            if first := shrinker.failure(shrinker.reductions.unreduced):
                break
            reasons[subject.job.name] = shrinker.obstacle or "no defect, crash or forbidden narrow step"
            advance()
        else:
            print(f"{file}: nothing fails here, so there is nothing to shrink\n{labelled(reasons)}")
            raise typer.Exit(Exit.INCONCLUSIVE)
        print(f"{subject} fails\n{labelled({'cause': first.cause})}", flush=True)
        small, failure, finished = shrinker.shrink(first, seconds)
    path = write_small_case(output or file.with_name(f"{file.stem}-small.yaml"), case, shrinker, small, failure)
    ending = "" if finished else "; out of time"
    before, after = (spell_shape(shrinker.reductions.shape(point)) for point in (shrinker.reductions.unreduced, small))
    print(f"Shrunk from {before} to {after} in {running.calls} calls{ending}")
    print(f"{labelled({'cause': failure.cause})}\nWrote {path}")
