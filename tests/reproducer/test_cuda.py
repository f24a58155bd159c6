"""Each kind of CUDA reproducer. With TEST_TOOLKIT=12.4 they are compiled, and on a GPU they are also run.

They stand apart from tests/evidence, which hides the GPU and the cached toolkits.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml
from pipeline.backends.bench import Bench
from reproducer.cpu_runtime import compile_for_the_cpu

from gemmrepro.core.files import save_tensors
from gemmrepro.core.formats import FORMATS
from gemmrepro.evidence.reproducer.source import write
from gemmrepro.evidence.reproducer.trial import CannotReproduce, Limit, Trial
from gemmrepro.pipeline.cases.case import case_from
from gemmrepro.pipeline.runner import host
from gemmrepro.pipeline.runner.inputs import Inputs
from gemmrepro.pipeline.runner.machine import probe
from gemmrepro.pipeline.toolkits import folders
from gemmrepro.pipeline.toolkits.config import Config
from gemmrepro.pipeline.toolkits.project import Project, shipped
from gemmrepro.products.exact import exact

MACHINE = probe()
USER_CODE = Path(__file__).parents[1] / "pipeline/backends/user_code"

# Its implementation; and what it adds to a problem of 132 x 144 x 640, whose `b` is column-major.
KINDS = {
    "cublas": ("{backend: cublas, math: tensor-op, workspace: 0}", "problem: {dtype: bf16, batch: 2, beta: 2}\nc: {}"),
    "cublaslt": ("{backend: cublaslt, order: row}", "problem: {dtype: fp16, out_dtype: fp32}"),
    "cublaslt-forced": (
        "{backend: cublaslt, algorithm: 21, split_k: 3, reduction: output-type}",
        "problem: {dtype: fp16}\nrepeats: 2",
    ),
    "cublaslt-fused": (
        "{backend: cublaslt, heuristic: true}",
        "problem: {dtype: e4m3, scale_a: 0.3, activation: gelu-tanh}\nbias: {}",
    ),
    "cublaslt-blocks": (
        "{backend: cublaslt, heuristic: true}",
        "problem: {dtype: e4m3, block_a: [1, 128], block_b: [128, 128]}\nscale_a: {}\nscale_b: {}",
    ),
    "cusparse": ("{backend: cusparse, algorithm: 3}", "problem: {dtype: fp32, batch: 2, sparsity: 70}"),
    "tiled-sparse": ("{backend: tiled-sparse, split_k: 2, m: 140}", "problem: {dtype: fp16, sparsity: 80}"),
    "cutlass": ("{backend: cutlass, split_k: 4, alignment: 1}", "problem: {dtype: fp32}\nbias: {}"),
    "cutlass-hopper": ("{backend: cutlass, arch: sm90}", "problem: {dtype: bf16, activation: silu}\nbias: {}\nc: {}"),
    "hopper-only": ("{backend: cuda, file: hopper_only.cu}", "problem: {dtype: fp32, n: 100}"),
    "every-operand": (
        "{backend: cuda, file: every_operand.cu}",
        """
problem: {dtype: fp32, b_dtype: uint4, batch: 2, block_b: [96, 2], shift_a: 0.1, alpha: 0.3, activation: relu}
scale_a: {per: row}
scale_b: {}
zero_b: {dtype: uint8, per: column}
shift_b: {stacked: false}
c: {per: row}
bias: {dtype: int32}
scale_out: {per: column}
""",
    ),
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class AgainstTheExactProduct(Trial):
    """Narrow outputs are near 8 in size, and their sums may be narrow too."""

    def limit(self):
        tolerance = 1e-4 if self.series.problem.dtype == "fp32" else 0.05
        return Limit(tolerance, tolerance, [(self.series.problem.batch or 1) - 1, 131, 99])


class Example:
    """A case of one point, with its reproducer in the working folder."""

    def __init__(self, implementation, more):
        document = {"version": 1, "title": "t", "b": {"layout": "column"}} | yaml.safe_load(more)
        document["problem"] = {"m": 132, "n": 144, "k": 640} | document["problem"]
        document["implementations"] = {"it": yaml.safe_load(implementation)}
        case = case_from(document, USER_CODE / "t.yaml")
        series, point = next(case.jobs.points())
        (job,) = series.implementations
        self.backend, self.problem = case.backends[""]["it", ""], series.problem_at(point, job)
        self.tensors = Inputs(USER_CODE).of(series, point, job)
        self.made = write(case, AgainstTheExactProduct(series, point, [job]))
        # It also keeps its output, so that the test can compare every bit.
        keep = (
            'FILE* kept = fopen("kept", "wb");\n'
            "fwrite(got.data(), sizeof(Out), got.size(), kept);\nfclose(kept);\nlong wrong = 0;"
        )
        Path("repro.cu").write_text(self.made.text.replace("long wrong = 0;", keep))

    def build(self, nvcc_folder, flags, cutlass, path=()):
        """By its own command."""
        env = {"PATH": os.pathsep.join(map(str, [*path, nvcc_folder, os.environ["PATH"]]))}
        env |= {"NVCC_APPEND_FLAGS": " ".join(flags), "CUTLASS_PATH": str(cutlass)}
        done = subprocess.run(self.made.commands[0], shell=True, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def assert_it_passes_and_knows_the_exact_product(self, env=None):
        done = subprocess.run(["./repro"], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
        index, expected = re.search(r"out\[(.+)\]: got .+, expected (.+)", done.stdout).groups()
        product = exact(self.tensors.call().operands())
        assert float(expected) == pytest.approx(product[tuple(map(int, index.split(",")))], rel=1e-8)


@pytest.mark.skipif("TEST_TOOLKIT" not in os.environ, reason="set TEST_TOOLKIT to a locked toolkit, such as 12.4")
@pytest.mark.parametrize("kind", KINDS)
def test_it_compiles(kind, tmp_path):
    lock = Project(shipped(), Config()).lock(os.environ["TEST_TOOLKIT"])
    prefix = folders.toolkit(lock)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 9.0\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    libraries = prefix / folders.TARGET / "lib"
    flags = ["-ccbin=x86_64-conda-linux-gnu-g++", f"-L{libraries}", f"-Xlinker=-rpath-link={libraries}"]
    Example(*KINDS[kind]).build(prefix / "bin", flags, folders.cutlass(lock.cutlass), [tmp_path])
    assert Path("repro").is_file()


@pytest.mark.skipif(not MACHINE or MACHINE.capability != "9.0", reason="needs a Hopper GPU")
@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_the_workers_bits(kind, tmp_path):
    example, compiler = Example(*KINDS[kind]), host.find_cuda().compiler
    for library, file in compiler.files.items():  # pip's packages lack the names that -l looks for
        (tmp_path / f"lib{library}.so").symlink_to(next(f / file for f in compiler.folders if (f / file).exists()))
    flags = [f"-I{folder}" for folder in compiler.includes] + [f"-L{tmp_path}"]
    flags += [f"-Xlinker=-rpath-link={folder}" for folder in compiler.folders]
    example.build(Path(compiler.nvcc[0]).parent, flags, host.find_cutlass())
    libraries = [*map(str, compiler.folders), os.environ.get("LD_LIBRARY_PATH", "")]
    example.assert_it_passes_and_knows_the_exact_product(os.environ | {"LD_LIBRARY_PATH": ":".join(libraries)})

    bench = Bench(tmp_path, MACHINE)
    arrays = {name: tensor.array for name, tensor in example.tensors.items()}
    reply, out = bench.run(example.backend, example.problem, arrays)
    bench.close()
    assert reply["status"] == "ok", reply
    np.testing.assert_array_equal(np.fromfile("kept", np.uint8), out.view(np.uint8).reshape(-1))


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_a_users_file_gets_every_operand_and_is_held_to_the_whole_operation():
    example = Example(*KINDS["every-operand"])
    compile_for_the_cpu(Path("repro.cu"))
    example.assert_it_passes_and_knows_the_exact_product()


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_four_bit_weights_and_their_scales_are_read_from_a_file(tmp_path):
    random, file = np.random.default_rng(0), tmp_path / "weights.safetensors"
    weights, scales = random.integers(-8, 8, (144, 640)), random.random((144, 5), np.float32)
    save_tensors(file, {"b": weights.astype(FORMATS["int4"]), "scales": scales})
    more = f"""
    problem: {{dtype: fp32, b_dtype: int4}}
    b: {{file: {file}, tensor: b, transposed: true}}
    scale_b: {{file: {file}, tensor: scales, transposed: true}}
    """
    example = Example("{backend: cuda, file: every_operand.cu}", more)
    Path("repro.cu").write_text(re.sub(r'"case/.+?"', f'"{file}"', Path("repro.cu").read_text()))
    compile_for_the_cpu(Path("repro.cu"))
    example.assert_it_passes_and_knows_the_exact_product()


@pytest.mark.parametrize(
    ("more", "obstacle"),
    [
        ("problem: {dtype: complex64}", "tensors in complex64"),
        ("problem: {dtype: e4m3, block_a: [1, 32]}\nscale_a: {dtype: e8m0}", "tensors in e8m0"),
        ("problem: {dtype: fp32, group_ends: [8, 132]}", "grouped products"),
        ("problem: {dtype: fp32, n: 200, activation: silu-mul}", "silu-mul"),
    ],
)
def test_it_says_what_it_cannot_make(more, obstacle):
    with pytest.raises(CannotReproduce, match=obstacle):
        Example("{backend: cuda, file: every_operand.cu}", more)
