"""A second look at the rows, columns and tiles that err unlike the rest.

Legal kernels are simulated on a sample, in which a fault that keeps to a small part of a large output has next to no
weight. So every part is measured, and those that stand out are judged as if each were an output of its own.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gemmrepro.judge.bounds import Bounds
from gemmrepro.judge.by_size import weigh
from gemmrepro.judge.diagnosis import places
from gemmrepro.judge.finding import Finding
from gemmrepro.judge.inspection import Inspection
from gemmrepro.judge.judgement import SEVERITY, reason
from gemmrepro.judge.residual import Residual
from gemmrepro.judge.survey import Lines, Survey
from gemmrepro.judge.thresholds import UNLIKE_THE_REST
from gemmrepro.operation.formats import Array
from gemmrepro.simulation.steps import joint_explanations

# The rows and columns of each kind of part: short and long pieces of a row or a column, and tiles of three sizes.
_PARTS = ((1, 32), (1, 512), (32, 1), (512, 1), (16, 16), (32, 32), (64, 64))
_MOST_LOOKS = 3


class _Part(NamedTuple):
    score: float  # how far it is from the rest, in standard errors
    lines: Lines


def look_closer(seen: Inspection, finding: Finding) -> Finding:
    """`finding` excuses the window's error. The result excuses only what the parts that stand out do too."""
    if seen.sample.residual.out.shape == seen.survey.product.shape or not seen.window.excess.any():
        return finding
    for lines in _standing_out(seen):
        found = weigh(seen.at(lines))
        # A line may cross some tiles that take a narrow step and some that do not, which makes it uneven.
        if found.verdict == "rounding" or found.reasons[0] == reason("unlike-legal", difference="uneven"):
            continue
        hit = seen.survey.as_masks(lines)
        if not found.explanations:
            reasons = [*(each for each in found.reasons if each.code != "throughout"), places.describe_part(hit)]
            where = places.where(hit, batched=bool(seen.survey.product.batch_shape))
            return replace(found, reasons=reasons, is_wrong=None, where=where)
        finding = _joined(finding, found)
    return finding


def _joined(whole: Finding, part: Finding) -> Finding:
    if whole.verdict == "rounding":
        return part
    explanations = joint_explanations([whole.explanations, part.explanations])
    worse = max(whole, part, key=lambda each: SEVERITY.index(each.verdict))
    first, *others = worse.reasons
    first = replace(first, fields=first.fields | {"explanations": explanations})
    return replace(worse, reasons=[first, *others], explanations=explanations)


def _standing_out(seen: Inspection) -> list[Lines]:
    """Of each kind of part the one that is furthest from what is usual in the window, if that is beyond chance."""
    usual = _signs_of_error(seen.bounds)[:, seen.window.finite]
    mean, deviation = (x.reshape(-1, 1, 1, 1) for x in (usual.mean(1), usual.std(1)))
    best: dict[tuple[int, int], _Part] = {}
    for bounds, lines in _pieces(seen):
        counted = bounds.residual.finite & (bounds.residual.norm > 0)
        scores = np.where(counted, np.nan_to_num((_signs_of_error(bounds) - mean) / deviation), 0)
        for shape in _PARTS:
            part = _furthest(scores, counted, lines, shape)
            if shape not in best or part.score > best[shape].score:
                best[shape] = part
    parts = sorted(best.values(), key=lambda part: -part.score)[:_MOST_LOOKS]
    return [part.lines for part in parts if part.score > UNLIKE_THE_REST]


def _pieces(seen: Inspection) -> Iterator[tuple[Bounds, Lines]]:
    survey: Survey = seen.survey
    if survey.is_whole:
        yield seen.bounds, survey.lines
        return
    for region in survey.product.tiles():
        yield Bounds(Residual(survey.product.take(region))), survey.lines_of(region)


def _signs_of_error(bounds: Bounds) -> Array:
    """For each element: its error's size, that with the error's sign, and that with the sign of a gain."""
    part = bounds.residual
    size = np.where(part.finite, part.excess / bounds.size, 0)
    signed = size * np.sign(part.error)
    return np.stack([size, signed, np.where(part.exact < 0, -signed, signed)])


def _furthest(scores: Array, counted: Array, lines: Lines, shape: tuple[int, int]) -> _Part:
    batches, rows, columns = lines
    row_parts, column_parts = rows // shape[0], columns // shape[1]
    row_starts, column_starts = (np.unique(parts, return_index=True)[1] for parts in (row_parts, column_parts))

    def by_part(values: Array) -> Array:
        return np.add.reduceat(np.add.reduceat(values, column_starts, -1, float), row_starts, -2)

    louder, *leaning = by_part(scores) / np.sqrt(np.maximum(by_part(counted), 1))
    distance = np.maximum(louder, np.abs(leaning).max(0))
    batch, row, column = np.unravel_index(np.argmax(distance), distance.shape)
    own_rows = rows[row_parts == row_parts[row_starts[row]]]
    own_columns = columns[column_parts == column_parts[column_starts[column]]]
    return _Part(float(distance.max()), (batches[[batch]], own_rows, own_columns))
