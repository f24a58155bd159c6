"""A result stands only while all that it was made from is the same, and nothing else makes a run again."""

import json
import lzma
import os
import shutil

import numpy as np
import pytest
import standin
from evidence_cases import gemmrepro

from workflow import projects

pytestmark = pytest.mark.slow

RUN = "results/runs/cpu/host/sound/run.jsonl.xz"
KERNELS = """
import tile_kit
from helper import TILE

def right(a, b):
    tile = TILE * tile_kit.TILE
    k = len(b) // tile * tile
    return a[:, :k] @ b[:k]
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Snakemake would take the braces in this folder's name for a wildcard."""
    folder = projects.make(tmp_path_factory.mktemp("finished") / "b{x}", [("sound", "right")])
    case = folder / "config/cases/sound.yaml"
    case.write_text(case.read_text().partition("models:")[0].replace("60..68", "61"))
    (folder / "config/cases/kernels.py").write_text(KERNELS)
    (folder / "config/cases/helper.py").write_text("TILE = 1")
    variables = projects.install(folder / "site", "1.0", "TILE = 1")
    done = projects.snakemake(folder, "report", "evidence", **variables)
    assert done.returncode == 0, done.stderr
    return folder, variables


class Project:
    def __init__(self, folder, variables):
        self.folder, self.variables, self.run = folder, variables, folder / RUN

    def report(self, *arguments):
        """Whether the run was made again."""
        before = self.run.read_bytes() if self.run.exists() else None
        done = projects.snakemake(self.folder, "report", *arguments, **self.variables)
        assert done.returncode == 0, done.stderr
        return self.run.read_bytes() != before

    def verdicts(self):
        return {row["verdict"] for row in projects.outcome(self.folder)[0]}


@pytest.fixture
def project(finished, tmp_path):
    shutil.copytree(finished[0], tmp_path / "saved")
    yield Project(*finished)
    shutil.rmtree(finished[0])
    shutil.copytree(tmp_path / "saved", finished[0])


def cut(folder, *patterns):
    for pattern in patterns:
        paths = list(folder.glob(pattern))
        assert paths, pattern
        for path in paths:
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("name", ["kernels.py", "helper.py"])
def test_an_older_faulty_file_moved_over_the_cases_own_is_run(project, name):
    path = project.folder / "config/cases" / name
    path.write_text(path.read_text().replace("TILE = 1", "TILE = 8").replace("len(b) //", "50 //"))
    os.utime(path, (0, 0))
    assert project.report()
    assert project.verdicts() == {"defect"}


def test_an_older_tensor_file_moved_over_the_cases_own_is_run(project):
    case, weight = project.folder / "config/cases/sound.yaml", project.folder / "config/cases/weight.npy"
    case.write_text(case.read_text() + "b: {file: weight.npy}\n")
    for value in (1, 2):
        np.save(weight, np.full((61, 16), value, np.float32))
        os.utime(weight, (0, 0))
        assert project.report()


def test_an_upgraded_package_is_run(project):
    projects.install(project.folder / "site", "2.0", "TILE = 16")
    assert project.report()
    assert project.verdicts() == {"defect"}
    assert not project.report()


def test_an_edit_of_a_package_is_run_though_its_release_stays_and_fails_diff(project):
    shutil.copy(project.folder / "results/results.parquet", project.folder / "old.parquet")
    (project.folder / "site/tile_kit.py").write_text("TILE = 8")
    assert project.report("evidence")
    assert project.verdicts() == {"defect"}
    assert "**Bug: " in (project.folder / "results/evidence/sound.md").read_text()
    assert gemmrepro("diff", project.folder / "old.parquet", project.folder / "results/results.parquet")[0] == 1


def test_a_run_that_is_not_made_again_says_nothing_of_code_that_was_edited_since(project):
    on_a_gpu = Project(project.folder, project.variables | standin.gpu(project.folder))
    on_a_gpu.report()
    assert project.verdicts() == {"rounding"}
    (project.folder / "site/tile_kit.py").write_text("TILE = 8")
    on_a_gpu.report()
    rows = projects.outcome(project.folder)[0]
    assert {(row["machine"] == "cpu", row["verdict"]) for row in rows} == {(True, None), (False, "defect")}


def test_a_newer_time_another_title_or_a_lost_state_runs_nothing(project):
    (project.folder / "config/cases/kernels.py").touch()
    case = project.folder / "config/cases/sound.yaml"
    case.write_text(case.read_text().replace("title: sound", "title: Renamed"))
    assert not project.report()
    assert "Renamed" in (project.folder / "results/report.html").read_text()
    shutil.rmtree(project.folder / "results/state")
    assert not project.report()


def test_a_run_of_the_first_release_stands_until_a_package_changes(project):
    header, *points = lzma.decompress(project.run.read_bytes()).splitlines()
    old = {key: value for key, value in json.loads(header).items() if key not in ("software", "kept", "ticket_only")}
    project.run.write_bytes(lzma.compress(b"\n".join([json.dumps(old | {"version": 1}).encode(), *points])))
    assert not project.report()
    projects.install(project.folder / "site", "2.0", "TILE = 16")
    assert project.report()


def test_a_deleted_run_is_made_again(project):
    shutil.rmtree(project.run.parent)
    assert project.report()


@pytest.mark.parametrize("pattern", [RUN, "results/outputs/*"])
def test_a_cut_run_or_output_is_made_again(project, pattern):
    cut(project.folder, pattern, "results/jobs/*", "results/verdicts/*")
    assert project.report()
    assert project.verdicts() == {"rounding"}


def test_cut_tables_maps_and_reports_are_made_again_from_the_run(project):
    (project.folder / "config/cases/helper.py").write_text("TILE = 8")
    project.report()
    cut(project.folder / "results", "maps/*", "verdicts/*", "*.parquet", "cases/*/*", "report.html")
    assert not project.report()
    cut(project.folder / "results", "results.parquet")
    assert not project.report()
    assert project.verdicts() == {"defect"}


def test_a_forced_run_that_does_not_finish_leaves_the_earlier_one(project):
    before = project.run.read_bytes()
    (project.folder / "not-a-folder").touch()
    broken = project.variables | {"GEMMREPRO_CACHE": str(project.folder / "not-a-folder")}
    assert projects.snakemake(project.folder, "report", "--forcerun", "run", **broken).returncode != 0
    assert project.run.read_bytes() == before
    assert project.report("--forcerun", "run")
