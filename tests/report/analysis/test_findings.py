"""Change a result, and the words change."""

import json

import pytest
from rows import DEFECT, case_of, environment, found, headline, rows, words, workarounds

from gemmrepro.report.analysis.case_results import CaseResults
from gemmrepro.report.findings import findings
from gemmrepro.report.wording import paragraphs, say

CONTROLS = {"no-workspace": {"ours": {"workspace": 0}}}
ORDER = {"output_sha256": "another order", "max_error": 0.5, "mean_error": 0.06}


def when(change, implementation="ours", **where):
    def matches(row):
        return row["implementation"] == implementation and all(row[key] in values for key, values in where.items())

    return lambda row: change if matches(row) else None


def both(*changes):
    return lambda row: next(filter(None, (change(row) for change in changes)), None)


def answer(result, topic):
    return say(f"{topic}.text", result)


@pytest.mark.parametrize(("wrong", "right"), [("ours", "theirs"), ("theirs", "ours")])
def test_the_side_with_the_defect_is_named_with_its_cause(wrong, right):
    result = found(case_of(), when(DEFECT, wrong))
    assert headline(result) == f"Bug: {'cuBLASLt' if wrong == 'ours' else 'cuBLAS'} gives wrong results."
    assert f"(`{wrong}`) has a defect" in answer(result, "why")
    assert f"(`{right}`) is within rounding" in answer(result, "why")
    assert "k = 8 to 15" in answer(result, "why")
    assert result.key_result.implementation == wrong


def test_rounding_is_nobodys_fault_and_gets_a_tolerance():
    tolerance = {"tolerance": json.dumps({"atol": 0.004, "rtol": 1e-6, "misses": "It passes one lost term."})}
    result = found(case_of(), when(ORDER | tolerance, toolkit=["12.6", "host"]))
    assert headline(result) == "Not a bug: the two only round differently."
    assert "both sides are right" in words(result)
    assert "atol=0.004, rtol=1e-06" in answer(result, "advice")
    assert not any(word in words(result) for word in ("defect", "bad", "good"))


def test_a_defect_that_both_sides_share_is_a_finding_though_they_agree():
    result = found(case_of(), lambda row: DEFECT)
    assert result.status == "not-reproduced"
    assert headline(result) == "Bug: cuBLASLt and cuBLAS give wrong results."
    assert say("outcomes.word", result.outcomes[0]) == "Wrong"
    assert "needs a fix" not in words(result)


def test_the_tickets_figure_stands_beside_ours_and_a_misfit_is_said():
    def text(reported):
        case = case_of(symptom={"between": ["ours", "theirs"], "reported": {"mean_diff": reported}})
        return say("verdict.summary", found(case, when(ORDER)))

    assert "a mean difference of 0.03. The ticket reports 0.0301." in text(0.0301)
    assert "does not match" in text(0.5)


@pytest.mark.parametrize(
    ("wrong", "expected"),
    [
        ([8], "K = 8"),
        ([16, 24, 32], "K = 16, 24 and 32"),
        (range(8, 801, 8), "all 100 values of K from 8 to 800"),
        (range(8, 800, 80), "10 of 100 values of K (the first is 8)"),
    ],
)
def test_a_long_sweep_is_told_as_ranges_or_counts(wrong, expected):
    case = case_of(problem={"m": 1, "n": 8, "k": "8..800 by 8", "dtype": "fp16"})
    (outcome,) = found(case, when(DEFECT, k=wrong), [environment("host")]).outcomes
    assert say("phrases.points", outcome.points) == expected


def test_a_control_that_removed_the_symptom_is_recommended_with_its_cost():
    result = found(case_of(controls=CONTROLS), both(when(DEFECT, m=[8]), when({"time_ms": 0.03}, "ours+no-workspace")))
    assert "Change `ours` as follows. Pass `workspaceSizeInBytes = 0` to cublasLtMatmul" in answer(result, "advice")
    assert "The call takes 3 times as long." in answer(result, "advice")


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([0.0035, 0.0035], "The call is 2.9 times faster."),
        ([0.01, 0.0101], "The call takes about as long."),
        ([0.008, 0.147], "takes 0.8 to 14.7 times as long, and 7.8 times at the median."),
        ([None, None], "Its cost in time was not measured."),
    ],
)
def test_a_cost_is_told_as_a_reader_would_say_it_and_a_range_is_not_hidden(times, expected):
    timed = [when({"time_ms": time}, "ours+no-workspace", m=[m]) for m, time in zip([8, 16], times, strict=True)]
    assert expected in answer(found(case_of(controls=CONTROLS), both(when(DEFECT, m=[8, 16]), *timed)), "advice")


@pytest.mark.parametrize(
    ("controlled", "effect"),
    [
        (when(DEFECT, "ours+no-workspace", m=[8, 16]), "no-effect"),
        (when(DEFECT, "ours+no-workspace", m=[8]), "partly"),
        (when(DEFECT, "ours+no-workspace", m=[128]), "breaks"),
        (when(DEFECT | {"max_error": 2.0}, "ours+no-workspace", m=[8, 16]), "no-effect"),
        (when({"status": "failed", "reason": "crashed"}, "ours+no-workspace"), "breaks"),
        (when({"status": "unsupported", "reason": "too old"}, "ours+no-workspace"), "not-run"),
        (when({"status": "not-run", "reason": "given up"}, "ours+no-workspace", m=[16]), "unclear"),
    ],
)
def test_no_other_control_is_recommended(controlled, effect):
    result = found(case_of(controls=CONTROLS), both(when(DEFECT, m=[8, 16]), controlled))
    assert ([trial.effect for trial in result.trials], workarounds(result)) == ([effect], [])


def test_a_control_that_only_narrows_the_gap_is_said_to():
    result = found(case_of(controls=CONTROLS), both(when(ORDER), when(ORDER | {"max_error": 0.3}, "ours+no-workspace")))
    assert not workarounds(result)
    assert "without removing it: the largest difference at the worst shape goes from 0.25 to 0.05" in answer(
        result, "advice"
    )


def test_a_control_is_recommended_only_where_it_worked():
    old = when({"status": "unsupported", "reason": "too old"}, "ours+no-workspace", toolkit=["12.6"])
    result = found(case_of(controls=CONTROLS), both(when(DEFECT), old), [environment("12.6"), environment("host")])
    _, where_it_works, elsewhere = paragraphs("advice.text", result)
    assert where_it_works.startswith("On the H100 under CUDA 13.0, that makes the two outputs equal")
    assert elsewhere == "On the H100 under CUDA 12.6, that change did not run (too old)."


def test_candidates_fit_or_are_ruled_out_and_prove_nothing():
    plans = {"ours": "ada out=bf16", "theirs": "ada out=bf16"}
    symptom = {"between": ["ours", "theirs"], "at": {"m": 128}, "reported": {"mean_diff": 0.0277}}
    case = case_of(symptom=symptom, models={"near": plans, "far": plans}, ticket={"gpu": "RTX 4090"})
    place = {"machine": "modelled", "toolkit": "none", "point": "m=128 n=8 k=16", "variant": "", "m": 128}
    results, comparisons = rows(case)
    for name, mean in {"near": 0.0283, "far": 0.0254}.items():
        results += [results[0] | place | {"implementation": f"{side}+{name}", "origin": "modelled"} for side in plans]
        pair = {"left": f"ours+{name}", "right": f"theirs+{name}", "differing": 9, "mean_diff": mean}
        comparisons.append(comparisons[0] | place | pair)
    result = findings(CaseResults.of_rows(case, results, comparisons))
    assert {each.name: each.fits for each in result.candidates} == {"near": True, "far": False}
    assert "simulated on a CPU at 128 x 8 x 16, and not measured" in words(result) and "No RTX 4090 ran" in words(
        result
    )
    assert "The ticket's RTX 4090 did not run this case" in say("verdict.caveats", result)
    assert (result.status, len(result.outcomes)) == ("not-reproduced", 4)


def test_a_modelled_side_and_a_note_are_never_left_unsaid():
    sides = {
        "ours": {"backend": "cublas", "label": "A rewrite."},
        "theirs": {"backend": "model", "plan": "ada out=bf16"},
    }
    result = found(case_of(implementations=sides), when(DEFECT))
    assert say("verdict.caveats", result) == "`theirs` was simulated on a CPU, and not measured."
    assert "The case's author says of `ours`: A rewrite." in answer(result, "why")


def test_a_model_that_is_wrong_accuses_nobody():
    sides = {"ours": {"backend": "cublas"}, "theirs": {"backend": "model", "plan": "ada out=bf16"}}
    result = found(case_of(implementations=sides), when(DEFECT, "theirs"))
    assert (result.answer.kind, result.answer.has_bug) == ("undecided", False)


def test_a_harmless_run_of_the_tickets_call_hides_neither_a_wrong_one_nor_an_undecided_one():
    case = case_of(ticket={"toolkit": "12.0"})
    assert found(case, both(when(DEFECT, toolkit=["12.6"], m=[16]), when(ORDER))).answer.kind == "bug"
    unclear = ORDER | {"verdict": "inconclusive", "permitted": None}
    assert found(case, both(when(unclear, toolkit=["12.6"], m=[16]), when(ORDER))).answer.kind == "undecided"


def test_a_wrong_call_beside_a_harmless_ticket_is_in_the_headline():
    case = case_of(symptom={"between": ["ours", "theirs"], "at": {"m": 128}})
    result = found(case, both(when(DEFECT, toolkit=["12.6"], m=[1]), when(ORDER)))
    assert headline(result) == "The ticket's difference is harmless, but another call has a bug."
    assert [say("outcomes.word", each) for each in result.outcomes] == ["Harmless", "Harmless", "Wrong", "Harmless"]
    assert "is right at M = 1, 8, 16 and 128, on the H100 under CUDA 12.0, 12.4 and 13.0" in answer(result, "advice")


def test_a_failed_job_is_no_bug_unless_the_ticket_reports_a_crash():
    crash = when({"status": "failed", "reason": "crashed: exit status 1"})
    assert headline(found(case_of(), crash)) == "Undecided: a job failed."
    assert headline(found(case_of(symptom={"of": "ours", "crash": True}), crash)) == "Bug: cuBLASLt crashes or hangs."


def test_padding_that_is_not_zero_is_told():
    assert "exactly zero" in words(found(case_of(), when({"padding": 0.0})))
    assert "not zero in 4 of 16" in words(found(case_of(), both(when({"padding": 2.0}, m=[8]), when({"padding": 0.0}))))


def test_added_zeros_do_not_make_a_side_the_more_accurate():
    case = case_of(implementations={"ours": {"backend": "cublas", "n": 16}, "theirs": {"backend": "cublas"}})
    result = found(case, when({"output_sha256": "other", "padding": 0.0, "mean_error": 0.015}))
    assert "a mean error of 0.03 and `ours` of 0.03, so they are about as accurate" in words(result)


def test_an_output_of_nans_is_not_said_to_have_no_error():
    nans = DEFECT | {"non_finite": 8, "max_error": 0.0, "mean_error": 0.0}
    text = words(found(case_of(symptom={"of": "ours"}), when(nans)))
    assert "NaN or infinity in 8 elements" in text and "error of 0" not in text


def test_reduced_precision_that_nothing_allows_or_forbids_is_not_waved_through():
    wrapped = {"verdict": "reduced-precision", "permitted": None, "cause": "The sums wrap to int8."}
    text = words(found(case_of(symptom={"of": "ours"}), when(wrapped)))
    assert "wrap to int8" in text and "Decide whether" in text and "needs a fix" not in text


def test_a_replay_that_lacks_the_librarys_split_is_not_told_beside_that_split():
    replayed = {"plan": "hopper out=bf16", "plan_description": "The kernel adds in one pass along K"}
    for split, is_told in ((1, True), (9, False)):
        result = found(case_of(), when(ORDER | replayed | {"split_k": split}))
        assert ("in one pass" in say("call.replay", result.key_result) + words(result)) == is_told


def test_the_kernel_that_multiplies_is_the_one_named():
    launched = ["void at::copy<4>(int)", "std::enable_if<!(false), void>::type internal::gemvx::kernel<int>(T)"]
    result = found(case_of(), when(DEFECT | {"kernels": launched}, toolkit=["12.6", "host"]))
    assert "its kernel from `plain_kernel` to `internal::gemvx::kernel`." in answer(result, "versions")


def test_the_judges_sentence_is_quoted_as_it_stands():
    cause = "Ampere steps give it. The last has no stop"
    assert f" {cause}." in answer(found(case_of(), when(DEFECT | {"cause": cause})), "why")


@pytest.mark.parametrize(("backend", "is_known"), [("torch", True), ("cublas", False)])
def test_a_flag_that_pytorch_does_not_pass_on_is_named(backend, is_known):
    ours = {"backend": backend, "reduced_precision_reduction": False}
    case = case_of(implementations={"ours": ours, "theirs": {"backend": "cublas"}})
    forbidden = ORDER | {"verdict": "reduced-precision", "narrow": ["partials"], "permitted": False}
    assert ("pull request 153095" in answer(found(case, when(forbidden)), "why")) == is_known
