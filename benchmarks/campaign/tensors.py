"""From NumPy to torch and back, in formats that `torch.from_numpy` does not know."""

import numpy as np
import torch

from gemmrepro.core.formats import FORMATS, Array, canonical


def torch_type(name: str) -> torch.dtype:
    return getattr(torch, FORMATS[name].name)


def to_tensor(array: Array) -> torch.Tensor:
    if array.dtype == FORMATS["uint4"]:
        array = array.astype(np.uint8)
    bits = torch.from_numpy(array.flatten().view(np.uint8))
    return bits.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def to_array(tensor: torch.Tensor) -> Array:
    bits = tensor.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return bits.numpy().view(FORMATS[canonical(str(tensor.dtype))]).reshape(tensor.shape)
