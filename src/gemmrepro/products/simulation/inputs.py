"""The ways in which kernels round fp32 inputs, or split them into narrower pieces. These are the values of `inputs`."""

from typing import NamedTuple

import numpy as np

from gemmrepro.core.formats import Array, round_inputs

TF32_MODES = ("tf32", "tf32-away", "tf32-cut")


class SplitForm(NamedTuple):
    # How each piece is taken from what the pieces before it left over. Piece 0 is the largest.
    roundings: tuple[str, ...]
    # The piece of a and the piece of b that each pass multiplies. The smallest products come first.
    # With `passes=b-first`, a and b change places.
    passes: tuple[tuple[int, int], ...]


_THREE = ((1, 0), (0, 1), (0, 0))
_SIX = ((1, 1), (2, 0), (0, 2), *_THREE)
_NINE = ((2, 2), (1, 2), (2, 1), *_SIX)

SPLIT_FORMS = {
    # Triton rounds the large piece, and leaves the tensor core to cut the small one.
    "tf32x3": SplitForm(("tf32-away", "tf32-cut"), _THREE),
    "bf16x3": SplitForm(("bf16", "bf16"), _THREE),
    "bf16x6": SplitForm(("bf16", "bf16", "bf16"), _SIX),
    "bf16x9": SplitForm(("bf16", "bf16", "bf16"), _NINE),
    # CUTLASS (for TF32) and XLA (for bf16) cut the large pieces, and round the last.
    "tf32x3-cut": SplitForm(("tf32-cut", "tf32-away"), _THREE),
    "bf16x3-cut": SplitForm(("bf16-cut", "bf16"), _THREE),
    "bf16x6-cut": SplitForm(("bf16-cut", "bf16-cut", "bf16"), _SIX),
    "bf16x9-cut": SplitForm(("bf16-cut", "bf16-cut", "bf16"), _NINE),
}

INPUT_MODES = (*TF32_MODES, "fp16", "bf16", *SPLIT_FORMS)


def format_after(mode: str) -> str:
    """The format that a mode leaves: tf32, fp16 or bf16."""
    rounding = SPLIT_FORMS[mode].roundings[0] if mode in SPLIT_FORMS else mode
    return rounding.partition("-")[0]


def split_pieces(values: Array, form: SplitForm) -> list[Array]:
    """Of fp32 values. An infinity or a NaN is all in the first piece."""
    pieces = []
    rest = values
    for rounding in form.roundings:
        piece = cut_to_bf16(rest) if rounding == "bf16-cut" else round_inputs(rest, rounding)
        pieces.append(piece)
        rest = np.where(np.isfinite(piece), rest - piece, 0)
    return pieces


def cut_to_bf16(values: Array) -> Array:
    upper_half: Array = values.view(np.uint32) & np.uint32(0xFFFF0000)
    return np.where(np.isnan(values), values, upper_half.view(np.float32))
