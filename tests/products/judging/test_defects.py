"""A faulty output is called a defect, with what went wrong and where."""

from dataclasses import replace

import numpy as np
import pytest
from products.judging.samples import draw, filled, operands, stored, without

from gemmrepro.products.judging.verdict import judge
from gemmrepro.products.operands import Operands
from gemmrepro.products.simulation.replay import replay


def defect(product, out, **options):
    found = judge(product, out, **options)
    assert found.verdict == "defect", found.cause
    return found


@pytest.mark.parametrize("k", [11528, 59976])
def test_ones_count_the_missing_terms_without_naming_them(k):
    found = defect(filled(1, 8, k, "fp16"), np.full((1, 8), k - 8, np.float32), search=False)
    assert found.cause.startswith(f"8 of the {k} terms are missing")
    assert "k" not in found.where
    assert (found.element.got, found.element.exact) == (k - 8, k)


@pytest.mark.parametrize(
    ("inputs", "low", "plan", "lost"),
    [
        ("fp16", 0, "hopper out=fp32", [4088, 4095]),
        ("fp32", 0, "fma out=fp32", [777, 777]),
        ("fp32", -1, "ada inputs=tf32 out=fp32", [0, 15]),
        ("bf16", -1, "hopper out=bf16", [1000, 1002]),
        ("bf16", -1, "ada split=4/64 partials=bf16 out=bf16", [2048, 3071]),
        ("fp16", 0, "hopper split=3/64 join=fp16 out=fp16", [1344, 1407]),
    ],
)
def test_lost_terms_are_named(inputs, low, plan, lost):
    product = operands(32, 96, 4096, inputs, low)
    out = replay(without(product, slice(lost[0], lost[1] + 1)), plan)
    assert defect(product, out, search=False).where["k"] == [lost]


def test_the_end_of_every_slice_is_named():
    product = operands(48, 48, 1024, "fp16")
    out = replay(without(product, np.arange(1024) % 256 >= 252), "hopper out=fp32")
    assert defect(product, out).where["k"] == [[end - 4, end - 1] for end in (256, 512, 768, 1024)]


def test_a_lost_tail_is_named_from_eight_elements():
    product = operands(1, 8, 11528, "fp16")
    assert defect(product, replay(without(product, slice(11520, None)), "hopper out=fp32")).where["k"] == [
        [11520, 11527]
    ]


def test_a_stage_repeated_in_one_tile_of_a_large_output():
    product = operands(700, 600, 128, "bf16")
    out = replay(product, "hopper out=fp32")
    out[320:336, 592:] += replay(Operands(product.a[320:336, 32:64], product.b[32:64, 592:]), "hopper out=fp32")
    found = defect(product, out)
    assert found.where == {"k": [[32, 63]], "rows": [[320, 335]], "columns": [[592, 599]]}
    assert "added twice" in found.cause


def test_small_periodic_faults_are_found_under_narrow_partial_sums():
    random = np.random.default_rng(0)
    a, b = random.random((1536, 2048)) < 0.5, random.integers(5, size=(2048, 8)) / 5 - 0.5
    product, plan = Operands(stored(a, "fp16"), stored(b, "fp16")), "hopper split=2/64 partials=fp16 out=fp16"
    hit = [row for row in range(1536) if row % 256 in (128, 129, 254, 255)]
    a[hit, random.integers(2048, size=len(hit))] ^= True
    found = defect(product, replay(replace(product, a=stored(a, "fp16")), plan))
    assert "row % 256 >= 128" in found.cause
    assert "line-factors" not in [why.code for why in found.reasons]
    assert [row for first, last in found.where["rows"] for row in range(first, last + 1)] == hit


def test_swapped_columns_are_named():
    product = operands(32, 64, 1024, "bf16", low=0)
    out = replay(product, "hopper out=bf16")
    out[:, [20, 21]] = out[:, [21, 20]]
    found = defect(product, out)
    assert "wrong place" in found.cause
    assert found.where["columns"] == [[20, 21]]


def test_a_stage_lost_in_half_a_tile_of_two_rows_stands_out_from_its_neighbours():
    product = operands(2, 1024, 3072, "bf16", low=0)
    out = replay(product, "hopper out=bf16")
    out[:, 40:48] = replay(without(product, slice(640, 704)), "hopper out=bf16")[:, 40:48]
    assert defect(product, out).where["columns"] == [[40, 47]]


def test_a_last_batch_left_zero():
    product = Operands(draw((4096, 8, 64), "fp16"), draw((4096, 64, 8), "fp16", 1))
    out = replay(product, "hopper out=fp16")
    out[-1] = 0
    found = defect(product, out)
    assert "never written" in found.cause
    assert found.where["batches"] == [[4095, 4095]]
    assert found.element.index[0] == 4095


def test_scattered_doubles():
    out = np.where(np.random.default_rng(0).random((256, 256)) < 0.01, 128, 64).astype(np.float16)
    assert "twice the right value" in defect(filled(256, 256, 256, "fp16", 0.5), out).cause


def test_strides_that_were_ignored():
    buffer, b = draw((128, 128), "fp16"), draw((64, 64), "fp16", 1)
    out = replay(Operands(buffer.ravel()[: 64 * 64].reshape(64, 64), b), "hopper out=fp16")
    assert "a was read as if it were dense and row-major" in defect(Operands(buffer[:64, :64], b), out).cause


@pytest.mark.parametrize("name", ["fp32", "bf16"])
def test_c_scaled_by_beta_twice(name):
    product = operands(24, 24, 256, name, c=draw((24, 24), name), beta=stored(0.5, "fp32"))
    out = replay(replace(product, beta=stored(0.25, "fp32")), f"fma out={name}")
    assert defect(product, out).cause.startswith("C is scaled by beta twice")


def test_a_bias_left_out():
    product = operands(16, 128, 4096, "bf16", bias=draw(128, "bf16"))
    assert defect(product, replay(replace(product, bias=None), "hopper out=bf16")).cause.startswith(
        "The bias is left out"
    )


@pytest.mark.parametrize("cast", ["fp16", "bf16"])
def test_fp32_inputs_cast_to_16_bits(cast):
    product = operands(16, 16, 512, "fp32")
    product.a[:] /= 2**12  # inside fp16's range its rounding is TF32's
    assert f"rounded to {cast}" in defect(product, replay(product, f"hopper inputs={cast} out=fp32")).cause


def test_a_cast_that_overflows():
    product = operands(8, 8, 64, "fp32")
    product.a[:] *= 1e6
    assert "cast of the inputs to fp16 overflowed" in defect(product, np.full((8, 8), np.nan, np.float32)).cause


def test_tf32_is_seen_in_four_elements():
    product = operands(2, 2, 10, "fp32")
    found = judge(product, replay(product, "ada inputs=tf32 out=fp32"))
    assert (found.verdict, found.narrow) == ("reduced-precision", ["tf32"])


def test_one_element_a_little_out_is_inconclusive_and_says_what_would_tell():
    product = operands(32, 32, 512, "bf16", low=0)
    out = replay(product, "hopper out=bf16")
    out.view(np.uint16)[3, 4] += 2
    found = judge(product, out)
    assert (found.verdict, found.element.index) == ("inconclusive", [3, 4])
    assert "would tell" in found.cause
