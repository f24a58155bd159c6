"""With nothing promised, no wrong output passes by its size, its place, its special values or a lucky plan."""

import numpy as np
import pytest
from products.judging.samples import draw, filled, normal, operands, stored, without

import gemmrepro
from gemmrepro.core.formats import limits, round_inputs
from gemmrepro.judge.passing import decide
from gemmrepro.products.exact import exact
from gemmrepro.products.judging.deferred import judge_lazily
from gemmrepro.products.judging.verdict import judge
from gemmrepro.products.operands import Operands
from gemmrepro.products.simulation.replay import replay


def decision(product, out, allow=None):
    """As `assert_correct` comes to it, by way of the screen."""
    found = judge_lazily(product, out, allow=allow)
    return decide(found.verdict, found.permitted)


def in_fp32(product):
    """A healthy result in the order of the CPU's BLAS, for which there is mostly no plan."""
    with np.errstate(all="ignore"):
        addends = sum(x.astype("f4") for x in (product.c, product.bias) if x is not None)
        return product.a.astype("f4") @ product.b.astype("f4") + addends


def causal(size, name, value=-np.inf):
    return stored(np.triu(np.full((size, size), value), 1), name)


@pytest.mark.parametrize("size", [48, 640])
@pytest.mark.parametrize("name", ["fp32", "bf16"])
def test_a_lost_infinity_is_a_defect_at_any_size(name, size):
    plain = normal(size, size, 32, name)
    masked = plain.having({"c": causal(size, name)})
    out = stored(in_fp32(masked), name)
    assert decision(masked, out, []) == "pass"
    tile = np.s_[16:32, size - 16 :]
    out[tile] = stored(in_fp32(plain), name)[tile]
    found = judge(masked, out, search=False)
    assert (found.verdict, found.reasons[0].code) == ("defect", "special-value-lost")
    assert found.where == {"rows": [[16, 31]], "columns": [[size - 16, size - 1]]}

    bias = np.zeros(size)
    bias[size - 7] = -np.inf
    assert decision(plain.having({"bias": stored(bias, name)}), stored(in_fp32(plain), name)) == "fail"

    plain.a[size - 9, 5] = np.inf
    out = stored(in_fp32(plain), name)
    assert decision(plain, out, []) == "pass"
    out[size - 9] = 0
    assert decision(plain, out) == "fail"


@pytest.mark.parametrize("name", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("is_finite", [False, True])
@pytest.mark.parametrize("wrong", [np.nan, np.inf])
def test_a_mask_does_not_excuse_a_nan_or_an_infinity_of_the_other_sign(name, is_finite, wrong):
    mask = causal(8, name, -limits(name).largest if is_finite else -np.inf)
    product = operands(8, 8, 16, name, c=mask)
    out = stored(in_fp32(product), name)
    assert decision(product, out, []) == "pass"
    out[mask != 0] = wrong
    assert judge(product, out).verdict == "defect"


@pytest.mark.parametrize(("given", "wrong"), [(np.inf, np.nan), (np.nan, np.inf)])
def test_an_infinity_and_a_nan_are_not_each_other(given, wrong):
    product = operands(8, 8, 16, "bf16")
    product.a[2, 3] = given
    out = stored(in_fp32(product), "bf16")
    out[2] = wrong
    assert judge(product, out).where["rows"] == [[2, 2]]


def test_split_inputs_may_turn_an_infinity_into_nan():
    product = operands(32, 32, 256, "fp32")
    product.a[2, 3] = np.inf
    out = replay(product, "hopper inputs=bf16x3 tile=32 chunk=32 out=fp32")
    out[2, ::2] = np.nan  # where the infinity met a small piece of the other sign
    assert decision(product, out, ["split-inputs"]) == "pass"


def tf32_by_blas(product):
    return round_inputs(product.a, "tf32") @ round_inputs(product.b, "tf32")


def by_atomics(product):
    """Four parts of K, which land in another order in each band of rows."""
    name = "bf16"
    parts = [
        stored(in_fp32(Operands(a, b)), name)
        for a, b in zip(np.split(product.a, 4, 1), np.split(product.b, 4), strict=True)
    ]
    out, random = np.empty_like(parts[0]), np.random.default_rng(0)
    for rows in (slice(row, row + 8) for row in range(0, len(out), 8)):
        first, *others = (parts[each][rows] for each in random.permutation(4))
        out[rows] = sum(others, first)
    return out


# The inputs' format, the kernel, and what it may do.
KERNELS = {
    "tf32": ("fp32", lambda product: replay(product, "hopper inputs=tf32 out=fp32"), ["tf32"]),
    "tf32 with no plan": ("fp32", tf32_by_blas, ["tf32"]),
    "fp32 with no plan": ("fp32", in_fp32, []),
    "bf16": ("bf16", lambda product: replay(product, "hopper out=bf16"), []),
    "split": ("bf16", lambda product: replay(product, "hopper split=4/32 partials=bf16 out=bf16"), ["partials"]),
    "atomics": ("bf16", by_atomics, ["partials"]),
}
SMALL, K = 48, 128


def spoil(out, product, random):
    """A fault of about the size of the kernel's own noise, in a row, a column or a tile of the last corner."""
    wide, truth = out.astype(np.float64), exact(product)
    noise = np.sqrt(np.mean(np.square(wide - truth)))
    line, tile = -1 - random.integers(SMALL), slice(-32, -16)
    place = [np.s_[line, -SMALL:], np.s_[-SMALL:, line], np.s_[tile, tile], np.s_[-SMALL:, -SMALL:]][random.integers(4)]
    size = noise * 2 ** random.uniform(0, 4)
    changes = [truth / np.sqrt(K), np.ones_like(truth), random.standard_normal(truth.shape)]
    wide[place] += size * changes[random.integers(3)][place]
    return wide.astype(out.dtype)


@pytest.mark.parametrize(("name", "kernel", "allow"), KERNELS.values(), ids=KERNELS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_a_fault_that_fails_in_a_small_output_fails_in_one_100_times_larger(name, kernel, allow, seed):
    random = np.random.default_rng([seed, len(allow)])
    large = normal(10 * SMALL, 10 * SMALL, K, name)
    small = Operands(large.a[-SMALL:], large.b[:, -SMALL:])
    healthy = kernel(large)
    assert decision(large, healthy, allow) == "pass"
    outputs = (spoil(healthy, large, random) for _ in range(40))
    failing = (out for out in outputs if decision(small, out[-SMALL:, -SMALL:], allow) != "pass")
    assert [decision(large, next(failing), allow) != "pass" for _ in range(2)] == [True, True]


@pytest.mark.parametrize("kind", ["tf32", "tf32 with no plan"])
def test_one_row_that_is_stored_through_fp16_is_found_under_tf32(kind):
    product = normal(640, 640, 64, "fp32")
    out = KERNELS[kind][1](product)
    out[413] = out[413].astype(np.float16)
    found = judge_lazily(product, out, allow=["tf32"])
    assert (found.verdict, found.where["rows"]) == ("defect", [[413, 413]])


def test_a_product_that_is_too_large_to_replay_whole_is_replayed_in_every_tile(monkeypatch):
    monkeypatch.setattr("gemmrepro.products.judging.screen._MOST_REPLAYED", 0)
    product = normal(640, 640, 64, "fp32")
    out = KERNELS["tf32"][1](product)
    assert decision(product, out, ["tf32"]) == "pass"
    out[408:416, 208:216] = out[408:416, 208:216].astype(np.float16)
    assert decision(product, out, ["tf32"]) == "fail"


@pytest.mark.parametrize(("name", "k", "result"), [("bf16", 4096, 3840), ("bf16", 2048, 1984), ("fp16", 8192, 8064)])
@pytest.mark.parametrize("allow", [None, ["partials"]])
def test_one_distinct_sum_shows_no_plan(name, k, result, allow):
    found = judge(filled(16, 16, k, name), stored(np.full((16, 16), result), name), allow=allow)
    assert found.verdict in ("defect", "inconclusive")
    assert (found.replay, found.explanations) == (None, [])


@pytest.mark.parametrize("value", [1, 0.1])
def test_a_few_equal_terms_that_are_lost_do_not_pass_unasked(value):
    product = filled(16, 16, 4096, "bf16", value)
    assert decision(product, replay(without(product, slice(-96, None)), "hopper out=bf16")) != "pass"


def test_an_order_is_described_only_where_enough_sums_show_it():
    product = normal(16, 64, 1024, "bf16")
    few, many = (judge(product, replay(product, f"hopper split=4/64 out={name}")).replay for name in ("bf16", "fp32"))
    assert (few.decisive, many.decisive) == (False, True)
    assert "Hopper" not in few.description and "parts" not in few.description
    assert "splits K into 4 parts" in many.description


@pytest.mark.parametrize(("name", "k", "lost"), [("bf16", 4096, 8), ("bf16", 2056, 1), ("fp16", 4104, 4)])
@pytest.mark.parametrize("allow", [None, ["truncation"], ["partials"]])
def test_lost_terms_of_one_sign_are_named_and_no_step_excuses_them(name, k, lost, allow):
    product = operands(48, 48, k, name, low=0)
    found = judge(product, replay(without(product, slice(-lost, None)), f"hopper out={name}"), allow=allow)
    assert found.verdict in ("defect", "inconclusive") and not found.explanations
    assert [each.fields["ranges"] for each in found.reasons if each.code == "terms"] == [[[k - lost, k - 1]]]


def test_noise_beyond_a_usual_kernels_has_to_be_allowed():
    product = normal(32, 64, 4096, "bf16")
    out = stored(exact(product) + 0.012 * 64 * np.random.default_rng(0).standard_normal((32, 64)), "bf16")
    found = judge(product, out, search=False)
    assert (found.verdict, found.explanations[0]) == ("inconclusive", ["partials"])
    assert "allow partials" in found.cause
    assert [decision(product, out, allow) for allow in (["partials"], [])] == ["pass", "fail"]


def test_a_loud_kernel_needs_no_promise_if_a_plan_replays_it():
    product = normal(16, 32, 4096, "bf16")
    out = replay(product, "hopper split=128/32 join=bf16 out=bf16")
    assert [judge(product, out, search=search).verdict for search in (False, True)] == [
        "inconclusive",
        "reduced-precision",
    ]


@pytest.mark.parametrize("low", [-1, 0])
@pytest.mark.parametrize("parts", [2, 5])
def test_quiet_partial_sums_in_an_unknown_order_pass_unasked(low, parts):
    product = operands(48, 64, 1280, "bf16", low)
    pieces = zip(np.split(product.a, parts, 1), np.split(product.b, parts), strict=True)
    out = stored(sum(stored(in_fp32(Operands(a, b)), "bf16").astype("f4") for a, b in pieces), "bf16")
    assert decision(product, out) == "pass"


@pytest.mark.parametrize(("held", "verdict"), [(4, "inconclusive"), (78, "rounding")])
def test_no_pass_rests_on_the_smaller_part_of_a_grouped_output(held, verdict):
    product = Operands(draw((80, 64), "bf16"), draw((2, 64, 32), "bf16", 1), group_ends=np.array([2, held]))
    out = replay(product, "hopper out=bf16")
    out[held:] = np.nan
    assert [judge_lazily(product, out, allow=allow).verdict for allow in (None, [])] == [verdict, verdict]


def test_a_bias_that_leaves_no_trace_does_not_pass_unasked_as_swallowed():
    product = operands(32, 64, 4096, "bf16", low=0, bias=draw(64, "bf16"))
    out = replay(product.having({"bias": None}), "hopper out=bf16")
    assert [decision(product, out, allow) for allow in (None, [], ["bias"])] == ["undecided", "fail", "pass"]


def test_a_fault_under_the_noise_is_found_in_a_group_that_is_not_the_largest():
    product = Operands(draw((160, 128), "bf16"), draw((3, 128, 64), "bf16", 1), group_ends=np.array([80, 128, 160]))
    out = replay(product, "hopper split=4/32 partials=bf16 out=bf16")
    assert decision(product, out) == "pass"
    out[90] = np.nextafter(out[90], out[90] * np.array([0, 2] * 32, out.dtype))
    assert decision(product, out) != "pass"


def test_loud_groups_pass_unasked_where_each_has_a_plan_of_its_own():
    product = Operands(draw((48, 4096), "bf16"), draw((2, 4096, 32), "bf16", 1), group_ends=np.array([32, 48]))
    plans = [f"hopper split={slices}/32 partials=bf16 join=bf16 out=bf16" for slices in (4, 128)]
    out = np.concatenate([replay(product, plans[0])[:32], replay(product, plans[1])[32:]])
    found = judge(product, out)
    assert (found.verdict, found.replay, found.reasons[0].code) == ("reduced-precision", None, "like-legal")


@pytest.mark.parametrize(("value", "k", "lost"), [(0.1, 4096, 64), (0.1, 512, 16), (0.7, 1024, 16)])
def test_lost_equal_terms_neither_pass_nor_get_an_allow_suggested(value, k, lost):
    product = filled(32, 32, k, "bf16", value)
    found = gemmrepro.check(product.a, product.b, replay(without(product, slice(-lost, None)), "hopper out=bf16"))
    assert found.verdict in ("defect", "inconclusive") and "allow" not in found.cause


def test_partial_sums_that_any_hardware_gives_name_none():
    product = normal(32, 64, 512, "bf16")
    found = judge(product, replay(product, "fma split=4/64 partials=bf16 out=bf16")).replay
    assert found.decisive and "splits K into 4 parts" in found.description
    assert "Hopper" not in found.description and "fused" not in found.description
