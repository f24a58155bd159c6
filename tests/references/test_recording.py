"""The graph of a reference computes what the reference does, in pieces too, and recording it changes nothing."""

import math
import warnings
from functools import partial

import pytest
import torch
from references.kernels import DEVICE, Flash, attention, behind, codes, flash, normal, rms_norm, sdpa
from torch.nn import functional

from gemmrepro import match
from gemmrepro.references import convolutions, findings, pieces, placeholders, playing, rewrites, windows
from gemmrepro.references.outputs import named
from gemmrepro.references.recording import in_detail, record
from gemmrepro.references.windows import Window


def writes_through_views(x):
    out = torch.empty(4, 6, dtype=x.dtype, device=x.device)
    left, right = out.split([2, 4], 1)
    row = out[1]
    left.copy_(x[:, :2])
    right.T[:] = x[:, 2:].T * 2
    out.diagonal().add_(1)
    out[2:, ::2] **= 2
    return out, row + 1


def depends_on_data(x):
    counts = (x > 0).sum(1).tolist()
    parts = [x[row, :count].sum() for row, count in enumerate(counts)]
    out = x.clone()
    out[x < 0] = 3
    return torch.stack(parts) * x.abs().max().item(), out, x[x > 0], x.masked_select(x < 0) if x.sum() > -99 else x


def mixes_integers(x):
    positions = torch.arange(6, device=x.device)
    return x * (positions / 4).to(x.dtype) + torch.tensor([0.5], dtype=x.dtype, device=x.device) + (x > 0)


def uses_out_and_in_place_views(x):
    out = x.new_zeros(4, 4)
    torch.mm(x, x.T, out=out)
    return out.clone().t_().unsqueeze_(0), x @ x[0]


def uses_autograd(x):
    x = x.detach().requires_grad_()
    functional.layer_norm(x, (6,)).softmax(-1).square().sum().backward()
    return x.grad


FUNCTIONS = [writes_through_views, depends_on_data, mixes_integers, uses_out_and_in_place_views, uses_autograd]


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_graph_gives_the_references_values(function, is_large, monkeypatch):
    (x,) = normal((4, 6), dtype=torch.float64)
    expected = named(function(x))
    if is_large:
        monkeypatch.setattr(placeholders, "_MANY_ELEMENTS", 1)
    outputs = record(lambda: named(function(x))).outputs
    for graph in (outputs, in_detail(outputs)):
        torch.testing.assert_close(dict(zip(graph, playing.play(list(graph.values())), strict=True)), expected)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
@pytest.mark.parametrize("seed", range(4))
def test_a_healthy_recurrent_layer_passes(kind, seed):
    torch.manual_seed(seed)
    layer = kind(8, 16).to(DEVICE)
    (x,) = normal((5, 2, 8), dtype=torch.float32, seed=seed)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert match(layer(x)[0], lambda x: layer(x)[0], (x,)).verdict == "rounding"


@pytest.mark.parametrize("has_bias", [True, False])
def test_the_cells_of_a_gpu_are_rewritten_as_the_same_functions(has_bias):
    x, hidden, cell = normal((3, 8), (3, 16), (3, 16), dtype=torch.float64)

    def rewritten(op, layer, state):
        products = x @ layer.weight_ih.T, hidden @ layer.weight_hh.T
        return rewrites.ALWAYS[op.default](*products, state, layer.bias_ih, layer.bias_hh)

    lstm, gru = (kind(8, 16, has_bias).to(DEVICE, torch.float64) for kind in (torch.nn.LSTMCell, torch.nn.GRUCell))
    torch.testing.assert_close(rewritten(torch.ops.aten._thnn_fused_lstm_cell, lstm, cell)[:2], lstm(x, (hidden, cell)))
    torch.testing.assert_close(rewritten(torch.ops.aten._thnn_fused_gru_cell, gru, hidden)[0], gru(x, hidden))


@pytest.mark.slow
def test_a_compiled_reference_is_followed():
    (x,) = normal((5, 2, 8), dtype=torch.float32)
    assert match(x.exp() + 1, torch.compile(lambda x: x.exp() + 1, backend="eager"), (x,)).verdict == "rounding"


@pytest.mark.skipif(not hasattr(torch, "_grouped_mm"), reason="needs a newer PyTorch")
def test_pytorchs_grouped_and_scaled_products_are_followed():
    x, weights = normal((16, 32), (2, 32, 16))
    ends = torch.tensor([6, 16], dtype=torch.int32, device=DEVICE)
    out = torch.cat([x[:6].float() @ weights[0].float(), x[6:].float() @ weights[1].float()]).bfloat16()
    assert match(out, torch._grouped_mm, (x, weights, ends)).verdict == "rounding"
    assert match(out, torch._grouped_mm, (x, weights, ends - ends.new_tensor([1, 0]))).verdict == "defect"
    a, b, scale = x.to(torch.float8_e4m3fn), weights[0].to(torch.float8_e4m3fn), torch.tensor(0.5, device=DEVICE)
    out = a.float() @ b.float() / 4
    assert match(out, torch._scaled_mm, (a, b, scale, scale), {"out_dtype": torch.float32}).verdict == "rounding"


def test_the_users_tensors_module_and_random_state_are_left_alone():
    module = torch.nn.BatchNorm1d(6).to(DEVICE)
    (x,) = normal((8, 6), dtype=torch.float32)
    before = x.clone(), {name: each.clone() for name, each in module.state_dict().items()}, torch.get_rng_state()

    def reference(x):
        module(x.mul_(2)).square().sum().backward()
        return module.bias.grad

    assert match(lambda x: x.zero_()[0] + 1, reference, (x,)).verdict == "defect"
    torch.testing.assert_close((x, dict(module.state_dict()), torch.get_rng_state()), before, rtol=0, atol=0)
    assert module.bias.grad is None


def test_a_kernel_that_overwrites_its_upstream_gradient_does_not_change_the_references():
    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda context, x: 2 * x)
        backward = staticmethod(lambda context, upstream: upstream.mul_(2))

    assert match(Doubling.apply, lambda x: 2 * x, normal((4, 8)), gradients=True).verdict == "rounding"


def test_the_kernels_copies_have_the_arguments_strides():
    (x,) = normal((6, 16))
    given, seen = x[1:, 3:9].T, []
    match(lambda x: seen.append(x) or x.exp(), torch.exp, (given,))
    assert (seen[0].stride(), seen[0].storage_offset()) == (given.stride(), given.storage_offset())
    assert seen[0].data_ptr() != given.data_ptr()


def test_a_large_tensor_that_the_reference_keeps_can_still_be_used(monkeypatch):
    monkeypatch.setattr(placeholders, "_MANY_ELEMENTS", 1)
    kept, (x,) = [], normal((4, 8))
    match(x * 2 + 1, lambda x: kept.append(x * 2) or kept[0] + 1, (x,))
    assert torch.equal(kept[0] + 0, x * 2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_works_without_gradient_mode(mode):
    with mode():
        args = normal(*[(1, 2, 16, 32)] * 3)
        assert match(Flash.apply, sdpa, args, gradients=True).verdict == "rounding"
        assert match(flash(*args) * 1.1, sdpa, args).verdict == "defect"


@torch.library.custom_op("gemmrepro_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def fills_memory_unseen(x):
    out = torch.empty_like(x)
    with torch._C._DisableTorchDispatch():
        out.copy_(x + 1)
    return out


@pytest.mark.parametrize(
    ("reference", "named_in_cause"),
    [
        (opaque, "gemmrepro_tests.opaque"),
        (lambda x: functional.dropout(x, 0.5), "random"),
        (lambda x: torch.from_numpy(x.cpu().numpy() + 1), "numpy"),
        (lambda x: ((x + 1).view(torch.int32) & -2).view(torch.float32), "bits"),
        (fills_memory_unseen, "empty"),
    ],
)
def test_an_operator_that_cannot_be_followed_is_named(reference, named_in_cause):
    (x,) = normal((4, 8), dtype=torch.float32)
    judgement = match(x + 1, reference, (x,))
    assert (judgement.verdict, judgement.permitted, codes(judgement)[0]) == ("inconclusive", False, "unfollowed")
    assert named_in_cause in judgement.cause


# ---- In pieces


@pytest.fixture
def largest_played(monkeypatch):
    """Makes everything count as large, and gives the size of the largest value in fp64 that is then computed."""
    for module, name, value in [
        (pieces, "LARGE", 1 << 13),
        (playing, "LARGE", 1 << 13),
        (pieces, "_PIECE", 1 << 13),
        (placeholders, "_MANY_ELEMENTS", 1 << 12),
        (windows, "_MOST_IN_A_WINDOW", 1 << 11),
        (findings, "MOST_WORK", 1 << 16),
    ]:
        monkeypatch.setattr(module, name, value)
    sizes, call = [], playing._call

    def noting(*arguments):
        value = call(*arguments)
        sizes.append(value.numel() * value.is_floating_point())
        return value

    monkeypatch.setattr(playing, "_call", noting)
    return lambda: max(sizes)


@pytest.mark.parametrize("shape", [(2, 4, 64, 16), (1, 1, 256, 16)])
@pytest.mark.parametrize("reference", [attention, sdpa])
def test_attention_and_its_gradients_are_judged_in_pieces(reference, shape, largest_played):
    assert match(Flash.apply, reference, normal(*[shape] * 3), gradients=True).verdict == "rounding"
    assert largest_played() <= 1 << 13


def test_a_large_wrong_output_is_explained_from_a_window(largest_played):
    q, k, v = normal((2, 4, 64, 16), (2, 2, 64, 16), (2, 2, 64, 16))
    distance = behind(q, k)
    judgement = match(flash(q, k, v, (distance >= 0) & (distance <= 20)), attention, (q, k, v), {"window": 20})
    assert (codes(judgement)[0], judgement.where["queries"]) == ("other-keys", [[20, 63]])
    assert largest_played() <= 1 << 13


def test_one_wrong_element_of_a_large_output_is_found(largest_played):
    args = normal((64, 256), (256,))
    out = rms_norm(*args)
    out[50, 9] += 0.25
    judgement = match(out, rms_norm, args)
    assert (judgement.verdict, judgement.element.index) == ("defect", [50, 9])
    assert judgement.where == {"axis 0": [[50, 50]], "axis 1": [[9, 9]]}


def test_a_narrow_step_does_not_excuse_a_fault_in_another_window(largest_played):
    x, weight = normal((64, 256), (256,))
    out = rms_norm(x, torch.ones_like(weight)) * weight
    assert match(out, rms_norm, (x, weight), allow=["intermediates"]).permitted is True
    place = int(out[50].abs().argmax())
    out[50, place] *= 1.1
    assert match(out, rms_norm, (x, weight), allow=["intermediates"]).permitted is False


def test_a_large_convolution_is_played_a_few_samples_at_a_time(monkeypatch):
    monkeypatch.setattr(convolutions, "_MOST_COPIES", 1 << 10)
    args = [each.cpu() for each in normal((5, 4, 8, 8), (6, 2, 3, 3), (6,), dtype=torch.float64)]
    convolution = partial(functional.conv2d, groups=2)
    assert match(convolution, convolution, args, gradients=True).verdict == "rounding"


@pytest.mark.parametrize("spans", [((0, 1, 1),), ((1, 2, 2), (2, 3, 5)), ((3, 0, 4),)])
def test_a_window_has_the_wholes_values(spans):
    args = normal((2, 4, 12, 8), (2, 2, 12, 8), (2, 2, 12, 8))
    node, window = record(lambda: named(attention(*args, window=5, cap=math.e))).outputs["out"], Window(spans)
    whole, part = playing.play([node, window.of(node)])
    torch.testing.assert_close(part, window.of_tensor(whole))


@pytest.mark.slow  # it imports PyTorch's compiler
@pytest.mark.parametrize("is_large", [False, True])
def test_flex_attention_can_be_the_reference(is_large, request):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def reference(q, k, v):
        mask = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < 20), None, None, 64, 64, DEVICE)
        return flex_attention(q, k, v, lambda score, *_: 5 * torch.tanh(score / 5), mask, enable_gqa=True)

    if is_large:
        request.getfixturevalue("largest_played")
    args, gradients = normal((1, 4, 64, 32), (1, 2, 64, 32), (1, 2, 64, 32)), DEVICE == "cuda"  # a CPU has no backward
    with warnings.catch_warnings(action="ignore"):  # that it is slow unless it is compiled
        right, wide = (
            match(partial(attention, window=window, cap=5), reference, args, gradients=gradients) for window in (20, 21)
        )
    assert (right.verdict, wide.verdict) == ("rounding", "defect")
    assert "the window is one key too wide" in wide.outputs[0].cause
