"""Works out from one row of attention's output which keys that query saw, where no known mask gives the output."""

from typing import NamedTuple

import torch

from gemmrepro.judge import thresholds
from gemmrepro.judge.judgement import Reason, reason
from gemmrepro.judge.places import TILE
from gemmrepro.references.attention import Softmax, ranges_of, softmaxes_in
from gemmrepro.references.graph import Node, edited, steps_to
from gemmrepro.references.inquiry import OutputInquiry
from gemmrepro.references.lines import described
from gemmrepro.references.operators import SOFTMAXES, source

Tensor = torch.Tensor

_FAR_BELOW = 1e3  # a score that is so far below the largest has been masked
_MOST_MOVES = 8  # each adds or takes away one range of keys
_MOST_EDGES = 256  # at which such a range may start or end


class _Query(NamedTuple):
    weights: Tensor  # of every key, masked or not, before they are divided by their sum
    values: Tensor  # keys x width
    visible: Tensor


def keys_seen(whole: OutputInquiry) -> Reason | None:
    """For the query whose output is worst. None unless some set of keys gives that output."""
    softmaxes = [each for each in softmaxes_in(whole) if each.is_attention and each.node.kind in SOFTMAXES]
    if len(softmaxes) != 1 or whole.node.shape[-1] < thresholds.ENOUGH:
        return None
    index = whole.worst_index()
    inquiry = whole.within(whole.window.row_of(index))
    query = _query(inquiry, softmaxes[0])
    if query is None:
        return None
    out, scale = inquiry.departure.out.flatten(), inquiry.yardstick.total_deviation.flatten()
    seen = query.visible
    first = distance = _distances(query, seen[None], out, scale)[0]
    for _ in range(_MOST_MOVES):
        seen, distance = _best_move(query, seen, out, scale, distance)
    if not distance <= min(thresholds.LEFT_OVER * first, thresholds.TOO_LOUD * len(out) ** 0.5):
        return None
    extra, missed = ranges_of(seen & ~query.visible), ranges_of(query.visible & ~seen)
    row = whole.window.index_in_whole(index)[:-1]
    return reason("keys-seen", row=row, extra=extra, missed=missed, step=described(softmaxes[0].node))


def _query(inquiry: OutputInquiry, softmax: Softmax) -> _Query | None:
    """None unless the window's one row is one row of weights times the values."""
    masks = {mask.step: mask for mask in softmax.masks}

    def unmasked(old: Node, node: Node) -> Node:
        if old not in masks:
            return node
        return max(
            (new for each, new in zip(old.inputs, node.inputs, strict=True) if each is not masks[old].given), key=_size
        )

    def parts(output: Node) -> tuple[Tensor, Tensor] | None:
        product = source(inquiry.window.of(output))
        weights = [node for node in steps_to([product]) if node.kind in SOFTMAXES]
        if product.kind not in ("mm", "bmm") or [source(product.args[0])] != weights:
            return None
        # A row of the values' gradient is such a product too, but of a column of the weights.
        if (
            product.size != product.shape[-1]
            or weights[0].size != product.args[0].shape[-1]
            or weights[0].shape[-1] == 1
        ):
            return None
        return inquiry.whole(weights[0].args[0]).flatten(), inquiry.whole(product.args[1]).flatten(0, -2)

    masked, bare = parts(inquiry.node), parts(edited([inquiry.node], unmasked)[0])
    if masked is None or bare is None:
        return None
    visible = masked[0] > masked[0].max() - _FAR_BELOW
    scores = masked[0].where(visible, bare[0])
    return _Query((scores - scores.max()).exp(), masked[1].nan_to_num(0, 0, 0), visible)


def _size(node: Node) -> int:
    return node.size * (source(node).kind != "full")


def _distances(query: _Query, sets: Tensor, out: Tensor, scale: Tensor) -> Tensor:
    weights = query.weights * sets
    return _from_sums(weights @ query.values, weights.sum(1), out, scale)


def _from_sums(weighted: Tensor, totals: Tensor, out: Tensor, scale: Tensor) -> Tensor:
    distances: Tensor = ((weighted / totals[:, None] - out) / scale).norm(dim=1).nan_to_num(torch.inf)
    return distances


def _best_move(query: _Query, seen: Tensor, out: Tensor, scale: Tensor, distance: Tensor) -> tuple[Tensor, Tensor]:
    """The set after adding or removing the range, or the one key, that helps most. A move has to help by a fifth."""
    count, device = len(seen), seen.device
    step = 1 if count <= _MOST_EDGES else TILE * -(-count // (TILE * _MOST_EDGES))
    keys = torch.arange(count, device=device)
    changes = keys[1:][seen[1:] != seen[:-1]][:_MOST_EDGES]
    # An earlier move ended on the coarse grid, so the true edge may be at any key within a step of it.
    nearby = (changes[:, None] + torch.arange(-step, step, device=device)).clamp(0, count).flatten()[: 2 * _MOST_EDGES]
    edges = torch.unique(torch.cat([keys[::step], changes, nearby, keys.new_tensor([count])]))
    starts, ends = torch.cat([torch.combinations(edges), torch.stack([keys, keys + 1], 1)]).T
    terms = torch.cat([query.values, query.values.new_ones(count, 1)], 1) * query.weights[:, None]
    now, best = terms[seen].sum(0), (seen, distance)
    for adds in (True, False):
        running = torch.nn.functional.pad((terms * (seen != adds)[:, None]).cumsum(0), (0, 0, 1, 0))
        sums = now + (running[ends] - running[starts]) * (1 if adds else -1)
        # Of ranges that differ only in keys with no weight, the shortest claims the least.
        distances = _from_sums(sums[:, :-1], sums[:, -1], out, scale) * (1 + (ends - starts) / count / 100)
        place = int(distances.argmin())
        if distances[place] < min(best[1], distance * 4 / 5):
            best = seen.masked_fill((keys >= starts[place]) & (keys < ends[place]), adds), distances[place]
    return best
