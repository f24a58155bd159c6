"""Reading cuBLASLt's log and CUPTI's symbols."""

import sys
from importlib import import_module

import pytest

from gemmrepro.models import kernel_names
from gemmrepro.models.kernel_names import demangle


@pytest.fixture
def parse_trace(monkeypatch):
    monkeypatch.setitem(sys.modules, "kernel_names", kernel_names)  # a worker has that file beside it
    return import_module("gemmrepro.pipeline.backends.harness.python.provenance").parse_trace


def test_a_split_is_read_with_its_scheme(parse_trace):
    algorithm = (
        "algoId=21 tile=MATMUL_TILE_32x32 stages=MATMUL_STAGES_128x1 reductionScheme=REDUCTION_SCHEME_OUTPUT_TYPE"
    )
    assert parse_trace(f"algo=[{algorithm} numSplitsK=9] workSpace=0X0 workSpaceSizeInBytes=64 beta=0") == {
        "id": 21,
        "tile": "32x32",
        "stages": "128x1",
        "split_k": 9,
        "reduction": "output-type",
        "workspace": 64,
    }


def test_what_the_log_does_not_say_is_left_out(parse_trace):
    assert parse_trace("algo=[algoId=13]") == {"id": 13, "split_k": 1, "reduction": "none"}
    assert "split_k" not in parse_trace("algo=[algoId=43 numSplitsK=-1]")


def test_kernel_names_are_demangled_where_they_are_mangled():
    assert [demangle(symbol) for symbol in (b"_Z4joinPfi", b"nvjet_tst", b"f")] == [
        "join(float*, int)",
        "nvjet_tst",
        "f",
    ]
