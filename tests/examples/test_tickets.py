import runpy
from pathlib import Path

import pytest
import torch

import gemmrepro
from gemmrepro.pipeline.cases.case import load_case
from gemmrepro.pipeline.runner.inputs import Inputs

FOLDER = Path(__file__).parents[2] / "examples/tickets"


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.yaml")), ids=lambda path: path.stem)
def test_each_validates_names_its_ticket_and_can_run_every_job(path):
    case = load_case(path)
    assert case.document.ticket.url and case.document.assumptions
    assert not any(point.unsupported for _, point in case.jobs.points())
    assert f"tickets/{path.name}" in (FOLDER.parents[1] / "docs/probes.md").read_text()


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("int8-transposed", "defect"),
        ("two-of-four-strided", "defect"),
        ("cast-overflows", "defect"),
        ("beta-twice", "defect"),
        ("unasked-tf32", "reduced-precision"),
    ],
)
def test_the_planted_fault_shows_and_its_control_removes_it(name, verdict, monkeypatch):
    case = load_case(FOLDER / f"{name}.yaml")
    series, point = next(case.jobs.points())
    arrays = Inputs(FOLDER).of(series, point).call().operands().tensors()
    for (implementation, control), code in case.backends[""].items():
        if implementation == "planted":
            given = {role: torch.tensor(x.copy()) if x.ndim else float(x) for role, x in arrays.items()}
            if series.problem.b.layout == "column":
                given["b"] = given["b"].T.contiguous().T
            for variable, value in code.env.items():
                monkeypatch.setenv(variable, value)
            out = runpy.run_path(str(code.file))[code.function](**given, **code.arguments)
            assert gemmrepro.check(out=out, as_given=True, **given).verdict == ("rounding" if control else verdict)
