"""PyTorch's own products, with their precision flags."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from gemmrepro.backends import torch_limits
from gemmrepro.backends.array_types import array_types
from gemmrepro.backends.base import Backend
from gemmrepro.backends.options import PYTHON_HARNESS, sources
from gemmrepro.backends.torch_limits import CALLS, default_call
from gemmrepro.operation.problem import Problem
from gemmrepro.runner.program import Program
from gemmrepro.simulation.steps import Narrow
from gemmrepro.testing.promises import torch_permits

# The options that `set_flags` in workers/torch_calls.py takes.
_FLAGS = {"tf32", "float32_matmul_precision", "reduced_precision_reduction", "split_k", "fp16_accumulation", "blas"}


def _known_call(name: str) -> str:
    if name not in CALLS:
        raise ValueError(f"use one of {', '.join(CALLS)}, not {name!r:.60}")
    return name


Call = Annotated[str, AfterValidator(_known_call), Field(json_schema_extra={"enum": [*CALLS]})]


class Torch(Backend):
    """A PyTorch product. The flags default to PyTorch's own defaults."""

    backend: Literal["torch"] = "torch"
    call: Call | None = Field(None, description="By default, the plainest dense call that fits the problem.")
    device: Literal["cuda", "cpu"] = Field("cuda", description="Where the product runs.")
    tf32: bool = Field(False, description="torch.backends.cuda.matmul.allow_tf32.")
    float32_matmul_precision: Literal["highest", "high", "medium"] | None = Field(
        None, description="torch.set_float32_matmul_precision: `high` permits TF32, and `medium` a cast to bf16."
    )
    reduced_precision_reduction: bool = Field(
        True, description="Both allow_fp16_reduced_precision_reduction and its bf16 twin."
    )
    split_k: bool = Field(
        True, description="False sets those flags to (False, False) and selects cuBLASLt; older releases lack it."
    )
    fp16_accumulation: bool = Field(False, description="allow_fp16_accumulation, from torch 2.7.")
    fast_accumulation: bool = Field(False, description="`use_fast_accum` of `_scaled_mm` and `scaled_mm`.")
    sparse_layout: Literal["csr", "coo"] = Field("csr", description="How `sparse-addmm` stores `a`.")
    blas: Literal["cublas", "cublaslt"] | None = Field(None, description="torch.backends.cuda.preferred_blas_library.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.split_k and self.blas == "cublas":
            raise ValueError("`split_k: false` works only through cuBLASLt; leave `blas` out")
        return self

    def program(self, problem: Problem) -> Program:
        files = sources("torch_products.py", "torch_calls.py", *PYTHON_HARNESS)
        return Program("torch", "torch", files, needs_gpu=self.device == "cuda")

    def flags(self) -> dict[str, Any]:
        return self.model_dump(include=_FLAGS, exclude_defaults=True)

    def request(self) -> dict[str, str]:
        return {"device": self.device, "flags": json.dumps(self.flags())}

    def choices(self, problem: Problem) -> dict[str, str]:
        name = self.call or default_call(problem)
        return {
            "call": name,
            "function": CALLS[name].function,
            "arguments": json.dumps(self.model_dump(include=set(CALLS[name].options))),
            "types": json.dumps(array_types(problem, "torch")),
        }

    def permitted(self, problem: Problem) -> frozenset[Narrow] | None:
        return torch_permits(problem, dict(self))

    def known_cause(self, narrow: list[Narrow]) -> str:
        if "partials" not in narrow or self.reduced_precision_reduction:
            return ""
        return (
            "PyTorch's flag for reduced-precision reduction does not reach every call: it misses batched products on "
            "classic cuBLAS, and missed cuBLASLt before pull request 153095."
        )

    def unsupported(self, problem: Problem) -> str | None:
        return torch_limits.unsupported(self.call or default_call(problem), problem, self.device)
