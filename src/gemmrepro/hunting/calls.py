"""One call of a kernel, and what running it gives. The search knows a kernel only through these."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from gemmrepro.operation.formats import Array

DATA_FIELDS = ("exact", "seed")
# The exceptions by which a kernel declines a call, unless its user names others.
USUAL_REFUSALS = (ValueError, NotImplementedError, AssertionError)


@dataclass(frozen=True)
class HuntCall:
    """It fixes every input bit, how the tensors lie in memory, and the implementation's options."""

    values: Mapping[str, Any]  # one for each size and each choice of the space
    exact: bool = True  # inputs that cannot round, or else ordinary random data
    seed: int = 0

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "HuntCall":
        """From `to_dict`, even after JSON has made lists of its tuples."""
        values = {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items() if name not in DATA_FIELDS}
        return cls(values, fields.get("exact", True), fields.get("seed", 0))

    def to_dict(self) -> dict[str, Any]:
        return {**self.values, "exact": self.exact, "seed": self.seed}

    def having(self, **changes: Any) -> "HuntCall":
        return HuntCall.of(self.to_dict() | changes)

    def with_next_data(self, step: int = 1) -> "HuntCall":
        return self.having(seed=self.seed + step)

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.values.get(name, default)

    def __hash__(self) -> int:
        return hash((frozenset(self.values.items()), self.exact, self.seed))


@dataclass(frozen=True)
class CallResult:
    """What a runner saw. It does not say whether the output is right, since one oracle decides that for all runners.

    ran        the kernel gave an output
    refused    it declined the call
    raises     it raised an exception that is no refusal
    misshapen  what it returned has another shape or format, or is no tensor
    overrun    it wrote outside its output
    crash      it ended its process, or left the device unusable
    hang       it gave no answer in time
    """

    status: Literal["ran", "refused", "raises", "misshapen", "overrun", "crash", "hang"]
    output: Array | None = None  # on the CPU, where it outlives a later crash of the device
    message: str = ""
    code: str = ""  # tells one exception or crash from another: the exception's class, or the worker's code
    kernel: str = ""  # names the code that ran, if the runner can tell
    facts: Mapping[str, int] = field(default_factory=dict)  # more of what ran, such as a library's algorithm


Runner = Callable[[HuntCall], CallResult]
