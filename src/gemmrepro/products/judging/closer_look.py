"""Two second looks at an output that no plan replays, for faults that the first look would excuse.

Legal kernels are simulated on a sample, in which a fault that keeps to a small part of a large output has next to no
weight. So every part is measured, and those that stand out are judged as if each were an output of its own.
And once it is plain that the inputs were rounded to TF32, what is left of the error is held to full precision.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from gemmrepro.core.formats import Array, round_inputs
from gemmrepro.judge import places
from gemmrepro.judge.judgement import SEVERITY, reason
from gemmrepro.judge.places import Lines
from gemmrepro.judge.steps import joint_explanations
from gemmrepro.judge.thresholds import LEFT_OVER, UNLIKE_THE_REST
from gemmrepro.products.judging.bounds import Bounds
from gemmrepro.products.judging.by_size import explained, weigh
from gemmrepro.products.judging.explanations import is_like_usual_kernel
from gemmrepro.products.judging.finding import Finding
from gemmrepro.products.judging.inspection import Inspection
from gemmrepro.products.judging.residual import Residual
from gemmrepro.products.judging.survey import Survey, survey
from gemmrepro.products.operands import SIDES
from gemmrepro.products.product import Product
from gemmrepro.products.simulation.inputs import TF32_MODES

Shape = tuple[int, int]  # rows and columns

# The kinds of part: short and long pieces of a row or a column, and tiles of three sizes.
_PARTS = ((1, 32), (1, 512), (32, 1), (512, 1), (16, 16), (32, 32), (64, 64))
_MOST_LOOKS = 3
_FEWEST_PARTS = 8  # from which their spread can be told


class _Part(NamedTuple):
    score: float  # how far it is from the rest, in standard errors
    lines: Lines


def look_closer(seen: Inspection, finding: Finding) -> Finding:
    """`finding` excuses the window's error. The result excuses only what the parts that stand out do too."""
    if seen.sample.residual.out.shape == seen.survey.product.shape or not seen.window.excess.any():
        return finding
    # At full precision a part that errs unlike the rest has the worst elements, so the window holds it.
    for lines in _standing_out(seen, only_in_window=finding.verdict == "rounding"):
        part = seen.at(lines)
        found = weigh(part)
        if found.verdict == "rounding" or (found.verdict != "defect" and _is_explained_by_whole(part, found, finding)):
            continue
        hit = seen.survey.as_masks(lines)
        if not found.explanations:
            reasons = [*(each for each in found.reasons if each.code != "throughout"), places.describe_part(hit)]
            where = places.where(hit, batched=bool(seen.survey.product.batch_shape))
            return replace(found, reasons=reasons, is_wrong=None, where=where)
        finding = _joined(finding, found)
    return finding


def _is_explained_by_whole(part: Inspection, found: Finding, whole: Finding) -> bool:
    """Whether a doubt about a part comes only from its having been cut out of an output with narrow partial sums."""
    if "partials" not in chain(*whole.explanations):
        return False
    # The elements of one line can share their error. It is then a single draw, and was chosen for being the worst.
    is_one_line = 1 in part.window.out.shape[1:]
    # Only some of the part's tiles may have such sums.
    is_mixed = found.reasons[0] == reason("unlike-legal", difference="uneven")
    return is_one_line or is_mixed or (bool(found.explanations) and is_like_usual_kernel(part, as_part=True))


def _joined(whole: Finding, part: Finding) -> Finding:
    if whole.verdict == "rounding":
        return part
    explanations = joint_explanations([whole.explanations, part.explanations])
    worse = max(whole, part, key=lambda each: SEVERITY.index(each.verdict))
    first, *others = worse.reasons
    first = replace(first, fields=first.fields | {"explanations": explanations})
    return replace(worse, reasons=[first, *others], explanations=explanations)


def _standing_out(seen: Inspection, only_in_window: bool) -> list[Lines]:
    """Of each kind of part the one that is furthest from what is usual in the window, if that is beyond chance."""
    usual = _signs_of_error(seen.bounds)[:, seen.window.finite]
    mean, deviation = (x.reshape(-1, 1, 1, 1) for x in (usual.mean(1), usual.std(1)))

    def scores_of_parts(bounds: Bounds, lines: Lines) -> dict[Shape, Array]:
        counted = bounds.residual.finite & (bounds.residual.norm > 0)
        scores = np.where(counted, np.nan_to_num((_signs_of_error(bounds) - mean) / deviation), 0)
        sums = ((_by_part(scores, lines, shape), _by_part(counted, lines, shape)) for shape in _PARTS)
        return {
            shape: total / np.sqrt(np.maximum(count, 1)) for shape, (total, count) in zip(_PARTS, sums, strict=True)
        }

    in_window = scores_of_parts(seen.bounds, seen.survey.lines)
    spreads = {shape: _spread(scores) for shape, scores in in_window.items()}
    pieces: Iterable[tuple[dict[Shape, Array], Lines]] = [(in_window, seen.survey.lines)]
    if not (only_in_window or seen.survey.is_whole):
        pieces = ((scores_of_parts(bounds, lines), lines) for bounds, lines in _pieces(seen.survey))

    best: dict[Shape, _Part] = {}
    for in_piece, lines in pieces:
        for shape, scores in in_piece.items():
            part = _furthest(scores / spreads[shape], lines, shape)
            if shape not in best or part.score > best[shape].score:
                best[shape] = part
    parts = sorted(best.values(), key=lambda part: -part.score)[:_MOST_LOOKS]
    return [part.lines for part in parts if part.score > UNLIKE_THE_REST]


def _spread(scores: Array) -> Array:
    """How far healthy parts score from zero. That is 1 for independent errors, and more where a line's are shared."""
    if scores[0].size < _FEWEST_PARTS:
        return np.ones(1)
    # Three quarters of a normal variable lie within 1.15 deviations. A fault in a few parts does not move that.
    spread: Array = np.maximum(np.quantile(np.abs(scores), 0.75, (1, 2, 3), keepdims=True) / 1.15, 1)
    return spread


def _pieces(survey: Survey) -> Iterator[tuple[Bounds, Lines]]:
    for region in survey.product.tiles():
        yield Bounds(Residual(survey.product.take(region))), survey.lines_of(region)


def _signs_of_error(bounds: Bounds) -> Array:
    """For each element: its error's size, that with the error's sign, and that with the sign of a gain."""
    part = bounds.residual
    size = np.where(part.finite, part.excess / bounds.size, 0)
    signed = size * np.sign(part.error)
    return np.stack([size, signed, np.where(part.exact < 0, -signed, signed)])


def _by_part(values: Array, lines: Lines, shape: Shape) -> Array:
    """Added up. Parts are aligned in the whole output."""
    row_starts, column_starts = (
        np.unique(x // size, return_index=True)[1] for x, size in zip(lines[1:], shape, strict=True)
    )
    return np.add.reduceat(np.add.reduceat(values, column_starts, -1, float), row_starts, -2)


def _furthest(scores: Array, lines: Lines, shape: Shape) -> _Part:
    louder, *leaning = scores
    distance = np.maximum(louder, np.abs(leaning).max(0))
    batch, *place = np.unravel_index(np.argmax(distance), distance.shape)
    rows, columns = (
        x[x // size == np.unique(x // size)[at]] for x, size, at in zip(lines[1:], shape, place, strict=True)
    )
    return _Part(float(distance.max()), (lines[0][[batch]], rows, columns))


def weigh_under_tf32(seen: Inspection) -> Finding | None:
    """None if the inputs were not plainly rounded to TF32, or if the kernel seems to take another narrow step too."""
    shown, piece = seen.kernels.shown, seen.window.piece
    if shown is None or shown.step != "tf32" or any(piece.format(side) != "fp32" for side in SIDES):
        return None

    def usual_error(part: Residual) -> float:
        return float(np.median((part.excess / seen.bounds.size)[seen.window.distinct]))

    most = LEFT_OVER * usual_error(seen.window)
    modes = [mode for mode in TF32_MODES if usual_error(Residual(_rounded(piece, mode))) < most]
    if not modes:
        return None

    # Two of the modes differ only on ties, which are so rare that it takes the whole output to tell them apart.
    operands, out = seen.survey.operands, seen.survey.product.tensors["out"]
    rounded = {mode: {side: round_inputs(getattr(operands, side), mode) for side in SIDES} for mode in modes}
    surveys = {mode: survey(operands.having(inputs), out) for mode, inputs in rounded.items()}
    mode = min(modes, key=lambda each: surveys[each].errors.mean_abs)
    without_tf32 = Inspection.of(surveys[mode], seen.allow)
    found = weigh(without_tf32)
    if found.is_excused:
        found = look_closer(without_tf32, found)
    if found.verdict == "rounding":
        return explained(seen, "reduced-precision", "like-legal", [["tf32"]])
    if found.is_excused:
        return None

    def is_wrong(part: Residual) -> Array:
        assert found.is_wrong is not None
        return found.is_wrong(Residual(_rounded(part.piece, mode)))

    reasons = [*found.reasons, reason("apart-from-rounding", inputs=mode)]
    return replace(found, basis="statistics", reasons=reasons, is_wrong=found.is_wrong and is_wrong, above=-1)


def _rounded(piece: Product, mode: str) -> Product:
    return piece.having(**{side: round_inputs(piece.tensors[side], mode) for side in SIDES})
