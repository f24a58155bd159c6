"""The command line."""

import io
import sys
import traceback

from gemmrepro.cli.status import Exit
from gemmrepro.errors import InputError, missing_dependency


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a title need not fit the terminal's encoding
    try:
        _run(sys.argv[1:])
    except (InputError, OSError) as error:
        print(f"gemmrepro: {error}", file=sys.stderr)
        sys.exit(Exit.BAD_INPUT)
    except Exception:
        traceback.print_exc()
        print("gemmrepro: this is a fault in gemmrepro, not a finding. Please report it.", file=sys.stderr)
        sys.exit(Exit.OUR_FAULT)


def _run(arguments: list[str]) -> None:
    try:
        from gemmrepro.cli.commands import app_for  # here, since a light install has the command but not its packages

        app = app_for(arguments)
    except ModuleNotFoundError as error:
        raise missing_dependency("this command", error) from None
    app(prog_name="gemmrepro")
