"""Clean-up that happens even after `kill -9`, when a hung worker would keep the GPU and scratch files the disk."""

import subprocess


class CleanupProcess:
    """A shell that runs `script` with these arguments if this process ends before it calls `cancel`."""

    def __init__(self, script: str, *arguments: object) -> None:
        command = ["sh", "-c", f"read -r _; {script}", "sh", *map(str, arguments)]
        quiet = subprocess.DEVNULL
        self._shell = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0)

    def cancel(self) -> None:
        self._shell.kill()
        self._shell.communicate()
