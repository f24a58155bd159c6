import math
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from gemmrepro.pipeline.cases.case import load_case
from gemmrepro.pipeline.toolkits.config import Config
from gemmrepro.pipeline.toolkits.project import Project
from gemmrepro.report.analysis.bisect import ReleaseOutcome, base_toolkit, bisect

ROOT = Path(__file__).parents[3]


def search(count, first_bad, broken=()):
    def test(release):
        return ReleaseOutcome(
            release, "skipped" if int(release) in broken else "bad" if int(release) >= first_bad else "good"
        )

    return bisect([str(i) for i in range(count)], test)


def test_the_first_bad_release_takes_the_two_ends_and_log2_more_runs():
    for count in range(2, 40):
        for first_bad in range(1, count):
            found = search(count, first_bad)
            assert (found.last_good, found.first_bad, found.untested) == (str(first_bad - 1), str(first_bad), ())
            assert len(found.steps) <= 2 + math.ceil(math.log2(count - 1))


@settings(derandomize=True)
@given(st.integers(0, 12), st.sets(st.integers(0, 11)))
def test_releases_that_cannot_run_widen_the_answer_and_never_falsify_it(first_bad, broken):
    good, bad = (sorted(set(each) - broken) for each in (range(first_bad), range(first_bad, 12)))
    found = search(12, first_bad, broken)
    if good and bad:
        assert (found.last_good, found.first_bad) == (str(good[-1]), str(bad[0]))
        assert found.untested == tuple(map(str, range(good[-1] + 1, bad[0])))
    else:
        assert found.first_bad is None


def test_only_the_tickets_own_jobs_are_run():
    case = load_case(ROOT / "config/cases/split-k-tail.yaml").as_reported()
    jobs = [(point.name, job.name) for series, point in case.jobs.points() for job in series.implementations]
    assert jobs == [("m=1 n=8 k=11528", "cublaslt")]


def test_the_base_toolkit_is_no_newer_than_the_good_cublas():
    project = Project(ROOT, Config())
    assert base_toolkit(project, "cublas", "12.4.5.8") == "12.4"
    assert base_toolkit(project, "cutlass", "3.8.0.0") == "12.6"
