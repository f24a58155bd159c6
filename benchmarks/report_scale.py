"""The report stage on 10 and on 100 cases, each in 10 environments: python benchmarks/report_scale.py [FOLDER]

The rows are invented, by the tests' builder, and keep no outputs. So this times the findings and the page, as
when every map of errors is cached. A new map costs one exact product for its case.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from gemmrepro.pipeline.results.schema import COMPARISONS, RESULTS, table, write_tables

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from rows import CUBLAS, DEFECT, case_of, environment, rows

CASE = {
    "version": 1,
    "title": "Two products differ",
    "problem": {"m": "1..32", "n": 64, "k": 64, "dtype": "bf16"},
    "implementations": {"ours": {"backend": "cublaslt"}, "theirs": {"backend": "cublas"}},
    "controls": {"no-workspace": {"ours": {"workspace": 0}}},
}
ENVIRONMENTS = [
    environment(toolkit, gpu) for gpu in ("NVIDIA H100", "NVIDIA H200", "NVIDIA A100") for toolkit in CUBLAS
]


def invent(row: dict) -> dict:
    wrong = row["implementation"] == "ours" and row["m"] % 5 == 0 and row["toolkit"] in ("12.6", "host")
    return DEFECT if wrong else {"mean_error": 0.03 + hash((row["m"], len(row["libraries"][0]["version"]))) % 97 / 1e4}


def stage(folder: Path, cases: int) -> None:
    files = [folder / "config/cases" / f"case-{index}.yaml" for index in range(cases)]
    files[0].parent.mkdir(parents=True, exist_ok=True)
    (folder / "config/config.yaml").write_text("version: 1\ntoolkits: [host]\n")
    for file in files:
        file.write_text(yaml.safe_dump(CASE))
        results, comparisons = rows(case_of(file.stem, **CASE), invent, ENVIRONMENTS[:10])
        write_tables(table(results, RESULTS), table(comparisons, COMPARISONS), folder / "cases" / file.stem)
    command = [sys.executable, "-m", "gemmrepro", "render-report", "report.html", "cases", *files]
    started, before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    wall, processor = time.perf_counter() - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    size = (folder / "report.html").stat().st_size
    print(f"{cases:5} {cases * len(results):8,} {processor:12.1f} {wall:7.1f} {size / 1e6:8.2f}")


if __name__ == "__main__":
    print("cases     rows  processor s  wall s  page MB")
    with tempfile.TemporaryDirectory() as scratch:
        for count in (10, 100):
            stage(Path(sys.argv[1] if sys.argv[1:] else scratch).absolute() / str(count), count)
