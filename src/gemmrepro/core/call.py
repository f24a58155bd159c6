"""One call of an operation. Checks, hunts, captures, cases, workers and reproducers all describe a call with this."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, Literal, Self

from gemmrepro.core.formats import Array

Sizes = dict[str, int]  # by the name of the axis


@dataclass(frozen=True)
class Storage:
    """How a matrix lies in its buffer. `stride` is the leading dimension and `offset` the first element's place."""

    layout: Literal["row", "column"] = "row"
    stride: int | None = None
    offset: int = 0

    def strides(self, rows: int, columns: int) -> tuple[int, int, int]:
        """Elements from one batch, row and column to the next."""
        if self.layout == "row":
            leading = self.stride or columns
            return rows * leading, leading, 1
        leading = self.stride or rows
        return columns * leading, 1, leading


class Call(ABC):
    """The sizes of its named axes, and each tensor's shape, format and place in memory. It may also have their values.

    Each kind of operation has a frozen dataclass that derives from this one. The values are not among its fields, so
    they are neither stored nor compared with the description, and a call that is changed is left without them.
    """

    out_dtype: str
    values: Mapping[str, Array] = MappingProxyType({})  # of the input tensors, by name
    pruned: ClassVar[str] = ""  # the tensor that a case's `sparsity` sets zeros in

    def with_values(self, values: Mapping[str, Array]) -> Self:
        call = copy.copy(self)
        object.__setattr__(call, "values", dict(values))  # the dataclass is frozen
        return call

    @property
    @abstractmethod
    def sizes(self) -> Sizes:
        """In the order in which a shape is written."""

    @abstractmethod
    def at(self, axes: Mapping[str, Any]) -> Self:
        """At a point of a sweep, which gives some of its sizes, and may give a `sparsity`."""

    @property
    @abstractmethod
    def tensor_names(self) -> list[str]:
        """Of the inputs that a kernel gets as tensors."""

    @abstractmethod
    def shape_of(self, name: str) -> tuple[int, ...]: ...

    @abstractmethod
    def format_of(self, name: str) -> str: ...

    @abstractmethod
    def storage_of(self, name: str) -> Storage: ...

    @property
    @abstractmethod
    def out_shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """What the operation is told beside its tensors and numbers."""

    @property
    @abstractmethod
    def elements(self) -> int:
        """About how many its inputs and its output have together."""

    @property
    @abstractmethod
    def terms(self) -> int:
        """The multiply-adds that its exact value takes."""

    def spelled_out(self) -> dict[str, Array]:
        """The inputs whose values are a part of the description."""
        return {}

    def is_drawn_transposed(self, name: str) -> bool:
        """Whether a generator draws that tensor with its last two sizes the other way round."""
        return False

    @property
    def unwritten(self) -> tuple[slice, ...] | None:
        """The index of a part of the output that no kernel is meant to write."""
        return None
