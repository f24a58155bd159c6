"""One module per backend: its options, its limits and its worker."""

from typing import Annotated, get_args

from pydantic import Field

from gemmrepro.backends.base import Backend
from gemmrepro.backends.builtin import Attached, Model
from gemmrepro.backends.cublas import Cublas
from gemmrepro.backends.cublaslt import CublasLt
from gemmrepro.backends.cuda import Cuda
from gemmrepro.backends.cusparse import Cusparse
from gemmrepro.backends.cutlass import Cutlass
from gemmrepro.backends.python import Python
from gemmrepro.backends.tiled_sparse import TiledSparse
from gemmrepro.backends.torch import Torch

__all__ = ["BACKENDS", "AnyBackend", "Backend"]

_Union = Cublas | CublasLt | Cutlass | Torch | Cusparse | TiledSparse | Python | Cuda | Attached | Model
AnyBackend = Annotated[_Union, Field(discriminator="backend")]
BACKENDS: dict[str, type[Backend]] = {each.model_fields["backend"].default: each for each in get_args(_Union)}
