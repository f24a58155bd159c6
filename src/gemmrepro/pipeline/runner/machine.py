"""The GPU that jobs run on. Run as a script, this file prints what the driver says of it."""

import ctypes
import hashlib
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

TIMEOUT_S = 60
LIBCUDA = "libcuda"  # the name of the driver's library among those that a worker has loaded
# The oldest driver for each major version, from "CUDA Minor Version Compatibility" in NVIDIA's release notes.
FIRST_DRIVER = {11: 450, 12: 525, 13: 580}
# From CUresult in cuda.h: what cuInit says where there is no GPU, or libcuda does not suit the machine.
_REFUSALS = {
    100: "no GPU is visible",
    803: "libcuda does not work with this release of the kernel's module (error 803)",
    804: "this GPU takes no libcuda that is newer than the kernel's module (error 804)",
}


@dataclass(frozen=True)
class Machine:
    gpu: str  # NVIDIA H100 80GB HBM3
    capability: str  # 9.0
    sm_count: int
    mig: str  # 1g.10gb, or empty for a whole GPU
    driver: str  # 580.95.05, the release of the kernel's module
    cuda: str = ""  # the newest version that the driver supports, where it was asked
    libcuda: str = ""  # the release of the libcuda that programs load here, if it is not the module's

    @property
    def name(self) -> str:
        """A folder name. It says nothing of the host, so equal machines share it."""
        drivers = [self.driver, self.libcuda] if self.libcuda else [self.driver]
        words = re.findall(r"[a-z0-9]+(?:\.[a-z0-9]+)*", " ".join([self.gpu, self.mig, *drivers]).lower())
        identity = json.dumps([self.gpu, self.capability, self.sm_count, self.mig, *drivers])
        readable = [word for word in words if word not in ("nvidia", "geforce")]
        return f"{'-'.join(readable)[:60] or 'gpu'}-{hashlib.sha256(identity.encode()).hexdigest()[:6]}"

    @property
    def architecture(self) -> str:
        """As in sm_90."""
        return self.capability.replace(".", "")

    def is_here(self) -> bool:
        """A declared machine is reached through a scheduler, so it may not be."""
        found = probe()
        return found is not None and found.name == self.name

    def drives(self, cuda: str) -> bool:
        """Within a major version, any driver runs any toolkit's compiled code."""
        major = int(cuda.split(".")[0])
        if self.cuda:
            return int(self.cuda.split(".")[0]) >= major
        return int((self.libcuda or self.driver).split(".")[0]) >= FIRST_DRIVER.get(major, 0)


def probe() -> Machine | None:
    """The first GPU that CUDA_VISIBLE_DEVICES leaves, which is the one that workers use."""
    found = examine()
    return found if isinstance(found, Machine) else None


def examine(driver: Path | None = None) -> Machine | str:
    """The GPU, or why there is none, as the installed libcuda sees it, or the one in the folder `driver`.

    A process of its own asks, so a stuck driver cannot take ours with it.
    """
    env = dict(os.environ)
    if driver:
        env["LD_LIBRARY_PATH"] = ":".join(filter(None, [str(driver), env.get("LD_LIBRARY_PATH")]))
    try:
        command = [sys.executable, "-IS", __file__]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return f"the NVIDIA driver gave no answer in {TIMEOUT_S} s"
    if done.returncode:
        return done.stderr.strip() or f"the NVIDIA driver crashed (status {done.returncode})"
    return Machine(*json.loads(done.stdout))


def _ask_driver() -> list[str | int]:
    """nvidia-smi will not do: it has no SM count, and ignores CUDA_VISIBLE_DEVICES."""
    try:
        cuda, nvml = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        sys.exit("no NVIDIA driver is installed")
    device, number, text = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)

    def call(library: ctypes.CDLL, function: str, *arguments: object) -> None:
        if status := library[function](*arguments):
            known = _REFUSALS.get(status) if library is cuda else None
            sys.exit(known or f"the NVIDIA driver's {function} gave error {status}")

    def attribute(code: int) -> int:
        call(cuda, "cuDeviceGetAttribute", ctypes.byref(number), code, device)
        return number.value

    call(cuda, "cuInit", 0)
    call(cuda, "cuDeviceGet", ctypes.byref(device), 0)
    call(cuda, "cuDeviceGetName", text, len(text), device)
    gpu, _, mig = text.value.decode().partition(" MIG ")
    sm_count, major, minor = map(attribute, (16, 75, 76))  # CUdevice_attribute in cuda.h
    call(cuda, "cuDriverGetVersion", ctypes.byref(number))
    call(nvml, "nvmlInit_v2")
    call(nvml, "nvmlSystemGetDriverVersion", text, len(text))
    newest = f"{number.value // 1000}.{number.value % 1000 // 10}"
    module = text.value.decode()  # NVML gives the module's release, whichever libcuda is loaded
    loaded = re.search(r"/libcuda\.so\.(\d{3,}\.[\d.]+)$", Path("/proc/self/maps").read_text(errors="replace"), re.M)
    libcuda = loaded[1] if loaded and loaded[1] != module else ""
    return [gpu, f"{major}.{minor}", sm_count, mig, module, newest, libcuda]


if __name__ == "__main__":
    print(json.dumps(_ask_driver()))
