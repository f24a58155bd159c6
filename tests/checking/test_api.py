import re
from pathlib import Path

import commandline
import numpy as np
import pytest
import torch

import gemmrepro
from gemmrepro.core.call import Storage
from gemmrepro.errors import InputError
from gemmrepro.pipeline.cases.case import load_case


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def lossy(a, b):
    return a[..., :-4] @ b[:-4]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5, 64), (64, 7)),
        ((64,), (64, 7)),
        ((5, 64), (64,)),
        ((64,), (64,)),
        ((2, 3, 5, 64), (64, 7)),
        ((2, 1, 5, 64), (3, 64, 7)),
        ((5, 0), (0, 7)),
        ((0, 4), (4, 7)),
    ],
)
def test_whatever_matmul_takes(a, b):
    a, b = randn(*a).requires_grad_(), randn(*b)
    assert gemmrepro.assert_correct(a, b, a @ b, strict=True).verdict == "rounding"


def test_the_whole_operation_with_a_function_that_writes_into_c():
    def addmm(a, b, c, alpha, beta):
        return c.addmm_(a, b, alpha=alpha, beta=beta)

    a, b, c = (randn(*shape, dtype=torch.float32) for shape in ((5, 64), (64, 7), (5, 7)))
    assert gemmrepro.check(a, b, addmm, c=c, alpha=0.3, beta=2).verdict == "rounding"


def test_a_sparse_operand_and_an_integer_product():
    a, b = randn(5, 64, dtype=torch.float32).relu(), randn(64, 7, dtype=torch.float32)
    assert gemmrepro.check(a.to_sparse(), b, a @ b).verdict == "rounding"
    ones = np.ones((4, 8), np.int8)
    assert gemmrepro.check(ones, ones.T, np.full((4, 4), 7, np.int32)).verdict == "defect"


def test_a_kernel_that_transposes_fails_its_test():
    a, b = randn(5, 16), randn(16, 16)
    with pytest.raises(AssertionError, match="as_given=True"):
        gemmrepro.assert_correct(a, b, a @ b.T)


@pytest.mark.parametrize("strict", [False, True])
def test_nothing_passes_on_a_guess_about_the_outputs_format(strict):
    a, b = randn(5, 64), randn(64, 7)
    with pytest.raises(AssertionError, match=r'(?s)^inconclusive.*out_dtype="bf16"'):
        gemmrepro.assert_correct(a, b, (a @ b).float(), strict=strict)
    gemmrepro.assert_correct(a, b, (a @ b).float(), strict=strict, out_dtype="bf16")


@pytest.mark.parametrize("promise", [{}, {"strict": True}, {"allow": []}, {"allow": ["tf32"]}])
@pytest.mark.parametrize("through", [torch.bfloat16, torch.float16])
def test_an_fp32_kernel_that_stores_through_16_bits_is_a_defect(promise, through):
    a, b = randn(40, 256, dtype=torch.float32), randn(256, 48, dtype=torch.float32)
    with pytest.raises(AssertionError, match=r"(?s)^defect.*on its way to the output"):
        gemmrepro.assert_correct(a, b, lambda a, b: (a @ b).to(through).float(), **promise)


@pytest.mark.parametrize(
    "kernel", [lambda a, b: a @ b.T, lambda a, b: (a @ b).relu(), lambda a, b: a @ b + randn(16)], ids=range(3)
)
def test_a_kernel_that_we_called_is_not_second_guessed(kernel):
    a, b = randn(24, 16), randn(16, 16)
    assert gemmrepro.check(a, b, kernel(a, b)).verdict == "inconclusive"
    assert gemmrepro.check(a, b, kernel).verdict == "defect"


def test_mistakes_are_worded_for_python():
    a, b = randn(5, 64), randn(7, 64)
    with pytest.raises(InputError, match=r"b\.mT"):
        gemmrepro.check(a, b, a @ b.T)
    with pytest.raises(TypeError, match="'weight'"):
        gemmrepro.check(a, b.T, a @ b.T, weight=b)


def test_a_failure_becomes_a_case_with_the_function_and_the_views(tmp_path):
    a, b = randn(2, 5, 80)[..., 8:72], randn(24, 64).T
    with pytest.raises(AssertionError, match=r"(?s)60 to 63.*Wrote .*bug/test_.*\.yaml"):
        gemmrepro.assert_correct(a, b, lossy, save_case=tmp_path / "bug")
    case = load_case(next(tmp_path.glob("bug/test_*.yaml")))
    problem, function = case.series[0].problem, case.document.implementations["lossy"]
    assert (problem.a, problem.b, problem.batch, problem.shared_b) == (
        Storage("row", 80, 8),
        Storage("column"),
        2,
        True,
    )
    assert function.file.samefile(__file__) and (function.device, case.symptom.of) == ("cpu", "lossy")


def test_a_function_that_cannot_be_imported_leaves_its_output(tmp_path):
    with pytest.raises(AssertionError):
        gemmrepro.assert_correct(randn(5, 64), randn(64, 24), lambda a, b: lossy(a, b), save_case=tmp_path / "bug")
    assert list(load_case(next(tmp_path.glob("bug/test_*.yaml"))).document.implementations) == ["saved"]


def test_the_examples_in_the_manual_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    for code in re.findall(r"(?s)```python\n(.*?)```", (Path(__file__).parents[2] / "docs/checking.md").read_text()):
        exec(code, {})
    assert gemmrepro.check(**np.load("product.npz")).where["k"] == [[992, 999]]
    shown = re.search(r"(?s)```text\n(.*?)```", (Path(__file__).parents[2] / "docs/checking.md").read_text())[1]
    assert commandline.gemmrepro("check", "product.npz").out == shown


def test_allow_is_a_promise_and_strict_outranks_it():
    a, b = randn(16, 256), randn(256, 24)
    out = gemmrepro.replay(a, b, "hopper split=4/64 partials=bf16 out=bf16")
    assert gemmrepro.assert_correct(a, b, out).permitted is None
    assert gemmrepro.assert_correct(a, b, out, allow=["partials"]).permitted
    with pytest.raises(AssertionError, match=r"(?s)full\s+precision.*allow=\['partials'\]"):
        gemmrepro.assert_correct(a, b, out, allow=[])
    with pytest.raises(AssertionError):
        gemmrepro.assert_correct(a, b, out, allow=["partials"], strict=True)


def test_with_allow_no_other_reading_is_tried():
    a, b = randn(5, 16), randn(16, 16)
    assert gemmrepro.check(a, b, a @ b.T, allow=[]).verdict == "defect"


def test_a_function_gets_the_settings_that_it_names():
    a, b = randn(5, 64), randn(64, 7)
    gemmrepro.assert_correct(a, b, lambda a, b: (a @ b).relu(), activation="relu")
    gemmrepro.assert_correct(a, b, lambda a, b, activation: getattr(torch, activation)(a @ b), activation="relu")


def test_complex_tensors_keep_their_conjugate_bit():
    a, b = torch.complex(*randn(2, 8, 64, dtype=torch.float32)), torch.complex(*randn(2, 64, 9, dtype=torch.float32))
    gemmrepro.assert_correct(a.conj(), b, 2j * (a.conj() @ b), alpha=2j)
    assert gemmrepro.check(a, b, a.conj() @ b).verdict == "defect"


def test_strict_passes_split_inputs_that_stay_inside_the_bound_and_no_other_narrow_step():
    a, b = (
        np.random.default_rng(seed).standard_normal(shape, np.float32)
        for seed, shape in enumerate([(32, 512), (512, 32)])
    )
    split = gemmrepro.replay(a, b, "hopper inputs=tf32x3 tile=32 chunk=32 out=fp32")
    assert gemmrepro.assert_correct(a, b, split, strict=True).narrow == ["split-inputs"]
    with pytest.raises(AssertionError):
        gemmrepro.assert_correct(a, b, gemmrepro.replay(a, b, "hopper inputs=tf32 out=fp32"), strict=True)
