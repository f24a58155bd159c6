import copy
import json

import pytest
from pipeline.backends.bench import ADAPTER, backend
from pipeline.backends.problems import ROW, plain
from pydantic import ValidationError

from gemmrepro.core.formats import FORMATS
from gemmrepro.pipeline.backends import BACKENDS

STOCK = ["cublas", "cublaslt", "cutlass", "torch", "cusparse", "tiled-sparse"]


def test_every_option_is_described_in_the_schema():
    definitions = ADAPTER.json_schema()["$defs"]
    for model in BACKENDS.values():
        properties = definitions[model.__name__]["properties"]
        assert [name for name, field in properties.items() if "description" not in field] == ["backend"]


@pytest.mark.parametrize("name", STOCK)
def test_any_formats_give_a_program_or_a_reason(name):
    options = backend(name)
    problems = [plain(dtype, out_dtype) for dtype in FORMATS for out_dtype in FORMATS]
    assert all(options.program(problem).files or options.unsupported(problem) for problem in problems)
    assert options.unsupported(plain("fp16")) is None
    assert options.unsupported(plain("fp64", "int8"))


def test_options_are_read_as_people_write_them():
    assert backend("cublaslt", workspace="1 MiB").request()["workspace"] == "1048576"
    assert backend("cublas", accumulator="Float16").accumulator == "fp16"
    assert {backend("cutlass", arch=arch).arch for arch in (80, "Sm80", "sm_80")} == {"sm80"}
    assert (
        backend("cublaslt", tile="64x64", stages="32x6").request() == backend("cublaslt", tile=15, stages=12).request()
    )


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("cublas", {"workspace": "1 TB"}, "less than"),
        ("cublaslt", {"tile": "63x64"}, "one of 8x8"),
        ("cublaslt", {"reduction": "in-place"}, "needs `split_k`"),
        ("cutlass", {"arch": "sm80; int x"}, "should be 'sm50'"),
        ("cutlass", {"block": [64, 64, 32], "warp": [48, 32, 32]}, "divides"),
        ("cutlass", {"split_k": 2, "reduction": "serial", "epilogue": "nothing"}, "drop all slices"),
        ("torch", {"split_k": False, "blas": "cublas"}, "only through cuBLASLt"),
        ("cuda", {"file": "absent.cu"}, "there is no file"),
        ("cuda", {"file": __file__, "defines": {"A\n#include <x>": 1}}, "should match pattern"),
        ("python", {"file": __file__, "function": "f\tm=1"}, "should match pattern"),
    ],
)
def test_a_mistake_is_named(name, options, message):
    with pytest.raises(ValidationError, match=message):
        backend(name, **options)


def test_a_users_file_is_found_beside_the_case_and_shared_without_its_folder(tmp_path):
    (tmp_path / "mine.py").write_bytes(b"\xef\xbb\xbfx = 1\r\n")
    for spelling in ("mine.py", str(tmp_path / "mine.py")):
        options = copy.deepcopy(backend("python", tmp_path, file=spelling, permitted=["tf32"]))
        assert options.file == tmp_path / "mine.py"
        assert options.program(plain()).files["user_code.py"] == "x = 1\n"
        dumped = options.model_dump(mode="json")
        assert str(tmp_path) not in json.dumps(dumped)
        assert ADAPTER.validate_python(dumped, context={"folder": tmp_path}) == options


def test_run_time_options_share_an_executable():
    def key(**options):
        return backend("cutlass", **options).program(plain()).key

    assert key() == key(split_k=8) == key(split_k=2, reduction="serial")
    assert key() != key(swizzle=4)


def test_the_sparse_kernel_always_says_that_it_is_our_own_version():
    for options in ({}, {"staging": "faulty"}, {"label": "mine"}):
        assert "Our own version" in backend("tiled-sparse", **options).note()


@pytest.mark.parametrize(
    ("name", "options", "problem", "reason"),
    [
        ("cublas", {}, plain(has_bias=True), "takes no bias"),
        ("cublas", {"accumulator": "fp16"}, plain("bf16"), "needs fp16"),
        ("cublas", {"dirty_workspace": True}, plain(), "set `workspace`"),
        ("cublaslt", {}, plain("int8", "int32", alpha=0.5), "whole alpha"),
        ("cublaslt", {}, plain("e4m3", "bf16", scale_out=2.0), "takes no scale_out"),
        ("cutlass", {"epilogue": "nothing"}, plain(has_bias=True), "takes no bias"),
        ("cutlass", {}, plain("int8", "int32", b=ROW), "column-major `b`"),
        ("torch", {"call": "matmul"}, plain(alpha=2.0), "takes no alpha"),
        ("torch", {"call": "linear"}, plain(batch=2), "one weight"),
        ("tiled-sparse", {}, plain("fp16", batch=2), "takes no batch"),
    ],
)
def test_a_part_of_the_operation_is_never_dropped_in_silence(name, options, problem, reason):
    assert reason in backend(name, **options).unsupported(problem)


@pytest.mark.parametrize(
    ("name", "options", "problem", "steps"),
    [
        ("cublas", {}, plain(), set()),
        ("cublas", {"math": "tf32"}, plain(), {"tf32"}),
        ("cublas", {"math": "tf32", "env": {"NVIDIA_TF32_OVERRIDE": 0}}, plain(), set()),
        ("cublas", {}, plain("bf16"), {"partials"}),
        ("cublas", {"reduced_precision_reduction": False}, plain("bf16"), set()),
        ("cublas", {"accumulator": "fp16"}, plain("fp16"), {"accumulator", "partials"}),
        ("cublaslt", {}, plain("bf16", has_bias=True), {"partials", "bias"}),
        ("cublaslt", {"allowed_reductions": ["compute-type"]}, plain("bf16"), set()),
        ("cublaslt", {"split_k": 4}, plain("bf16"), set()),
        ("cublaslt", {"split_k": 4, "reduction": "in-place"}, plain("bf16"), {"partials"}),
        ("cublaslt", {}, plain("e4m3", "fp32"), {"fp8-accumulator"}),
        ("cutlass", {"op": "tensor-op"}, plain(), {"tf32"}),
        ("cutlass", {"split_k": 4}, plain("bf16"), set()),
        ("cutlass", {"split_k": 4, "reduction": "serial"}, plain("bf16"), {"partials"}),
        ("torch", {}, plain("fp16"), {"partials"}),
        ("torch", {"split_k": False}, plain("fp16"), set()),
        ("torch", {"device": "cpu"}, plain("fp16"), None),
        ("torch", {"env": {"CUBLAS_EMULATE_SINGLE_PRECISION": "1"}}, plain(), {"split-inputs"}),
        ("torch", {"env": {"CUBLAS_EMULATE_DOUBLE_PRECISION": "1"}}, plain("fp64"), None),
        ("python", {"file": __file__}, plain(), None),
        ("python", {"file": __file__, "permitted": []}, plain(), set()),
    ],
)
def test_settings_permit_only_their_own_narrow_steps(name, options, problem, steps):
    assert backend(name, **options).permitted(problem) == steps
