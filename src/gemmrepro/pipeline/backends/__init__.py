"""One module per backend: its options, its limits and its worker."""

from typing import Annotated, get_args

from pydantic import Field

from gemmrepro.pipeline.backends.base import Backend
from gemmrepro.pipeline.backends.builtin import Attached, Model
from gemmrepro.pipeline.backends.cublas import Cublas
from gemmrepro.pipeline.backends.cublaslt import CublasLt
from gemmrepro.pipeline.backends.cuda import Cuda
from gemmrepro.pipeline.backends.cusparse import Cusparse
from gemmrepro.pipeline.backends.cutlass import Cutlass
from gemmrepro.pipeline.backends.python import Python
from gemmrepro.pipeline.backends.tiled_sparse import TiledSparse
from gemmrepro.pipeline.backends.torch import Torch

__all__ = ["BACKENDS", "AnyBackend", "Backend"]

_Union = Cublas | CublasLt | Cutlass | Torch | Cusparse | TiledSparse | Python | Cuda | Attached | Model
AnyBackend = Annotated[_Union, Field(discriminator="backend")]
BACKENDS: dict[str, type[Backend]] = {each.model_fields["backend"].default: each for each in get_args(_Union)}
