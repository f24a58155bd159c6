import numpy as np
from rows import case_of, environment, rows

from gemmrepro.core.formats import name_of
from gemmrepro.products.call import problem_of
from gemmrepro.products.operands import Operands
from gemmrepro.report.analysis.agreement import agreement
from gemmrepro.report.analysis.case_results import CaseResults
from gemmrepro.report.analysis.error_map import map_of


def call_of(operands, out):
    return problem_of(operands, name_of(out.dtype)).with_values(operands.tensors())


def test_a_periodic_fault_and_a_stray_nan_stay_in_sight():
    a, b = np.ones((7168, 4), np.float32), np.ones((4, 8), np.float32)
    out = a @ b + 3 * (np.arange(7168, dtype=np.float32)[:, None] % 256 >= 128)
    out[5, 6] = np.nan
    found = map_of(call_of(Operands(a, b), out), out, "hash")
    assert found.block == [64, 1]
    assert [row[0] for row in found.errors] == [0, 0, 3, 3] * 28
    assert found.errors[0][6] == np.inf


def test_a_map_places_each_group_and_leaves_out_what_is_in_none():
    a, b = np.ones((2, 3, 4), np.complex64), np.ones((4, 8), np.complex64)
    out = np.full((3, 8), 4, np.complex64)
    out[1, 5] += 2j
    out[:, 6:] = np.nan
    expected = np.zeros((3, 8))
    expected[1, 5] = 2
    assert map_of(call_of(Operands(a, b, group_ends=np.array([4, 6])), out), out, "hash").errors == expected.tolist()


def test_outputs_that_each_agree_with_a_cropped_one_need_not_agree():
    case = case_of(implementations={name: {"backend": "cublas"} for name in ("crop", "left", "right")})
    results, comparisons = rows(case, lambda row: {"output_sha256": row["implementation"]}, [environment("host")])
    for row in comparisons:
        row["identical"] = row["left"] == "crop"
    groups = agreement(CaseResults.of_rows(case, results, comparisons), "m=8 n=8 k=16")
    assert [list(group) for group in groups] == [["crop", "left"], ["right"]]
