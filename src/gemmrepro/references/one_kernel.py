"""The screen's simulated kernel. Each of its rounding errors has the usual size, and only a random sign.

So one run is enough to show how large the noise is, also where an element's error comes from a single rounding. Where
it comes from two or three, those may cancel. Further runs have the same signs, but turn all those of some roundings
over, as the rows of a Hadamard matrix do. In the mean square of such runs, no two roundings cancel.

Attention's weights are the exception. A trained model often gives two large ones to like values, and their errors would
cancel in a whole row. So the deviation of their sum is worked out, which also takes fewer passes over the weights.
"""

import math
from collections.abc import Hashable
from functools import cache, lru_cache

import torch

from gemmrepro.judge import thresholds
from gemmrepro.references.graph import Node, steps_to, users_of
from gemmrepro.references.luck import Luck
from gemmrepro.references.operators import APPROXIMATED, PRODUCTS, REARRANGING, SOFTMAXES, significant_bits, terms
from gemmrepro.references.precision import Precision
from gemmrepro.references.simulation import Simulation, last_roundings

Tensor = torch.Tensor
aten = torch.ops.aten

_USUAL_ROUNDING = 0.42  # the deviation of one rounding's relative error, in unit roundoffs
_SIGNS = 1 << 16  # so many are drawn, once
# Of a rounding, what a row's largest weight has. On a CPU the quick exponential of 0 is not quite 1, but rounds to it.
_SHARE_OF_LARGEST = 0.03


class OneKernel(Simulation):
    """It has the fp32 noise only of products and of approximated functions. `LEAST_NOISE` stands in for the rest."""

    def __init__(self, precision: Precision, outputs: list[Node], device: torch.device, run: int = 0) -> None:
        super().__init__(precision, Luck(1, run, device), last_roundings(outputs))
        steps = steps_to(outputs)
        self._users, self._run = users_of(steps), run
        self.roundings = 0
        self._level_of_weights: dict[Node, float] = {}  # by the product in which they weigh attention's values
        # Where a rounding to 16 bits follows, that is far louder than a product, whose noise is then not worth a pass.
        self._drowned: set[Node] = set()
        for node in reversed(steps) if precision.inputs else ():
            if node in self._drowned or node.kind in PRODUCTS or (node.rounds and node not in self._last):
                self._drowned.update(node.inputs)

    def edit(self, old: Node, node: Node) -> Node:
        node = super().edit(old, node)
        if old in self._level_of_weights:
            weights, values = (self._new[each] for each in old.args)
            variance = old.with_args([weights.then(squared_weights), values.then(aten.square.default)])
            level, number = self._next(self._level_of_weights[old])
            node = self._new[old] = node.then(shifted, variance.then(aten.sqrt.default), level, number)
        return node

    def _rounded(self, node: Node, dtype: torch.dtype, old: Node) -> Node:
        level = _USUAL_ROUNDING * 2.0 ** -significant_bits(dtype)
        if product := self._product_weighted_by(old):
            self._level_of_weights[product] = level
            self._drowned.add(product)
            return node
        return node.then(signed, *self._next(level))

    def _product_weighted_by(self, softmax: Node) -> Node | None:
        """That of attention's values, if the reference does not round these weights and has no other use for them."""
        if softmax.kind not in SOFTMAXES or softmax.rounds:
            return None
        weights = softmax
        while len(self._users[weights]) == 1 and not weights.rounds:
            (user,) = self._users[weights]
            if user.kind not in REARRANGING:
                return user if user.kind in ("mm", "bmm") and user.args[0] is weights else None
            weights = user
        return None

    def _jittered(self, node: Node, own: float, common: float, key: Hashable) -> Node:
        return node.then(signed, *self._next(own))

    def _blurred(self, node: Node, size: Node | float, level: float) -> Node:
        return node.then(shifted, size, *self._next(level))

    def _in_working_format(self, old: Node, node: Node) -> Node:
        if old.kind in APPROXIMATED:  # no later rounding drowns that, since a small result has the error of a large one
            return self._with_error_of_function(old, node)
        is_drowned = old in self._drowned or (self._precision.inputs and node is not old)
        if old.kind not in PRODUCTS or is_drowned or (old.rounds and old not in self._last):
            return node
        level = thresholds.NOISE_OF_ARGUMENTS + thresholds.NOISE_OF_SUMS * math.sqrt(terms(old))
        # Noise in the last factor is quick to make, since that is the smaller in attention, and it has the keys.
        args, place = list(node.args), PRODUCTS[old.kind][0 if old.kind == "convolution_backward" else -1]
        args[place] = args[place].then(signed, *self._next(thresholds.SCREENED_PRODUCTS * level * self._precision.unit))
        return node.with_args(args)

    def _with_row_term(self, old: Node, node: Node, deviation: float) -> Node:
        factors = node.args[0].inputs
        is_plain = old.args[0].kind == "mul" and old.args[1:] in ([[-1], True], [[len(old.shape) - 1], True])
        if not is_plain or len(old.shape) < 2 or [each.shape for each in factors] != [old.args[0].shape] * 2:
            return super()._with_row_term(old, node, deviation)
        return node.then(with_row_error, *factors, *self._next(deviation))

    def _next(self, level: float) -> tuple[float, int]:
        """The level of one more rounding, with its sign in this run, and its number."""
        self.roundings += 1
        is_turned = (self.roundings & self._run).bit_count() % 2
        return -level if is_turned else level, self.roundings


class ThoroughKernel(OneKernel):
    """With the noise of every step, as the full judgement has it. That takes about three times as long to play."""

    _in_working_format = Simulation._in_working_format


@cache
def _signs(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        drawn = torch.randint(2, (2 * _SIGNS,), generator=torch.Generator().manual_seed(0), device="cpu")
        return (drawn * 2 - 1).to(device, torch.float64)


@lru_cache(maxsize=32)
def _factors(device: torch.device, level: float) -> Tensor:
    with torch.inference_mode(False):
        return 1 + level * _signs(device)


def _spread(table: Tensor, x: Tensor, number: int) -> Tensor:
    """In the shape of x. Each `number` has others. Each row has those of the row before, moved along, which takes no
    memory."""
    strides = [2 * place + 1 for place in reversed(range(x.ndim))]
    count = 1 + sum(size * stride for size, stride in zip(x.shape, strides, strict=True))
    table = table if count <= _SIGNS else table.repeat(count // _SIGNS + 2)
    return table.as_strided(x.shape, strides, number * 101 % _SIGNS)


def signed(x: Tensor, level: float, number: int) -> Tensor:
    return x * _spread(_factors(x.device, level), x, number)


def shifted(x: Tensor, size: Tensor | float, level: float, number: int) -> Tensor:
    signs = _spread(_signs(x.device), x, number)
    return x.addcmul(size, signs, value=level) if isinstance(size, Tensor) else x.add(signs, alpha=level * size)


def squared_weights(x: Tensor) -> Tensor:
    """Flash kernels divide by the sum last, so they hold each row's largest weight exactly, and it hardly counts.

    A kernel that does not is no worse for it, but on rows with one large weight it needs the full judgement.
    """
    squares = x.square()
    largest, place = squares.max(-1, keepdim=True)
    return squares.scatter_(-1, place, largest * _SHARE_OF_LARGEST**2)


def with_row_error(total: Tensor, first: Tensor, second: Tensor, level: float, number: int) -> Tensor:
    """One draw for a whole row could be near zero by luck, so each row gets the size that its error usually has.

    That is the size of dO * O. For values with a mean of zero it follows from the two factors of the sum's terms. For
    any others it is the size of the sum itself, over the rows.
    """
    of_factors = norm(first, -1) * norm(second, -1) * math.sqrt(2 / first.shape[-1])
    of_sums = norm(total, -2) / math.sqrt(total.shape[-2])
    return total.addcmul(torch.hypot(of_factors, of_sums), _spread(_signs(total.device), total, number), value=level)


def norm(tensor: Tensor, axis: int | None = None) -> Tensor:
    found: Tensor = torch.linalg.vector_norm(tensor, dim=axis, keepdim=axis is not None)
    return found
