"""The format of a product's output where none is given. Hunts and cases share it."""

from collections.abc import Collection

from gemmrepro.operation.formats import FORMATS, is_integer

SCALES = ("scale_a", "scale_b", "scale_out")


def usual_output(dtype: str, operands: Collection[str]) -> str:
    """From the format of `a` and the names of the other operands."""
    is_narrow = FORMATS[dtype].itemsize == 1
    if not is_integer(FORMATS[dtype]):
        return "bf16" if is_narrow else dtype
    if any(scale in operands for scale in SCALES):
        return "fp32"
    return "int32" if is_narrow else dtype
