"""The operands of each job, made once and shared by the jobs that need them."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from gemmrepro.core import hashing
from gemmrepro.core.formats import FORMATS, Array
from gemmrepro.core.generators import Recipe, Sparsity, generate
from gemmrepro.errors import InputError
from gemmrepro.judge.operation import Operation
from gemmrepro.pipeline.runner.jobs import Implementation, Point, Series
from gemmrepro.pipeline.runner.tensor_files import read_stored
from gemmrepro.products.call import Problem
from gemmrepro.products.operands import OPERAND_NAMES, Operands, shaped_like
from gemmrepro.products.operation import PRODUCT

T = TypeVar("T")


class Tensor:
    """An array, and what is derived from it, each made on first use."""

    def __init__(self, make: Callable[[], Array]) -> None:
        self._make = make
        self._derived: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    @classmethod
    def of(cls, array: Array) -> "Tensor":
        return cls(lambda: array)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if key not in self._derived:
                self._derived[key] = make()
            made: T = self._derived[key]
            return made

    @property
    def array(self) -> Array:
        return self.once("array", self._make)

    @property
    def identity(self) -> str:
        return self.once("identity", lambda: hashing.identity(self.array))


class Tensors(dict[str, Tensor]):
    """The values of one call, by name. Each is made when it is first needed, since most outputs are known by a hash."""

    def __init__(self, operation: Operation[Problem], problem: Problem, tensors: Mapping[str, Tensor]) -> None:
        super().__init__({name: Tensor.of(array) for name, array in problem.spelled_out().items()} | dict(tensors))
        self.operation, self.problem = operation, problem

    @classmethod
    def of(cls, problem: Problem, arrays: Mapping[str, Array]) -> "Tensors":
        return cls(PRODUCT, problem, {name: Tensor.of(array) for name, array in arrays.items()})

    def call(self) -> Problem:
        return self.problem.with_values({name: tensor.array for name, tensor in self.items()})

    def operands(self) -> Operands:
        return self.call().operands()

    def replay(self, plan: str) -> Array:
        return self.operation.replay(self.call(), plan)

    def sha256(self) -> str:
        identities = {name: tensor.identity for name, tensor in self.items()}
        return hashing.inputs_sha256(identities, self.problem.settings())


class Inputs:
    """Safe to share among threads. A sweep over m makes its `b` once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._alive: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()
        self._recent: deque[Tensor] = deque(maxlen=2 * len(OPERAND_NAMES))
        self._lock = threading.Lock()

    def of(self, series: Series, point: Point, implementation: Implementation | None = None) -> Tensors:
        problem, resized = series.problem_at(point), series.problem_at(point, implementation)
        tensors = Tensors(series.operation, resized, {})
        for name, recipe in series.recipes.items():
            sparsity = point.axes.get("sparsity", 0) if name == "a" else 0
            tensors[name] = self._tensor(name, recipe, sparsity, problem, resized)
        return tensors

    def _tensor(self, name: str, recipe: Recipe, sparsity: Sparsity, at: Problem, to: Problem) -> Tensor:
        shape, wanted, dtype = at.shape_of(name), to.shape_of(name), at.format_of(name)
        key = (name, recipe, shape, dtype, sparsity)
        whole = self._shared(key, lambda: self._make(name, recipe, shape, dtype, sparsity))
        return whole if wanted == shape else self._shared((key, wanted), lambda: _resized(whole.array, wanted))

    def _shared(self, key: Hashable, make: Callable[[], Array]) -> Tensor:
        with self._lock:
            tensor = self._alive.setdefault(key, Tensor(make))
            self._recent.append(tensor)
            return tensor

    def _make(self, name: str, recipe: Recipe, shape: tuple[int, ...], dtype: str, sparsity: Sparsity) -> Array:
        if recipe.kind == "file":
            array = read_stored(self._folder, recipe, dtype)
            if hashing.bytes_sha256(array) != recipe.sha256:
                raise InputError(f"{recipe.file}: `{name}` is no longer the tensor that the jobs were made from")
            return (array.mT if recipe.transposed else array).reshape(shape)
        if is_drawn_transposed(name, shape) and recipe.kind != "values":
            return generate(recipe, (*shape[:-2], shape[-1], shape[-2]), FORMATS[dtype]).mT
        return generate(recipe, shape, FORMATS[dtype], sparsity)


def is_drawn_transposed(name: str, shape: tuple[int, ...]) -> bool:
    """`b` and what goes with it are drawn as an n x k weight, so that a wider `b` extends a narrower one."""
    return shaped_like(name) == "b" and len(shape) > 1


def _resized(array: Array, shape: tuple[int, ...]) -> Array:
    shared = tuple(slice(min(sizes)) for sizes in zip(array.shape, shape, strict=True))
    resized = np.zeros_like(array, shape=shape)
    resized[shared] = array[shared]
    return resized
