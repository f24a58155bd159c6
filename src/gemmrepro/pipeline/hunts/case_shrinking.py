"""Shrinks a case's failing product with the hunt's shrinker and oracle, for as long as it fails in the same way."""

import time
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from gemmrepro.hunting.oracle import assess
from gemmrepro.hunting.shrinking import shrink
from gemmrepro.hunting.space import SearchPoint
from gemmrepro.judge.judgement import Judgement
from gemmrepro.pipeline.cases.case import Case
from gemmrepro.pipeline.cases.model import Variant
from gemmrepro.pipeline.cases.series import sources_of
from gemmrepro.pipeline.cases.source import OutOfRange, Source
from gemmrepro.pipeline.hunts.reduced import Reduced, Reductions
from gemmrepro.pipeline.hunts.subjects import Subject, Workers
from gemmrepro.pipeline.runner.jobs import Point
from gemmrepro.products.call import Problem, as_problem
from gemmrepro.products.operation import PRODUCT


@dataclass(frozen=True)
class CaseFailure:
    kind: str  # a status of `CallResult`, or "defect", "non-finite" or "forbidden"
    cause: str
    code: str = ""  # of an exception or a crash
    # Where terms are lost or repeated. Where all terms are equal, the judge can count them but cannot say which.
    terms: Literal["", "tail", "inner", "anywhere"] = ""

    @property
    def gives_no_output(self) -> bool:
        return self.kind in ("raises", "misshapen", "crash", "hang")

    def resembles(self, first: "CaseFailure") -> bool:
        terms_agree = first.terms in ("", self.terms) or (bool(self.terms) and "anywhere" in (first.terms, self.terms))
        return (self.kind, self.code) == (first.kind, first.code) and terms_agree


class _FailingPoint(NamedTuple):
    """All that the hunt's shrinker reads of a failure."""

    point: SearchPoint


class Shrinker:
    def __init__(self, workers: Workers, case: Case, subject: Subject) -> None:
        self._workers, self.subject = workers, subject
        variant = case.document.variants.get(subject.series.variant, Variant())
        sources = sources_of(case.document, variant)
        has_own_values = any(recipe.kind in ("file", "values") for recipe in subject.series.recipes.values())
        can_be_drawn_again = not has_own_values and not subject.job.resize
        fields = set(Source.model_fields)
        data = {
            name: source.model_dump(mode="json", include=fields, exclude_defaults=True) if can_be_drawn_again else None
            for name, source in sources.items()
        }
        self.start = Reduced(as_problem(subject.problem), data, subject.point.axes.get("sparsity", 0))
        self._original = workers.inputs.of(subject.series, subject.point, subject.job)
        self.obstacle = ""  # why the last product that did not fail may not be right either

    def call(self, reduced: Reduced) -> Problem:
        """With its values."""
        problem = reduced.problem
        recipes = {
            name: Source(**source).recipe(name, problem.format_of(name), set())
            for name, source in reduced.data.items()
            if source is not None
        }
        series = replace(self.subject.series, problem=problem, recipes=recipes)
        drawn = self._workers.inputs.of(series, Point("", {"sparsity": reduced.sparsity}))
        values = {name: drawn[name].array for name in recipes}
        for name in reduced.data.keys() - recipes.keys():
            whole, shape = self._original[name].array, problem.shape_of(name)
            # Without batches it has fewer dimensions, and is the corner of the first batch.
            corner = tuple(map(slice, (1,) * (whole.ndim - len(shape)) + shape))
            values[name] = np.asarray(whole[corner]).reshape(shape)
        return problem.with_values(values)

    def failure(self, reduced: Reduced) -> CaseFailure | None:
        """A crash, a write outside the output, a defect or a forbidden narrow step, in any repeat."""
        try:
            call = self.call(reduced)
        except OutOfRange:  # the plainer values do not suit a format
            return None
        for _ in range(self._workers.repeats):
            result = self._workers.run(self.subject, call)
            if result.status == "refused":
                self.obstacle = result.message
                return None
            if result.status != "ran" or result.output is None:
                return CaseFailure(result.status, result.message, result.code)
            allow = self.subject.job.permitted
            assessment = assess(PRODUCT, call, result.output, allow)
            if assessment.decision == "fail":  # the written case will get the judge's whole attention
                assessment = assess(PRODUCT, call, result.output, allow, explain=True)
            if assessment.decision == "fail" and assessment.judgement:
                return _failure_of(assessment.judgement, call.k)
            if assessment.decision == "undecided":
                self.obstacle = f"inconclusive: {assessment.cause}"
        return None

    def shrink(self, first: CaseFailure, seconds: float) -> tuple[Reduced, CaseFailure, bool]:
        """The smallest found, how it fails, and whether every step had been tried when time ran out."""
        reductions, deadline = Reductions(self.start), time.monotonic() + seconds
        failures: dict[str, CaseFailure | None] = {repr(self.start): first}  # several points can give one product

        def attempt(point: SearchPoint) -> _FailingPoint | None:
            reduced = reductions.apply(point)
            if repr(reduced) not in failures and time.monotonic() < deadline:
                failures[repr(reduced)] = self.failure(reduced)
            failure = failures.get(repr(reduced))
            return _FailingPoint(point) if failure and failure.resembles(first) else None

        space = reductions.space
        # Rows and columns go first, since they make every later trial cheap.
        lines_only = replace(space, sizes=space.sizes | {"k": space.sizes["k"][-1:]}, choices={})
        narrow = shrink(lines_only, _FailingPoint(reductions.unreduced), attempt)
        reduced = reductions.apply(shrink(space, narrow, attempt).point)
        return reduced, failures.get(repr(reduced)) or first, time.monotonic() < deadline


def _failure_of(judgement: Judgement, k: int) -> CaseFailure:
    if judgement.verdict != "defect":
        return CaseFailure("forbidden", judgement.cause)
    failure = CaseFailure("non-finite" if judgement.errors.non_finite else "defect", judgement.cause)
    if spans := judgement.where.get("k"):
        return replace(failure, terms="tail" if spans[-1][1] == k - 1 else "inner")
    has_equal_terms = any(reason.code == "equal-terms" for reason in judgement.reasons)
    return replace(failure, terms="anywhere") if has_equal_terms else failure
