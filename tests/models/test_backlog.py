"""Products that are screened in a stack get what each would get alone."""

from dataclasses import astuple

import pytest
import torch
from torch import nn

import gemmrepro
from gemmrepro.models import backlog

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr("gemmrepro.core.pytorch.DEVICES", (DEVICE,))
    torch.manual_seed(0)


def normal(*shape):
    return torch.randn(shape).to(DEVICE, torch.bfloat16)


def test_verdicts_errors_and_order_are_those_of_single_products(monkeypatch):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=i % 2) for i in range(6))).to(DEVICE, torch.bfloat16)
    x, heads = normal(16, 64), [normal(3, 8, 32), normal(3, 8, 32)]

    def products():
        with gemmrepro.capture(calls=2) as recording:
            model(x)
            for q in heads:
                torch.baddbmm(x[0, :8], q, q.mT.clone())
        return recording.products

    stacks, together = [], backlog._passed_together
    monkeypatch.setattr(backlog, "_passed_together", lambda calls: stacks.append(together(calls)) or stacks[-1])
    stacked = products()
    assert len(stacks) == 3 and any(stacks)
    monkeypatch.setattr(backlog, "_room_in_a_stack", lambda call: 0)
    for ours, alone in zip(stacked, products(), strict=True):
        assert (ours.module, ours.shape, ours.permitted) == (alone.module, alone.shape, alone.permitted)
        assert ours.judgement.cause == alone.judgement.cause
        assert astuple(ours.judgement.errors) == pytest.approx(astuple(alone.judgement.errors))


def test_one_wrong_element_in_a_stack_is_found_although_the_model_has_gone_on(tmp_path):
    class Layer(nn.Linear):
        def forward(self, x):
            out = super().forward(x)
            out[3, 5] += self is model[2]
            return out

    model = nn.Sequential(*(Layer(64, 64) for _ in range(4))).to(DEVICE, torch.bfloat16)
    with torch.no_grad(), gemmrepro.capture(tmp_path, linear=[Layer]) as recording:
        model(normal(16, 64)).zero_()
        for weight in model.parameters():
            weight.zero_()
    assert len(list(tmp_path.glob("*.yaml"))) == 1
    assert [(x.module, x.judgement.where["rows"]) for x in recording.suspects] == [("2", [[3, 3]])]


def test_the_products_so_far_can_be_read_during_a_capture():
    x = normal(16, 16)
    with gemmrepro.capture() as recording:
        x @ x
        assert len(recording.products) == 1
    assert len(recording.products) == 1
