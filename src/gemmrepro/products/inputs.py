"""The values of a product's inputs, made from a seed on the CPU. Hunts and probes both take theirs from here.

Exact inputs cannot round. Each term is -1, 0 or 1 times a few factors of at most 2, and each column of b has so few
terms that no sum of them, with the bias and c, exceeds 256. bf16 holds every whole number up to there, and so does
every wider format. So any order of adding, and any narrow step but quantising, gives the same result.
"""

import math
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import ml_dtypes
import numpy as np

from gemmrepro.core.formats import FORMATS, Array, DType, is_integer
from gemmrepro.errors import InputError
from gemmrepro.products.blocks import per_line
from gemmrepro.products.call import Problem
from gemmrepro.products.operands import OPERANDS, SIDES, Side, companions

Window = tuple[int, int]  # the first k, and the one after the last

INTEGER_SCALE = 1 / 64  # keeps sums of large integers inside fp16
_LARGEST_ADDEND = 8
_LARGEST_SUM = 256 - 3 * _LARGEST_ADDEND  # the bias is added once, and c up to twice
_KEPT_AT_EACH_END = 4  # terms that thinning spares, since loops go wrong at their ends
_LARGE_TERM = 1500  # fp16 still holds every sum with such a term, but bf16 no longer does
_LARGE_FACTOR = 2**7  # fp16 still holds ordinary inputs times this, but not the sums of their products
_INTEGER_SPREAD = 100  # ordinary whole numbers lie at most this far from the middle of their format
_SHIFTS = (-2, -4)  # each is a multiple of every exact scale
_TWO_OF_FOUR = np.array([[place in kept for place in range(4)] for kept in combinations(range(4), 2)])


class Inexact(InputError):
    """The problem's formats cannot hold inputs that cannot round."""


@dataclass(frozen=True)
class ExactPattern:
    """A hunt varies everything at once. A probe varies one thing at a time, to tell which the fault needs."""

    signs: bool = True  # otherwise every term is 1
    addends: bool = True  # otherwise c and the bias are zero
    scales: bool = True  # otherwise each scale, zero point and shift is the same throughout
    large_first_term: bool = False
    window: Window | None = None  # b stands for zero outside it. Without one, each column keeps its own random terms


def with_exact_values(problem: Problem, seed: int, pattern: ExactPattern, zeros_of_a: Array | None = None) -> Problem:
    """The problem's numbers must be exact already. `zeros_of_a` is true wherever `a` must stand for zero."""
    random = np.random.default_rng(seed)
    tensors = problem.spelled_out()
    for name in problem.extras:
        tensors[name] = _pick(random, problem, name, _exact_values(problem, name, pattern))
    for side in SIDES:
        terms = _terms(random, problem, side, pattern, tensors)
        if side == "a":
            _set_zeros(random, terms, problem, zeros_of_a)
        tensors[side] = _stored(problem, side, terms, tensors)
    return problem.with_values({name: tensors[name] for name in problem.tensor_names})


def with_ordinary_values(problem: Problem, seed: int, *, is_large: bool, zeros_of_a: Array | None = None) -> Problem:
    """Floats are normal, and whole numbers are spread evenly."""
    random = np.random.default_rng(seed)
    tensors = problem.spelled_out()
    for name in (*SIDES, *problem.extras):
        shape, dtype, like = problem.shape_of(name), FORMATS[problem.format_of(name)], OPERANDS[name].shaped_like
        if name in SIDES or not (OPERANDS[name].is_number or is_integer(dtype)):
            picks = np.frombuffer(random.bytes(2 * math.prod(shape)), np.uint16)
            tensors[name] = _ordinary_values(dtype, is_large and name in SIDES).take(picks).reshape(shape)
        elif OPERANDS[name].neutral == 1:
            typical = INTEGER_SCALE if like in SIDES and is_integer(FORMATS[problem.format_of(like)]) else 1
            tensors[name] = np.asarray(typical * random.uniform(0.5, 1.5, shape), np.float32).astype(dtype)
        else:  # zero points, shifts, and whole numbers that are added
            tensors[name] = _pick(random, problem, name, _exact_values(problem, name, ExactPattern()))
    _set_zeros(random, tensors["a"], problem, zeros_of_a)
    return problem.with_values({name: tensors[name] for name in problem.tensor_names})


def most_terms(problem: Problem) -> int:
    """In one exact sum. Each factor may double a term, and a complex term is two real ones."""
    doublings = sum(map(problem.has, ("alpha", "scale_a", "scale_b"))) + problem.is_complex
    return _LARGEST_SUM >> doublings


def cannot_round(problem: Problem) -> bool:
    """Whether every step of a right kernel is exact on exact inputs."""
    # A kernel may correct for zero points and shifts afterwards, and its sums are large until then.
    has_corrections = any(problem.has(f"{kind}_{side}") for kind in ("zero", "shift") for side in SIDES)
    return problem.activation in (None, "relu") and not has_corrections


def middle_of(dtype: DType) -> int:
    """The usual zero point of a format."""
    return (_largest_integer(dtype) + 1) // 2 if _is_unsigned(dtype) else 0


def _exact_values(problem: Problem, name: str, pattern: ExactPattern) -> range | tuple[int, ...]:
    """What the elements of a tensor beside a and b are drawn from."""
    if not OPERANDS[name].is_number:
        return range(1, _LARGEST_ADDEND + 1) if pattern.addends else (0,)
    if OPERANDS[name].neutral == 1:
        return (1, 2) if pattern.scales else (1,)
    matrix = FORMATS[problem.format_of(OPERANDS[name].shaped_like)]
    has_room = is_integer(matrix) and _largest_integer(matrix) >= 7  # for a term beside the zero point and the shift
    if name.startswith("shift"):
        shifts = _SHIFTS if has_room or matrix.itemsize > 1 else (-2, 0)
        return shifts if pattern.scales else shifts[:1]
    middle = min(middle_of(matrix), _largest_integer(FORMATS[problem.format_of(name)]) - 1)
    if not pattern.scales:
        return (middle or -1,)
    return range(middle - 2, middle + 2) if has_room else (middle - 1, middle)


def _pick(random: np.random.Generator, problem: Problem, name: str, values: range | tuple[int, ...]) -> Array:
    table = np.array(values, np.float32).astype(FORMATS[problem.format_of(name)])
    return np.asarray(table.take(random.integers(0, len(table), problem.shape_of(name), np.int8)))


def _terms(
    random: np.random.Generator, problem: Problem, side: Side, pattern: ExactPattern, tensors: dict[str, Array]
) -> Array:
    """What a or b stands for, before it is scaled. It is in the matrix's own format unless it has yet to be moved."""
    shape, dtype = problem.shape_of(side), FORMATS[problem.format_of(side)]
    zero, shift = tensors.get(f"zero_{side}"), tensors.get(f"shift_{side}")
    has_room_below = zero is not None and zero.astype(np.float32).min(initial=1) >= 1
    has_room_below |= shift is not None and shift.astype(np.float32).max(initial=-2) <= -2
    can_be_negative = (has_room_below or not _is_unsigned(dtype)) and not _is_unsigned(FORMATS[problem.out_dtype])
    least = 1 if not pattern.signs else -1 if can_be_negative else 0
    held_as = dtype if zero is None and shift is None else FORMATS["fp32"]

    if side == "b" and pattern.window is None and problem.k > most_terms(problem):
        terms = _thinned(random, shape, held_as, least, most_terms(problem))
    else:
        terms = _ones_or(least, random, shape, held_as)
    if side == "b" and pattern.window:
        terms[..., : pattern.window[0], :] = 0
        terms[..., pattern.window[1] :, :] = 0
    if pattern.large_first_term:
        first = terms[..., 0] if side == "a" else terms[..., 0, :]
        first *= math.isqrt(_LARGE_TERM * most_terms(problem) // _LARGEST_SUM) | 1  # odd, so that it has many bits
    return terms


def _ones_or(other: int, random: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> Array:
    """Each element is 1 or the other number, at random. Complex ones are so in both parts, unless all are 1."""
    if dtype.kind == "c" and other != 1:
        return _ones_or(other, random, (*shape[:-1], 2 * shape[-1]), np.finfo(dtype).dtype).view(dtype)
    size = math.prod(shape)
    random_bytes = np.frombuffer(random.bytes(math.ceil(size / 8)), np.uint8)
    return _elements_of_bytes(other, dtype).take(random_bytes, axis=0).reshape(-1)[:size].reshape(shape)


@cache
def _elements_of_bytes(other: int, dtype: DType) -> Array:
    """One for each bit. Tables like this one are several times faster than casting to a narrow float."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
    return np.where(bits, 1.0, other).astype(dtype)


def _thinned(random: np.random.Generator, shape: tuple[int, ...], dtype: DType, least: int, count: int) -> Array:
    """Each column of b keeps its own random terms, so that between them the columns cover as much of k as they can."""
    *batches, k, n = shape
    places = random.integers(0, k, (*batches, count, n))
    places[..., : 2 * _KEPT_AT_EACH_END, :] = np.arange(-_KEPT_AT_EACH_END, _KEPT_AT_EACH_END)[:, None]
    b = np.zeros(shape, dtype)
    np.put_along_axis(b, places, _ones_or(least, random, places.shape, dtype), axis=-2)
    return b


def _set_zeros(random: np.random.Generator, a: Array, problem: Problem, zeros: Array | None) -> None:
    if zeros is None and problem.two_of_four:
        fours = _TWO_OF_FOUR[random.integers(0, len(_TWO_OF_FOUR), (*a.shape[:-1], math.ceil(problem.k / 4)))]
        zeros = fours.reshape(*a.shape[:-1], -1)[..., : problem.k]
    if zeros is not None:
        a[zeros] = 0


def _stored(problem: Problem, side: Side, terms: Array, tensors: dict[str, Array]) -> Array:
    """The numbers that stand for these terms times the scale, once the zero point and the shift are applied."""
    if not tensors.keys() & {f"zero_{side}", f"shift_{side}"}:
        return terms
    block = problem.settings().get(f"block_{side}", (1, 1))
    per_element = {}
    for name in companions(side):
        values = np.asarray(tensors.get(name, OPERANDS[name].neutral)).astype(np.float32)
        for axis in (-2, -1):
            values = per_line(values, axis, block[axis], terms.shape[axis])
        per_element[name.partition("_")[0]] = values
    wanted = terms + per_element["zero"] - per_element["shift"] / per_element["scale"]
    dtype = problem.format_of(side)
    stored: Array = wanted.astype(FORMATS[dtype])
    if stored.shape != terms.shape or not np.array_equal(stored.astype(np.float32), wanted):
        raise Inexact(f"`{side}` cannot hold terms of -1, 0 and 1 in {dtype}, with these zero points and shifts")
    return stored


@cache
def _ordinary_values(dtype: DType, is_large: bool) -> Array:
    """One for each 16-bit number."""
    random = np.random.default_rng(0)
    if is_integer(dtype):
        spread = min(_INTEGER_SPREAD, _largest_integer(dtype) - middle_of(dtype))
        return (middle_of(dtype) + random.integers(-spread - 1, spread + 1, 2**16)).astype(dtype)
    half = random.standard_normal(2**15) * (_LARGE_FACTOR if is_large else 1)
    return np.concatenate([half, -half]).astype(dtype)


def _is_unsigned(dtype: DType) -> bool:
    return dtype.name.startswith("uint")


def _largest_integer(dtype: DType) -> int:
    limits = ml_dtypes.iinfo if is_integer(dtype) else ml_dtypes.finfo
    return int(limits(dtype).max)
