import contextlib
import copy
import re
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gemmrepro.errors import InputError
from gemmrepro.pipeline.cases.case import case_from, load_case
from gemmrepro.pipeline.runner.jobs import JobList

ROOT = Path(__file__).parents[3]
CLEAN = """\
version: 1
title: Two libraries
ticket: {toolkit: "12.10"}
problem: {m: [1, 2, 3], n: 8, k: 16, dtype: bf16, alpha: 0.001}
implementations:
  one: {backend: cublas}
  two: {backend: cublaslt}
"""


def load(tmp_path, text):
    (tmp_path / "case.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_case(tmp_path / "case.yaml")


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("bf16", "BF16"),
        CLEAN.replace("bf16", "torch.bfloat16"),
        CLEAN.replace('"12.10"', "12.10"),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("[1, 2, 3]", "1..3"),
        CLEAN.replace("k: 16", 'k: "16"'),
        "---\n" + CLEAN,
    ],
)
def test_a_case_as_people_type_it_is_the_clean_case(tmp_path, typed):
    clean, case = load(tmp_path, CLEAN), load(tmp_path, typed)
    assert (case.document, case.jobs) == (clean.document, clean.jobs)
    assert case.document.ticket.toolkit == "12.10"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("bf16", "bf17"), "problem.dtype: unknown number format 'bf17'; use one of fp64"),
        (CLEAN.replace("title", "titel"), "titel: unknown field (did you mean title?); allowed: version, title"),
        (
            CLEAN.replace("cublas}", "cublas, maths: tf32}"),
            "implementations.one.maths: unknown field (did you mean math?)",
        ),
        (CLEAN.replace("cublas}", "cublas, math: fast}"), "implementations.one.math: Input should be 'default', "),
        (CLEAN + "  cutlass: {backend: cutlass, swizzle: 3}", "implementations.cutlass.swizzle: Input should be 1, 2"),
        (CLEAN.replace("cublas}", "rocblas}"), "'cublas', 'cublaslt', 'cutlass'"),
        (CLEAN.replace("version: 1", "version: 4"), "version: this release reads version 1 or 2 or 3"),
        (CLEAN.replace("  two", "  one"), "line 7: 'one' is given twice"),
        (CLEAN.replace("  two", "\ttwo"), "indent with spaces"),
        (CLEAN.replace("Two libraries", "Bug: two"), "put quotes round text"),
        (CLEAN.replace("[1, 2, 3]", "1..999999999999"), "problem.m: a sweep takes 1 to 20,000 values"),
        (CLEAN.replace("k: 16", "k: 99999999999"), "a: shape"),
        (CLEAN + "a: {stride: 4}", "a: `stride` must be at least 16"),
        (CLEAN + "a: {values: [[1]]}", "a: `values` has shape [1, 1], but the problem needs [1, 16]"),
        (CLEAN + "a: {constant: 1e39}", "a: 1e+39 is outside bf16"),
        (CLEAN + "a: {file: gone.npy}", "a.file: there is no file"),
        (CLEAN + "symptom: {of: three}", "symptom: 'three' is no implementation; allowed: one, two"),
        (CLEAN + "symptom: {of: one, at: {m: 4}}", "`at` matches no point"),
        (CLEAN + "controls: {off: {two: {space: 0}}}", "controls.off.two: space: unknown field"),
        (CLEAN + "models: {x: {one: abacus}}", "models.x.one: "),
        ("a: &a [*a, *a]", "expands past the limit"),
        ("#" * (2 << 20), "larger than the limit"),
        ("", "expected fields"),
        (CLEAN.replace("Two", "Twö").encode("latin-1"), "save it as UTF-8"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "bytes",
)
def test_a_mistake_names_the_file_the_field_and_what_is_allowed(tmp_path, text, message):
    with pytest.raises(InputError, match=r"case\.yaml: (?s:.*)" + re.escape(message)):
        load(tmp_path, text)


def test_a_weight_stored_n_by_k_is_told_the_fix(tmp_path):
    np.save(tmp_path / "w.npy", np.ones((8, 16), np.float32))
    with pytest.raises(InputError, match="add `transposed: true`"):
        load(tmp_path, CLEAN.replace("bf16", "fp32") + "b: {file: w.npy}")


def test_controls_and_variants_become_jobs(tmp_path):
    case = load(
        tmp_path,
        CLEAN + "controls: {exact: {one: {math: default}, two: {workspace: 0}}}\n"
        "variants: {fast: {problem: {m: 9, dtype: fp32}, only: [one], implementations: {one: {math: tf32}}}}",
    )
    plain, fast = case.jobs.series
    assert [job.name for job in plain.implementations] == ["one", "two", "two+exact"]
    assert [(job.name, job.permitted) for job in fast.implementations] == [("one", ["tf32"]), ("one+exact", [])]
    assert [point.name for point in fast.points] == ["fast m=9 n=8 k=16"]


def test_a_control_keeps_a_functions_promise_and_its_arguments_are_numbers(tmp_path):
    (tmp_path / "f.py").write_text("")
    mine = "  mine: {backend: python, file: f.py, permitted: [tf32], arguments: {x: [0.5, 1e-3, 7, v1.0]}}\n"
    case = load(tmp_path, CLEAN + mine + "controls: {off: {mine: {function: g}}}")
    job = case.series[0].implementations[-1]
    assert (job.name, job.permitted, job.options["arguments"]) == (
        "mine+off",
        ["tf32"],
        '{"x": [0.5, 0.001, 7, "v1.0"]}',
    )


def test_digests_change_with_what_runs_and_not_with_words_or_sweeps(tmp_path):
    def digests(text):
        (series,) = load(tmp_path, text).series
        return series.digest, *(job.digest for job in series.implementations)

    clean = digests(CLEAN)
    assert digests(CLEAN.replace("Two", "2").replace("3]", "4]").replace("cublas}", "cublas, label: x}")) == clean
    assert [a == b for a, b in zip(digests(CLEAN + "a: {seed: 7}"), clean, strict=True)] == [False, True, True]
    changed = digests(CLEAN.replace("cublaslt}", "cublaslt, workspace: 0}"))
    assert [a == b for a, b in zip(changed, clean, strict=True)] == [True, True, False]


@pytest.mark.parametrize("path", sorted(ROOT.glob("config/cases/*.yaml")), ids=lambda path: path.stem)
def test_the_jobs_of_a_shipped_case_survive_their_file(tmp_path, path):
    jobs = load_case(path).jobs
    jobs.write(tmp_path / "jobs.json")
    assert JobList.read(tmp_path / "jobs.json") == jobs


def test_the_manuals_example_is_valid(tmp_path):
    example = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/cases.md").read_text(), re.S)[1]
    assert load(tmp_path, example).symptom.between == ("cublas", "cutlass")


def places(node, path=()):
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from places(child, (*path, key))


RICH = yaml.safe_load((ROOT / "config/cases/simt-fp32.yaml").read_text())
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.text(max_size=8) | st.sampled_from(["nan", "2:4", "int8", "1e999"])
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=4), inner), max_leaves=4
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(list(places(RICH))), VALUES)
def test_any_value_in_any_field_is_a_case_or_a_message(place, value):
    node = data = copy.deepcopy(RICH)
    for key in place[:-1]:
        node = node[key]
    node[place[-1]] = value
    with contextlib.suppress(InputError):
        case = case_from(data, Path("case.yaml"))
        assert case.jobs.series
        assert len(case.model_jobs.series) <= len(case.jobs.series)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.integers(0, len(CLEAN)), st.binary(max_size=4) | st.sampled_from([b"!!int ", b"!!set ", b"*x", b"? [", b"<<: "])
)
def test_any_damage_to_the_text_is_a_case_or_a_message(tmp_path_factory, at, inserted):
    with contextlib.suppress(InputError):
        case = load(tmp_path_factory.getbasetemp(), CLEAN.encode()[:at] + inserted + CLEAN.encode()[at:])
        assert case.jobs.series
