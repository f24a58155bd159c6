import re
import shutil

import pytest

from gemmrepro.cli.doctor import doctor
from gemmrepro.cli.init import init
from gemmrepro.cli.lock import lock
from gemmrepro.errors import InputError
from gemmrepro.pipeline.toolkits.config import DeclaredMachine
from gemmrepro.pipeline.toolkits.project import Project, shipped
from workflow import projects


def test_lock_names_a_variant_after_its_releases_and_holds_no_address(project):
    lock("tiny", cutlass="3.8")
    assert project.lock("tiny+cutlass-3.8.0.0").cutlass.version == "3.8.0.0"
    assert project.lock("tiny+cutlass-3.8.0.0").packages == project.lock("tiny").packages
    assert "127.0.0.1" not in project.lock_file("tiny+cutlass-3.8.0.0").read_text()


@pytest.mark.parametrize(
    ("toolkit", "options", "message"),
    [
        ("tiny", {"cutlass": "3.9"}, "no release 3.9. It has 3.8.0.0, 4.2.0.0"),
        ("tiny", {"cutlass": "latest"}, "not a release"),
        ("tiny", {"cutlass": "3.8", "name": "tiny"}, "locks other packages"),
        ("tiny", {"name": "../tiny"}, "cannot name a toolkit"),
        ("11.8", {}, "from 12.0 on"),
    ],
)
def test_lock_refuses_and_changes_nothing(project, toolkit, options, message):
    before = {path: path.read_bytes() for path in project.root.rglob("*.yaml")}
    with pytest.raises(InputError, match=message):
        lock(toolkit, **options)
    assert {path: path.read_bytes() for path in project.root.rglob("*.yaml")} == before


def test_init_makes_a_project_and_overwrites_nothing(tmp_path, channels):
    init(folder := tmp_path / "new")
    assert Project.load(folder).cases.keys() == Project.load(shipped()).cases.keys() != set()
    assert (folder / "Snakefile").exists()
    assert not list(folder.rglob("*.smk")), "a copy of the rules would outlive the code that they call"
    init(folder)
    (folder / "config/config.yaml").write_text("torch: false")
    with pytest.raises(InputError, match=r"config\.yaml exists"):
        init(folder)
    assert (folder / "config/config.yaml").read_text() == "torch: false"


def test_doctor_says_what_report_would_download_without_downloading(project, channels, gpu, capsys):
    doctor()
    assert "downloads nothing" in capsys.readouterr().out

    gpu()
    doctor()
    said = capsys.readouterr().out
    sizes = dict(re.findall(r"Toolkit (\S+) .* downloads ([\d.]+) GB", said))
    assert float(sizes["12.0"]) < 1 < 3 < float(sizes["12.4"])
    entry = re.search(r"- (\{.*\})", said)[1]
    assert DeclaredMachine.model_validate_json(entry).machine.name == Project.load().machines[0].name

    gpu(sm=120)
    doctor()
    assert "needs CUDA 12.8 or later" in capsys.readouterr().out
    assert not channels.requests


@pytest.mark.slow
def test_the_workflow_installs_a_toolkit_again_that_was_deleted_from_the_cache(project):
    projects.make(project.root, [("sound", "right")])
    (project.root / "config/config.yaml").write_text("toolkits: [tiny]\nruntime: none")
    for _ in range(2):
        done = projects.snakemake(project.root, "images")
        assert done.returncode == 0, done.stderr
        (folder,) = project.root.glob("cache/*/toolkits/[!.]*")
        shutil.rmtree(folder)
