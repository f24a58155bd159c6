"""The tensors that a case takes from files, as they are stored or unpacked."""

from pathlib import Path

import numpy as np

from gemmrepro.core.files import load_tensor, load_tensors
from gemmrepro.core.formats import FORMATS, Array, name_of
from gemmrepro.core.generators import Recipe, Unpacking
from gemmrepro.errors import InputError
from gemmrepro.products.operands import Operands
from gemmrepro.products.packing import our_names, unpack


def read_stored(folder: Path, recipe: Recipe, dtype: str | None) -> Array:
    """Before any transposing. With no `dtype`, the tensor's own format will do."""
    if recipe.unpacking:
        tensors, _ = unpacked(folder / recipe.file, recipe.unpacking)
        if recipe.tensor not in tensors:
            raise InputError(f"{recipe.file}: no longer gives `{recipe.tensor}`")
        tensor = tensors[recipe.tensor]
    else:
        tensor = load_tensor(folder / recipe.file, recipe.tensor or None)
    if dtype is not None and tensor.dtype != FORMATS[dtype]:
        raise InputError(f"{Path(recipe.file).name} holds {name_of(tensor.dtype)}, but the problem needs {dtype}")
    return tensor


def unpacked(path: Path, how: Unpacking) -> tuple[dict[str, Array], Operands]:
    """The operands that a file gives under the names of a checkpoint, and the product that they are part of."""
    stored = dict(load_tensors(path))
    has_a = "a" in our_names(stored, how.packing)
    if not has_a:  # a checkpoint has only weights, and unpacking some of them takes K
        stored["a"] = np.zeros((1, how.k), FORMATS[how.dtype])
    operands = unpack(stored, how.packing, how.swizzled, block_a=how.block_a, block_b=how.block_b)
    return {name: tensor for name, tensor in operands.tensors().items() if has_a or name != "a"}, operands
