"""cuBLASLt's numbers for reduction schemes, tiles and stages, from cublasLt.h. Every release from 12.0 on has these."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import AfterValidator


def _numbered(names: str, first: int = 1) -> dict[str, int]:
    return {name: number for number, name in enumerate(names.split(), first)}


# cublasLtReductionScheme_t. Each is one bit, so that a mask can allow several.
SCHEMES = {"in-place": 1, "compute-type": 2, "output-type": 4}
ALL_SCHEMES = sum(SCHEMES.values())
SCHEME_NAMES = {
    SCHEMES["in-place"]: "CUBLASLT_REDUCTION_SCHEME_INPLACE",
    SCHEMES["compute-type"]: "CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE",
    SCHEMES["output-type"]: "CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE",
}

TILES = _numbered(
    "8x8 8x16 16x8 8x32 16x16 32x8 8x64 16x32 32x16 64x8 32x32 32x64 64x32 32x128 64x64 128x32 64x128 128x64 64x256 "
    "128x128 256x64 64x512 128x256 256x128 512x64 64x96 96x64 96x128 128x160 160x128 192x128 128x192 128x96"
)
STAGES = (
    _numbered(" ".join(f"{k}x{count}" for k in (16, 32, 64, 128) for count in range(1, 7)))
    | _numbered("32x10 8x4 16x10 8x5", 25)
    | _numbered("8x3 8xAUTO 16xAUTO 32xAUTO 64xAUTO 128xAUTO", 31)
)


def _one_of(names: Mapping[str, int]) -> AfterValidator:
    def check(value: int | str) -> int | str:
        if value not in names and value not in range(10_000):
            raise ValueError(f"should be its number in cublasLt.h, or one of {', '.join(names)}")
        return value

    return AfterValidator(check)


Tile = Annotated[int | str, _one_of(TILES)]
Stages = Annotated[int | str, _one_of(STAGES)]
