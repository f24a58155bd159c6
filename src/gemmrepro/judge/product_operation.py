"""The matrix product as an operation."""

from collections.abc import Collection, Sequence

from gemmrepro.judge.exact import exact
from gemmrepro.judge.judgement import Judgement
from gemmrepro.judge.operation import Operation
from gemmrepro.judge.screen import judge_briefly
from gemmrepro.judge.verdict import judge
from gemmrepro.operation.formats import Array
from gemmrepro.operation.problem import AXES, Problem
from gemmrepro.simulation.replay import replay


class MatrixProduct(Operation[Problem]):
    axes = AXES

    def exact(self, call: Problem) -> Array:
        return exact(call.operands())

    def judge(
        self,
        call: Problem,
        out: Array,
        *,
        allow: Collection[str] | None = None,
        search: bool = True,
        hints: Sequence[str] = (),
        made_by: str = "",
    ) -> Judgement:
        return judge(call.operands(), out, allow=allow, search=search, hints=hints, made_by=made_by)

    def screen(self, call: Problem, out: Array, allow: Collection[str] | None = None) -> Judgement | None:
        return judge_briefly(call.operands(), out, allow)

    def replay(self, call: Problem, plan: str) -> Array:
        return replay(call.operands(), plan)


PRODUCT = MatrixProduct()
