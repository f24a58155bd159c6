from dataclasses import replace

import numpy as np
import pytest
from products.simulation.samples import FORMS, operands, piece_of, same, stored

from gemmrepro.core.formats import bits_differ
from gemmrepro.products.product import Product
from gemmrepro.products.simulation.description import narrow_steps
from gemmrepro.products.simulation.plan import MOST_CHARACTERS, parse
from gemmrepro.products.simulation.replay import replay, replay_piece
from gemmrepro.products.simulation.search.arithmetic import read_hints
from gemmrepro.products.simulation.search.candidates import families, usual_plan
from gemmrepro.products.simulation.search.effort import EFFORT, cost
from gemmrepro.products.simulation.search.witnesses import Search


def found(product, out, shown=None, hints=(), kinds=(False, True)):
    piece = Product.of(product, out).whole()
    unusual = bits_differ(replay_piece(piece, usual_plan(piece)), piece.tensors["out"])
    search = Search(piece, piece, 2.0 * unusual, EFFORT)
    for narrow_sums in kinds:
        for fit in search.fits(families(piece, read_hints(hints), shown or {}, narrow_sums)):
            return fit.plan
    return None


@pytest.mark.parametrize(
    ("form", "text", "shown"),
    [
        ("fp32", "hopper inputs=tf32x3 tile=32 chunk=32 out=fp32", {}),
        ("fp32", "hopper inputs=tf32x3-cut tile=8 out=fp32", {}),
        ("fp32", "hopper inputs=tf32 split=6/4 leftover=16 out=fp32", {"inputs": "tf32-away"}),
        (
            "fp32",
            "hopper inputs=bf16x3 tile=16 passes=b-first lanes=16/16 fold=4p4,4t1 chunk=16 out=fp32",
            {"inputs": "bf16x3"},
        ),
        ("fp32", "fma lanes=128 fold=16s8,2t1,4t1 out=fp32", {"inputs": "tf32"}),
        ("fp16", "fma products=fp16 lanes=16 fold=4s4,4t1 out=fp32", {"products": "fp16"}),
        ("fp16", "hopper split=4 deal=32 partials=fp16 out=fp16", {}),
        ("fp16", "hopper store=cut out=fp16", {"store": "cut"}),
        ("relu", "hopper split=2/64 join=fp16 out=fp16", {}),
        ("gated", "hopper activate=late out=fp16", {}),
        ("fp8-rows", "hopper chunk=128 scales=b-first out=fp32", {}),
        ("fp8-blocks", "hopper scales=a-first out=fp32", {}),
        ("mxfp8", "hopper dequantise=bf16 out=fp32", {}),
        ("int4", "hopper dequantise=bf16 rounding=zero out=bf16", {"dequantise": "bf16"}),
        ("int4-shifted", "hopper dequantise=bf16 lanes=8/32 chunk=16 out=fp32", {"dequantise": "bf16"}),
        ("int8-zero", "integer scales=a-first out=fp32", {}),
        ("int8-blocks", "fma out=fp32", {}),
    ],
)
def test_the_search_finds_a_plan_that_gives_every_bit(form, text, shown):
    product = FORMS[form]()
    out = replay(product, text)
    plan = found(product, out, shown)
    assert same(replay(product, parse(str(plan))), out)


@pytest.mark.parametrize(
    ("form", "text"),
    [("fp16", "cdna3 out=fp32"), ("fp16", "cdna1 split=2/64 out=fp32"), ("mxfp8", "blackwell scales=step out=fp32")],
)
def test_a_modelled_step_is_found_where_no_measured_one_fits(form, text):
    product = FORMS[form]()
    if product.scale_a is not None:  # spread the scales, so that the sums round
        product = replace(product, scale_a=stored(product.scale_a.astype(float) ** 4, "e8m0"))
    assert str(found(product, replay(product, text))) == text


def test_a_modelled_step_that_fits_as_a_measured_one_does_needs_a_hint():
    product = operands(4, 4, 32, "bf16")
    out = replay(product, "cdna3 out=bf16")
    assert found(product, out).step == "hopper"
    assert found(product, out, hints=["Cijk_Alik_Bljk_BBS_BH_ISA942"]).step == "cdna3"


def test_lost_subnormal_inputs_are_replayed_by_a_gpu_that_flushes_them():
    product = operands(8, 24, 256, "fp16")
    product = replace(product, a=product.a * np.float16(2.0**-12))
    out = replay(product, "cdna2 out=fp32")
    assert found(product, out).step == "cdna2"
    assert found(product, out, hints=["AMD Instinct MI250X"]).step == "cdna2"


@pytest.mark.parametrize("shown", [{}, {"products": "fp16"}])
def test_rounded_products_are_not_taken_for_narrow_sums_of_one_term(shown):
    product = operands(24, 24, 72, "fp16")
    out = replay(product, "fma products=fp16 lanes=128 fold=16s8,2t1,4t1 out=fp16")
    plan = found(product, out, shown, kinds=[True])
    assert narrow_steps(plan, piece_of(product, "fp16")) == ["products"]


def test_no_plan_fits_an_output_with_a_lost_term():
    product = FORMS["fp8-blocks"]()
    short = replace(product, a=np.where(np.arange(256) == 200, 0, product.a).astype(product.a.dtype))
    assert found(product, replay(short, "hopper out=bf16")) is None


@pytest.mark.parametrize("form", FORMS)
def test_every_candidate_can_be_written_down_and_read_back(form):
    piece = piece_of(FORMS[form](), "fp16")
    for narrow_sums in (False, True):
        for family in families(piece, read_hints([]), {}, narrow_sums):
            text = str(family[-1])
            assert len(text) <= MOST_CHARACTERS
            assert parse(text) == family[-1]


def test_the_effort_reaches_the_modelled_steps():
    piece = piece_of(operands(4, 4, 16384, "bf16"), "bf16")
    spent, reached = 0, set()
    for family in families(piece, read_hints([]), {}, narrow_sums=False):
        spent += cost(family, piece.k)
        reached |= {family[0].step} if spent <= EFFORT else set()
    assert {"hopper", "fma", "cdna3"} <= reached
