"""What each backend tells a reader about its call, and about a change of its options."""

import json
from pathlib import Path

import pytest
from pydantic import TypeAdapter
from wide_cases import WIDE, write_case

from gemmrepro.pipeline.backends import BACKENDS, AnyBackend
from gemmrepro.pipeline.cases.case import case_from

LIBRARIES = sorted(BACKENDS.keys() - {"python", "cuda", "attached", "model"})


def problem_of(**fields):
    document = {"version": 2, "title": "t", "problem": {"m": 128, "n": 64, "k": 256, "dtype": "bf16"} | fields}
    series = case_from(document | {"implementations": {"it": {"backend": "cublas"}}}, Path("t.yaml")).series[0]
    return series.problem_at(series.points[0])


def backend(name, **options):
    return TypeAdapter(AnyBackend).validate_python({"backend": name} | options)


def told(name, before, after, **fields):
    changes = backend(name, **before | after).changes_from(backend(name, **before), problem_of(**fields))
    return [" ".join(filter(None, change.instruction)) for change in changes]


@pytest.mark.parametrize("name", WIDE)
def test_every_library_describes_any_problem_even_one_that_it_refuses(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    document = json.loads(write_case(name).read_text())
    document["implementations"] = {each: {"backend": each} for each in LIBRARIES}
    case = case_from(document, Path("case.yaml"))
    problem = case.series[0].problem_at(case.series[0].points[0])
    for options in case.backends[""].values():
        description = options.describe(problem)
        assert description.function and str(problem.k) in " ".join(detail.value for detail in description.details)
        options.describe_options(problem)


@pytest.mark.parametrize("name", LIBRARIES)
def test_every_option_can_be_put_in_its_librarys_terms(name):
    kinds = [backend(name), backend(name, arch="sm90")] if name == "cutlass" else [backend(name)]
    described = {change.option for each in kinds for change in each.describe_options(problem_of())}
    shared = BACKENDS["model"].model_fields.keys() - {"plan"}
    assert described == BACKENDS[name].model_fields.keys() - shared


@pytest.mark.parametrize(
    ("name", "before", "after", "expected"),
    [
        ("cublas", {}, {"reduced_precision_reduction": False}, "Add CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION"),
        ("cublaslt", {}, {"workspace": 0}, "Pass workspaceSizeInBytes = 0"),
        ("cublaslt", {"heuristic": True}, {"allowed_reductions": []}, "MASK = CUBLASLT_REDUCTION_SCHEME_NONE"),
        ("cutlass", {}, {"split_k": 8}, "Pass split_k_slices = 8 to GemmSplitKParallel"),
        ("cusparse", {}, {"algorithm": 3}, "Pass CUSPARSE_SPMM_CSR_ALG3"),
        ("torch", {}, {"split_k": False}, "allow_bf16_reduced_precision_reduction = (False, False)"),
        ("torch", {}, {"env": {"CUBLAS_WORKSPACE_CONFIG": ":0:0"}}, "Set CUBLAS_WORKSPACE_CONFIG=:0:0 in the env"),
    ],
)
def test_one_changed_option_is_one_instruction(name, before, after, expected):
    (instruction,) = told(name, before, after)
    assert expected in instruction


def test_a_label_changes_nothing():
    assert told("cublas", {}, {"label": "a note"}) == []


def test_a_column_major_call_is_described_with_its_factors_swapped():
    details = dict(backend("cublas").describe(problem_of(out_dtype="fp32")).details)
    assert details["Sizes (m and n swapped, for column order)"] == "m = 64, n = 128, k = 256"
    assert details["A (the right factor)"] == "CUDA_R_16BF, CUBLAS_OP_N, lda = 64"
    assert details["C (the output)"] == "CUDA_R_32F, ldc = 64"
