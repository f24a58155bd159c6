"""`capture` judges every operator that computes, on every call."""

import runpy

import pytest
import torch
from models.small_models import TOKENS, Norm, changed, decoder
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gemmrepro
from gemmrepro.pipeline.cases.case import load_case

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class FaultyLibrary(TorchDispatchMode):
    """Beneath a capture, it stands for a PyTorch in which one operator is wrong."""

    def __init__(self, name):
        super().__init__()
        self.name = name

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ == self.name:
            (out[0] if isinstance(out, tuple) else out)[..., -1] *= 1.5
        return out


def training_step(dtype=torch.bfloat16):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(True), nn.LayerNorm(16)).to(dtype)
    x = model(torch.randn(2, 3, 10, 18).to(dtype))
    functional.scaled_dot_product_attention(x, x, x, is_causal=True).square().mean().backward()


ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_healthy_step_is_judged_whole_and_not_accused(dtype):
    with gemmrepro.capture() as recording:
        training_step(dtype)
    judged = {(x.module, x.call, x.backward) for x in recording.operators}
    assert {("0", "convolution", False), ("1", "native_batch_norm_backward", True), ("2", "silu_", False)} <= judged
    assert ("", f"{ATTENTION}_backward", True) in judged
    assert (recording.suspects, recording.not_judged, recording.products) == ([], {}, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["convolution", "silu_", "native_layer_norm_backward", ATTENTION, f"{ATTENTION}_backward"]
)
def test_a_wrong_operator_is_the_first_suspect_and_its_case_repeats_the_call(name, tmp_path):
    with FaultyLibrary(name), gemmrepro.capture(tmp_path) as recording:
        training_step()
    suspect = recording.suspects[0]
    assert (suspect.call, suspect.judgement.verdict) == (name, "defect")
    call = load_case(suspect.case).series[0].problem
    (source,) = tmp_path.glob(f"{suspect.case.stem.replace('-', '_')}_????????.py")
    functions = runpy.run_path(str(source))
    args = [
        torch.rand(call.shape_of(slot.name)).to(getattr(torch, TORCH_FORMATS[slot.format])) for slot in call.arguments
    ]
    assert gemmrepro.match(functions["kernel"], functions["reference"], args).verdict != "defect"
    with FaultyLibrary(name):
        wrong = functions["kernel"](*args)
    assert gemmrepro.match(wrong, functions["reference"], args).verdict == "defect"


TORCH_FORMATS = {"bf16": "bfloat16", "fp32": "float32"}


def test_a_saved_capture_keeps_a_wrong_operator(tmp_path):
    model = decoder()
    with FaultyLibrary("silu"), gemmrepro.capture() as recording:
        model(TOKENS)
    culprit = gemmrepro.compare(recording.save(tmp_path / "run.json"), lambda: model(TOKENS)).culprit
    assert (culprit.module, culprit.operator, culprit.side) == ("blocks.0.activation", "silu", "left")


@pytest.mark.parametrize(("gain", "suspects"), [(1, []), (1.05, ["blocks.1.norm"])])
def test_a_module_with_its_own_kernel_is_held_to_its_reference(gain, suspects):
    class Fused(Norm):
        def forward(self, x):
            return torch.from_numpy((super().forward(x.float()) * gain).detach().numpy()).to(x.dtype)

    model = changed(decoder(), "blocks.1.norm", __class__=Fused)
    with gemmrepro.capture(references={Fused: Norm.forward}) as recording:
        model(TOKENS)
    assert [x.call for x in recording.operators if x.module == "blocks.1.norm"] == ["Fused"]
    assert [x.module for x in recording.suspects] == suspects


def test_a_layer_that_is_wrong_from_its_second_call_on():
    class Tiring(nn.Linear):
        k = 64

        def forward(self, x):
            k, self.k = self.k, 48
            return functional.linear(x[:, :k], self.weight[:, :k], self.bias)

    layer, x = Tiring(64, 32), torch.randn(8, 64)
    with gemmrepro.capture() as recording:
        layer(x), layer(x)
    assert [x.judgement.verdict for x in recording.suspects] == ["defect"]


@pytest.mark.parametrize("calls", [0, -1, 1.5, "all"])
def test_a_capture_that_would_judge_nothing_is_refused(calls):
    with pytest.raises(ValueError, match="`calls` must be"):
        gemmrepro.capture(calls=calls)


def test_a_linear_layer_with_dropout_has_lost_no_terms():
    class Dropping(nn.Linear):
        def forward(self, x):
            return super().forward(functional.dropout(x, 0.1))

    with gemmrepro.capture() as recording:
        for seed in range(12):
            torch.manual_seed(seed)
            Dropping(32, 64)(torch.randn(1, 32))
    assert (len(recording.products), recording.suspects) == (12, [])


@pytest.mark.filterwarnings("ignore")
def test_nested_tensors_are_counted_and_run():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    with torch.no_grad(), gemmrepro.capture() as recording:
        encoder(torch.randn(2, 4, 16), src_key_padding_mask=torch.arange(4) > torch.tensor([[3], [1]]))
    assert recording.not_judged["not plain tensors"] and not recording.suspects


def test_an_optimiser_that_takes_all_weights_at_once_is_judged_weight_by_weight():
    layer = nn.Linear(8, 8)
    layer(torch.randn(4, 8)).sum().backward()
    with gemmrepro.capture() as recording:
        torch.optim.AdamW(layer.parameters(), foreach=True).step()
    assert [x.shape for x in recording.operators if x.call == "_foreach_addcdiv_"] == [(8, 8), (8,)]
    assert (recording.suspects, recording.not_judged) == ([], {})


@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True, "weight_decay": 0.1}])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_a_fused_optimiser_is_held_to_its_formula(kind, options):
    torch.manual_seed(0)
    layer = nn.Linear(8, 8, device=DEVICE)
    optimiser = kind(layer.parameters(), fused=True, **options)
    for _ in range(2):
        layer(torch.randn(4, 8, device=DEVICE)).square().sum().backward()
        with gemmrepro.capture() as recording:
            optimiser.step()
    assert [x.shape for x in recording.operators if x.call.startswith("_fused_adam")] == [(8, 8), (8,)]
    assert (recording.suspects, recording.not_judged) == ([], {})


@pytest.mark.parametrize(("wrong", "verdict"), [("", "rounding"), ("native_dropout", "defect")])
def test_dropout_is_held_to_the_mask_that_it_drew(wrong, verdict):
    x = torch.randn(16, 16)
    with FaultyLibrary(wrong), gemmrepro.capture() as recording:
        torch.native_dropout(x, 0.25, True)
    assert [(x.call, x.judgement.verdict) for x in recording.operators] == [("native_dropout", verdict)]


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("backend", ["FLASH", "EFFICIENT", "CUDNN"])
def test_each_fused_attention_of_a_gpu_is_judged(backend):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 4, 200, 64).to(DEVICE, torch.bfloat16).requires_grad_() for _ in range(3))
    with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")), gemmrepro.capture() as recording:
        out = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        functional.dropout(out, 0.1).backward(torch.randn_like(out))
    assert sum(backend.lower() in x.call for x in recording.operators) == 2
    assert (recording.suspects, recording.not_judged) == ([], {})


def test_a_capture_changes_no_gradient_and_no_random_number():
    def step():
        model = decoder()
        functional.dropout(checkpoint(model, TOKENS, use_reentrant=False)).sum().backward()
        return [x.grad for x in model.parameters()]

    with gemmrepro.capture() as recording:
        captured = step()
    assert all(map(torch.equal, captured, step())) and not recording.suspects


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [lambda *args: torch.export.export(*args).module(), torch.jit.trace])
def test_a_model_can_be_exported_or_traced_inside_a_capture(trace):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.randn(4, 8)
    with gemmrepro.capture() as recording:
        traced = trace(model, (x,))
        out = traced(x + 1)
    assert torch.equal(out, model(x + 1)) and torch.equal(traced(x), model(x))
    assert recording.products and not recording.suspects
