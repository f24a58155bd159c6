"""What the Snakefile needs to know: which files to make, and from which."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemmrepro.cases.case import Case, load_case
from gemmrepro.cli.status import Exit
from gemmrepro.errors import InputError
from gemmrepro.results.runs import CPU, MODELLED, NO_TOOLKIT, run_path, runs_to_show
from gemmrepro.runner import host
from gemmrepro.toolkits.config import HOST
from gemmrepro.toolkits.project import Project, shipped

RESULTS = Path("results")
SNAKEFILE = str(shipped() / "workflow/Snakefile")  # every project's own Snakefile names this, so it must stay


@dataclass(frozen=True)
class Targets:
    project: Project
    cases: dict[str, Case]

    @classmethod
    def load(cls, overrides: dict[str, Any]) -> "Targets":
        """Ends the process on a mistake in the config or a case, since Snakemake would wrap it in a traceback."""
        try:
            project = Project.load(".", overrides)
            cases: dict[str, Case] = {}
            for case in map(load_case, project.cases.values()):
                if cases.setdefault(case.name, case) is not case:
                    raise InputError(f"{case.path}: has the same name as {cases[case.name].path}; rename one")
            if not cases:
                raise InputError("config/cases: there is no case to run; add a .yaml file")
        except (InputError, OSError) as error:
            print(f"gemmrepro: {error}", file=sys.stderr)
            sys.exit(Exit.BAD_INPUT)
        return cls(project, cases)

    @property
    def locked_toolkits(self) -> list[str]:
        return [toolkit for toolkit in self.project.config.toolkits if toolkit != HOST]

    def case_files(self, name: str) -> list[str]:
        """The case, and then the tensors and code that it names."""
        return [str(path) for path in (self.cases[name].path, *self.cases[name].files)]

    def software(self, toolkit: str) -> str:
        """What a run depends on beside its case and its lock. When this changes, it is made again."""
        return host.fingerprint() if toolkit == HOST else f"torch={self.project.config.torch}"

    def runs(self, name: str) -> list[str]:
        """Those that this machine can make, and those that it has been given."""
        case, toolkits = self.cases[name], self.project.config.toolkits
        places = [(machine.name, toolkit) for machine in self.project.machines for toolkit in toolkits]
        if not places and any(not p.needs_gpu and p.name != "model" for p in case.programs.values()):
            places.append((CPU, HOST))
        if case.document.models:
            places.append((MODELLED, NO_TOOLKIT))
        planned = [run_path(RESULTS, *place, name) for place in places]
        return [str(path) for path in runs_to_show(RESULTS, self.project.recorded, name, planned)]

    @property
    def machine_pattern(self) -> str:
        """Only these machines' runs can be made again. Any other run is a given file."""
        return "|".join(re.escape(name) for name in [CPU, *(machine.name for machine in self.project.machines)])
