"""Calls that put a rule to the test.

A few conditions can fit any handful of failures. So an experiment takes a size that the rule names, and gives it a
value that has not been seen to fail, on either side of the rule. Or it changes any one other thing.
"""

from collections.abc import Iterator
from random import Random

from gemmrepro.hunting.calls import SIZES, Call
from gemmrepro.hunting.drawing import MOST_TERMS, neighbour, other_size
from gemmrepro.hunting.space import Space
from gemmrepro.hunting.suspects import Suspect

_AIMED_SHARE = 0.5
_DRAWS = 30  # to find a size on the wanted side of the rule
_SMALL_TERMS = 2**21
_RECENT = 200  # failures


def experiment(space: Space, random: Random, suspect: Suspect) -> Call:
    """Failures lead to further ones, which would grow without end if large ones were not passed over."""
    anchors = [anchor.call for anchor in suspect.anchors]
    most_terms = max(_SMALL_TERMS, *(4 * call.terms for call in (*anchors, suspect.example.call)))
    recent = [call for call in suspect.failing[-_RECENT:] if call.terms <= most_terms] or anchors
    start = random.choice(random.choice((anchors, [suspect.example.call], recent, recent)))
    named = [name for name in SIZES if name in suspect.topics(only_specific=True)]
    if not named or random.random() >= _AIMED_SHARE:
        return neighbour(space, random, start)

    name = random.choice(named)
    failing_sizes, wants_inside = {call[name] for call in recent}, random.random() < 0.5
    sizes = dict(zip(SIZES, start.shape, strict=True))
    clause = random.choice(suspect.clauses)
    conditions = [each for each in clause if each.name in SIZES and (each.other or each.name) in SIZES]
    for _ in range(_DRAWS):
        sizes[name] = other_size(space, random, name, start[name])
        is_inside = all(each.holds(sizes) for each in conditions)
        if sizes[name] not in failing_sizes and (is_inside or not wants_inside):
            break
    call = start.having(**sizes, seed=random.getrandbits(32))
    return call if call.terms <= max(MOST_TERMS, start.terms) else start


def below_the_smallest(space: Space, suspect: Suspect) -> Iterator[Call]:
    """Where shrinking stopped there may be a limit, but a tiny call that is right says little. These are larger."""
    for name in SIZES:
        size, least = suspect.smallest.call[name], space.sizes[name][0]
        for smaller in sorted({size - space.sizes[name].step, size * 3 // 4, size // 2, least}):
            if least <= smaller < size:
                yield suspect.example.call.having(**{name: space.nearest(name, smaller)})


def at_limits(space: Space, random: Random, suspect: Suspect) -> Iterator[Call]:
    """Both sides of each limit on a size, and somewhere past it."""
    for condition in (each for clause in suspect.clauses for each in clause):
        is_plain_size = condition.name in SIZES and not (condition.other or condition.period or condition.tile > 1)
        if is_plain_size and condition.test in (">", "<=", "="):
            limit = condition.value
            for size in (limit, limit + 1, limit + random.randint(1, max(limit, 1))):
                start = random.choice((suspect.smallest, suspect.example)).call
                yield start.having(**{condition.name: space.nearest(condition.name, size)})
