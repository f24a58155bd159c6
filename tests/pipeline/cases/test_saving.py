from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np

from gemmrepro.pipeline.cases.case import load_case
from gemmrepro.pipeline.cases.saving import write_case
from gemmrepro.products.call import Problem
from gemmrepro.products.case_draft import CaseDraft


def test_cases_that_are_saved_at_once_under_one_name_are_all_kept(tmp_path):
    start = Barrier(8)

    def save(m):
        values = {"a": np.ones((m, 1), np.float32), "b": np.ones((1, 1), np.float32)}
        call = Problem(m, 1, 1, "fp32", "fp32").with_values(values)
        start.wait()
        return write_case(tmp_path, CaseDraft("bug.yaml", "t", call, {"it": values["a"]}))

    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(save, range(1, 25)))
    assert [load_case(path).series[0].problem.m for path in paths] == list(range(1, 25))
