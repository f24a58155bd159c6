from pathlib import Path

import pytest

from gemmrepro.errors import InputError
from gemmrepro.pipeline.results.hunts import Hunt, Searched, StoredFault
from gemmrepro.report.analysis.hunts import MachineHunts
from gemmrepro.report.hunts import hunt_page, hunt_summary

MACHINE = {"gpu": "Some GPU", "driver": "580"}


def fault(name, rule="wrong where K > 8"):
    fields = {"kind": "values", "symptom": "terms", "cause": "", "call": {}, "kernel": ""}
    return StoredFault(name=name, rule=rule, shape=(1, 1, 9), case=f"cases/{name}.yaml", **fields)


def hunt(toolkit, *searches):
    return Hunt(date="2026-01-01", machine=MACHINE, toolkit=toolkit, seed=0, workers=1, seconds=1, searches=searches)


def searched(*faults, **fields):
    return Searched(**{"name": "mm", "status": "searched", "faults": faults} | fields)


def machine_hunts():
    """Both hunts found a fault that both toolkits have. The new one also found one that the old one refuses."""
    old = hunt("old", searched(fault("mm-1")), searched(name="int", status="not-run", reason="torch is left out"))
    new = hunt("new", searched(fault("mm-1", "<b>"), fault("mm-2")), searched(name="int", gaps=["too few calls"]))
    shared = [searched(fault(""), repeats=name) for name in ("old/mm-1", "new/mm-1")]
    refused = searched(repeats="new/mm-2", refused=1, refusals={"no such call": 1})
    repeats = [hunt("old", *shared, refused), hunt("new", *shared, searched(fault(""), repeats="new/mm-1"))]
    return MachineHunts.of([(old, Path("old")), (new, Path("a folder"))], repeats)


def test_like_faults_of_several_toolkits_share_a_row():
    rows = machine_hunts().rows
    assert [[each.toolkit for each in row.sightings] for row in rows] == [["old", "new"], ["new"]]
    assert [[each.status for each in row.outcomes.values()] for row in rows] == [["fails"] * 2, ["refused", "not-run"]]


def test_the_page_says_what_did_not_run_and_keeps_text_as_text():
    page = hunt_page([machine_hunts()], ["old", "new"])
    assert "torch is left out" in page and "not a pass" in page and "no such call" in page
    assert "<b>" not in page and "&lt;b&gt;" in page
    assert "gemmrepro run &#39;a folder/cases/mm-2.yaml&#39; --toolkit new" in page


@pytest.mark.parametrize(("text", "message"), [('{"version": 2}', "upgrade"), ('{"vers', "damaged"), ("[]", "damaged")])
def test_a_hunt_that_cannot_be_read_is_named(tmp_path, text, message):
    (tmp_path / "hunt.json").write_text(text)
    with pytest.raises(InputError, match=message):
        Hunt.read(tmp_path / "hunt.json")


def test_the_first_stored_hunt_opens_whole():
    folder = Path(__file__).parents[1] / "releases/hunt-1"
    stored, repeats = (Hunt.read(folder / name) for name in ("hunt.json", "repeats.json"))
    found = MachineHunts.of([(stored, folder)], [repeats])
    assert [row.outcomes["host"].status for row in found.rows] == ["fails"] * 12
    assert "N &gt; 128 and K / 128 is no multiple of 4" in hunt_page([found], ["host"])


def test_a_fault_of_a_reference_has_its_own_axes_and_what_else_it_needs():
    own = {"axes": ("b", "l", "d"), "call": {"mask": "window", "scale": None}, "needs": ("mask",)}
    found = hunt("new", searched(fault("sdpa-1").model_copy(update=own)))
    smallest = "1 x 1 x 9 (b x l x d), mask=window"
    assert f"smallest  {smallest}\n" in hunt_summary(found, Path())
    assert f"The smallest is {smallest}." in hunt_page([MachineHunts.of([(found, Path())], [])], ["new"])


def test_the_stored_hunt_of_an_h100_has_the_nan_of_cudnn_and_what_a_broken_search_had_found():
    stored = Hunt.read(Path(__file__).parents[1] / "releases/format-3/stock-hunt.json")
    (fault,) = [each for each in stored.faults if "`q.grad`. Elements are NaN" in each.cause]
    assert fault.call["s"] == 64 and "cudnn" in fault.kernel
    assert [len(each.faults) for each in stored.searches if each.status == "broken"] == [3, 0]
    assert len(stored.faults) == 30 and all(each.name in hunt_summary(stored, Path()) for each in stored.faults)
