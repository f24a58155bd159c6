"""PyTorch's own products, with their precision flags."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from gemmrepro.judge.steps import Narrow
from gemmrepro.pipeline.backends.array_types import array_types
from gemmrepro.pipeline.backends.base import Backend
from gemmrepro.pipeline.backends.description import CallDescription, Change, Library
from gemmrepro.pipeline.backends.python_source import python_worker
from gemmrepro.pipeline.backends.torch.limits import CALLS, default_call, why_unsupported
from gemmrepro.pipeline.backends.torch.terms import describe_call, describe_options
from gemmrepro.pipeline.runner.program import Program
from gemmrepro.products.call import Problem
from gemmrepro.products.promises import torch_permits

_HERE = Path(__file__).parent
CALLS_SOURCE = _HERE / "torch_calls.py"  # the worker imports it, and a reproducer quotes it
# The options that `set_flags` in torch_calls.py takes.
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
        files = python_worker(_HERE / "worker.py", CALLS_SOURCE)
        return Program("torch", "torch", files, needs_gpu=self.device == "cuda")

    def call_for(self, problem: Problem) -> str:
        """The row of `CALLS` that computes this problem."""
        return self.call or default_call(problem)

    def flags(self) -> dict[str, Any]:
        return self.model_dump(include=_FLAGS, exclude_defaults=True)

    def request(self) -> dict[str, str]:
        return {"device": self.device, "flags": json.dumps(self.flags())}

    def choices(self, problem: Problem) -> dict[str, str]:
        name = self.call_for(problem)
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
        return why_unsupported(self.call_for(problem), problem, self.device)

    def library(self) -> Library:
        return Library("PyTorch", loaded_as="torch")

    def describe_call(self, problem: Problem) -> CallDescription:
        return describe_call(self, problem)

    def describe_options(self, problem: Problem) -> list[Change]:
        return describe_options(self, problem)
