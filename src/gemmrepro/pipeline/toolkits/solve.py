"""Making locks."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress

from packaging.utils import canonicalize_name

from gemmrepro.errors import InputError
from gemmrepro.pipeline.toolkits import conda, folders, pypi
from gemmrepro.pipeline.toolkits.lock import Lock, Package, ToolkitLock, Unresolvable
from gemmrepro.pipeline.toolkits.servers import PYPI, without_secrets

CUTLASS = "4.2.0"
# The runner calls `env` and `sha256sum` inside the image, and nvcc calls a shell.
TOOLS = ["cuda-nvcc", "cuda-cudart-dev", "cuda-cudart-static", "gxx_linux-64=12", "bash", "coreutils"]
# NVIDIA's name for each library, and conda-forge's. Left free, nvJitLink would float to the newest release.
LIBRARIES = {
    "cublas": "libcublas-dev",
    "cuda-cupti": "cuda-cupti-dev",
    "cusparse": "libcusparse-dev",
    "nvjitlink": "libnvjitlink={cuda}",
}
# What kernels take for granted. The worker for NumPy's arrays needs the first two, and Triton imports the third
# without asking for it.
COMPANIONS = ["numpy", "ml-dtypes", "setuptools"]


def toolkit(cuda: str) -> ToolkitLock:
    """The newest update of a CUDA version on conda-forge, with NVIDIA's wheels for the libraries that it lacks."""
    specs = [f"cuda-version={cuda}", *TOOLS]
    packages = conda.solve(specs)
    lacking = set(LIBRARIES)
    for library, spec in LIBRARIES.items():
        with suppress(Unresolvable):
            packages = conda.solve([*specs, spec.format(cuda=cuda)])
            specs.append(spec.format(cuda=cuda))
            lacking.remove(library)
    versions = {package.name: package.version for package in packages}
    if "libnvjitlink" in versions:
        lacking.discard("nvjitlink")
    packages += [_released_with(versions["cuda-cudart"], library) for library in sorted(lacking)]
    return ToolkitLock(cuda=cuda, packages=packages, cutlass=pypi.wheel("nvidia-cutlass", CUTLASS))


def python() -> Lock:
    return Lock(packages=conda.solve([f"python={pypi.PYTHON}", "libstdcxx"]))


def torch(release: str) -> Lock:
    """Python and torch, without Triton, which only torch.compile needs."""
    # `===` keeps out local builds such as 2.6.0+cpu.
    requirement, interpreter = f"torch==={pypi.wheel('torch', release).version}", python()
    found = _resolve(interpreter, [requirement], {})
    wheels = [pypi.wheel(name, found[name]) for name in sorted(found) if name != "triton"]
    return Lock(packages=interpreter.packages + wheels)


def with_package(base: Lock, package: Package, extras: list[str]) -> Lock:
    """`base` with this release and what it needs.

    Every other package of `base` keeps its release, so that a difference between the two can be blamed on this one.
    What those others ask of this one is ignored: each torch names a single Triton, and works with more.
    """
    wheels = base.wheels()
    wheels.pop(package.name, None)
    interpreter = Lock(packages=[each for each in base.packages if each.channel != "pypi"])

    def add(requirements: list[str]) -> None:
        found = _resolve(interpreter, requirements, wheels)
        wheels.update({name: pypi.wheel(name, found[name]) for name in found.keys() - wheels.keys()})

    add([f"{package.name}[{','.join(extras)}]==={package.version}"])
    if lacking := [name for name in COMPANIONS if name not in wheels]:
        add(lacking)
    return Lock(packages=interpreter.packages + [wheels[name] for name in sorted(wheels)])


def _resolve(interpreter: Lock, requirements: list[str], fixed: dict[str, Package]) -> dict[str, str]:
    """The release of each package that pip would install.

    pip runs under the locked Python, since it holds markers such as `python_version < "3.13"` to the one that runs it.
    """
    command = [sys.executable, "-m", "pip", f"--python={folders.environment('torch', interpreter) / 'bin/python'}"]
    command += ["install", "--dry-run", "--ignore-installed", "--quiet", "--report=-"]
    command += [f"--platform={platform}" for platform in pypi.PLATFORMS]
    command += ["--only-binary=:all:", "--target=unused", *requirements]
    with tempfile.NamedTemporaryFile("w") as constraints:
        constraints.writelines(f"{name}==={package.version}\n" for name, package in fixed.items())
        constraints.flush()
        # The same index as ours, whatever pip's own configuration says. Other users can read a command, but not this.
        env = os.environ | {PYPI.variable: PYPI.private_url}
        done = subprocess.run([*command, "--constraint", constraints.name], env=env, capture_output=True, text=True)
    if done.returncode:
        beside = " beside the toolkit's other packages" if fixed else ""
        raise Unresolvable(
            f"pip cannot resolve {', '.join(requirements)}{beside}: {without_secrets(done.stderr.strip())}"
        )
    installed = (each["metadata"] for each in json.loads(done.stdout)["install"])
    return {canonicalize_name(each["name"]): each["version"] for each in installed}


def _released_with(runtime: str, library: str) -> Package:
    """Libraries number their releases apart from CUDA, but NVIDIA uploads the wheels of one update together."""
    name = pypi.nvidia("cuda-runtime", runtime)
    uploaded = pypi.wheels(name, runtime)[pypi.wheel(name, runtime)]
    times = {package: time for package, time in pypi.wheels(pypi.nvidia(library, runtime)).items() if time}
    if not (uploaded and times):
        raise InputError(
            f"conda-forge has no {library} for CUDA {runtime}, and the wheel that goes with it is known by the time of "
            "its upload, which this index does not give (PEP 700). Make this lock with another PIP_INDEX_URL."
        )
    return min(times, key=lambda package: abs(times[package] - uploaded))
