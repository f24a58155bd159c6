"""A reference function, as the search sees it.

Every output goes to the judge. So the search keeps no ordinary data apart, and the kind of data in each tensor is one
more choice of a point, which shrinks and which a rule can name.
"""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from random import Random
from typing import Any

import numpy as np
import torch

from gemmrepro.core.call import Sizes
from gemmrepro.core.formats import FORMATS, Array, name_of
from gemmrepro.core.pytorch import to_array, to_tensor
from gemmrepro.hunting.layouts import GAPS, Placement, placement
from gemmrepro.hunting.operation import HuntedOperation
from gemmrepro.hunting.oracle import Allow, Assessment, assessment_of
from gemmrepro.hunting.quantities import Quantity, fact_quantity, fact_values
from gemmrepro.hunting.reference import meaning
from gemmrepro.hunting.reference.arguments import Arguments, NamedAxes
from gemmrepro.hunting.reference.draws import THOROUGH, Draws
from gemmrepro.hunting.reference.keywords import UPSTREAM, read_space, read_writable
from gemmrepro.hunting.reference.quantities import Quantities
from gemmrepro.hunting.reference.runs import ReferenceRuns, upstream_of
from gemmrepro.hunting.space import SearchPoint
from gemmrepro.judge.judgement import Judgement
from gemmrepro.judge.passing import decide
from gemmrepro.references.call import ReferenceCall, Slot
from gemmrepro.references.inputs import ORDINARY, ZEROS
from gemmrepro.references.operation import ReferenceOperation
from gemmrepro.references.outputs import Named
from gemmrepro.references.verdict import judge

_MOST_ELEMENTS = 2**31  # that the reference's operators go through
# The work of judging one of those. The judge plays the reference about ten times, in fp64.
_WORK_ON_A_CPU, _WORK_ELSEWHERE = 2, 1 / 8
_FEW_ELEMENTS = 16  # in the largest input. With fewer, a mistake often has nothing to show in
_UPSTREAM_OF = "the gradient of "  # and an output's name, which names its upstream gradient among the tensors
_REPEATED = "It returned, bit for bit, the output of an earlier call that had other inputs."


class HuntedReference(HuntedOperation):
    def __init__(
        self,
        reference: Callable[..., Any],
        keywords: Mapping[str, Any],
        allow: Sequence[str] | None = None,
        device: Any = "cpu",
        arguments: Arguments | None = None,
    ) -> None:
        """`keywords` are as `gemmrepro.hunt` takes them. The reference is run and judged on `device`."""
        keywords = {name: value for name, value in keywords.items() if value is not None}
        self.reference, self._allow, self._device = reference, allow, torch.device(device)
        self.operation = ReferenceOperation(reference, str(device))
        self.arguments = arguments = arguments or NamedAxes(reference, keywords)
        self.space = space = read_space(keywords, arguments.sizes, arguments.ranks, arguments.kinds)
        self.gradients: bool = keywords.get("gradients", False)
        self.shape_axes = tuple(space.sizes)
        by_tensor = [[axis for each in shape for axis in each.axes] for shape in arguments.shapes.values()]
        self.tensor_axes = tuple(
            dict.fromkeys(tuple(axes) for axes in by_tensor if 0 < len(set(axes)) < len(space.sizes))
        )
        self.data_choices = ("nan_around", *(f"data_{name}" for name in arguments.kinds))
        laid_out = [f"{kind}_{name}" for kind in ("layout", "padding") for name in (*arguments.ranks, UPSTREAM)]
        self.stride_choices = tuple(name for name in laid_out if name in space.varied)
        self._writable = read_writable(keywords, arguments.ranks)
        self._runs = ReferenceRuns(reference, arguments, space, self.gradients, self._device)
        self.kernel_options = self._runs.kernel_options
        self._draws, self._quantities = Draws(self, arguments), Quantities(space, arguments)
        self._out_formats: dict[tuple[Any, ...], list[str]] = {}  # the kernel's, which need not be the reference's
        self._right_outputs: set[int] = set()  # as hashes

    def fault_shape(self, point: SearchPoint) -> Sizes:
        return self._sizes(point)

    @property
    def pattern_axes(self) -> tuple[str, ...]:
        inner = [axis for shape in self.arguments.shapes.values() for each in shape[-2:] for axis in each.axes]
        return tuple(dict.fromkeys(inner))

    # ---- Points

    def draw(self, random: Random) -> SearchPoint:
        return self._draws.draw(random)

    def draw_thoroughly(self, random: Random) -> SearchPoint:
        return self._draws.draw(random, THOROUGH)

    def draw_ordinary(self, random: Random, turn: int, is_small: bool) -> SearchPoint:
        return self.draw(random)

    def revisits(self, random: Random, point: SearchPoint, has_time: Callable[[], bool]) -> Iterator[SearchPoint]:
        return self._draws.revisits(random, point, has_time)

    def on_ordinary_data(self, point: SearchPoint) -> SearchPoint:
        return point.having(**{f"data_{name}": ORDINARY for name in self.arguments.kinds})

    def on_exact_data(self, point: SearchPoint) -> list[SearchPoint]:
        return []

    def is_ordinary(self, point: SearchPoint) -> bool:
        return point == self.on_ordinary_data(point)

    def normalised(self, point: SearchPoint) -> SearchPoint:
        """An argument that is written into needs memory for each of its elements."""
        layouts = [f"layout_{name}" for name in (*self._writable, *self._runs.first[1].written)]
        shared = [name for name in layouts if name in self.space.varied and point[name].startswith("broadcast")]
        return point.having(**{name: self.space.plainest[name] for name in shared}) if shared else point

    def admits(self, point: SearchPoint) -> bool:
        far = [name for name, kinds in self.arguments.kinds.items() if kinds[point[f"data_{name}"]].is_far]
        return len(far) < 2 and self._runs.growth.elements(point.values) <= self._most_elements

    @cached_property
    def _most_elements(self) -> float:
        """Where the user's sizes leave no smaller call, the limit gives way. Otherwise nothing would be searched."""
        return max(_MOST_ELEMENTS, self._runs.growth.elements(self._runs.first[0].values))

    def why_void(self, point: SearchPoint) -> str:
        return self._runs.why_void(point)

    def work(self, point: SearchPoint) -> int:
        each = _WORK_ON_A_CPU if self._device.type == "cpu" else _WORK_ELSEWHERE
        return int(each * self._runs.growth.elements(point.values) + self.arguments.elements(point.values))

    def is_weak(self, point: SearchPoint) -> bool:
        has_zeros = any(point[f"data_{name}"] == ZEROS for name in self.arguments.kinds)
        return has_zeros or max(map(math.prod, self._shapes(point).values()), default=_FEW_ELEMENTS) < _FEW_ELEMENTS

    # ---- The call at a point

    def allowed(self, point: SearchPoint) -> Allow:
        return self._allow

    def tensors(self, point: SearchPoint) -> dict[str, Array]:
        tensors = {name: value for name, value in self._runs.values(point).items() if isinstance(value, torch.Tensor)}
        tensors |= {_UPSTREAM_OF + name: value for name, value in self._runs.expected(point).upstream.items()}
        return {name: to_array(tensor) for name, tensor in tensors.items()}

    def is_writable(self, point: SearchPoint, tensor: str) -> bool:
        """Some kernels save memory by turning the upstream gradient into their own."""
        return tensor in (*self._writable, *self._runs.expected(point).written) or tensor.startswith(_UPSTREAM_OF)

    def placement(self, point: SearchPoint, tensor: str, shape: tuple[int, ...], itemsize: int) -> Placement:
        return placement(point, UPSTREAM if tensor.startswith(_UPSTREAM_OF) else tensor, shape, itemsize)

    def placements(self, point: SearchPoint) -> dict[str, Placement]:
        itemsize = FORMATS[point["dtype"]].itemsize
        return {name: placement(point, name, shape, itemsize) for name, shape in self._shapes(point).items()}

    def call(self, point: SearchPoint) -> ReferenceCall:
        expected, arrays = self._runs.expected(point), self.tensors(point)
        values = {name: array for name, array in arrays.items() if not name.startswith(_UPSTREAM_OF)}
        others = {name: value for name, value in self._runs.values(point).items() if name not in values}
        arguments = [self._laid_out(point, name, self._slot(point, name, array)) for name, array in values.items()]
        formats = self._out_formats.get(self._settings(point)) or [slot.format for slot in expected.outputs]
        outputs = [replace(slot, format=format) for slot, format in zip(expected.outputs, formats, strict=True)]
        outputs = [
            self._laid_out(point, UPSTREAM, slot) if slot.name in expected.upstream else slot for slot in outputs
        ]
        options = others | self._runs.options(point)
        return ReferenceCall(self._sizes(point), tuple(arguments), tuple(outputs), options, self.gradients).with_values(
            values
        )

    def call_kernel(self, kernel: Callable[..., Any], point: SearchPoint, tensors: Named) -> dict[str, Any]:
        """With the `tensors` of that point, wherever they lie."""
        given = {name: tensors.get(name, value) for name, value in self._runs.values(point).items()}
        names = [slot.name for slot in self._runs.expected(point).outputs]

        def upstream(output: torch.Tensor, place: int) -> torch.Tensor:
            """Another output than the reference's is reported as misshapen, so any gradient will do for it."""
            laid_out = tensors.get(_UPSTREAM_OF + names[place]) if place < len(names) else None
            return torch.zeros_like(output) if laid_out is None or laid_out.shape != output.shape else laid_out

        return self._runs.outputs_of(kernel, given, {name: point[name] for name in self.kernel_options}, upstream)

    def out_shapes(self, point: SearchPoint) -> dict[str, tuple[int, ...]]:
        return {slot.name: tuple(map(int, slot.axes)) for slot in self._runs.expected(point).outputs}

    def joined(self, point: SearchPoint, outputs: Sequence[Array]) -> Array:
        self._out_formats[self._settings(point)] = [name_of(each.dtype) for each in outputs]
        return self.call(point).join(list(outputs))

    # ---- The oracle

    def assess(self, point: SearchPoint, out: Array, *, explain: bool = False) -> Assessment:
        actual = {name: to_tensor(array).to(self._device) for name, array in self.call(point).split(out).items()}
        args, kwargs = self.arguments.split(self._runs.copies(self._runs.values(point)))
        judgement = judge(
            actual,
            self.reference,
            args,
            kwargs | self._runs.options(point),
            gradients=self.gradients,
            allow=self.allowed(point),
            explain=explain,
            upstream=partial(upstream_of, point),
        )
        assessment, fingerprint = assessment_of(judgement), zlib.crc32(out.tobytes())
        if assessment.decision == "pass":
            if out.any():
                self._right_outputs.add(fingerprint)
            return assessment
        has_repeats = any(str(point[name]).startswith("broadcast") for name in self.stride_choices)
        is_extreme = has_repeats or not self.is_ordinary(point)
        if is_extreme and (not meaning.is_loud(judgement) or self._runs.excuses(point, actual)):
            return Assessment("undecided", cause="the data was too extreme to judge by", is_void=True)
        if out.size >= _FEW_ELEMENTS and fingerprint in self._right_outputs:
            assessment = replace(assessment, cause=f"{_REPEATED} {assessment.cause}")
        # The reference gave no NaN, and no chance of the statistics makes one.
        return replace(assessment, is_proof=judgement.verdict == "defect" and bool(np.isnan(out).any()))

    def symptom(self, judgement: Judgement) -> str:
        """The judge's causes vary too much with the data to tell mistakes apart. The pass that is wrong does not."""
        wrong = [each.name for each in judgement.outputs if decide(each.verdict, each.permitted) == "fail"]
        return "backward" if wrong and all(name.endswith(".grad") for name in wrong) else "forward"

    # ---- What a rule can name

    def quantities_of(self, point: SearchPoint, facts: Mapping[str, Any]) -> dict[str, Any]:
        return self._quantities.of(point, self.placements(point)) | fact_values(facts)

    def quantity(self, name: str) -> Quantity:
        return self._quantities.named.get(name) or fact_quantity(name)

    # ---- Describing a point

    def _sizes(self, point: SearchPoint) -> Sizes:
        return {axis: point[axis] for axis in self.space.sizes}

    def _shapes(self, point: SearchPoint) -> dict[str, tuple[int, ...]]:
        return {name: tuple(each.size(point.values) for each in shape) for name, shape in self.arguments.shapes.items()}

    def _settings(self, point: SearchPoint) -> tuple[Any, ...]:
        return tuple(point[name] for name in ("dtype", *self.space.options))

    def _slot(self, point: SearchPoint, name: str, array: Array) -> Slot:
        """A dimension that is no single axis is given by its size."""
        axes: Sequence[str | int] = array.shape
        if self._shapes(point).get(name) == array.shape:
            axes = [x.word if x.word in self.space.sizes else x.size(point.values) for x in self.arguments.shapes[name]]
        return Slot(name, tuple(axes), name_of(array.dtype), keyword=name not in self.arguments.positional)

    def _laid_out(self, point: SearchPoint, tensor: str, slot: Slot) -> Slot:
        if point.get(f"layout_{tensor}", "row") == "row" and not any(point.get(f"{gap}_{tensor}") for gap in GAPS):
            return slot
        shape = tuple(point[axis] if isinstance(axis, str) else axis for axis in slot.axes)
        place = placement(point, tensor, shape, FORMATS[slot.format].itemsize)
        return replace(slot, strides=place.strides, offset=place.offset)
