"""Batch invariance of one kernel: the ranges of M in which a row of the output keeps its bits."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch

from gemmrepro.errors import InputError
from gemmrepro.judge.judgement import Judgement
from gemmrepro.models.comparing.difference import spell_kernels
from gemmrepro.models.hashes import row_hashes
from gemmrepro.models.kernels import KernelLog
from gemmrepro.models.product.flags import cublas_variables, remedies_for, settings
from gemmrepro.models.product.judging import credible_replay, judge_fully
from gemmrepro.models.seen import Arguments, ModulePlace, SeenProduct, unobserved
from gemmrepro.products.operands import OPERANDS

Range = tuple[int, int]  # the first and the last M

_ROWS_TO_JUDGE = 16  # enough for a plan to be told from its neighbours, at any M
_MOST_GROUPS, _MOST_RANGES = 12, 6  # that are printed


@dataclass
class SizeGroup:
    """Sizes at which the rows that they have in common get the same bits."""

    sizes: list[int]
    ranges: list[Range]
    kernels: list[str]
    _judge: Callable[[], Judgement] = field(repr=False)

    @cached_property
    def judgement(self) -> Judgement:
        """Of the first rows at the group's smallest M."""
        return self._judge()


@dataclass(frozen=True)
class Invariance:
    groups: list[SizeGroup]
    repeatable: bool  # False if the same call gave other bits a second time
    setting: str | None  # Python code under which every size agrees
    tried: dict[str, int]  # each setting that was tried, with the number of groups that it leaves
    _outputs: dict[int, int] = field(repr=False)  # a hash for each M
    _device: str = field(repr=False)

    @property
    def invariant(self) -> bool:
        return self.repeatable and len(self.groups) == 1

    def differs_from(self, other: "Invariance") -> list[Range]:
        """The ranges of M at which another kernel, given the same inputs and sizes, has other bits."""
        if self._outputs.keys() != other._outputs.keys():
            raise InputError("the two kernels were tried at different sizes; give both the same `a` and `sizes`")
        return _ranges([m for m, x in self._outputs.items() if other._outputs[m] != x], list(self._outputs))

    def __str__(self) -> str:
        span = f"the {len(self._outputs)} sizes from M = {min(self._outputs)} to {max(self._outputs)}"
        if not self.repeatable:
            return f"The kernel gave other bits when a call was repeated, so {span} cannot be compared."
        if self.invariant:
            lines = [f"A row keeps its bits at all {span}."]
        else:
            lines = [f"A row's bits depend on M. There are {len(self.groups)} groups among {span}."]
        for group in self.groups[:_MOST_GROUPS]:
            judgement = group.judgement
            lines.append(f"M = {_spell(group.ranges)}: {judgement.verdict}, mean error {judgement.errors.mean_abs:.3g}")
            replay = credible_replay(judgement, self._device) if judgement.verdict == "rounding" else None
            lines.append(f"  {replay.description}" if replay else f"  {judgement.cause}")
            if group.kernels:
                lines.append(f"  At M = {group.sizes[0]} it ran {spell_kernels(group.kernels)}.")
        if len(self.groups) > _MOST_GROUPS:
            lines.append(f"... and {len(self.groups) - _MOST_GROUPS} more groups")
        return "\n".join(lines + self._advice())

    def _advice(self) -> list[str]:
        if self.setting:
            return ["Every size agrees with:", *(f"  {line}" for line in self.setting.splitlines())]
        lines = [f"  {count} groups with {'; '.join(code.splitlines())}" for code, count in self.tried.items()]
        return ["No setting that was tried makes every size agree:", *lines] if lines else []


def _spell(ranges: Sequence[Range]) -> str:
    spelled = ", ".join(str(first) if first == last else f"{first} to {last}" for first, last in ranges[:_MOST_RANGES])
    return f"{spelled} and {len(ranges) - _MOST_RANGES} more ranges" if len(ranges) > _MOST_RANGES else spelled


def _ranges(members: Iterable[int], sizes: Sequence[int]) -> list[Range]:
    """A range goes on for as long as no size that was tried falls outside it."""
    runs = [list(run) for is_member, run in groupby(sizes, key=set(members).__contains__) if is_member]
    return [(run[0], run[-1]) for run in runs]


def find_invariance(kernel: Callable[..., Any], given: Arguments, sizes: Iterable[int] | None) -> Invariance:
    """`kernel` takes the operands by their roles."""
    a, b = given["a"], given["b"]
    if not all(isinstance(x, torch.Tensor) for x in (a, b)) or a.dim() != 2:
        raise InputError("`a` and `b` must be torch tensors, and `a` a matrix with a row for each M to try")
    try:
        tried_sizes = sorted(set(map(operator.index, range(1, len(a) + 1) if sizes is None else sizes)))
    except TypeError:
        tried_sizes = []
    if not tried_sizes or not 1 <= tried_sizes[0] <= tried_sizes[-1] <= len(a):
        raise InputError(f"`sizes` must be whole numbers from 1 to {len(a)}, which is how many rows `a` has")

    with torch.no_grad():
        multiply = partial(_multiply, kernel, given)
        members, outputs = _sweep(multiply, tried_sizes)
        repeatable = all(_total(row_hashes(multiply(each[-1]))) == outputs[each[-1]] for each in members)
        groups = [_group(multiply, given, each, tried_sizes) for each in members]
        tried: dict[str, int] = {}
        for remedy in remedies_for(a) if repeatable and len(groups) > 1 else []:
            with remedy.applied():
                tried[remedy.code] = len(_sweep(multiply, tried_sizes)[0])
            if tried[remedy.code] == 1:
                break
    setting = next((code for code, count in tried.items() if count == 1), None)
    return Invariance(groups, repeatable, setting, tried, outputs, a.device.type)


def _first_rows(given: Arguments, m: int) -> Arguments:
    """As copies, since a kernel may write into `c`."""
    rows = len(given["a"])
    cut = {}
    for role, x in given.items():
        has_rows = role in OPERANDS and OPERANDS[role].shaped_like != "b" and getattr(x, "ndim", 0) == 2
        cut[role] = x[:m].clone() if has_rows and len(x) == rows else x
    return cut


def _multiply(kernel: Callable[..., Any], given: Arguments, m: int) -> torch.Tensor:
    out = kernel(**_first_rows(given, m))
    if not isinstance(out, torch.Tensor) or out.dim() != 2 or len(out) != m:
        found = tuple(out.shape) if isinstance(out, torch.Tensor) else type(out).__name__
        raise InputError(f"the kernel must return a tensor with one row for each of `a`, but gave {found} for M = {m}")
    return out


def _total(hashes: torch.Tensor) -> int:
    return hash(tuple(hashes.tolist()))


def _sweep(multiply: Callable[[int], torch.Tensor], sizes: Sequence[int]) -> tuple[list[list[int]], dict[int, int]]:
    """The sizes in groups, and a hash of each output.

    It goes from the largest size down, and holds each against all the rows of a group's largest. A few rows can agree
    by chance under two kernels, and this way round such a size cannot join two groups that differ.
    """
    groups: list[tuple[torch.Tensor, list[int]]] = []
    outputs = {}
    for m in reversed(sizes):
        hashes = row_hashes(multiply(m)).cpu()
        outputs[m] = _total(hashes)
        # The latest group is tried first, since neighbours most often share a kernel.
        index = next((i for i in reversed(range(len(groups))) if torch.equal(groups[i][0][:m], hashes)), None)
        groups.append((hashes, []) if index is None else groups.pop(index))
        groups[-1][1].insert(0, m)
    return sorted(members for _, members in groups), dict(sorted(outputs.items()))


def _group(
    multiply: Callable[[int], torch.Tensor], given: Arguments, members: list[int], sizes: list[int]
) -> SizeGroup:
    log, rows = KernelLog(), min(members[0], _ROWS_TO_JUDGE)
    with log.listening():
        log.begin()
        out = multiply(members[0])
    call = SeenProduct(
        ModulePlace(),
        "kernel",
        _first_rows(given, rows),
        out[:rows].clone(),
        settings(given["a"], cublas_variables()),
        declared=False,
    )
    return SizeGroup(members, _ranges(members, sizes), list(log.names()), partial(_judge, call))


def _judge(call: SeenProduct) -> Judgement:
    with unobserved():
        return judge_fully(call)
