"""The table of GPU architectures. A row says how its tensor cores add, and how to recognise it.

A step adds one block of products to the accumulator. The parameters are from MMA-Sim (arXiv 2511.10909) and from
Khattak and Mikaitis (doi 10.1145/3830409). native/step.h and native/rare_steps.h do the arithmetic.
"""

from enum import IntEnum
from typing import NamedTuple

FP8 = ("e4m3", "e5m2")
FP32_FRACTION = 23
# Stands for a fraction or a floor that cuts nothing.
_UNCUT = 999


class Method(IntEnum):
    """How a step adds. Mirrors `Method` in native/step.h."""

    # NVIDIA's. Products are exact and not normalised. Every term, the accumulator too, is cut toward zero to
    # `fraction` bits below the block's largest exponent. The terms are summed exactly, and the sum is cut too.
    CUT = 0
    # Each 16 products are summed exactly and scaled. Those sums are then the terms of CUT, with the scales' exponents.
    SCALED_GROUPS = 1
    # The products and the accumulator are summed exactly, and rounded once to nearest.
    EXACT = 2
    # Products are added in pairs in fp32, and then to the accumulator. Subnormal inputs and sums are flushed to zero.
    PAIRS = 3
    # The products are cut and summed as in CUT. That sum and the accumulator are rounded down to align them, and the
    # result is rounded to nearest.
    CUT_THEN_ROUND = 4
    # The same, but the products of even and of odd k are cut and summed apart.
    CUT_APART_THEN_ROUND = 5


class Step(NamedTuple):
    block: int  # products per step
    fraction: int  # bits that a term keeps below the largest exponent
    floor: int = -_UNCUT  # the largest exponent counts as at least this
    floor_fp16: int = -_UNCUT  # the same with an fp16 accumulator
    method: Method = Method.CUT

    @property
    def kept(self) -> int:
        """Fraction bits of an fp32 accumulator that survive the step."""
        return min(self.fraction, FP32_FRACTION)

    @property
    def flushes_inputs(self) -> bool:
        """Whether subnormal inputs count as zero. In fp16 that is every value under 6.1e-5."""
        return self.method == Method.PAIRS

    @property
    def error_per_term(self) -> float:
        """The most that a step loses, per product, relative to its largest term or result.

        The products and the accumulator each lose less than one unit of the last bit that they keep, and the result
        loses less than one of its own. Steps that round to nearest lose half of that last unit, and spend the other
        half on their further roundings. What `flushes_inputs` loses is not counted.
        """
        # An fp4 product can lie 8 bits below its scales' exponents: 2 from the codes, and 6 from subnormal scales.
        fraction = self.fraction - 8 if self.method == Method.SCALED_GROUPS else self.fraction
        return ((self.block + 1) * 2.0**-fraction + 2.0**-self.kept) / self.block


class Architecture(NamedTuple):
    title: str
    steps: dict[str, Step]  # by the format of the inputs
    # The formats whose step has been compared with a real GPU's output. The others are modelled: they follow MMA-Sim.
    measured: tuple[str, ...]
    marks: str  # a regular expression that finds it in the name of a kernel or a GPU, in lower case
    capability: float | None = None  # NVIDIA's first compute capability for it
    # The step for fp4 with block scales. Where there is one, the other steps can apply block scales too.
    scaled_fp4: Step | None = None


def _nvidia(block: int, fraction: int, floors: tuple[int, int]) -> dict[str, Step]:
    half = Step(block, fraction, *floors)
    return {"fp16": half, "bf16": half, "tf32": half._replace(block=block // 2)}


_AMPERE = _nvidia(8, 24, (-132, -20))
_HOPPER = _nvidia(16, 25, (-133, -21))
_WIDE = ("fp16", "bf16", "tf32")

# The search tries them in this order, so of two that fit an output it names the first.
ARCHITECTURES = {
    "hopper": Architecture(
        "Hopper",
        _HOPPER | dict.fromkeys(FP8, Step(32, 13, -133, -21)),
        measured=(*_WIDE, *FP8),
        marks=r"sm_?90|h[12]00",
        capability=9.0,
    ),
    "ada": Architecture(
        "Ada",
        _AMPERE | dict.fromkeys(FP8, Step(16, 13, -132, -20)),
        measured=(*_WIDE, *FP8),
        marks=r"sm_?89|rtx 40",
        capability=8.9,
    ),
    "ampere": Architecture("Ampere", _AMPERE, measured=_WIDE, marks="a100", capability=8.0),
    "blackwell": Architecture(
        "Blackwell",
        _HOPPER | dict.fromkeys((*FP8, "e3m2", "e2m3", "e2m1"), Step(32, 25, -133, -21)),
        measured=_WIDE,
        marks=r"sm_?1[02]\d|b[23]00|rtx 50",
        capability=10.0,
        scaled_fp4=Step(64, 35, -139, -139, Method.SCALED_GROUPS),
    ),
    "turing": Architecture("Turing", {"fp16": _AMPERE["fp16"]}, measured=(), marks=r"tesla t4|rtx 20", capability=7.5),
    "volta": Architecture("Volta", {"fp16": Step(4, 23, -131, -19)}, measured=("fp16",), marks="v100", capability=7.0),
    "cdna3": Architecture(
        "AMD CDNA3",
        dict.fromkeys(("fp16", "bf16"), Step(8, 24, method=Method.CUT_THEN_ROUND))
        | {"tf32": Step(4, 24, method=Method.CUT_THEN_ROUND)}
        | dict.fromkeys(("e4m3fnuz", "e5m2fnuz"), Step(16, 24, method=Method.CUT_APART_THEN_ROUND)),
        measured=(),
        marks=r"gfx94\d|isa942|mi3[02]\d",
    ),
    "cdna2": Architecture(
        "AMD CDNA2",
        dict.fromkeys(("fp16", "bf16"), Step(4, 24, method=Method.PAIRS)),
        measured=(),
        marks=r"gfx90a|isa90a|mi2\d0",
    ),
    "cdna1": Architecture(
        "AMD CDNA1",
        {"fp16": Step(4, _UNCUT, method=Method.EXACT), "bf16": Step(2, _UNCUT, method=Method.EXACT)},
        measured=(),
        marks=r"gfx908|isa908|mi100",
    ),
}

STEPS = {name: row.steps for name, row in ARCHITECTURES.items()}


def steps_for(input_format: str) -> dict[str, Step]:
    """By architecture, for those that take this format."""
    return {name: steps[input_format] for name, steps in STEPS.items() if input_format in steps}


def architecture_of(capability: float) -> str | None:
    """Of an NVIDIA GPU with this compute capability, if it has tensor cores."""
    firsts = {row.capability: name for name, row in ARCHITECTURES.items() if row.capability is not None}
    reached = [first for first in firsts if first <= capability]
    return firsts[max(reached)] if reached else None
