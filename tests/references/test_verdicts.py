"""What passes against a reference, and what does not."""

import math
from functools import partial, reduce

import pytest
import torch
from references.kernels import (
    DEVICE,
    Flash,
    attention,
    behind,
    codes,
    flash,
    mlp,
    normal,
    rms_norm,
    routed_experts,
    sdpa,
)
from torch.nn import functional

from gemmrepro import match
from gemmrepro.references import closer_look, verdict
from gemmrepro.references.screen import Screened

HALVES = [torch.bfloat16, torch.float16]
QKV = [(1, 2, 48, 32)] * 3


def in_fp32(function):
    """A kernel that rounds only its result."""
    return lambda *args: function(*(x.float() if x.is_floating_point() else x for x in args)).to(args[0].dtype)


def scan(x, decay):
    state, out = torch.zeros_like(x[0], dtype=torch.float32), torch.empty_like(x)
    for step in range(len(x)):
        state = state * decay.float().sigmoid() + x[step]
        out[step] = state
    return out


def rotary(x, angles):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return (
        torch.view_as_real(pairs * torch.polar(torch.ones_like(angles.float()), angles.float())).flatten(-2).to(x.dtype)
    )


OPERATORS = {
    "rms norm": (rms_norm, [(6, 96), (96,)]),
    "layer norm": (lambda x, w, b: functional.layer_norm(x, w.shape, w, b), [(6, 96), (96,), (96,)]),
    "group norm": (lambda x, w: functional.group_norm(x, 2, w), [(2, 4, 5, 6), (4,)]),
    "batch norm": (lambda x, w: functional.batch_norm(x, None, None, w, training=True), [(3, 4, 20), (4,)]),
    "log softmax": (lambda x: x.log_softmax(-1), [(5, 200)]),
    "loss": (lambda x, y: functional.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="sum"), [(5, 40), (5, 40)]),
    "convolution": (partial(functional.conv1d, padding=1, groups=2), [(2, 8, 20), (6, 4, 3), (6,)]),
    "pooling": (lambda x: functional.max_pool2d(functional.gelu(x), 2), [(1, 3, 8, 8)]),
    "cumulative sum": (lambda x: x.cumsum(-1), [(4, 100)]),
    "scan": (scan, [(6, 24), (24,)]),
    "rotary": (rotary, [(5, 16), (5, 8)]),
    "MLP": (mlp, [(6, 32), (32, 48), (32, 48), (48, 32)]),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("operator", OPERATORS)
def test_a_kernel_in_fp32_passes_and_one_that_is_slightly_off_does_not(operator, dtype):
    reference, shapes = OPERATORS[operator]
    args = normal(*shapes, dtype=dtype)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert match(in_fp32(reference), reference, args, gradients=True).verdict == "rounding"
        out = in_fp32(reference)(*args)
    out.view(-1)[out.abs().argmax()] *= 1.25 if dtype == torch.bfloat16 else 1.001
    assert not match(out, reference, args).permitted


@pytest.mark.parametrize("operator", OPERATORS)
def test_the_references_own_output_passes(operator):
    reference, shapes = OPERATORS[operator]
    assert match(reference, reference, normal(*shapes, seed=1)).verdict == "rounding"


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("reference", [attention, sdpa])
def test_flash_attention_passes_forward_and_backward(reference, dtype):
    judgement = match(Flash.apply, reference, normal(*QKV, dtype=dtype), gradients=True)
    assert [(each.name, each.verdict) for each in judgement.outputs] == [
        (name, "rounding") for name in ("out", "q.grad", "k.grad", "v.grad")
    ]
    assert judgement.permitted is True


def written_out(q, k, v):
    scores = q.float() @ k.float().mT / math.sqrt(q.shape[-1])
    scores = scores + torch.full_like(scores[0, 0], -math.inf).triu(1)
    weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return (weights / weights.sum(-1, keepdim=True) @ v.float()).to(q.dtype)


def through_lse(q, k, v):
    scores = (q.float() @ k.float().mT / math.sqrt(q.shape[-1])).masked_fill(behind(q, k) < 0, -math.inf)
    return ((scores - scores.logsumexp(-1, keepdim=True)).exp() @ v.float()).to(q.dtype)


def through_logarithm(q, k, v):
    scores = (q.float() @ k.float().mT / math.sqrt(q.shape[-1])).masked_fill(behind(q, k) < 0, -math.inf)
    return (scores.log_softmax(-1).exp() @ v.float()).to(q.dtype)


@pytest.mark.parametrize("reference", [attention, written_out, through_lse, through_logarithm])
def test_the_rounded_output_in_a_flash_backward_pass_is_permitted_where_it_is_loudest(reference):
    q, k, v = normal(*QKV)
    assert match(Flash.apply, reference, (q, k + 2, v + 4), gradients=True).verdict == "rounding"


def test_a_wrong_gradient_is_named():
    judgement = match(lambda *args: Flash.apply(*args, 1.05), attention, normal(*QKV), gradients=True)
    assert [each.verdict for each in judgement.outputs] == ["rounding", "defect", "rounding", "rounding"]
    assert (judgement.verdict, judgement.name, judgement.permitted) == ("defect", "q.grad", False)
    assert "`q.grad`" in judgement.cause


def llama_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_further_rounding_needs_permission_and_its_line_is_named(dtype):
    args = normal((8, 256), (256,), dtype=dtype)
    judgement = match(llama_norm, rms_norm, args)
    assert (judgement.verdict, judgement.narrow, judgement.permitted) == ("reduced-precision", ["intermediates"], False)
    assert "normalised = wide * torch.rsqrt" in judgement.cause
    assert match(llama_norm, rms_norm, args, allow=["intermediates"]).permitted is True
    assert match(llama_norm, rms_norm, args, allow=["tf32"]).permitted is False


def test_a_kernel_may_round_where_the_reference_does_and_need_not():
    args = normal((8, 256), (256,))
    assert match(llama_norm, llama_norm, args).verdict == match(rms_norm, llama_norm, args).verdict == "rounding"


def test_rounded_scores_are_a_narrow_step():
    judgement = match(partial(flash, round_scores=True), attention, [2 * each for each in normal(*QKV)])
    assert (judgement.verdict, judgement.explanations[0]) == ("reduced-precision", ["intermediates"])


def test_permission_for_intermediates_excuses_no_fault():
    x, weight = normal((8, 256), (256,))
    out = llama_norm(x, weight)
    out[3, 7] *= 1.1
    assert match(out, rms_norm, (x, weight), allow=["intermediates"]).permitted is False


def to_tf32(x):
    return (x.view(torch.int32) & -8192).view(torch.float32)


def test_one_rounded_number_is_not_taken_for_another_constant():
    """With a single row, rounding its factor is a gain, which some epsilon would give as well."""

    def kernel(x, weight):
        return (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6).to(x.dtype) * weight).to(
            x.dtype
        )

    for seed in range(6):
        args = normal((1, 1500), (1500,), dtype=HALVES[seed % 2], seed=seed)
        assert match(kernel, rms_norm, args, allow=["intermediates"]).permitted is True


def test_another_algorithm_may_leave_a_rounding_where_the_reference_has_zeros():
    def reference(x):
        return functional.pad(x.cumsum(0)[:-1], (0, 0, 1, 0))

    (x,) = normal((8, 64), dtype=torch.float32)
    out = x.sum(0) - x.flip(0).cumsum(0).flip(0)
    assert out[0].any()
    assert match(out, reference, (x,)).verdict == "rounding"


def test_one_chain_of_equal_terms_only_rounds():
    x = torch.full((4, 3000), 0.3)
    out = torch.from_numpy(x.numpy().cumsum(1)[:, -1])
    assert match(out, lambda x: x.sum(1), (x,)).verdict == "rounding"


def test_values_that_all_round_one_way_are_no_gain():
    (x,) = normal((8, 300), dtype=torch.float16)
    kernel = in_fp32(lambda x: 2 * torch.sigmoid(2 * x) - 1)
    assert match(kernel, in_fp32(torch.tanh), (x / 100,)).verdict == "rounding"


def test_a_number_may_be_rounded_where_the_references_operator_rounds_it():
    x = torch.tensor([7.2643e-08] + [6.8545e-07, 7.7114e-07, 2.1607e-06] * 21).bfloat16()
    assert match(x + 1e-8, lambda x: x + 1e-8, (x,)).verdict == "rounding"


def test_an_operator_that_rounds_twice_excuses_its_own_values_only():
    x = normal((6144,))[0].cpu()
    assert match(x.pow(3.0), lambda x: x.pow(3.0), (x,)).verdict == "rounding"
    assert match(x.pow(3.0) * 1.01, lambda x: x.pow(3.0), (x,)).permitted is False


def test_a_constant_that_is_off_by_a_rounding_in_fp32_is_the_same_constant():
    x = torch.rand(2, 3, 4, 4, generator=torch.Generator().manual_seed(0)) * 18 - 9
    enlarged = partial(functional.interpolate, scale_factor=1.7, mode="bilinear")
    assert match(enlarged, enlarged, (x,)).verdict == "rounding"


def test_tf32_needs_permission():
    x, first, second = normal((16, 64), (64, 64), (64, 32), dtype=torch.float32)
    out = to_tf32((to_tf32(x) @ to_tf32(first)).relu()) @ to_tf32(second)

    def reference(x, first, second):
        return (x @ first).relu() @ second

    assert match(out, reference, (x, first, second)).narrow == ["tf32"]
    assert match(out, reference, (x, first, second), allow="tf32").permitted is True


def test_an_output_that_is_narrower_than_the_promise_is_no_rounding():
    args = normal((4, 64), (64,), dtype=torch.float32)
    judgement = match(rms_norm(*args).bfloat16(), rms_norm, args)
    assert (judgement.verdict, codes(judgement)) == ("reduced-precision", ["narrow-output"])


def test_arguments_that_were_widened_for_the_reference_keep_the_kernels_format():
    args = normal(*QKV)
    assert match(flash(*args), attention, [each.float() for each in args]).verdict == "rounding"


def test_fp64_is_held_to_fp64():
    (x,) = normal((4, 64), dtype=torch.float64)
    assert match(x.softmax(-1), torch.softmax, (x, -1)).verdict == "rounding"
    assert match(x.float().softmax(-1).double(), torch.softmax, (x, -1)).permitted is False


def test_small_elements_are_not_excused_by_large_ones():
    (x,) = normal((4, 256), dtype=torch.float32)
    out = (8 * x).exp()
    assert match(out.where(out > 1e-3, 0), lambda x: (8 * x).exp(), (x,)).verdict == "defect"


def test_attention_in_fp8_may_round_its_weights_to_fp8_but_may_not_be_wrong():
    q, k, v = normal(*QKV, dtype=torch.float8_e4m3fn)

    def reference(q, k, v):
        return ((q.float() @ k.float().mT / 6).softmax(-1) @ v.float()).bfloat16()

    scores = q.float() @ k.float().mT / 6
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    out = (256 * weights).to(q.dtype).float() @ v.float() / (256 * weights.sum(-1, keepdim=True))
    assert match(out.bfloat16(), reference, (q, k, v)).verdict == "rounding"
    assert match((1.15 * out).bfloat16(), reference, (q, k, v)).verdict == "defect"


def test_under_autocast_the_references_casts_give_the_format():
    def reference(q, k, v):
        with torch.autocast(DEVICE, torch.bfloat16):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    args = normal(*QKV, dtype=torch.float32)
    assert match(flash(*(each.bfloat16() for each in args)), reference, args).verdict == "rounding"


# ---- Choices


def test_other_routing_at_a_near_tie_is_no_defect_but_other_routing_elsewhere_is():
    x, router, experts = normal((48, 32), (32, 6), (6, 32, 32))
    router = router / 4
    logits = x.float() @ router.float()
    best = logits.topk(3).indices
    gaps = logits.gather(1, best[:, 1:2]) - logits.gather(1, best[:, 2:])
    token = int(gaps.argmin())
    # Its second and third experts are brought to within a rounding of each other.
    column = best[token, 2]
    router[:, column] += (x[token] * gaps[token] / x[token].float().square().sum()).to(x.dtype)
    logits = x.float() @ router.float()

    def with_swap(token):
        swapped, (second, third) = logits.clone(), logits[token].topk(3).indices[1:]
        swapped[token, [second, third]] = logits[token, [third, second]]
        return routed_experts(x, router, experts, swapped)

    assert match(with_swap(token), routed_experts, (x, router, experts)).verdict == "rounding"
    assert match(with_swap(int(gaps.argmax())), routed_experts, (x, router, experts)).verdict == "defect"


def test_a_quantising_kernel_may_round_a_tie_either_way():
    def reference(x):
        scale = x.float().abs().amax(-1, keepdim=True) / 127
        return (x / scale).round().to(torch.int8), scale

    def kernel(x, top=127):
        largest = x.float().abs().amax(-1, keepdim=True)
        return (x.float() * (top / largest) + 0.5).floor().to(torch.int8), largest / 127

    args = normal((16, 256))
    assert not torch.equal(kernel(*args)[0], reference(*args)[0])
    assert match(kernel, reference, args).verdict == "rounding"
    assert match(partial(kernel, top=126), reference, args).verdict == "defect"


# ---- NaNs and infinities


def test_a_stray_nan_is_a_defect():
    args = normal((4, 64), (64,))
    out = rms_norm(*args)
    out[2, 5] = math.nan
    judgement = match(out, rms_norm, args)
    assert (judgement.verdict, judgement.element.index, judgement.errors.non_finite) == ("defect", [2, 5], 1)


def test_a_kernel_may_overflow_where_the_reference_does_and_need_not():
    def reference(x):
        return x * x / 1000

    x = torch.tensor([1.0, 300.0], dtype=torch.float16, device=DEVICE)
    assert reference(x)[1] == math.inf
    assert match(reference, reference, (x,)).verdict == match(in_fp32(reference), reference, (x,)).verdict == "rounding"


def test_an_infinity_that_the_reference_gives_must_be_there():
    x = torch.tensor([[1.0, -math.inf, 2.0]], device=DEVICE)
    assert match(x.log_softmax(-1), torch.log_softmax, (x, -1)).verdict == "rounding"
    assert match(x.log_softmax(-1).clamp_min(-100), torch.log_softmax, (x, -1)).verdict == "defect"


# ---- A plain product


def test_a_plain_product_goes_to_the_judge_of_products():
    x, weight, bias = normal((2, 12, 200), (40, 200), (40,))
    healthy = match(in_fp32(functional.linear), functional.linear, (x, weight, bias))
    assert (healthy.verdict, healthy.permitted, len(healthy.outputs)) == ("rounding", True, 1)
    short = in_fp32(functional.linear)(x[..., :192], weight[:, :192], bias)
    faulty = match(short, functional.linear, (x, weight, bias))
    assert (faulty.verdict, faulty.permitted, faulty.where["k"]) == ("defect", False, [[192, 199]])


# ---- The screen


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_the_screen_passes_nothing_that_the_full_judgement_fails(seed, monkeypatch):
    """Each fault is made as large as the screen lets through."""
    generator = torch.Generator().manual_seed(seed)
    reference, kernel, shapes = [(attention, flash, QKV), (rms_norm, rms_norm, [(8, 64), (64,)])][seed % 2]
    args = normal(*shapes, seed=seed, dtype=[*HALVES, torch.float32][seed % 3])
    out = kernel(*args)
    noise = torch.randn(out.shape, generator=generator).to(DEVICE)
    pattern = [noise, out.float(), noise * (noise.abs() > 3)][seed // 4]
    for size in (2.0**-bits for bits in range(4, 26)):
        faulty = (out + size * pattern * out.float().abs().mean()).to(out.dtype)
        if match(faulty, reference, args).element is None:
            break
    screen = verdict.screen

    def passing_nothing(nodes, outs, precision, *kind):
        return [
            Screened(each.errors, torch.ones_like(out))
            for each, out in zip(screen(nodes, outs, precision), outs, strict=True)
        ]

    monkeypatch.setattr(verdict, "screen", passing_nothing)
    monkeypatch.setattr(closer_look, "screen", passing_nothing)
    in_full = match(faulty, reference, args)
    assert (in_full.verdict, in_full.element is None) == ("rounding", False)


def test_a_short_sum_in_a_narrow_accumulator_is_not_accused():
    """Its terms are multiples of 1/128, so some additions are exact, and the error is unlike any simulated one."""
    terms = torch.randint(-127, 128, (20, 1000), generator=torch.Generator().manual_seed(0)).div(128).bfloat16()
    out, reference = sum(terms.to(DEVICE)), in_fp32(lambda x: x.sum(0))
    assert match(out, reference, (terms.to(DEVICE),)).verdict in ("inconclusive", "reduced-precision")
    assert match(out, reference, (terms.to(DEVICE),), allow=["accumulator"]).permitted


def test_a_sum_of_two_rounded_parts_passes_if_partials_are_allowed():
    x, y = normal((2, 100, 24), (2, 100, 40), dtype=torch.float16)
    out = (x.float().mT @ y.float()).half().sum(0)
    reference = in_fp32(lambda x, y: x.flatten(0, 1).T @ y.flatten(0, 1) * 1)
    assert match(out, reference, (x, y)).verdict != "defect"
    assert match(out, reference, (x, y), allow=["partials"]).permitted


def convolved_in_halves(rows):
    """Those rows of the output are the sum of two rounded halves, and the others are rounded once."""
    x, weight = normal((2, 20, 60, 14), (3, 20, 5, 5), dtype=torch.float16)
    reference = functional.conv2d
    out = in_fp32(reference)(x, weight)
    halves = [in_fp32(reference)(*pair) for pair in zip(x.chunk(2, 1), weight.chunk(2, 1), strict=True)]
    out[..., rows, :] = sum(halves)[..., rows, :]
    return out, reference, (x, weight)


def test_partial_sums_that_are_rounded_in_only_some_rows_are_not_accused():
    out, reference, (x, weight) = convolved_in_halves(slice(50, None))
    assert match(out, reference, (x, weight)).verdict == "inconclusive"
    assert match(out, reference, (x, weight), allow=["partials"]).permitted
    out[..., 50:, :] *= 1.01
    assert not match(out, reference, (x, weight), allow=["partials"]).permitted


def test_partial_sums_do_not_excuse_scattered_rows_that_are_no_tile():
    out, reference, (x, weight) = convolved_in_halves(slice(None, None, 5))
    assert not match(out, reference, (x, weight), allow=["partials"]).permitted


@pytest.mark.parametrize("parts", [1, 2])
def test_a_narrow_accumulator_that_stops_growing_passes_only_if_it_is_allowed_and_replayed(parts):
    (x,) = normal((1999, 96))
    x = 1 + x / 4
    x[1200:] *= -1.5  # so that the sums on the way are far larger than the total
    totals = [reduce(torch.add, part) for part in x.chunk(parts)]
    out = torch.stack(totals).sum(0)
    reference = partial(torch.sum, dim=0)
    assert match(out, reference, (x,), allow=["accumulator"]).permitted
    assert not match(out, reference, (x,), allow=["partials", "intermediates"]).permitted
    out[5] += 1000
    assert not match(out, reference, (x,), allow=["accumulator"]).permitted
