"""Random calls, aimed at the places where kernels go wrong."""

import math
from random import Random
from typing import Any

from gemmrepro.hunting.calls import SIZES, Call
from gemmrepro.hunting.keywords import LARGEST_SIZE
from gemmrepro.hunting.space import Space
from gemmrepro.operation.operands import SIDES

TILES = (8, 16, 32, 64, 128, 256)

_ANY = LARGEST_SIZE  # as far as the space reaches
# The usual upper ends of m, n and k, and how often each kind of shape is drawn.
_KINDS = {
    (8, 8, 8): 1,  # tiny
    (80, 80, 160): 6,
    (300, 300, 300): 4,  # several tiles each way
    (_ANY, 24, 48): 0.7,  # tall
    (24, _ANY, 48): 0.7,  # wide
    (1100, 300, 48): 0.5,  # groups of tiles
    (300, 1100, 48): 0.5,
    (4, 600, 1100): 0.5,  # nearly a vector, on either side
    (600, 4, 1100): 0.5,
    (40, 40, 2200): 2,
    (16, 16, _ANY): 2,  # libraries split a long K when there are few tiles
    (200, 200, 8400): 0.5,
    (1300, 1300, 1300): 0.4,  # large problems get tiles of their own
    (2200, 2200, 80): 0.15,  # more tiles than a GPU runs at once
}
# Many kernels take only multiples of some step, or have a fast path for them. This is how often each step is drawn.
_STEPS = {1: 9, 8: 4, 16: 4, 64: 1.5, 128: 1.5}
# How often a size does not follow the call's step. In a model, N and K are aligned and M is any number of tokens.
_OWN_STEP_SHARES = {"m": 0.35, "n": 0.15, "k": 0.1}
_ONE_SHARE = 0.03  # of sizes; kernels have paths of their own for vectors
_EQUAL_SIZES_SHARE = 0.06
# Inputs with more elements take longer to make than a call takes to run, so they are kept that much less often.
_SMALL_INPUTS = 2**19
_DRAWS_OF_A_SHAPE = 3
_PLAIN_SHARE = 0.4  # of calls, in which all tensors lie as plainly as they can
_CHANGED_SHARE = 0.35  # of the ways to lie in the other calls, and of the changes to the data
_HUGE_SHARE = 0.05
_LAYOUT_KINDS = ("layout", "padding", "offset")

FEW_FOR_STATISTICS = 256  # elements; on ordinary data, a smaller output that passes says little
_JUDGED_LINES = 64
_SMALL_SHARE = 0.85
_LONGEST_ORDINARY_K = 8400  # the judge's time grows with it
# With one term, no sum can excuse an error. With many, a narrow accumulator shows.
_KS_FOR_ORDINARY_DATA = ((256, 1024), (1, 1), (16, 256))
MOST_TERMS = 2**28  # an experiment is not made larger than this


def draw(space: Space, random: Random) -> Call:
    for _ in range(_DRAWS_OF_A_SHAPE):
        step = _step(random)
        m, n, k = _shape(space, random, step)
        if random.random() * (m + n) * k < _SMALL_INPUTS:
            break
    call = Call(m, n, k, _choices(space, random, step), seed=random.getrandbits(32))
    return _with_huge_stride(space, random, call) if "huge_a" in space.choices else call


def _shape(space: Space, random: Random, step: int) -> tuple[int, int, int]:
    (ends,) = random.choices(list(_KINDS), list(_KINDS.values()))
    sizes = {}
    for name, end in zip(SIZES, ends, strict=True):
        own_step = _step(random) if random.random() < _OWN_STEP_SHARES[name] else step
        is_one = random.random() < _ONE_SHARE
        sizes[name] = space.nearest(name, 1) if is_one else _allowed_size(space, random, name, end, own_step)
    if random.random() < _EQUAL_SIZES_SHARE:
        names = random.sample(SIZES, random.choice((2, 3)))
        least = min(sizes[name] for name in names)
        sizes |= {name: space.nearest(name, least) for name in names}
    return sizes["m"], sizes["n"], sizes["k"]


def draw_ordinary(space: Space, random: Random, turn: int, is_small: bool) -> Call:
    """Any shape with enough elements for the judge's statistics. Every other one has a K that tells the most.

    The judge is slow, so an output that it is likely to see is mostly small. Its sizes keep their remainders.
    """
    call = draw(space, random)
    if is_small and random.random() < _SMALL_SHARE:
        call = call.having(**{name: space.nearest(name, (call[name] - 1) % _JUDGED_LINES + 1) for name in ("m", "n")})
    k = min(call.k, _LONGEST_ORDINARY_K)
    if turn % 2 == 0:
        shortest, longest = _KS_FOR_ORDINARY_DATA[turn // 2 % len(_KS_FOR_ORDINARY_DATA)]
        alignment = math.gcd(call.k, 16)  # that of the drawn K, which the kernel may need
        k = round_up(random.randint(shortest, longest), alignment)
    longer = "m" if call.m > call.n else "n"
    size = call[longer] * math.ceil(FEW_FOR_STATISTICS / (call.m * call.n))
    return call.having(exact=False, k=space.nearest("k", k), **{longer: space.nearest(longer, size)})


def neighbour(space: Space, random: Random, call: Call) -> Call:
    """The call with new data and one thing changed, so that a change in its outcome has one cause."""
    call = call.having(seed=random.getrandbits(32))
    if space.varied and random.random() < 0.3:
        name = random.choice(space.varied)
        others = [value for value in space.choices[name] if value != call[name]]
        return call.having(**{name: random.choice((others[0], random.choice(others)))})
    name = random.choice([name for name in SIZES if len(space.sizes[name]) > 1] or SIZES)
    changed = call.having(**{name: other_size(space, random, name, call[name])})
    return changed if changed.terms <= max(MOST_TERMS, call.terms) else call


def other_size(space: Space, random: Random, name: str, size: int) -> int:
    """Close by, or anywhere up to twice as large. Many of the latter keep the alignment or the last, partial tile."""
    way = random.random()
    if way < 0.4:
        distance = random.choice((1, 1, 2, 4, *TILES)) * space.sizes[name].step
        return space.nearest(name, size + random.choice((-1, 1)) * distance)
    if way < 0.6:
        tile = random.choice(TILES[2:])
        return space.nearest(name, size % tile + tile * random.randint(0, max(4, 2 * size // tile)))
    step = random.choice((1, math.gcd(size, random.choice((8, 16)))))
    return space.nearest(name, _size(random, max(300, 2 * size), step))


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _step(random: Random) -> int:
    return random.choices(list(_STEPS), list(_STEPS.values()))[0]


def _allowed_size(space: Space, random: Random, name: str, end: int, step: int) -> int:
    allowed = space.sizes[name]
    start = allowed[0] // TILES[-1] * TILES[-1]
    size = start + _size(random, min(end, max(allowed[-1] - start, TILES[0])), max(step, math.gcd(allowed.step, 128)))
    return space.nearest(name, size) if allowed[0] <= size <= allowed[-1] else random.choice(allowed[:end])


def _size(random: Random, end: int, step: int) -> int:
    """A multiple of the step: at the edge of a tile or of a power of two, or small, or anywhere up to `end`."""
    way = random.random()
    if way < 0.5:
        tile = random.choice([tile for tile in TILES if tile <= max(end, TILES[0])])
        tiles = max(end // tile, 1)
        edge = tile * (random.randint(1, tiles) if way < 0.35 else 2 ** random.randrange(tiles.bit_length()))
        return max(round_up(edge, step) + random.choice((-step, 0, step)), step)
    if way < 0.7:
        return round_up(round(float(end ** random.random())), step)
    return round_up(random.randint(1, end), step)


def _choices(space: Space, random: Random, step: int) -> dict[str, Any]:
    choices = dict(space.plainest)
    is_plain = random.random() < _PLAIN_SHARE
    for name in space.varied:
        values = space.choices[name]
        if name in ("nan_around", "large_values"):
            choices[name] = random.random() < _CHANGED_SHARE
        elif name in space.options or not name.startswith((*_LAYOUT_KINDS, "huge")):
            choices[name] = random.choice(values)
        elif name.startswith(_LAYOUT_KINDS) and not is_plain and random.random() < _CHANGED_SHARE:
            aligned = [value for value in values[1:] if isinstance(value, int) and value % min(step, 16) == 0]
            choices[name] = random.choice(aligned if aligned and random.random() < 0.5 else values[1:])
    return choices


def _with_huge_stride(space: Space, random: Random, call: Call) -> Call:
    if random.random() >= _HUGE_SHARE:
        return call
    side = random.choice(SIDES)
    huge = random.choice(space.choices[f"huge_{side}"][1:])
    call = call.having(**{f"huge_{side}": huge})
    if huge == "stride":  # each line takes 2 GiB
        rows, columns = "mk" if side == "a" else "kn"
        lines = columns if call[f"layout_{side}"] == "column" else rows
        call = call.having(**{lines: space.nearest(lines, random.randint(2, 1 + space.memory // 2**31))})
    return call
