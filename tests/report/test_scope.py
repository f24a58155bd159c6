"""What is true of one pair, shape or toolkit is not said of another."""

import json
import re

import numpy as np
import pytest
from rows import DEFECT, case_of, data_of, environment, found, rows, section, words

from gemmrepro.evidence.bundle.reply import reply
from gemmrepro.report.analysis.case_results import CaseResults
from gemmrepro.report.page import page
from gemmrepro.report.wording import say

ORDER = {"output_sha256": "another order", "max_error": 0.5, "mean_error": 0.06}
CONTROLS = {"no-workspace": {"ours": {"workspace": 0}}}
OURS = {"of": "ours"}
JUDGED = {
    "element": json.dumps({"index": [0, 3], "got": 8.0, "exact": 16.0, "allowed": 0.1}),
    "tolerance": json.dumps({"atol": 0.1, "rtol": 0.004, "misses": ""}),
}
RIGHT = JUDGED | {"element": json.dumps({"index": [0, 3], "got": 16.0, "exact": 16.0, "allowed": 0.1})}


def along_k(values, **fields):
    return case_of(problem={"m": 1, "n": 8, "k": values, "dtype": "fp16"}, symptom=OURS, **fields)


def wrong_where(holds, more=lambda row: {}):
    return lambda row: DEFECT | more(row) if row["implementation"] == "ours" and holds(row) else None


def harmless_with_a_bug_elsewhere(row):
    """The ticket's pair differs at M = 16 under 12.6 and later. Under 12.4 one side is wrong at M = 1."""
    if (row["implementation"], row["m"], row["toolkit"]) == ("ours", 1, "12.4"):
        return DEFECT | JUDGED
    differs = (row["implementation"], row["m"]) == ("ours", 16) and row["toolkit"] in ("12.6", "host")
    return RIGHT | (ORDER if differs else {})


def test_a_wrong_output_is_told_by_what_it_returns():
    case = case_of(symptom=OURS | {"reported": {"max_diff": 8}})
    text = say("verdict.brief", found(case, wrong_where(lambda row: True, lambda row: JUDGED)))
    assert (
        "returns 8 for `out[0, 3]`, where the right answer is 16. It has a largest error of 8, as the ticket says."
        in text
    )


def test_a_stray_write_is_not_told_by_an_element_that_is_right():
    findings = found(case_of(symptom=OURS), wrong_where(lambda row: True, lambda row: RIGHT | {"guard_bytes": 4}))
    assert "is wrong" in say("verdict.brief", findings) and "right answer" not in say("verdict.brief", findings)


def test_a_split_whose_parts_are_interleaved_is_told():
    def change(row):
        plan = "fma lanes=4/2 out=bf16" if row["base"] == "ours" else "fma out=bf16"
        replayed = {"plan": plan, "plan_description": f"Described as {len(plan)}"}
        return replayed | (ORDER | {"split_k": 4} if row["base"] == "ours" else {})

    text = say("why.text", found(case_of(), change))
    assert "They differ because they add in different orders." in text and text.count("Described as") == 2
    assert "not known" not in text and "lanes=" not in page([section(data_of(case_of(), change))])


def test_nan_at_other_shapes_than_the_examples_is_told_with_those_shapes():
    change = wrong_where(lambda row: True, lambda row: {"non_finite": 4 * row["m"] * (row["m"] > 8)})
    text = say("verdict.summary", found(case_of(symptom=OURS | {"at": {"m": 8}}), change, [environment("host")]))
    assert "At M = 16 and 128, on the H100 under CUDA 13.0, up to 512 of the output's 1,024 elements are NaN" in text


def test_a_setting_is_said_to_help_only_where_it_ran():
    def change(row):
        if row["control"] and row["toolkit"] != "host":
            return {"status": "unsupported", "reason": "too old"}
        return ORDER if row["implementation"] == "ours" else None

    text = say("verdict.brief", found(case_of(controls=CONTROLS), change))
    assert "(H100, CUDA 12.0)" in text
    assert text.endswith("A setting removes that difference, but only on the H100 under CUDA 13.0.")


def test_a_setting_that_removes_a_harmless_difference_is_no_workaround_for_a_bug_beside_it():
    def change(row):
        if row["control"] and row["toolkit"] == "12.4":
            return {"status": "unsupported", "reason": "too old"}
        return harmless_with_a_bug_elsewhere(row)

    findings = found(case_of(controls=CONTROLS, symptom={"between": ["ours", "theirs"], "at": {"m": 16}}), change)
    assert not re.search("workaround|setting", say("verdict.brief", findings))
    assert say("advice.text", findings).startswith("No setting is known to avoid the bug. On the H100 under CUDA 12.4,")


def test_a_bug_in_another_call_does_not_make_the_ticket_red_and_is_what_the_reproducer_shows():
    case = case_of(symptom={"between": ["ours", "theirs"], "at": {"m": 16}})
    part = section(data_of(case, harmless_with_a_bug_elsewhere))
    text, file = page([part]), part.reproduction.file
    assert 'class="card harmless"' in text and '<span class="wrong">but another call has a bug.</span>' in text
    assert re.search(r"At (\d+) x", say("verdict.summary", part.findings))[1] == str(file.shown.axes["m"]) == "1"
    assert (file.shown.sign, file.shown.subjects, file.shown.likeness) == ("wrong", ("ours",), "same")
    lines = " ".join(line.removeprefix("// ") for line in file.text.splitlines()[:12])
    fails, passes = (re.search(rf"It {verb} on .*? under (.*?\))\.", lines)[1] for verb in ("fails", "passes"))
    assert [re.findall(r"CUDA (\S+)", each) for each in (fails, passes)] == [["12.4"], ["12.0", "12.6", "13.0"]]


def test_the_reproducer_of_a_difference_is_of_the_cards_pair_and_shape_and_says_that_it_is_no_bug():
    def change(row):
        return ORDER if row["base"] == "ours" and row["m"] == {"12.4": 1, "12.6": 16}.get(row["toolkit"]) else None

    part = section(data_of(case_of(ticket={"toolkit": "12.6"}), change))
    assert "At 16 x 8 x 16 (H100, CUDA 12.6)" in say("verdict.summary", part.findings)
    told = say("reproducer.text", part.reproduction.file)
    assert "if `ours` and `theirs` differ as in the ticket at 16 x 8 x 16. That difference is no bug." in told
    assert "It needs an NVIDIA GPU, nvcc, cuBLAS and cuBLASLt." in told and "Status 2 means" in told


@pytest.mark.parametrize(("bits", "likeness"), [("another order", "same-bits"), ("a third order", "other")])
def test_a_reproducer_of_other_calls_than_the_cards_says_whether_they_gave_the_same_outputs(bits, likeness):
    sides = {"ours": {"backend": "cublaslt"}, "theirs": {"backend": "torch"}, "direct": {"backend": "cublas"}}
    case = case_of(
        implementations=sides, symptom={"between": ["ours", "theirs"], "also": [{"between": ["ours", "direct"]}]}
    )
    changes = {"theirs": ORDER, "direct": ORDER | {"output_sha256": bits}}
    shown = section(data_of(case, lambda row: changes.get(row["base"]))).reproduction.file.shown
    assert (shown.subjects, shown.likeness) == (("ours", "direct"), likeness)


def test_each_reproducer_on_a_page_has_a_name_of_its_own():
    text = page(
        [section(data_of(case_of(name), lambda row: ORDER if row["base"] == "ours" else None)) for name in "ab"]
    )
    assert re.findall('download="(.*?)"', text) == ["repro-a.cu", "repro-b.cu"]
    assert "repro-b.cu -lcublas -lcublasLt -o repro-b\n./repro-b</pre>" in text


def test_a_cause_that_is_switched_on_by_hand_is_no_part_of_what_a_toolkit_does():
    def change(row):
        if row["base"] == "third":
            return ORDER | {"mean_error": 0.5}
        return ORDER | {"max_error": 0.75} if (row["base"], row["m"]) == ("ours", 8) else None

    sides = {name: {"backend": "cublaslt"} for name in ("ours", "theirs", "third")}
    symptom = {
        "between": ["ours", "theirs"],
        "at": {"m": 128},
        "above": {"mean_diff": 0.1},
        "forced": ["third", "theirs"],
    }
    findings = found(case_of(implementations=sides, symptom=symptom), change)
    for outcome in findings.outcomes:
        assert (outcome.status, say("outcomes.word", outcome)) == ("reproduced-forced", "No symptom")
        evidence = say("outcomes.evidence", outcome, findings)
        assert (
            "At M = 8 they differ, but by less than the symptom" in evidence and "largest difference of 0.5" in evidence
        )
        assert "shows the symptom" not in evidence
    assert "do not show the symptom on the H100 under CUDA 12.0, 12.4, 12.6 and 13.0" in say("versions.text", findings)
    assert "forced" not in words(findings) and "`reproduced-forced` means" in reply(findings, "none", withheld=False)


def test_a_release_that_ran_one_shape_is_recommended_for_that_shape_alone():
    case = along_k([8, 16, 24], controls=CONTROLS)
    single = environment("12.6", cublas="12.8.1") | {"toolkit": "12.6+cublas-12.8.1.1"}
    change = wrong_where(lambda row: row["toolkit"] == "12.6" and row["k"] > 8)
    results, comparisons = rows(case, change, [environment("12.4"), environment("12.6"), single])
    results = [row for row in results if "+" not in row["toolkit"] or (row["k"], row["implementation"]) == (16, "ours")]
    text = words(section(CaseResults.of_rows(case, results, comparisons)).findings)
    assert "`ours` is right at K = 8, 16 and 24, on the H100 under CUDA 12.4." in text
    assert "`ours` is right at K = 16 with cuBLAS 12.8.1.1. No other shape ran there" in text
    assert "gone again in cuBLAS 12.8.1.1. Those two were compared only at K = 16." in text


@pytest.mark.parametrize(
    ("lost", "rule"),
    [(lambda k: k % 7, "K mod splits terms"), (lambda k: k % 32, "K mod 32 terms"), (lambda k: k // 9, None)],
)
def test_the_rule_of_how_many_terms_are_lost_is_stated_if_every_output_keeps_it(lost, rule):
    def reasons(row):
        last = {"ranges": [[row["k"] - lost(row["k"]), row["k"] - 1]], "factor": 0.0, "period": None}
        return {"split_k": 7, "reasons": json.dumps([{"code": "terms", "fields": last}])}

    text = say(
        "why.text", found(along_k([100, 200, 300, 410]), wrong_where(lambda row: True, reasons), [environment("host")])
    )
    assert ("The rule is" in text) == bool(rule)
    assert not rule or all(each in text for each in (rule, "all 4 of its wrong outputs", "they are the last ones"))


def test_a_control_that_mends_a_defect_is_a_workaround_though_a_last_bit_still_differs():
    changes = {"ours": DEFECT, "ours+no-workspace": ORDER}
    findings = found(case_of(controls=CONTROLS), lambda row: changes.get(row["implementation"]))
    text = say("advice.text", findings)
    assert "that fixes it at all 4 shapes" in text and "What difference is left comes from rounding." in text
    assert "without removing" not in text and say("verdict.brief", findings).endswith("There is a workaround.")


def test_a_control_whose_output_has_no_verdict_has_mended_nothing():
    changes = {"ours": DEFECT, "ours+no-workspace": ORDER | {"verdict": "inconclusive", "permitted": None}}
    findings = found(case_of(controls=CONTROLS), lambda row: changes.get(row["implementation"]))
    assert [trial.effect for trial in findings.trials] == ["unclear"]


def test_a_rule_that_a_passing_shape_keeps_is_not_stated():
    case = along_k([200, 256, 257, 300, 384, 400, 512, 520])
    text = say(
        "shapes.text", found(case, wrong_where(lambda row: row["k"] > 256 and row["k"] % 128), [environment("host")])
    )
    assert "is wrong at K = 257, 300, 400 and 520, and not at K = 200, 256, 384 and 512." in text
    assert "where" not in text or "K > " in text


def test_a_rule_with_exceptions_in_a_long_sweep_gives_their_number():
    change = wrong_where(lambda row: row["k"] % 32 and row["k"] != 200)
    text = say("shapes.text", found(along_k("8..800 by 8"), change, [environment("host")]))
    assert "is wrong at 74 of the 75 shapes where K is no multiple of 32, and at none of the other 25." in text


def test_a_saved_wrong_output_makes_no_bug_of_a_kernel_that_has_been_mended(tmp_path):
    (tmp_path / "k.py").write_text("def matmul(a, b): return a @ b")
    np.save(tmp_path / "out.npy", np.zeros((1, 8), np.float16))
    sides = {"ours": {"backend": "python", "file": str(tmp_path / "k.py")}}
    sides["saved"] = {"backend": "attached", "file": str(tmp_path / "out.npy")}
    case = along_k(16, implementations=sides)
    mended = found(case, lambda row: DEFECT if row["base"] == "saved" else None)
    not_run = found(case, lambda row: DEFECT if row["base"] == "saved" else {"status": "not-run"})
    assert (mended.answer.has_bug, mended.faults, not_run.answer.has_bug) == (False, [], True)


def test_a_crash_is_in_the_headline_though_the_other_side_did_not_run():
    findings = found(case_of(), lambda row: {"status": "failed" if row["base"] == "ours" else "not-run"})
    assert say("verdict.headline", findings) == "The ticket's calls did not all run, and `ours` crashes."
