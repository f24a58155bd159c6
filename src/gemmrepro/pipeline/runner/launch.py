"""How to start a worker, or why it cannot be started."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Literal

from gemmrepro.machine import cores
from gemmrepro.pipeline.runner.program import Program

_MAX_COMPILERS = 8  # each takes about 1 GB on CUTLASS
# The settings of NVIDIA's Multi-Process Service that hold only numbers. The others name folders or single GPUs.
_MPS_SETTINGS = (
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
    "CUDA_MPS_CLIENT_PRIORITY",
    "CUDA_MPS_ENABLE_PER_CTX_DEVICE_MULTIPROCESSOR_PARTITIONING",
)


@dataclass(frozen=True)
class Launch:
    """Started as `*wrapper env NAME=VALUE... *command`.

    The wrapper enters a container, if there is one. It must pass standard input through, and show the temporary
    folder and the working folder at their own paths.
    """

    command: list[str]
    wrapper: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    container: str = ""  # the runtime and the hash of the image's lock; empty where there is no container
    headers: list[str] = field(default_factory=list)  # compiled into the worker, from outside its program and its lock


@dataclass(frozen=True)
class Unavailable:
    status: Literal["not-run", "unsupported", "failed"]
    reason: str
    log: str = ""


NO_GPU = Unavailable("not-run", "no GPU on this machine")


def launch_all(
    launch: Callable[[Program], Launch | Unavailable], programs: Mapping[str, Program]
) -> dict[str, Launch | Unavailable]:
    """Side by side, since a first launch compiles."""
    with ThreadPool(min(cores(), _MAX_COMPILERS)) as pool:
        return dict(zip(programs, pool.map(launch, programs.values(), chunksize=1), strict=True))


def mps_variables() -> dict[str, str]:
    """Those that every worker inherits. With a share of the GPU, libraries choose other kernels."""
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith("CUDA_MPS_")}


def recorded_mps_variables() -> dict[str, str]:
    """As a run may hold them. Of one that may be private, only its name is kept."""
    return {
        name: value if name in _MPS_SETTINGS and re.fullmatch(r"[\d.]+", value) else "set"
        for name, value in mps_variables().items()
    }


def driver_folders() -> list[str]:
    """Those of the inherited library path. A cluster's modules may put the driver there, and so may another CUDA."""
    inherited = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    return [folder for folder in inherited if Path(folder, "libcuda.so.1").exists()]
