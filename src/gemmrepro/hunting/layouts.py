"""How a call's tensors lie in memory. A tensor `x` has the choices `layout_x`, `padding_x`, `offset_x` and `huge_x`."""

import math
from typing import NamedTuple

from gemmrepro.hunting.space import SearchPoint

LAYOUTS = ("row", "column", "strided", "broadcast")
GAPS = ("padding", "offset")
HUGE = ("span", "stride")

_INT32 = 2**31
_HUGE_ALIGNMENT = 256  # elements, so that a huge stride is as well aligned as the usual one that it is added to


class Placement(NamedTuple):
    """In elements. A line is a row, or a column where the layout is `column`."""

    shape: tuple[int, ...]
    itemsize: int
    strides: tuple[int, ...]
    offset: int  # from an aligned address
    lines: int
    line_stride: int
    is_huge: bool = False

    @property
    def end(self) -> int:
        """From the aligned address to just past the last element."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + last + 1

    @property
    def is_contiguous(self) -> bool:
        """As torch means it: dense and row-major, whatever the stride of a dimension of one."""
        shape = self.shape
        return all(shape[axis] == 1 or self.strides[axis] == math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def placement(point: SearchPoint, tensor: str, shape: tuple[int, ...], itemsize: int) -> Placement:
    padding, offset = point.get(f"padding_{tensor}", 0), point.get(f"offset_{tensor}", 0)
    if len(shape) < 2:  # a vector's padding lies between its elements
        return Placement(shape, itemsize, (1 + padding,) * len(shape), offset, 1, math.prod(shape))

    layout, huge = point.get(f"layout_{tensor}", "row"), point.get(f"huge_{tensor}")
    *batches, rows, columns = shape
    lines, length = (columns, rows) if layout == "column" else (rows, columns)
    step = 2 if layout == "strided" else 1
    line_stride = length * step + padding + _huge_gap(huge, lines, itemsize)
    if layout == "broadcast":
        lines, matrix_strides = 1, (0, 1)
    else:
        matrix_strides = (step, line_stride) if layout == "column" else (line_stride, step)
    batch_strides = [math.prod(batches[axis + 1 :]) * lines * line_stride for axis in range(len(batches))]
    return Placement(shape, itemsize, (*batch_strides, *matrix_strides), offset, lines, line_stride, huge is not None)


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _huge_gap(huge: str | None, lines: int, itemsize: int) -> int:
    """With `stride`, one stride in bytes exceeds an int32. With `span`, the index of the last line does."""
    if huge is None:
        return 0
    gap = _INT32 // itemsize if huge == "stride" else math.ceil(_INT32 / max(lines - 1, 1))
    return round_up(gap, _HUGE_ALIGNMENT)
