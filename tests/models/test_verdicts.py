"""`compare` says whether two runs differ by rounding, and otherwise which module is to blame."""

import copy
import gc
import weakref

import pytest
import torch
from models.small_models import TOKENS, Block, Norm, Rotary, changed, decoded, decoder, padded, unfused
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import gemmrepro
from gemmrepro.models.comparing import runs
from gemmrepro.models.comparing.store import TensorStore
from gemmrepro.pipeline.cases.case import load_case


def against(model, other, **options):
    return gemmrepro.compare(lambda: model(TOKENS), lambda: other(TOKENS), **options)


HARMLESS = {
    "fp32": lambda model: decoder(torch.float32)(TOKENS),
    "fp16": lambda model: decoder(torch.float16)(TOKENS),
    "autocast": lambda model: torch.autocast("cpu")(decoder(torch.float32))(TOKENS),
    "fused attention": lambda model: model(TOKENS),
    "inference mode": lambda model: torch.inference_mode()(model)(TOKENS),
    "a cache": decoded,
    "padding": padded,
    "one sample at a time": lambda model: torch.cat([model(row[None]) for row in TOKENS]),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_the_same_function_is_rounding(name):
    model = decoder()
    left = unfused(model)
    difference = gemmrepro.compare(lambda: left(TOKENS), lambda: HARMLESS[name](model))
    assert (difference.verdict, difference.culprit) == ("rounding", None), str(difference)
    assert 0 < difference.layers[-1].relative < 2 * difference.layers[-1].normal < 0.05
    difference.assert_harmless()


def test_equal_runs_are_identical():
    difference = against(decoder(), decoder())
    assert (difference.verdict, difference.culprit) == ("identical", None)


def test_a_mistake_that_changes_no_bit_is_identical_and_is_mentioned():
    difference = against(decoder(), changed(decoder(), "blocks.1.norm", epsilon=1.01e-6))
    assert difference.verdict == "identical" and "first in blocks.1.norm" in difference.summary


MISTAKES = {
    "rotary": ({"base": 12_000.0}, "constant", (10_000, 12_000)),
    "blocks.1.norm": ({"epsilon": 1e-5}, "constant", (1e-6, 1e-5)),
    "blocks.0.attention": ({"scale": 0.2}, "constant", (0.25, 0.2)),
    "blocks.1.attention": ({"ahead": 1}, "mask", None),
    "blocks.1.up": ({"bias": nn.Parameter(torch.zeros(96).bfloat16())}, "weight", None),
}


@pytest.mark.parametrize("module", MISTAKES)
def test_a_mistake_is_named_behind_a_harmless_difference(module):
    attributes, kind, values = MISTAKES[module]
    difference = against(unfused(decoder()), changed(decoder(), module, **attributes))
    culprit = difference.culprit
    assert (difference.verdict, culprit.module) == ("different", module)
    assert (culprit.argument.kind, culprit.argument.values) == (kind, values)
    with pytest.raises(AssertionError, match=rf"^different\. In {module}, "):
        difference.assert_harmless()


def test_a_mistake_far_below_rounding_is_found_between_two_formats():
    difference = against(decoder(torch.float32), changed(decoder(), "blocks.1.norm", epsilon=1e-5))
    assert (difference.verdict, difference.culprit.module) == ("different", "blocks.1.norm")
    assert difference.layers[-1].exact < difference.layers[-1].normal / 100


def test_a_weight_is_named_although_another_has_the_same_values():
    model = decoder()
    culprit = against(model, changed(model, "blocks.1.up", weight=copy.deepcopy(model.blocks[0].up.weight))).culprit
    assert (culprit.module, culprit.argument.name) == ("blocks.1.up", "blocks.1.up.weight")


def test_another_formula_is_named():
    culprit = against(decoder(), changed(decoder(), "blocks.0", activation=nn.GELU())).culprit
    assert (culprit.module, culprit.operator, culprit.formulas) == ("blocks.0.activation", "gelu", (["silu"], ["gelu"]))


def test_a_forgotten_padding_mask_is_blamed_on_attention_and_not_on_the_shifted_positions():
    model = decoder()
    culprit = gemmrepro.compare(lambda: model(TOKENS), lambda: padded(model, with_mask=False)).culprit
    assert culprit.module == "blocks.0.attention"


class LossyAtOneRow(nn.Linear):
    def forward(self, x):
        k = 64 if x.shape[1] == 1 else 96
        return functional.linear(x[..., :k], self.weight[:, :k], self.bias)


def test_a_defect_in_a_decoding_step_is_found_behind_a_harmless_difference_and_saved(tmp_path):
    left, right = unfused(decoder()), changed(decoder(), "blocks.1.down", __class__=LossyAtOneRow)
    difference = gemmrepro.compare(lambda: left(TOKENS), lambda: decoded(right))
    culprit = difference.culprit
    assert (difference.verdict, culprit.module, culprit.side) == ("defect", "blocks.1.down", "right")
    assert culprit.judgement.where["k"] == [[64, 95]]
    assert load_case(culprit.save_case(tmp_path)).series[0].problem.k == 96


def test_a_defect_that_both_runs_have_is_not_harmless():
    model = changed(decoder(), "blocks.1.down", __class__=LossyAtOneRow)
    difference = gemmrepro.compare(lambda: model(TOKENS[:, :1]), lambda: model(TOKENS[:, :1]))
    assert (difference.verdict, difference.culprit.side) == ("defect", "both")


class Quantised(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.register_buffer("scale", layer.weight.detach().abs().amax(1) / 127)
        self.register_buffer(
            "codes", (layer.weight.detach().float() / self.scale[:, None]).round().clamp(-127, 127).char()
        )
        self.bias = layer.bias

    def forward(self, x):
        return functional.linear(x, self.codes.to(x.dtype)) * self.scale + self.bias


def test_a_quantised_layer_is_different_by_its_true_error():
    model = decoder()
    difference = against(model, changed(model, "blocks.1", up=Quantised(model.blocks[1].up)))
    assert (difference.verdict, difference.culprit.module) == ("different", "blocks.1.up")
    assert 0.002 < difference.culprit.relative < 0.008


class Adapted(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.base_layer = layer
        self.a, self.b = nn.Linear(32, 4, bias=False).bfloat16(), nn.Linear(4, 96, bias=False).bfloat16()

    def forward(self, x):
        return self.base_layer(x) + self.b(self.a(x))


@pytest.mark.parametrize(("scale", "verdict"), [(1, "rounding"), (0.5, "different")])
def test_a_merged_adapter_is_rounding_unless_it_was_merged_wrongly(scale, verdict):
    merged = decoder()
    adapter = Adapted(copy.deepcopy(merged.blocks[0].up))
    adapted = changed(merged, "blocks.0", up=adapter)
    merged.blocks[0].up.weight.data += scale * adapter.b.weight.data @ adapter.a.weight.data
    assert against(adapted, merged).verdict == verdict


def test_a_cache_that_was_filled_before_the_comparison_is_no_change_of_function():
    model, cache = decoder(), {}
    model(TOKENS[:, :-1], cache)
    gemmrepro.compare(lambda: model(TOKENS), lambda: model(TOKENS[:, -1:], cache, start=5)).assert_harmless()


@pytest.mark.parametrize(("mode", "module"), [("zeros", None), ("replicate", "3")])
def test_convolutions_channels_last(mode, module):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.Conv2d(8, 8, 3, padding=1))
    last, x = changed(model, "3", padding_mode=mode).to(memory_format=torch.channels_last), torch.randn(2, 3, 8, 8)
    difference = gemmrepro.compare(lambda: model(x), lambda: last(x.to(memory_format=torch.channels_last)))
    assert (difference.culprit and difference.culprit.module) == module, str(difference)


def test_the_products_of_experts_are_followed():
    torch.manual_seed(0)
    x, experts = torch.randn(16, 32).bfloat16(), torch.randn(2, 32, 16).bfloat16()
    difference = gemmrepro.compare(
        lambda: torch._grouped_mm(x, experts, torch.tensor([5, 16], dtype=torch.int32)),
        lambda: torch.cat([x[:5].float() @ experts[0].float(), x[5:].float() @ experts[1].float()]),
    )
    assert (difference.verdict, difference.is_exact) == ("rounding", True), str(difference)


def test_gradients_with_dropout_are_followed():
    def gradients(model):
        torch.manual_seed(1)
        return torch.autograd.grad(functional.dropout(model(TOKENS)).square().sum(), list(model.parameters()))

    left, right = decoder(), unfused(decoder())
    difference = gemmrepro.compare(lambda: gradients(left), lambda: gradients(right))
    assert (difference.verdict, difference.is_exact) == ("rounding", True)


def test_a_gradient_that_cancels_to_nothing_is_no_change():
    def gradients(model):
        return torch.autograd.grad(model(x).pow(3).sum(), list(model.parameters()))

    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)), torch.randn(4, 3, 8, 8)
    last = copy.deepcopy(model).to(memory_format=torch.channels_last)
    difference = gemmrepro.compare(lambda: gradients(model), lambda: gradients(last))
    assert (difference.verdict, difference.is_exact) == ("rounding", True) and difference.layers[-1].relative < 1e-4


class NormOutsidePyTorch(Norm):
    gain = 1

    def forward(self, x):
        out, values = torch.empty(x.shape), x.detach().float().numpy()
        out.numpy()[:] = self.gain * values / ((values**2).mean(-1, keepdims=True) + self.epsilon) ** 0.5
        return self.weight * out.to(x.dtype)


def with_kernel(model, gain=1, module="blocks.0.norm"):
    return changed(model, module, __class__=NormOutsidePyTorch, gain=gain)


@pytest.mark.parametrize(("gain", "module"), [(1, None), (1.1, "blocks.0.norm")])
def test_a_kernel_that_cannot_be_followed_is_held_to_the_other_runs_rounding(gain, module):
    difference = against(unfused(decoder()), with_kernel(decoder(), gain))
    assert (difference.culprit and difference.culprit.module, difference.is_exact) == (module, False)


@pytest.mark.parametrize(("gain", "module"), [(1, None), (1.1, "blocks.1.norm")])
def test_such_a_kernel_in_bf16_is_held_to_what_bf16_would_give_in_the_other_run(gain, module):
    difference = against(decoder().float(), with_kernel(decoder(), gain, "blocks.1.norm"))
    assert (difference.culprit and difference.culprit.module) == module, str(difference)


def test_a_kernel_in_both_runs_needs_a_reference():
    left, right = (with_kernel(model, module="blocks.1.norm") for model in (unfused(decoder()), decoder()))
    unaided = against(left, right)
    assert (unaided.verdict, unaided.culprit.module) == ("inconclusive", "blocks.1.norm")
    aided = against(left, right, references={NormOutsidePyTorch: Norm.forward})
    assert (aided.verdict, aided.is_exact) == ("rounding", True)


def test_a_mistake_far_below_rounding_is_found_behind_a_kernel_that_cannot_be_followed():
    right = with_kernel(changed(decoder(), "blocks.1.norm", epsilon=1e-5))
    culprit = against(unfused(decoder()), right).culprit
    assert (culprit.module, culprit.argument.values) == ("blocks.1.norm", (1e-6, 1e-5))


def test_a_late_kernel_is_tested_on_equal_inputs_so_that_earlier_rounding_does_not_excuse_it():
    right = changed(decoder(), "blocks.1.norm", __class__=NormOutsidePyTorch, gain=1.02)
    difference = against(unfused(decoder()), right)
    assert (difference.verdict, difference.culprit.module) == ("different", "blocks.1.norm")


@pytest.mark.parametrize(("epsilon", "module"), [(1e-5, None), (1e-3, "1")])
def test_a_batch_norm_that_is_folded_into_its_convolution(epsilon, module):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()), torch.randn(4, 3, 8, 8)
    model(x)
    folded = changed(model.eval(), "1", eps=epsilon)
    folded[0], folded[1] = nn.utils.fuse_conv_bn_eval(folded[0], folded[1]), nn.Identity()
    difference = gemmrepro.compare(lambda: model(x), lambda: folded(x))
    assert (difference.culprit and difference.culprit.module) == module, str(difference)
    assert module is None or difference.culprit.argument.name == "0.weight"


@pytest.mark.parametrize("order", [1, -1])
def test_a_dropped_residual_is_blamed_on_its_block_whichever_run_lacks_it(order):
    class Forgetful(Block):
        def forward(self, x, *others):
            return self.down(self.activation(self.up(x + self.attention(self.norm(x), *others))))

    models = [decoder(), changed(decoder(), "blocks.1", __class__=Forgetful)][::order]
    assert against(*models).culprit.module == "blocks.1"


def test_other_positions_are_named_where_they_are_taken():
    model = nn.ModuleDict({"table": nn.Embedding(16, 8)})
    model.forward = lambda x, start: model.table(torch.arange(4) if start is None else start) + x
    culprit = gemmrepro.compare(lambda: model(1, None), lambda: model(1, TOKENS[0, :4])).culprit
    assert (culprit.module, culprit.argument.kind) == ("table", "input")


def test_a_mistake_is_found_behind_a_kernel_that_both_runs_have():
    left, right = with_kernel(unfused(decoder())), with_kernel(changed(decoder(), "blocks.1.norm", epsilon=1e-5))
    difference = against(left, right)
    assert (difference.verdict, difference.culprit.module) == ("different", "blocks.1.norm")


def test_a_kernel_is_noticed_where_its_memory_already_held_its_result():
    """An allocator hands out the buffer that the same kernel filled in an earlier run."""

    class Recycling(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            return out.copy_(result) if func is torch.ops.aten.empty.memory_format and out.shape == x.shape else out

    def kernel():
        out = torch.empty(x.shape)
        out.numpy()[:] = 2 * x.numpy()
        return out

    x = torch.linspace(1, 2, 21).view(3, 7)
    result = 2 * x
    with Recycling():
        difference = gemmrepro.compare(lambda: (2 * x).bfloat16(), kernel)
    assert difference.verdict == "rounding", str(difference)


def test_a_kernel_that_leaves_out_a_few_elements_is_not_rounding():
    class Short(nn.SiLU):
        def forward(self, x):
            out = super().forward(x).float().detach().numpy()
            out.flat[out.argmax()] = 0
            return torch.from_numpy(out).to(x.dtype)

    difference = against(decoder(), changed(decoder(), "blocks.1", activation=Short()))
    assert (difference.verdict, difference.culprit.module) == ("different", "blocks.1.activation")


def test_a_stale_position_in_a_decoding_step_is_named():
    def stale():
        model(TOKENS[:, :-1], cache := {})
        return model(TOKENS[:, -1:], cache, start=0)

    model = decoder()
    model.rotary.forward = lambda positions: Rotary.forward(model.rotary, positions)[
        None
    ]  # with a batch, as most models have it
    assert gemmrepro.compare(lambda: model(TOKENS), stale).culprit.module == "rotary"


def test_no_value_is_kept_in_fp64(monkeypatch):
    formats, keep = set(), TensorStore.keep
    monkeypatch.setattr(TensorStore, "keep", lambda store, x, *others: formats.add(x.dtype) or keep(store, x, *others))
    assert against(unfused(decoder()), decoder()).is_exact and torch.float64 not in formats


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
@pytest.mark.parametrize(("activation", "verdict"), [(nn.SiLU, "rounding"), (nn.ReLU, "different")])
def test_compiled_against_eager(activation, verdict):
    torch.compiler.reset()
    compiled = torch.compile(changed(decoder(), "blocks.1", activation=activation()), backend="aot_eager")
    with torch.no_grad():
        assert against(unfused(decoder()), compiled).verdict == verdict


def test_runs_that_are_all_nan_do_not_pass():
    model = decoder()
    model.blocks[1].norm.weight.data.fill_(torch.nan)
    difference = against(model, model)
    assert (difference.verdict, difference.culprit.module) == ("inconclusive", "blocks.1.norm")
    assert "results are equal" not in str(difference)


def test_an_overflow_in_one_format_is_not_rounding():
    x = torch.full((4, 4), 300.0)
    assert gemmrepro.compare(lambda: x.square(), lambda: x.half().square()).doubt.code == "overflow"


def test_a_branch_that_rounding_chose_is_no_change_of_function():
    def run(x):
        return x * 2 if (x + 2**-10 > 1).all() else x * 3

    difference = gemmrepro.compare(lambda: run(torch.ones(4)), lambda: run(torch.ones(4).bfloat16()))
    assert (difference.verdict, difference.doubt.code) == ("inconclusive", "steered")


def test_hashes_tell_another_weight_but_not_rounding():
    model = decoder()
    with gemmrepro.capture() as recording:
        model(TOKENS)
    others = model, unfused(model), changed(model, "head", bias=nn.Parameter(model.head.bias * 2))
    verdicts = [gemmrepro.compare(recording, lambda other=other: other(TOKENS)).verdict for other in others]
    assert verdicts == ["identical", "inconclusive", "different"]


@pytest.mark.slow
def test_the_page_has_one_plot_and_keeps_names_as_text(tmp_path):
    left = nn.Sequential()
    left.add_module("<b>$x^$", nn.Linear(8, 8))
    right, x = changed(left, "<b>$x^$", bias=nn.Parameter(torch.ones(8))), torch.randn(4, 8)
    text = gemmrepro.compare(lambda: left(x), lambda: right(x)).save_page(tmp_path / "page.html").read_text()
    assert text.count("<svg") == 1 and ": different</h1>" in text and "&lt;b&gt;$x^$" in text and "<b>" not in text


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_torchaos_int8_weights_are_compared_after_their_scale():
    quantization = pytest.importorskip("torchao.quantization")
    model, other = (changed(decoder(), "blocks.0.attention.qkv", bias=None) for _ in range(2))
    quantization.quantize_(other, quantization.Int8WeightOnlyConfig())
    with torch.no_grad():
        difference = against(model, other)
    assert (difference.verdict, difference.culprit.module) == ("different", "blocks.0.attention.qkv")
    assert 0.002 < difference.culprit.relative < 0.008
    assert difference.growth[0].relative == pytest.approx(difference.culprit.relative, rel=0.3)


@pytest.mark.parametrize("name", ["rounding", "different", "cache"])
def test_the_runs_tensors_are_freed_without_the_collector_of_cycles(name, monkeypatch, request):
    def remembered(file):
        store = TensorStore(file)
        stores.append(weakref.ref(store))
        return store

    stores, model = [], decoder()
    others = {"rounding": unfused(model), "different": changed(model, "blocks.1.norm", epsilon=1e-2)}
    monkeypatch.setattr(runs, "TensorStore", remembered)
    request.addfinalizer(gc.enable)
    gc.disable()
    gemmrepro.compare(lambda: model(TOKENS), lambda: others[name](TOKENS) if name in others else decoded(model))
    assert [store() for store in stores] == [None]
