"""The part that two products have in common, where one has more samples or is padded.

The smaller run's samples are the larger one's first, or those that the user named. But a product does not say where its
samples lie: a model may put the batch before or after the sequence, fold it together with the tokens or the heads, and
pad at either end. So each axis has a few candidates, and the one under which the inputs are closest is taken.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gemmrepro.models.seen import Arguments
from gemmrepro.models.separation import as_floats, distance
from gemmrepro.products.operands import OPERANDS

# Rows that belong together differ by far less than this share of their norm, and other rows by about all of it.
CLOSE = 0.1
_COLUMNS_TO_MATCH, _ROWS_AT_A_TIME = 256, 1024

# Axes are counted from the end of the output, so n is -1, m is -2, and the batches come before. K has a number too.
N, M, K = -1, -2, 0
Lines = dict[int, torch.Tensor]  # for some axes, the indices to keep


def _widened(x: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(x) if x.is_complex() else as_floats(x)


def _with_fp64(x: torch.Tensor) -> torch.Tensor:
    """On a device that has that format, which Apple's GPUs and some others lack."""
    return x if x.is_cuda else x.cpu()


@dataclass(frozen=True)
class ComparedSide:
    """A product's terms by role, with `out` among them. `a` and `out` have rows, and `b` has columns."""

    terms: Arguments

    def size(self, axis: int) -> int:
        return int(self.terms["a"].shape[-1] if axis == K else self.terms["out"].shape[axis])

    @property
    def rank(self) -> int:
        return int(self.terms["out"].dim())

    @property
    def has_rows_only(self) -> bool:
        """Whether each row of the output depends on its row of `a`, and on nothing else that has a batch."""
        return "b" not in self.terms or self.terms["b"].dim() == 2 or "group" in self.terms

    def axes(self, role: str) -> dict[int, int]:
        """The dimension of a term that lies along each axis. It has none where it is broadcast, or packed."""
        term = self.terms[role]
        like = {"out": "out", "group": "a"}.get(role) or (OPERANDS[role].shaped_like if role in OPERANDS else None)
        if like in (None, "groups") or not isinstance(term, torch.Tensor):
            return {}
        last = {"a": [M, K], "b": [K, N]}.get(like, [M, N])
        batches = [] if like == "b" and self.has_rows_only else range(-self.rank, M)
        named = zip(reversed([*batches, *last]), reversed(range(term.dim())), strict=False)
        return {axis: dim for axis, dim in named if term.shape[dim] == self.size(axis)}

    def take(self, role: str, lines: Lines) -> Any:
        term = self.terms[role]
        for axis, dim in self.axes(role).items():
            if axis in lines:
                term = term.index_select(dim, lines[axis].to(term.device))
        return term

    def only(self, lines: Lines) -> "ComparedSide":
        return ComparedSide({role: self.take(role, lines) for role in self.terms})

    def with_rank(self, rank: int) -> "ComparedSide":
        """By folding the batches into the rows, or by adding batches of one."""
        terms = dict(self.terms)
        leading = self.terms["out"].shape[:-1]
        for role in terms:
            if M in self.axes(role):
                term = terms[role]
                if rank < self.rank:
                    terms[role] = term.expand(*leading, -1).flatten(0, -2)
                else:
                    terms[role] = term[(None,) * (rank - term.dim())]
        return ComparedSide(terms)


def side_of(terms: Arguments) -> ComparedSide:
    """In one form, whichever way PyTorch chose to make the call."""
    terms = dict(terms)
    if "weight" in terms and "packing" not in terms:
        terms["b"] = terms.pop("weight").mT
    if "b" in terms and terms["b"].dim() == 1:
        terms |= {"b": terms["b"][:, None], "out": terms["out"][..., None]}
    if terms["a"].dim() == 1:
        terms |= {"a": terms["a"][None], "out": terms["out"].unsqueeze(-2)}
    if "group_ends" in terms and (terms["a"].dim(), terms["b"].dim()) == (2, 3):
        # The groups end elsewhere in a larger batch, but a row keeps its group. Rows past the last hold anything.
        ends = terms["group_ends"]
        group = torch.bucketize(torch.arange(len(terms["a"]), device=ends.device), ends, right=True)[:, None]
        terms |= {"group": group, "out": terms["out"].masked_fill(group == len(ends), 0)}
    return ComparedSide(terms)


@dataclass(frozen=True)
class Overlap:
    left: ComparedSide
    right: ComparedSide
    left_lines: Lines
    right_lines: Lines

    def distance(self, role: str) -> float:
        return distance(self.left.take(role, self.left_lines), self.right.take(role, self.right_lines))

    def differing_elements(self) -> int | None:
        """Of the outputs; None if they could not be cut to one shape."""
        left, right = (
            _widened(side.take("out", x)) for side, x in zip((self.left, self.right), self._lines(), strict=True)
        )
        return int(((left != right) & ~(left.isnan() & right.isnan())).sum()) if left.shape == right.shape else None

    def keeping(self, axis: int, indices: torch.Tensor | None) -> "Overlap":
        """Of the larger side, which is the right one if neither is."""
        if indices is None:
            return self
        if self.left.size(axis) > self.right.size(axis):
            return Overlap(self.left, self.right, self.left_lines | {axis: indices}, self.right_lines)
        return Overlap(self.left, self.right, self.left_lines, self.right_lines | {axis: indices})

    def common(self) -> tuple[ComparedSide, ComparedSide]:
        """Each side with the rows and columns that both have, but with all its own terms along k."""
        left, right = ({axis: x for axis, x in lines.items() if axis != K} for lines in self._lines())
        return self.left.only(left), self.right.only(right)

    def differing_inputs(self) -> list[str]:
        roles = (self.left.terms.keys() | self.right.terms.keys()) - {"out"}
        if "group" in roles:
            roles.discard("group_ends")
        differing = sorted(role for role in roles if not self._is_equal(role))
        has_more_terms = any(map(_has_further_terms, (self.left, self.right), self._lines()))
        return differing or (["a", "b"] if has_more_terms else [])

    def _is_equal(self, role: str) -> bool:
        left, right = self.left.terms.get(role), self.right.terms.get(role)
        if isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor):
            return self.distance(role) == 0
        return type(left) is type(right) and left == right

    def _lines(self) -> tuple[Lines, Lines]:
        return self.left_lines, self.right_lines


def _has_further_terms(side: ComparedSide, lines: Lines) -> bool:
    """Padding along k adds only zeros, as do the masked keys of attention."""
    if K not in lines:
        return False
    further = torch.ones(side.size(K), dtype=torch.bool, device="cpu").index_fill(0, lines[K], False).nonzero()[:, 0]
    factors = [side.take(role, lines | {K: further}) for role in ("a", "b") if role in side.terms]
    return all(_widened(x).any() for x in factors)


class Aligner:
    """Lines up the pairs of one comparison, in their order."""

    def __init__(self, samples: Sequence[int] | None) -> None:
        self._samples = samples
        self.samples_fit = False  # whether some product had a batch with the samples that the user named
        self._has_found_samples = False

    def overlap(self, left: ComparedSide, right: ComparedSide, enough: float) -> Overlap:
        """The search ends once the inputs are no further apart than `enough`."""
        if left.rank != right.rank:
            rank = 2 if left.has_rows_only and right.has_rows_only else max(left.rank, right.rank)
            left, right = left.with_rank(rank), right.with_rank(rank)
        candidates = {axis: self._candidates(axis, left, right) for axis in [*range(-left.rank, 0), K]}
        best, gap = _closest(Overlap(left, right, {}, {}), candidates, enough)
        if left.terms["out"].shape[:-1] != right.terms["out"].shape[:-1]:
            if gap > enough and self._has_found_samples and left.has_rows_only and right.has_rows_only:
                by_content = _by_content(left.with_rank(2), right.with_rank(2))
                # Where the runs have parted altogether, some row is always a little closer than the right one.
                if by_content.distance("a") < gap / 2:
                    return by_content
            self._has_found_samples |= gap < CLOSE
        return best

    def _candidates(self, axis: int, left: ComparedSide, right: ComparedSide) -> list[torch.Tensor | None]:
        """The likeliest first. None keeps every line."""
        small, large = sorted([left.size(axis), right.size(axis)])
        is_first = axis == -left.rank
        named: list[torch.Tensor | None] = []
        if self._samples and axis != K and (axis != N or small < large):
            named += _of_samples(small, large, self._samples)
            self.samples_fit |= bool(named) and (small < large or len(self._samples) > 1)
        if small == large:
            return [None, *named]
        if named and is_first:
            return named
        lines = torch.arange(large, device="cpu")
        leading = [lines.view(outer, -1)[:, : small // outer].flatten() for outer in _common_divisors(small, large)]
        if is_first:
            return [*leading]
        return [leading[0], *named, *leading[1:], lines[large - small :]]  # the last is for padding on the left


def _common_divisors(small: int, large: int) -> list[int]:
    common = math.gcd(small, large) if small else 1
    return [x for x in range(1, common + 1) if common % x == 0]


def _of_samples(small: int, large: int, samples: Sequence[int]) -> Iterator[torch.Tensor]:
    """The axis is taken to be outer x batch x inner, for each `outer` that fits."""
    if not small or small % len(samples):
        return
    per_sample = small // len(samples)
    batch, rest = divmod(large, per_sample)
    if not rest and max(samples) < batch:
        for outer in _common_divisors(per_sample, per_sample):
            yield torch.arange(large, device="cpu").view(outer, batch, -1)[:, list(samples)].flatten()


def _closest(whole: Overlap, candidates: dict[int, list[torch.Tensor | None]], enough: float) -> tuple[Overlap, float]:
    """Improves one axis at a time. Padding on the left moves several at once, so a second search starts from there."""
    batched = not (whole.left.has_rows_only and whole.right.has_rows_only)
    weighs_b = batched or len(candidates[N]) > 1
    roles = ["a", "b"] if weighs_b and "b" in whole.left.terms and "b" in whole.right.terms else ["a"]

    def attempt(choices: dict[int, int]) -> tuple[float, Overlap, dict[int, int]]:
        overlap = whole
        for axis, choice in choices.items():
            overlap = overlap.keeping(axis, candidates[axis][choice])
        return sum(map(overlap.distance, roles)), overlap, choices

    likeliest = dict.fromkeys(candidates, 0)
    padded = [axis for axis in (M, N, K) if axis != -whole.left.rank and candidates[axis][0] is not None]
    starts = [likeliest, likeliest | dict.fromkeys(padded, -1)] if padded else [likeliest]
    found = []
    for start in starts:
        best = attempt(start)
        for axis, options in candidates.items():
            for choice in range(len(options)):
                if best[0] > enough and choice != start[axis] % len(options):
                    best = min(best, attempt(best[2] | {axis: choice}), key=lambda tried: tried[0])
        found.append(best)
        if best[0] <= enough:
            break
    gap, overlap, _ = min(found, key=lambda tried: tried[0])
    return overlap, gap


def _by_content(left: ComparedSide, right: ComparedSide) -> Overlap:
    """Finds each row of the smaller side in the larger. A mixture of experts sorts its rows by their routes."""
    overlap = Overlap(left, right, {}, {})
    if (left.size(N), left.size(K)) != (right.size(N), right.size(K)) or not min(left.size(M), right.size(M)):
        return overlap
    small, large = sorted([left, right], key=lambda side: side.size(M))
    ours, theirs = (
        _with_fp64(_widened(side.terms["a"][:, :_COLUMNS_TO_MATCH])).flatten(1).double().nan_to_num(0, 0, 0)
        for side in (small, large)
    )
    nearest = []
    for rows in torch.split(torch.arange(len(ours), device="cpu"), _ROWS_AT_A_TIME):
        gaps = torch.cdist(ours[rows], theirs)
        if "group" in small.terms and "group" in large.terms:
            in_other_group = small.terms["group"][rows] != large.terms["group"].T
            gaps.masked_fill_(in_other_group.to(gaps.device), math.inf)
        nearest.append(gaps.argmin(1))
    return overlap.keeping(M, torch.cat(nearest))
