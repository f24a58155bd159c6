"""Cached verdicts."""

from pathlib import Path

import pytest

from gemmrepro.pipeline.cases.case import case_from
from gemmrepro.pipeline.results.runs import StoredRun
from gemmrepro.pipeline.runner.execute import execute
from gemmrepro.pipeline.runner.store import Store
from gemmrepro.report.analysis import verdicts

PROBLEM = {"m": 4, "n": 4, "k": 64, "dtype": "fp16"}


@pytest.fixture
def judge_with(tmp_path):
    """Judges one kept output with these further hints, and gives the number of verdicts in the cache."""
    model = {"backend": "model", "plan": "hopper out=fp16"}
    jobs = case_from(
        {"version": 2, "title": "t", "problem": PROBLEM, "implementations": {"it": model}}, Path("t.yaml")
    ).jobs
    store = Store(tmp_path / "outputs")
    run = StoredRun(execute(jobs, {}, {"name": "cpu"}, "host", store))

    def judge(*hints):
        kept = verdicts.kept_outputs(jobs, [run], store)
        for each in kept.values():
            each.hints.update(dict.fromkeys(hints))
        verdicts.judge_kept(jobs, kept, store, tmp_path / "verdicts")
        return len(list(tmp_path.glob("verdicts/*.json")))

    return judge


def test_a_verdict_is_used_again_only_with_the_same_hints(judge_with):
    assert [judge_with(), judge_with(), judge_with("split_k=2"), judge_with("split_k=2")] == [1, 1, 2, 2]


def test_a_verdict_does_not_outlive_its_judge(judge_with, monkeypatch):
    judge_with()
    monkeypatch.setattr(verdicts, "judge_build", lambda: "another")
    assert judge_with() == 2
