"""What one search covers: an implementation, and the calls that it is meant to take."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gemmrepro.backends import Backend
from gemmrepro.cases.calls import problem_of_call, storage_in
from gemmrepro.cases.failures import fault_fields
from gemmrepro.cases.saving import describe_backend, save_product
from gemmrepro.cases.series import MAX_ELEMENTS
from gemmrepro.hunting.calls import SIZES, Call
from gemmrepro.hunting.inputs import operands_of
from gemmrepro.hunting.space import Space
from gemmrepro.operation.formats import FORMATS, Array, is_integer
from gemmrepro.operation.operands import OPERANDS, SIDES, Operands
from gemmrepro.operation.problem import Problem
from gemmrepro.runner.program import Program

_MOST_BYTES = 6 * 2**30 + 2**20  # of a matrix with its gaps: three lines of the least stride that is huge
HUGE_STRIDES = {"huge_strides": True, "memory": _MOST_BYTES}
_ZEROS = "percent_zeros"
_SCALAR_STEP = 1 / 16  # every format in which a library may take alpha or beta holds multiples of this


@dataclass(frozen=True)
class Target:
    name: str
    backend: Backend
    keywords: Mapping[str, Any]  # as `gemmrepro.hunt` takes them
    options: Mapping[str, list[Any]] = field(default_factory=dict)  # the backend's own, with the values to try
    # The rest changes the operands that the keywords give.
    formats: Mapping[str, str] = field(default_factory=dict)  # by operand; "a" stands for the format of `a`
    zero_points: Mapping[str, float] = field(default_factory=dict)  # by side: one that the kernel has built in
    shared_b: bool = False
    percent_zeros: tuple[int, ...] = ()  # of `a`

    @cached_property
    def space(self) -> Space:
        options = dict(self.options)
        if self.percent_zeros:
            options[_ZEROS] = list(self.percent_zeros)
        # A worker's gaps always hold NaN. Large values would be out of range for a library that may narrow its inputs.
        return Space.of({"nan_around": False, "large_values": False, "options": options, **self.keywords})

    @cached_property
    def plainest_call(self) -> Call:
        m, n, k = (self.space.sizes[name][0] for name in SIZES)
        return Call(m, n, k, self.space.plainest)

    @cached_property
    def program(self) -> Program:
        """It serves every call, so the keywords must not vary what a backend compiles in."""
        return self.backend.program(self.problem(self.plainest_call))

    def backend_for(self, call: Call) -> Backend:
        chosen = {name: call[name] for name in self.options}
        changed = {name: value for name, value in chosen.items() if value != getattr(self.backend, name)}
        return self.backend.model_copy(update=changed)

    def problem(self, call: Call) -> Problem:
        return problem_of_call(call, self.operands(call))

    def permitted(self, call: Call) -> list[str] | None:
        m, n, k = self.plainest_call.shape  # promises do not depend on sizes, and small operands are quick to make
        steps = self.backend_for(call).permitted(self.problem(call.having(m=m, n=n, k=k)))
        return None if steps is None else sorted(steps)

    def takes(self, call: Call) -> bool:
        """Whether a worker has room for it, and a case could hold it."""
        for side in SIDES:
            if call.get(f"huge_{side}"):
                storage, shape = storage_in(call, side), call.shape_of(side)
                elements = storage.offset + math.prod(shape[:-2]) * storage.strides(*shape[-2:])[0]
                if elements > min(MAX_ELEMENTS, _MOST_BYTES // FORMATS[call.format_of(side)].itemsize):
                    return False
        return True

    def operands(self, call: Call) -> Operands:
        operands = operands_of(call)
        tensors = operands.tensors()
        if percent := call.get(_ZEROS):
            dropped = np.random.default_rng([call.seed, 1]).integers(0, 100, tensors["a"].shape, np.uint8) < percent
            tensors["a"] = np.where(dropped, np.zeros((), tensors["a"].dtype), tensors["a"])
        if self.shared_b and call.get("batches"):
            tensors |= {name: x[0] for name, x in tensors.items() if OPERANDS[name].shaped_like == "b" and x.ndim == 3}
        for name in tensors.keys() & {"alpha", "beta"}:
            tensors[name] = _plain_scalar(tensors[name], call.format_of("out"))
        for side, zero in self.zero_points.items():
            tensors[side] = tensors[side].astype(np.float32) + zero
            tensors[f"zero_{side}"] = np.array(zero, np.float32)
        for name in tensors.keys() & self.formats.keys():
            dtype = FORMATS[call.format_of("a") if self.formats[name] == "a" else self.formats[name]]
            tensors[name] = tensors[name].astype(dtype)
        return operands.having(tensors)

    def save_case(self, path: Path, call: Call, kind: str) -> Path:
        """`kind` says how the call fails."""
        operands = self.operands(call)
        name = self.name.replace("+", "-")[:64]  # a control's name has a plus sign, which a case's cannot
        implementations = {name: describe_backend(self.backend_for(call), path.parent)}
        title = f"{name} fails at {' x '.join(map(str, call.shape))}"
        problem = problem_of_call(call, operands)
        return save_product(path, title, problem, operands, {}, implementations, fields=fault_fields(name, kind))


def _plain_scalar(scalar: Array, out_format: str) -> Array:
    """Rounded here, since a library that rounded it on the way in would seem to err."""
    step = 1 if is_integer(FORMATS[out_format]) else _SCALAR_STEP
    return np.array(round(float(scalar) / step) * step, np.float32)
