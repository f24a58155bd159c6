"""The operands that a case takes from a checkpoint's file."""

from pathlib import Path

import numpy as np

from gemmrepro.core.files import load_tensors
from gemmrepro.core.formats import FORMATS, Array
from gemmrepro.core.generators import Unpacking
from gemmrepro.products.operands import Operands
from gemmrepro.products.packing import our_names, unpack


def unpacked(path: Path, how: Unpacking) -> tuple[dict[str, Array], Operands]:
    """The operands that a file gives under the names of a checkpoint, and the product that they are part of."""
    stored = dict(load_tensors(path))
    has_a = "a" in our_names(stored, how.packing)
    if not has_a:  # a checkpoint has only weights, and unpacking some of them takes K
        stored["a"] = np.zeros((1, how.k), FORMATS[how.dtype])
    operands = unpack(stored, how.packing, how.swizzled, block_a=how.block_a, block_b=how.block_b)
    return {name: tensor for name, tensor in operands.tensors().items() if has_a or name != "a"}, operands
