"""Outputs of an H100: one of each family of kernel, and the two real defects."""

import pytest
from products.judging.samples import shared

from gemmrepro.products.judging.verdict import judge
from gemmrepro.products.operands import Operands
from gemmrepro.products.simulation.replay import replay

HEALTHY = ["o04", "o13", "o17", "o18", "o27", "o30", "o32", "o37", "o42", "o44"]


@pytest.fixture
def recording(monkeypatch, request):
    monkeypatch.syspath_prepend(shared("h100"))
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    import recordings

    entry = next(entry for entry in recordings.index() if entry["name"] == request.param)
    tensors = recordings.load(entry)
    return entry["expected"], tensors.pop("out"), Operands(**tensors)


@pytest.mark.parametrize("recording", HEALTHY, indirect=True)
def test_healthy_outputs_are_replayed_to_the_bit(recording):
    expected, out, product = recording
    found = judge(product, out)
    assert found.verdict == expected
    assert replay(product, found.replay.plan).tobytes() == out.tobytes()


@pytest.mark.parametrize("recording", ["o47", "o49"], indirect=True)
def test_cublaslt_loses_the_end_of_k(recording):
    _, out, product = recording
    found = judge(product, out)
    assert (found.verdict, found.where["k"]) == ("defect", [[11520, 11527]])
