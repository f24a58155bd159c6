"""Every command prints its help. That builds all its options, which is where a release of typer can fail."""

import pytest
from commandline import gemmrepro

from gemmrepro.cli.commands import COMMANDS


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_its_help_is_printed(command):
    done = gemmrepro(*command.split(), "--help")
    assert done.status == 0 and "Usage" in done.out
