"""`gemmrepro doctor`."""

from itertools import chain

from gemmrepro.pipeline.toolkits.doctor import driver_notes, machine_notes, report_notes
from gemmrepro.pipeline.toolkits.project import Project


def doctor() -> None:
    """Show the GPU, driver, runtime and disk, what `report` will download and do, and how to fix what is missing."""
    project = Project.load()
    for note in chain(machine_notes(), driver_notes(project), report_notes(project)):
        print(f"{note.topic:14} {note.text}", flush=True)
        if note.fix:
            print(f"{'':14} -> {note.fix}", flush=True)
