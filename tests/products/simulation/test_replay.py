from fractions import Fraction
from functools import reduce

import numpy as np
import pytest
from products.simulation.samples import FORMS, draw, operands, piece_of, same, stored

from gemmrepro.errors import InputError
from gemmrepro.products.activations import ACTIVATIONS
from gemmrepro.products.exact import exact
from gemmrepro.products.operands import Operands
from gemmrepro.products.simulation.plan import parse
from gemmrepro.products.simulation.replay import replay, replay_unstored


def part(product, ks, step="hopper"):
    return replay(Operands(product.a[:, ks], product.b[ks]), f"{step} out=fp32")


def test_an_fp64_chain_rounds_each_multiply_add_once():
    product = operands(2, 3, 40, "fp64")

    def chain(row, column):
        return reduce(lambda s, k: float(Fraction(row[k]) * Fraction(column[k]) + Fraction(s)), range(40), 0.0)

    assert replay(product, "fma out=fp64").tolist() == [[chain(a, b) for b in product.b.T] for a in product.a]


@pytest.mark.parametrize(
    ("words", "join"),
    [
        ("", lambda p: (p[0] + p[1] + p[2]).astype("f2")),
        ("partials=fp16", lambda p: sum(x.astype("f2").astype("f4") for x in p).astype("f2")),
        ("join=fp16", lambda p: ((p[0].astype("f2") + p[1]).astype("f2") + p[2]).astype("f2")),
        ("partials=fp16 join=fp16", lambda p: p[0].astype("f2") + p[1].astype("f2") + p[2].astype("f2")),
    ],
)
def test_each_reduction_scheme_rounds_where_it_says(words, join):
    product = operands(9, 20, 500, "fp16")
    partials = [part(product, slice(start, start + 192)) for start in (0, 192, 384)]
    assert same(replay(product, f"hopper split=3/64 {words} out=fp16"), join(partials))


def test_lanes_take_stripes_and_fold_in_the_order_named():
    product = operands(4, 4, 101, "fp32")
    p = [part(product, np.arange(101) // 2 % 4 == lane, "fma") for lane in range(4)]
    assert same(replay(product, "fma lanes=4/2 out=fp32"), p[0] + p[1] + p[2] + p[3])
    assert same(replay(product, "fma lanes=4/2 fold=tree out=fp32"), (p[0] + p[2]) + (p[1] + p[3]))
    assert same(replay(product, "fma lanes=4/2 buffers=2 out=fp32"), p[3] + (p[0] + p[2]) + p[1])


def test_a_fold_adds_in_stages():
    product = operands(4, 4, 101, "fp32")
    p = [part(product, slice(lane, None, 8), "fma") for lane in range(8)]
    for fold, expected in {
        "4s2,2t1": (p[0] + p[2] + p[4] + p[6]) + (p[1] + p[3] + p[5] + p[7]),
        "4t1": ((p[0] + p[2]) + (p[1] + p[3])) + ((p[4] + p[6]) + (p[5] + p[7])),
        "4p2": ((p[0] + p[2]) + (p[4] + p[6])) + ((p[1] + p[3]) + (p[5] + p[7])),
        "3s1": (p[0] + p[1] + p[2]) + (p[3] + p[4] + p[5]) + (p[6] + p[7]),
    }.items():
        assert same(replay(product, f"fma lanes=8 fold={fold} out=fp32"), expected), fold


@pytest.mark.parametrize("fold", ["5s3,4t2", "64t1,2p7", "2s9999", "9999s9999", "8p3,8t3,8s3"])
def test_any_fold_counts_each_term_once(fold):
    powers = 2.0 ** np.arange(50)[None]
    assert replay(Operands(powers, np.ones((50, 1))), f"fma lanes=37 fold={fold} out=fp64").item() == 2.0**50 - 1


def test_dealt_slices_take_tiles_in_turn():
    product = operands(9, 20, 210, "fp16")
    p = [part(product, np.arange(210) // 32 % 3 == number).astype("f2") for number in range(3)]
    assert same(replay(product, "hopper split=3 deal=32 partials=fp16 join=fp16 out=fp16"), p[0] + p[1] + p[2])


def test_a_store_that_cuts_goes_toward_zero():
    values = [[1 + 2.0**-10 - 2.0**-20, -(1 + 2.0**-10 - 2.0**-20), 1e6, 1.9 * 2.0**-24, np.inf]]
    product = Operands(np.ones((1, 1), np.float32), np.array(values, np.float32))
    assert replay(product, "fma store=cut out=fp16").tolist() == [[1, -1, 65504, 2.0**-24, np.inf]]


def test_the_unstored_value_is_the_sum_before_its_last_rounding():
    product = FORMS["relu"]()
    unstored = replay_unstored(piece_of(product, "fp16"), parse("hopper out=fp16"))[0]
    assert same(unstored, np.maximum(part(product, slice(None)) + product.bias, 0))


def test_a_gate_multiplies_before_or_after_rounding():
    product = operands(8, 24, 64, "fp16", activation="silu-mul", scale_out=stored(3, "fp32"))
    sums, gate = part(product, slice(None)), ACTIVATIONS["silu-mul"]
    assert same(replay(product, "hopper out=fp16"), (gate(sums) * 3).astype("f2"))
    assert same(
        replay(product, "hopper activate=late out=fp16"), (gate(sums.astype("f2").astype("f4")) * 3).astype("f2")
    )


def test_one_plan_serves_all_groups_and_leaves_the_rest_zero():
    a, b = draw((9, 40), "bf16", 1), draw((3, 40, 5), "bf16", 2)
    out = replay(Operands(a, b, group_ends=np.array([4, 4, 7])), "hopper out=fp32")
    groups = [part(Operands(a[:4], b[0]), slice(None)), part(Operands(a[4:7], b[2]), slice(None))]
    assert same(out, np.concatenate([*groups, np.zeros((2, 5), np.float32)]))


def test_a_group_with_no_k_gives_zeros():
    product = operands(3, 5, 40, "bf16", group_ends=np.array([0, 24]))
    assert same(replay(product, "hopper out=fp32"), np.stack([np.zeros((3, 5), "f4"), part(product, slice(24))]))


def test_a_complex_product_is_refused():
    ones = np.ones((2, 2), np.complex64)
    with pytest.raises(InputError, match="a complex product cannot be replayed"):
        replay(Operands(ones, ones), "fma out=fp32")


def test_a_leftover_moves_the_steps_as_leading_zeros_would():
    product = operands(8, 8, 75, "fp16")
    padded = Operands(np.insert(product.a, [11] * 21, 0, axis=1), np.insert(product.b, [11] * 21, 0, axis=0))
    assert same(replay(product, "hopper leftover=32 out=fp32"), replay(padded, "hopper out=fp32"))
    assert not same(replay(product, "hopper leftover=32 out=fp32"), replay(product, "hopper out=fp32"))


def test_the_bias_is_added_before_or_after_rounding():
    product = operands(8, 8, 64, "fp16", bias=draw(8, "fp16"))
    sums = part(product, slice(None))
    assert same(replay(product, "hopper out=fp16"), (sums + product.bias).astype("f2"))
    assert same(replay(product, "hopper bias=late out=fp16"), sums.astype("f2") + product.bias)


def test_the_whole_operation_broadcasts():
    product = Operands(
        draw((2, 1, 5, 64), "e4m3"),
        draw((3, 64, 7), "e5m2", 1),
        c=draw((5, 1), "fp32", 2),
        bias=draw(7, "bf16", 3),
        scale_a=draw((2, 1, 5, 1), "fp32", 4),
        scale_b=draw(7, "fp32", 5),
        **{name: stored(value, "fp32") for name, value in (("alpha", 0.3), ("beta", -2), ("scale_out", 5))},
    )
    x = {name: tensor.astype(np.float64) for name, tensor in product.tensors().items()}
    sums = (x["scale_a"] * x["a"]) @ (x["scale_b"] * x["b"])
    expected = x["scale_out"] * (x["alpha"] * sums + x["beta"] * x["c"] + x["bias"])
    np.testing.assert_allclose(exact(product), expected, atol=1e-13)
    np.testing.assert_allclose(replay(product, "blackwell out=fp32"), expected, atol=1e-5)


def test_memory_order_and_tiling_do_not_change_the_bits():
    product = operands(300, 530, 48, "bf16")
    whole = replay(Operands(np.asfortranarray(product.a), product.b[:, ::-1]), "ada out=fp32")[:, ::-1]
    corner = replay(Operands(product.a[250:], product.b[:, 500:]), "ada out=fp32")
    assert same(whole[250:, 500:], corner)


def test_the_exact_product_survives_cancellation():
    a, b = stored([[2.0**100, 1, -(2.0**100)]], "bf16"), stored(np.ones((3, 1)), "bf16")
    assert exact(Operands(a, b)).item() == 1


def test_a_step_that_cannot_take_the_inputs_is_refused():
    with pytest.raises(InputError, match="volta tensor cores take fp16, not bf16 x bf16"):
        replay(operands(2, 2, 8, "bf16"), "volta out=bf16")
