"""The sweeps of a case: one for the case itself and one for each variant, with the controls applied."""

import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from gemmrepro.core.generators import Recipe
from gemmrepro.errors import InputError
from gemmrepro.pipeline.backends import AnyBackend, Backend
from gemmrepro.pipeline.backends.base import OWN_SIZES, WITH_SECRETS
from gemmrepro.pipeline.backends.builtin import Attached
from gemmrepro.pipeline.backends.user_code import UserCode
from gemmrepro.pipeline.cases.document import explain
from gemmrepro.pipeline.cases.model import CaseDocument, Changes, Variant
from gemmrepro.pipeline.cases.product.operands import DATA, Matrix
from gemmrepro.pipeline.cases.product.problem import NUMBERS, Sweeps, problem_of, require_resizable, unsized
from gemmrepro.pipeline.cases.source import Source
from gemmrepro.pipeline.runner.jobs import Axes, Implementation, Point, Series
from gemmrepro.pipeline.runner.program import Program
from gemmrepro.products.call import Problem

MAX_ELEMENTS = 1 << 32  # in any one tensor, with its gaps

Model = TypeVar("Model", bound=BaseModel)
Backends = dict[tuple[str, str], Backend]  # by implementation and control

_ADAPTERS: dict[Any, TypeAdapter[Any]] = {AnyBackend: TypeAdapter(AnyBackend), Sweeps: TypeAdapter(Sweeps)}


@contextmanager
def at_field(path: Path, field: str, annotation: Any = None) -> Iterator[None]:
    """Words a ValueError as a mistake in that field."""
    try:
        yield
    except ValidationError as invalid:
        raise InputError("\n".join(f"{path}: {field}: {line}" for line in explain(invalid, annotation))) from None
    except ValueError as error:
        raise InputError(f"{path}: {field}: {error}") from None


def backends_of(document: CaseDocument, name: str, variant: Variant, path: Path) -> Backends:
    """The implementations in a variant, then each as changed by a control. A change to nothing is left out."""
    plain = document.implementations | _changed(
        dict(document.implementations), variant.implementations, path, f"variants.{name}.implementations"
    )
    chosen: dict[str, Backend] = {key: plain[key] for key in plain if variant.only is None or key in variant.only}
    backends = {(key, ""): backend for key, backend in chosen.items()}
    for control, changes in document.controls.items():
        changed = _changed(chosen, changes, path, f"controls.{control}")
        backends |= {(key, control): backend for key, backend in changed.items() if backend != chosen[key]}
    return backends


def series_of(
    document: CaseDocument, name: str, variant: Variant, backends: Backends, path: Path
) -> tuple[Series, dict[str, Program]]:
    prefix = f"variants.{name}." if name else ""
    with at_field(path, f"{prefix}problem", Sweeps):
        as_tensors = {key: None for key in NUMBERS if getattr(variant, key)}
        sweeps = _merged(document.problem, as_tensors | variant.problem, Sweeps, path)
    sources = sources_of(document, variant)
    problem = problem_of(sweeps, sources, document.version, lambda field: at_field(path, prefix + field))
    for (key, _), backend in backends.items():
        if backend.model_dump(include=OWN_SIZES, exclude_none=True):
            with at_field(path, f"implementations.{key}"):
                require_resizable(problem)
    programs = {key: backend.program(problem) for key, backend in backends.items()}
    jobs = [_implementation(*key, backend, programs[key], problem) for key, backend in backends.items()]
    series = Series(name, "", problem, {}, jobs, [Point(point_name(name, axes), axes) for axes in sweeps.points()])

    problems = [series.problem_at(point) for point in series.points]
    resized = [series.problem_at(point, job) for job in jobs if job.resize for point in series.points]
    recipes: dict[str, Recipe] = {}
    for key, source in sources.items():
        with at_field(path, prefix + key):
            _require_room(source, {p.shape_of(key) for p in problems + resized})
            recipes[key] = source.recipe(key, problem.format_of(key), {p.shape_of(key) for p in problems})
    with at_field(path, f"{prefix}problem"):
        _require_room(None, {p.out_shape for p in problems + resized})
        if sweeps.sparsity not in (None, ["2:4"]) and recipes[problem.pruned].kind in ("values", "file"):
            raise ValueError("a percent `sparsity` prunes generated values only; put the zeros in the data")

    tolerance = document.symptom and document.symptom.allclose and document.symptom.allclose.model_dump()
    digest = _digest([_given(unsized(problem)), {key: _given(asdict(r)) for key, r in recipes.items()}, tolerance])
    return replace(series, digest=digest, recipes=recipes), {program.key: program for program in programs.values()}


def sources_of(document: CaseDocument, variant: Variant) -> dict[str, Source]:
    """Where each operand's values come from. A variant that gives an operand as a number drops the case's tensor."""
    sources = {}
    for name in DATA:
        inherited = None if name in variant.problem else getattr(document, name)
        if source := getattr(variant, name) or inherited:
            sources[name] = source
    return sources


def _changed(backends: dict[str, Backend], changes: Changes, path: Path, field: str) -> dict[str, Backend]:
    changed = {}
    for key in filter(backends.__contains__, changes):
        with at_field(path, f"{field}.{key}", AnyBackend):
            changed[key] = _merged(backends[key], changes[key], AnyBackend, path)
    return changed


def _merged(base: Model, changes: dict[str, Any], annotation: Any, path: Path) -> Model:
    """A change of backend starts afresh, since the old options would not apply."""
    kept = {type(base).model_fields[field].alias or field: getattr(base, field) for field in base.model_fields_set}
    if changes.get("backend", kept.get("backend")) != kept.get("backend"):
        kept = {}
    merged: Model = _ADAPTERS[annotation].validate_python(kept | changes, context={"folder": path.parent})
    return merged


def _implementation(base: str, control: str, backend: Backend, program: Program, problem: Problem) -> Implementation:
    options = backend.worker_options(problem)
    if isinstance(backend, Attached):
        options = {"file": backend.file.spelling, "tensor": backend.tensor or "", "gpu": backend.gpu}
    files = [hashlib.sha256(value.read_bytes()).hexdigest() for _, value in backend if isinstance(value, Path)]
    if isinstance(backend, UserCode):
        files += [_digest(neighbour) for neighbour in backend.neighbours().items()]
    settings = backend.model_dump(
        mode="json", exclude_defaults=True, exclude={"label", "publish"}, context=WITH_SECRETS
    )
    permitted = backend.permitted(problem)
    return Implementation(
        name=f"{base}+{control}" if control else base,
        base=base,
        control=control,
        backend=backend.backend,
        program=program.key,
        options=options,
        digest=_digest([backend.backend, settings, files]),
        env=backend.env,
        resize=backend.model_dump(include=OWN_SIZES, exclude_none=True),
        permitted=None if permitted is None else sorted(permitted),
        note=backend.note(),
    )


def _require_room(source: Source | None, shapes: set[tuple[int, ...]]) -> None:
    for shape in shapes:
        size = math.prod(shape)
        if isinstance(source, Matrix):
            line = shape[-1 if source.layout == "row" else -2]
            if source.stride is not None and source.stride < max(line, 1):
                raise ValueError(f"`stride` must be at least {max(line, 1)}, the length of a {source.layout}")
            size = source.offset + math.prod(shape[:-2]) * source.storage.strides(*shape[-2:])[0]
        if size > MAX_ELEMENTS:
            raise ValueError(f"shape {list(shape)} needs more than the limit of 2^32 elements")


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    """Without what is unset, so that a field added in a later release leaves the digests of stored runs valid."""
    return {name: value for name, value in fields.items() if value is not None and value is not False and value != ""}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def point_name(variant: str, axes: Axes) -> str:
    """Such as `m=128 n=4096 k=4096`, after the variant's name if there is one."""
    return " ".join([variant, *(f"{axis}={value}" for axis, value in axes.items())]).strip()
