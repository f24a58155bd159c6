"""Writing a case. Nothing is overwritten: tensor files are named by their content, and a case takes a free name."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import asdict
from itertools import count
from pathlib import Path

import numpy as np
import yaml

from gemmrepro.core.call import Storage
from gemmrepro.core.files import save_tensors
from gemmrepro.core.formats import FORMATS, Array
from gemmrepro.core.hashing import identity, inputs_sha256
from gemmrepro.errors import InputError
from gemmrepro.pipeline.backends import Backend
from gemmrepro.pipeline.backends.base import OWN_SIZES, WITH_SECRETS
from gemmrepro.pipeline.backends.torch import Torch
from gemmrepro.pipeline.cases.case import case_from
from gemmrepro.pipeline.cases.model import VERSION
from gemmrepro.products.call import GROUP_ENDS, Problem, usual_output
from gemmrepro.products.case_draft import CaseDraft, Document
from gemmrepro.products.groups import output_shape
from gemmrepro.products.operands import OPERANDS, SIDES, Operands


def write_case(folder: Path, draft: CaseDraft) -> Path:
    """Returns where it went: NAME-2.yaml, say, if another case has the name."""
    document = json.loads(json.dumps(_document(folder, draft)))  # YAML would write shared parts as anchors
    path = folder / draft.file_name
    case_from(document, path)
    text = yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=120, allow_unicode=True).encode()
    names = (path if number == 1 else path.with_stem(f"{path.stem}-{number}") for number in count(1))
    folder.mkdir(parents=True, exist_ok=True)
    return next(name for name in names if _takes(name, text))


def _document(folder: Path, draft: CaseDraft) -> Document:
    """Saves the tensors that it names."""
    call, operands = draft.call, draft.call.operands()
    names = [name for name in call.tensor_names if name != GROUP_ENDS]
    filed = _store(
        folder, "inputs", {name: _fitted(call, operands, name) for name in names if name not in draft.sources}
    )
    sources = filed | dict(draft.sources)
    document = {"version": VERSION, "title": draft.title[:300]}
    document |= describe_problem(call, {name: sources[name] for name in names})
    implementations = {}
    for name, out in draft.outputs.items():
        saved = _store(folder, name, {"out": out.reshape(call.out_shape)})["out"]
        implementations[name] = {"backend": "attached"} | promise(draft.allow) | saved
    implementations |= {name: _without_defaults(options) for name, options in draft.implementations.items()}
    problem = document["problem"] | draft.fields.get("problem", {})
    return document | {"implementations": implementations} | draft.fields | {"problem": problem}


def _without_defaults(options: Document) -> Document:
    """A capture notes every flag of PyTorch's, and most are as usual."""
    if options["backend"] != "torch":
        return options
    return {"backend": "torch"} | Torch(**options).model_dump(mode="json", exclude_defaults=True, context=WITH_SECRETS)


def describe_problem(problem: Problem, sources: Mapping[str, Document]) -> Document:
    """A case's `problem` and data, without what is the default."""
    fields: Document = {name: getattr(problem, name) for name in ("m", "n", "k", "batch", "dtype", "b_dtype")}
    usual_format = usual_output(problem.dtype, {*problem.numbers, *problem.extras})
    fields["out_dtype"] = None if problem.out_dtype == usual_format else problem.out_dtype
    fields["shared_b"] = problem.shared_b or None
    fields["sparsity"] = "2:4" if problem.two_of_four else None
    fields |= {GROUP_ENDS: problem.group_ends, "groups_cut": problem.groups_cut} | problem.numbers | problem.settings()
    document: Document = {"problem": {name: value for name, value in fields.items() if value is not None}}
    for name, source in sources.items():
        form, usual = (
            (problem.storage_of(name), Storage())
            if name in SIDES
            else (problem.extras[name], problem.usual_extra(name))
        )
        document[name] = source | {key: value for key, value in asdict(form).items() if value != getattr(usual, key)}
    return document


def describe_backend(backend: Backend, folder: Path) -> Document:
    """As a case in that folder gives it, without sizes of its own."""
    options = backend.model_dump(
        mode="json", exclude_unset=True, exclude=OWN_SIZES, by_alias=True, context=WITH_SECRETS
    )
    files = {name: os.path.relpath(value, folder.absolute()) for name, value in backend if isinstance(value, Path)}
    return {"backend": backend.backend} | options | files


def promise(allow: Collection[str] | None) -> Document:
    """`allow`, as an option of an implementation."""
    return {} if allow is None else {"permitted": list(allow)}


def _store(folder: Path, stem: str, tensors: Mapping[str, Array]) -> dict[str, Document]:
    """Saves the tensors, and returns how a case in `folder` names each."""
    name = f"{stem}-{inputs_sha256({key: identity(x) for key, x in tensors.items()})[:8]}.safetensors"
    if tensors:
        save_tensors(folder / name, tensors)
    return {key: {"file": name, "tensor": key} for key in tensors}


def _fitted(problem: Problem, operands: Operands, name: str) -> Array:
    """An operand in the shape and the format that the problem gives it."""
    tensor, shape = operands.tensors()[name], problem.shape_of(name)
    if tensor.size == 1:
        tensor = tensor.reshape(())
    elif name not in SIDES and problem.extras[name].per == "block":
        # Along one axis it may have a value for each line, where another tensor of that side has one for each block.
        block = getattr(problem, f"block_{OPERANDS[name].shaped_like}")
        tensor = np.atleast_2d(tensor)
        for axis in (-2, -1):
            if tensor.shape[axis] not in (1, shape[axis]):
                raise InputError(f"a case takes a `{name}` with one value per block of {block[0]} x {block[1]}")
    leading = shape[:-2] if problem.groups_cut else output_shape(operands)[:-2]
    spread = np.broadcast_to(tensor, (*leading, *shape[-2:]) if len(shape) == 3 else shape)
    return spread.reshape(shape).astype(FORMATS[problem.format_of(name)], copy=False)


def _takes(path: Path, text: bytes) -> bool:
    """Whether the file now has this text. Of several processes that want one name, only one can create it."""
    try:
        with path.open("xb") as file:
            file.write(text)
    except FileExistsError:
        return path.is_file() and path.read_bytes() == text
    return True
