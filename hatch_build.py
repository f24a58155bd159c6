"""Compile the replay kernel into the package folder, for wheels and editable installs alike.

After editing the C source, run `python hatch_build.py`.
"""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NATIVE = Path("src/gemmrepro/products/simulation/native")
# Replay is bit-exact, so nothing may fuse or reorder floating-point operations.
FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fopenmp-simd", "-fPIC", "-shared"]


def compile_kernels(root: Path) -> list[Path]:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    libraries = []
    for real, name in (("float", "replay-float32.so"), ("double", "replay-float64.so")):
        command = [*compiler, *FLAGS, f"-DREAL={real}", NATIVE / "replay.c", "-o", NATIVE / name, "-lm"]
        try:
            subprocess.run(command, cwd=root, check=True)
        except FileNotFoundError:
            raise SystemExit("gemmrepro needs a C compiler to install: install gcc or clang, or set CC") from None
        libraries.append(NATIVE / name)
    return libraries


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data["artifacts"] += [library.as_posix() for library in compile_kernels(Path(self.root))]
        build_data["pure_python"] = False
        # The library is loaded with ctypes, so it suits any Python on this platform.
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")


if __name__ == "__main__":
    compile_kernels(Path(__file__).parent)
