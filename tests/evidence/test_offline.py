import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import standin
from evidence_cases import CASE, contents, edited_run, gemmrepro, project, rezip

from gemmrepro.evidence.archive import members
from gemmrepro.pipeline.results.schema import RESULTS, read_table
from gemmrepro.pipeline.toolkits.project import shipped

RUN = "runs/cpu/host/tail/run.jsonl.xz"
MODEL = "{backend: model, plan: fma out=fp32}"


@pytest.fixture(scope="module")
def far(tmp_path_factory):
    """Runs a pack under a Python that has NumPy and ml_dtypes, and nothing else."""
    site = tmp_path_factory.mktemp("site")
    for name in ("numpy", "ml_dtypes"):
        for folder in Path(find_spec(name).origin).parents[1].glob(f"{name}*"):
            (site / folder.name).symlink_to(folder)

    def run(pack, *options, env=()):
        (folder := Path("far")).mkdir(exist_ok=True)
        command = [sys.executable, "-S", Path(pack).absolute(), *options]
        env = os.environ | {"PYTHONPATH": str(site)} | dict(env)
        return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)

    return run


@pytest.fixture(scope="module")
def returned(tmp_path_factory, far):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("returned"))
        project(folder)
        assert gemmrepro("pack")[0] == 0
        done = far("results/pack.zip")
    assert done.returncode == 0, done.stderr
    return folder / "far/pack-runs.zip"


def files():
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path().rglob("*") if path.is_file()}


def test_importing_twice_changes_nothing(returned):
    project(Path())
    assert gemmrepro("import", returned) == (0, "Imported 1 runs; 0 were here already.\n")
    before = files()
    assert Path("results", RUN) in before
    assert gemmrepro("import", returned) == (0, "Imported 0 runs; 1 were here already.\n")
    assert files() == before


@pytest.mark.slow
def test_an_imported_run_survives_the_workflow_that_could_make_it_again(returned):
    project(Path())
    shutil.copytree(shipped() / "profiles", "profiles")
    shutil.copy(shipped() / "Snakefile", "Snakefile")
    gemmrepro("import", returned)
    subprocess.run([sys.executable, "-m", "snakemake", "--cores", "1", "report", "evidence"], check=True)
    assert Path("results", RUN).read_bytes() == contents(returned)[RUN]
    rows = read_table(Path("results/results.parquet"), RESULTS).to_pylist()
    assert [(row["implementation"], row["k"]) for row in rows if row["verdict"] == "defect"] == [("mine", 40)]
    assert gemmrepro("verify", "results/evidence/tail.zip")[0] == 0
    assert gemmrepro("import", "results/evidence/tail.zip")[1].endswith("0 runs; 1 were here already.\n")


def test_a_conflict_is_reported_and_nothing_is_written(returned):
    gemmrepro("run", project(Path()), "-o", "results")
    before = files()
    status, output = gemmrepro("import", returned)
    assert status == 2 and "runs/cpu/host/tail: there is another run already" in output
    assert files() == before


def test_a_colleagues_results_folder_is_taken():
    gemmrepro("run", project(Path()), "-o", "theirs/results")
    assert gemmrepro("import", "theirs")[0] == 0
    assert Path("results", RUN).read_bytes() == Path("theirs/results", RUN).read_bytes()
    assert members(Path("results/outputs")) == members(Path("theirs/results/outputs")) != []


@pytest.mark.parametrize(
    "edit",
    [
        lambda lines: lines[0].update(version=4),
        lambda lines: lines[0].update(toolkit="../elsewhere"),
        lambda lines: lines[1]["results"][0].update(output=7),
        lambda lines: lines[1]["results"][0].update(algorithm={"split_k": "many"}),
        lambda lines: lines[1]["outputs"][0].update(inputs_sha256="0" * 64),
        lambda lines: lines[1]["outputs"][0].update(shape=[20, 12]),
    ],
)
def test_one_bad_source_stops_the_whole_import(returned, edit):
    project(Path())
    good = contents(returned)
    bad = rezip("bad.zip", good | {RUN: edited_run(good[RUN], edit)})
    status, output = gemmrepro("import", returned, bad)
    assert status == 2 and "Nothing was imported" in output
    assert gemmrepro("import", bad)[0] == 2
    assert not Path("results").exists()


@pytest.mark.slow
def test_a_pack_carries_files_from_outside_resumes_and_keeps_to_a_size(far):
    np.save("weight.npy", np.random.default_rng(0).normal(size=(40, 2000)).astype(np.float32))
    own = CASE.replace("n: 20, k: [32, 40]", "n: 2000, k: 40") + "b: {file: ../../weight.npy}\n"
    project(Path())
    project(Path(), own.replace("mine, reference", "mine, fma").replace("  reference:", f"  fma: {MODEL}\n#"), "own")
    gemmrepro("pack", "-o", "jobs.zip")
    Path("weight.npy").rename("hidden.npy")
    gpu = standin.gpu(Path())
    assert far("jobs.zip", env=gpu).returncode == 0
    whole = contents("far/jobs-runs.zip")

    next(Path("far").glob("*/results/runs/*/host/tail/*")).unlink()
    again = far("jobs.zip", "--max-mib", "0.15", env=gpu)
    assert "tail under host" in again.stdout and "own under host" not in again.stdout
    assert Path("far/jobs-runs.zip").stat().st_size < 0.15 * 2**20 < sum(map(len, whole.values()))
    assert "1 outputs had no plan and no room" in again.stdout
    assert any(name.endswith(".plan") for name in contents("far/jobs-runs.zip"))

    Path("hidden.npy").rename("weight.npy")
    assert gemmrepro("import", "far/jobs-runs.zip") == (0, "Imported 2 runs; 0 were here already.\n")
    assert len(list(Path("results/runs").glob("stand-in-gpu-*/host/*"))) == 2


def test_a_pack_says_why_nothing_can_run(far):
    project(Path(), CASE.split("implementations")[0] + "implementations: {cublas: {backend: cublas}}")
    gemmrepro("pack")
    done = far("results/pack.zip")
    assert done.returncode == 2 and "nothing in this pack can run here" in done.stderr
