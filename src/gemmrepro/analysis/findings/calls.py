"""The calls that the answer rests on, each in full."""

from dataclasses import dataclass

from gemmrepro.analysis.case_results import CaseResults
from gemmrepro.analysis.findings.answer import Answer
from gemmrepro.analysis.result import Result
from gemmrepro.backends.description import CallDescription
from gemmrepro.operation.generators import Recipe


@dataclass(frozen=True)
class Call:
    result: Result
    description: CallDescription
    data: dict[str, Recipe]  # by operand


def calls(data: CaseResults, answer: Answer) -> list[Call]:
    """For a bug, the calls that are wrong. Otherwise the ticket's calls, and then any other that is wrong."""
    results = list(answer.culprits)
    if not results and answer.check and answer.kind != "not-run":
        results += answer.check.sides
    if answer.other_bug:
        results.append(answer.other_bug.example)
    return [_call(data, result) for result in results]


def _call(data: CaseResults, result: Result) -> Call:
    backend = data.backend(result.variant, result.base, result.control)
    return Call(result, backend.describe(data.problem_of(result)), data.series(result.variant).recipes)
