import json

import pytest

from gemmrepro.hunting.product.operation import HuntedProduct
from gemmrepro.pipeline.cases.case import load_case


@pytest.mark.parametrize(("version", "out_dtype"), [(1, "int32"), (2, "int32"), (3, "fp32")])
def test_scaled_int8_gives_fp32_as_in_a_hunt_and_a_stored_case_keeps_its_meaning(tmp_path, version, out_dtype):
    problem = {"m": 2, "n": 2, "k": 2, "dtype": "int8", "scale_a": 0.5}
    case = {"version": version, "title": "Scaled", "problem": problem, "implementations": {"t": {"backend": "torch"}}}
    (tmp_path / "case.yaml").write_text(json.dumps(case))
    assert load_case(tmp_path / "case.yaml").series[0].problem.out_dtype == out_dtype
    hunted = HuntedProduct({"dtype": "int8", "scale_a": "tensor"})
    assert hunted.problem(hunted.space.smallest_point).out_dtype == "fp32"
