"""No healthy output is accused, and most are explained."""

import numpy as np
import pytest
from products.judging.samples import draw, filled, operands, stored, without

from gemmrepro.errors import InputError
from gemmrepro.judge.passing import held_to
from gemmrepro.products.exact import exact
from gemmrepro.products.judging.verdict import judge
from gemmrepro.products.operands import Operands
from gemmrepro.products.simulation.replay import replay
from gemmrepro.products.simulation.search import witnesses

PLANS = [
    ("bf16", "ada out=fp32", []),
    ("fp16", "hopper split=5/64 leftover=32 out=fp32", []),
    ("fp32", "fma out=fp32", []),
    ("fp32", "fma lanes=16 chunk=16 out=fp32", []),
    ("fp64", "fma split=4/64 out=fp64", []),
    ("fp32", "hopper inputs=tf32-cut out=fp32", ["tf32"]),
    ("e4m3", "hopper chunk=128 out=fp32", ["fp8-accumulator"]),
    ("bf16", "ada split=4/64 partials=bf16 out=bf16", ["partials"]),
    ("fp16", "hopper split=3/64 join=fp16 out=fp16", ["partials"]),
    ("fp16", "hopper accumulator=fp16 out=fp16", ["accumulator"]),
]


@pytest.mark.parametrize(("inputs", "plan", "narrow"), PLANS)
def test_a_plan_is_found_from_the_output_alone(inputs, plan, narrow):
    product = operands(24, 40, 1003, inputs)
    out = replay(product, plan)
    found, screened = judge(product, out), judge(product, out, search=False)
    assert found.verdict == screened.verdict == ("reduced-precision" if narrow else "rounding")
    assert found.narrow == narrow
    assert set(narrow) <= set(screened.narrow)
    for text in (found.replay.plan, *found.replay.alternatives):
        assert replay(product, text).tobytes() == out.tobytes()


@pytest.mark.parametrize("plan", ["hopper out=bf16", "ada split=3/64 join=bf16 out=bf16", "fma split=7/5 out=bf16"])
def test_an_output_that_was_stored_as_its_plan_is_judged_as_its_bytes_are(plan):
    product = operands(300, 260, 128, "bf16")
    out = replay(product, plan)
    assert judge(product, out, hints=[plan], made_by=plan) == judge(product, out, hints=[plan])


def awkward(lines, k, random):
    uniform, normal, along = random.random((lines, k)), random.standard_normal((lines, k)), np.arange(k)
    return {
        "positive": uniform,
        "constant": np.full((lines, k), 0.1),
        "nearly constant": 1 + normal / 100,
        "few values": random.choice([0.1, 0.1, -0.2], (lines, k)),
        "heavy tails": np.clip(normal / uniform / 16, -400, 400),
        "decaying": uniform * np.exp(-12 * along / k),
        "cancelling": uniform * np.where(along < k // 2, 1, -1) ** random.integers(2),
        "banded": normal * (abs(along - np.linspace(0, k, lines)[:, None]) < k / 40),
        "uneven rows": normal * (uniform < random.random((lines, 1)) ** 6 + 1 / k),
        "subnormal": normal * 2.0**-15,
    }


@pytest.mark.parametrize("kind", awkward(1, 1, np.random.default_rng(0)))
def test_awkward_data_is_never_accused(kind):
    random = np.random.default_rng(5)
    a, b = awkward(20, 2100, random)[kind], awkward(36, 2100, random)[kind].T
    others = [
        ("fp16", "fma accumulator=fp16 out=fp16", True),
        ("e4m3", "ada out=bf16", True),
        ("fp16", "volta out=fp32", False),
    ]
    for inputs, plan, narrow in PLANS + others:
        product = Operands(stored(a, inputs), stored(b, inputs))
        verdict = judge(product, replay(product, plan), search=False).verdict
        assert verdict != "defect" if narrow else verdict == "rounding", plan


@pytest.mark.parametrize("kind", awkward(1, 1, np.random.default_rng(0)))
@pytest.mark.parametrize("rows", [2, 16])
def test_narrow_partial_sums_in_one_tile_alone_are_not_accused(kind, rows):
    random = np.random.default_rng(rows)
    a, b = stored(awkward(rows, 1024, random)[kind], "bf16"), stored(awkward(768, 1024, random)[kind].T, "bf16")
    out = replay(Operands(a, b), "hopper out=bf16")
    for slices in (2, 8, 64):
        out[:, 32:48] = replay(Operands(a, b[:, 32:48]), f"hopper split={slices}/16 join=bf16 out=bf16")
        assert judge(Operands(a, b), out, search=False).verdict != "defect", slices


@pytest.mark.parametrize("name", ["fp32", "fp64"])
def test_cpu_blas_is_rounding(name):
    product = operands(33, 47, 700, name, low=0)
    assert judge(product, product.a @ product.b).verdict == "rounding"


def test_atomics_that_land_in_any_order_are_not_accused():
    product, random = operands(64, 64, 1024, "fp16"), np.random.default_rng(0)
    partials = [
        replay(Operands(product.a[:, k : k + 256], product.b[k : k + 256]), "hopper out=fp16")
        for k in range(0, 1024, 256)
    ]
    out = sum(partials[1:], partials[0])
    out[16:32, 8:16] = sum(partials[i][16:32, 8:16] for i in random.permutation(4))
    assert judge(product, out).verdict == "reduced-precision"


@pytest.mark.parametrize(("k", "value", "result"), [(65536, 0.1, 512), (4096, 8, np.inf)])
def test_an_fp16_accumulator_may_stagnate_or_overflow(k, value, result):
    product = filled(4, 4, k, "fp16", value)
    if result == np.inf:
        product.a[:, k // 2 :] *= -1
    out = replay(product, "hopper accumulator=fp16 out=fp16")
    assert (out == result).all()
    assert judge(product, out, search=False).verdict != "defect"
    # One distinct sum is no evidence of so unusual a kernel, so that has to be promised.
    assert judge(product, out).verdict == "inconclusive"
    assert judge(product, out, allow=["accumulator"]).verdict == "reduced-precision"


def test_a_bias_that_rounding_swallows_is_not_called_missing():
    product = operands(16, 384, 576, "fp16", low=0, bias=draw(384, "fp16") / np.float16(16))
    assert (
        judge(product, replay(product, "hopper accumulator=fp16 bias=late out=fp16"), search=False).verdict != "defect"
    )


def test_infinities_and_nans_that_the_inputs_cause_are_right():
    product = operands(6, 6, 40, "fp16", c=stored(np.full((6, 6), np.nan), "fp16"), beta=stored(0, "fp32"))
    product.a[0, 3], product.a[1, 4], product.b[7, 2] = np.inf, np.nan, -np.inf
    product.a[5], product.b[:, 5] = 200, 200
    found = judge(product, out := replay(product, "hopper out=fp16"))
    assert (found.verdict, found.errors.non_finite) == ("rounding", 17)
    assert found.replay
    out[1, 1] = 0
    assert judge(product, out).where == {"rows": [[1, 1]], "columns": [[1, 1]]}


def test_a_sparse_kernel_may_skip_zero_times_infinity():
    product = Operands(stored([[0, 2]], "fp32"), stored([[np.inf], [3]], "fp32"))
    verdicts = [judge(product, stored([[x]], "fp32")).verdict for x in (6, np.nan, 7)]
    assert verdicts == ["rounding", "rounding", "defect"]


def test_subnormals_may_be_flushed_and_fp8_may_saturate():
    tiny = filled(2, 2, 8, "bf16", 2.0**-70)
    assert judge(tiny, np.zeros((2, 2), np.float32)).verdict == "rounding"
    for result in (448, np.nan):
        assert judge(filled(2, 2, 32, "e4m3", 16), stored(np.full((2, 2), result), "e4m3")).verdict == "rounding"


@pytest.mark.parametrize(("m", "k"), [(3, 0), (3, 1), (0, 5)])
def test_empty_and_single_sums(m, k):
    product = operands(m, 4, k, "fp32")
    out = product.a @ product.b
    assert judge(product, out).verdict == "rounding"
    assert m == 0 or judge(product, out + np.float32(0.01)).verdict == "defect"
    assert m == 0 or judge(product, out + 1, allow=["quantised-inputs"]).verdict == "defect"


def test_a_narrow_step_that_changes_nothing_is_not_claimed():
    product = operands(16, 64, 512, "fp16", low=0, bias=np.zeros(64, np.float16))
    product.a[:, 256:], product.b[256:] = -product.a[:, :256], product.b[:256]
    found = judge(product, replay(product, "hopper out=fp16"))
    assert (found.verdict, found.replay.plan) == ("rounding", "hopper out=fp16")


def test_2_4_sparse_steps_are_replayed():
    product = operands(16, 16, 512, "fp16")
    product.a[:, 1::2] = 0
    assert judge(product, replay(product, "hopper block=32 out=fp32")).replay.plan == "hopper block=32 out=fp32"


def test_hints_order_the_plans_but_excuse_nothing():
    product = operands(16, 16, 256, "bf16")
    out = replay(product, "ada out=fp32")
    assert judge(product, out, hints=["ampere", "split_k=7", "??"]).replay.plan == "ampere out=fp32"
    plan = "ada split=2 partials=bf16 out=fp32"
    assert judge(product, replay(product, plan), hints=[plan]).verdict == "defect"


@pytest.mark.parametrize(("inputs", "plan", "_"), PLANS[:5])
@pytest.mark.parametrize("low", [-1, 0])
def test_the_tolerance_passes_healthy_outputs_and_fails_a_lost_stage(inputs, plan, _, low):
    product = operands(16, 16, 2048, inputs, low)
    truth, out = exact(product), replay(product, plan)
    found = judge(product, stored(truth, plan.rpartition("=")[2])).tolerance
    lost = exact(Operands(product.a[:, :8], product.b[:8]))
    assert np.allclose(out, truth, found.rtol, found.atol)
    assert not np.allclose(out - lost, truth, found.rtol, found.atol)


def test_a_plan_counts_only_if_every_element_was_replayed(monkeypatch):
    product = operands(600, 500, 32, "bf16")
    out = replay(product, "hopper out=fp32")
    assert judge(product, out).replay.plan == "hopper out=fp32"
    monkeypatch.setattr(witnesses, "MOST_REPLAYED", 10**6)
    found = judge(product, out)
    assert (found.verdict, found.replay) == ("rounding", None)
    assert "Every element was judged" in found.coverage


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"b": (5, 4)}, "a is 3 x 4 and b is 5 x 4.*transposed"),
        ({"out": (5, 3)}, "out must be 3 x 5, not 5 x 3"),
        ({"bias": (3,)}, "bias is 3, which does not broadcast to 3 x 5"),
        ({"a": (4,)}, "must be matrices"),
        ({"a": (2, 3, 4), "b": (3, 4, 5)}, "batch dimensions differ"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shapes, message):
    tensors = {
        name: np.ones(shape, np.float32) for name, shape in ({"a": (3, 4), "b": (4, 5), "out": (3, 5)} | shapes).items()
    }
    out = tensors.pop("out")
    with pytest.raises(InputError, match=message):
        judge(Operands(**tensors), out)


def test_tf32_on_inputs_that_it_holds_exactly_is_no_narrow_step():
    product = Operands(
        *(draw(shape, "bf16", len(shape) + shape[0]).astype(np.float32) for shape in ((32, 999), (999, 32)))
    )
    found = judge(product, replay(product, "hopper inputs=tf32 out=fp32"))
    assert (found.verdict, found.narrow, found.replay is not None) == ("rounding", [], True)


@pytest.mark.parametrize("step", ["partials", "accumulator"])
def test_a_plan_that_fits_constant_data_does_not_show_which_narrow_step_was_taken(step):
    product = filled(8, 8, 4096, "fp16", 0.3)
    plan = {"partials": "hopper split=32/64 join=fp16 out=fp16", "accumulator": "hopper accumulator=fp16 out=fp16"}[
        step
    ]
    found = judge(product, replay(product, plan))
    kept, broken = held_to(found, [step]), held_to(found, [])
    assert (kept.verdict, kept.permitted, broken.permitted) == ("reduced-precision", True, False)
    assert found.basis == "statistics" and not (found.replay and found.replay.decisive)


def test_a_forbidden_step_counts_beside_a_permitted_one_where_the_replay_shows_both():
    product = operands(32, 32, 1024, "bf16", bias=draw(32, "bf16"))
    found = judge(product, replay(product, "hopper split=2/64 partials=bf16 bias=late out=bf16"))
    assert [found.permitted_by(x) for x in (["bias"], ["bias", "partials"], ["accumulator"])] == [False, True, True]


@pytest.mark.parametrize(("k", "slices"), [(5836, 129), (6452, 61), (6611, 95)])
def test_slices_that_all_round_the_same_way_are_not_accused(k, slices):
    random = np.random.default_rng(0)
    product = Operands(*(stored(1 + random.standard_normal(shape) / 100, "bf16") for shape in ((8, k), (k, 24))))
    assert (
        judge(product, replay(product, f"ada split={slices}/16 join=bf16 out=bf16"), search=False).verdict != "defect"
    )


@pytest.mark.parametrize("nudge", [0, 2.0**-20])
def test_tf32_on_copies_of_one_row_is_not_accused(nudge):
    a, b = np.repeat(draw((1, 64), "fp32"), 17, 0), draw((64, 41), "fp32", 1)
    a[-1, 0] *= 1 + nudge
    product = Operands(a, b)
    assert judge(product, replay(product, "hopper inputs=tf32 out=fp32"), search=False, allow=["tf32"]).permitted


@pytest.mark.parametrize("search", [True, False])
def test_a_sum_of_one_term_that_is_rounded_before_its_bias_keeps_a_promise_of_that(search):
    random = np.random.default_rng(0)
    a, b, bias = (random.normal(size=shape).astype(np.float16) for shape in [(64, 1), (1, 64), 64])
    product, out = Operands(a, b, bias=bias), a * b + bias
    assert judge(product, out, search=search, allow=["bias"]).permitted is True
    assert judge(product, out, search=search, allow=[]).permitted is False


@pytest.mark.parametrize(
    ("inputs", "plan", "seed"),
    [
        *(("fp32", "inputs=tf32x3-cut tile=16 chunk=16", seed) for seed in (8, 15, 18, 31)),
        *(("fp32", "inputs=tf32 split=4/32", seed) for seed in (6, 7, 11)),
        ("fp32", "inputs=bf16x3 tile=32 chunk=32", 1),
        ("bf16", "split=4/64", 6),
    ],
)
def test_a_factor_of_low_rank_has_no_wrong_term(inputs, plan, seed):
    """Every error lies in the few directions that the terms have, so some term matches it."""
    random = np.random.default_rng(seed)
    a, b = random.standard_normal((1, 1600)), random.standard_normal((1600, 3)) @ random.standard_normal((3, 300))
    product = Operands(stored(a, inputs), stored(b, inputs))
    out = replay(product, f"hopper {plan} out=fp32")
    assert judge(product, out, search=False).verdict in ("rounding", "reduced-precision")
    without_one = replay(without(product, 700), f"hopper {plan} out=fp32")
    assert judge(product, without_one, search=False).verdict == "defect"
