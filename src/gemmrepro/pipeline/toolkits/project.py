"""A project folder on this machine. It is loaded whenever the workflow is parsed, so it imports nothing heavy."""

import json
import os
import platform
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from gemmrepro import atomic
from gemmrepro.errors import InputError
from gemmrepro.pipeline.cases.document import load_document
from gemmrepro.pipeline.runner import host
from gemmrepro.pipeline.runner.machine import Machine, examine, probe
from gemmrepro.pipeline.toolkits import runtimes
from gemmrepro.pipeline.toolkits.config import HOST, Choice, Config, Runtime, load_config
from gemmrepro.pipeline.toolkits.lock import Lock, ToolkitLock

# Carries Snakemake's `--config` to the commands that its rules start, and to no later command.
OVERRIDES = "GEMMREPRO_OVERRIDES"

_CASES = "config/cases"


def shipped() -> Path:
    """The project that `gemmrepro init` copies: inside the wheel, or the checkout itself."""
    package = Path(__file__).parents[2]
    return package / "project" if (package / "project").exists() else package.parents[1]


@dataclass(frozen=True)
class Project:
    root: Path
    config: Config

    @classmethod
    def load(cls, root: Path | str = ".", overrides: dict[str, Any] | None = None) -> Self:
        """Only the Snakefile gives `overrides`. A folder that is no project has the default config and locks."""
        root = Path(root).resolve()
        inherited = json.loads(os.environ.get(OVERRIDES, "{}"))
        project = cls(root, load_config(root / "config/config.yaml", inherited if overrides is None else overrides))
        if overrides is not None:
            project.check()
            os.environ[OVERRIDES] = json.dumps(overrides)
            machines = {machine.name: asdict(machine) for machine in project.machines}
            record = json.dumps({"version": 1, "machines": machines}, indent=2)
            atomic.write_if_changed(project.results / "machine.json", record + "\n")
        return project

    @property
    def results(self) -> Path:
        return self.root / "results"

    @property
    def recorded(self) -> Path | None:
        """The folder of recorded runs, if the report is to show them."""
        wanted = not self.machines if self.config.recorded == "auto" else self.config.recorded
        return self.root / "recorded" if wanted else None

    @cached_property
    def cases(self) -> dict[str, Path]:
        """The files of the cases to run, by name."""
        folder, found = self.root / _CASES, self._case_files
        for name in self.config.cases or []:
            if name not in found:
                raise InputError(f"config/config.yaml: cases: no {name}.yaml in {folder}; allowed: {', '.join(found)}")
        return found if self.config.cases is None else {name: found[name] for name in self.config.cases}

    def case_file(self, given: str | Path) -> Path:
        """A file, or the name of any case in the project, whether or not the config lists it."""
        path = self._case_files.get(str(given), Path(given))
        if not path.exists():
            names = f"; the project's cases are {', '.join(self._case_files)}" if self._case_files else ""
            raise InputError(f"{given}: there is no such file, and no case of that name{names}")
        return path

    @cached_property
    def _case_files(self) -> dict[str, Path]:
        paths = sorted((self.root / _CASES).glob("[!.]*"))
        return {path.stem: path for path in paths if path.suffix in (".yaml", ".yml")}

    @cached_property
    def machines(self) -> list[Machine]:
        """The declared machines, or else this one if it has a GPU."""
        return [declared.machine for declared in self.config.machines] or [*filter(None, [probe()])]

    def machine(self, name: str) -> Machine:
        for machine in self.machines:
            if machine.name == name:
                return machine
        raise InputError(f"the machine {name} is neither here nor in config/config.yaml. Run the same command again.")

    def resources(self, name: str) -> dict[str, str | int]:
        """What a job must ask the scheduler for, to land on a declared machine."""
        return next((each.resources for each in self.config.machines if each.machine.name == name), {})

    def confirm(self, machine: Machine) -> None:
        """Call beside the GPU, so that no run is filed under a machine that did not make it."""
        found = examine()
        if isinstance(found, str) or found.name != machine.name:
            raise InputError(f"this job is for {machine}, but here: {found}. Correct `machines` in config/config.yaml.")

    def obstacle(self, machine: Machine | None, toolkit: str) -> str | None:
        """Why a toolkit cannot run there, known before any download. For `host` that depends on the program."""
        if toolkit == HOST:
            return None
        if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
            return "locked toolkits need Linux on x86-64"
        if not machine:
            return None
        lock = self.lock(toolkit)
        return host.obstacle(machine, lock.cuda, lock.driver_release)

    def runtime(self, toolkit: str) -> Runtime:
        return "none" if toolkit == HOST else runtimes.choose(self.runtime_choice(toolkit))

    def runtime_choice(self, toolkit: str) -> Choice:
        """A variant such as 12.4+cublas-12.6.1.4 shares its base's image, and so its runtime."""
        choices, names = self.config.runtime, (toolkit, toolkit.partition("+")[0], "default")
        return next((choices[name] for name in names if name in choices), "auto")

    def lock_files(self) -> dict[str, Path]:
        """By toolkit. The project's own locks win over those that `bisect` made, and both over the shipped ones."""
        folders = [shipped() / "containers", self.results / "locks", self.root / "containers"]
        found = {
            path.name.removesuffix(".lock.yaml"): path for folder in folders for path in folder.glob("*.lock.yaml")
        }
        return {name: found[name] for name in sorted(found) if not name.endswith(".torch")}

    def lock_file(self, toolkit: str) -> Path:
        if toolkit not in (found := self.lock_files()):
            allowed = ", ".join([*found, HOST])
            raise InputError(
                f"config/config.yaml: toolkits: {toolkit} has no lock; allowed: {allowed}. `gemmrepro lock` adds one."
            )
        return found[toolkit]

    def torch_lock_file(self, toolkit: str) -> Path | None:
        path = self.lock_file(toolkit).with_name(f"{toolkit}.torch.lock.yaml")
        return path if path.exists() else None

    def lock(self, toolkit: str) -> ToolkitLock:
        if toolkit not in self._locks:
            self._locks[toolkit] = load_document(self.lock_file(toolkit), ToolkitLock)
        return self._locks[toolkit]

    def torch_lock(self, toolkit: str) -> Lock | None:
        path = self.torch_lock_file(toolkit)
        return load_document(path, Lock) if path else None

    def check(self) -> None:
        """A toolkit, runtime or GPU that was named and is missing is an error."""
        for toolkit in {*self.config.toolkits, *self.config.runtime} - {HOST, "default"}:
            self.lock_file(toolkit)
            self.runtime(toolkit)
        wanted, found = self.config.gpu, [machine.gpu for machine in self.machines]
        if wanted and not any(wanted.casefold() in gpu.casefold() for gpu in found):
            raise InputError(f"config/config.yaml: gpu: {wanted} is required, but found {', '.join(found) or 'no GPU'}")

    @cached_property
    def _locks(self) -> dict[str, ToolkitLock]:
        return {}
