"""Times the first `make report` with no GPU, in a fresh clone of each commit in turn.

    python benchmarks/first_report.py c9f99b8 HEAD

Run it on an idle machine. Each clone gets its own virtual environment and its own empty caches, apart from pip's.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq

ROOT = Path(__file__).parents[1]


def seconds(command: list[str], clone: Path) -> float:
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "", "MPLCONFIGDIR": str(clone / ".matplotlib")}
    started = time.perf_counter()
    subprocess.run(command, cwd=clone, env=variables, check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commits", nargs="+")
    print("commit      install s  workflow s  total s     rows")
    for commit in parser.parse_args().commits:
        with tempfile.TemporaryDirectory() as scratch:
            clone = Path(scratch)
            subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
            subprocess.run(["git", "checkout", "--quiet", commit], cwd=clone, check=True)
            install, workflow = seconds(["make", ".venv/.installed"], clone), seconds(["make", "report"], clone)
            rows = pq.ParquetFile(clone / "results/results.parquet").metadata.num_rows
            print(f"{commit:10} {install:10.0f} {workflow:11.0f} {install + workflow:8.0f} {rows:8,}", flush=True)


if __name__ == "__main__":
    main()
