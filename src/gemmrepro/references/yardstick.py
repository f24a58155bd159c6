"""How far each element of an output may err, as simulated kernels show, and whether an output keeps to that."""

import math
from functools import cached_property
from typing import Literal, NamedTuple

import torch

from gemmrepro.judge import thresholds
from gemmrepro.references.departure import Departure

Tensor = torch.Tensor


Test = Literal["element", "row", "column", "whole", "gain", "offset"]
_GROUPS: dict[Test, tuple[int, ...]] = {"row": (-1,), "column": (-2,), "whole": (-3, -2, -1)}

_TIE_BREAK = 1e-3
_NEGLIGIBLE = 1e-4  # of the largest variance along any direction
_STRAY = 1e12  # deviations, for a NaN that is out of place
_REFINEMENTS = 4
_FEWEST_IN_A_PART = 256  # elements. In fewer, a few wrong ones could not be told from noise in them all
_LEAST_TILE = 8  # rows of a kernel's tile, all of which it computes in one way
_SHARES = [2.0**-bits for bits in range(12, 0, -1)]


class Loudness(NamedTuple):
    """The test that an output comes out worst in, and by how many times it exceeds what that test allows."""

    times: float
    test: Test

    @property
    def passes(self) -> bool:
        return self.times <= 1


class Lean(NamedTuple):
    times: Tensor  # the most that chance, or the bias of a healthy kernel, gives
    slope: Tensor  # 1 if the error holds the pattern at its full size


class Yardstick:
    def __init__(self, departure: Departure, errors: Tensor, least_effect: float = thresholds.LEAST_EFFECT) -> None:
        """`errors` are runs x matrices. An element whose error is not finite in some run may be anything."""
        self.exact = departure.finite_exact
        self.is_free = ~errors.sum(0).isfinite() & departure.exact.isfinite()
        self.errors = errors.nan_to_num(0, 0, 0)
        self.runs, self._least_effect = len(errors), least_effect
        own = self.errors.square().mean(0).sqrt_()
        # A change that is smaller than this is none, as far as fp64 can tell.
        self.least_deviation = self.exact.abs().mean() * 2.0**-40
        if departure.dtype.is_floating_point:
            least = least_deviations(self.exact, departure.unit)
            # Another algorithm may get a row of zeros as a difference, which leaves roundings of the other rows' size.
            own = torch.maximum(pooled(own), least).clamp_(min=_geometric_mean(least.flatten(), 0))
        self.deviation = (
            own.nan_to_num(math.inf, math.inf)
            .masked_fill(self.is_free, math.inf)
            .clamp_min(torch.finfo(torch.float64).tiny)
        )
        self._dtype, self._ulp = departure.dtype, 2 * departure.half_ulp

    @cached_property
    def _allowed_squares(self) -> dict[Test, Tensor]:
        """For each line and for the whole, the sum of squared excesses, in deviations, that chance may give."""
        squares = (self.errors / self.deviation).square_()
        allowed: dict[Test, Tensor] = {}
        for test, axes in _GROUPS.items():
            scale = thresholds.LOUDER * self._luck(
                squares.sum(axes, keepdim=True), math.prod(squares.shape[a] for a in axes)
            )
            expected = scale.square() * share_in_excess(scale * self.deviation / self._ulp)
            allowed[test] = expected.sum(axes) + thresholds.WORST_ELEMENT**2
        return allowed

    def _luck(self, sums: Tensor, count: int) -> Tensor:
        """How many times louder than usual a group may be by chance. That depends on how many errors it has that are
        independent, which shows in how much its sum of squares varies from run to run."""
        independent = sums.new_tensor(count)
        if self.runs > 1:
            shares = (sums / sums.mean(0)).nan_to_num(1)
            independent = (2 / shares.var(0).mean()).clamp(1, count)  # as for a chi-squared sum
        return 1 + thresholds.LUCK_OF_LINES / (2 * independent).sqrt()

    def loudness(self, departure: Departure) -> Loudness:
        squares = (departure.excess / self.deviation).square_()
        times: dict[Test, Tensor] = {"element": squares.max().sqrt() / thresholds.WORST_ELEMENT}
        for test, axes in _GROUPS.items():
            times[test] = (squares.sum(axes) / self._allowed_squares[test]).max().sqrt()
        if departure.dtype.is_floating_point:
            times["gain"] = self.lean(departure, self.exact).times.abs()
            times["offset"] = self.lean(departure, torch.ones_like(self.exact)).times.abs()
        return max(map(Loudness, torch.stack(list(times.values())).tolist(), times))

    @cached_property
    def total_deviation(self) -> Tensor:
        """With the output's own rounding, which is uniform over an ulp."""
        return torch.hypot(self.deviation, self._ulp / math.sqrt(12))

    def lean(self, departure: Departure, pattern: Tensor) -> Lean:
        """How much of the pattern is in the error."""
        pattern = (pattern / self.total_deviation).nan_to_num_(0, 0, 0)
        size = torch.linalg.vector_norm(pattern)
        pattern = (pattern / size).nan_to_num_(0)
        weights = (pattern / self.total_deviation).flatten()
        found = departure.error.flatten() @ weights
        # Exact values that lie close to the output's grid all round one way, and so lean with no fault of the kernel.
        of_kernel = (departure.out - departure.rounded).nan_to_num_(0, 0, 0).flatten() @ weights
        of_runs = (self.errors.flatten(1) @ weights).square().mean()
        of_rounding = (self._rounding_errors.flatten(1) @ weights).square().mean()
        by_chance = thresholds.SIGNIFICANT * (of_runs + of_rounding).clamp_min(thresholds.LEAST_VARIANCE).sqrt()
        # Where few elements carry the pattern, it counts as if there were only those.
        carrying = pattern.pow(4).sum().reciprocal().clamp_max(pattern.numel())
        shown = found.sign() * torch.minimum(found.abs(), 2 * of_kernel * found.sign()).clamp_min(0)
        return Lean(shown / torch.maximum(by_chance, self._least_effect * carrying.sqrt()), found / size)

    @cached_property
    def _rounding_errors(self) -> Tensor:
        """Equal elements all round the same way, and then the last rounding is not independent noise either."""
        scales = self.exact.new_tensor([0.93, 0.81, 0.67, 0.57]).view(-1, 1, 1, 1)
        return ((self.exact * scales).to(self._dtype).double() / scales - self.exact).nan_to_num_(0, 0, 0)

    def marks(self, departure: Departure) -> Tensor:
        """The elements that are wrong by themselves, or else the lines that are as a whole."""
        squares = (departure.excess / self.deviation).square_()
        marked: Tensor = (squares > thresholds.WORST_ELEMENT**2) | (departure.special & ~self.is_free)
        for test in () if marked.any() else ("row", "column"):
            axes = _GROUPS[test]
            marked |= (squares.sum(axes) > self._allowed_squares[test]).unsqueeze(axes[0]) & (squares > 1)
        return marked

    def worst_element(self, departure: Departure) -> float:
        """In times what an element is allowed."""
        return float((departure.excess / self.deviation).max()) / thresholds.WORST_ELEMENT

    def allowed(self, departure: Departure) -> Tensor:
        """The largest error that a right element could have."""
        right = Departure(self.exact, self.exact, departure.dtype, departure.unit, departure.shape)
        allowed: Tensor = right.half_ulp + thresholds.WORST_ELEMENT * self.deviation
        return allowed

    # ---- For asking what else could have made the output

    def misfit(self, departure: Departure) -> float:
        """The size of the error. A NaN that is out of place counts for more than any number."""
        # The excess alone is zero for most elements of a small error, so the error itself breaks ties.
        sizes = departure.excess / self.deviation + departure.error.abs() / self.total_deviation * _TIE_BREAK
        return float(torch.linalg.vector_norm(sizes.masked_fill(departure.special, _STRAY).clamp_max(_STRAY)))

    def best_multiple(self, departure: Departure, effect: Tensor) -> float:
        """Of the effect, to add to the exact value. Least squares finds it to within the noise of the last rounding.
        The elements that it then leaves on the wrong side of a rounding boundary narrow it down."""
        effect = effect.nan_to_num(0, 0, 0)
        scaled = effect / self.total_deviation
        multiple = ((scaled * departure.error / self.total_deviation).sum() / scaled.square().sum()).nan_to_num(0, 0, 0)
        for _ in range(_REFINEMENTS):
            error = departure.error - multiple * effect
            beyond = (error - error.clamp(-departure.half_ulp, departure.half_ulp)) / self.deviation
            scaled = effect / self.deviation * (beyond != 0)
            multiple = multiple + ((scaled * beyond).sum() / scaled.square().sum()).nan_to_num(0, 0, 0)
        return float(multiple)

    def could_come_from(self, departure: Departure, errors: Tensor, where: Tensor | bool = True) -> bool:
        """Whether a kernel with such errors could have given an output that is as quiet as this one is in most of its
        elements. One with only a few independent errors may be far quieter than usual by luck."""
        errors = errors.nan_to_num(0, 0, 0)
        luck = thresholds.CHANCE_OF_QUIET ** (1 / _independent(errors))
        theirs = self._roots(departure, departure.stored(self.exact + errors * luck / thresholds.QUIETER) - self.exact)
        theirs, own = theirs * where, self._roots(departure, departure.error) * where
        by_chance = thresholds.REFUTED * theirs.square().sum((1, 2, 3)).mean().sqrt()
        return bool(theirs.sum((1, 2, 3)).mean() - by_chance <= own.sum())

    def could_partly_come_from(self, departure: Departure, errors: Tensor) -> bool:
        """The same, or else for the loud rows alone. A kernel may split the sums of only some tiles, as cuDNN does."""
        if self.could_come_from(departure, errors):
            return True
        marks = self.marks(departure)
        rows = _with_short_gaps(marks.any(-1)).unsqueeze(-1).expand_as(marks)
        return int(rows.sum()) >= _FEWEST_IN_A_PART and self.could_come_from(departure, errors, rows)

    def is_spread_like(self, departure: Departure, errors: Tensor) -> bool:
        """Whether the output's error is as evenly spread over its elements as those are."""
        roots = self._roots(departure, departure.stored(self.exact + errors) - self.exact).flatten(1)
        own = self._roots(departure, departure.error)
        evenness = (roots.mean(1) / roots.pow(4).mean(1) ** (1 / 4)).nan_to_num(0).min()
        return bool(own.mean() / own.pow(4).mean() ** (1 / 4) >= evenness * thresholds.AS_EVEN)

    def _roots(self, departure: Departure, errors: Tensor) -> Tensor:
        """Of the excess. A few large errors hardly move their mean."""
        excess: Tensor = (errors.abs() - departure.half_ulp).clamp_min(0) / self.deviation
        return excess.nan_to_num(0, 0, 0).sqrt()

    def follows_more(self, departure: Departure, errors: Tensor, effect: Tensor) -> bool:
        """Whether the output's error has the effect's direction far more than such errors do, whatever their size."""
        scaled = torch.cat([departure.error[None], errors.nan_to_num(0, 0, 0)]) / self.total_deviation
        direction = (effect / self.total_deviation).flatten()[None]
        own, *theirs = torch.nn.functional.cosine_similarity(scaled.flatten(1), direction).tolist()
        by_chance = max(math.hypot(*theirs) / math.sqrt(len(theirs)), 1 / math.sqrt(direction.numel()))
        return bool(own > thresholds.UNLIKE_THE_REST * by_chance)

    def chance_of_fit(self, errors: Tensor, effect: Tensor, left_over: float, is_plain: bool) -> float:
        """That a kernel with such errors comes so near to the effect. Unless that is plain, any multiple of it will do.

        The errors spread along some principal directions. They have to be that near along each one by itself, but for
        the one that a multiple gives free.
        """
        runs, effect = (errors.nan_to_num(0, 0, 0) / self.deviation).flatten(1), (effect / self.deviation).flatten()
        squares, mixtures = torch.linalg.eigh((runs @ runs.T).cpu())
        counts = squares > squares[-1] * _NEGLIGIBLE
        spreads = (squares[counts] / len(runs)).sqrt()
        along = (mixtures.T @ (runs @ effect).cpu())[counts] / squares[counts].sqrt()
        size = float(effect.norm())
        # If the runs have shown all their directions, and the effect mostly lies in none of them, no luck helps.
        if not counts.all() and along.norm() < size / 2:
            return 0
        chance = float((left_over * size / (spreads if is_plain else spreads[:-1])).clamp_max(1).prod())
        # A rounding is bounded, so from two deviations on its chance falls off at least as a normal one does.
        beyond = max(size / float(spreads.norm()) - 2, 0) if len(spreads) else math.inf
        return chance * math.exp(-(beyond**2) / 2)

    def resolution(self, departure: Departure, effect: Tensor) -> float:
        """The share of the effect by which the changed value could be off, and yet give the output as well."""
        for share in _SHARES:
            sides = (departure.beside(departure.exact + sign * share * effect) for sign in (1, -1))
            if all(self.misfit(each) > 2 * self.misfit(departure) + 1 for each in sides):
                return share
        return 1


def _independent(errors: Tensor) -> float:
    """How many roundings the errors of a run come from, going by how much their sum of squares varies among the runs.

    The square of one uniform error has a variance of 0.8 times its squared mean.
    """
    squares = errors.square()
    sums = (squares / squares.mean(0)).nan_to_num(0).flatten(1).sum(1)
    return float((0.8 / (sums / sums.mean()).var()).nan_to_num(1).clamp_min(1))


def share_in_excess(deviation_in_ulps: Tensor) -> Tensor:
    """The share of a normal error's square that shows beyond the last rounding.

    A small error d crosses a rounding boundary with a chance of d / ulp, and then exceeds it by a uniform share of d.
    That gives E|d|^3 / (3 ulp), or 0.53 deviations / ulp of the square. A large error shows whole.
    """
    return -torch.expm1(-0.53 * deviation_in_ulps.nan_to_num(math.inf))


def least_deviations(exact: Tensor, unit: float) -> Tensor:
    """What any kernel may err in its last few steps."""
    return _raised(exact.abs()).mul_(thresholds.LEAST_NOISE * unit)


def pooled(own: Tensor) -> Tensor:
    """Each element's deviation, from the root mean square of its `own` simulated errors, and from its neighbours'."""
    if own.shape[-2] == 1:
        return _raised(own)
    columns = _root_mean_square((own / _root_mean_square(own, -1)).nan_to_num_(0), -2)
    # A column may be quieter than the others, but few rows would often make it seem so.
    luck = 1 + thresholds.LUCK_OF_COLUMNS / math.sqrt(own.shape[-2])
    return _raised(own, columns.mul(luck).clamp_max_(1).clamp_(min=columns))


def _raised(own: Tensor, columns: Tensor | None = None) -> Tensor:
    """A few runs often understate an element's deviation, so it is raised toward what its row and column suggest."""
    suggested = _root_mean_square(own, -1)
    most = _geometric_mean(own, -1).mul_(2).add(own, alpha=thresholds.MOST_POOLING)
    return most.clamp_(max=suggested if columns is None else suggested * columns).clamp_(min=own)


def _geometric_mean(sizes: Tensor, axis: int) -> Tensor:
    """Of those that are not zero. It is the size of a usual one, however large a few are."""
    return sizes.log().nan_to_num_(neginf=math.nan).nanmean(axis, keepdim=True).exp_().nan_to_num_(0)


def _root_mean_square(values: Tensor, axis: int) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(values, dim=axis, keepdim=True)
    return norms.div_(math.sqrt(values.shape[axis]))


def _with_short_gaps(rows: Tensor) -> Tensor:
    """The marked rows of each matrix, and those between two that are too close for a whole tile to part them."""
    reach = (_LEAST_TILE - 1) // 2

    def grown(marks: Tensor) -> Tensor:
        return torch.max_pool1d(marks.float(), 2 * reach + 1, stride=1, padding=reach) > 0

    # Growing the marks closes the short gaps. The gaps that are left then grow back to their size.
    long_gaps = grown(~grown(rows))
    return ~long_gaps
