import pytest
from rows import DEFECT, case_of, environment, found, rows, words, workarounds

from gemmrepro.pipeline.results.schema import COMPARISONS, RESULTS, table
from gemmrepro.report.analysis.tables import statuses
from gemmrepro.report.wording import say

PAIR = {"between": ["ours", "theirs"], "at": {"m": 128}}
CRASH = {"status": "failed", "reason": "crashed: Segmentation fault (signal 11)", "log": "the last words"}


def ours(change, **where):
    return lambda row: change if row["implementation"] == "ours" and where.items() <= row.items() else None


def status_with(change, **fields):
    case = case_of(**{"symptom": PAIR} | fields)
    results, comparisons = rows(case, change, [environment("12.6")])
    (status,) = statuses(case, table(results, RESULTS), table(comparisons, COMPARISONS)).values()
    return status


@pytest.mark.parametrize(
    ("change", "status"),
    [
        (ours(DEFECT, m=128), "reproduced"),
        (ours(DEFECT, m=8), "reproduced-nearby"),
        (ours({}), "not-reproduced"),
        (ours({"status": "unsupported", "reason": "no such type"}), "not-run"),
        (ours({"status": "not-run", "reason": "given up"}, m=128), "not-run"),
        (ours(CRASH, m=128), "inconclusive"),
    ],
)
def test_the_status_follows_the_rows(change, status):
    assert status_with(change) == status


def test_a_forced_pair_counts_only_as_forced():
    implementations = {name: {"backend": "cublaslt"} for name in ("ours", "theirs", "forced")}
    symptom = PAIR | {"forced": ["forced", "theirs"]}
    change = lambda row: DEFECT if row["implementation"] == "forced" else None  # noqa: E731
    assert status_with(change, implementations=implementations, symptom=symptom) == "reproduced-forced"


def test_a_difference_below_the_threshold_is_not_the_symptom_but_a_lone_nan_is():
    symptom, slightly = PAIR | {"above": {"mean_diff": 0.01}}, {"output_sha256": "other", "mean_error": 0.031}
    assert status_with(ours(slightly), symptom=symptom) == "not-reproduced"
    assert status_with(ours(slightly | {"non_finite": 3}), symptom=symptom) == "reproduced"


@pytest.mark.parametrize(
    ("change", "status"),
    [
        (CRASH, "reproduced"),
        ({"status": "failed", "failure": "hung"}, "reproduced"),
        ({"status": "failed", "failure": "does-not-compile"}, "inconclusive"),
        ({"status": "failed", "failure": "out-of-memory"}, "inconclusive"),
        (DEFECT, "not-reproduced"),
    ],
)
def test_only_a_crash_or_a_hang_reproduces_a_crash(change, status):
    assert status_with(ours(change), symptom={"of": "ours", "crash": True}) == status


def test_a_forbidden_narrow_step_is_the_symptom_and_a_permitted_one_is_not():
    narrow = {"verdict": "reduced-precision", "cause": "Inputs were rounded to TF32."}
    assert status_with(ours(narrow | {"permitted": True}), symptom={"of": "ours"}) == "not-reproduced"
    findings = found(case_of(symptom={"of": "ours"}), ours(narrow | {"permitted": False}))
    assert findings.status == "reproduced"
    assert "that its settings forbid" in words(findings)
    assert [fault.kind for fault in findings.faults] == ["forbidden"]


@pytest.mark.parametrize("symptom", [PAIR, {"of": "ours", "at": {"m": 128}}])
def test_a_fault_in_a_later_repeat_shows_with_its_rate(symptom):
    flaky = lambda row: ours(DEFECT, m=128)(row) if row["repeat"] in (3, 7) else None  # noqa: E731
    findings = found(case_of(symptom=symptom, repeats=10), flaky, [environment("host")])
    assert findings.status == "reproduced"
    assert "It fails in 2 of 10 runs (20%)." in say("verdict.brief", findings)
    assert findings.key_result.repeat == 3


def test_other_bits_on_each_run_are_told_but_are_no_defect():
    unsteady = lambda row: ours({"output_sha256": str(row["repeat"])})(row)  # noqa: E731
    findings = found(case_of(symptom={"of": "ours"}, repeats=3), unsteady)
    assert (findings.status, [fault.kind for fault in findings.faults]) == ("not-reproduced", ["unsteady"])


def test_what_did_not_run_never_reads_as_passed():
    findings = found(case_of(), lambda row: {"status": "not-run", "reason": "no GPU on this machine"})
    assert (findings.status, findings.key_result, workarounds(findings)) == ("not-run", None, [])
    assert "no GPU on this machine" in words(findings)
    assert not any(phrase in words(findings) for phrase in ("rounding", "same bits", "needs a fix", "reproduced"))


def test_a_pair_that_stands_in_does_not_hide_that_the_tickets_own_did_not_run():
    implementations = {name: {"backend": "cublaslt"} for name in ("ours", "theirs", "stand-in")}
    case = case_of(implementations=implementations, symptom=PAIR | {"also": [{"between": ["stand-in", "theirs"]}]})
    findings = found(case, ours({"status": "unsupported", "reason": "no torch"}), [environment("12.0")])
    (outcome,) = findings.outcomes
    assert (outcome.status, say("outcomes.tone", outcome)) == ("not-reproduced", "absent")
    assert say("outcomes.word", outcome) == "Partly run" and say("outcomes.extent", outcome) == "no torch"
    assert "`ours` did not run: no torch." in say("outcomes.evidence", outcome, findings)
    assert "The ticket's own call did not run anywhere" in say("verdict.caveats", findings)


def test_an_implementation_outside_the_symptom_that_never_ran_is_named():
    case = case_of(implementations={name: {"backend": "cublaslt"} for name in ("one", "other", "ours")})
    assert "`ours` did not run: no nvcc" in words(found(case, ours({"status": "not-run", "reason": "no nvcc"})))
