"""The table of commands. A command's module is imported only when it is called, which keeps `check` quick to start."""

from importlib import import_module
from typing import Annotated

import typer

# Command: module. The module has a function of the command's name, with `_` for `-` and after a Python keyword.
COMMANDS = {
    "check": "check",
    "replay": "replay",
    "init": "init",
    "doctor": "doctor",
    "lock": "lock",
    "validate": "cases",
    "run": "run",
    "hunt": "hunt",
    "probe": "probe",
    "shrink": "shrink",
    "evidence": "evidence",
    "verify": "bundles",
    "rerun": "bundles",
    "pack": "offline",
    "import": "offline",
    "diff": "diff",
    "bisect": "bisect",
}

# What the workflow's rules call. These are hidden, and no part of the public interface.
STAGES = {
    "make-jobs": "run_stages",
    "compile-jobs": "run_stages",
    "run-jobs": "run_stages",
    "run-models": "run_stages",
    "judge-runs": "report_stages",
    "collect-tables": "report_stages",
    "record-runs": "report_stages",
    "make-evidence": "evidence",
    "render-report": "report_stages",
    "hunt-stock": "hunt_stages",
    "repeat-faults": "hunt_stages",
    "render-hunts": "hunt_stages",
    "toolkit-folder": "run_stages",
    "toolkit-image": "run_stages",
}


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version  # slow to import, and no other command needs it

        print(f"gemmrepro {version('gemmrepro')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version, and exit.")
    ] = False,
) -> None:
    """Reproduce, judge and explain GPU matrix products that differ."""


def _commands_needed(arguments: list[str]) -> list[str]:
    """The one that is called. The help lists them all, and --version needs none."""
    if arguments[:1] == ["--version"]:
        return []
    return arguments[:1] if arguments and arguments[0] in COMMANDS | STAGES else list(COMMANDS)


def app_for(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_options)
    modules = COMMANDS | STAGES
    for name in _commands_needed(arguments):
        module = import_module(f"gemmrepro.cli.{modules[name]}")
        function = "import_" if name == "import" else name.replace("-", "_")
        app.command(name, hidden=name in STAGES)(getattr(module, function))
    return app
