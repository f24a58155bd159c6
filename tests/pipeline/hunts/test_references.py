"""Hunts in workers, and the shrinking of cases, where a reference says what is right."""

import re
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest
import torch
from commandline import gemmrepro
from reference_cases import CODE, ON_CPU, write_case

from gemmrepro.pipeline.cases.case import load_case
from gemmrepro.pipeline.hunts.case_targets import targets_of
from gemmrepro.pipeline.hunts.hunts import HuntSite, hunt
from gemmrepro.pipeline.hunts.reference.calls import attention, norms
from gemmrepro.pipeline.hunts.reference.stock import reference_targets
from gemmrepro.pipeline.hunts.side_by_side import Budget, Task, _shares
from gemmrepro.pipeline.hunts.stock import stock_targets
from gemmrepro.pipeline.results.hunts import Hunt
from gemmrepro.pipeline.toolkits.config import HOST
from gemmrepro.pipeline.toolkits.project import Project

TARGETS = {target.name: replace(target, is_stock=True) for target in reference_targets("cpu")}
MASKS = dict.fromkeys(mask for each in TARGETS.values() for mask in each.keywords["options"].get("mask", ()))
SMALL = ("--size", "b=1..2", "--size", "h=1..2", "--size", "l=16..48", "--size", "d=8", "--workers", 1, "-o", "found")


def draws(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("mask", MASKS)
def test_the_reference_of_attention_is_pytorchs_own_formula(mask, additive):
    q, k, v = draws((3, 4, 9, 8), (3, 2, 21, 8), (3, 2, 21, 5))
    options = {"mask": mask, "additive": additive, "scale": -0.3}
    torch.testing.assert_close(
        attention.reference(q, k, v, **options), attention.attention(q, k, v, backend="MATH", **options)
    )


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "group_norm", "batch_norm", "instance_norm"])
def test_the_reference_of_each_norm_is_pytorchs_own_formula(name, affine):
    weight = (2, 3) if name == "group_norm" else (6,)
    tensors = draws((2, 6, 5, 6), weight, weight)[: 2 if name == "rms_norm" else 3]
    kernel, reference = getattr(norms, name), getattr(norms, f"{name}_reference")
    torch.testing.assert_close(reference(*tensors, affine=affine, eps=0.1), kernel(*tensors, affine=affine, eps=0.1))


def test_a_backend_that_does_not_take_a_call_refuses_it():
    with pytest.raises(NotImplementedError), pytest.warns(UserWarning):
        attention.attention(*draws((1, 1, 4, 8), (1, 1, 4, 8), (1, 1, 4, 16)), backend="FLASH_ATTENTION")


@pytest.mark.parametrize("workers", [1, 8, 16, 100])
def test_every_process_gets_about_the_same_effort(workers):
    tasks = [Task(target, None, 0) for target in stock_targets()]
    shares = _shares(tasks, workers)
    efforts = [sum(task.target.effort for task in share) for share in shares]
    assert [task for share in shares for task in share] == tasks and len(shares) == min(workers, len(tasks))
    assert max(efforts) - min(efforts) <= max(task.target.effort for task in tasks)


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_a_stock_search_draws_calls_that_a_case_can_say(name, tmp_path):
    hunted, random = TARGETS[name].hunted, Random(0)
    drawn = (hunted.normalised(hunted.draw(random)) for _ in range(200))
    point = next(each for each in drawn if hunted.work(each) < 1e6 and not hunted.why_void(each))
    case = load_case(TARGETS[name].save_case(tmp_path / "case.yaml", point, "values", needs_repeats=False))
    written, call = case.series[0].problem, hunted.call(point)
    assert (written.output_forms(), written.options) == (call.output_forms(), call.options)
    assert [written.storage_of(each) for each in call.tensor_names] == [
        call.storage_of(each) for each in call.tensor_names
    ]
    assert case.document.reference.file.parent == tmp_path


@pytest.mark.slow
def test_a_healthy_backend_is_searched_forward_and_backward_without_a_fault():
    sizes = dict.fromkeys("bgr", range(1, 3)) | dict.fromkeys("lsde", range(1, 40))
    target = replace(TARGETS["sdpa-math-odd"], keywords=TARGETS["sdpa-math-odd"].keywords | {"sizes": sizes})
    (searched,) = hunt(
        [target], HuntSite(Project.load(), None, HOST), Budget(float("inf"), 1, 60, 60), 0, Path()
    ).searches
    assert (searched.status, searched.calls, searched.faults, searched.gaps) == ("searched", 60, [], [])


def only_fault(path, calls):
    done = gemmrepro("hunt", path, *SMALL, "--calls", calls)
    (searched,) = Hunt.read(Path("found/hunt.json")).searches
    (fault,) = searched.faults
    assert (done.status, searched.calls) == (1, calls)
    assert gemmrepro("run", f"found/{fault.case}").status == 1
    return fault, done


@pytest.mark.slow
def test_a_fault_of_a_case_is_named_by_its_axes_and_saved_with_its_options():
    fault, done = only_fault(write_case(Path(), options={"scale": 0.25}), 90)
    assert fault.kind == "values" and "1 x 1 x 17 x 8 (b x h x l x d)" in done.out
    assert fault.rule.startswith("wrong where l is no multiple of")
    assert load_case(Path("found", fault.case)).series[0].problem.options == {"scale": 0.25}


KEEPS_ITS_FIRST_PLAN = """
PLANS = {}


def kernel(q, k, v, mask):
    strides = PLANS.setdefault(v.shape, v.stride())
    return reference(q, k, v if v.is_contiguous() or strides == v.stride() else v.flip(2), mask)
"""


@pytest.mark.slow
def test_the_case_of_a_kernel_that_keeps_a_plan_makes_the_earlier_call_too():
    path = write_case(
        Path(), CODE + KEEPS_ITS_FIRST_PLAN, implementations={"mine": ON_CPU}, controls=None, gradients=False
    )
    fault, _ = only_fault(path, 150)
    assert gemmrepro("evidence", f"found/{fault.case}", "--with-tensors", "-o", "found").status == 0
    with zipfile.ZipFile(f"found/{fault.name}.zip") as bundle:
        bundle.extractall("bundle")
    assert subprocess.run([sys.executable, "repro.py"], cwd="bundle").returncode == 1


@pytest.mark.slow
def test_a_reference_that_ends_its_searching_process_costs_no_other_search():
    def target(name, code):
        (found,) = targets_of(load_case(write_case(Path(name), code)), {"sizes": {"b": 1, "h": 1, "l": 24, "d": 8}})
        return replace(found, name=name)

    in_a_search = "if __import__('multiprocessing').parent_process():\n    __import__('os').abort()\n"
    targets = [target("before", CODE), target("dies", CODE + in_a_search), target("after", CODE)]
    site = HuntSite(Project.load(), None, HOST)
    before, dies, after = hunt(targets, site, Budget(float("inf"), 1, 60, 20), 0, Path()).searches
    assert Path(before.faults[0].case).exists() and Path(after.faults[0].case).exists()
    assert (dies.status, after.status) == ("broken", "searched") and "signal 6" in dies.reason


@pytest.mark.slow
def test_a_crash_costs_one_call():
    code = CODE.replace("    keys =", "    if q.size(1) == 2:\n        __import__('os').abort()\n    keys =")
    fault, _ = only_fault(write_case(Path(), code, implementations={"mine": ON_CPU}, controls=None), 25)
    assert (fault.kind, fault.shape[1]) == ("crash", 2)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("hunt", "--size", "x=3"), "has no axis `x`; its axes are b, h, l, d"),
        (("hunt", "--m", "3"), "has no axis `m`"),
        (("hunt", "--size", "l"), "--size l=: use one size"),
        (("hunt", "--huge-strides"), "only the search of a matrix product"),
        (("probe",), "only a matrix product has those"),
    ],
)
def test_what_only_a_product_has_is_refused_in_words(arguments, said):
    done = gemmrepro(*arguments, write_case(Path()))
    assert done.status == 2 and said in done.text


@pytest.mark.slow
def test_a_case_shrinks_to_small_dense_tensors_that_fail_alike():
    data = {"q": {"order": "b l h d"}, "k": {"uniform": [-2, 2]}, "mask": {"dtype": "bool"}}
    path = write_case(Path(), data=data, sizes={"b": 2, "h": 2, "l": 40, "d": 8}, symptom={"of": "mine"})
    done = gemmrepro("shrink", path)
    assert done.status == 0 and re.search(r"Shrunk from 2 x 2 x 40 x 8 to 1 x 1 x \d\d? x 1 ", done.out), done.text
    small = load_case(Path("attention-small.yaml"))
    assert small.document.inputs == "causal" and small.document.data["k"].uniform == (-2, 2)
    assert not list(Path().glob("*.safetensors")) and small.document.data["q"].strides is None
    assert gemmrepro("run", "attention-small.yaml").status == 1
    assert gemmrepro("shrink", write_case(Path("healthy"), implementations={"mine": ON_CPU}, controls=None)).status == 3
