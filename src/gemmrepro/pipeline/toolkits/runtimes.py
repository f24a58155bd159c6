"""Which container runtime to use, and how to enter an image with it."""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

from gemmrepro.errors import InputError
from gemmrepro.pipeline.toolkits.config import Choice, Runtime

# Where each runtime puts the driver's libraries. Setting LD_LIBRARY_PATH would otherwise hide them.
APPTAINER_DRIVER = "/.singularity.d/libs"
SYSTEM_DRIVERS = ["/usr/lib/x86_64-linux-gnu", "/usr/lib64"]
# Under WSL2, libcuda is a shim that loads Windows's driver from this folder, which Apptainer's `--nv` leaves out.
WSL = Path("/usr/lib/wsl")


def driver_folders(runtime: Runtime) -> list[str]:
    """Inside an image, with the one that has libcuda first."""
    wsl = [str(WSL / "lib")] if WSL.is_dir() else []
    if runtime == "apptainer":
        return [*wsl, APPTAINER_DRIVER, *SYSTEM_DRIVERS]
    # NVIDIA's Container Toolkit mounts each library at the path that it has outside.
    return sorted([*SYSTEM_DRIVERS, *wsl], key=lambda folder: not Path(folder, "libcuda.so.1").exists())


def choose(choice: Choice) -> Runtime:
    if choice == "auto":
        if not missing("apptainer"):
            return "apptainer"
        # Without NVIDIA's Container Toolkit, these two cannot hand a GPU to a container.
        engines: list[Runtime] = ["podman", "docker"] if shutil.which("nvidia-ctk") else []
        return next((engine for engine in engines if not missing(engine)), "none")
    if reason := missing(choice):
        raise InputError(f"config/config.yaml: runtime: {reason}. Mend that, or choose auto or none.")
    return choice


@cache
def missing(runtime: Runtime) -> str | None:
    """Why the runtime cannot be used here."""
    if runtime == "none":
        return None
    if runtime == "apptainer":
        usable = shutil.which("apptainer") or _succeeds("unshare", "--user", "--map-root-user", "--mount", "true")
        return None if usable else "apptainer is not on PATH, and a downloaded one needs user namespaces, which are off"
    if not shutil.which(runtime):
        return f"{runtime} is not on PATH"
    return None if _succeeds(runtime, "version") else f"`{runtime} version` fails, so its engine is not usable"


def wrapper(runtime: Runtime, program: list[str], image: str, folders: list[Path], gpu: bool) -> list[str]:
    """Enters `image` with standard input open, `folders` at their own paths, and none of our environment."""
    if runtime == "apptainer" and gpu and WSL.is_dir():
        folders = [*folders, WSL]
    mounts = [f"--mount={_bind(folder)}" for folder in dict.fromkeys(folders) if folder != Path("/")]
    if runtime == "apptainer":
        # Other users get a namespace when they need one. Root in a container needs it too, and has to ask.
        options = ["--userns"] if os.geteuid() == 0 else []
        if gpu:
            options.append("--nv")
        return [*program, "--quiet", "exec", "--cleanenv", "--no-home", "--no-eval", *options, *mounts, image]
    options = ["--rm", "--interactive", "--pull=never", "--network=none", "--log-driver=none"]
    options += ["--security-opt=label=disable", f"--workdir={Path.cwd()}"]
    # Rootless Docker, like Podman, maps the container's root to this user, and any other to one who owns no mount.
    if runtime == "docker" and not _docker_is_rootless():
        options.append(f"--user={os.getuid()}:{os.getgid()}")
    if gpu:
        options.append("--gpus=all" if runtime == "docker" else "--device=nvidia.com/gpu=all")
    return [*program, "run", *options, *mounts, image]


@cache
def _docker_is_rootless() -> bool:
    asked = subprocess.run(["docker", "info", "--format={{.SecurityOptions}}"], capture_output=True, text=True)
    return "name=rootless" in asked.stdout


def _bind(folder: Path) -> str:
    """All three read this as CSV."""
    quoted = str(folder).replace('"', '""')
    return f'type=bind,"source={quoted}","destination={quoted}"'


def _succeeds(*command: str) -> bool:
    try:
        return subprocess.run(command, capture_output=True, timeout=30).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False
