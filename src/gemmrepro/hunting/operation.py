"""What the search needs to know of an operation, beyond what the judge's `Operation` gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from random import Random
from typing import Any

from gemmrepro.core.call import Call
from gemmrepro.core.formats import Array
from gemmrepro.hunting.layouts import Placement, placement
from gemmrepro.hunting.oracle import Allow, Assessment, assess
from gemmrepro.hunting.quantities import Quantity
from gemmrepro.hunting.space import SearchPoint, Space
from gemmrepro.judge.judgement import Judgement
from gemmrepro.judge.operation import Operation


class HuntedOperation(ABC):
    """An operation, with the calls of it that the user asked to have searched."""

    operation: Operation[Any]
    space: Space
    shape_axes: tuple[str, ...]  # those of the space's axes that every call has, and that a fault's shape lists
    tensor_axes: tuple[tuple[str, ...], ...]  # of its main tensors. A kernel may keep state by their shapes
    data_choices: tuple[str, ...]  # the choices that change only the values of the inputs
    stride_choices: tuple[str, ...] = ()  # those that a rule may compare with the first call of the same shape
    memory = 0  # the bytes that a tensor with a huge stride may span

    def shape(self, point: SearchPoint) -> tuple[int, ...]:
        return tuple(point[axis] for axis in self.shape_axes)

    def as_typed(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """With our own names for formats, since the text of torch's or NumPy's cannot be pasted."""
        space, typed = self.space, dict(keywords)
        for name in space.choices.keys() & {"dtype", "dtype_b", "out_dtype"}:
            typed[name] = list(space.choices[name]) if name in space.varied else space.plainest[name]
        return typed

    def fault_shape(self, point: SearchPoint) -> tuple[int, ...] | dict[str, int]:
        """As the user is given it."""
        return self.shape(point)

    @property
    def pattern_axes(self) -> tuple[str, ...]:
        """Those along which an output needs room for the judge to see a pattern in its error."""
        return self.shape_axes

    # ---- Points

    @abstractmethod
    def draw(self, random: Random) -> SearchPoint:
        """One with exact inputs, aimed at the places where kernels go wrong."""

    def draw_thoroughly(self, random: Random) -> SearchPoint:
        """The same, for a search that has time for few shapes."""
        return self.draw(random)

    @abstractmethod
    def draw_ordinary(self, random: Random, turn: int, is_small: bool) -> SearchPoint:
        """One with ordinary data. `turn` counts those, and `is_small` asks for one that is quick to judge."""

    def revisits(self, random: Random, point: SearchPoint, has_time: Callable[[], bool]) -> Iterator[SearchPoint]:
        """Further calls of the same shape. `has_time` holds until they have taken as long as the first one did."""
        return iter(())

    def is_ordinary(self, point: SearchPoint) -> bool:
        """Whether its data would show lost precision."""
        return not point.exact

    @abstractmethod
    def on_ordinary_data(self, point: SearchPoint) -> SearchPoint:
        """The point with ordinary data, and an output that is large enough for the judge's statistics."""

    @abstractmethod
    def on_exact_data(self, point: SearchPoint) -> list[SearchPoint]:
        """The point with each kind of exact inputs."""

    @abstractmethod
    def normalised(self, point: SearchPoint) -> SearchPoint:
        """With the plainest value for each choice that has no effect, so that no rule can lean on it."""

    @abstractmethod
    def admits(self, point: SearchPoint) -> bool:
        """Whether its values go together, and its tensors fit in memory. Other calls are never made."""

    def why_void(self, point: SearchPoint) -> str:
        """Why a call that is admitted has no right output after all, and so is not made. Finding out may take time."""
        return ""

    @abstractmethod
    def work(self, point: SearchPoint) -> int:
        """What it takes to make its inputs and check its output, counted in elements."""

    @abstractmethod
    def is_weak(self, point: SearchPoint) -> bool:
        """Whether it is so small that a fault could well go unseen."""

    # ---- The call at a point, and the oracle

    @abstractmethod
    def call(self, point: SearchPoint) -> Call:
        """With its values. They are made on the CPU, and so are the same for every device."""

    @abstractmethod
    def allowed(self, point: SearchPoint) -> Allow:
        """The narrow steps that the kernel may take."""

    @abstractmethod
    def tensors(self, point: SearchPoint) -> dict[str, Array]:
        """All that a function in this process is given: the call's values, and any output to fill."""

    @abstractmethod
    def is_writable(self, point: SearchPoint, tensor: str) -> bool:
        """Whether a kernel may write into that one of `tensors`."""

    def placement(self, point: SearchPoint, tensor: str, shape: tuple[int, ...], itemsize: int) -> Placement:
        """Of one of `tensors`."""
        return placement(point, tensor, shape, itemsize)

    def out_shapes(self, point: SearchPoint) -> dict[str, tuple[int, ...]]:
        """Of each tensor that such a function returns, by name."""
        return {"out": self.call(point).out_shape}

    def joined(self, point: SearchPoint, outputs: Sequence[Array]) -> Array:
        """Those tensors as the one array that `assess` takes."""
        return outputs[0]

    @abstractmethod
    def placements(self, point: SearchPoint) -> dict[str, Placement]:
        """Of the main inputs, whose strides and alignment may choose a kernel."""

    def assess(self, point: SearchPoint, out: Array, *, explain: bool = False) -> Assessment:
        """With `explain` it takes its time, and gives the judgement and the cause of an output that is wrong."""
        return assess(self.operation, self.call(point), out, self.allowed(point), explain=explain)

    @abstractmethod
    def symptom(self, judgement: Judgement) -> str:
        """A code that the wrong outputs of one mistake share. Empty if the judge saw no pattern."""

    # ---- What a rule can name

    @abstractmethod
    def quantities_of(self, point: SearchPoint, facts: Mapping[str, int]) -> dict[str, Any]:
        """A number or a text for each name. `facts` are a runner's, and are empty for a call that has not run."""

    @abstractmethod
    def quantity(self, name: str) -> Quantity: ...
