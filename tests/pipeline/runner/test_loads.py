from contextlib import closing

import numpy as np

from gemmrepro.pipeline.results.loaded import Loaded
from gemmrepro.pipeline.runner.inputs import Tensors
from gemmrepro.pipeline.runner.jobs import Implementation, JobList
from gemmrepro.pipeline.runner.launch import Launch
from gemmrepro.pipeline.runner.program import Program
from gemmrepro.pipeline.runner.worker_pool import WorkerPool
from gemmrepro.products.call import Problem

DECLINING = """while read -r job; do echo '{"status": "unsupported", "reason": "no"}'; done"""


def test_a_cuda_workers_headers_and_libraries_are_its_code(tmp_path):
    (header := tmp_path / "tile.h").write_text("#define TILE 4")
    (scratch := tmp_path / "scratch").mkdir()
    launches = {"p": Launch(["sh", "-c", DECLINING], headers=[str(header)])}
    jobs = JobList("c", "", [], {"p": Program("cuda", "cuda")})
    tensors = Tensors.of(Problem(1, 1, 1, "fp32", "fp32"), dict.fromkeys("ab", np.ones((1, 1), np.float32)))
    with closing(WorkerPool(jobs, launches, scratch, 20)) as pool:
        pool.compute(Implementation("x", "x", "", "cuda", "p", {}, ""), tensors, 0)
        loaded = Loaded.of("run", pool.loads(), inherits=True, ran_elsewhere=False)
    assert loaded.is_unchanged() and any("libc" in path for path in loaded.files)
    header.write_text("#define TILE 8")
    assert not loaded.is_unchanged()
