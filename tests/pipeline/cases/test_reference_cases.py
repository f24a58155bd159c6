"""A case that has a reference: its fields, its inputs, and the mistakes that it names."""

import sys
from pathlib import Path

import numpy as np
import pytest
from commandline import gemmrepro
from reference_cases import CODE, FAULTY, WINDOWED, write_case

from gemmrepro.errors import InputError
from gemmrepro.pipeline.cases.case import load_case
from gemmrepro.pipeline.runner.inputs import Inputs
from gemmrepro.pipeline.runner.jobs import JobList
from gemmrepro.pipeline.runner.request import laid_out
from gemmrepro.pipeline.toolkits.project import Project
from gemmrepro.report.wording import say

MASK = {"mask": {"dtype": "bool"}}


def tensors_of(path, variant=0):
    series = load_case(path).series[variant]
    return Inputs(path.parent).of(series, series.points[0])


def test_loading_runs_none_of_its_code_and_needs_no_torch(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    path = write_case(tmp_path, "raise SystemExit\n" + CODE)
    assert "valid; points: 2; jobs per toolkit: 4" in gemmrepro("validate", path).text
    assert list(load_case(path).series[0].problem.output_forms()) == ["out", "q.grad", "k.grad", "v.grad"]


def test_a_job_list_carries_the_reference(tmp_path):
    data = MASK | {"q": {"order": "b l h d", "offset": 8}}
    jobs = load_case(write_case(tmp_path / "case", data=data, options={"scale": "0.5"})).jobs
    jobs.write(tmp_path / "jobs.json")
    assert JobList.read(tmp_path / "jobs.json") == jobs
    assert jobs.series[0].problem.options == {"scale": 0.5}


def test_an_edit_of_the_reference_or_of_its_neighbour_outdates_runs_and_verdicts(tmp_path):
    def digests(code, neighbour):
        (tmp_path / "helper.py").write_text(neighbour)
        path = write_case(tmp_path, "import helper\n" + code, inputs=None)
        return load_case(path).series[0].digest, tensors_of(path).sha256()

    first = digests(CODE, "SCALE = 1")
    assert digests(CODE, "SCALE = 1") == first
    assert not set(first) & {*digests(CODE.replace("1 / math", "2 / math"), "SCALE = 1"), *digests(CODE, "SCALE = 2")}


def test_the_inputs_function_gets_the_options_that_it_names(tmp_path):
    path = write_case(tmp_path, WINDOWED, inputs="windowed", options={"scale": 0.5, "window": 3})
    assert tensors_of(path)["mask"].array.sum(1).max() == 3


def test_the_inputs_function_gives_only_what_the_case_leaves_open(tmp_path):
    pytest.importorskip("torch")
    variants = {"every-key": {"data": {"mask": {"dtype": "bool", "constant": 1}}, "sizes": {"l": 3}}}
    path = write_case(tmp_path, variants=variants)
    plain, changed = tensors_of(path).call().values, tensors_of(path, 1).call().values
    assert np.array_equal(plain["mask"], np.tri(16, dtype=bool))
    assert changed["mask"].shape == (3, 3) and changed["mask"].all()
    assert 0.8 < plain["q"].astype(float).std() < 1.2 and not np.array_equal(plain["q"], plain["k"])


def test_two_cases_may_have_neighbours_of_one_name(tmp_path):
    pytest.importorskip("torch")
    code = CODE.replace(".tril()", ".tril(band.WIDTH)").replace("import math", "import math\nimport band")
    for width in (1, 2):
        path = write_case(tmp_path / str(width), code)
        path.with_name("band.py").write_text(f"WIDTH = {width}")
        assert tensors_of(path).call().values["mask"][0].sum() == 1 + width
    assert "band" not in sys.modules


def test_a_size_may_be_a_product_of_axes(tmp_path):
    case = load_case(write_case(tmp_path, shapes={"q": "b, 4 * h, l*h, 8"}, inputs=None, data=None))
    (series,) = case.series
    assert [series.problem_at(point).shape_of("q.grad") for point in series.points] == [(1, 8, 32, 8), (1, 8, 48, 8)]


def test_an_axis_that_the_order_leaves_out_repeats(tmp_path):
    call = tensors_of(write_case(tmp_path, inputs=None, data=MASK | {"k": {"order": "l b d", "offset": 3}})).call()
    k, storage = call.values["k"], call.storage_of("k")
    assert storage.steps == (8, 0, 8, 1) and np.array_equal(k[:, 0], k[:, 1])
    buffer = laid_out(k, storage).view(k.dtype)
    assert np.isnan(buffer[:3]).all() and np.array_equal(buffer[3:], k[0, 0].ravel())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reference": "attention.py"}, "reference: give the file and the function"),
        ({"reference": "absent.py:f"}, "reference.file: there is no file"),
        ({"reference": None}, "reference: Field required"),
        ({"sizes": {"b": 1, "h": 2, "l": 24}}, "sizes: `q` has the axis `d`, which has no size"),
        ({"sizes": {"b": 0, "h": 2, "l": 24, "d": 8}}, "sizes: `b` must be at least 1"),
        ({"sizes": {"b": "1..200", "h": "1..200", "l": 24, "d": 8}}, "more than the limit of 20,000 points"),
        ({"sizes": {"b": 1, "h": 2, "l": [24, 10**5], "d": 8}}, "data.mask: shape [100000, 100000] needs more"),
        ({"shapes": {"q": "b h/2"}}, "shapes.q: use up to 16 names of axes"),
        ({"dtype": None}, "data.q: it has no format"),
        ({"data": {"bias": {}}}, "data: 'bias' is no tensor in `shapes`"),
        ({"data": {"q": {"order": "b x"}}}, "data.q: `order` has `x`"),
        ({"data": {"q": {"strides": [1]}}}, "data.q: `strides` needs one number for each of its 4 axes"),
        ({"data": {"mask": {"strides": [16, 1]}}}, "with shape [24, 24], `strides` puts two elements at one address"),
        ({"data": {"mask": {"dtype": "bool", "constant": 2}}}, "2 is outside bool"),
        ({"options": {"mask": 1}}, "options: `mask` is also a tensor"),
        ({"symptom": {"of": "mine", "at": {"length": 24}}}, "'length' is no axis, for `at`; allowed: b, h, l, d"),
        ({"variants": {"wide": {"sizes": {"d": 0}}}}, "variants.wide.sizes: `d` must be at least 1"),
        ({"implementations": {"mine": FAULTY | {"m": 4}}}, "only a matrix product can be cropped"),
        (
            {"implementations": {"mine": {"backend": "cublas"}}, "controls": None},
            "`cublas` computes only matrix products; use python or attached",
        ),
        ({"version": 2}, "version: such a file needs version 3, not 2"),
        ({"inputs": "attention.py:causal"}, "inputs: give only the name of a function"),
        ({"implementations": {"mine": {"file": "attention.py"}}}, "implementations.mine: it needs a `backend`, one of"),
        ({"problem": {"m": 1}}, "give `problem` for a matrix product, or `reference` and `shapes`, not both"),
    ],
)
def test_a_mistake_names_its_field(tmp_path, changes, message):
    with pytest.raises(InputError) as raised:
        load_case(write_case(tmp_path, **changes))
    assert message in str(raised.value)


def test_a_case_goes_by_its_name_though_the_config_leaves_it_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_case(Path("config/cases"))
    Path("config/config.yaml").write_text("toolkits: [host]\ncases: []\n")
    assert Project.load().case_file("attention").samefile(path)
    done = gemmrepro("pack", "atention")
    assert done.status == 2 and "no case of that name; the project's cases are attention" in done.text


def test_an_axis_keeps_the_users_own_spelling():
    assert say("phrases.shape", {"n": 4, "v": 10}) == "n = 4, v = 10"


def test_a_product_takes_no_booleans(tmp_path):
    text = "version: 3\ntitle: t\nproblem: {m: 1, n: 1, k: 1, dtype: bool}\nimplementations: {it: {backend: torch}}"
    Path(tmp_path, "case.yaml").write_text(text)
    assert "unknown number format 'bool'" in gemmrepro("validate", tmp_path / "case.yaml").text
