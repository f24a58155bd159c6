"""Where a tensor's values come from, and how they lie in memory."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import ml_dtypes
import numpy as np
from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from gemmrepro.core.call import Storage
from gemmrepro.core.formats import FORMATS, Array, interleaved, is_integer, name_of
from gemmrepro.core.generators import Kind, Recipe, Unpacking
from gemmrepro.core.hashing import bytes_sha256
from gemmrepro.pipeline.backends.base import CaseFile, SpelledPath
from gemmrepro.pipeline.cases.fields import Format, Section
from gemmrepro.pipeline.runner.inputs import read_stored
from gemmrepro.products.blocks import block_of
from gemmrepro.products.call import Per, Problem
from gemmrepro.products.operands import OPERAND_NAMES, OPERANDS, SIDES, Operands

KINDS: tuple[Kind, ...] = get_args(Kind)

Count = Annotated[int, Field(ge=0, lt=2**48)]


class OutOfRange(ValueError):
    """The format cannot hold the values that a source asks for."""


def _real_or_complex(value: Any) -> float | complex:
    try:
        number = complex(str(value).replace(" ", ""))
    except ValueError:
        number = complex("nan")
    if not np.isfinite(number):
        raise ValueError(f"use a finite number, such as 0.5 or 1+2j, not {value!r:.60}")
    return number if number.imag else number.real


Number = Annotated[
    float | complex,
    PlainValidator(_real_or_complex, json_schema_input_type=float | str),
    PlainSerializer(lambda number: str(number) if isinstance(number, complex) else number),
]


class Source(Section):
    """At most one of the first seven fields. With none: uniform in [-1, 1), or integers from 0 to 9."""

    uniform: tuple[float, float] | None = Field(None, description="[low, high), then rounded to the format.")
    normal: tuple[float, float] | None = Field(None, description="[mean, deviation]; a sum of twelve uniforms.")
    integers: tuple[int, int] | None = Field(None, description="[lowest, highest].")
    choice: list[float] | None = Field(None, min_length=1, description="Each element is one of these.")
    constant: Number | None = None
    values: list[Any] | None = Field(None, description="Every element, as nested lists.")
    file: CaseFile | None = Field(None, description="A tensor file, relative to the case file.")
    tensor: str = Field("", description="The tensor's name, if the file holds several.")
    transposed: bool = Field(False, description="The file holds the transpose, such as an n x k weight.")
    seed: int | None = Field(None, ge=0, lt=2**31, description="By default 1 for a, 2 for b, 3 for c, and so on.")
    generator: Literal["pcg64", "glibc"] = Field("pcg64", description="`glibc` draws what C's rand() does.")
    skip: Count = Field(0, description="Draws to pass over first.")
    _unpacking: Unpacking | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if len(given := self._kinds()) > 1:
            raise ValueError(f"give one of {', '.join(KINDS)}, not both {given[0]} and {given[1]}")
        if any(low > high for low, high in filter(None, (self.uniform, self.integers))):
            raise ValueError("give the lower bound first")
        if self.integers and max(map(abs, self.integers)) > 2**52:
            raise ValueError("integers must lie within 2^52 of zero")
        if self.normal and self.generator == "glibc":
            raise ValueError("`normal` needs the pcg64 generator")
        if (self.tensor or self.transposed) and self.file is None:
            raise ValueError("`tensor` and `transposed` need `file`")
        return self

    def _kinds(self) -> list[Kind]:
        return [kind for kind in KINDS if getattr(self, kind) is not None]

    @property
    def has_values(self) -> bool:
        return bool(self._kinds())

    def unpacked_from(self, file: SpelledPath, operand: str, how: Unpacking) -> Self:
        source = self.model_copy(update={"file": file, "tensor": operand})
        source._unpacking = how
        return source

    def recipe(self, name: str, dtype: str, shapes: set[tuple[int, ...]]) -> Recipe:
        """For that operand. Raises ValueError unless it can give every one of `shapes` in that format."""
        if self.file is not None:
            recipe, array = self._stored(dtype)
            self._require_shape(self.file.name, array.mT.shape if recipe.transposed else array.shape, shapes)
            return replace(recipe, file=self.file.spelling, sha256=bytes_sha256(array))
        kind, given = next(((kind, getattr(self, kind)) for kind in self._kinds()), _usual_values(name, dtype))
        in_parts = FORMATS[dtype].kind == "c" and kind in ("constant", "values")
        numbers = _numbers(given, np.complex128 if in_parts else np.float64)
        if kind == "values":
            self._require_shape("`values`", numbers.shape, shapes)
        numbers = interleaved(numbers.reshape(-1)) if in_parts else numbers.reshape(-1)
        _require_range(numbers, kind, dtype)
        seed = OPERAND_NAMES.index(name) + 1 if self.seed is None else self.seed
        return Recipe(kind, tuple(numbers.tolist()), seed, self.generator, self.skip)

    def _stored(self, dtype: str | None) -> tuple[Recipe, Array]:
        """The tensor as its file has it, and a recipe that names the file by its whole path."""
        recipe = Recipe("file", file=str(self.file), tensor=self.tensor, unpacking=self._unpacking)
        array = read_stored(Path(), recipe, dtype)
        return replace(recipe, transposed=self.transposed and array.ndim > 1), array

    def _fits(self, shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
        return shape == wanted

    def _require_shape(self, what: str, shape: tuple[int, ...], wanted: set[tuple[int, ...]]) -> None:
        other = min((each for each in wanted if not self._fits(shape, each)), default=None)
        if other is not None:
            hint = "; if it is stored n x k, add `transposed: true`" if other[::-1] == shape and self.file else ""
            raise ValueError(f"{what} has shape {list(shape)}, but the problem needs {list(other)}{hint}")


class Matrix(Source):
    layout: Literal["row", "column"] = Field("row", description="A linear layer's weight is a `column` b.")
    stride: Count | None = Field(None, description="The leading dimension, for a view of a wider buffer.")
    offset: Count = Field(0, description="Elements of the buffer before the first one.")

    @property
    def storage(self) -> Storage:
        return Storage(self.layout, self.stride, self.offset)


class ExtraSource(Source):
    """An operand beside `a` and `b`. A factor that names no values is uniform in [0.5, 2)."""

    dtype: Format | None = Field(None, description="By default the file's; the output's for c and bias; else fp32.")
    per: Per | None = Field(None, description="What it has one value for, unless that is as usual or a file shows it.")
    stacked: bool | None = Field(None, description="Whether each batch or group has values of its own.")

    def added_to(self, problem: Problem, name: str) -> Problem:
        """The problem with this operand. What the case does not say of its form is taken from its values."""
        stated = self.model_dump(include={"dtype", "per", "stacked"}, exclude_none=True)
        if self.file is not None:
            recipe, array = self._stored(self.dtype)
            stated["dtype"] = name_of(array.dtype)
            problem = self._shaped(problem, name, stated, array.mT.shape if recipe.transposed else array.shape)
        elif self.values is not None:
            problem = self._shaped(problem, name, stated, _numbers(self.values, np.complex128).shape)
        else:
            problem = problem.with_extra(name, **stated)
        like = OPERANDS[name].shaped_like
        if problem.extras[name].per == "block" and f"block_{like}" not in problem.settings():
            fix = f"give `block_{like}` in `problem`" if like in SIDES else "only a and b have blocks"
            raise ValueError(f"`per: block` has no block; {fix}")
        if problem.extras[name].stacked and not _can_be_stacked(problem, like):
            raise ValueError(f"`stacked` needs groups, or batches that each have their own {like}")
        return problem

    def _shaped(self, problem: Problem, name: str, stated: dict[str, Any], shape: tuple[int, ...]) -> Problem:
        """The first form that has that shape, beginning with the usual one."""
        like = OPERANDS[name].shaped_like
        forms = [{}, *({"per": per, "stacked": len(shape) == 3} for per in get_args(Per))]
        for form in forms:
            candidate = problem.with_extra(name, **form | stated)
            has_its_block = candidate.extras[name].per != "block" or f"block_{like}" in problem.settings()
            if has_its_block and self._fits(shape, candidate.shape_of(name)):
                return candidate
        if like in SIDES and f"block_{like}" not in problem.settings() and len(shape) > 1:
            shapes = {side: problem.shape_of(side) for side in SIDES} | {name: shape}
            operands = Operands.of({key: np.broadcast_to(0, each) for key, each in shapes.items()})
            sizes = zip(block_of(operands, like), shape[-2:], shapes[like][-2:], strict=True)
            block: Any = tuple(extent if count == 1 else size for size, count, extent in sizes)
            return self._shaped(replace(problem, **{f"block_{like}": block}), name, stated, shape)
        return problem.with_extra(name, **stated)  # `recipe` will say that it does not fit

    def _fits(self, shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
        """A row or a column may be stored as a vector, and one number in any shape."""
        is_vector = len(shape) == 1 and len(wanted) == 2 and 1 in wanted and math.prod(wanted) == shape[0]
        return shape == wanted or is_vector or math.prod(shape) == math.prod(wanted) == 1


def _can_be_stacked(problem: Problem, like: str) -> bool:
    return problem.groups_cut is not None or (problem.batch is not None and not (like == "b" and problem.shared_b))


def _usual_values(name: str, dtype: str) -> tuple[Kind, Any]:
    if is_integer(FORMATS[dtype]):
        return "integers", (OPERANDS[name].neutral or 0, min(9, _range(dtype)[1]))
    return "uniform", (0.5, 2) if OPERANDS[name].neutral == 1 else (-1, 1)


def _numbers(given: Any, kind: type[np.number]) -> Array:
    try:
        return np.array(given, kind)
    except (ValueError, TypeError):
        raise ValueError("the values must be numbers that the format holds, in rows of equal length") from None


def _range(dtype: str) -> tuple[float, float]:
    info: Any = ml_dtypes.iinfo if is_integer(FORMATS[dtype]) else ml_dtypes.finfo
    limits = info(FORMATS[dtype])
    return float(limits.min), float(limits.max)


def _require_range(numbers: Array, kind: Kind, dtype: str) -> None:
    lowest, highest = _range(dtype)
    if kind == "normal":
        numbers = numbers[0] + np.array([-6, 6]) * numbers[1]
    for number in numbers.tolist():
        if (is_integer(FORMATS[dtype]) or math.isfinite(number)) and not lowest <= number <= highest:
            raise OutOfRange(f"{number:g} is outside {dtype}, which holds {lowest:g} to {highest:g}")
