"""All that the search needs to know of the operation that a kernel computes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from random import Random
from typing import Any

from gemmrepro.hunting.calls import HuntCall
from gemmrepro.hunting.layouts import Placement
from gemmrepro.hunting.quantities import Quantity
from gemmrepro.hunting.space import Space
from gemmrepro.judge.judgement import Judgement
from gemmrepro.judge.passing import Decision
from gemmrepro.operation.formats import Array


@dataclass(frozen=True)
class Assessment:
    """What the oracle says of one output."""

    decision: Decision
    is_proof: bool = False  # the inputs cannot round, so other data need not bear a failure out
    needed_judge: bool = False  # which takes as long as a hundred calls
    judgement: Judgement | None = None
    cause: str = ""
    symptom: str = ""  # a code that the wrong outputs of one mistake share


class HuntedOperation(ABC):
    """An operation, with the calls of it that the user asked to have searched."""

    space: Space
    shape_axes: tuple[str, ...]  # those of the space's axes that every call has, and that a fault's shape lists
    tensor_axes: tuple[tuple[str, ...], ...]  # of its main tensors. A kernel may keep state by their shapes
    data_choices: tuple[str, ...]  # the choices that change only the values of the inputs
    writable: tuple[str, ...]  # the tensors that a kernel may write into

    def shape(self, call: HuntCall) -> tuple[int, ...]:
        return tuple(call[axis] for axis in self.shape_axes)

    # ---- Calls

    @abstractmethod
    def draw(self, random: Random) -> HuntCall:
        """A call on exact inputs, aimed at the places where kernels go wrong."""

    @abstractmethod
    def draw_ordinary(self, random: Random, turn: int, is_small: bool) -> HuntCall:
        """A call on ordinary data. `turn` counts such calls, and `is_small` asks for one that is quick to judge."""

    @abstractmethod
    def on_ordinary_data(self, call: HuntCall) -> HuntCall:
        """The call with ordinary data, and an output that is large enough for the judge's statistics."""

    @abstractmethod
    def on_exact_data(self, call: HuntCall) -> list[HuntCall]:
        """The call with each kind of exact inputs."""

    @abstractmethod
    def normalised(self, call: HuntCall) -> HuntCall:
        """With the plainest value for each choice that has no effect, so that no rule can lean on it."""

    @abstractmethod
    def admits(self, call: HuntCall) -> bool:
        """Whether its values go together, and its tensors fit in memory. Other calls are never made."""

    @abstractmethod
    def work(self, call: HuntCall) -> int:
        """What it takes to make its inputs and check its output, counted in elements."""

    @abstractmethod
    def is_weak(self, call: HuntCall) -> bool:
        """Whether it is so small that a fault could well go unseen."""

    # ---- Tensors and the oracle

    @abstractmethod
    def tensors(self, call: HuntCall) -> dict[str, Array]:
        """All that the kernel is given. They are made on the CPU, and so are the same for every device."""

    @abstractmethod
    def placements(self, call: HuntCall) -> dict[str, Placement]:
        """Of the main inputs, whose strides and alignment may choose a kernel."""

    @abstractmethod
    def output_shape(self, call: HuntCall) -> tuple[int, ...]: ...

    @abstractmethod
    def assess(self, call: HuntCall, out: Array, *, explain: bool = False) -> Assessment:
        """With `explain` it takes its time, and gives the judgement, cause and symptom of an output that is wrong."""

    # ---- What a rule can name

    @abstractmethod
    def quantities_of(self, call: HuntCall, facts: Mapping[str, int]) -> dict[str, Any]:
        """A number or a text for each name. `facts` are a runner's, and are empty for a call that has not run."""

    @abstractmethod
    def quantity(self, name: str) -> Quantity: ...
