"""gemmrepro run."""

import sys
import time
import traceback
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from gemmrepro import atomic
from gemmrepro.cli.status import Exit
from gemmrepro.errors import InputError
from gemmrepro.evidence.bundle.privacy import without_places
from gemmrepro.evidence.page import section_of
from gemmrepro.ownership import marked_with, require_ours
from gemmrepro.pipeline.cases.case import case_name, load_case
from gemmrepro.pipeline.results.runs import MESSAGES, private_path
from gemmrepro.pipeline.runner.records import Run
from gemmrepro.pipeline.toolkits.config import HOST
from gemmrepro.pipeline.toolkits.project import Project
from gemmrepro.report import gate
from gemmrepro.report.analysis.case_results import CaseResults
from gemmrepro.report.analysis.error_map import error_map
from gemmrepro.report.analysis.gate import Status, status_of
from gemmrepro.report.analysis.single import run_and_tabulate
from gemmrepro.report.findings import findings
from gemmrepro.report.gate import Entry
from gemmrepro.report.page import page
from gemmrepro.report.reproduction import WholeCase
from gemmrepro.report.terminal import account
from gemmrepro.report.wording import say

# The first of these that any case has gives the command's exit status.
EXITS: dict[Status, Exit] = {
    "broken": Exit.OUR_FAULT,
    "invalid": Exit.BAD_INPUT,
    "failed": Exit.FINDING,
    "unexpected-pass": Exit.FINDING,
    "not-run": Exit.INCONCLUSIVE,
    "undecided": Exit.INCONCLUSIVE,
    "expected-defect": Exit.FINE,
    "passed": Exit.FINE,
}
SINGLE = Path("results/single")

_PAGE_MARK = "<title>gemmrepro: "
_OUTPUT_HELP = "The folder for results. With several cases, each gets a folder in it."


def run(
    paths: Annotated[
        list[Path], typer.Argument(metavar="CASE.yaml...", help="Or folders of them.", show_default=False)
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help=_OUTPUT_HELP, show_default=f"{SINGLE}/CASE")
    ] = None,
    toolkit: Annotated[str, typer.Option(help="A locked toolkit, in place of this machine's own.")] = HOST,
    as_json: Annotated[bool, typer.Option("--json", help="Print every case's outcome, as one JSON object.")] = False,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the outcomes as JUnit XML.")] = None,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a summary for a pull request.")] = None,
) -> None:
    """Run cases on this machine, and judge them."""
    files, is_alone = _case_files(paths), len(paths) == 1 and not paths[0].is_dir()
    entries = [Entry(name, str(file), "not-run", "The command ended before this case.") for name, file in files.items()]
    summaries = [(junit, gate.JUNIT_MARK, gate.as_junit), (markdown, gate.MARKDOWN_MARK, gate.as_markdown)]
    for path, mark, _ in summaries:
        if path:
            require_ours(path, marked_with(mark))

    def write_summaries() -> None:
        """Also before and between the cases, so that a job which is killed leaves no earlier pass behind."""
        for path, _, text_of in summaries:
            if path:
                atomic.write_bytes(path, text_of(entries).encode())

    write_summaries()
    project = Project.load()
    for place, entry in enumerate(entries):
        folder = output if output and is_alone else (output or SINGLE) / entry.case
        started = time.monotonic()
        try:
            entry = _run_one(project, entry, folder, toolkit, in_full=is_alone and not as_json)
        except (InputError, OSError) as error:
            if is_alone and not (as_json or junit or markdown):
                raise
            entry = replace(entry, status="invalid", answer=without_places(getattr(error, "public", str(error))))
            print(f"gemmrepro: {error}", file=sys.stderr)
        except Exception as error:  # the other cases must still be run
            traceback.print_exc()
            answer = f"gemmrepro raised {type(error).__name__}, which is no finding. Please report it."
            entry = replace(entry, status="broken", answer=answer)
        entries[place] = replace(entry, seconds=round(time.monotonic() - started, 3))
        write_summaries()
        if not as_json and not (is_alone and entry.report):
            print(gate.for_terminal(entry), flush=True)
    status = next(EXITS[each] for each in EXITS if any(entry.status == each for entry in entries))
    if as_json:
        print(gate.as_json(entries, status))
    elif not is_alone:
        print(f"\n{gate.tally(entries)}. Each case's report is in its folder under {output or SINGLE}.")
    raise typer.Exit(status)


def _case_files(paths: list[Path]) -> dict[str, Path]:
    """By a name that no other has. A folder with no case stands for itself, so that it is reported."""
    files: dict[str, Path] = {}
    seen = set()
    for path in paths:
        inside = [each for each in sorted(path.glob("[!.]*")) if each.suffix.lower() in (".yaml", ".yml")]
        for file in inside or [path]:
            if file.resolve() not in seen:
                seen.add(file.resolve())
                names = (case_name(file) + (f"-{number}" if number > 1 else "") for number in count(1))
                files[next(name for name in names if name not in files)] = file
    return files


def _run_one(project: Project, entry: Entry, folder: Path, toolkit: str, in_full: bool) -> Entry:
    file, report = Path(entry.file), folder / "report.html"
    if file.is_dir():
        raise InputError(f"{file}: there is no .yaml file in this folder")
    case = load_case(project.case_file(file))
    require_ours(report, marked_with(_PAGE_MARK))
    made, (results, comparisons) = run_and_tabulate(project, case, folder, toolkit)
    if error := made.import_error(f"{file}: "):
        report.unlink(missing_ok=True)  # it is of an earlier run
        _show_messages(made, folder, on_stdout=False)
        raise error
    data = CaseResults(case, results, comparisons)
    found, status = findings(data), status_of(case, results.to_pylist())
    entry = replace(entry, status=status, answer=say("verdict.headline", found), details=gate.details_of(status, found))
    if in_full:
        print(account(found), flush=True)
    _show_messages(made, folder, on_stdout=in_full)
    part = section_of(data, found, WholeCase.of(file), partial(error_map, case, results=folder))
    atomic.write_bytes(report, page([part]).encode())
    if in_full:
        print("", *gate.remarks(status, case), f"The report is {report}", sep="\n")
    return replace(entry, title=case.document.title, report=str(report))


def _show_messages(made: Run, folder: Path, on_stdout: bool) -> None:
    if made.messages:
        log = private_path(folder, made.header, MESSAGES)
        heading = f"\nWhat the code said may be private, so it is in no report. The whole log is {log}"
        print(
            heading, gate.messages_for_terminal(made.messages), sep="\n", file=sys.stdout if on_stdout else sys.stderr
        )
