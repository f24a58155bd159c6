"""A wrong output is explained in the reference's own terms, or not at all."""

import math
from functools import partial

import pytest
import torch
from references.kernels import DEVICE, attention, behind, codes, flash, mlp, normal, rms_norm, sdpa
from torch.nn import functional

from gemmrepro import match

QKV = [(1, 4, 24, 32), (1, 2, 56, 32), (1, 2, 56, 32)]


def first(judgement):
    assert judgement.verdict == "defect"
    return judgement.reasons[0].code, judgement.reasons[0].fields


@pytest.mark.parametrize("reference", [attention, sdpa])
def test_a_window_that_is_one_too_wide_is_named_as_a_convention(reference):
    q, k, v = normal(*QKV)
    distance = behind(q, k)
    judgement = match(flash(q, k, v, (distance >= 0) & (distance <= 40)), reference, (q, k, v), {"window": 40})
    assert (judgement.where["queries"], judgement.where["axis 2"]) == ([[8, 23]], [[8, 23]])
    assert "also see the key 40 places back" in judgement.cause
    assert "another convention" in judgement.cause


@pytest.mark.parametrize(
    ("how", "visible"),
    [
        ("one-later", lambda distance: distance >= -1),
        ("not-latest", lambda distance: distance >= 1),
        ("first-key", lambda distance: distance >= 32),
        ("no-mask", lambda distance: distance > -99),
        ("lost", lambda distance: (distance >= 0) & (torch.arange(56, device=DEVICE) < 32)),
    ],
)
def test_another_mask_is_named(how, visible):
    q, k, v = normal(*QKV)
    code, fields = first(match(flash(q, k, v, visible(behind(q, k))), attention, (q, k, v)))
    assert (code, fields["how"]) == ("other-keys", how)


def test_a_mask_that_lines_up_with_the_last_key_is_named():
    q, k, v = normal(*QKV)
    reference = partial(functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    assert first(match(flash, reference, (q, k, v)))[1]["how"] == "last-key"


def test_any_other_keys_are_worked_out_from_the_output():
    q, k, v = normal(*QKV)
    visible = behind(q, k) >= 0
    visible[5, 9:14], visible[5, 50] = False, True
    code, fields = first(match(flash(q, k, v, visible), attention, (q, k, v)))
    assert (code, fields["row"][-1], fields["missed"], fields["extra"]) == ("keys-seen", 5, [[9, 13]], [[50, 50]])


def test_missed_keys_are_found_to_the_key_in_a_long_sequence():
    q, k, v = normal((1, 1, 4, 64), (1, 1, 2048, 64), (1, 1, 2048, 64))
    visible = behind(q, k) >= 0
    visible[2, 1001:1066] = False
    code, fields = first(match(flash(q, k, v, visible), attention, (q, k, v)))
    assert (code, fields["missed"], fields["extra"]) == ("keys-seen", [[1001, 1065]], [])


def test_keys_past_the_end_are_counted():
    code, fields = first(match(partial(flash, phantoms=8), attention, normal(*QKV)))
    assert (code, fields["used"], fields["terms"]) == ("phantom-terms", 8, 56)


def test_heads_that_share_the_wrong_keys_are_named():
    assert first(match(partial(flash, heads=torch.arange(4) % 2), sdpa, normal(*QKV)))[0] == "other-heads"


def test_another_scale_is_fitted_and_its_line_is_quoted():
    code, fields = first(match(partial(flash, scale=1.03), attention, normal(*QKV)))
    assert (code, fields["used"]) == ("other-constant", pytest.approx(1.03 * 32**-0.5, rel=2e-3))
    assert (fields["step"]["file"], fields["step"]["code"][:8]) == ("kernels.py", "scores =")


def test_padding_is_not_taken_for_a_causal_mask():
    q, k, v = normal(*QKV)
    is_real = (torch.arange(56, device=DEVICE) <= 32).expand(24, 56)  # query 0 of a causal mask would see just these
    reference = partial(functional.scaled_dot_product_attention, attn_mask=is_real, enable_gqa=True)
    out = flash(q, k, v, (torch.arange(56, device=DEVICE) <= 0).expand(24, 56))
    judgement = match(out, reference, (q, k, v))
    assert judgement.verdict == "defect"
    assert "causal" not in judgement.cause


def test_a_cap_that_is_left_out_is_named():
    args = normal(*QKV)
    code, fields = first(match(flash(*args), attention, args, {"cap": 10.0}))
    assert (code, fields["step"]["operator"]) == ("step-left-out", "tanh")


def test_a_query_that_sees_no_key_is_named_as_a_convention():
    q, k, v = normal((1, 2, 24, 32), (1, 2, 20, 32), (1, 2, 20, 32))
    zeros_for_nan, nan_for_zeros = match(flash, attention, (q, k, v)), match(attention, sdpa, (q, k, v))
    assert (zeros_for_nan.verdict, nan_for_zeros.verdict) == ("inconclusive", "defect")
    assert codes(zeros_for_nan)[0] == codes(nan_for_zeros)[0] == "blind-queries"
    assert zeros_for_nan.where["queries"] == [[0, 3]]


def test_the_mean_of_v_for_a_query_that_sees_no_key_is_named_too():
    q, k, v = normal((1, 2, 24, 32), (1, 2, 20, 32), (1, 2, 20, 32))
    out = flash(q, k, v)
    out[:, :, :4] = v.float().mean(2, keepdim=True)
    code, fields = first(match(out, sdpa, (q, k, v)))
    assert (code, fields["queries"]) == ("blind-queries", [[0, 3]])


def test_a_logarithm_to_base_two_is_named():
    (x,) = normal((32, 50))
    assert "base 2" in match(x.float().logsumexp(-1) / math.log(2), lambda x: x.float().logsumexp(-1), (x,)).cause


def norm_kernel(x, weight, count=None, kept=None, outside=False):
    squares = x.float().square()[:, :kept].sum(-1, keepdim=True) / (count or x.shape[-1])
    return (x / (squares.sqrt() + 1e-6 if outside else (squares + 1e-6).sqrt()) * weight).to(x.dtype)


@pytest.mark.parametrize(
    ("kernel", "code", "facts"),
    [
        (partial(rms_norm, epsilon=1e-5), "other-constant", {"used": pytest.approx(1e-5)}),
        (partial(norm_kernel, outside=True), "outside-root", {}),
        (partial(norm_kernel, count=199), "other-divisor", {"used": 199}),
        (partial(norm_kernel, count=256), "other-divisor", {"used": 256}),
        (partial(norm_kernel, kept=192), "terms-lost", {"lost": [192, 199]}),
        (lambda x, weight: rms_norm(x, torch.ones_like(weight)), "step-left-out", {}),
    ],
)
def test_a_norms_mistakes_are_named(kernel, code, facts):
    x, weight = normal((12, 200), (200,), dtype=torch.float16)
    found, fields = first(match(kernel, rms_norm, (x / 64, weight)))
    assert (found, {key: fields[key] for key in facts}) == (code, facts)


def test_a_mistake_inside_a_fused_operator_is_named():
    x, weight = normal((12, 200), (200,))
    reference = partial(functional.layer_norm, normalized_shape=(200,))
    code, fields = first(match(partial(reference, eps=1e-6), reference, (x / 64,), {"weight": weight}))
    assert (code, fields["value"], fields["used"]) == ("other-constant", 1e-5, pytest.approx(1e-6))


def test_a_constant_that_is_rounded_is_a_narrow_step():
    (x,) = normal((16, 64))
    judgement = match((x.float() * float(torch.tensor(0.3).bfloat16())).bfloat16(), lambda x: x * 0.3, (x,))
    assert (judgement.verdict, judgement.explanations[0]) == ("reduced-precision", ["scalars"])


def test_another_activation_is_named():
    x, *weights = normal((8, 32), (32, 48), (32, 48), (48, 32))
    code, fields = first(match(partial(mlp, activation=functional.relu), mlp, (x / 4, *weights)))
    assert (code, fields["used"]) == ("other-function", "ReLU")


def test_a_mistake_in_some_rows_is_named_with_them():
    x, weight = normal((12, 200), (200,))
    out = torch.cat([rms_norm(x[:8], weight), norm_kernel(x[8:], weight, kept=192)])
    judgement = match(out, rms_norm, (x, weight))
    assert (codes(judgement)[:2], judgement.where["axis 0"]) == (["terms-lost", "in-some-rows"], [[8, 11]])


def test_a_wrong_factor_for_each_row_names_the_argument():
    def reference(x, weight, routing):
        return (x.float() @ weight.float() * routing[:, None]).to(x.dtype)

    x, weight, routing, other = normal((16, 32), (32, 32), (16,), (16,))
    code, fields = first(match(reference(x, weight, other), reference, (x, weight, routing)))
    assert (code, fields["name"]) == ("row-factors", "routing")


def test_zeros_are_not_explained_by_a_change_that_happens_to_give_them():
    args = normal(*QKV)
    out = flash(*args)
    out[:, :, 0] = 0
    assert first(match(out, sdpa, args))[0] == "zeros"


@pytest.mark.parametrize("seed", range(3))
def test_noise_gets_no_cause(seed):
    args = normal(*QKV, seed=seed)
    (noise,) = normal(QKV[0], seed=seed + 10)
    assert codes(match(flash(*args) + noise / 8, attention, args)) == ["too-large", "elements"]
