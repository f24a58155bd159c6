"""`gemmrepro pack` and `gemmrepro import`."""

import re
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from gemmrepro.cli.status import Exit
from gemmrepro.errors import InputError
from gemmrepro.evidence import archive
from gemmrepro.evidence.bundle.opening import loaded
from gemmrepro.evidence.bundle.portable import private_values
from gemmrepro.evidence.offline import packing
from gemmrepro.evidence.offline.merging import Merge
from gemmrepro.ownership import require_ours
from gemmrepro.pipeline.cases.case import load_case
from gemmrepro.pipeline.toolkits.project import Project

CAPABILITIES = ["8.0", "8.9", "9.0"]


def pack(
    cases: Annotated[
        list[str] | None, typer.Argument(metavar="[CASE]...", help="Names or files.", show_default="the project's")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The pack to write.")] = Path("results/pack.zip"),
    toolkit: Annotated[list[str] | None, typer.Option(help="May be repeated.", show_default="the project's")] = None,
    capability: Annotated[
        list[str] | None,
        typer.Option(help="Compile locked toolkits for it; may be repeated.", show_default=", ".join(CAPABILITIES)),
    ] = None,
) -> None:
    """Pack jobs for a GPU machine with no network and no gemmrepro."""
    project = Project.load()
    loaded = [load_case(project.case_file(each)) for each in dict.fromkeys(cases or project.cases)]
    if not loaded or len({case.name for case in loaded}) < len(loaded):
        raise InputError("a pack needs at least one case, and no two of the same name")
    capabilities = _words(capability) or CAPABILITIES
    if not all(re.fullmatch(r"\d{1,2}\.\d", each) for each in capabilities):
        raise InputError("--capability: give a compute capability, such as 9.0 for an H100")
    require_ours(output, lambda path: bool(archive.member(path, "pack.json")))
    packing.pack(project, loaded, _words(toolkit) or project.config.toolkits, capabilities, output)
    print(f"Wrote {output} ({output.stat().st_size / 2**20:.1f} MiB). On the GPU machine: python3 {output.name}")
    if private := sorted({name for case in loaded for _, name, _ in private_values(case)}):
        print(f"Do not publish it. The jobs need the values of {', '.join(private)}, so those are in it.")


def import_(
    sources: Annotated[
        list[Path], typer.Argument(metavar="SOURCE...", help="A pack's archive of runs, a bundle, or a results folder.")
    ],
) -> None:
    """Add runs that were made elsewhere to this project's results."""
    merge = Merge(Project.load())
    if not (merge.project.root / "config/cases").is_dir():
        raise InputError("this folder is no project; go to one, or make one with `gemmrepro init`")
    with ExitStack() as stack:
        for source in sources:
            root = source / "results" if (source / "results/runs").is_dir() else source
            manifest: dict[str, Any] = {}
            if not source.is_dir():
                root, manifest = stack.enter_context(archive.unsealed(source, archive.RUNS, archive.BUNDLE))
            try:
                if manifest.get("format") == archive.BUNDLE:
                    merge.adopt(stack.enter_context(loaded(root))[0])
                merge.add(root)
            except InputError as error:
                raise InputError(f"{source}: {error}. Nothing was imported.") from None
        if merge.conflicts:
            advice = "Nothing was imported. To take the other run, move ours out of results/ first."
            print(*merge.conflicts, advice, sep="\n", file=sys.stderr)
            raise typer.Exit(Exit.BAD_INPUT)
        merge.apply()
    print(*merge.notes, f"Imported {len(merge.new)} runs; {merge.known} were here already.", sep="\n")


def _words(values: list[str] | None) -> list[str]:
    return list(dict.fromkeys(word.strip() for value in values or [] for word in value.split(",")))
