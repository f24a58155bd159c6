import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from commandline import gemmrepro
from wide_cases import write_case

from gemmrepro.errors import InputError
from gemmrepro.pipeline.cases.case import load_case
from gemmrepro.pipeline.hunts.case_targets import targets_of
from gemmrepro.pipeline.results.hunts import Hunt

KERNELS = str(Path(__file__).with_name("kernels.py"))
SMALL = ("--m", "1..64", "--n", "1..8", "--k", "1..200")


def case(*functions, **others):
    code = {"backend": "python", "framework": "numpy", "file": KERNELS, "permitted": []}
    implementations = {function: code | {"function": function} for function in functions} | others
    problem = {"m": 8, "n": 8, "k": 8, "dtype": "fp16"}
    document = {"version": 2, "title": "A hunt", "problem": problem, "implementations": implementations}
    Path("case.yaml").write_text(json.dumps(document))
    return "case.yaml"


def hunted(path, *arguments):
    done = gemmrepro("hunt", path, "-o", "found", "--workers", 1, *arguments)
    return done, Hunt.read(Path("found/hunt.json"))


@pytest.mark.slow
def test_the_search_goes_on_after_a_crash_and_each_fault_can_be_run():
    done, hunt = hunted(case("several_faults"), *SMALL, "--calls", 500)
    assert done.status == 1 and hunt.searches[0].calls == 500
    assert list(hunt.searches[0].refusals) == ["ValueError: three columns are refused"]
    assert {fault.kind: fault.shape for fault in hunt.faults} == {"crash": (61, 1, 1), "values": (1, 1, 65)}
    for fault in hunt.faults:
        assert f"gemmrepro run found/{fault.case}" in done.out
        assert gemmrepro("run", f"found/{fault.case}").status == 1


@pytest.mark.slow
def test_a_hang_costs_its_call():
    _, hunt = hunted(case("hangs"), "--m", "1..2", "--n", 1, "--k", 1, "--calls", 12, "--timeout", 1)
    assert [(fault.kind, fault.shape) for fault in hunt.faults] == [("hang", (2, 1, 1))]
    assert load_case(Path("found", hunt.faults[0].case)).symptom.crash


@pytest.mark.slow
@pytest.mark.parametrize(
    ("whom", "how", "status"),
    [("hunt", signal.SIGINT, 1), ("hunt", signal.SIGTERM, 1), ("hunt", signal.SIGKILL, -9), ("search", 9, 4)],
)
def test_a_hunt_that_is_ended_keeps_its_faults(whom, how, status):
    command = [sys.executable, "-m", "gemmrepro", "hunt", case("loses_the_tail"), *SMALL, "-o", "found"]
    stored, deadline = Path("found/hunt.json"), time.monotonic() + 60
    with subprocess.Popen([*command, "--workers", "1", "--seconds", "100"]) as hunt:
        while not stored.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        children = Path(f"/proc/{hunt.pid}/task/{hunt.pid}/children").read_text().split()
        (search,) = [int(each) for each in children if "spawn_main" in Path(f"/proc/{each}/cmdline").read_text()]
        os.kill(hunt.pid if whom == "hunt" else search, how)
        assert hunt.wait(20) == status
    (searched,) = Hunt.read(stored).searches
    (fault,) = searched.faults
    assert (fault.name, fault.shape, searched.gaps) == ("loses_the_tail-1", (1, 1, 65), ["the search was cut short."])
    assert Path("found", fault.case).is_file() == (status > 0)


def test_a_healthy_kernel_passes_with_a_seed_for_each_worker():
    done, hunt = hunted(case("healthy"), *SMALL, "--calls", 60, "--workers", 2)
    assert (done.status, hunt.searches[0].calls) == (0, 120), done.text


def test_what_was_refused_or_not_run_is_no_pass():
    done, hunt = hunted(case("refuses", gpu={"backend": "cublas"}), *SMALL, "--calls", 20)
    assert done.status == 3 and "Not a pass" in done.out and "gpu: not run: no GPU" in done.out
    assert [(each.status, each.refused) for each in hunt.searches] == [("searched", 20), ("not-run", 0)]


def test_an_exception_is_a_fault_unless_it_is_named_and_its_text_is_not_stored(monkeypatch):
    monkeypatch.setenv("DB_PASS", "hunter2")
    done, hunt = hunted(case("quotes_a_secret"), "--m", "1..8", "--n", 16, "--k", 16, "--calls", 80)
    assert done.status == 1 and hunt.faults[0].rule.startswith("raises KeyError where M > 4 (")
    assert not any(b"hunter2" in file.read_bytes() for file in Path("found").rglob("*.*"))
    done, hunt = hunted("case.yaml", "--m", "1..8", "--n", 16, "--k", 16, "--calls", 80, "--refusal", "LookupError")
    assert done.status == 0 and hunt.searches[0].refused > 0
    assert "The largest sizes that were checked: m = 4, n = 16, k = 16." in done.out


def test_a_file_of_the_users_own_is_not_replaced():
    Path("hunt.json").write_text('{"version": 1, "deer": 2}')
    done = gemmrepro("hunt", case("healthy"), "-o", ".")
    assert done.status == 2 and "deer" in Path("hunt.json").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give either a case, or --stock"),
        (["case.yaml", "--k", "9..1"], "--k: use one size"),
        (["case.yaml", "--m", "0"], "m must be a size"),
        (["case.yaml", "--seconds", "inf"], "finite"),
        (["case.yaml", "--implementation", "other"], "matches none of lacking"),
        (["--stock", "--no-padding"], "write a case"),
        (["case.yaml", "--workers", 1], "defines no function"),
    ],
)
def test_bad_input_is_named(arguments, message):
    case("lacking")
    done = gemmrepro("hunt", *arguments)
    assert done.status == 2 and message in done.text


BUILT_IN_ZERO = {"problem": {"dtype": "bf16", "b_dtype": "uint4", "zero_b": 8, "batch": 2, "shared_b": True}}


@pytest.mark.parametrize("name", ["rows", "blocks", "uint4", "relu", "gated", "groups-n", "groups-k", BUILT_IN_ZERO])
def test_a_search_has_the_cases_whole_operation(name):
    loaded = load_case(Path(write_case(name)))
    (target,) = targets_of(loaded, {})
    wanted, searched = loaded.series[0].problem, target.smallest_problem
    assert (searched.parts(), searched.extras, searched.shared_b) == (wanted.parts(), wanted.extras, wanted.shared_b)
    assert (searched.settings(), searched.format_of("b")) == (wanted.settings(), wanted.format_of("b"))


@pytest.mark.parametrize(("name", "lacking"), [("mxfp4", "e2m1"), ("groups-m", "stacked bias"), ("int4", "zero_b")])
def test_an_operation_that_the_search_lacks_is_refused(name, lacking):
    with pytest.raises(InputError, match=lacking):
        targets_of(load_case(Path(write_case(name))), {})
