"""The matrix product, as the search sees it."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from random import Random
from typing import Any

import ml_dtypes
import numpy as np

from gemmrepro.errors import InputError
from gemmrepro.hunting.calls import HuntCall
from gemmrepro.hunting.layouts import GAPS, Placement
from gemmrepro.hunting.operation import Assessment, HuntedOperation
from gemmrepro.hunting.product import inputs, oracle, quantities, shapes
from gemmrepro.hunting.product.keywords import read_space
from gemmrepro.hunting.product.problems import AXES, LAID_OUT, format_of, placement_of, problem_of
from gemmrepro.hunting.quantities import Quantity
from gemmrepro.hunting.space import whole_number
from gemmrepro.operation.formats import FORMATS, Array, is_integer
from gemmrepro.operation.operands import SIDES, Operands, spell_shape
from gemmrepro.operation.problem import Problem
from gemmrepro.simulation.steps import ONLY_IF_ALLOWED

_DEFAULT_MEMORY = 9 * 2**30
_MOST_ELEMENTS = 2**28  # of a, b and the output together
_LONGEST_SPAN = 2**32  # elements; a case holds no longer matrix
_TERMS_PER_ELEMENT = 64  # that a CPU multiplies in the time that it takes to make or check one element
_FEW_ELEMENTS = 8  # in a, b or the output. With fewer, a wrong product of 1 and -1 often comes out right

# A choice that means nothing in a call which lacks another one.
_GOES_WITH = {
    "beta": "c",
    "alpha_is": "alpha",
    "beta_is": "beta",
    "groups": "group_ends",
    "empty_groups": "group_ends",
    **{f"{kind}_{name}": name for kind in ("layout", *GAPS) for name in LAID_OUT if name not in SIDES},
}


class HuntedProduct(HuntedOperation):
    shape_axes = AXES
    tensor_axes = (("n", "k"), ("m", "n"), ("m", "k"))
    data_choices = ("nan_around", "large_values", "alpha_is", "beta_is", "empty_groups")
    writable = ("c", "out")

    def __init__(self, keywords: Mapping[str, Any], allow: Sequence[str] | None = None) -> None:
        """`keywords` are as `gemmrepro.hunt` takes them."""
        self._allow = allow
        self.space = read_space({"large_values": keeps_the_inputs_range(allow), **keywords})
        memory = keywords.get("memory")  # the bytes that a matrix with a huge stride may span
        self.memory = _DEFAULT_MEMORY if memory is None else whole_number("memory", memory, least=2**31)
        if _elements(smallest := self.space.smallest_call) > _MOST_ELEMENTS:
            shape = spell_shape(self.shape(smallest))
            raise InputError(f"the smallest call, {shape}, has more than {_MOST_ELEMENTS:,} elements")

    def as_typed(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """With our own names for formats, since the text of torch's or NumPy's cannot be pasted."""
        space, typed = self.space, dict(keywords)
        for name in space.choices.keys() & {"dtype", "dtype_b", "out_dtype"}:
            typed[name] = list(space.choices[name]) if name in space.varied else space.plainest[name]
        return typed

    # ---- A target in a worker changes these three

    def allowed(self, call: HuntCall) -> Sequence[str] | None:
        """The narrow steps that the kernel may take."""
        return self._allow

    def problem(self, call: HuntCall) -> Problem:
        return problem_of(call)

    def zeros_of_a(self, call: HuntCall) -> Array | None:
        return None

    # ---- Calls

    def draw(self, random: Random) -> HuntCall:
        return shapes.draw(self, random, self.memory)

    def draw_ordinary(self, random: Random, turn: int, is_small: bool) -> HuntCall:
        return shapes.for_ordinary_data(self.space, random, self.draw(random), turn, is_small)

    def on_ordinary_data(self, call: HuntCall) -> HuntCall:
        return shapes.on_ordinary_data(self.space, call)

    def on_exact_data(self, call: HuntCall) -> list[HuntCall]:
        exact = call.having(exact=True)
        return [exact.having(large_values=each) for each in self.space.choices.get("large_values", ())] or [exact]

    def normalised(self, call: HuntCall) -> HuntCall:
        idle = [name for name, needed in _GOES_WITH.items() if name in self.space.choices and not call.get(needed)]
        if call.get("group_ends") and "batches" in self.space.sizes:
            idle.append("batches")
        if call.get("large_values") and not _takes_large_values(call):
            idle.append("large_values")
        return call.having(**{name: self.space.smallest_call[name] for name in idle}) if idle else call

    def admits(self, call: HuntCall) -> bool:
        if call.get("activation") == "silu-mul" and (call["n"] % 2 or call.get("group_ends") == "n"):
            return False
        if _elements(call) > _MOST_ELEMENTS:
            return False
        huge = [side for side in SIDES if call.get(f"huge_{side}")]
        if len(huge) != 1:
            return not huge
        place = self.placements(call)[huge[0]]
        return place.lines > 1 and place.end < min(_LONGEST_SPAN, self.memory // place.itemsize)

    def work(self, call: HuntCall) -> int:
        terms = math.prod(self.shape(call)) * (call.get("batches") or 1)
        return int(_elements(call) + terms // _TERMS_PER_ELEMENT)

    def is_weak(self, call: HuntCall) -> bool:
        m, n, k = self.shape(call)
        return min(m * n, m * k, k * n) < _FEW_ELEMENTS if call.exact else m * n < shapes.FEW_FOR_STATISTICS

    # ---- Tensors and the oracle

    def operands(self, call: HuntCall) -> Operands:
        return _operands(self, call)

    def tensors(self, call: HuntCall) -> dict[str, Array]:
        tensors = self.operands(call).tensors()
        if call.get("out"):  # it starts with a value that no right output has
            dtype = FORMATS[format_of(call, "out")]
            unwritten = ml_dtypes.iinfo(dtype).max if is_integer(dtype) else np.nan  # type: ignore[no-untyped-call]
            tensors["out"] = np.full(self.output_shape(call), unwritten, dtype)
        return tensors

    def placements(self, call: HuntCall) -> dict[str, Placement]:
        problem = self.problem(call)
        return {side: placement_of(call, problem, side) for side in SIDES}

    def output_shape(self, call: HuntCall) -> tuple[int, ...]:
        return self.problem(call).out_shape

    def assess(self, call: HuntCall, out: Array, *, explain: bool = False) -> Assessment:
        operands, problem, allow = self.operands(call), self.problem(call), self.allowed(call)
        if not call.exact:
            return oracle.assess_ordinary(operands, out, allow, explain=explain)
        has_full_columns = call.get("layout_b") == "broadcast" and problem.k > inputs.most_terms(problem)
        is_too_large = call.get("large_values") and out.dtype == FORMATS["bf16"]
        cannot_round = inputs.cannot_round(problem) and not (has_full_columns or is_too_large)
        expected = oracle.expected_output(operands)
        return oracle.assess_exact(operands, out, expected, allow, cannot_round=cannot_round, explain=explain)

    # ---- What a rule can name

    def quantities_of(self, call: HuntCall, facts: Mapping[str, int]) -> dict[str, Any]:
        return quantities.quantities_of(self.space, call, self.problem(call), facts)

    def quantity(self, name: str) -> Quantity:
        return quantities.quantity_named(name)


def keeps_the_inputs_range(allow: Collection[str] | None) -> bool:
    """A kernel that may narrow its inputs need not take large values."""
    return not any(step in ONLY_IF_ALLOWED for step in allow or ())


@lru_cache(maxsize=1)  # the runner asks for them, and then the oracle
def _operands(product: HuntedProduct, call: HuntCall) -> Operands:
    problem, zeros, is_large = product.problem(call), product.zeros_of_a(call), bool(call.get("large_values"))
    if call.exact:
        operands = inputs.exact_operands(problem, call.seed, inputs.ExactPattern(large_first_term=is_large), zeros)
    else:
        operands = inputs.ordinary_operands(problem, call.seed, is_large=is_large, zeros_of_a=zeros)
    for name, tensor in operands.tensors().items():
        if call.get(f"layout_{name}") == "broadcast" and tensor.ndim > 1:
            tensor[..., 1:, :] = tensor[..., :1, :]
    return operands


def _elements(call: HuntCall) -> int:
    """Of a, b and the output. Groups stack the one that lacks the axis which they cut."""
    cut, total = call.get("group_ends"), 0
    for rows, columns in HuntedProduct.tensor_axes:
        is_stacked = cut and cut not in (rows, columns)
        total += call[rows] * call[columns] * (call["groups"] if is_stacked else 1)
    return total if cut else total * (call.get("batches") or 1)


def _takes_large_values(call: HuntCall) -> bool:
    """They are there to show a passage through bf16, with its few bits, or through fp16, with its small range."""
    passed_through = "bf16" if call.exact else "fp16"
    formats = {format_of(call, name) for name in ("a", "b", "out")}
    return not call.get("activation") and formats <= {"fp16", "bf16", "fp32", "fp64"} - {passed_through}
