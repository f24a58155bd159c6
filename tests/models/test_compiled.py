"""Compiled code is held to the graph that it was compiled from."""

import operator

import pytest
import torch
from models.small_models import TOKENS, changed, decoder, unfused
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional

import gemmrepro

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def afresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def confusing(right, wrong):
    """A compiler that takes the last call of one function for another."""

    def backend(graph, inputs):
        for node in graph.graph.find_nodes(op="call_function", target=right)[-1:]:
            node.target = wrong
        graph.recompile()
        return graph

    return backend


def of_compiled_code(recording):
    return [(x.backward, x.judgement.verdict) for x in recording.operators if x.call == "torch.compile"]


@pytest.mark.parametrize(("wrong", "verdict"), [(operator.add, "rounding"), (operator.sub, "defect")])
def test_a_function_that_was_compiled_before_the_capture_is_judged(wrong, verdict):
    function, x = torch.compile(lambda x: x.sin() + x, backend=confusing(operator.add, wrong)), torch.randn(8, 32)
    outside = function(x)
    with gemmrepro.capture() as recording:
        assert torch.equal(function(x), outside)
    assert (of_compiled_code(recording), recording.not_judged) == ([(False, verdict)], {})


@pytest.mark.parametrize(("wrong", "verdict"), [("mul", "rounding"), ("add", "defect")])
def test_the_backward_pass_is_judged(wrong, verdict):
    of_gradients = confusing(torch.ops.aten.mul.Tensor, getattr(torch.ops.aten, wrong).Tensor)
    backend = aot_autograd(fw_compiler=lambda graph, inputs: graph, bw_compiler=of_gradients)
    model = torch.compile(nn.Sequential(nn.Linear(32, 32), nn.RMSNorm(32)), backend=backend)
    with gemmrepro.capture() as recording:
        (model(torch.randn(8, 32)) * torch.randn(8, 32)).sum().backward()
    assert of_compiled_code(recording) == [(False, "rounding"), (True, verdict)]


@pytest.mark.parametrize(("wrong", "verdict"), [(torch.tanh, "rounding"), (torch.sin, "defect")])
def test_a_deep_graph_is_held_to_its_own_error_as_written(wrong, verdict):
    def deep(x):
        for weight in weights:
            x = x + torch.tanh(x @ weight)
        return x

    weights = [torch.randn(32, 32) / 8 for _ in range(16)]
    with gemmrepro.capture() as recording:
        torch.compile(deep, backend=confusing(torch.tanh, wrong))(torch.randn(8, 32))
    assert of_compiled_code(recording) == [(False, verdict)]


def test_what_it_writes_in_place_is_judged_and_written_once():
    def update(state, x):
        state.mul_(0.5).add_(x.tanh())

    state, x = torch.ones(8, 32), torch.randn(8, 32)
    wrong = torch.compile(update, backend=lambda graph, inputs: lambda *args: [*graph(*args), args[0].neg_()][:-1])
    with gemmrepro.capture() as recording:
        torch.compile(update, backend="aot_eager")(state, x)
        wrong(state.clone(), x)
    assert torch.equal(state, 0.5 + x.tanh())
    assert of_compiled_code(recording) == [(False, "rounding"), (False, "defect")]


def test_a_graph_that_draws_random_numbers_is_listed():
    with gemmrepro.capture() as recording:
        torch.compile(lambda x: functional.dropout(x) + 1, backend="aot_eager")(torch.randn(8, 32))
    assert not recording.suspects and any("torch.compile" in reason for reason in recording.not_judged)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_compiled_against_eager_is_compared_exactly(mode):
    left, right = unfused(decoder()), torch.compile(decoder(), backend="aot_eager")
    with mode():
        difference = gemmrepro.compare(lambda: left(TOKENS), lambda: right(TOKENS))
    assert (difference.verdict, difference.is_exact) == ("rounding", True), str(difference)


def test_a_mistake_far_below_rounding_is_named_inside_compiled_code():
    left, right = unfused(decoder()), changed(decoder(), "blocks.1.norm", epsilon=1e-5)
    right = torch.compile(right, backend="aot_eager")
    culprit = gemmrepro.compare(lambda: left(TOKENS), lambda: right(TOKENS)).culprit
    assert (culprit.module, culprit.argument.values) == ("blocks.1.norm", (1e-6, 1e-5))


def test_layers_that_are_compiled_one_by_one_keep_their_names():
    left, right = unfused(decoder()), changed(decoder(), "blocks.1.norm", epsilon=1e-5)
    for block in right.blocks:
        block.compile(backend="aot_eager")
    assert gemmrepro.compare(lambda: left(TOKENS), lambda: right(TOKENS)).culprit.module == "blocks.1.norm"


def test_a_miscompiled_model_is_a_defect():
    model = decoder()
    wrong = torch.compile(model, backend=confusing(functional.silu, functional.relu))
    difference = gemmrepro.compare(lambda: model(TOKENS), lambda: wrong(TOKENS))
    assert (difference.verdict, difference.culprit.side) == ("defect", "right")


def test_gradients_of_compiled_code_are_compared_exactly():
    def gradients(model):
        return torch.autograd.grad(model(TOKENS).square().sum(), list(model.parameters()))

    left, right = unfused(decoder()), torch.compile(decoder(), backend="aot_eager")
    difference = gemmrepro.compare(lambda: gradients(left), lambda: gradients(right))
    assert (difference.verdict, difference.is_exact) == ("rounding", True), str(difference)


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductors_kernels_are_not_accused(mode):
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.LayerNorm(512), nn.Linear(512, 64)).to(DEVICE)
    compiled, x = torch.compile(model, mode=mode), torch.randn(128, 256, device=DEVICE)
    with torch.autocast(DEVICE), gemmrepro.capture() as recording:
        for _ in range(3):
            model.zero_grad()
            compiled(x).sum().backward()
    assert of_compiled_code(recording) == [(False, "rounding"), (True, "rounding")] * 3, str(recording)
