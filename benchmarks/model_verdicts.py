"""What `compare` says of harmless pairs and of planted mistakes in real models, and whether `capture` accuses them.

Usage: python benchmarks/model_verdicts.py [WORD ...], which runs the rows that have one of those words. It needs
`transformers`, `torchao` and `peft`, and downloads the models. It exits with 1 if any row is wrong.
"""

import copy
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, product
from typing import Any, NamedTuple

import peft
import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoModelForSpeechSeq2Seq, AutoTokenizer

import gemmrepro

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LANGUAGE, VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "microsoft/resnet-50"
TEXT = "The two results differ in their last bits, and nobody knows whether that is a bug."
HARMLESS = ("rounding", "identical")
OPTIMISERS = {"bf16": {"foreach": False}, "fp32": {"foreach": True}, "autocast": {"fused": True}}
Run = Callable[[], Any]


class Row(NamedTuple):
    title: str
    left: Run
    right: Run
    verdicts: tuple[str, ...] = HARMLESS
    module: str | None = None


class LosesTermsWhenDecoding(nn.Linear):
    def forward(self, x):
        k = self.in_features * 2 // 3 if x.shape[1] == 1 else self.in_features
        return nn.functional.linear(x[..., :k], self.weight[:, :k])


class AddsInTwoHalves(nn.Linear):
    def forward(self, x):
        return sum(map(nn.functional.linear, x.chunk(2, -1), self.weight.chunk(2, -1)))


class ConvolvesInTwoHalves(nn.Conv2d):
    def forward(self, x):
        return sum(map(partial(self._conv_forward, bias=None), x.chunk(2, 1), self.weight.chunk(2, 1)))


def changed(model: nn.Module, module: str, **attributes: Any) -> nn.Module:
    model = copy.deepcopy(model)
    for name, value in attributes.items():
        setattr(model.get_submodule(module), name, value)
    return model


def folded(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    for layer in [each for each in model.modules() if hasattr(each, "normalization")]:
        layer.convolution = nn.utils.fuse_conv_bn_eval(layer.convolution, layer.normalization)
        layer.normalization = nn.Identity()
    return model


def decoded(model: nn.Module, tokens: torch.Tensor) -> Any:
    return model(tokens[:, -1:], past_key_values=model(tokens[:, :-1]).past_key_values)


def planted(title: str, healthy: tuple[Run, Run], wrong: Run, module: str, verdict: str = "different") -> Iterator[Row]:
    yield Row(f"{title}, alone", healthy[0], wrong, (verdict,), module)
    yield Row(f"{title}, behind a harmless difference", healthy[1], wrong, (verdict,), module)


def language_rows(wide: nn.Module, tokens: torch.Tensor) -> Iterator[Row]:
    model = copy.deepcopy(wide).bfloat16()
    plain, padded = partial(model, tokens), nn.functional.pad(tokens, (5, 0))
    mask = nn.functional.pad(torch.ones_like(tokens), (5, 0))
    other = copy.deepcopy(model)
    other.set_attn_implementation("eager")
    yield Row("fp32 against bf16", partial(wide, tokens), plain)
    yield Row("eager against fused attention", partial(other, tokens), plain)
    yield Row("a cache against none", plain, partial(decoded, model, tokens))
    yield Row("padding against none", plain, partial(model, padded, attention_mask=mask))
    yield Row("compiled against eager", plain, partial(torch.compile(model), tokens))
    other = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules=["q_proj", "v_proj"])).eval()
    yield Row("PEFT against plain", plain, partial(other, tokens))
    for name, weight in other.named_parameters():
        if "lora_B" in name:
            weight.normal_(std=0.02)
    yield Row("PEFT against merged", partial(other, tokens), partial(copy.deepcopy(other).merge_and_unload(), tokens))
    other = copy.deepcopy(model)
    quantize_(other, Int8WeightOnlyConfig())
    yield Row("int8 against plain", plain, partial(other, tokens), ("different",), "model.layers.0.self_attn.q_proj")

    halved = changed(model, "model.layers.0.self_attn.q_proj", __class__=AddsInTwoHalves)
    healthy = plain, partial(halved, tokens)
    frequencies = model.model.rotary_emb.inv_freq
    weight = model.model.layers[9].mlp.up_proj.weight
    for title, module, attributes in [
        ("a RoPE base", "model.rotary_emb", {"inv_freq": frequencies ** (4 / 5)}),  # 10,000 for 100,000
        ("an epsilon", "model.layers.1.input_layernorm", {"variance_epsilon": 1e-6}),
        ("attention's scale", "model.layers.20.self_attn", {"scaling": 1 / 9}),
        ("an activation", "model.layers.12.mlp.act_fn", {"__class__": nn.GELU, "approximate": "none"}),
        (
            "a row of a weight",
            "model.layers.9.mlp.up_proj",
            {"weight": nn.Parameter(weight.index_fill(0, tokens[0, :1], 0))},
        ),
    ]:
        yield from planted(title, healthy, partial(changed(model, module, **attributes), tokens), module)
    one_ahead = torch.ones(1, 1, tokens.shape[1], tokens.shape[1], dtype=torch.bool, device=DEVICE).tril(1)
    first = "model.layers.0.self_attn"
    yield from planted("a mask that is off by one", healthy, partial(model, tokens, attention_mask=one_ahead), first)
    masked = partial(model, padded, attention_mask=mask), partial(halved, padded, attention_mask=mask)
    yield from planted("a forgotten padding mask", masked, partial(model, padded), first)
    module = "model.layers.17.mlp.down_proj"
    lossy = partial(decoded, changed(model, module, __class__=LosesTermsWhenDecoding), tokens)
    yield from planted("a decoding kernel", healthy, lossy, module, "defect")


def vision_rows(wide: nn.Module, image: torch.Tensor) -> Iterator[Row]:
    model, narrow = copy.deepcopy(wide).bfloat16(), image.bfloat16()
    last = copy.deepcopy(wide).to(memory_format=torch.channels_last)
    yield Row("ResNet, channels last", partial(wide, image), partial(last, image.to(memory_format=torch.channels_last)))
    yield Row("ResNet, batch norms folded in", partial(wide, image), partial(folded(wide), image))
    yield Row("ResNet, fp32 against bf16", partial(wide, image), partial(model, narrow))
    halved = changed(model, "resnet.embedder.embedder.convolution", __class__=ConvolvesInTwoHalves)
    healthy, layer = (partial(model, narrow), partial(halved, narrow)), "resnet.encoder.stages.2.layers.3.layer.1"
    for title, module, attributes in [
        ("ResNet, a convolution's padding", f"{layer}.convolution", {"padding_mode": "replicate"}),
        ("ResNet, a normalisation's epsilon", f"{layer}.normalization", {"eps": 1e-3}),
    ]:
        yield from planted(title, healthy, partial(changed(model, module, **attributes), narrow), module)


def compared(row: Row) -> bool:
    start = time.process_time()
    difference = gemmrepro.compare(row.left, row.right)
    is_right = difference.verdict in row.verdicts and (difference.culprit and difference.culprit.module) == row.module
    outcome = "ok" if is_right else "too small to show" if difference.verdict == "identical" else "WRONG"
    print(f"{outcome}: {row.title} ({time.process_time() - start:.0f} s)")
    print(f"  {difference.summary}", flush=True)
    return outcome != "WRONG"


def captured(title: str, model: nn.Module, inputs: dict[str, torch.Tensor], precision: str) -> bool:
    """A pass of inference, and a step of training. Each precision has another of the optimiser's implementations."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    model = model.to(DEVICE, dtype)
    inputs = {name: x.to(DEVICE, dtype if x.is_floating_point() else None) for name, x in inputs.items()}
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5, **OPTIMISERS[precision])
    start = time.process_time()
    with gemmrepro.capture() as recording:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "autocast", cache_enabled=False):
            model(**inputs)
            with torch.enable_grad():
                loss = model.train()(**inputs).loss
        loss.backward()
        optimiser.step()
    print(f"{'WRONG' if recording.suspects else 'ok'}: {title} ({time.process_time() - start:.0f} s)")
    print(f"  {recording}", flush=True)
    return not recording.suspects


@torch.no_grad()
def main(*words: str) -> int:
    def is_chosen(title: str) -> bool:
        return not words or any(word in title for word in words)

    torch.manual_seed(0)
    tokens = AutoTokenizer.from_pretrained(LANGUAGE)(TEXT, return_tensors="pt").input_ids
    images = {"pixel_values": torch.randn(2, 3, 224, 224), "labels": torch.tensor([1, 2])}
    speech = {"input_features": torch.randn(1, 80, 3000) / 3, "labels": tokens}
    models = {
        "SmolLM2": (AutoModelForCausalLM, LANGUAGE, {"input_ids": tokens, "labels": tokens}),
        "ResNet-50": (AutoModelForImageClassification, VISION, images),
        "ViT": (AutoModelForImageClassification, "google/vit-base-patch16-224", images),
        "Whisper": (AutoModelForSpeechSeq2Seq, "openai/whisper-tiny", speech),
    }

    def loaded(name: str) -> nn.Module:
        kind, path, _ = models[name]
        return kind.from_pretrained(path, dtype=torch.float32).to(DEVICE)

    results = []
    if not words or not all(word.startswith("capture") for word in words):
        image = images["pixel_values"][..., :96, :96].contiguous().to(DEVICE)
        rows = chain(language_rows(loaded("SmolLM2"), tokens.to(DEVICE)), vision_rows(loaded("ResNet-50"), image))
        results += [compared(row) for row in rows if is_chosen(row.title)]
    for name, precision in product(models, OPTIMISERS):
        if is_chosen(title := f"capture of {name} in {precision}"):
            results.append(captured(title, loaded(name), models[name][2], precision))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
