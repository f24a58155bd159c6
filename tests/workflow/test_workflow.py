import shutil
import subprocess
import sys
from functools import partial

import pytest
import standin

from workflow import kills, projects

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    return standin.gpu(tmp_path_factory.mktemp("gpu"))


@pytest.fixture(scope="module")
def finished(tmp_path_factory, gpu):
    folder = projects.make(tmp_path_factory.mktemp("finished"))
    done = projects.snakemake(folder, "report", "record", **gpu)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    """In its own place and restored afterwards: jobs name their case's folder, so a moved project lists them again."""
    shutil.copytree(finished, tmp_path / "saved")
    yield finished
    shutil.rmtree(finished)
    shutil.copytree(tmp_path / "saved", finished)


def run_files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("results/runs/*/*/*/*.xz")}


def test_a_workflow_that_finds_a_defect_has_succeeded(finished):
    results, comparisons = projects.outcome(finished)
    assert {(row["case"], row["implementation"]) for row in results if row["verdict"] == "defect"} == {
        ("lossy", "other")
    }
    measured = {(row["case"], row["symptom"]) for row in comparisons if row["origin"] == "measured"}
    assert measured == {("lossy", "reproduced"), ("sound", "not-reproduced")}
    assert {row["origin"] for row in results if row["machine"] == "modelled"} == {"modelled"}


def test_changing_one_case_runs_only_that_case_again(folder, gpu):
    before = run_files(folder)
    assert "Nothing to be done" in projects.snakemake(folder, "report", **gpu).stderr
    case = folder / "config/cases/sound.yaml"
    case.write_text(case.read_text().replace("m: 16", "m: 17"))
    assert projects.snakemake(folder, **gpu).returncode == 0
    assert {name.split("/")[-2] for name, data in run_files(folder).items() if data != before[name]} == {"sound"}


def test_a_driver_update_adds_a_machine_and_replaces_nothing(folder, gpu):
    before = run_files(folder)
    updated = gpu | {"STANDIN_DRIVER": "590.1"}
    assert projects.snakemake(folder, "report", "--config", "cases=lossy", **updated).returncode == 0
    assert before.items() < run_files(folder).items()
    assert len({row["machine"] for row in projects.outcome(folder)[0]} - {"modelled"}) == 2


def test_with_no_gpu_recorded_runs_count_only_where_the_case_is_unchanged(folder):
    shutil.rmtree(folder / "results")
    case = folder / "config/cases/lossy.yaml"
    case.write_text(case.read_text().replace("function: right", "function: tail"))
    done = projects.snakemake(folder, "report", "--config", "cases=lossy", "toolkits=12.4,host")
    assert done.returncode == 0, done.stderr
    results = projects.outcome(folder)[0]
    recorded = {(row["implementation"], row["status"], row["judged"]) for row in results if row["recorded"]}
    assert recorded == {("good", "not-run", None), ("other", "ok", "full")}
    assert {(row["machine"], row["status"]) for row in results if row["toolkit"] == "12.4"} == {("none", "not-run")}
    assert not (folder / "cache/v1/toolkits").exists()


def test_a_mistake_in_a_case_stops_the_workflow_with_a_message(folder):
    (folder / "config/cases/new.yaml").write_text("version: 1\ntitle: x\nproblem: {m: 1, n: 1, k: 1, dtype: fp33}")
    done = projects.snakemake(folder, "report")
    assert done.returncode == 2
    assert "new.yaml: problem.dtype: unknown number format" in done.stderr
    assert "Traceback" not in done.stderr


def test_after_a_kill_the_same_command_gives_the_undisturbed_results(tmp_path):
    assert [trial for trial in kills.trials(tmp_path, [0, 1, 3]) if not trial.recovered] == []


@pytest.mark.parametrize("size", ["16k", "200k"], ids=["inputs", "output"])
def test_a_full_disk_is_an_error_and_no_failed_row(tmp_path, size):
    folder = projects.make(tmp_path, [("lossy", "tail")])
    case = folder / "config/cases/lossy.yaml"
    case.write_text(case.read_text().replace("m: 16, n: 16, k: 60..68", "m: 256, n: 256, k: 60"))
    (folder / "small").mkdir()
    small_disk = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size={size} none small && exec "$@"', "sh"]
    if subprocess.run([*small_disk, "true"], cwd=folder, capture_output=True).returncode:
        pytest.skip("a small disk needs user namespaces")
    command = [*small_disk, sys.executable, "-m", "gemmrepro", "run", case]
    env = projects.environment(folder, TMPDIR=str(folder / "small"))
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert (done.returncode, "No space left" in done.stderr, "Traceback" in done.stderr) == (2, True, False)
    assert not list(folder.rglob("run.jsonl.xz"))


def test_a_second_command_waits_for_the_first_and_says_so(tmp_path):
    folder = projects.make(tmp_path, [("sound", "right")])
    start = partial(subprocess.Popen, cwd=folder, env=projects.environment(folder), stderr=subprocess.PIPE, text=True)
    commands = [start([*projects.SNAKEMAKE, "report"]) for _ in range(2)]
    said = [command.communicate()[1] for command in commands]
    assert [command.returncode for command in commands] == [0, 0], said
    assert sum("another snakemake command is running" in text for text in said) == 1
