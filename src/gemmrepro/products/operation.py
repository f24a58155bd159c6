"""The matrix product as an operation."""

from collections.abc import Collection, Sequence

from gemmrepro.core.formats import Array
from gemmrepro.judge.judgement import Judgement
from gemmrepro.judge.operation import Operation
from gemmrepro.products.call import AXES, Problem
from gemmrepro.products.exact import exact
from gemmrepro.products.judging.screen import judge_briefly
from gemmrepro.products.judging.verdict import judge
from gemmrepro.products.simulation.replay import replay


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
