"""What the user asked to have searched: the calls that the kernel is meant to take."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gemmrepro.errors import InputError
from gemmrepro.hunting.calls import FIELDS, SIZES, Call
from gemmrepro.hunting.keywords import Choices, read_choices, read_sizes, whole_number
from gemmrepro.hunting.layouts import LAID_OUT, placement_of_matrix
from gemmrepro.operation.formats import FORMATS
from gemmrepro.operation.operands import SIDES

_MOST_ELEMENTS = 2**28  # of a, b and the output together
_LONGEST_SPAN = 2**32  # elements; a case holds no longer matrix
DEFAULT_MEMORY = 9 * 2**30

# A dimension that means nothing in a call which lacks another one.
_GOES_WITH = {
    "beta": "c",
    "alpha_is": "alpha",
    "beta_is": "beta",
    "groups": "group_ends",
    **{f"{kind}_{name}": name for kind in ("layout", "padding", "offset") for name in LAID_OUT if name not in SIDES},
}


@dataclass(frozen=True)
class Space:
    sizes: dict[str, range]
    choices: Choices  # the values of every other dimension; the first is the plainest, which shrinking aims for
    options: tuple[str, ...]  # those of the choices that belong to the implementation, and not to the product
    memory: int  # bytes that a matrix with a huge stride may span

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Space":
        keywords = {name: value for name, value in keywords.items() if value is not None}
        multiple_of = whole_number("multiple_of", keywords.get("multiple_of", 1), least=1, most=4096)
        choices = read_choices(keywords, multiple_of)
        sizes = {name: read_sizes(name, keywords.get(name), multiple_of) for name in SIZES}
        m, n, k = (sizes[name][0] for name in SIZES)
        if m * k + k * n + m * n > _MOST_ELEMENTS:
            raise InputError(f"the smallest call, {m} x {n} x {k}, has more than {_MOST_ELEMENTS:,} elements")
        memory = whole_number("memory", keywords.get("memory", DEFAULT_MEMORY), least=2**31)
        return cls(sizes, choices, tuple(keywords.get("options", ())), memory)

    @cached_property
    def varied(self) -> tuple[str, ...]:
        return tuple(name for name, values in self.choices.items() if len(values) > 1)

    @cached_property
    def plainest(self) -> dict[str, Any]:
        return {name: values[0] for name, values in self.choices.items()}

    def nearest(self, name: str, size: int) -> int:
        """The allowed size that is next at or above this one, or else the largest."""
        sizes = self.sizes[name]
        place = -((sizes.start - size) // sizes.step)
        return sizes[min(max(place, 0), len(sizes) - 1)]

    def needs(self, call: Call) -> set[str]:
        """What a call has beyond the plainest one."""
        return {name for name in self.varied if call[name] != self.plainest[name]}

    def settled(self, call: Call) -> Call:
        """With the plainest value wherever a dimension has no effect, so that no rule can lean on it."""
        idle = [name for name, needed in _GOES_WITH.items() if name in self.choices and not call.get(needed)]
        if call.get("group_ends"):
            idle.append("batches")
        if call.get("large_values") and not _takes_large_values(call):
            idle.append("large_values")
        changes = {name: self.plainest[name] for name in idle if call.get(name) != self.plainest.get(name)}
        return call.having(**changes) if changes else call

    def admits(self, call: Call) -> bool:
        if call.is_gated and (call.n % 2 or call.get("group_ends") == "n"):
            return False
        if call.m * call.k + call.k * call.n + call.m * call.n > _MOST_ELEMENTS:
            return False
        if any(call.format_of(side).startswith("uint") and not call.get(f"zero_{side}") for side in SIDES):
            return False
        huge = [side for side in SIDES if call.get(f"huge_{side}")]
        return not huge or (len(huge) == 1 and self._fits(call, huge[0]))

    def _fits(self, call: Call, side: str) -> bool:
        place = placement_of_matrix(call, side)
        span = place.offset + place.span(call.shape_of(side))
        return place.lines > 1 and span < min(_LONGEST_SPAN, self.memory // FORMATS[call.format_of(side)].itemsize)

    def brief(self, call: Call) -> dict[str, Any]:
        """What `call` needs to make it again."""
        kept = {*SIZES, "seed", *self.needs(call)} | (set() if call.exact else {"exact"})
        return {name: value for name, value in call.to_dict().items() if name in kept}

    def call(self, brief: Any) -> Call:
        if not isinstance(brief, Mapping) or not set(SIZES) <= brief.keys() <= {*FIELDS, *self.choices}:
            raise InputError("`only` must be a fault's `call`, such as {'m': 1, 'n': 1, 'k': 33}")
        call = Call.of(self.plainest | dict(brief))
        whole_number("seed", call.seed, least=0)
        for name in SIZES:
            if whole_number(name, call[name], least=1) not in self.sizes[name]:
                raise InputError(f"`only` has {name} = {call[name]}, which lies outside the search; give {name}= too")
        for name, values in self.choices.items():
            if call[name] not in values:
                raise InputError(f"`only` has {name} = {call[name]!r:.40}, which lies outside the search")
        if not self.admits(call):
            raise InputError("`only` has sizes that do not go with its other values")
        return call


def _takes_large_values(call: Call) -> bool:
    """They are there to show a passage through bf16, with its few bits, or through fp16, with its small range."""
    passed_through = "bf16" if call.exact else "fp16"
    formats = {call.format_of(name) for name in ("a", "b", "out")}
    return not call.get("activation") and formats <= {"fp16", "bf16", "fp32", "fp64"} - {passed_through}
