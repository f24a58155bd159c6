"""Runs of different sizes are compared on the samples that both have, wherever a model puts those.

The values are small integers in fp64, so no sum depends on its order, and any difference is one of alignment.
"""

import pytest
import torch
from torch import nn

import gemmrepro

BATCH, TOKENS, WIDTH, HEADS = 6, 4, 8, 2


def integers(*shape):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(sum(shape))).double()


X, WEIGHT, EXPERTS = integers(BATCH, TOKENS, WIDTH), integers(WIDTH, WIDTH), integers(3, WIDTH, WIDTH)
LAYER = nn.Linear(WIDTH, WIDTH).double()
LAYER.load_state_dict({"weight": WEIGHT, "bias": WEIGHT[0]})


def attention(x, heads_first=False):
    heads = x.unflatten(-1, (HEADS, -1))
    q = (heads.permute(2, 0, 1, 3) if heads_first else heads.transpose(1, 2)).flatten(0, 1)
    return q @ q.mT @ q


def routed(x):
    """A mixture of experts, which sorts the rows by their routes."""
    rows = LAYER(x).flatten(0, 1)
    routes, order = (rows[:, 0].long() % 3).sort(stable=True)
    return rows[order], routes


def grouped(x):
    rows, routes = routed(x)
    torch._grouped_mm(rows.float(), EXPERTS.float(), routes.bincount(minlength=3).cumsum(0).int())


LAYOUTS = {
    "batch first": LAYER,
    "sequence first": lambda x: LAYER(x.transpose(0, 1)),
    "folded": lambda x: x.flatten(0, 1) @ WEIGHT,
    "folded after the sequence": lambda x: x.transpose(0, 1).flatten(0, 1) @ WEIGHT,
    "in the columns": lambda x: WEIGHT @ x.flatten(0, 1).T,
    "with a residual": lambda x: torch.addmm(x.flatten(0, 1), x.flatten(0, 1), WEIGHT),
    "times a vector": lambda x: torch.addmv(x[:, 0, 0], x[:, 1], WEIGHT[0], beta=2),
    "heads after the batch": attention,
    "heads before the batch": lambda x: attention(x, heads_first=True),
    "the same for every sample": lambda x: LAYER(x + WEIGHT[:TOKENS] @ WEIGHT),
    "sorted by expert": lambda x: routed(x)[0] @ WEIGHT,
    "grouped by expert": grouped,
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("samples", [None, [4], [5, 1]])
def test_the_common_samples_agree(name, samples):
    run, few = LAYOUTS[name], X[samples or [0, 1]]
    for runs in ([lambda: run(few), lambda: run(X)], [lambda: run(X), lambda: run(few)]):
        difference = gemmrepro.compare(*runs, samples=samples)
        assert difference.first is None and difference.unpaired == ([], []), str(difference)


@pytest.mark.parametrize("name", LAYOUTS)
def test_other_samples_than_the_first_do_not(name):
    run = LAYOUTS[name]
    assert not gemmrepro.compare(lambda: run(X[2:4]), lambda: run(X)).first.same_inputs


def test_a_larger_batch_may_reach_more_experts():
    def one_by_one(x):
        rows, routes = routed(x)
        for expert in routes.unique():
            rows[routes == expert] @ EXPERTS[expert]

    _, routes = routed(X[:1, :1])
    assert routes[0] > 0  # so the first expert of one run is not that of the other
    difference = gemmrepro.compare(lambda: one_by_one(X[:1, :1]), lambda: one_by_one(X))
    assert (difference.first, len(difference.growth), len(difference.unpaired[1])) == (None, 2, 2)


def test_results_are_compared_place_by_place():
    difference = gemmrepro.compare(lambda: LAYER(X[:2]).flip(-1), lambda: LAYER(X))
    assert (difference.first, difference.same_results) == (None, False)


def test_results_that_cannot_be_lined_up_are_not_said_to_differ():
    difference = gemmrepro.compare(lambda: LAYER(X[:1]), lambda: nn.functional.pad(LAYER(X), (0, 0, 2, 1)))
    assert (difference.first, difference.same_results) == (None, None)


def test_a_shuffled_batch():
    order = [3, 1, 0, 5, 4, 2]
    assert gemmrepro.compare(lambda: LAYER(X[order]), lambda: LAYER(X), samples=order).first is None


@pytest.mark.parametrize("few", [X[0], X[0, 0]])
def test_an_input_with_no_batch(few):
    assert gemmrepro.compare(lambda: LAYER(few), lambda: LAYER(X)).first is None


@pytest.mark.parametrize("padding", [(0, 3), (3, 0)])
def test_padded_sequences(padding):
    padded = nn.functional.pad(X, (0, 0, *padding))
    difference = gemmrepro.compare(lambda: (LAYER(X[:1]), attention(X[:1])), lambda: (LAYER(padded), attention(padded)))
    assert (difference.first, len(difference.growth), difference.same_results) == (None, 3, True)


def test_one_new_token_attends_to_keys_that_are_padded_on_the_left():
    values = integers(BATCH * HEADS, TOKENS, WIDTH)
    weights = integers(BATCH * HEADS, 1, TOKENS)
    padded = nn.functional.pad(weights, (9, 0)), nn.functional.pad(values, (0, 0, 9, 0), value=3)
    assert gemmrepro.compare(lambda: weights[:6] @ values[:6], lambda: torch.bmm(*padded)).first is None


def test_a_padded_weight():
    padded = nn.functional.pad(WEIGHT, (0, 5))
    assert gemmrepro.compare(lambda: X @ WEIGHT, lambda: X @ padded).first is None


def test_further_terms_that_are_not_zero_are_other_inputs():
    assert not gemmrepro.compare(lambda: X[..., :5] @ WEIGHT[:5], lambda: X @ WEIGHT).first.same_inputs


def test_a_fault_in_the_further_rows_is_left_out():
    class Spoiled(nn.Linear):
        def forward(self, x):
            out = LAYER.forward(x)
            out[2:] = torch.nan
            return out

    spoiled = Spoiled(WIDTH, WIDTH).double()
    spoiled.load_state_dict(LAYER.state_dict())
    assert gemmrepro.compare(lambda: spoiled(X[:2]), lambda: spoiled(X)).first is None
