"""A case as a bundle holds it: with its files in one folder beside it, and nothing private."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from gemmrepro import atomic
from gemmrepro.backends.base import is_secret
from gemmrepro.backends.builtin import Attached
from gemmrepro.backends.user_code import UserCode
from gemmrepro.cases.case import Case
from gemmrepro.cases.document import read_document
from gemmrepro.cases.model import DATA
from gemmrepro.evidence.bundle import privacy
from gemmrepro.evidence.bundle.manifest import Layouts
from gemmrepro.operation.files import load_tensor, save_tensors
from gemmrepro.operation.formats import FORMATS, name_of
from gemmrepro.runner.tensor_files import read_stored


def write_case(case: Case, folder: Path, with_tensors: bool) -> tuple[Path, dict[str, Layouts]]:
    """Its file, and the tensor files that were withheld. Of any such file, only what the case uses is copied."""
    data, withheld, moved = _spelled_out(case), {}, dict[Path, str]()
    code = {Path(backend.file): backend for backend in user_code(case)}
    (folder / case.name).mkdir(parents=True)
    secrets = False
    for section in sections(data):
        for key in filter(is_secret, section.get("env") or {}):
            section["env"][key], secrets = privacy.REMOVED, True
        if "file" not in section:
            continue
        source = Path(case.path.absolute().parent, Path(section["file"]).expanduser())
        if source not in moved:
            stem = re.sub(r"[^A-Za-z0-9_-]+", "_", source.stem).strip("-")[:60]
            stem = stem if stem and source in code and not privacy.names_in(stem) else f"file-{len(moved) + 1}"
            suffix = (".py" if source.suffix == ".py" else ".cu") if source in code else ".safetensors"
            if any(Path(each).stem.casefold() == stem.casefold() for each in moved.values()):
                stem += f".{len(moved) + 1}"
            moved[source] = f"{case.name}/{stem}{suffix}"
            if source in code:
                neighbours = code[source].neighbours()
                if neighbours:  # they keep their names, so they need a folder of their own
                    name = source.name if source.name in neighbours else Path(moved[source]).name
                    moved[source] = f"{case.name}/code-{len(moved)}/{name}"
                kernel = folder / moved[source]
                for name, text in (neighbours | {kernel.name: code[source].source()}).items():
                    atomic.write_bytes(kernel.parent / name, privacy.source_text(text).encode())
            elif with_tensors:
                save_tensors(folder / moved[source], _used(case, source))
            else:
                used = _used(case, source).items()
                withheld[moved[source]] = {key: (name_of(tensor.dtype), list(tensor.shape)) for key, tensor in used}
        section["file"] = moved[source]
    text = yaml.safe_dump(data, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)
    if not moved and not secrets:
        with suppress(UnicodeDecodeError):
            text = case.path.read_text(encoding="utf-8-sig")  # with its comments
    (path := folder / f"{case.name}.yaml").write_bytes(privacy.source_text(text).encode())
    return path, withheld


def _spelled_out(case: Case) -> dict[str, Any]:
    """The case's fields, with each operand of its `checkpoint` named on its own, since the bundle has them unpacked."""
    data = read_document(case.path)
    if checkpoint := data.pop("checkpoint", None):
        data["problem"] = case.document.problem.model_dump(mode="json", exclude_unset=True) | data["problem"]
        for name, recipe in case.series[0].recipes.items():
            if recipe.unpacking:
                data[name] = (data.get(name) or {}) | {"file": checkpoint["file"], "tensor": name}
    return data


def sections(data: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each part of a case, valid or not, that can name a file or set the environment. An alias counts once."""

    def parts(holder: Any, *keys: str) -> list[Any]:
        return [holder.get(key) for key in keys or holder] if isinstance(holder, dict) else []

    sweeps = [data, *parts(data.get("variants"))]
    groups = [group for sweep in sweeps for group in parts(sweep, "implementations")] + parts(data.get("controls"))
    found = [part for sweep in sweeps for part in parts(sweep, *DATA, "checkpoint")] + [
        p for g in groups for p in parts(g)
    ]
    return iter({id(part): part for part in found if isinstance(part, dict)}.values())


@contextmanager
def placeholders(folder: Path, withheld: dict[str, Layouts]) -> Iterator[None]:
    """Zeros in place of the tensors that were withheld, so that the case loads."""
    for name, layouts in withheld.items():
        zeros = {key: np.zeros(shape, FORMATS[dtype]) for key, (dtype, shape) in layouts.items()}
        save_tensors(folder / name, zeros)
    yield
    for name in withheld:
        (folder / name).unlink()


def user_code(case: Case) -> list[UserCode]:
    return [backend for each in case.backends.values() for backend in each.values() if isinstance(backend, UserCode)]


def code_files(case: Case) -> set[str]:
    """The users' kernels and their neighbours, by their paths from the case."""
    names = {backend.file.spelling for backend in user_code(case)}
    return names | {str(Path(b.file.spelling).parent / name) for b in user_code(case) for name in b.neighbours()}


def code_of(case: Case) -> list[str]:
    """What running the case would take on trust: users' files, and environment variables, which can load code."""
    backends = [backend for each in case.backends.values() for backend in each.values()]
    files = {f"the code in case/{name}" for name in code_files(case)}
    settings = {f"the setting {key}={json.dumps(value)}" for backend in backends for key, value in backend.env.items()}
    return sorted(files | settings)


def _used(case: Case, source: Path) -> dict[str, Any]:
    folder = Path(case.jobs.folder)
    recipes = [recipe for series in case.series for recipe in series.recipes.values() if recipe.file]
    recipes = [recipe for recipe in recipes if (folder / recipe.file).resolve() == source.resolve()]
    keys = {recipe.tensor for recipe in recipes if not recipe.unpacking}
    attached = (b for each in case.backends.values() for b in each.values() if isinstance(b, Attached))
    keys |= {backend.tensor or "" for backend in attached if backend.file == source}
    stored = {key or "tensor": load_tensor(source, key or None) for key in sorted(keys - {""} or keys)}
    return stored | {recipe.tensor: read_stored(folder, recipe, None) for recipe in recipes if recipe.unpacking}
