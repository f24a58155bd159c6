import contextlib
import re
import runpy
from pathlib import Path

import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn

import gemmrepro
from gemmrepro.models.product import judging
from gemmrepro.pipeline.cases.case import load_case

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/capture_transformer.py"))
TOKENS = torch.arange(8).reshape(2, 4)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_healthy_transformer_is_unchanged_and_not_accused(mode):
    model = EXAMPLE["Transformer"]().bfloat16()
    with mode():
        with gemmrepro.capture() as recording:
            out = model(TOKENS)
        assert torch.equal(out, model(TOKENS))
    assert (len(recording.products), recording.suspects) == (19, [])
    assert [x.module for x in recording.products[:2]] == ["blocks.0.qkv", "blocks.0"]


def test_numpy_has_one_thread_only_while_a_small_product_is_judged(monkeypatch):
    def blas_threads():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    def spy(*arguments, judge=judging._judge_as_far_as_needed):
        while_judging.append(blas_threads())
        return judge(*arguments)

    while_judging = []
    monkeypatch.setattr(judging, "_judge_as_far_as_needed", spy)
    with threadpool_limits(2, "blas"), gemmrepro.capture():
        nn.Linear(32, 64)(torch.randn(4, 32))
        assert (while_judging, blas_threads()) == ([{1}], {2})


def test_a_planted_fault_is_found_in_its_layer_and_becomes_a_case(tmp_path):
    model = nn.Sequential(nn.Linear(32, 64), EXAMPLE["LossyLinear"](64, 32), nn.Linear(32, 32))
    with torch.autocast("cpu"), gemmrepro.capture(tmp_path) as recording:
        model(torch.randn(2, 8, 32))
    (suspect,) = recording.suspects
    assert (suspect.module, suspect.dtype, suspect.judgement.where["k"]) == ("1", "bf16", [[56, 63]])
    assert load_case(suspect.case).series[0].problem.b.layout == "column"


def test_a_layer_that_computes_something_else_is_not_accused():
    class Fused(nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()

    with gemmrepro.capture() as recording:
        Fused(32, 32)(torch.randn(8, 32))
    assert [x.judgement.verdict for x in recording.products] == ["rounding", "inconclusive"]


@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_is_a_finding_only_where_it_is_forbidden(allowed, request):
    class Tf32(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.randn(32, 64)

        def forward(self, x):
            x, weight = ((y.view(torch.int32) & ~0x1FFF).view(torch.float32) for y in (x, self.weight))
            return x @ weight.T

    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    torch.backends.cuda.matmul.allow_tf32 = allowed
    with gemmrepro.capture(linear=[Tf32]) as recording:
        Tf32()(torch.randn(8, 64))
    assert recording.products[-1].judgement.narrow == ["tf32"]
    assert ("forbidden" in str(recording)) != allowed


def test_other_operators_and_the_backward_pass():
    a, b, c = torch.randn(8, 8, requires_grad=True), torch.randn(8, 8), torch.randn(8, 8)
    with gemmrepro.capture() as recording:
        torch.addmm(c, a, b, alpha=0.3, beta=2).sum().backward()
        c.addmm_(b, b)
        torch.addmv(c[0], b, b[1])
        torch.baddbmm(c[0] * torch.nan, b[None], b[None], beta=0)
        b[0] @ b[1]
    assert [x.call for x in recording.products] == ["addmm", "mm", "addmm_", "addmv", "baddbmm", "dot"]
    assert not recording.suspects


def test_what_was_not_judged_is_counted():
    x = torch.randn(1, 2, 8, 8)
    with gemmrepro.capture(calls=1) as recording:
        for _ in range(3):
            x @ x
        x.to("meta") @ x.to("meta")
        torch._amp_foreach_non_finite_check_and_unscale_([x], torch.zeros(1), torch.ones(1))
    assert (len(recording.products), sorted(recording.not_judged.values())) == (1, [1, 1, 2])


def test_nothing_is_left_behind_by_an_error():
    with pytest.raises(RuntimeError), gemmrepro.capture() as recording:
        nn.Linear(4, 4)(torch.ones(2, 5))
    nn.Linear(4, 4)(torch.ones(2, 4))
    assert not recording.products and not nn.modules.module._global_forward_hooks


def test_each_layers_gradients_are_judged_under_its_name():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16))
    with gemmrepro.capture() as recording:
        model(torch.randn(4, 16)).square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
    assert [x.module for x in recording.products if x.backward] == ["2", "2", "1", "1", "0"]
    assert not recording.not_judged
    assert all(x.judgement.errors.relative < 1e-6 for x in recording.products)  # of the weights from before the step


def test_a_layer_is_judged_on_what_its_hooks_gave_it_and_may_overwrite_that():
    class Overwriting(nn.Linear):
        def forward(self, x):
            return x.copy_(super().forward(x))

    plain, hooked = Overwriting(32, 32), EXAMPLE["LossyLinear"](32, 32)
    hooked.register_forward_pre_hook(lambda module, args: nn.functional.pad(args[0][:, :-8], (0, 8)))
    with torch.no_grad(), gemmrepro.capture() as recording:
        hooked(plain(torch.randn(8, 32)))
    assert (len(recording.products), recording.suspects) == (4, [])


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    """Those that begin with their imports. The others need a GPU or a model."""
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    examples = re.findall(r"(?s)```python\n(import .*?)```", page)
    assert len(examples) == 2
    for code in examples:
        exec(code, {})
