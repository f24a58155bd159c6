"""What a rule can name about a call. These are the quantities that any operation has; each adds its own."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from gemmrepro.hunting.space import SearchPoint

MEMORY = "memory"  # the topic of all that says how a tensor lies


class Quantity(NamedTuple):
    label: str
    # A size is cut into tiles, and an amount is not. A product of sizes is only large or small. Of a gap or a stride,
    # the alignment matters.
    kind: Literal["size", "amount", "product", "gap", "stride", "category"]
    cost: float = 0  # added to that of its conditions, so that of two that fit alike the plainer one is stated
    phrases: Mapping[tuple[str, Any], str] = {}  # better words for some tests and values
    topics: tuple[str, ...] = ()  # what it depends on. Conditions that share one may be two sides of one mistake
    is_known_before: bool = True  # the call runs
    splits_up: str = ""  # the size that it counts the parts of


def switch(on: str, off: str, cost: float = 0) -> Quantity:
    """One whose value is "True" or "False", with the words for each."""
    return Quantity(on, "category", cost, {("=", "True"): on, ("=", "False"): off, ("!=", "False"): on})


def memory_quantities(tensor: str) -> dict[str, Quantity]:
    layouts = {
        ("=", "row"): f"{tensor} is row-major",
        ("=", "column"): f"{tensor} is column-major",
        ("=", "strided"): f"{tensor} has no stride of 1",
        ("=", "broadcast"): f"{tensor} has a row stride of 0",
    }
    paddings = {("!=", 0): f"{tensor} has a padded stride", ("=", 0): f"{tensor} has no padding"}
    offsets = {("!=", 0): f"{tensor} starts at an offset", ("=", 0): f"{tensor} starts at no offset"}
    huge = {
        ("=", "stride"): f"the stride of {tensor} is 2^31 bytes or more",
        ("=", "span"): f"{tensor} spans more than 2^31 elements",
        ("!=", "None"): f"{tensor} has a huge stride",
        ("=", "None"): f"{tensor} has no huge stride",
    }
    quantities = {
        "layout": Quantity(f"the layout of {tensor}", "category", phrases=layouts),
        "padding": Quantity(f"the padding of {tensor}", "gap", phrases=paddings),
        "offset": Quantity(f"the offset of {tensor}", "gap", phrases=offsets),
        "huge": Quantity(f"huge_{tensor}", "category", phrases=huge),
        "contiguous": switch(f"{tensor} is contiguous", f"{tensor} is not contiguous", cost=0.2),
        "stride": Quantity(f"the stride of {tensor}", "stride", cost=0.5),
    }
    return {f"{kind}_{tensor}": each._replace(topics=(MEMORY, tensor)) for kind, each in quantities.items()}


class CallHistory:
    """What came before each call. That matters to a kernel that keeps state, such as a workspace for each shape."""

    AFTER_THE_SAME_SHAPE = "last shape"  # the name of one of `quantities`

    def __init__(self, all_axes: Iterable[str], some_axes: Mapping[str, tuple[str, ...]]) -> None:
        """It remembers whole shapes, and the sizes of each set of `some_axes`, whose keys say them in words."""
        self._axes = {"shape": tuple(all_axes), **some_axes}
        self._seen: dict[str, set[tuple[int, ...]]] = {words: set() for words in self._axes}
        self._last: dict[str, tuple[int, ...]] = {}
        self.quantities: dict[str, Quantity] = {}
        for words in self._axes:
            cost = 0.1 if words in some_axes else 0
            same = f"had the same {words}"
            earlier = switch(f"an earlier call {same}", f"no earlier call {same}", cost)
            last = switch(f"the call before {same}", f"the call before had another {words}", cost + 0.05)
            self.quantities[f"earlier {words}"] = earlier._replace(topics=("history",), is_known_before=False)
            self.quantities[f"last {words}"] = last._replace(topics=("history",), is_known_before=False)

    def followed_a_like_call(self, row: Mapping[str, Any]) -> bool:
        return any(row[f"last {words}"] == "True" for words in self._axes)

    def add(self, point: SearchPoint) -> dict[str, str]:
        """Returns the value of each of `quantities` for this call."""
        values = {}
        for words, axes in self._axes.items():
            sizes = tuple(point[axis] for axis in axes)
            values[f"earlier {words}"] = str(sizes in self._seen[words])
            values[f"last {words}"] = str(sizes == self._last.get(words))
            self._seen[words].add(sizes)
            self._last[words] = sizes
        return values
