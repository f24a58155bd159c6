"""Every product that PyTorch computes is judged, or else listed as not judged."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional

import gemmrepro

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
E4M3 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=torch.complex64 if dtype.is_complex else None).to(dtype)


def int4(on_cpu):
    codes, a, pairs = torch.randint(16, (80, 256), dtype=torch.int32), normal(8, 256), normal(4, 80, 2)
    if on_cpu:
        return torch._weight_int4pack_mm_for_cpu(a, torch._convert_weight_to_int4pack_for_cpu(codes, 1), 64, pairs)
    packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).byte(), 8)
    return torch._weight_int4pack_mm(a, packed, 64, pairs)


def fp8(scale_a, scale_b):
    return normal(32, 64, dtype=E4M3), normal(48, 64, dtype=E4M3).T, torch.rand(scale_a), torch.rand(scale_b)


def scaled_v2():
    a, b, scale_a, scale_b = fp8((), ())
    kind = functional.ScalingType.TensorWise
    return functional.scaled_mm(a, b, scale_a, kind, scale_b, kind, output_dtype=torch.bfloat16)


def ends(*values):
    return torch.tensor(values, dtype=torch.int32)


CALLS = {
    "relu": lambda: torch._addmm_activation(normal(48), normal(32, 64), normal(64, 48)),
    "gelu": lambda: torch._addmm_activation(normal(48), normal(32, 64) / 8, normal(64, 48), use_gelu=True),
    "conjugate": lambda: normal(64, 32, dtype=torch.complex64).mH @ normal(64, 48, dtype=torch.complex64),
    "vdot": lambda: torch.vdot(normal(64, dtype=torch.complex64), normal(64, dtype=torch.complex64)),
    "groups of m": lambda: torch._grouped_mm(normal(40, 64), normal(3, 64, 48), ends(8, 8, 32)),
    "groups of k": lambda: torch._grouped_mm(normal(32, 64), normal(48, 64).T, ends(16, 64)),
    "groups of n": lambda: torch._grouped_mm(normal(2, 32, 64), normal(48, 64).T, ends(16, 48)),
    "int8": lambda: torch._weight_int8pack_mm(normal(8, 64), (normal(64, 64) * 30).to(torch.int8), normal(64)),
    "int4": lambda: int4(torch.ones(1).is_cpu),
    "fp8 by row": lambda: torch._scaled_mm(*fp8((32, 1), (1, 48)), out_dtype=torch.bfloat16),
    "fp8 by recipe": scaled_v2,
    "sparse": lambda: torch.sparse.mm(torch.randn(8, 64).relu().to_sparse(), torch.randn(64, 8)),
    "linear into out": lambda: functional.linear(normal(8, 64), normal(16, 64), normal(16), out=normal(8, 16)),
    "inner": lambda: torch.inner(normal(8, 64), normal(16, 64)),
}


def skip_what_pytorch_lacks(name, device):
    if name.startswith("fp8") and device == "cpu" and torch.__version__ < "2.13":
        pytest.skip("this release has that call only for GPUs")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", CALLS)
def test_a_healthy_call_is_judged_and_not_accused(name, mode, device):
    skip_what_pytorch_lacks(name, device)
    with torch.device(device), mode(), gemmrepro.capture() as recording:
        CALLS[name]()
    assert (len(recording.products), recording.suspects, recording.not_judged) == (1, [], {}), str(recording)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_can_be_judged_as_it_is_on_a_gpu(name, monkeypatch):
    skip_what_pytorch_lacks(name, "cpu")
    monkeypatch.setattr("gemmrepro.core.pytorch.DEVICES", ("cpu",))
    with gemmrepro.capture() as recording:
        CALLS[name]()
    assert (len(recording.products), recording.suspects) == (1, []), str(recording)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "call",
    [
        lambda x: nn.GRU(8, 8)(x),
        lambda x: nn.LSTM(8, 8)(x),
        lambda x: nn.Bilinear(8, 8, 4)(x, x),
        lambda x: torch.chain_matmul(x, x, x),
        lambda x: functional.conv1d(x[None], x[..., None]),
    ],
)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_nothing_passes_in_silence(call, mode):
    with mode(), gemmrepro.capture() as recording:
        call(torch.randn(8, 8))
    assert (recording.operators or recording.not_judged) and not recording.suspects


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_may_turn_autocast_off(dtype):
    class Router(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return functional.linear(x.float(), self.weight, self.bias).to(x.dtype)

    with torch.autocast("cpu"), gemmrepro.capture(linear=[Router]) as recording:
        Router(256, 16)(torch.randn(8, 256).to(dtype))
    assert [x.judgement.verdict for x in recording.products] == ["rounding", "rounding"]


@pytest.mark.parametrize(("precision", "suspects"), [("highest", 1), ("medium", 0)])
def test_medium_precision_permits_a_cast_to_bf16(precision, suspects, request):
    class Casting(nn.Linear):
        def forward(self, x):
            return (x.bfloat16().double() @ self.weight.bfloat16().double().T).float()

    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(precision)
    with gemmrepro.capture(linear=[Casting]) as recording:
        Casting(256, 32, bias=False)(torch.randn(32, 256))
    assert len(recording.suspects) == suspects


def test_cublas_variables_are_recorded(monkeypatch):
    monkeypatch.setenv("CUBLAS_EMULATE_SINGLE_PRECISION", "1")
    with gemmrepro.capture() as recording:
        torch.ones(4, 4) @ torch.ones(4, 4)
    assert recording.products[0].settings["env"]["CUBLAS_EMULATE_SINGLE_PRECISION"] == "1"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("warm", [False, True])
def test_a_compiled_model_runs_as_compiled_and_is_not_passed_in_silence(warm):
    def miscompile(graph, inputs):
        return lambda *arguments: [2 * out for out in graph(*arguments)]

    torch.compiler.reset()
    model, x = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 8)), torch.randn(4, 16)
    compiled = torch.compile(model, backend=miscompile, fullgraph=True)
    if warm:
        compiled(x)
    with gemmrepro.capture() as recording:
        out = compiled(x)
    assert torch.equal(out, 2 * model(x))
    assert len(recording.products) == 2 and "torch.compile" in str(recording)


@pytest.mark.filterwarnings("ignore")
def test_many_captures_do_not_wear_out_the_compilers_patience():
    torch.compiler.reset()
    model, graphs = nn.Linear(16, 16), []
    compiled = torch.compile(lambda x: model(x).relu(), backend=lambda graph, inputs: graphs.append(graph) or graph)
    for _ in range(3):
        with gemmrepro.capture() as recording:
            compiled(torch.ones(4, 16))
        assert recording.operators[-1].call == "torch.compile"
    assert len(graphs) == 1


@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper"
)
@pytest.mark.parametrize("lines", [(1, 128), (128, 1), (1, 1)])
@pytest.mark.parametrize("k", [256, 640])
def test_block_scales(lines, k):
    def scales(count, lines):
        if lines == 1:
            return torch.rand(k // 128, count).T, functional.ScalingType.BlockWise1x128
        return torch.rand(count // 128, -(-k // 512) * 4).T, functional.ScalingType.BlockWise128x128

    with torch.device("cuda"), gemmrepro.capture() as recording:
        a, b = normal(256, k, dtype=E4M3), normal(384, k, dtype=E4M3).T
        functional.scaled_mm(a, b, *scales(256, lines[0]), *scales(384, lines[1]), output_dtype=torch.bfloat16)
    assert (len(recording.products), recording.suspects) == (1, []), str(recording)
