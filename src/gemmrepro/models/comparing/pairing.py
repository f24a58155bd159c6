"""Which product of one run is which of the other."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence

from gemmrepro.models.model_run import HashedProduct

Pair = tuple[int, int]  # indices into the steps of the left run and of the right one
Steps = dict[int, HashedProduct]  # some of one run's, by their indices


def pair_steps(left: Sequence[HashedProduct], right: Sequence[HashedProduct]) -> list[Pair]:
    """By module and by their order in it. The pairs are in the order of the left run."""
    ours, theirs = dict(enumerate(left)), dict(enumerate(right))
    # Compiled code has no modules, so its products are known by their weights.
    pairs = [(i, j) for i, j in _by_right_matrix(ours, theirs) if left[i].compiled or right[j].compiled]
    for module in _grouped(*_without(ours, theirs, pairs), lambda step: (step.place.path, step.place.backward)):
        pairs += _in_module(*module)
    return sorted((i, j) for i, j in pairs if _should_agree(left[i], right[j]))


def _in_module(left: Steps, right: Steps) -> list[Pair]:
    """One run may have more because it calls the module more often, as it does when it generates more tokens."""
    if len(left) == len(right):
        return list(zip(left, right, strict=True))
    return [pair for visit in _grouped(left, right, lambda step: step.visit) for pair in _in_one_call(*visit)]


def _in_one_call(left: Steps, right: Steps) -> list[Pair]:
    """One run may have more because its tokens go to more experts, or because its attention is not fused."""
    if len(left) == len(right):
        return list(zip(left, right, strict=True))
    pairs = _by_right_matrix(left, right)
    left, right = _without(left, right, pairs)
    if len(left) > len(right):
        return pairs + [(i, j) for j, i in _by_n_and_k(right, left)]
    return pairs + _by_n_and_k(left, right)


def _by_right_matrix(left: Steps, right: Steps) -> list[Pair]:
    def matrix(step: HashedProduct) -> Hashable:
        return step.hashes.get("b") or step.hashes.get("weight"), step.place.backward

    return [pair for users in _grouped(left, right, matrix) for pair in zip(*users, strict=False)]


def _by_n_and_k(fewer: Steps, more: Steps) -> list[Pair]:
    """Each takes the next one that has its n and k, which do not change with the batch."""
    pairs, remaining = [], deque(more)
    for i, step in fewer.items():
        partner = next((j for j in remaining if more[j].shape[-2:] == step.shape[-2:]), None)
        if partner is not None:
            pairs.append((i, partner))
            while remaining and remaining[0] <= partner:
                remaining.popleft()
    return pairs


def _grouped(left: Steps, right: Steps, key: Callable[[HashedProduct], Hashable]) -> Iterable[tuple[Steps, Steps]]:
    groups: dict[Hashable, tuple[Steps, Steps]] = defaultdict(lambda: ({}, {}))
    for side, steps in enumerate((left, right)):
        for index, step in steps.items():
            groups[key(step)][side][index] = step
    return groups.values()


def _without(left: Steps, right: Steps, pairs: Sequence[Pair]) -> tuple[Steps, Steps]:
    ours, theirs = {i for i, _ in pairs}, {j for _, j in pairs}
    return {i: x for i, x in left.items() if i not in ours}, {j: x for j, x in right.items() if j not in theirs}


def _should_agree(left: HashedProduct, right: HashedProduct) -> bool:
    """Not if one adds a bias that the other may leave to a later operator, as compiled code does."""
    left_adds, right_adds = (bool(step.hashes.keys() & {"bias", "c"}) for step in (left, right))
    return left_adds == right_adds or (left.is_module and right.is_module)
