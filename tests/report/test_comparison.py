"""What changed from one toolkit or driver to the next, in the findings and in the table that the page opens with."""

import html
import re

import pytest
from rows import DEFECT, case_of, data_of, environment, found, section

from gemmrepro.report.page import page
from gemmrepro.report.terminal import overview
from gemmrepro.report.wording import say

OLD, NEW = "12.6+driver-590.48.01", "12.6+driver-595.45.04"
OTHER_BITS = {"output_sha256": "other bits"}


def places(**of_the_newest_driver):
    return [*map(environment, ("12.4", "12.6", OLD, "host")), environment(NEW, **of_the_newest_driver)]


def ours(change, *toolkits, m=8):
    return lambda row: (
        change if (row["implementation"], row["m"]) == ("ours", m) and row["toolkit"] in toolkits else None
    )


def steps(findings):
    return {
        (each.axis, each.before.toolkit, each.after.toolkit): (each.changed, each.outputs) for each in findings.steps
    }


def table(*changes, environments=None, **fields):
    """The text of each cell of a page of one case for each change, by row."""
    cases = [data_of(case_of(f"case-{i}", **fields), each, environments or places()) for i, each in enumerate(changes)]
    text = re.search(r'(?s)<table class="comparison".*?</table>', page([section(data) for data in cases]))[0]
    text = text.replace('<td class="new">', "<td>SHADED ")
    cells = [re.findall(r"(?s)<t[dh]\b.*?>(.*?)</t[dh]>", row) for row in text.split("<tr>")[1:]]
    return [[" ".join(html.unescape(re.sub("<.*?>", "", cell)).split()) for cell in row] for row in cells]


def test_a_toolkit_is_compared_under_one_driver_and_a_driver_under_one_toolkit():
    assert steps(found(case_of(), ours(OTHER_BITS, NEW), places())) == {
        ("toolkit", "12.4", "12.6"): (0, 8),
        ("toolkit", "12.6", "host"): (0, 8),
        ("driver", "12.6", OLD): (0, 8),
        ("driver", OLD, NEW): (1, 8),
    }


def test_where_no_bit_changed_the_page_and_the_terminal_say_over_how_many_outputs():
    groups, columns, _, steady, total = table(lambda row: None, ours(OTHER_BITS, "host"))
    assert groups[1:] == ["H100, driver 580.95.05", "H100, CUDA 12.6"]
    assert columns[4:6] == ["CUDA 13.0 against CUDA 12.6", "Driver 590.48.01 against 580.95.05"]
    assert all(cell.endswith("no bit changed in 8 outputs") for cell in steady[3:])
    assert total[3:] == [
        "no bit changed in 16 outputs",
        "1 of 16 outputs changed",
        *["no bit changed in 16 outputs"] * 2,
    ]
    told = " ".join(overview([found(case_of(), environments=places())] * 2).split())
    assert (
        "From driver 590.48.01 to driver 595.45.04 under CUDA 12.6 on the H100, no bit changed in 16 outputs." in told
    )


def test_a_cell_is_marked_where_its_verdict_is_new_and_not_where_only_bits_are():
    _, _, wrong, rounds, _ = table(ours(DEFECT, "12.6", OLD, NEW), ours(OTHER_BITS, "host"), symptom={"of": "ours"})
    assert [cell.startswith("SHADED") for cell in wrong[2:]] == [False, True, True, False, False]
    assert not any("SHADED" in cell for cell in rounds) and rounds[4].endswith("1 of 8 outputs changed")


def test_a_driver_gets_a_boundary_of_its_own_and_makes_none_between_toolkits():
    findings = found(case_of(), ours(DEFECT, NEW), places())
    (boundary,) = findings.histories[0].boundaries
    assert (boundary.good.environment.toolkit, boundary.bad.environment.toolkit) == (OLD, NEW)
    text = say("versions.text", findings)
    assert "under CUDA 12.6, the last good one is driver 590.48.01, and the first bad one is driver 595.45.04." in text
    assert "not shown" not in text
    assert "reproduced on the H100 under CUDA 12.6 (with driver 595.45.04)." in say("verdict.summary", findings)


def test_what_shows_under_every_driver_is_not_said_of_one_and_the_reverse():
    def where(*toolkits):
        return say("verdict.summary", found(case_of(), ours(DEFECT, *toolkits), places()))

    assert "under CUDA 12.6 (with each of 3 drivers) and 13.0." in where("12.6", OLD, NEW, "host")
    assert "under CUDA 12.6 (with driver 580.95.05) and 13.0." in where("12.6", "host")


@pytest.mark.parametrize(
    ("other", "name"), [({"cublas": "12.6.9"}, "libraries"), ({"container": "docker:1"}, "container")]
)
def test_a_change_is_not_put_down_to_a_driver_where_something_else_differs(other, name):
    findings = found(case_of(), ours(DEFECT, NEW), places(**other))
    assert (
        say("versions.text", findings).count(f"also differ in {name}, so the driver is not shown to be the cause") == 2
    )
    assert table(ours(DEFECT, NEW), environments=places(**other))[2][-1].endswith(f"changed; {name} too")


def test_a_package_that_a_framework_imports_is_no_difference_and_is_not_listed():
    libraries = environment(NEW)["libraries"]
    loaded = [*libraries, {"name": "tqdm", "version": "4.1", "sha256": None}]
    assert not any(each.also_differs for each in found(case_of(), ours(DEFECT, NEW), places(libraries=loaded)).steps)
    twice = [*loaded, libraries[0] | {"sha256": "another copy"}]
    text = page(
        [section(data_of(case_of(), environments=[environment(NEW, libraries=twice, container="apptainer:5d13")]))]
    )
    listed = text.partition('id="environments"')[2]
    assert listed.count("cuBLASLt 12.6.4") == 1 and "tqdm" not in listed
    assert all(
        each in listed for each in ("driver 595.45.04", "kernel module 580.95.05", "Apptainer, with the toolkit")
    )


@pytest.mark.parametrize(
    "change",
    [
        {"inputs_sha256": "other"} | OTHER_BITS,
        {"status": "unsupported", "reason": "no"},
        {"status": "failed", "reason": "no"},
    ],
)
def test_only_outputs_that_both_gave_from_the_same_inputs_are_counted(change):
    assert steps(found(case_of(), ours(change, NEW), places()))["driver", OLD, NEW] == (0, 7)


def test_a_simulation_and_a_call_on_the_cpu_say_nothing_of_a_driver():
    sides = {"ours": {"backend": "cublas"}, "theirs": {"backend": "model", "plan": "ada out=bf16"}}
    sides["host"] = {"backend": "torch", "device": "cpu"}
    findings = found(
        case_of(implementations=sides), lambda row: {"device": "cpu"} if row["base"] == "host" else None, places()
    )
    assert (steps(findings)["driver", OLD, NEW], steps(findings)["toolkit", "12.4", "12.6"]) == ((0, 4), (0, 8))


def test_outputs_that_change_from_run_to_run_are_not_put_down_to_a_version():
    def change(row):
        return ours({"output_sha256": f"{row['toolkit']} {row['repeat']}"}, row["toolkit"])(row)

    findings = found(case_of(repeats=2), change, places())
    assert set(steps(findings).values()) == {(0, 7)}
    assert "That leaves out 1 output whose bits change from run to run." in say("steps.text", findings)


def test_outputs_of_kernels_that_the_driver_compiled_are_counted():
    text = say("steps.text", found(case_of(), lambda row: {"ptx": row["base"] == "ours"}, places()))
    assert text.count("The driver compiled the kernels of 4 of the 8 from PTX.") == 2


def test_a_driver_that_could_not_run_has_its_reason_and_is_stepped_over():
    def change(row):
        return (
            {"status": "not-run", "reason": "this GPU takes no newer libcuda", "driver": None}
            if row["toolkit"] == OLD
            else None
        )

    assert ("driver", "12.6", NEW) in steps(found(case_of(), change, places()))
    _, columns, row = table(change)
    assert (row[5], columns[6]) == ("Not run: this GPU takes no newer libcuda", "Driver 595.45.04 against 580.95.05")


def test_a_case_that_lacks_a_column_says_why():
    cases = [data_of(case_of("first")), data_of(case_of("second"), environments=[environment("12.6")])]
    assert page([section(data) for data in cases]).count("Not run</span>: no run of this case was made here") == 3


def test_a_crash_of_another_call_is_red_and_its_link_tells_of_it():
    def change(row):
        crash = {"status": "failed", "failure": "illegal-address", "reason": "an illegal access"}
        return crash if (row["base"], row["toolkit"]) == ("third", "12.4") else None

    sides = {name: {"backend": "cublaslt"} for name in ("ours", "theirs", "third")}
    data = data_of(case_of(implementations=sides), change, places())
    text = page([section(data)])
    assert '<p class="wrong"><code>third</code> crashes</p>' in text and "<code>third</code> now runs" in text
    evidence = re.search(r'(?s)<tr id="ticket--[^"]*--12.4">.*?</tr>', text)[0]
    assert "<code>third</code> crashes at" in evidence and "an illegal access" in evidence
