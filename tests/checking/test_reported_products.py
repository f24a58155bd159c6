"""Products from public tickets and from real libraries get their known answers, by the command and in Python."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from commandline import gemmrepro as run

import gemmrepro
from gemmrepro.core.files import load_tensors, save_tensors

SHARED = Path(__file__).parents[3] / "shared"
pytestmark = pytest.mark.skipif(not (SHARED / "tickets").is_dir(), reason="needs ../shared")

RIGHT, NARROW = "rounding", "reduced-precision"
# For each ticket: what the user has to say, the verdicts on its healthy and its faulty output, and words of the cause.
TICKETS = {
    "bf16_all_reduce": ({"allow": "partials"}, RIGHT, NARROW, "partial sums"),
    "block_scales_unpadded": ({}, RIGHT, "defect", "padded"),
    "complex_conjugated": ({}, RIGHT, "defect", "conjugated"),
    "einsum_tf32": ({}, "inconclusive", "inconclusive", "cast to fp32"),
    "grouped_leftover": ({}, RIGHT, RIGHT, "add up to only 68"),
    "int4_one_row_scales": ({"packing": "torch-int4"}, NARROW, "defect", ""),
    "lora_scaling": ({}, "inconclusive", "inconclusive", "`lora_A` and `lora_B` went unused"),
    "marlin_race": ({"packing": "gptq"}, NARROW, "defect", "384 to 511"),
    "relu_bias": ({"activation": "relu"}, RIGHT, "defect", "bias"),
    "scalar_scale_as_row": ({}, RIGHT, "defect", "wrong factor"),
    "skinny_wave32": ({}, RIGHT, "defect", "4096 to 6143"),
}


def ticket(name):
    return runpy.run_path(SHARED / f"tickets/{name}.py")["tensors"]()


@pytest.fixture
def answer(tmp_path):
    def by_both(tensors, **options):
        save_tensors(tmp_path / "ticket.safetensors", tensors)
        flags = [f"--{name}={value}" for name, value in options.items()]
        (printed,) = run("check", tmp_path / "ticket.safetensors", "--json", *flags).lines
        found = gemmrepro.check(
            **{name.lower() if len(name) == 1 else name: x for name, x in tensors.items()}, **options
        )
        assert (printed["verdict"], printed["permitted"]) == (found.verdict, found.permitted)
        return found

    return by_both


@pytest.mark.slow
@pytest.mark.parametrize("name", TICKETS)
def test_a_ticket(answer, name):
    options, *verdicts, words = TICKETS[name]
    healthy, faulty = (answer(tensors, **options) for tensors in ticket(name).values())
    assert [healthy.verdict, faulty.verdict] == verdicts and words in faulty.cause


@pytest.mark.slow
def test_the_einsum_is_tf32_once_its_advice_is_followed(answer):
    healthy, faulty = (answer(x | {"A": x["A"].T}, dtype="fp32") for x in ticket("einsum_tf32").values())
    assert (healthy.verdict, faulty.narrow) == (RIGHT, ["tf32"])


@pytest.mark.slow
def test_the_adapter_is_judged_once_its_term_is_given(answer):
    found = []
    for held in ticket("lora_scaling").values():
        x, down, up = (held[name].astype(np.float32) for name in ("x", "lora_A", "lora_B"))
        low_rank = (x @ down.T).astype(held["x"].dtype).astype(np.float32)
        term = ((low_rank @ up.T).astype(held["x"].dtype).astype(np.float32) * np.float32(32**0.5)).astype(
            held["x"].dtype
        )
        found.append(answer(held | {"c": term}, ignore="lora_A,lora_B", allow="bias"))
    assert [(each.verdict, each.permitted) for each in found] == [(NARROW, True), ("defect", False)]


@pytest.mark.slow
def test_idle_experts(answer):
    held = ticket("idle_experts").values()
    found = [answer({"a": x["dy"].T, "b": x["x"], "M_sizes": x["M_sizes"], "out": x["out"]}) for x in held]
    assert [each.verdict for each in found] == [RIGHT, "defect"]


@pytest.mark.slow
def test_int4_weights_that_were_viewed_as_bytes(answer):
    for held in ticket("int4_one_row_scales").values():
        found = answer(held | {"weight": held["weight"].view(np.uint8)}, packing="torch-int4")
        assert found.verdict == "inconclusive" and "int32" in found.cause


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "packing", "allow"),
    [
        ("bnb-fp4-nested.safetensors", "fp4", "dequantised"),
        ("bnb-fp4-nested.safetensors", "nf4", "dequantised"),
        ("compressed-nvfp4.pt", "compressed-tensors", "dequantised"),
        ("gptq-zero-of-0.npz", "gptq", "none"),
        ("modelopt-w4a4.safetensors", "fp4", "none"),
        ("nf4-gemv.safetensors", "nf4", "dequantised,products"),
    ],
)
def test_a_healthy_output_of_a_real_library(file, packing, allow):
    path = SHARED / "faults" / file
    assert run("check", path, "--packing", packing).status == 0
    gemmrepro.assert_correct(**load_tensors(path), packing=packing, allow=allow)
