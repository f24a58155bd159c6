"""Probes and shrinking of quantised, grouped, fused and complex products."""

from pathlib import Path

import pytest
from commandline import gemmrepro
from wide_cases import WIDE, write_case

from gemmrepro.pipeline.cases.case import load_case


@pytest.mark.parametrize("name", WIDE)
def test_probes_clear_a_healthy_kernel(name):
    done = gemmrepro("probe", write_case(name))
    assert done.status == 0 and "calls were exact" in done.text, done.text


@pytest.mark.parametrize(
    ("name", "function", "finding"),
    [
        ("blocks", "first_scale_throughout", "where scale_a and scale_b vary"),
        ("uint4", "no_zero_point", "With `b` all zero"),
        ("groups-m", "boundary_one_row_late", "rows 3, 9;"),
        ("complex", "conjugated", "with random signs"),
        ("gelu", "loses_k_5", "k 5 lost"),
        ("gated", "loses_k_5", "k 5 lost"),
        ("groups-k", "loses_k_5", "k 5 lost"),
        ("mxfp4", "loses_k_5", "k 5 lost"),
    ],
)
def test_probes_find_a_fault(name, function, finding):
    done = gemmrepro("probe", write_case(name, function))
    assert done.status == 1 and finding in done.text, done.text


def test_a_format_that_cannot_hold_a_probe_is_unsupported():
    done = gemmrepro("probe", write_case({"problem": {"dtype": "fp16", "b_dtype": "uint4", "zero_b": 15}}))
    assert done.status == 3 and "unsupported" in done.text and "cannot hold" in done.text


def shrunk(name, function):
    done = gemmrepro("shrink", write_case(name, function))
    assert done.status == 0, done.text
    assert gemmrepro("run", "case-small.yaml").status == 1
    return load_case(Path("case-small.yaml")).series[0].problem


def test_a_wrong_block_scale_shrinks_to_two_blocks_and_one_scale():
    problem = shrunk("blocks", "first_scale_throughout")
    assert problem.shape_of("scale_b") == (2, 1)
    assert (list(problem.extras), problem.block_a, problem.block_b) == (["scale_b"], None, (32, 16))


def test_a_wrong_boundary_shrinks_to_few_groups():
    problem = shrunk("groups-m", "boundary_one_row_late")
    assert len(problem.group_ends) <= 3 and problem.m <= 4 and "bias" not in problem.extras


@pytest.mark.parametrize("name", ["uint4", "mxfp4", "gated", "groups-k", "complex"])
def test_what_a_fault_does_not_need_is_dropped(name):
    problem = shrunk(name, "doubled")
    assert problem.m * problem.n * problem.k < 100 and not problem.extras
