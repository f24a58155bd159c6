import numpy as np
import pytest

from gemmrepro.products.judging.verdict import judge
from gemmrepro.products.operands import Operands
from gemmrepro.products.simulation.replay import replay

A, B = (
    np.random.default_rng(seed).integers(-128, 128, shape, np.int8) for seed, shape in enumerate([(17, 64), (64, 16)])
)
EXACT = A.astype(np.int32) @ B.astype(np.int32)


def test_an_exact_result_is_replayed():
    found = judge(Operands(A, B), EXACT)
    assert (found.verdict, found.replay.plan) == ("rounding", "integer out=int32")


def test_an_error_of_one_is_a_defect():
    out = EXACT.copy()
    out[3, 5] += 1
    found = judge(Operands(A, B), out)
    assert (found.verdict, found.where) == ("defect", {"rows": [[3, 3]], "columns": [[5, 5]]})


def test_lost_terms_are_named():
    assert judge(Operands(A, B), A[:, :48].astype(np.int32) @ B[:48]).where["k"] == [[48, 63]]


@pytest.mark.parametrize(("word", "out"), [("wraps", EXACT), ("saturates", EXACT.clip(-128, 127))])
def test_overflow_is_named(word, out):
    found = judge(Operands(A, B), out.astype(np.int8))
    assert found.verdict == "reduced-precision"
    assert word in found.cause
    assert np.array_equal(replay(Operands(A, B), found.replay.plan), out.astype(np.int8))


def test_sums_beyond_fp64_are_still_exact():
    a = np.array([[2**30 + 1, 1]], np.int64)
    verdicts = [judge(Operands(a, a.T), a @ a.T + error).verdict for error in (0, 1)]
    assert verdicts == ["rounding", "defect"]


def test_scaled_results_are_judged_in_either_output_type():
    product = Operands(A, B, alpha=np.array(0.0007, np.float32))
    scaled = EXACT.astype(np.float32) * product.alpha
    assert judge(product, scaled).replay.plan == "integer out=fp32"
    assert judge(product, np.rint(scaled).astype(np.int8)).verdict == "rounding"
    assert judge(product, np.rint(scaled + 1).astype(np.int8)).verdict == "defect"
