"""The inputs of probes, on which rounding is impossible.

Every term is -1, 0 or 1 times a power of two, and `b` stands for zero outside a window of k so short that the
narrowest format in the call holds each whole number up to its length. Any partial sum, in any order and at any
precision on offer, is then exact. A hunt's inputs keep a random few of the terms in one call; windows cover them all.
"""

import math
from dataclasses import replace

import numpy as np

from gemmrepro.experiments.subjects import Subject, Workers
from gemmrepro.hunting.expected import expected_output
from gemmrepro.operation.activations import ACTIVATIONS
from gemmrepro.operation.blocks import per_line
from gemmrepro.operation.floats import limits
from gemmrepro.operation.formats import FORMATS, Array, is_integer
from gemmrepro.operation.generators import Recipe, generate
from gemmrepro.operation.operands import OPERAND_NAMES, OPERANDS, SIDES, Operands, Side, companions
from gemmrepro.operation.problem import GROUP_ENDS, Problem
from gemmrepro.runner.inputs import Tensor, Tensors

Window = tuple[int, int]  # the first k, and the one after the last

MOST_WINDOWS = 256
# Tensor cores keep 14 bits of an fp8 sum, some paths pass through fp16, and the GPU's quick tanh is good to 11 bits.
_SHORT_BITS = 11
_ACTIVATION_ULPS = 4  # the room that is left for an activation that rounds
_SPARSE_BACKENDS = ("cusparse", "tiled-sparse")


class Inexact(Exception):
    """The problem's formats cannot hold such inputs."""


class ProbeInputs:
    """Of the subject's own shape, layout and sparsity, since those choose the kernel and its path.

    By default every term is 1, and each scale, zero point and shift is the same throughout. `signs` mixes the
    terms, `addends` makes `c` and `bias` other than zero, and `scales` makes the other tensors vary.
    """

    def __init__(
        self, workers: Workers, subject: Subject, *, signs: bool = False, addends: bool = False, scales: bool = False
    ) -> None:
        self.problem = problem = _with_exact_numbers(subject.problem)
        self._is_plain = not (signs or scales)
        self._real = np.complex64 if problem.is_complex else np.float32
        arrays = {name: self._drawn(name, _values(name, addends, scales)) for name in problem.extras}
        self._fixed = Tensors.of(problem, arrays)
        self._stood_for: dict[str, Array] = {}  # what a and b stand for, once they are dequantised
        self._stored_zeros: dict[str, Array] = {}  # what is stored where they stand for zero
        unsigned = any(FORMATS[problem.format_of(side)].name.startswith("uint") for side in SIDES)
        unsigned = unsigned or FORMATS[problem.out_dtype].name.startswith("uint")
        for side in SIDES:
            terms = self._drawn(side, ((0, 1) if unsigned else (-1, 1)) if signs else (1,), self._real)
            if side == "a" and (subject.point.axes.get("sparsity") or subject.job.backend in _SPARSE_BACKENDS):
                terms[workers.inputs.of(subject.series, subject.point, subject.job)["a"].array == 0] = 0
            zero, scale, shift = (self._spread(f"{kind}_{side}", side) for kind in ("zero", "scale", "shift"))
            self._stood_for[side] = terms * scale
            self._stored_zeros[side] = self._stored(side, zero - shift / scale)
            self._fixed[side] = Tensor.of(self._stored(side, terms + zero - shift / scale))

    def windows(self) -> list[Window]:
        """They cover all of k, unless that takes more than MOST_WINDOWS."""
        k, width = self.problem.k, self._longest()
        numbers = {(k - 1) // width * i // (MOST_WINDOWS - 1) for i in range(MOST_WINDOWS if k else 0)}
        return [(number * width, min((number + 1) * width, k)) for number in sorted(numbers)]

    def within(self, window: Window) -> tuple[Tensors, Array]:
        """The operands, and the only right output."""
        ks, whole = slice(*window), self._fixed["b"].array
        b = np.broadcast_to(self._stored_zeros["b"], whole.shape).copy()
        b[..., ks, :] = whole[..., ks, :]
        others = self._fixed.keys() - {*SIDES, *companions("a"), *companions("b")}
        plain = {name: self._fixed[name].array for name in others}
        plain |= {"a": self._stood_for["a"][..., ks], "b": self._stood_for["b"][..., ks, :]}
        if self.problem.groups_cut == "k":
            plain[GROUP_ENDS] = plain[GROUP_ENDS].clip(*window) - window[0]
        expected = expected_output(Operands.of(plain | {"activation": self.problem.activation}))
        return Tensors(self._fixed | {"b": Tensor.of(b)}, self._fixed.settings), expected

    def read(self, out: Array, expected: Array) -> Array:
        """An output in a wide format. What an activation that rounds has left near the right value is taken as that."""
        got = out.astype(np.complex128 if self.problem.is_complex else np.float64)
        if not self._activation_rounds:
            return got
        room = _ACTIVATION_ULPS * 2.0 ** -self._bits() * np.maximum(np.abs(expected), 1)
        return np.where(np.abs(got - expected) <= room, expected, got)

    @property
    def _activation_rounds(self) -> bool:
        return self.problem.activation is not None and not ACTIVATIONS[self.problem.activation].exact

    def _drawn(self, name: str, values: tuple[int, ...], dtype: type[np.number] | None = None) -> Array:
        shape, stored = self.problem.shape_of(name), np.dtype(dtype or FORMATS[self.problem.format_of(name)])
        if len(values) == 1:
            return np.full(shape, values[0], stored)
        if FORMATS[self.problem.format_of(name)].kind != "c" and stored.kind == "c":
            stored = np.dtype(np.float32)
        return generate(Recipe("choice", values, OPERAND_NAMES.index(name)), shape, stored)

    def _spread(self, companion: str, side: Side) -> Array:
        """So that it broadcasts to its matrix."""
        if companion not in self._fixed:
            return np.array(OPERANDS[companion].neutral, np.float32)
        values = self._fixed[companion].array.astype(np.float32)
        block = self.problem.settings().get(f"block_{side}", (1, 1))
        for axis in (-2, -1):
            values = per_line(values, axis, block[axis], self.problem.shape_of(side)[axis])
        return values

    def _stored(self, side: Side, values: Array) -> Array:
        dtype, shape = self.problem.format_of(side), self.problem.shape_of(side)
        stored = values.astype(FORMATS[dtype])
        holds = stored.dtype.kind == "c" or np.array_equal(stored.astype(np.float32), values)
        if not holds or np.broadcast_shapes(stored.shape, shape) != shape:
            raise Inexact(f"`{side}` cannot hold the terms of a probe in {dtype}, with these zero points and shifts")
        return stored

    def _bits(self) -> int:
        """The significant bits of the narrowest format that a sum may pass through."""
        out = "fp32" if self.problem.is_complex else self.problem.out_dtype
        is_short = FORMATS[self.problem.dtype].itemsize == 1 and not is_integer(FORMATS[self.problem.dtype])
        return min(limits(out).fraction + 1, _SHORT_BITS if is_short or self._activation_rounds else 24)

    def _longest(self) -> int:
        problem, out = self.problem, FORMATS[self.problem.out_dtype]
        factors = [name for name, row in OPERANDS.items() if row.neutral == 1 and name != "beta" and problem.has(name)]
        gain = 2 ** len(factors)  # each is 2 at most
        if is_integer(out):
            return max(1, min((2 ** (8 * out.itemsize - 1) - 1) // gain, 2**24))
        longest = 2 ** self._bits()
        if not self._is_plain:
            # Scales that vary along k make one term up to four times another, and complex parts add two at a time.
            longest //= 16 if problem.is_complex else 2 ** len(problem.extras.keys() & {"scale_a", "scale_b"})
        if self._activation_rounds:
            longest //= 4 * _ACTIVATION_ULPS  # so that one lost term lies well outside the room
        if problem.is_gated and problem.out_dtype != "fp64":
            longest = min(longest, int(math.sqrt(limits(problem.out_dtype).largest)) // gain)  # it squares the sum
        return max(1, longest)


def _with_exact_numbers(problem: Problem) -> Problem:
    """Each number stays in the call, but as one that cannot make it round."""
    numbers = {}
    for name, value in problem.numbers.items():
        if OPERANDS[name].neutral == 1:
            numbers[name] = value if value == 1 or (value == 0 and OPERANDS[name].shaped_like not in SIDES) else 2.0
        elif name.startswith("shift"):
            numbers[name] = -2.0
        else:
            numbers[name] = value if value % 1 == 0 else 1.0  # a kernel may take only its usual zero point, such as 8
    return replace(problem, numbers=numbers)


def _values(name: str, addends: bool, scales: bool) -> tuple[int, ...]:
    """What the elements of a tensor beside a and b are drawn from. A shift is a multiple of every scale."""
    if not OPERANDS[name].is_number:
        return (1, 2) if addends else (0,)
    if OPERANDS[name].neutral == 1:
        return (1, 2) if scales else (1,)
    if name.startswith("shift"):
        return (0, -2) if scales else (0,)
    return (0, 1) if scales else (1,)
