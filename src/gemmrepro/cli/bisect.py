"""gemmrepro bisect."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from gemmrepro.cli.status import Exit
from gemmrepro.errors import InputError
from gemmrepro.pipeline.cases.case import load_case
from gemmrepro.pipeline.runner.machine import examine
from gemmrepro.pipeline.toolkits.project import Project
from gemmrepro.pipeline.toolkits.pypi import parse
from gemmrepro.pipeline.toolkits.releases import releases
from gemmrepro.report.analysis import bisect as search


def bisect(
    case: Annotated[str, typer.Argument(metavar="CASE", help="A case file, or the name of one in the project.")],
    good: Annotated[str, typer.Option(help="A release without the symptom.", show_default=False)],
    bad: Annotated[
        str, typer.Option(help="A release with it. If it is the earlier one, the fix is sought.", show_default=False)
    ],
    library: Annotated[str, typer.Option(help="cublas, cutlass, cudnn, driver, or any package on PyPI.")] = "cublas",
    toolkit: Annotated[str | None, typer.Option(help="The locked toolkit that gives everything else.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the outcome as one JSON object.")] = False,
) -> None:
    """Find the first release of a library under which a case's symptom shows, or is gone."""
    project = Project.load()
    loaded = load_case(project.case_file(case))
    if isinstance(machine := examine(), str):
        raise InputError(f"bisect needs a GPU, but {machine}")
    seeks_fix = parse(bad) < parse(good)
    base = toolkit or search.base_toolkit(project, library, bad if seeks_fix else good)
    candidates = releases(project, base, library, good, bad, search.own_driver(project, machine, base))
    if len(candidates) < 2:
        raise InputError(f"--good {good} and --bad {bad} must be different releases")

    def test(release: str) -> search.ReleaseOutcome:
        step = search.try_release(project, loaded, machine, base, library, release)
        print(f"{library} {release}: {step.outcome}. {step.detail}".strip(), file=sys.stderr, flush=True)
        return step

    found = search.bisect(candidates[::-1] if seeks_fix else candidates, test)
    ends: dict[str, str | None] = dict.fromkeys(["last_good", "first_bad", "last_bad", "first_good"])
    if seeks_fix:
        ends |= {"last_bad": found.first_bad, "first_good": found.last_good}
    else:
        ends |= {"last_good": found.last_good, "first_bad": found.first_bad}
    if as_json:
        print(
            json.dumps({"version": 1, "library": library, "toolkit": base, "gpu": machine.gpu} | asdict(found) | ends)
        )
    elif found.first_bad:
        print(f"On {machine.gpu}, under {base}: {len(found.steps)} runs for {len(candidates)} releases.")
        if seeks_fix:
            print(f"Last bad: {library} {ends['last_bad']}\nFirst good: {library} {ends['first_good']}")
        else:
            print(f"Last good: {library} {ends['last_good']}\nFirst bad: {library} {ends['first_bad']}")
        if found.untested:
            print(f"Or one of these, which could not run: {', '.join(found.untested)}")
    else:
        print(f"No boundary was found: that needs a good release at or near {good}, and a bad one at or near {bad}.")
    raise typer.Exit(Exit.FINE if found.first_bad and not found.untested else Exit.INCONCLUSIVE)
