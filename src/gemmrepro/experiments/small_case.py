"""A shrunk product as a case."""

from pathlib import Path

from gemmrepro.cases.case import Case
from gemmrepro.cases.saving import Document, describe_backend, describe_problem, store, write_case
from gemmrepro.experiments.case_shrinking import CaseFailure, Shrinker
from gemmrepro.experiments.reduced import Reduced
from gemmrepro.experiments.subjects import Subject
from gemmrepro.operation.formats import Array

_MOST_LITERALS = 64  # elements of a tensor that are written into the case itself
_KEPT_FIELDS = {"ticket", "assumptions", "repeats"}


def write_small_case(path: Path, case: Case, shrinker: Shrinker, reduced: Reduced, failure: CaseFailure) -> Path:
    subject = shrinker.subject
    document = {"title": f"{case.document.title[:290]}, shrunk"}
    document |= case.document.model_dump(mode="json", include=_KEPT_FIELDS, exclude_defaults=True)
    product = describe_problem(reduced.problem, _sources(path.parent, shrinker, reduced))
    if reduced.sparsity and reduced.data["a"] is not None:  # a corner of the first `a` has its zeros already
        product["problem"]["sparsity"] = reduced.sparsity
    symptom = {"of": subject.job.base} | ({"crash": True} if failure.gives_no_output else {})
    return write_case(path, document | product | _implementations(path.parent, case, subject) | {"symptom": symptom})


def _sources(folder: Path, shrinker: Shrinker, reduced: Reduced) -> dict[str, Document]:
    """Values that came from a file stay in one, since a bundle publishes all that a case spells out."""
    values, recipes = shrinker.call(reduced).values, shrinker.subject.series.recipes
    sources, filed = {}, {}
    for name, source in reduced.data.items():
        if source is not None:
            sources[name] = source
        elif recipes[name].kind != "file" and _can_be_spelled_out(values[name]):
            sources[name] = {"values": values[name].astype(float).tolist()}
        else:
            filed[name] = values[name]
    return sources | (store(folder, "inputs", filed) if filed else {})


def _can_be_spelled_out(array: Array) -> bool:
    is_small = array.ndim > 0 and 0 < array.size <= _MOST_LITERALS
    return bool(is_small and array.dtype.kind != "c" and abs(array.astype(float)).max() < 2**53)


def _implementations(folder: Path, case: Case, subject: Subject) -> Document:
    """The failing one first, then the others that can be run, and the failing one's controls."""
    failing = subject.job.base
    implementations, controls = {failing: describe_backend(subject.backend, folder)}, {}
    for (name, control), backend in case.backends[subject.series.variant].items():
        if not control and name != failing and backend.backend not in ("attached", "model"):
            implementations[name] = describe_backend(backend, folder)
        elif control and name == failing and not subject.job.control:
            controls[control] = {name: describe_backend(backend, folder)}
    return {"implementations": implementations} | ({"controls": controls} if controls else {})
