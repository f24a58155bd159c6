"""A capture is saved as hashes and verdicts, and compared with another."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import gemmrepro
from gemmrepro.models.hashes import hash_of

RELEASED = Path(__file__).parents[1] / "releases/capture-1/two-layers.json"


def pattern(*shape):
    """Small integers, so that every machine and release computes the same products."""
    return (torch.arange(torch.Size(shape).numel()) ** 2 % 11 - 5).reshape(shape).float()


class Lossy(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x[..., :-8], self.weight[:, :-8], self.bias)


def two_layers(last=nn.Linear, activation=nn.ReLU, rows=12):
    """The run that RELEASED holds."""
    model = nn.Sequential(nn.Linear(16, 32), activation(), last(32, 24))
    model.load_state_dict({name: pattern(*x.shape) for name, x in model.state_dict().items()})
    return model(pattern(rows, 16))


def test_a_released_file_agrees_with_the_same_run_today():
    difference = gemmrepro.compare(RELEASED, two_layers)
    assert (difference.first, difference.growth) == (None, [("0", 0), ("2", 0)])


def test_a_released_file_keeps_a_wrong_operator_that_is_no_product():
    culprit = gemmrepro.compare(RELEASED.with_name("wrong-operator.json"), two_layers).culprit
    assert (culprit.module, culprit.operator, culprit.side) == ("1", "relu", "left")


def test_two_files_locate_a_fault_and_keep_both_verdicts(tmp_path):
    with gemmrepro.capture() as recording:
        two_layers(Lossy)
    difference = gemmrepro.compare(str(RELEASED), recording.save(tmp_path / "lossy.json"))
    first = difference.first
    assert (first.module, first.same_inputs, first.more_accurate) == ("2", True, "left")
    assert (first.left.verdict, first.right) == ("rounding", recording.suspects[0].judgement)
    assert "1 of 1 products differ" in str(difference)
    with pytest.raises(ValueError, match="needs tensors"):
        first.save_case(tmp_path)


def test_a_capture_knows_what_ran_between_products():
    with gemmrepro.capture() as recording:
        two_layers(activation=nn.Tanh)
    first = gemmrepro.compare(RELEASED, recording).first
    assert (first.differing_inputs, first.last_agreed, first.between) == (
        ["a"],
        "0",
        ([("1", "relu")], [("1", "tanh")]),
    )


def test_a_repeated_call_is_compared_although_it_was_not_judged():
    x, recordings = pattern(8, 8), []
    for second in (x, x + 1):
        with gemmrepro.capture(calls=1) as recording:
            x @ x
            second @ x
        recordings.append(recording)
    first = gemmrepro.compare(*recordings).first
    assert (first.position, first.left, first.right) == (1, None, None)


def test_hashes_cannot_compare_batches_of_different_sizes():
    with pytest.raises(ValueError, match="give two functions"):
        gemmrepro.compare(RELEASED, lambda: two_layers(rows=6))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text[:-20], "not a whole saved capture"),
        (lambda text: "[]", "not a whole saved capture"),
        (lambda text: json.dumps(json.loads(text) | {"version": 2}), "upgrade"),
        (lambda text: json.dumps(json.loads(text) | {"steps": [{"call": "mm"}]}), "damaged at steps.0"),
        (lambda text: text.replace('"out":', '"other":'), "damaged at steps.0"),
    ],
)
def test_a_bad_file_is_refused_before_anything_runs(change, words, tmp_path):
    (tmp_path / "bad.json").write_text(change(RELEASED.read_text()))
    with pytest.raises(ValueError, match=words):
        gemmrepro.compare(lambda: 1 / 0, tmp_path / "bad.json")


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.float8_e4m3fn])
def test_a_hash_depends_on_the_values_and_their_places_alone(dtype, device):
    values = pattern(600, 600).roll(1, 0) + torch.eye(600).roll(2, 0)
    values[3, 4] = torch.nan
    x = values.to(dtype)
    assert (
        hash_of(x) == hash_of(x.T.contiguous().T.to(device)) == hash_of(values.to(device).to(dtype).view(2, 300, 600))
    )
    assert len({hash_of(y.to(dtype)) for y in (values, values.T, -values, values.flip(0), values.flip(1))}) == 5
    assert hash_of(x.to(device)) == hash_of(x.T.contiguous().T.to(device)) == hash_of(x)
