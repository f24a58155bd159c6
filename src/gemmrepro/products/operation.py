"""The matrix product as an operation."""

from collections.abc import Collection, Iterator, Sequence

from gemmrepro.core.formats import Array
from gemmrepro.judge.judgement import Element, Judgement
from gemmrepro.judge.operation import ErrorPiece, Language, Operation
from gemmrepro.products.call import AXES, Problem
from gemmrepro.products.cuda_source import cuda_lines
from gemmrepro.products.errors import errors_in_pieces, has_element
from gemmrepro.products.exact import exact
from gemmrepro.products.groups import split_groups
from gemmrepro.products.judging.screen import judge_briefly
from gemmrepro.products.judging.verdict import judge
from gemmrepro.products.product import Product
from gemmrepro.products.python_source import python_lines
from gemmrepro.products.request import request_fields
from gemmrepro.products.simulation.description import narrow_steps
from gemmrepro.products.simulation.plan import parse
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

    def steps_of_plan(self, call: Problem, plan: str) -> set[str]:
        operands = call.operands()
        plain = operands if operands.group_ends is None else split_groups(operands)[0].operands
        return set(narrow_steps(parse(plan), Product.of(plain)))

    def errors(self, call: Problem, out: Array) -> Iterator[ErrorPiece]:
        return errors_in_pieces(call.operands(), out)

    def has_element(self, call: Problem, out: Array, element: Element) -> bool:
        return has_element(element, call.operands(), out)

    def request_fields(self, call: Problem) -> dict[str, object]:
        return request_fields(call)

    def source(self, call: Problem, language: Language) -> list[str]:
        return cuda_lines(call) if language == "cuda" else python_lines(call)


PRODUCT = MatrixProduct()
