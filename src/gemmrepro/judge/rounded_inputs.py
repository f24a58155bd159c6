"""Once it is plain how a kernel rounds its inputs, that rounding can be taken out of its error.

What is left is held to full precision, so that a fault cannot hide in the noise of TF32 even where no plan is found.
"""

from dataclasses import replace

import numpy as np

from gemmrepro.judge.by_size import explained, weigh
from gemmrepro.judge.closer_look import look_closer
from gemmrepro.judge.finding import Finding
from gemmrepro.judge.inspection import Inspection
from gemmrepro.judge.judgement import reason
from gemmrepro.judge.residual import Residual
from gemmrepro.judge.survey import survey
from gemmrepro.judge.thresholds import LEFT_OVER
from gemmrepro.operation.floats import round_inputs
from gemmrepro.operation.formats import Array
from gemmrepro.operation.operands import SIDES
from gemmrepro.operation.product import Product
from gemmrepro.simulation.inputs import TF32_MODES


def weigh_under_tf32(seen: Inspection) -> Finding | None:
    """None if the inputs were not plainly rounded to TF32, or if the kernel seems to take another narrow step too."""
    shown, piece = seen.kernels.shown, seen.window.piece
    if shown is None or shown.step != "tf32" or any(piece.format(side) != "fp32" for side in SIDES):
        return None

    # The modes differ only on ties, so only the whole window tells them apart.
    left = {mode: Residual(_rounded(piece, mode)).excess / seen.bounds.size for mode in TF32_MODES}
    mode = min(left, key=lambda each: np.nan_to_num(left[each], posinf=0).sum())
    used = seen.window.distinct
    if not np.median(left[mode][used]) < LEFT_OVER * np.median((seen.window.excess / seen.bounds.size)[used]):
        return None

    operands, product = seen.survey.operands, seen.survey.product
    rounded = operands.having({side: round_inputs(getattr(operands, side), mode) for side in SIDES})
    without_tf32 = Inspection.of(survey(rounded, product.tensors["out"]), seen.allow)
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
