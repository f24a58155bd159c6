import json
import os

import pytest

from gemmrepro.errors import InputError
from gemmrepro.pipeline.toolkits.config import Config, load_config
from gemmrepro.pipeline.toolkits.project import Project, shipped

DECLARED = "machines: [{gpu: Stand-in GPU, capability: 9.0, sm_count: 132, driver: 580.10, resources: {gres: gpu}}]"


@pytest.fixture
def configured(project):
    def write(text):
        path = project.root / "config/config.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode())
        return path

    return write


def test_config_is_read_as_people_type_it(configured):
    config = load_config(configured("\ufefftoolkits: [12.0, 12.10, 12.0]\r\ntimeout: 1e-3\r\nrecorded: no\r\n"))
    assert config == Config(toolkits=["12.0", "12.10"], timeout=0.001, recorded=False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("runtime:", "runtime.*'apptainer', 'docker', 'podman' or 'none'"),
        ("runtime: singularity", "runtime.*'apptainer', 'docker', 'podman' or 'none', not 'singularity'"),
        ("toolkit: 12.4", "toolkit: unknown field .did you mean toolkits"),
        ("toolkits: [12.5]", "toolkits: 12.5 has no lock; allowed: 12.0, 12.4, 12.6, .*13.0, tiny, host"),
        ("recorded: maybe", "recorded: should be auto, true or false"),
        ("gpu: H100", "gpu: H100 is required, but found no GPU"),
        ("runtime: {12.4: podman}", "runtime: podman is not on PATH"),
        ("version: 2", "version: this release reads version 1"),
    ],
)
def test_a_mistake_names_the_file_the_field_and_what_is_allowed(configured, monkeypatch, text, message):
    configured(text)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match=f"config.yaml: {message}"):
        Project.load(".", {})


def test_with_no_runtime_the_toolkits_are_plain_folders(project, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert Project.load().runtime("12.4") == "none"


def test_overrides_reach_the_commands_that_the_workflow_starts(configured):
    configured("toolkits: [12.0]\ntimeout: 5")
    Project.load(".", {"toolkits": "12.4, host", "torch": "false"})
    assert Project.load().config == Config(toolkits=["12.4", "host"], torch=False, timeout=5)
    Project.load(".", {})
    assert Project.load().config.toolkits == ["12.0"]


def test_the_machine_file_is_rewritten_only_when_the_machine_changes(project, gpu):
    gpu()
    before = Project.load(".", {}).machines
    os.utime(path := project.results / "machine.json", (0, 0))
    Project.load(".", {})
    assert path.stat().st_mtime == 0

    gpu(driver="590.44.01")
    after = Project.load(".", {}).machines
    assert list(json.loads(path.read_text())["machines"]) == [after[0].name] != [before[0].name]


def test_recorded_runs_are_shown_only_where_there_is_no_gpu(project, gpu):
    assert Project.load().recorded == project.root / "recorded"
    gpu()
    assert Project.load().recorded is None
    assert not project.results.exists()


def test_a_job_that_lands_on_another_machine_than_declared_stops(configured, gpu):
    configured(DECLARED)
    project = Project.load()
    (machine,) = project.machines
    assert project.resources(machine.name) == {"gres": "gpu"}
    gpu(driver="580.10")
    project.confirm(machine)
    gpu(driver="580.11")
    with pytest.raises(InputError, match=r"580\.10.* but here: .*580\.11"):
        project.confirm(machine)


@pytest.mark.parametrize(
    ("toolkit", "cublas", "torch"),
    [("12.0", "12.0.1.189", None), ("12.4", "12.4.5.8", "2.6.0"), ("12.6", "12.6.4.1", "2.7.1")],
)
def test_shipped_locks_hold_the_documented_releases(toolkit, cublas, torch):
    project = Project(shipped(), Config())
    locks = filter(None, [project.lock(toolkit), project.torch_lock(toolkit)])
    versions = {package.name: package.version for lock in locks for package in lock.packages}
    assert (versions["cuda-version"], versions["libcublas"], versions.get("torch")) == (toolkit, cublas, torch)
