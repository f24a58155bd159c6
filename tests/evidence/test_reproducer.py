import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from evidence_cases import CASE, contents, gemmrepro, project
from reproducer.cpu_runtime import compile_for_the_cpu

from gemmrepro.core.files import save_tensors
from gemmrepro.core.formats import FORMATS
from gemmrepro.evidence.reproducer.source import reproducer, write
from gemmrepro.evidence.reproducer.trial import CannotReproduce, Trial
from gemmrepro.pipeline.cases.case import case_from, load_case
from gemmrepro.pipeline.runner.host import find_cuda
from gemmrepro.pipeline.runner.inputs import Inputs
from gemmrepro.pipeline.runner.request import request
from gemmrepro.pipeline.toolkits.project import shipped
from gemmrepro.report.analysis.case_results import CaseResults

DUMP_CU = """
template <class T> void dump(const char* name, const void* data, gemmrepro::Operand x,
                             long batch, long rows, long columns) {
    FILE* file = fopen(name, "wb");
    for (long p = 0; data && p < batch; ++p)
        for (long i = 0; i < rows; ++i)
            for (long j = 0; j < columns; ++j)
                fwrite((const T*)data + p * x.batch_stride + i * x.row_stride + j * x.column_stride,
                       sizeof(T), 1, file);
    fprintf(file, "%ld %ld", x.row_stride, x.column_stride);
    fclose(file);
}
void launch(const gemmrepro::Call& call) {
    dump<repro::In>("a", call.a.data, call.a, call.batch, call.m, call.k);
    dump<repro::In>("b", call.b.data, call.b, call.b.batch_stride ? call.batch : 1, call.k, call.n);
    dump<repro::Out>("c", call.c, {0, call.m * call.n, call.n, 1}, call.batch, call.m, call.n);
    dump<repro::Out>("bias", call.bias, {0, 0, 0, 1}, 1, 1, call.n);
}
int main() { return 9; }
"""
DUMP_PY = """
import numpy, torch
def matmul(a, b, out, **others):
    for name, x in dict(a=a, b=b, **others).items():
        if isinstance(x, torch.Tensor):
            data, strides = x.contiguous().view(torch.uint8).numpy().tobytes(), x.stride()
        elif isinstance(x, numpy.ndarray):
            data, strides = x.tobytes(), [stride // x.itemsize for stride in x.strides]
        else:
            continue
        open(name, "wb").write(data + b"%d %d" % (0, *strides)[-2:])
"""
TORCH = "reference: {backend: torch, device: cpu}"
SMALL = "problem: {m: 5, n: 6, k: 8"
DATA = {
    "drawn": "problem: {m: 70, n: 90, k: 80, dtype: %s}\na: {uniform: [-0.3, 7], skip: 5}\nb: {normal: [0.1, 0.01]}",
    "glibc": SMALL + ", dtype: %s, sparsity: 40}\na: {uniform: [0, 3], generator: glibc, seed: 7}\n"
    "b: {choice: [-0.3, 0.1], generator: glibc, skip: 99, layout: column}",
    "views": SMALL + ", dtype: %s, batch: 3, sparsity: '2:4', beta: 2}\nbias: {constant: 0.3}\nc: {integers: [-9, 9]}\n"
    "a: {integers: [1, 50], layout: column, stride: 7, offset: 3}\nb: {stride: 16}",
    "given": "problem: {m: 2, n: 3, k: 2, dtype: %s}\na: {file: t/x.safetensors, tensor: a}\n"
    "b: {values: [[1, 0.1, 3], [4, 5, 6]], layout: column}",
    "weight": SMALL + ", dtype: %s, batch: 2, shared_b: true}\nb: {file: t/x.safetensors, tensor: b}",
}


def with_no_runs(case):
    return CaseResults.of_rows(case, [], [])


def dumping(data, dtype, implementation):
    """The reproducer of a case that only writes out its operands, and the bytes that the runner would hand it."""
    Path("case/t").mkdir(parents=True)
    Path("case/t/dump.cu").write_text(DUMP_CU)
    Path("case/t/dump.py").write_text(DUMP_PY)
    given = {"a": np.arange(4).reshape(2, 2), "b": np.arange(48).reshape(8, 6)}
    save_tensors(Path("case/t/x.safetensors"), {name: x.astype(FORMATS[dtype]) for name, x in given.items()})
    resized = {"m": 4, "n": 9} if data == "views" else {}
    document = {"version": 1, "title": "t", "implementations": {"it": implementation | resized}}
    case = case_from(document | yaml.safe_load(DATA[data] % dtype), Path("case/t.yaml"))
    series, point = next(case.jobs.points())
    made = write(case, Trial(series, point, series.implementations, crash=True))
    Path(made.name).write_text(made.text)

    problem = series.problem_at(point, series.implementations[0])
    tensors = Inputs(Path("case")).of(series, point, series.implementations[0])
    sent = request(problem, tensors, Path()) | {"c.row_stride": str(problem.n)}
    strides = {x: f"{sent.get(f'{x}.row_stride', 0)} {sent.get(f'{x}.column_stride', 1)}" for x in series.recipes}
    return {name: tensors[name].array.tobytes() + strides[name].encode() for name in series.recipes}


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize(
    ("data", "dtype"),
    [("drawn", "bf16"), ("drawn", "fp64"), ("glibc", "fp16"), ("views", "int8"), ("given", "fp32"), ("weight", "e4m3")],
)
def test_a_cuda_reproducer_makes_the_runners_bytes(data, dtype):
    if (narrow := dtype in ("bf16", "fp16", "e4m3")) and not find_cuda():
        pytest.skip("needs CUDA's headers")
    expected = dumping(data, dtype, {"backend": "cuda", "file": "t/dump.cu"})
    compile_for_the_cpu(Path("repro.cu"), find_cuda().compiler.includes if narrow else [])
    subprocess.run(["./repro"], check=True)
    assert {name: Path(name).read_bytes() for name in expected} == expected


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize(
    ("data", "dtype"),
    [("drawn", "bf16"), ("drawn", "e5m2"), ("glibc", "fp16"), ("views", "int8"), ("given", "fp32"), ("weight", "bf16")],
)
def test_a_python_reproducer_makes_the_runners_bytes(data, dtype, framework):
    pytest.importorskip("torch")
    expected = dumping(data, dtype, {"backend": "python", "file": "t/dump.py", "framework": framework, "device": "cpu"})
    assert status_of(Path("repro.py").read_text()) == 0
    assert {name: Path(name).read_bytes() for name in expected} == expected


def status_of(source):
    with pytest.raises(SystemExit) as ended:
        exec(source, {"__name__": "__main__"})
    return ended.value.code


def test_it_fails_while_the_fault_is_there_and_needs_no_gemmrepro():
    gemmrepro("evidence", project(Path()), "-o", ".")
    source = contents("tail.zip")["repro.py"].decode()
    assert "gemmrepro" not in source
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.returncode == 1 and "got" in done.stdout and "expected" in done.stdout
    assert status_of(source.replace("// 16 * 16", "")) == 0


@pytest.mark.slow
def test_a_difference_with_no_fault_fails_until_both_sides_agree(capsys):
    pytest.importorskip("torch")
    text = CASE.replace("drops_tail}", "right, n: 24}").replace(
        "symptom: {between: [mine, reference], at: {k: 40}}", ""
    )
    text = text.replace("reference: {backend: python, framework: numpy, file: kernels.py, function: right}", TORCH)
    gemmrepro("evidence", project(Path(), text), "-o", ".")
    source = contents("tail.zip")["repro.py"].decode()
    assert status_of(source) == 1 and "elements differ" in capsys.readouterr().out
    assert status_of(source.replace("torch.matmul(a, b)", "torch.matmul(a.double(), b.double()).float()")) == 0


@pytest.mark.parametrize(
    ("name", "file", "call"),
    [
        ("small-m-bf16", "repro.cu", "cublasGemmEx("),
        ("simt-fp32", "repro.cu", "cutlass::gemm::device::Gemm<"),
        ("padded-linear", "repro.py", "torch.nn.functional.linear("),
    ],
)
def test_a_ticket_that_ran_nowhere_still_gets_one_for_its_own_point(name, file, call):
    made = reproducer(with_no_runs(load_case(shipped() / f"config/cases/{name}.yaml")))
    assert made.name == file and call in made.text and "not seen in the case's runs" in made.text


def test_the_sparse_rewrite_is_held_whole_without_what_only_its_worker_needs():
    case = load_case(shipped() / "config/cases/sparse-50.yaml")
    series, point = next(case.jobs.points())
    text = write(case, Trial(series, point, series.implementations[:1], crash=True)).text
    assert "void expand_faulty(" in text and "void join_slices(" in text and "job.algorithm" not in text
    assert "Our own version of Flash-LLM's kernel" in text


def test_hostile_text_stays_in_one_comment():
    hostile = "x\\\n#error */ ??/\r\u2028 coding: utf-7"
    jobs = {"one": {"backend": "cublas", "label": hostile}, "other": {"backend": "cublaslt"}}
    document = {"version": 1, "title": hostile, "problem": {"m": 1, "n": 1, "k": 1, "dtype": "fp32"}}
    text = reproducer(with_no_runs(case_from(document | {"implementations": jobs}, Path("t.yaml")))).text
    lines = [line for line in text.splitlines() if "#error" in line]
    assert len(lines) == 2 and all(line.startswith("// ") and "\\" not in line and "??" not in line for line in lines)


def test_it_says_so_where_one_file_cannot_hold_both_sides():
    jobs = {"one": {"backend": "cublas"}, "other": {"backend": "torch"}}
    document = {"version": 1, "title": "t", "problem": {"m": 1, "n": 1, "k": 1, "dtype": "fp32"}}
    with pytest.raises(CannotReproduce, match="one file cannot run `cublas` beside `torch`"):
        reproducer(with_no_runs(case_from(document | {"implementations": jobs}, Path("t.yaml"))))


def crashing(implementation):
    document = {"version": 1, "title": "t", "problem": {"m": 1, "n": 1, "k": 1, "dtype": "fp32"}}
    document |= {"implementations": {"it": implementation}, "symptom": {"of": "it", "crash": True}}
    return reproducer(with_no_runs(case_from(document, Path("t.yaml"))))


@pytest.mark.parametrize(
    ("kernel", "status"),
    [
        ("def matmul(a, b): raise RuntimeError", 1),
        ("def matmul(a, b): return a @ b", 0),
        ("def matmul(a, b): import absent", 2),
        ("raise RuntimeError\ndef matmul(a, b): pass", 2),
    ],
)
def test_only_an_error_in_the_call_is_the_tickets_crash(kernel, status):
    Path("k.py").write_text(kernel)
    made = crashing({"backend": "python", "framework": "numpy", "file": "k.py"})
    assert subprocess.run([sys.executable, "-c", made.text], capture_output=True).returncode == status
    assert made.needs == ["Python", "numpy", "what the kernel imports"]


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_an_error_in_a_cuda_call_is_the_tickets_crash():
    Path("k.cu").write_text('void launch(const gemmrepro::Call&) { throw std::runtime_error("it failed"); }')
    Path("repro.cu").write_text(crashing({"backend": "cuda", "file": "k.cu"}).text)
    compile_for_the_cpu(Path("repro.cu"))
    assert subprocess.run(["./repro"], capture_output=True).returncode == 1


def test_a_kernel_that_ran_from_ptx_is_built_as_ptx():
    builds = [crashing({"backend": "cutlass", "ptx": ptx}).commands[0] for ptx in (True, False)]
    assert ["code=compute_" in build for build in builds] == [True, False]


def test_a_setting_that_was_kept_private_is_counted_and_not_set():
    made = crashing({"backend": "cublas", "env": {"WITHHELD_1": "withheld-1", "NVIDIA_TF32_OVERRIDE": "0"}})
    assert made.commands[-1] == "NVIDIA_TF32_OVERRIDE=0 ./repro"
    assert "had 1 setting that is not published" in " ".join(made.text.replace("//", "").split())
