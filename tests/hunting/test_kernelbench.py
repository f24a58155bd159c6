"""Problems and candidates in KernelBench's form."""

import runpy
from types import ModuleType

import pytest
import torch

import gemmrepro
from gemmrepro.errors import InputError

PROBLEM = """
import torch
import torch.nn as nn

class Model(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)

    def forward(self, x, scale):
        return torch.softmax(self.linear(x), dim=1) * scale

batch_size = 8
in_features = 24
out_features = 48

def get_inputs():
    return [torch.rand(batch_size, in_features), 1e-4]

def get_init_inputs():
    return [in_features, out_features]
"""
CANDIDATE = """
class ModelNew(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.layer = nn.Linear(inputs, outputs)
        self.kept = {{}}

    def forward(self, x, scale):
        right = torch.addmm(self.layer.bias, x, self.layer.weight.T).softmax(1) * scale
        return {returned}
"""


@pytest.fixture
def files(tmp_path):
    def write(returned="right", problem=PROBLEM):
        (tmp_path / "1_Problem.py").write_text(problem)
        (tmp_path / "candidate.py").write_text(CANDIDATE.format(returned=returned))
        return tmp_path / "candidate.py", tmp_path / "1_Problem.py"

    return write


def hunt(candidate, problem, calls=32, **keywords):
    return gemmrepro.hunt(candidate, reference=problem, calls=calls, device="cpu", progress=False, **keywords)


def test_a_right_candidate_passes_at_the_problem_s_sizes_and_the_random_state_stays(files):
    state = torch.get_rng_state()
    found = hunt(*map(str, files()))
    found.assert_none()
    assert found.largest == {"batch_size": 8, "in_features": 24}
    assert torch.equal(state, torch.get_rng_state())


def test_zeros_are_wrong_although_allclose_passes_them(files):
    candidate, problem = files("torch.zeros_like(right)")
    names = runpy.run_path(problem)
    expected = names["Model"](*names["get_init_inputs"]())(*names["get_inputs"]())
    assert torch.allclose(expected, torch.zeros_like(expected), atol=1e-4, rtol=1e-4)
    (fault,) = hunt(candidate, problem).faults
    assert fault.kind == "values" and "zero" in fault.cause


@pytest.mark.parametrize("key", ["None", "x.shape"])
def test_a_cached_result_is_wrong(files, key):
    (fault,) = hunt(*files(f"self.kept.setdefault({key}, right)")).faults
    assert "the output of an earlier call that had other inputs" in fault.cause


@pytest.mark.slow
def test_a_candidate_that_counts_on_positive_inputs_is_wrong(files):
    (fault,) = hunt(*files("self.layer(x.abs()).softmax(1) * scale"), calls=60).faults
    assert fault.call["data_x"] in ("-6", "-200", "centred")


def test_their_text_is_taken_also_in_inference_mode(files):
    with torch.inference_mode():
        hunt(*(file.read_text() for file in files())).assert_none()


@pytest.mark.parametrize("form", ["module", "class", "instance"])
def test_modules_classes_and_instances_are_taken(form):
    module = ModuleType("problem")
    exec(PROBLEM + CANDIDATE.format(returned="right"), vars(module))
    given = [module, module] if form == "module" else [module.ModelNew, module.Model]
    for place, model in enumerate(given if form == "instance" else ()):
        torch.manual_seed(1)
        given[place] = model(*module.get_init_inputs())
    hunt(*given, sizes={"batch_size": range(1, 20)}).assert_none()
    assert module.batch_size == 8


@pytest.mark.slow
def test_sizes_vary_a_constant_and_a_rule_names_it(files):
    found = hunt(*files("right * (len(x) % 8 == 0)"), calls=300, sizes={"batch_size": range(1, 65)})
    assert found.faults[0].rule.startswith("wrong where batch_size is no multiple of 8 (")


def test_inputs_that_are_too_large_are_cut_and_the_result_says_so(files, monkeypatch):
    monkeypatch.setattr("gemmrepro.hunting.reference.kernelbench._MOST_WHEN_CUT", 200)
    found = hunt(*files(problem=PROBLEM.replace("batch_size = 8", "batch_size = 2**24")))
    found.assert_none()
    assert found.left_out == ["batch_size = 16,777,216, which is too large to judge many times. The search had 8."]


def test_sizes_that_are_written_into_get_inputs(files):
    found = hunt(*files(problem=PROBLEM.replace("batch_size, in_features", "4, 24")))
    assert not found.faults and found.largest == {"x.shape[0]": 4, "x.shape[1]": 24}


def test_bad_files_and_sizes_are_named(files, tmp_path):
    candidate, problem = files()
    for arguments, keywords, message in [
        ((tmp_path / "absent.py", problem), {}, "there is no file"),
        ((problem, problem), {}, "1_Problem.py defines no ModelNew"),
        ((candidate, problem), {"sizes": {"in_features": 4}}, "and not the model, which are batch_size"),
        ((candidate, problem), {"dtype": ["fp32", "bf16"]}, "one format"),
    ]:
        with pytest.raises(InputError, match=message):
            hunt(*arguments, **keywords)
    with pytest.raises(InputError, match=r"candidate\.py cannot be run: SyntaxError"):
        hunt(*files("("))


def test_a_problem_past_the_limit_of_a_search_s_work_is_still_checked(files, monkeypatch):
    monkeypatch.setattr("gemmrepro.hunting.reference.operation._MOST_ELEMENTS", 100)
    hunt(*files()).assert_none()
