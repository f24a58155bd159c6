"""Our own sparse tensor-core kernel, after the design of Flash-LLM (Xia et al., VLDB 2023)."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from gemmrepro.backends.cuda_source import CudaBackend, CudaCall
from gemmrepro.backends.limits import beyond
from gemmrepro.backends.options import Slices, fields
from gemmrepro.operation.problem import Problem
from gemmrepro.simulation.steps import Narrow
from gemmrepro.testing.promises import narrow_steps

_HERE = Path(__file__).parent


class TiledSparse(CudaBackend):
    """A rewrite of Flash-LLM's fp16 kernel: tiles of `a` are stored sparse and multiplied dense."""

    backend: Literal["tiled-sparse"] = "tiled-sparse"
    storage: Literal["v1", "v2"] = Field("v2", description="A tile's entries in row order, or spread over the banks.")
    staging: Literal["faulty", "corrected"] = Field(
        "corrected", description="`faulty` has room for only 4096 entries of a tile, as the original has."
    )
    split_k: Slices = Field(1, description="Slices of K, each rounded to fp16.")

    def call(self, problem: Problem) -> CudaCall:
        return CudaCall(_HERE / "tiled_sparse.cuh", "gemmrepro::tiled_sparse::prepare", target="native")

    def request(self) -> dict[str, str]:
        return fields(storage=self.storage, staging=self.staging, split_k=self.split_k)

    def permitted(self, problem: Problem) -> frozenset[Narrow]:
        return narrow_steps(problem, partials=self.split_k > 1)

    def unsupported(self, problem: Problem) -> str | None:
        return beyond("tiled-sparse", problem, {"fp16": ("fp16",)})

    def note(self) -> str:
        fault = "that keeps its staging fault" if self.staging == "faulty" else "with its staging corrected"
        return f"A rewrite of Flash-LLM's kernel {fault}, not the original code. {self.label}".strip()
