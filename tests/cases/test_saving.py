from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from gemmrepro.cases.case import load_case
from gemmrepro.cases.saving import write_case


def test_cases_that_are_saved_at_once_under_one_name_are_all_kept(tmp_path):
    start = Barrier(8)

    def save(m):
        problem = {"m": m, "n": 1, "k": 1, "dtype": "fp32"}
        start.wait()
        return write_case(tmp_path / "bug.yaml", {"title": "t", "problem": problem, "implementations": stock})

    stock = {"torch": {"backend": "torch"}}
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(save, range(1, 25)))
    assert [load_case(path).series[0].problem.m for path in paths] == list(range(1, 25))
