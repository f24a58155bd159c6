"""What this machine has, what `report` will do on it, and how to get what is missing. Nothing is downloaded."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib.metadata import distributions

from packaging.version import Version

from gemmrepro.pipeline.runner import host
from gemmrepro.pipeline.runner.cache import cache_folder
from gemmrepro.pipeline.runner.machine import Machine, examine
from gemmrepro.pipeline.toolkits import download, folders, images, runtimes
from gemmrepro.pipeline.toolkits.config import HOST
from gemmrepro.pipeline.toolkits.launcher import image_of
from gemmrepro.pipeline.toolkits.lock import Package
from gemmrepro.pipeline.toolkits.project import Project

# Download, folder and image together, over the download alone: 0.6, 1.3 and 1.3 GB for CUDA 12.4.
DISK_PER_DOWNLOADED_BYTE = 5


@dataclass(frozen=True)
class Note:
    topic: str
    text: str
    fix: str = ""


def machine_notes() -> Iterator[Note]:
    found = examine()
    if isinstance(found, str):
        yield Note(
            "GPU", f"none: {found}", "to measure, see that nvidia-smi works and CUDA_VISIBLE_DEVICES allows a GPU"
        )
    else:
        yield Note("GPU", f"{found.gpu} {found.mig}".strip() + f", sm_{found.architecture}, {found.sm_count} SMs")
        module = f", on the kernel's module {found.driver}" if found.libcuda else ""
        yield Note("Driver", f"{found.libcuda or found.driver}, for CUDA up to {found.cuda}{module}")
        entry = {field: value for field, value in asdict(found).items() if value and field != "cuda"}
        yield Note("In `machines`", f"- {json.dumps(entry)}")
    for runtime in ("apptainer", "podman", "docker"):
        usable = shutil.which(runtime) or "not on PATH, so a locked build is downloaded when needed"
        yield Note(runtime.title(), runtimes.missing(runtime) or usable)

    if not (cuda := host.find_cuda()):
        yield Note("Host CUDA", "none", host.NO_NVCC)
    elif lacking := [name for name in host.NVIDIA_LIBRARIES if name not in cuda.compiler.files]:
        yield Note("Host CUDA", f"{cuda.version}, without {', '.join(lacking)}", "install the whole CUDA toolkit")
    else:
        yield Note("Host CUDA", f"{cuda.version} ({cuda.compiler.nvcc[0]})")
    cutlass = host.find_cutlass()
    yield Note("Host CUTLASS", str(cutlass or "none"), "" if cutlass else host.NO_CUTLASS)
    torch = next((found.version for found in distributions(name="torch")), None)
    yield Note("Host torch", torch or "none", "" if torch else host.NO_TORCH)


def driver_notes(project: Project) -> Iterator[Note]:
    """Which of the locked drivers each machine would take."""
    toolkits = {driver: name for name in reversed(project.lock_files()) if (driver := project.lock(name).driver)}
    for machine in project.machines:
        for driver in sorted(toolkits, key=lambda package: Version(package.version)):
            yield _driver_note(machine, driver, toolkits[driver])


def _driver_note(machine: Machine, driver: Package, toolkit: str) -> Note:
    topic = "Other driver"
    can_be_asked = folders.location("drivers", [driver]).exists() and machine.is_here()
    reason = host.driver_obstacle(machine, driver.version)
    if can_be_asked and not reason:
        reason = host.driver_refusal(driver.version, folders.driver(driver))
    if reason:
        return Note(topic, f"{driver.version} would not work: {reason}")
    works = "works" if can_be_asked else "should work"
    return Note(topic, f"{driver.version} {works} on {machine.gpu}, as in the toolkit {toolkit}")


def report_notes(project: Project) -> Iterator[Note]:
    project.check()
    needed: set[Package] = set()
    for toolkit in project.config.toolkits if project.machines else []:
        obstacles = [project.obstacle(machine, toolkit) for machine in project.machines]
        for reason in filter(None, obstacles):
            yield Note(f"Toolkit {toolkit}", f"not run: {reason}", "`gemmrepro lock` adds another CUDA version")
        if toolkit == HOST:
            yield Note(f"Toolkit {toolkit}", "runs with the host's CUDA, CUTLASS and torch")
        elif not all(obstacles):
            runtime, lacking = project.runtime(toolkit), _uninstalled(project, toolkit) - needed
            place = "as a plain folder" if runtime == "none" else f"in its {runtime} image"
            yield Note(f"Toolkit {toolkit}", f"runs {place}; downloads {_to_download(lacking) / 1e9:.1f} GB")
            needed |= lacking

    shown = ", and shows recorded/" if project.recorded else ""
    if project.machines:
        gpus = ", ".join(machine.gpu for machine in project.machines)
        yield Note("report", f"runs {len(project.cases)} cases on {gpus}{shown}")
    else:
        yield Note("report", f"downloads nothing, runs only what needs no GPU{shown}")
    free = shutil.disk_usage(
        next(filter(lambda folder: folder.exists(), [cache_folder(), *cache_folder().parents]))
    ).free
    space = DISK_PER_DOWNLOADED_BYTE * sum(package.size for package in needed)
    fix = "set GEMMREPRO_CACHE to a larger disk, or `torch: false` in config/config.yaml" if space > free else ""
    yield Note("Disk", f"{free / 1e9:.0f} GB free for {cache_folder()}; up to {space / 1e9:.0f} GB needed", fix)


def _uninstalled(project: Project, toolkit: str) -> set[Package]:
    lock, image, torch = project.lock(toolkit), image_of(project, toolkit), project.torch_lock(toolkit)
    parts = {"cutlass": [lock.cutlass], "libraries": [lock.cublas] if lock.cublas else []}
    parts["drivers"] = [lock.driver] if lock.driver else []
    if not (image and image.exists()):
        parts["toolkits"] = lock.packages
    if image and image.runtime == "apptainer" and not shutil.which("apptainer"):
        parts["apptainer"] = images.apptainer_lock().packages
    if torch and project.config.torch:
        parts["torch"] = torch.packages
    return {
        each for kind, packages in parts.items() if not folders.location(kind, packages).exists() for each in packages
    }


def _to_download(packages: set[Package]) -> int:
    return sum(package.size for package in packages if not download.location(package).exists())
