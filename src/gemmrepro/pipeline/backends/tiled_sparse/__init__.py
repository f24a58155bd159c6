"""Our own sparse tensor-core kernel, after the design of Flash-LLM (Xia et al., VLDB 2023)."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from gemmrepro.judge.steps import Narrow
from gemmrepro.pipeline.backends.cuda_source import CudaCall, OwnKernels
from gemmrepro.pipeline.backends.description import CallDescription, Change, Detail, Library, plain_details
from gemmrepro.pipeline.backends.limits import beyond
from gemmrepro.pipeline.backends.options import Slices, fields
from gemmrepro.products.call import Problem
from gemmrepro.products.promises import narrow_steps

_HERE = Path(__file__).parent
_STORAGE = {"v1": "in row order", "v2": "spread over the banks of shared memory"}
_STAGING = {
    "faulty": "one round, with room for 4096 entries of a tile",
    "corrected": "rounds of 4096 entries of a tile",
}


class TiledSparse(OwnKernels):
    """Our own version of Flash-LLM's fp16 kernel: tiles of `a` are stored sparse and multiplied dense."""

    backend: Literal["tiled-sparse"] = "tiled-sparse"
    storage: Literal["v1", "v2"] = Field("v2", description="A tile's entries in row order, or spread over the banks.")
    staging: Literal["faulty", "corrected"] = Field(
        "corrected", description="`faulty` has room for only 4096 entries of a tile, as the original has."
    )
    split_k: Slices = Field(1, description="Slices of K, each rounded to fp16.")

    def call(self, problem: Problem) -> CudaCall:
        return CudaCall(_HERE / "tiled_sparse.cuh", "gemmrepro::tiled_sparse::prepare", target="native", ptx=self.ptx)

    def request(self) -> dict[str, str]:
        return fields(storage=self.storage, staging=self.staging, split_k=self.split_k)

    def permitted(self, problem: Problem) -> frozenset[Narrow]:
        return narrow_steps(problem, partials=self.split_k > 1)

    def unsupported(self, problem: Problem) -> str | None:
        return beyond("tiled-sparse", problem, {"fp16": ("fp16",)})

    def note(self) -> str:
        fault = "that keeps its staging fault" if self.staging == "faulty" else "with its staging corrected"
        return f"Our own version of Flash-LLM's kernel {fault}, not the original code. {self.label}".strip()

    def library(self) -> Library:
        return Library("Flash-LLM", "rewrite")

    def describe_call(self, problem: Problem) -> CallDescription:
        details = (
            *plain_details(problem),
            Detail("Storage of a", f"{self.storage}: tiles of 128 x 64, with the entries {_STORAGE[self.storage]}"),
            Detail("Staging", _STAGING[self.staging]),
            Detail("Instruction", "mma.m16n8k16, with an fp32 accumulator"),
            Detail("Split-K", f"Split_K = {self.split_k}"),
        )
        return CallDescription("tiled_sparse_rewrite", details)

    def describe_options(self, problem: Problem) -> list[Change]:
        rounds = (
            "one round, with no check of its size" if self.staging == "faulty" else "rounds of at most 4096 entries"
        )
        staging = Change(
            "staging", f"Load each tile in {rounds}, as", f"expand_{self.staging}", "does in the reproducer"
        )
        return [
            Change("storage", f"Store the entries of each tile {_STORAGE[self.storage]}"),
            staging,
            Change("split_k", "Pass", f"Split_K = {self.split_k}"),
            self.describe_compiling(),
        ]
