"""The torch backend's real worker, on the CPU."""

import itertools
import os
import subprocess
import sys

import pytest
from pipeline.backends.bench import backend, operands
from pipeline.backends.problems import BATCHES, BIASED, LAYOUTS, SCALED, SHAPES, plain
from pipeline.backends.torch_problems import CPU_CALLS, GPU_CALLS, skip_if_only_gpus_have

from gemmrepro.pipeline.backends.torch import CALLS_SOURCE
from gemmrepro.pipeline.runner.machine import probe

torch = pytest.importorskip("torch")

VARIANTS = SHAPES | LAYOUTS | BATCHES | SCALED | BIASED | {"bias-each-b": {"has_bias": True, "batch": 2}}


def on_cpu(**options):
    return backend("torch", device="cpu", **options)


@pytest.mark.parametrize(("dtype", "variant"), list(itertools.product(["fp64", "fp32", "bf16"], VARIANTS)))
def test_the_default_call_computes_the_whole_operation(bench, dtype, variant):
    bench.assert_exact(on_cpu(), plain(dtype, **VARIANTS[variant]))


@pytest.mark.parametrize("name", CPU_CALLS)
def test_each_call_computes_its_product(bench, name):
    skip_if_only_gpus_have(name)
    options, problem = CPU_CALLS[name]
    bench.assert_exact(on_cpu(**options), problem)


@pytest.mark.skipif(not probe(), reason="needs a GPU")
@pytest.mark.parametrize("name", GPU_CALLS)
def test_each_call_computes_its_product_on_the_gpu(gpu_bench, name):
    options, problem = GPU_CALLS[name]
    if "blocks" in name and probe().capability != "9.0":
        pytest.skip("these block scales need a Hopper GPU")
    gpu_bench.assert_exact(backend("torch", **options), problem)


@pytest.mark.parametrize(
    ("options", "problem", "reason"),
    [
        ({}, plain(activation="silu"), "takes no silu"),
        ({}, plain(activation="gelu"), "on this device, gelu-tanh"),
        ({}, plain(scale_a={}), "takes no scale_a per row"),
        ({}, plain("e4m3", "bf16", scale_a={}), "both scales per tensor, per row and column, or per block"),
        ({}, plain("e4m3", "bf16", block_a=(1, 32), block_b=(32, 1), scale_a={}, scale_b={}), "blocks of 128 k"),
        ({}, plain("bf16", b_dtype="uint4", block_b=(32, 1), scale_b={"dtype": "bf16"}, zero_b=7), "`zero_b: 8`"),
        ({}, plain("bf16", group_ends=(3, 64), groups_cut="k"), "a multiple of 16 bytes"),
        ({}, plain("e2m1", "bf16"), "not e2m1"),
    ],
)
def test_what_no_call_can_do_is_known_without_running(options, problem, reason):
    assert reason in backend("torch", **options).unsupported(problem)


@pytest.mark.parametrize(
    ("options", "problem", "steps"),
    [
        ({"float32_matmul_precision": "high"}, plain(), {"tf32"}),
        ({"float32_matmul_precision": "medium"}, plain(), {"tf32", "cast-inputs"}),
        ({"float32_matmul_precision": "medium", "reduced_precision_reduction": False}, plain("bf16"), set()),
        ({"env": {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}}, plain(), {"tf32"}),
        ({"env": {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}, "float32_matmul_precision": "highest"}, plain(), set()),
        ({}, GPU_CALLS["int4"][1], {"dequantised", "partials"}),
    ],
)
def test_what_the_settings_permit(options, problem, steps):
    assert backend("torch", **options).permitted(problem) == steps


def test_the_variable_that_asks_for_tf32_is_not_undone():
    code = "import torch_calls; torch_calls.set_flags('cpu'); print(torch_calls.torch.backends.cuda.matmul.allow_tf32)"
    env = os.environ | {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}
    done = subprocess.run(
        [sys.executable, "-B", "-c", code], cwd=CALLS_SOURCE.parent, env=env, capture_output=True, text=True
    )
    assert done.stdout == "True\n"


def test_the_reply_says_what_ran_and_where(bench):
    reply = bench.assert_exact(on_cpu(), plain())
    assert (reply["device"], reply["libraries"]) == ("cpu", {"torch": {"version": torch.__version__}})
    assert reply["time_ms"] > 0


def test_a_call_that_torch_declines_is_unsupported_in_its_own_words(bench):
    problem = plain("bf16", "fp32")
    reply, _ = bench.run(on_cpu(), problem, operands(problem))
    assert reply["status"] == "unsupported"
    assert "mm.dtype" in reply["reason"] or "out_dtype" in reply["reason"]


def test_no_flag_is_left_over_from_the_last_job(monkeypatch):
    monkeypatch.syspath_prepend(CALLS_SOURCE.parent)
    from torch_calls import set_flags

    def flags():
        names = [name for name in dir(torch._C) if name.startswith("_get_cublas_allow")]
        return {name: getattr(torch._C, name)() for name in names}

    defaults = flags()
    set_flags("cpu", **on_cpu(tf32=True, split_k=False, fp16_accumulation=True).flags())
    assert all(value != defaults[name] for name, value in flags().items())
    set_flags("cpu", **on_cpu().flags())
    assert flags() == defaults
