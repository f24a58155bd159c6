"""Whatever mix of results a case has, the page renders and its words stay within them."""

import random
import re

import pytest
from rows import DEFECT, case_of, data_of, environment, headline, rows, section, words, workarounds

from gemmrepro.evidence.bundle.reply import reply, sentences, unfounded
from gemmrepro.report.analysis.case_results import CaseResults
from gemmrepro.report.page import page
from gemmrepro.report.terminal import overview

RESULTS = [
    {},
    DEFECT,
    DEFECT | {"non_finite": 4, "max_error": 0.0, "mean_error": 0.0, "where": '{"rows": [[0, 0]]}'},
    {"output_sha256": "exact", "max_error": 0.0, "mean_error": 0.0, "time_ms": None, "kernels": [], "libraries": []},
    {"output_sha256": "narrow", "verdict": "reduced-precision", "permitted": False, "mean_error": 1e30},
    {"output_sha256": "unclear", "verdict": "inconclusive", "permitted": None, "judged": "screen"},
    {"status": "failed", "reason": "crashed: exit status 1", "log": "a log"},
    {"status": "failed", "reason": "does not compile", "failure": "does-not-compile"},
    {"status": "unsupported", "reason": "no such type"},
    {"status": "not-run", "reason": ""},
]
SYMPTOMS = [
    {"between": ["ours", "theirs"], "reported": {"sum_diff": 3}, "above": {"max_diff": 0.1}},
    {"between": ["ours", "theirs"], "at": {"k": 16}, "forced": ["third", "theirs"], "also": [{"of": "third"}]},
    {"of": "ours", "reported": {"max_diff": 0, "sum_diff": 1}, "also": [{"of": "ours", "at": {"variant": "other"}}]},
    {"of": "ours", "crash": True},
]
SWEEPS = [{"m": 4, "k": 16}, {"m": 4, "k": [0, 1, 16]}, {"m": [1, 4], "k": [8, 16], "batch": 2}]
PLACES = [environment("12.4"), environment("12.6"), environment("host"), environment("12.6", driver="590.1")]
PLACES.append(environment("12.6+driver-595.2"))


@pytest.mark.parametrize("seed", range(30))
def test_any_results_get_words_that_stay_within_them(seed):
    draw = random.Random(seed)
    case = case_of(
        problem={"n": 8, "dtype": "fp16"} | draw.choice(SWEEPS),
        implementations={name: {"backend": "cublaslt"} for name in ("ours", "theirs", "third")},
        symptom=draw.choice(SYMPTOMS),
        controls={"less": {"ours": {"workspace": 64}}},
        variants={"other": {"problem": {"n": 16}}},
        repeats=draw.choice([1, 1, 2]),
    )
    pool = [{}] * draw.choice([0, 2, 20]) + draw.sample(RESULTS, draw.randint(1, 3))
    tables = rows(case, lambda row: draw.choice(pool), draw.sample(PLACES, draw.randint(1, 4)))
    results = tables[0]
    part = section(CaseResults.of_rows(case, *tables))
    found = part.findings
    answer = reply(found, "none was asked for", withheld=False)
    text = " ".join([words(found), overview([found]), answer])
    assert not re.search(
        r"\bNone\b(?! of| fits)|\bnan\b", text + re.sub(r"(?s)<svg.*?</svg>|href=\S+", "", page([part]))
    )
    assert not re.search(r" [.,;]|[a-z]\.\.(?!\.)|¶", text)
    assert ("has a defect" in text.replace("either has", "")) <= any(r["verdict"] == "defect" for r in results)
    assert bool(workarounds(found)) <= any(row["control"] and row["status"] == "ok" for row in results)
    assert found.status.startswith("reproduced") == bool(
        re.search("is reproduced|symptom shows at other|That gives the symptom", words(found))
    )
    is_wrong = any(row["verdict"] == "defect" or row["permitted"] is False for row in results)
    assert is_wrong <= found.answer.has_bug <= (is_wrong or case.symptom.crash)
    assert found.answer.has_bug == bool(re.search("^Bug:|has a bug", headline(found)))
    assert not unfounded(answer, found, results) and all(each in answer for each in sentences(found))


def test_a_toolkit_that_one_case_did_not_run_under_gets_no_second_column():
    def part(where, change):
        case = case_of(
            problem={"m": 4, "n": 8, "k": 16, "dtype": "fp16"},
            implementations={"ours": {"backend": "cublaslt"}},
            symptom={"of": "ours"},
        )
        return section(data_of(case, lambda row: change, [where]))

    nowhere = {"machine": "none", "toolkit": "12.4", "gpu": None, "driver": None, "libraries": []}
    absent = part(nowhere, {"status": "not-run", "reason": "no GPU here"})
    assert ">no machine</th>" in page([absent, absent])
    assert ">no machine</th>" not in page([absent, part(environment("12.4"), {})])
