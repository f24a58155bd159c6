"""`assert_matches` and `check --reference`, as users call them."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from commandline import gemmrepro as command
from references.kernels import normal, rms_norm

import gemmrepro
from gemmrepro.core.pytorch import to_array
from gemmrepro.judge.judgement import Judgement
from gemmrepro.pipeline.cases.case import load_case

X, WEIGHT = (each.cpu() for each in normal((8, 128), (128,)))
X = X / 64
GOOD, BAD = rms_norm(X, WEIGHT), rms_norm(X, WEIGHT, epsilon=1e-4)
NARROW = rms_norm(X, torch.ones_like(WEIGHT)) * WEIGHT

SOURCE = """
import torch

def norm(x, weight, epsilon=1e-6):
    print("noise")
    return (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon) * weight).to(x.dtype)

def both(x, weight):
    return norm(x, weight), x.float().sum(-1)

def broken(x):
    return x @ x
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ref.py").write_text(SOURCE)
    for name, out in {"good": GOOD, "bad": BAD, "narrow": NARROW}.items():
        torch.save({"x": X, "weight": WEIGHT, "out": out}, f"{name}.pt")


def test_a_failure_says_why_and_where():
    assert gemmrepro.assert_matches(GOOD, rms_norm, (X, WEIGHT)).verdict == "rounding"
    with pytest.raises(AssertionError) as failure:
        gemmrepro.assert_matches(BAD, rms_norm, (X, WEIGHT))
    text = " ".join(str(failure.value).split())
    assert text.startswith("defect. ") and "verdict defect. The output is wrong." in text
    assert "has the constant 1e-06, but the kernel uses 0.0001" in text
    assert "out[" in text


def test_a_narrow_step_fails_until_it_is_allowed():
    with pytest.raises(AssertionError, match=r"allow=\['intermediates'\]"):
        gemmrepro.assert_matches(NARROW, rms_norm, (X, WEIGHT))
    assert gemmrepro.assert_matches(NARROW, rms_norm, (X, WEIGHT), allow="intermediates").permitted


def test_outputs_and_arguments_may_be_nests_and_arrays():
    def reference(pair, *, scale):
        return {"sum": (pair[0] + pair[1]) * scale, "rest": [None, pair[0].float().mean()]}

    actual = {"rest": [None, X.float().mean()], "sum": to_array((X + GOOD) * 2)}
    judgement = gemmrepro.match(actual, reference, ([to_array(X), GOOD],), {"scale": 2})
    assert [(each.name, each.verdict) for each in judgement.outputs] == [
        ("out['rest'][1]", "rounding"),
        ("out['sum']", "rounding"),
    ]
    assert Judgement.from_json(judgement.to_json()) == judgement


@pytest.mark.parametrize("actual", [GOOD[:4], (GOOD, GOOD), lambda x, weight: None, torch.full_like(GOOD, math.nan)])
def test_match_raises_nothing_for_a_wrong_output(actual):
    judgement = gemmrepro.match(actual, rms_norm, (X, WEIGHT))
    assert (judgement.verdict, judgement.permitted) == ("defect", False)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((GOOD, GOOD, (X, WEIGHT)), {}, "the function itself"),
        ((GOOD, rms_norm, {"x": X}), {}, "must be a tuple"),
        ((GOOD, rms_norm, (X, WEIGHT)), {"gradients": True}, "the kernel itself"),
        ((None, rms_norm, (X, WEIGHT)), {}, "the kernel's tensors"),
        ((GOOD, lambda x: None, X), {}, "returned no tensor"),
        ((GOOD, rms_norm, (X, WEIGHT)), {"allow": ["everything"]}, "unknown step"),
    ],
)
def test_a_slip_in_the_call_is_named(arguments, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gemmrepro.match(*arguments, **keywords)


def test_a_failure_is_saved_as_a_case(tmp_path):
    with pytest.raises(AssertionError, match="Wrote"):
        gemmrepro.assert_matches(BAD, rms_norm, (X, WEIGHT), save_case="cases")
    (path,) = (tmp_path / "cases").glob("*.yaml")
    assert load_case(path).name == path.stem


@pytest.mark.parametrize(
    ("file", "options", "status", "verdict"),
    [
        ("good.pt", [], 0, "rounding"),
        ("bad.pt", [], 1, "defect"),
        ("narrow.pt", [], 1, "reduced-precision"),
        ("narrow.pt", ["--allow", "intermediates"], 0, "reduced-precision"),
    ],
)
def test_the_command_gives_the_verdict_as_json(file, options, status, verdict):
    done = command("check", file, "--reference", "ref.py:norm", "--json", *options)
    assert (done.status, [line["verdict"] for line in done.lines]) == (status, [verdict])


def test_the_command_takes_numbers_and_several_outputs_from_the_file():
    torch.save({"x": X, "weight": WEIGHT, "epsilon": 1e-4, "out": BAD}, "told.pt")
    assert command("check", "told.pt", "--reference", "ref.py:norm").status == 0
    torch.save({"x": X, "weight": WEIGHT, "out": (GOOD, X.float().sum(-1) + 1)}, "two.pt")
    done = command("check", "two.pt", "--reference", "ref.py:both")
    assert (done.status, "This is about `out[1]`" in done.text) == (1, True)


def test_the_command_reads_bf16_from_a_numpy_file():
    np.savez("saved.npz", x=to_array(X), weight=to_array(WEIGHT), out=to_array(GOOD))
    assert command("check", "saved.npz", "--reference", "ref.py:norm").status == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--reference", "ref.py"], "a file and a function"),
        (["--reference", "absent.py:norm"], "no such file"),
        (["--reference", "ref.py:absent"], "defines no function `absent`"),
        (["--reference", "ref.py:broken"], "ref.py, line 12: RuntimeError"),
        (["--reference", "other.py:f"], "none is called 'y'"),
        (["--reference", "syntax.py:f"], "SyntaxError"),
        (["--reference", "ref.py:norm", "--out", "result"], "none is called 'result'"),
        (["--reference", "ref.py:norm", "--strict"], "no meaning with --reference"),
    ],
)
def test_the_command_names_bad_input(options, message):
    Path("other.py").write_text("def f(y):\n    return y\n")
    Path("syntax.py").write_text("def f(:\n")
    done = command("check", "good.pt", *options)
    assert (done.status, message in done.text) == (2, True), done.text
